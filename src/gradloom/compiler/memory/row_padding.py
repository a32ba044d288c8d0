"""Row padding: unused elements after each row of a temporary that matrix units read.

NVIDIA's tiles are fetched in rows of 128 bytes. A row that straddles two cache lines takes twice
the requests, and a product of two such matrices takes 1.7 times as long on an H100.
"""

from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.fusion.groups import FusionGroup
from gradloom.compiler.lowering.layouts import Slice
from gradloom.compiler.queries import matrix_family_of
from gradloom.compiler.views import as_strided_matrix, is_in_chunks
from gradloom.dtypes import INT32_MAX
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.problems import round_up

_SHORTEST_ROW = 2  # in multiples of the alignment, so that padding adds less than half


def pad_rows(
    groups: Sequence[FusionGroup], temporaries: set[Node], capabilities: Capabilities
) -> dict[Node, Slice]:
    """Where the rows lie, for each temporary that is stored with padding between them."""
    # For each matrix, the (row length, alignment) that its readers want. None rules padding out.
    wishes: dict[Node, set[tuple[int, int] | None]] = defaultdict(set)
    for product in (x.leader for x in groups if x.leader.op is Op.MATMUL and x.leader.attribute):
        family = matrix_family_of(product, capabilities)
        assert family is not None
        for x in product.operands:
            if matrix := as_strided_matrix(x, -1 if is_in_chunks(x, -1, family.alignment) else -2):
                wraps = matrix.offset % matrix.stride + matrix.extent[0] > matrix.stride
                wishes[matrix.source].add(None if wraps else (matrix.stride, family.row_alignment))
    padded = {}
    for node, (wish, *others) in wishes.items():
        if wish is None or others or node not in temporaries:
            continue
        length, alignment = wish
        rows = Slice(0, length, round_up(length, alignment))
        is_ragged = length % alignment and length > _SHORTEST_ROW * alignment
        if is_ragged and node.size % length == 0 and rows.span(node.size) <= INT32_MAX:
            padded[node] = rows
    return padded


def with_overwritten(padded: dict[Node, Slice], reuses: dict[Node, Node]) -> dict[Node, Slice]:
    """A temporary that a padded one overwrites in place must have its rows padded the same way."""
    completed = dict(padded)
    for node, rows in padded.items():
        while node in reuses:
            node = reuses[node]
            completed[node] = rows
    return completed
