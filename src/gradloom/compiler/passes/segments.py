"""Scatter-add by sorting: its cost follows the number of items, however skewed their rows are.

A GPU's scatter kernel adds the items of a row one after another, so a frequent token would hold up
a whole step. Here the items are sorted by their row instead, which makes each row's items a
*segment*. A hierarchical scan then sums all segments at once:

    level 0    running sums within each chunk of the sorted items
    level 1    the same over the last sum of each chunk of level 0, and so on

A segment's total is its last running sum, plus what each higher level carries into that chunk. The
order of these sums depends on the indices alone, so results repeat bit for bit. The table itself
ends up as a map of gathers, which fuses into whatever reads it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradloom.compiler.passes.sorting import stored
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for

_CHUNK = 32
# A kernel that may add this many items to one row takes as long as the launches of a sort.
_MOST_ITEMS_IN_TURN = 1024


class _Level(NamedTuple):
    keys: Node  # [count], in ascending order
    sums: Node  # [count, width]


def _with(op: Op, x: Node, number: int) -> Node:
    return build.apply(op, x, build.constant(number, x.shape, x.dtype))


def _picked(x: Node, positions: Node) -> Node:
    return build.reshape(build.gather(build.reshape(x, (x.size, 1)), positions), positions.shape)


def _rows_where(condition: Node, rows: Node) -> Node:
    """The rows for which the condition holds, and zeros in place of the others."""
    by_element = build.broadcast(build.reshape(condition, (condition.size, 1)), rows.shape)
    return build.apply(Op.WHERE, by_element, rows, build.constant(0, rows.shape, rows.dtype))


def _levels(keys: Node, values: Node, dtype: DType) -> list[_Level]:
    sums = Node(Op.SEGMENT_SCAN, (values, keys), values.shape, dtype, _CHUNK)
    count, width = values.shape
    if not (ends := range(_CHUNK - 1, count - 1, _CHUNK)):  # the last chunk carries into none
        return [_Level(keys, sums)]
    carried = build.strided_slice(sums, [ends, range(width)])
    return [_Level(keys, sums), *_levels(build.strided_slice(keys, [ends]), carried, dtype)]


def _totals(levels: Sequence[_Level], ends: Node, keys: Node) -> Node:
    """The sum of each key's items before an end. It is zero unless the last of them has the key."""
    level, *higher = levels
    last = _with(Op.MAXIMUM, _with(Op.SUBTRACT, ends, 1), 0)
    sums = build.gather(level.sums, last)
    if higher:
        sums = build.apply(
            Op.ADD, sums, _totals(higher, _with(Op.FLOOR_DIVIDE, last, _CHUNK), keys)
        )
    has_key = build.apply(Op.EQUAL, _picked(level.keys, last), keys)
    return _rows_where(build.apply(Op.AND, build.apply(Op.LESS, last, ends), has_key), sums)


def _by_sorting(node: Node) -> Node:
    values, indices = node.operands
    (_, count, width), rows = values.shape, node.shape[1]
    dtype = DType.INT32 if node.dtype is DType.INT32 else DType.FLOAT32
    indices = stored(indices)
    order = build.reshape(build.argsort(indices, count, is_descending=False), (count,))
    keys = build.copy_of(_picked(indices, order))
    levels = _levels(keys, build.gather(build.reshape(values, (count, width)), order), dtype)
    ends = Node(Op.SEGMENT_END, (keys,), (rows,), DType.INT32)
    if rows <= count:
        table = _totals(levels, ends, build.iota((rows,)))
    else:
        # Most rows are empty, so the totals are worked out for every end that a segment may have.
        totals = _totals(levels, build.iota((count + 1,)), build.pad(keys, [(1, 0)]))
        table = build.gather(totals, ends)
    return build.reshape(build.cast(table, node.dtype), node.shape)


def _needs_sorting(node: Node, capabilities: Capabilities) -> bool:
    if node.op is not Op.SCATTER_ADD or not capabilities.has_workgroups:
        return False
    parts, count = node.operands[1].shape
    in_turn = family_for(capabilities).scatter_count(capabilities, count, node.size)
    return parts == 1 and in_turn > _MOST_ITEMS_IN_TURN


def scatter_by_sorting(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(
        results, lambda x: _by_sorting(x) if _needs_sorting(x, target.capabilities) else x
    )
