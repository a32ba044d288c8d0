"""Where the elements of a view lie in the tensor behind it, found by index arithmetic."""

import functools
import itertools
import math
from typing import Any, NamedTuple

from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Node, behind_views
from gradloom.graph.ops import VIEWS, Op
from gradloom.kernel.builder import within
from gradloom.kernel.index import ZERO, Coordinates, Index, flatten, lane, reshape, variable

# Views in which every element exists in the operand, so that no condition guards its load.
PLAIN_VIEWS = VIEWS - {Op.PAD, Op.REINDEX}
_ANSWERS_KEPT = 1024


def behind_plain_views(node: Node) -> Node:
    while node.op in PLAIN_VIEWS:
        node = node.operands[0]
    return node


def viewed(node: Node, at: Coordinates) -> Coordinates:
    """Where a plain view's element is in its operand."""
    shape = node.operands[0].shape
    match node.op:
        case Op.TRANSPOSE:
            return tuple(at[node.attribute.index(axis)] for axis in range(len(at)))
        case Op.BROADCAST:
            return tuple(ZERO if extent == 1 else i for i, extent in zip(at, shape, strict=True))
        case Op.SLICE:
            return tuple(
                i * step + start for i, (start, step) in zip(at, node.attribute, strict=True)
            )
    return reshape(at, node.shape, shape)


def locate(node: Node, at: Coordinates) -> tuple[Node, Index, list[Index]] | None:
    """Follow views to (the node behind them, the position there, the conditions for being there).

    None if a view fills with anything but zeros.
    """
    conditions: list[Index] = []
    while node.op in VIEWS:
        if node.op in PLAIN_VIEWS:
            at = viewed(node, at)
        else:
            ((_, at, own),), fill = choices_of(node, at)
            if any(fill):
                return None
            conditions += [condition for condition in own if condition.low < 0]
        node = node.operands[0]
    return node, flatten(at, node.shape), conditions


Choice = tuple[Node, Coordinates, list[Index]]


def choices_of(node: Node, at: Coordinates) -> tuple[list[Choice], bytes]:
    """Each (operand, coordinates in it, conditions), and the value where none of them holds."""
    x = node.operands[0]
    if node.op is Op.REINDEX:
        source, conditions = node.attribute.source(at, x.shape)
        return [(x, source, conditions)], node.attribute.fill
    if node.op is Op.PAD:
        starts, fill = node.attribute
        source = tuple(index - start for index, start in zip(at, starts, strict=True))
        padded = [axis for axis in range(len(at)) if x.shape[axis] != node.shape[axis]]
        conditions = [c for axis in padded for c in within(source[axis], x.shape[axis])]
        return [(x, source, conditions)], fill
    axis = node.attribute
    starts = itertools.accumulate((part.shape[axis] for part in node.operands), initial=0)
    choices = [
        (
            part,
            (*at[:axis], at[axis] - start, *at[axis + 1 :]),
            within(at[axis] - start, part.shape[axis]),
        )
        for part, start in zip(node.operands, starts, strict=False)
    ]
    return choices, build.encode(0, node.dtype)


def other_axis(axis: int) -> int:
    """Of a matrix's two axes, -1 and -2, the one that is not `axis`."""
    return -2 if axis == -1 else -1


@functools.lru_cache(_ANSWERS_KEPT)
def _interned(op: Op, operands: tuple[Node, ...], shape: Shape, dtype: DType, note: Any) -> Node:
    return Node(op, operands, shape, dtype, note)


def _stand_in(x: Node) -> Node:
    """The same views of an input. Equal layers get the very same node, and so share an answer."""
    views = []
    while x.op in VIEWS:
        views.append(x)
        x = x.operands[0]
    x = _interned(Op.INPUT, (), x.shape, x.dtype, None)
    for view in reversed(views):
        x = _interned(view.op, (x,), view.shape, view.dtype, view.attribute)
    return x


def is_in_chunks(x: Node, axis: int, length: int) -> bool:
    """Whether each aligned chunk of `length` elements along `axis` is one in memory too."""
    return _is_in_chunks(_stand_in(x), axis, length)


@functools.lru_cache(_ANSWERS_KEPT)
def _is_in_chunks(x: Node, axis: int, length: int) -> bool:
    at = [variable(0, extent - 1, None) for extent in x.shape]
    at[axis] = variable(0, (x.shape[axis] - 1) // length, None) * length + lane(length)
    located = locate(x, tuple(at))
    if located is None:
        return False
    _, position, conditions = located
    return (
        position.is_contiguous
        and position.at_lane(0).is_multiple_of(length)
        and all((condition // length).lanes == 1 for condition in conditions)
    )


class StridedMatrix(NamedTuple):
    """A matrix whose rows are contiguous in `source`, and evenly far apart."""

    source: Node
    offset: int
    stride: int  # the leading dimension: elements from the start of one row to the next
    extent: tuple[int, int]  # (columns, rows)


def as_strided_matrix(x: Node, axis: int) -> StridedMatrix | None:
    """How `x` is stored, if it is one such matrix, with rows that run along `axis` (-1 or -2)."""
    matrix = _as_strided_matrix(_stand_in(x), axis)
    return None if matrix is None else matrix._replace(source=behind_views(x))


@functools.lru_cache(_ANSWERS_KEPT)
def _as_strided_matrix(x: Node, axis: int) -> StridedMatrix | None:
    if math.prod(x.shape[:-2]) > 1:
        return None
    if x.op is Op.PAD and not any(map(any, x.attribute)):
        x = x.operands[0]  # a tile has zeros past the edges of its matrix anyway
    columns, rows = x.shape[axis], x.shape[other_axis(axis)]
    column, row = variable(0, columns - 1, None), variable(0, rows - 1, None)
    matrix = (row, column) if axis == -1 else (column, row)
    located = locate(x, (*(ZERO for _ in x.shape[:-2]), *matrix))
    if located is None:
        return None
    source, position, conditions = located
    stride = max((scale for _, scale in position.terms), default=0)
    if conditions or stride < columns or position != row * stride + column + position.constant:
        return None
    return StridedMatrix(source, position.constant, stride, (columns, rows))


def transposed_left_operand(product: Node) -> StridedMatrix | None:
    """The stored matrix Y, if the product is Yᵀ X. Its K axis then runs down Y's columns."""
    left = product.operands[0]
    return None if left.op is Op.PAD else as_strided_matrix(left, -2)


def summed_matrix(total: Node) -> StridedMatrix | None:
    """The stored matrix down whose columns a sum, or a partial column sum, adds."""
    (terms,) = total.operands
    if total.op is Op.PARTIAL_COLUMN_SUM:
        terms = build.reshape(terms, terms.shape[:2])
    return None if terms.op is Op.PAD else as_strided_matrix(terms, -1)
