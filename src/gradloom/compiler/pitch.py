"""Leaves gaps between the rows of a temporary that tensor cores read, so that each row is aligned.

Their tiles are fetched in rows of 128 bytes. One that straddles two lines of the cache takes twice
the requests, and a product of two such matrices takes 1.7 times as long on an H100.
"""

from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.factors import is_in_pieces, rows_in_memory
from gradloom.compiler.fuse import Group
from gradloom.compiler.layouts import Slice
from gradloom.dtypes import INT32_MAX, DType
from gradloom.graph.attributes import TensorCores
from gradloom.graph.node import Node
from gradloom.schedules.problems import round_up
from gradloom.schedules.tensor_core import PANEL

_SHORTEST_ROW = 2 * PANEL  # the gaps then add less than half


def pitches_of(groups: Sequence[Group], temporaries: dict[Node, DType]) -> dict[Node, Slice]:
    """Where the rows lie, for each temporary that is stored with gaps."""
    lengths: dict[Node, set[int]] = defaultdict(set)
    products = (x.leader for x in groups if isinstance(x.leader.attribute, TensorCores))
    for factor in (factor for product in products for factor in product.operands):
        if rows := rows_in_memory(factor, -1 if is_in_pieces(factor, -1) else -2):
            wraps = rows.offset % rows.stride + rows.extent[0] > rows.stride
            lengths[rows.source].add(0 if wraps else rows.stride)  # 0 rules gaps out
    pitches = {}
    for node, (length, *others) in lengths.items():
        is_ragged = length % PANEL and length > _SHORTEST_ROW and node.size % length == 0
        if is_ragged and not others and temporaries.get(node) is DType.BFLOAT16:
            pitches[node] = Slice(0, length, round_up(length, PANEL))
    return {node: pitch for node, pitch in pitches.items() if pitch.span(node.size) <= INT32_MAX}


def handed_back(pitches: dict[Node, Slice], reuses: dict[Node, Node]) -> dict[Node, Slice]:
    """With the pitches of the temporaries that those overwrite, whose rows must lie as theirs."""
    completed = dict(pitches)
    for node, pitch in pitches.items():
        while node in reuses:
            node = reuses[node]
            completed[node] = pitch
    return completed
