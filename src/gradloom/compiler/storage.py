"""Decides which nodes are stored, as what type, and which of them share their memory."""

from collections import Counter
from collections.abc import Sequence

from gradloom.compiler.fuse import Group
from gradloom.compiler.inline import behind_views, is_in_rows
from gradloom.compiler.joins import place_parts
from gradloom.compiler.loops import Loop
from gradloom.compiler.lower import Stored
from gradloom.compiler.pitch import handed_back, pitches_of
from gradloom.compiler.precision import narrow_nodes
from gradloom.dtypes import DType
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities


class Storage:
    """Making one may take kernels out of `groups`: see `joins`."""

    def __init__(
        self,
        groups: list[Group],
        loops: dict[Group, Loop],
        results: Sequence[Node],
        outputs: Sequence[Node],
        overwrites: dict[Node, Node],
        rows: dict[Node, int],
        capabilities: Capabilities,
    ) -> None:
        # What the caller gets only a view of, as after widening, keeps its digits too.
        self.outputs = {*outputs, *map(behind_views, outputs)}
        self.overwrites = overwrites  # new state -> the input that it replaces
        self._rows = rows

        stored = {*results, *overwrites, *(source for group in groups for source in group.reads)}
        scratch = {x for group, loop in loops.items() for x in (*group.roots[1:], *loop.scratch)}
        computed = {node for node in stored if node.op is not Op.INPUT} | scratch
        narrow = narrow_nodes(results) - set(results) if capabilities.has_tensor_cores else set()
        narrow.difference_update(self.outputs, (x for group in loops for x in group.reads))
        self._types = {x: DType.BFLOAT16 if x in narrow else x.dtype for x in stored | scratch}
        self.temporaries = {x: self._types[x] for x in computed - {*outputs, *overwrites}}

        self.places = place_parts(groups, self.temporaries, capabilities)
        for part in self.places:
            del self._types[part], self.temporaries[part]
        self._pitches = pitches_of(groups, self.temporaries)
        self.reuses = self._reuse_dying_temporaries(groups)
        self._pitches = handed_back(self._pitches, self.reuses)

    def __contains__(self, node: Node) -> bool:
        """Whether the node is a tensor in its own right."""
        return node in self._types

    def __getitem__(self, node: Node) -> Stored:
        return Stored(self._types[node], self._rows.get(node, 1), self._pitches.get(node))

    def _reuse_dying_temporaries(self, groups: Sequence[Group]) -> dict[Node, Node]:
        """Temporaries that overwrite another, element by element, in its only reader."""
        readers = Counter(source for group in groups for source in group.reads)
        reuses = {}
        for group in groups:
            leader = group.leader
            dying = [
                source
                for source, repeats in group.reads.items()
                if source in self.temporaries and readers[source] == 1 and repeats == {1}
            ]
            for root in filter(self.temporaries.__contains__, group.roots):
                # A row's or a band's total is written by one thread while others may still read.
                is_reduced = is_in_rows(leader) and root.size < leader.operands[0].size
                alike = [x for x in dying if self._lie_alike(x, root)]
                if alike and not is_reduced:
                    reuses[root] = alike[0]
                    dying.remove(alike[0])
        return reuses

    def _lie_alike(self, old: Node, new: Node) -> bool:
        is_equal = old.size == new.size and self._types[old] is self._types[new]
        return is_equal and self._pitches.get(old) in (None, self._pitches.get(new))
