"""Decides which nodes are stored, in what layout, and which of them share their memory."""

from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.fusion.groups import FusionGroup
from gradloom.compiler.fusion.kinds import Kind, is_in_rows, kind_of
from gradloom.compiler.lowering.lower import Stored
from gradloom.compiler.memory.concatenation import concatenate_in_place
from gradloom.compiler.memory.row_padding import pad_rows, with_overwritten
from gradloom.graph.node import Node, behind_views, topological_order
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities

# To overwrite one of so many elements, such as a language model's logits, a kernel waits for its
# other readers. For smaller ones the freedom to share launches is worth more.
_LARGE_TEMPORARY = 2**26


class StoragePlan:
    """Which nodes of one plan get memory, and how they lie in it."""

    def __init__(
        self,
        groups: Sequence[FusionGroup],
        outputs: Sequence[Node],
        overwrites: dict[Node, Node],
        scratch: set[Node],
        sequence_lengths: dict[Node, int],
        capabilities: Capabilities,
    ) -> None:
        """`scratch` is what loops need while they run."""
        # A result that the caller gets only a view of counts as an output too.
        self.outputs = {*outputs, *map(behind_views, outputs)}
        self.overwrites = overwrites  # new state -> the input that it replaces
        self._sequence_lengths = sequence_lengths

        read = {source for group in groups for source in group.reads}
        self._tensors = {*outputs, *overwrites, *read, *scratch}
        self.temporaries = {x for x in read if x.op is not Op.INPUT} | scratch
        self.temporaries -= {*outputs, *overwrites}

        # In-place concatenations need no kernel, so their groups are dropped here.
        self.groups, self.places = concatenate_in_place(groups, self.temporaries, capabilities)
        self._tensors -= self.places.keys()
        self.temporaries -= self.places.keys()
        self._padded = pad_rows(self.groups, self.temporaries, capabilities)
        self.reuses = self._reuse_dying_temporaries()
        self._padded = with_overwritten(self._padded, self.reuses)

    def __contains__(self, node: Node) -> bool:
        """Whether the node has memory of its own."""
        return node in self._tensors

    def __getitem__(self, node: Node) -> Stored:
        return Stored(node.dtype, self._sequence_lengths.get(node, 1), self._padded.get(node))

    def _reuse_dying_temporaries(self) -> dict[Node, Node]:
        """Buffer reuse: each temporary that may overwrite another, mapped to that other.

        The kernel must be the other's last reader, and read each element where it writes it. The
        new value must also be made from the old. NVIDIA's Vulkan compiler has moved a load behind
        the store that overwrote it, which it cannot do if the store needs that load.
        """
        readers: dict[Node, list[FusionGroup]] = defaultdict(list)
        for group in self.groups:
            for source in group.reads:
                readers[source].append(group)

        def can_be_last(group: FusionGroup, source: Node) -> bool:
            others = [x for x in readers[source] if x is not group]
            is_worth_waiting = source.size >= _LARGE_TEMPORARY and not any(
                x.ancestors & group.bit or kind_of(x.leader) is Kind.LOOP for x in others
            )
            return not others or is_worth_waiting

        reuses = {}
        for group in self.groups:
            leader = group.leader
            dying = [
                source
                for source, repeats in group.reads.items()
                if source in self.temporaries and repeats == {1} and can_be_last(group, source)
            ]
            for root in filter(self.temporaries.__contains__, group.roots):
                # The total of a row or a column is written by one thread while others still read.
                is_reduced = is_in_rows(leader) and root.size < leader.operands[0].size
                alike = [x for x in dying if self._lie_alike(x, root)]
                alike = [x for x in alike if x in _sources(root, group)]
                if alike and not is_reduced:
                    reuses[root] = alike[0]
                    dying.remove(alike[0])
                    for other in readers[alike[0]]:
                        if other is not group:
                            group.run_after(other)
        return reuses

    def _lie_alike(self, old: Node, new: Node) -> bool:
        is_equal = old.size == new.size and old.dtype is new.dtype
        return is_equal and self._padded.get(old) in (None, self._padded.get(new))


def _sources(root: Node, group: FusionGroup) -> list[Node]:
    """The nodes that `root` is computed from, as far back as the tensors that its kernel loads."""
    return topological_order([root], group.reads.__contains__)
