"""Computes with rows that are filled up to whole pieces, where tensor cores need them so anyway.

A product's operand whose rows are no multiple of 8 long is copied into rows that are. That costs a
kernel, and whatever made the operand cannot use aligned vectors. Here the maps that lead up to such
a copy, and the products before them, work on the *wide* rows instead. The extra columns hold any
values, and are masked where a row is reduced or multiplied.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gradloom.compiler.inline import is_row_reduction
from gradloom.compiler.updates import copy_of
from gradloom.dtypes import DType, Scalar, Shape
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, Op
from gradloom.schedules.problems import round_up
from gradloom.schedules.tensor_core import PIECE

# An index from an extra column must not be reported, and a NARROW is laid out for its readers.
_WIDENED_MAPS = MAPS - {Op.CHECK_INDEX, Op.NARROW}


def _wide_shape(x: Node) -> Shape:
    return (*x.shape[:-1], round_up(x.shape[-1], PIECE))


def _is_regrouping(x: Node) -> bool:
    """Whether `x` is its operand's rows in their order."""
    return x.op in ORDER_KEEPING_VIEWS and x.shape[-1:] == x.operands[0].shape[-1:]


def _can_widen(x: Node) -> bool:
    is_ragged = bool(x.shape) and x.shape[-1] % PIECE != 0
    return is_ragged and (x.op in _WIDENED_MAPS or x.op is Op.MATMUL or _is_regrouping(x))


def _copied(node: Node) -> Node | None:
    """The node of whose rows this is an aligned copy, if it is one."""
    if node.op is not Op.NARROW or (padded := node.operands[0]).op is not Op.PAD:
        return None
    (x,), (starts, fill) = padded.operands, padded.attribute
    if any(starts) or any(fill) or padded.shape != _wide_shape(x):
        return None
    while _is_regrouping(x):
        x = x.operands[0]
    return x if _can_widen(x) else None


def _widened_with(copied: Iterable[Node], order: list[Node], results: Sequence[Node]) -> set[Node]:
    """All that maps connect to the copied nodes, unless a result is among it: results are dense."""
    neighbours: dict[Node, list[Node]] = defaultdict(list)
    for node in order:
        if node.op is not Op.MATMUL and _can_widen(node):
            for operand in filter(_can_widen, node.operands):
                neighbours[node].append(operand)
                neighbours[operand].append(node)

    def reached(starts: Iterable[Node]) -> set[Node]:
        found, waiting = set(), list(starts)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += neighbours[node]
        return found

    return reached(copied) - reached(map(behind_reshapes, results))


def _padded(x: Node) -> Node:
    """A view of `x` with wide rows."""
    shape = _wide_shape(x)
    if x.op is Op.SLICE and x.operands[0].shape == shape and set(x.attribute) == {(0, 1)}:
        return x.operands[0]
    return build.pad(x, [(0, wide - own) for wide, own in zip(shape, x.shape, strict=True)])


def _filled_up(x: Node) -> Node:
    """A map's operand with wide rows, whose loads test for the edge as little as they can."""
    shape = _wide_shape(x)
    if x.op is Op.CONSTANT or (x.op is Op.IOTA and x.size == x.shape[-1]):
        return Node(x.op, (), shape, x.dtype, x.attribute)
    if _is_regrouping(x) and x.op is Op.RESHAPE:
        return build.reshape(_filled_up(x.operands[0]), shape)
    if x.op is Op.BROADCAST:
        (source,) = x.operands
        if source.shape[-1] > 1:
            source = _filled_up(source)
            if behind_reshapes(source).op is Op.PAD:
                source = copy_of(source)  # such as a bias, which is loaded many times
        return build.broadcast(source, shape)
    return _padded(x)


def _masked(x: Node, columns: int, fill: Scalar) -> Node:
    row = x.shape[-1:]
    is_real = build.apply(Op.LESS, build.iota(row), build.constant(columns, row, DType.INT32))
    otherwise = build.constant(fill, x.shape, x.dtype)
    return build.apply(Op.WHERE, build.broadcast(is_real, x.shape), x, otherwise)


def widen_rows(results: Sequence[Node]) -> list[Node]:
    """For a graph whose products have their aligned copies."""
    order = topological_order(results)
    copies = {node: x for node in order if (x := _copied(node))}
    if not copies:
        return list(results)
    copied = set(copies.values())
    widened = _widened_with(copied, order, results)
    same: dict[Node, Node] = {}  # with the old node's values
    wide: dict[Node, Node] = {}

    def widen(node: Node) -> Node:
        if node.op is Op.MATMUL:
            operands = [same[node.operands[0]], _padded(same[node.operands[1]])]
        else:
            operands = [wide.get(x) or _filled_up(same[x]) for x in node.operands]
        own = Node(node.op, tuple(operands), _wide_shape(node), node.dtype, node.attribute)
        return _masked(own, node.shape[-1], 0) if node in copied else own

    for node in order:
        rows = node.operands[0] if is_row_reduction(node) else None
        rows = rows.operands[0] if rows and rows.op is Op.RESHAPE else None
        if node in widened:
            wide[node] = widen(node)
            same[node] = build.strided_slice(wide[node], [*map(range, node.shape)])
        elif node in copies and copies[node] in widened:
            same[node] = build.reshape(build.apply(Op.NARROW, wide[copies[node]]), node.shape)
        elif rows in wide and rows.shape[-1] == node.operands[0].shape[1]:
            terms = _masked(wide[rows], rows.shape[-1], build.identity_of(node.op, node.dtype))
            same[node] = node.with_operands([build.reshape(terms, (node.size, terms.shape[-1], 1))])
        elif node.operands:
            same[node] = node.with_operands(same[x] for x in node.operands)
        else:
            same[node] = node
    return [same[node] for node in results]
