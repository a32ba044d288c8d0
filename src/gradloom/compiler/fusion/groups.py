"""Vertical fusion, the second half: roots that cover the same elements share a kernel.

There are three cases: maps (elementwise operations) with maps, maps with reductions over one row
length (a row program), and maps after a product or a column reduction (epilogue fusion). A kernel
joins one whose result it reads. Partial column sums may also join a row program or a product that
reads their terms, and column reductions of one tensor share a kernel.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from gradloom.compiler.fusion.inline import Inlining, find_roots
from gradloom.compiler.fusion.kinds import Kind, is_in_rows, kind_of, leader_of, needs_own_schedule
from gradloom.compiler.queries import (
    Blocks,
    bindings_needed,
    is_on_matrix_units,
    is_row_reduction,
    matvec_operands,
)
from gradloom.compiler.views import summed_matrix, transposed_left_operand
from gradloom.graph.node import Node
from gradloom.graph.ops import BLOCK_STATISTICS, FLASH_ATTENTIONS, Op
from gradloom.kernel.capabilities import Capabilities

_MOST_ROOTS = 16
_MOST_MATRICES = 2  # in one matvec
_MOST_COLUMN_REDUCTIONS = 4
_MOST_COLUMN_SUMS = 4  # in one row program, where each takes a row's worth of registers


_WITH_EPILOGUE = (Kind.COLUMNS, Kind.MATMUL, Kind.DIRECT, Kind.TRANSFORM, Kind.WINOGRAD)
# FlashAttention results that the same kernel computes as another, in one pass over the scores.
_COMPANIONS = {
    Op.FLASH_LOGSUMEXP: Op.FLASH_ATTENTION,
    Op.FLASH_DELTA: Op.FLASH_QUERY_GRADIENT,
    Op.FLASH_VALUE_GRADIENT: Op.FLASH_KEY_GRADIENT,
}
_CPU_COMPANIONS = _COMPANIONS | {Op.FLASH_QUERY_GRADIENT: Op.FLASH_KEY_GRADIENT}


@dataclass(eq=False)
class FusionGroup:
    """A fusion group: the roots that one kernel computes."""

    roots: list[Node]  # in topological order
    # The inputs and other groups' roots that it loads, each with the `Use.repeat` of its loads.
    reads: dict[Node, set[int | None]]
    checks_indices: bool = False
    needs: set["FusionGroup"] = field(default_factory=set)  # groups that must run first
    needed_by: set["FusionGroup"] = field(default_factory=set)
    # Each group has one bit. `ancestors` has the bits of all groups that must run before this one,
    # so a test for a path between two groups takes one AND.
    bit: int = 0
    ancestors: int = 0

    @property
    def leader(self) -> Node:
        return leader_of(self.roots)

    def run_after(self, earlier: "FusionGroup") -> None:
        self.needs.add(earlier)
        earlier.needed_by.add(self)
        inherited, waiting = earlier.ancestors | earlier.bit, [self]
        while waiting:
            group = waiting.pop()
            if inherited & ~group.ancestors:
                group.ancestors |= inherited
                waiting += group.needed_by


def _walk_same_elements(roots: list[Node]) -> bool:
    """Whether one schedule's loops can visit the elements of all these roots."""
    scheduled = [root for root in roots if needs_own_schedule(root)]
    sizes = {root.size for root in roots}
    if not scheduled:
        return len(sizes) == 1
    if all(root.op is Op.MATVEC for root in scheduled):
        # Matrices of one type may share a vector, as a gated MLP's two do.
        kinds = {(x.operands[0].dtype, x.attribute, matvec_operands(x)[1]) for x in scheduled}
        return len(sizes) == len(kinds) == 1 and len(scheduled) <= _MOST_MATRICES
    if all(map(is_in_rows, scheduled)):
        (rows, length, _), *others = {root.operands[0].shape for root in scheduled}
        walked = [root.size for root in roots if root.op is not Op.PARTIAL_COLUMN_SUM]
        blocks = [root.attribute for root in roots if root.op is Op.PARTIAL_COLUMN_SUM]
        fits = len(blocks) <= _MOST_COLUMN_SUMS and len(set(blocks)) <= 1
        return fits and not others and {rows, rows * length}.issuperset(walked)
    if statistics := [root for root in scheduled if root.op in BLOCK_STATISTICS]:
        rest = [root for root in roots if root not in statistics]
        fits = len(statistics) <= _MOST_COLUMN_REDUCTIONS and _walk_same_elements(rest)
        fits = fits and len({root.attribute for root in statistics}) == 1
        return fits and all(_can_summarise(leader_of(rest), root) for root in statistics)
    if all(kind_of(root) is Kind.COLUMNS for root in scheduled):
        shapes = {root.operands[0].shape for root in scheduled}
        return len(shapes) == len(sizes) == 1 and len(scheduled) <= _MOST_COLUMN_REDUCTIONS
    return len(scheduled) == len(sizes) == 1 and kind_of(scheduled[0]) in _WITH_EPILOGUE


def _can_summarise(leader: Node, statistic: Node) -> bool:
    """Whether passes/statistics.py has cut the statistic into blocks for this kernel."""
    (terms,), blocks = statistic.operands, statistic.attribute
    is_alike = (leader.size, leader.shape[-1:]) == (terms.size, terms.shape[-1:])
    return is_alike and blocks == Blocks.made_by(leader, blocks.rows)


def _products_of_column_sums(roots: Sequence[Node]) -> dict[Node, Node]:
    """For each partial column sum that has one, a product whose split-K runs over its blocks."""
    split = (x for x in roots if is_on_matrix_units(x) and x.attribute.split_k)
    products = {
        (matrix, x.attribute.split_k): x for x in split if (matrix := transposed_left_operand(x))
    }
    sums = (x for x in roots if products and x.op is Op.PARTIAL_COLUMN_SUM)
    keys = {total: (matrix, total.attribute) for total in sums if (matrix := summed_matrix(total))}
    return {total: products.pop(key) for total, key in keys.items() if key in products}


class _Fusion:
    def __init__(self, inlining: Inlining, results: set[Node], capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._results = results
        self._checks_early = inlining.checks_early
        self._stored = inlining.stored
        self._positions = {root: position for position, root in enumerate(inlining.roots)}
        self._readers: dict[Node, set[Node]] = defaultdict(set)
        for root in inlining.roots:
            for source in inlining.reads[root]:
                self._readers[source].add(root)
        self.groups: dict[Node, FusionGroup] = {}
        self._products = _products_of_column_sums(inlining.roots)
        self._partners = self._products | {x: sums for sums, x in self._products.items()}
        self._attentions: dict[Hashable, FusionGroup] = {}

    def add(self, root: Node, reads: dict[Node, set[int | None]], checks_indices: bool) -> None:
        group = FusionGroup([root], dict(reads), checks_indices, bit=1 << self._positions[root])
        self.groups[root] = group
        for source in reads:
            if source in self.groups:
                group.run_after(self.groups[source])
        if root.op is Op.SCAN_RESULT:
            self._merge(self.groups[root.operands[0]], group)
        if root.op in FLASH_ATTENTIONS:
            companions = _COMPANIONS if self._capabilities.has_workgroups else _CPU_COMPANIONS
            key = (companions.get(root.op, root.op), root.operands, root.attribute)
            if self._attentions.setdefault(key, group) is not group:
                self._merge(self._attentions[key], group)
                self._attentions[key] = group
        if (partner := self._partners.get(root)) in self.groups:
            earlier = self.groups[partner]
            if not group.ancestors & earlier.bit:
                self._merge(earlier, group)
        if kind_of(root) is Kind.COLUMNS:
            self._join_sibling(root, group)
        while True:
            latest_first = sorted(group.needs, key=lambda x: -self._positions[x.roots[-1]])
            producer = next((x for x in latest_first if self._can_merge(x, group)), None)
            if producer is None:
                return
            self._merge(producer, group)

    def _join_sibling(self, root: Node, group: FusionGroup) -> None:
        """Take in an earlier column reduction of the same tensor, which is then read only once.

        The totals of two such kernels' partial results share a kernel in the same way.
        """
        large = [x for x in group.reads if 2 * x.size > root.operands[0].size]
        alike = [y for x in large if x in self.groups for y in self.groups[x].roots]
        readers = {reader for source in (*large, *alike) for reader in self._readers[source]}
        for reader in sorted(readers, key=self._positions.__getitem__):
            other = self.groups.get(reader, group)
            is_sibling = other is not group and kind_of(reader) is Kind.COLUMNS
            if is_sibling and not group.ancestors & other.bit and self._can_merge(other, group):
                self._merge(other, group)
                return

    def join_column_sums(self) -> None:
        """Move each kernel of partial column sums to the row program that shares most loads."""
        for root in self._positions:
            group = self.groups[root]
            if root.op is not Op.PARTIAL_COLUMN_SUM or any(map(is_row_reduction, group.roots)):
                continue
            shared: Counter[FusionGroup] = Counter()
            for source in group.reads:
                if source.size == root.operands[0].size:
                    readers = sorted(self._readers[source], key=self._positions.__getitem__)
                    shared.update(dict.fromkeys(map(self.groups.__getitem__, readers), 1))
            for other, _ in shared.most_common():
                is_apart = not (other.ancestors & group.bit or group.ancestors & other.bit)
                is_program = other is not group and kind_of(other.leader) is Kind.ROWS
                if is_apart and is_program and self._can_merge(group, other):
                    self._merge(group, other)
                    break

    def _can_merge(self, producer: FusionGroup, consumer: FusionGroup) -> bool:
        roots = producer.roots + consumer.roots
        if any(self._products[x] not in roots for x in roots if x in self._products):
            return False  # partial column sums must join their product first
        walking = [root for root in roots if root not in self._products]
        if len(roots) > _MOST_ROOTS or not _walk_same_elements(walking):
            return False
        if any(None in consumer.reads.get(root, ()) for root in producer.roots):
            return False
        if any(root in self._stored and root in consumer.reads for root in producer.roots):
            return False
        if any(other.ancestors & producer.bit for other in consumer.needs):
            return False  # a third kernel has to run between the two
        if len(consumer.needs) > 1 and all(
            root.size == 1 and self.is_stored(root, roots) for root in producer.roots
        ):
            # Merging a stored scalar saves no memory traffic, and delays its other readers.
            return False
        delays = consumer.needs - producer.needs - {producer}
        if self._checks_early and producer.checks_indices and delays:
            return False  # every update waits for the check, so the check must not wait
        bound = {*producer.reads, *consumer.reads} - set(roots)
        bound.update(root for root in roots if self.is_stored(root, roots))
        checks = producer.checks_indices or consumer.checks_indices
        return bindings_needed(bound, self._capabilities) + checks <= self._capabilities.bindings

    def is_stored(self, root: Node, together: Iterable[Node]) -> bool:
        return root in self._results or not self._readers[root].issubset(together)

    def _merge(self, producer: FusionGroup, consumer: FusionGroup) -> None:
        consumer.roots = sorted(producer.roots + consumer.roots, key=self._positions.__getitem__)
        for source, repeats in producer.reads.items():
            consumer.reads[source] = consumer.reads.get(source, set()) | repeats
        for root in producer.roots:
            consumer.reads.pop(root, None)
            self.groups[root] = consumer
        consumer.checks_indices |= producer.checks_indices
        consumer.needs.discard(producer)
        for earlier in producer.needs:
            earlier.needed_by.remove(producer)
            consumer.run_after(earlier)
        for later in producer.needed_by - {consumer}:
            later.needs.remove(producer)
            later.run_after(consumer)


def _groups(
    inlining: Inlining, results: set[Node], capabilities: Capabilities
) -> list[FusionGroup]:
    fusion = _Fusion(inlining, results, capabilities)
    for root in inlining.roots:
        fusion.add(root, inlining.reads[root], root in inlining.checkers)
    fusion.join_column_sums()
    return list(dict.fromkeys(fusion.groups.values()))


def fuse(
    results: Sequence[Node], updates: set[Node], capabilities: Capabilities
) -> list[FusionGroup]:
    """The kernels that compute `results`, of which the `updates` will overwrite state.

    An update has to wait for every check of an index. If a check was fused into a kernel that needs
    an update's kernel, as a loss needs BatchNorm's, fusion starts again and keeps the checks in
    kernels of their own.
    """
    groups = _groups(find_roots(results, capabilities), set(results), capabilities)
    writers = sum(group.bit for group in groups if not updates.isdisjoint(group.roots))
    if not any(x.checks_indices and (x.ancestors | x.bit) & writers for x in groups):
        return groups
    inlining = find_roots(results, capabilities, checks_early=True)
    return _groups(inlining, set(results), capabilities)
