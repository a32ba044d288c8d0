"""Works out which blocks of an attention a mask leaves visible, so that kernels skip the rest.

schedules/attention_steps.py describes the result.
"""

from gradloom.dtypes import INT32_MAX, DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_views
from gradloom.graph.ops import Op
from gradloom.schedules.attention_steps import REACH_BLOCK
from gradloom.schedules.problems import ceiling_divide

_SHORTEST = 512  # With fewer queries or keys, little could be skipped.
# A key whose bias is this far below the largest has a weight of exactly 0, whatever its score. So
# masks of -inf and of the lowest float are skipped, but not those of -1e9.
_HIDDEN = -1e30


def _before_broadcast(x: Node) -> Node:
    return x.operands[0] if x.op is Op.BROADCAST else x


def has_reach(bias: Node) -> bool:
    """Whether the bias may be a mask that is worth a search: a selection, or shared by heads."""
    source = behind_views(bias)
    is_like_mask = source.op is Op.WHERE or 4 * source.size <= bias.size
    is_addressable = _before_broadcast(bias).size <= INT32_MAX // 2
    is_long = min(bias.shape[2:]) >= _SHORTEST
    return source.op is not Op.CONSTANT and is_like_mask and is_long and is_addressable


def _in_blocks(holds: Node) -> Node:
    """1 for each pair of blocks in which the condition holds anywhere, and otherwise 0."""
    shape = holds.shape
    (rows, height), (columns, width) = (
        (ceiling_divide(extent, REACH_BLOCK), min(extent, REACH_BLOCK)) for extent in shape[2:]
    )
    padded = build.padded_to(
        build.cast(holds, DType.INT32), (*shape[:2], rows * height, columns * width)
    )
    return build.reduce(
        Op.MAX, build.reshape(padded, (*shape[:2], rows, height, columns, width)), [3, 5]
    )


def _with(op: Op, x: Node, number: float) -> Node:
    return build.apply(op, x, build.constant(number, x.shape, x.dtype))


def _span(is_inside: Node, *, has_gaps: bool) -> list[Node]:
    """For each row of blocks, the first for which this holds and the end of the last.

    Unless the span may have gaps, one that has any is made empty.
    """
    shape, count = is_inside.shape, is_inside.shape[-1]

    def over_row(op: Op, numbers: Node, otherwise: int) -> Node:
        others = build.constant(otherwise, shape, DType.INT32)
        return build.reduce(op, build.apply(Op.WHERE, is_inside, numbers, others), [3])

    numbers = build.broadcast(build.iota((count,)), shape)
    start, stop = over_row(Op.MIN, numbers, count), over_row(Op.MAX, _with(Op.ADD, numbers, 1), 0)
    if not has_gaps:
        length = over_row(Op.SUM, build.constant(1, shape, DType.INT32), 0)
        is_whole = build.apply(Op.EQUAL, build.apply(Op.ADD, start, length), stop)
        stop = build.apply(Op.WHERE, is_whole, stop, start)
    return [build.reshape(x, (*shape[:-1], 1)) for x in (start, stop)]


def reach_of(bias: Node, largest: Node) -> Node:
    """[batch, heads, blocks of queries and then of keys, 4]"""
    # An axis along which the mask does not change keeps a length of 1 for as long as it can.
    sources = _before_broadcast(bias), _before_broadcast(largest)
    shape = tuple(map(max, *(x.shape for x in sources)))
    own, largest = (build.broadcast(x, shape) for x in sources)
    is_hidden = _with(Op.LESS, build.apply(Op.SUBTRACT, own, largest), _HIDDEN)
    is_plain = build.apply(Op.AND, _with(Op.EQUAL, own, 0), _with(Op.EQUAL, largest, 0))
    blocks = (*shape[:2], *(ceiling_divide(extent, REACH_BLOCK) for extent in bias.shape[2:]))
    # A NaN is neither hidden nor plain.
    visible, plain = (
        _with(Op.EQUAL, build.broadcast(_in_blocks(build.apply(Op.NOT, x)), blocks), wanted)
        for x, wanted in ((is_hidden, 1), (is_plain, 0))
    )
    by_key = [build.transpose_matrices(x) for x in (visible, plain)]
    both = [
        build.concatenate([*_span(seen, has_gaps=True), *_span(clear, has_gaps=False)], 3)
        for seen, clear in ((visible, plain), by_key)
    ]
    reach = build.copy_of(build.concatenate(both, 2))
    return build.broadcast(reach, (*bias.shape[:2], *reach.shape[2:]))
