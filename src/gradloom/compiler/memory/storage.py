"""Decides which nodes are stored, in what layout, and which of them share their memory."""

from collections import Counter
from collections.abc import Sequence

from gradloom.compiler.fusion.groups import FusionGroup
from gradloom.compiler.fusion.kinds import is_in_rows
from gradloom.compiler.lowering.lower import Stored
from gradloom.compiler.memory.concatenation import concatenate_in_place
from gradloom.compiler.memory.row_padding import pad_rows, with_overwritten
from gradloom.graph.node import Node, behind_views
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities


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

        The kernel must be the other's only reader, and read each element where it writes it.
        """
        readers = Counter(source for group in self.groups for source in group.reads)
        reuses = {}
        for group in self.groups:
            leader = group.leader
            dying = [
                source
                for source, repeats in group.reads.items()
                if source in self.temporaries and readers[source] == 1 and repeats == {1}
            ]
            for root in filter(self.temporaries.__contains__, group.roots):
                # The total of a row or a column is written by one thread while others still read.
                is_reduced = is_in_rows(leader) and root.size < leader.operands[0].size
                alike = [x for x in dying if self._lie_alike(x, root)]
                if alike and not is_reduced:
                    reuses[root] = alike[0]
                    dying.remove(alike[0])
        return reuses

    def _lie_alike(self, old: Node, new: Node) -> bool:
        is_equal = old.size == new.size and old.dtype is new.dtype
        return is_equal and self._padded.get(old) in (None, self._padded.get(new))
