"""Inlining, the first half of fusion: which nodes are computed inside their users' loads.

Every other node is a *root*, which some kernel computes once for each of its elements.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradloom.compiler.comparisons import comes_from_arithmetic, compared_with_themselves
from gradloom.compiler.fusion.kinds import is_in_rows, is_inline_reduction, needs_own_schedule
from gradloom.compiler.queries import bindings_needed, is_on_matrix_units, matrix_positions
from gradloom.dtypes import HALVES, Shape
from gradloom.graph.node import Node, behind_reshapes, behind_views, topological_order
from gradloom.graph.ops import (
    BLOCK_STATISTICS,
    DIRECT_CONVOLUTIONS,
    FLASH_ATTENTIONS,
    MAPS,
    ORDER_KEEPING_VIEWS,
    VIEWS,
    Op,
)
from gradloom.kernel.capabilities import Capabilities

# Computing so many operations again (rematerialisation) costs less than a store and a load.
_CHEAP = 4
_CHEAP_AFFINE = 6
# A scalar is computed outside a kernel's loops, so it may cost more.
_CHEAP_SCALAR = 64
_EXPANSION = 4
_COSTLY_MAPS = frozenset(
    {Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.SIN, Op.COS, Op.TANH, Op.ERF}
    | {Op.POWER, Op.FLOOR_DIVIDE, Op.REMAINDER, Op.CHECK_INDEX}
)
# Operations that may read an element of an operand more than once.
_REPEATING = (
    FLASH_ATTENTIONS
    | DIRECT_CONVOLUTIONS
    | {
        Op.BROADCAST,
        Op.REINDEX,
        Op.GATHER,
        Op.MATMUL,
        Op.MATVEC,
        Op.SCATTER_ADD,
        Op.CACHED_ATTENTION,
    }
)
_GENERATED = (Op.CONSTANT, Op.IOTA, Op.RANDOM)
# These bound the recursion that writes a kernel, and the kernel's length.
_DEEPEST_INLINING = 48
_LONGEST_INLINING = 2000
# A reshape that regroups axes may double the length of an index, so few of them may be nested.
_REGROUPING_DEPTH = 4
_NO_NODES: frozenset[Node] = frozenset()


class Use(NamedTuple):
    """One way in which a root reaches a node."""

    root: Node
    path: tuple[Node, ...] = ()  # the nodes in between that change the position
    # The root's element i reads element i // repeat; None for any other pattern.
    repeat: int | None = 1
    is_repeated: bool = False  # some element is read more than once
    # If the path has an inlined reduction, the (length, inner) of the axis that it reduces.
    reducing: Shape | None = None


def _stretch(broadcast: Node) -> Shape | None:
    """(length, inner) if the broadcast is [outer, 1, inner] -> [outer, length, inner]."""
    source, shape = broadcast.operands[0].shape, broadcast.shape
    first, *_, last = 2 * [axis for axis in range(len(shape)) if source[axis] != shape[axis]]
    if math.prod(source[first : last + 1]) > 1:
        return None
    return math.prod(shape[first : last + 1]), math.prod(shape[last + 1 :])


def _through(use: Use, node: Node) -> Use:
    """How the root of `use` reaches the operands of `node`."""
    keeps_places = node.op in MAPS or node.op in ORDER_KEEPING_VIEWS
    if keeps_places or is_in_rows(node) or node.op in BLOCK_STATISTICS:
        return use
    repeat = reducing = None
    if is_inline_reduction(node) and use.repeat == 1:
        reducing = node.operands[0].shape[1:]
    elif node.op is Op.BROADCAST and (stretch := _stretch(node)):
        length, inner = stretch
        if stretch == use.reducing:
            repeat = 1  # the broadcast is along the very axis that is then reduced
        elif inner == 1 and use.repeat:
            repeat = use.repeat * length
    repeats = node.op in _REPEATING
    return Use(use.root, (*use.path, node), repeat, use.is_repeated or repeats, reducing)


class _Cost(NamedTuple):
    """What it takes to compute a cheap node from the nodes that are not cheap."""

    operations: int
    sources: frozenset[Node]
    gathers: bool = False


def _is_free(node: Node) -> bool:
    return node.op in VIEWS or node.op in _GENERATED or node.op is Op.DEQUANTISE


def _is_expanding_gather(node: Node) -> bool:
    """Reading a small table again moves fewer bytes than storing the many rows gathered from it.

    An embedding's rows are stored all the same, so that the first layer has the others' kernels.
    """
    if node.op is not Op.GATHER or behind_views(table := node.operands[0]).op is Op.INPUT:
        return False
    return _EXPANSION * table.size <= node.size


def _cheap_nodes(order: Sequence[Node], forced: set[Node]) -> dict[Node, _Cost]:
    cheap: dict[Node, _Cost] = {}
    users = Counter(operand for node in order for operand in node.operands)
    for node in order:
        is_simple = node.op in MAPS or _is_free(node) or _is_expanding_gather(node)
        if node in forced or not is_simple:
            continue
        if node.op is Op.CAST and node.dtype in HALVES:
            (wide,) = node.operands
            if wide.op in MAPS and users[wide] == 1 and wide not in cheap and wide not in forced:
                continue  # one of the two is stored, and this is the smaller
        operations, sources, gathers = 0, _NO_NODES, node.op is Op.GATHER
        for operand in {*node.operands}:
            own_operations, own_sources, own_gathers = cheap.get(operand) or (0, {operand}, False)
            operations += own_operations
            sources |= own_sources
            gathers |= own_gathers
        if node.op in VIEWS and all(source.size == 1 for source in sources):
            operations = min(operations, 1)  # a scalar's work is not repeated for each element
        elif node.op in MAPS or node.op is Op.GATHER:
            operations += 10 if node.op in _COSTLY_MAPS else 1
        large = sum(source.size >= node.size for source in sources)
        # A norm's result is made again from its input, with a few numbers for each channel.
        is_affine = large == 1 and sum(x.size for x in sources) < node.size * 17 // 16
        most = _CHEAP_AFFINE if is_affine else _CHEAP
        if (
            _is_free(node)
            or (node.size == 1 and operations <= _CHEAP_SCALAR and len(sources) <= 2)
            or (
                operations <= most and large <= 1 and len(sources) <= (most + 1 if is_affine else 3)
            )
        ):
            cheap[node] = _Cost(operations, sources, gathers)
    return cheap


def _can_inline(node: Node, uses: set[Use], cost: _Cost | None) -> bool:
    if _is_free(node) and cost is not None:
        return True
    if any(use.root.op is Op.MATMUL or use.root.op in DIRECT_CONVOLUTIONS for use in uses):
        # A product loads each element many times, so a map is better fused into the kernel that
        # makes the operand. The exception is a map of an input, which no kernel makes, such as the
        # cast and the scaling of a batch of pictures.
        if (
            cost is None
            or cost.gathers
            or any(source.op is not Op.INPUT for source in cost.sources)
        ):
            return False
        types = [source.dtype for source in cost.sources if source.size > 1]
        # Quantised weights come with a tensor of scales.
        is_quantised = behind_views(node.operands[0]).op is Op.DEQUANTISE
        return len(types) <= (2 if is_quantised else 1)
    return cost is not None or (len(uses) == 1 and not next(iter(uses)).is_repeated)


class Inlining(NamedTuple):
    roots: list[Node]  # in topological order
    # For each root, the roots and inputs that it loads, each with the `Use.repeat` of its loads.
    reads: dict[Node, dict[Node, set[int | None]]]
    checkers: set[Node]  # the roots that may report a bad index
    stored: set[Node]  # roots that their readers must load from memory, in another kernel
    checks_early: bool = False  # no check of an index may wait for the kernel that uses the index


def _inline(order: Sequence[Node], forced: set[Node], stored: set[Node]) -> Inlining:
    cheap = _cheap_nodes(order, forced)
    uses: dict[Node, set[Use]] = defaultdict(set)
    result = Inlining([], defaultdict(dict), set(), stored)
    for node in reversed(order):
        own = uses.pop(node, set())
        if node.op is Op.INPUT or node in forced or not _can_inline(node, own, cheap.get(node)):
            for use in own:
                result.reads[use.root].setdefault(node, set()).add(use.repeat)
            if node.op is Op.INPUT:
                continue
            result.roots.append(node)
            own = {Use(node)}
        if _checks_indices(node):
            result.checkers.update(use.root for use in own)
        passed = own if node.op in MAPS else {_through(use, node) for use in own}
        for position, operand in enumerate(node.operands):
            is_kept_in_place = node.op is Op.WRITE_ROWS and position == 0
            uses[operand] |= own if is_kept_in_place else passed
    result.roots.reverse()
    return result


def _always_roots(order: Iterable[Node]) -> set[Node]:
    roots: set[Node] = set()
    for node in order:
        if node.op in FLASH_ATTENTIONS or is_on_matrix_units(node):
            # These kernels read their matrices from memory, and cannot compute them on the way.
            # In float32 they can still generate a constant, but 16-bit tiles are filled by copying
            # bytes, so there even a constant must be stored. An input is in memory already.
            matrices = (behind_views(node.operands[at]) for at in matrix_positions(node))
            copies_bytes = node.operands[0].dtype in HALVES
            roots.update(
                x for x in matrices if x.operands or (copies_bytes and x.op is not Op.INPUT)
            )
        if needs_own_schedule(node) or node.is_copy:
            roots.add(node)
        if node.op is Op.SCAN:
            roots.update(x for x in map(behind_reshapes, node.operands) if x.operands)
        elif node.op is Op.RANDOM:
            # The key is stored. Inlined, its offset would give each draw a different kernel.
            roots.add(node.operands[0])
        elif node.op is Op.CONCATENATE:
            inner = map(behind_views, node.operands)
            roots.update(part for part in inner if part.op is Op.CONCATENATE)
    return roots


def _checks_indices(node: Node) -> bool:
    if node.op is Op.SCAN:
        return any(map(_checks_indices, node.attribute.body.nodes()))
    return node.op is Op.CHECK_INDEX


class _Tree(NamedTuple):
    """A node with everything that is inlined into it."""

    sources: frozenset[Node]
    depth: int
    length: int


def _own_depth(node: Node) -> int:
    if node.op is not Op.RESHAPE:
        return 1
    old, new = ([extent for extent in x.shape if extent > 1] for x in (node.operands[0], node))
    return 1 if old == new else _REGROUPING_DEPTH


def _oversized(order: Sequence[Node], roots: set[Node], capabilities: Capabilities) -> set[Node]:
    """The inlined nodes that must become roots, so that every kernel keeps within the limits."""
    trees: dict[Node, _Tree] = {}
    cut: set[Node] = set()

    def tree_of(node: Node) -> _Tree:
        sources, depth, length = _NO_NODES, 0, 0
        for operand in {*node.operands}:
            own_sources, own_depth, own_length = trees.get(operand) or ({operand}, 0, 0)
            sources |= own_sources
            depth, length = max(depth, own_depth), length + own_length
        if node.op in MAPS:
            return _Tree(sources, 1 + depth, 1 + length)
        copies = node.operands[0].shape[1] if is_inline_reduction(node) else 1
        if node.op in (Op.TRANSFORM, Op.WINOGRAD, Op.WINOGRAD_FILTER_GRADIENT):
            copies = node.operands[0].shape[0] ** 2
        return _Tree(sources, _own_depth(node) + depth, 1 + copies * length)

    for node in order:
        if node.op is Op.INPUT:
            continue
        while True:
            tree = tree_of(node)
            # One binding is spare for the error word.
            is_wide = bindings_needed([node, *tree.sources], capabilities) >= capabilities.bindings
            if is_wide:
                inlined = [x for x in node.operands if x in trees and len(trees[x].sources) > 1]
            elif tree.depth > _DEEPEST_INLINING or tree.length > _LONGEST_INLINING:
                inlined = [x for x in node.operands if x in trees and trees[x].length > 8]
            else:
                break
            if not inlined:
                break
            largest = max(
                inlined, key=lambda x: len(trees[x].sources) if is_wide else trees[x].length
            )
            # A broadcast or a window is larger than what it shows, so store that instead.
            while (
                largest.op in VIEWS
                and trees[largest].depth < _DEEPEST_INLINING // 2
                and (largest.operands[0] in trees)
            ):
                trees[largest] = _Tree(frozenset(largest.operands), 1, 1)
                largest = largest.operands[0]
            cut.add(largest)
            del trees[largest]
        if node not in roots:
            trees[node] = tree
    return cut


def find_roots(
    results: Sequence[Node], capabilities: Capabilities, *, checks_early: bool = False
) -> Inlining:
    order = topological_order(results)
    compared = compared_with_themselves(order) if capabilities.has_fast_maths else ()
    stored = set(filter(comes_from_arithmetic, compared))
    forced = _always_roots(order) | stored | set(results)
    if checks_early:
        forced.update(node for node in order if node.op is Op.CHECK_INDEX)
    while True:
        inlining = _inline(order, forced, stored)
        cut = _oversized(order, set(inlining.roots), capabilities)
        if not cut:
            return inlining._replace(checks_early=checks_early)
        forced |= cut
