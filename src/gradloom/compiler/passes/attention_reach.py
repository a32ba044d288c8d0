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


def _visible_blocks(bias: Node, largest: Node) -> Node:
    """1 for each pair of blocks in which a query sees a key: [batch, heads, blocks, blocks].

    Axes along which the mask does not change have a length of 1.
    """
    bias, largest = _before_broadcast(bias), _before_broadcast(largest)
    shape = tuple(map(max, bias.shape, largest.shape))
    below = build.apply(Op.SUBTRACT, *(build.broadcast(x, shape) for x in (bias, largest)))
    is_hidden = build.apply(Op.LESS, below, build.constant(_HIDDEN, shape, DType.FLOAT32))
    visible = build.cast(build.apply(Op.NOT, is_hidden), DType.INT32)  # as a NaN must be
    (rows, height), (columns, width) = (
        (ceiling_divide(extent, REACH_BLOCK), min(extent, REACH_BLOCK)) for extent in shape[2:]
    )
    padded = build.padded_to(visible, (*shape[:2], rows * height, columns * width))
    return build.reduce(
        Op.MAX, build.reshape(padded, (*shape[:2], rows, height, columns, width)), [3, 5]
    )


def _bounds(visible: Node) -> Node:
    """For each row of blocks, the first visible one and the end of the last: [..., rows, 2]."""
    shape, count = visible.shape, visible.shape[-1]

    def filled(value: int) -> Node:
        return build.constant(value, shape, DType.INT32)

    numbers = build.broadcast(build.iota((count,)), shape)
    is_hidden = build.apply(Op.EQUAL, visible, filled(0))
    firsts = build.apply(Op.WHERE, is_hidden, filled(count), numbers)
    ends = build.apply(Op.WHERE, is_hidden, filled(0), build.apply(Op.ADD, numbers, filled(1)))
    both = build.reduce(Op.MIN, firsts, [3]), build.reduce(Op.MAX, ends, [3])
    return build.concatenate([build.reshape(x, (*shape[:-1], 1)) for x in both], 3)


def reach_of(bias: Node, largest: Node) -> Node:
    """[batch, heads, blocks of queries and then of keys, 2]"""
    visible = _visible_blocks(bias, largest)
    blocks = (ceiling_divide(extent, REACH_BLOCK) for extent in bias.shape[2:])
    visible = build.broadcast(visible, (*visible.shape[:2], *blocks))
    both = [_bounds(visible), _bounds(build.transpose_matrices(visible))]
    reach = build.copy_of(build.concatenate(both, 2))
    return build.broadcast(reach, (*bias.shape[:2], *reach.shape[2:]))
