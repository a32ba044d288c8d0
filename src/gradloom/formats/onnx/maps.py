"""Elementwise operations in ONNX."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from gradloom.dtypes import INT32_MAX, INT32_MIN, DType
from gradloom.formats.onnx.writer import Value, Writer
from gradloom.graph.attributes import IndexKind
from gradloom.graph.node import FlatNode
from gradloom.graph.ops import PREDICATES, Op

_OPERATORS = {
    Op.NEGATE: "Neg",
    Op.ABS: "Abs",
    Op.EXP: "Exp",
    Op.LOG: "Log",
    Op.SQRT: "Sqrt",
    Op.SIN: "Sin",
    Op.COS: "Cos",
    Op.TANH: "Tanh",
    Op.ERF: "Erf",
    Op.FLOOR: "Floor",
    Op.ROUND: "Round",
    Op.IS_NAN: "IsNaN",
    Op.ADD: "Add",
    Op.SUBTRACT: "Sub",
    Op.MULTIPLY: "Mul",
    Op.DIVIDE: "Div",
    Op.POWER: "Pow",
    Op.MAXIMUM: "Max",
    Op.MINIMUM: "Min",
    Op.LESS: "Less",
    Op.LESS_EQUAL: "LessOrEqual",
    Op.EQUAL: "Equal",
    Op.WHERE: "Where",
}
_LOGICAL = {Op.NOT: "Not", Op.AND: "And", Op.OR: "Or", Op.XOR: "Xor"}


def write_map(writer: Writer, node: FlatNode, operands: Sequence[Value]) -> str:
    names, dtype = [x.name for x in operands], operands[-1].dtype
    if node.op is Op.CAST:
        return _cast(writer, operands[0], node.dtype)
    if node.op is Op.CHECK_INDEX:
        return _check_index(writer, node, names[0])
    if node.op in _LOGICAL:
        return writer.add(("" if dtype is DType.BOOL else "Bitwise") + _LOGICAL[node.op], *names)
    # Runtimes have few kernels for bytes and booleans, so those take a detour through int32.
    is_narrow = dtype in (DType.BOOL, DType.UINT8, DType.INT8)
    if is_narrow:
        first = 1 if node.op is Op.WHERE else 0
        names[first:] = [writer.cast(name, DType.INT32) for name in names[first:]]
        dtype = DType.INT32
    if node.op in _COMPOSITES:
        result = _COMPOSITES[node.op](writer, dtype, *names)
    else:
        result = writer.add(_OPERATORS[node.op], *names)
    return writer.cast(result, node.dtype) if is_narrow and node.op not in PREDICATES else result


def _cast(writer: Writer, x: Value, dtype: DType) -> str:
    if x.dtype is not DType.FLOAT32 or dtype in (DType.BOOL, DType.FLOAT32):
        return writer.cast(x.name, dtype)
    # Ours saturates and takes NaN to 0, where ONNX leaves the result open.
    number = writer.add("Where", writer.add("IsNaN", x.name), writer.size(0, x.dtype), x.name)
    bounds = (writer.constant(bound, np.float64) for bound in (INT32_MIN, INT32_MAX))
    clipped = writer.add("Clip", writer.add("Cast", number, to=TensorProto.DOUBLE), *bounds)
    whole = writer.cast(clipped, DType.INT32)
    return whole if dtype is DType.INT32 else writer.cast(whole, dtype)


def _check_index(writer: Writer, node: FlatNode, indices: str) -> str:
    """Gather from 0, 1, 2, ...: it counts a negative index from the end, and fails past the end."""
    limit = writer.size(node.attribute.limit, DType.INT32)
    if node.attribute.kind is not IndexKind.POSITION:  # a negative token is a mistake too
        is_negative = writer.add("Less", indices, writer.size(0, DType.INT32))
        indices = writer.add("Where", is_negative, limit, indices)
    return writer.add("Gather", writer.count_to(limit), indices)


def _expm1(writer: Writer, dtype: DType, x: str) -> str:
    """As tanh(x / 2) (exp(x) + 1), which keeps its digits near 0."""
    half = writer.add("Tanh", writer.add("Div", x, writer.size(2, dtype)))
    return writer.add("Mul", half, writer.add("Add", writer.add("Exp", x), writer.size(1, dtype)))


def _log1p(writer: Writer, dtype: DType, x: str) -> str:
    """In float64, where 1 + x keeps the digits of a small x."""
    wide = writer.add("Cast", x, to=TensorProto.DOUBLE)
    total = writer.add("Add", wide, writer.constant(1, np.float64))
    return writer.cast(writer.add("Log", total), dtype)


def _remainder(writer: Writer, dtype: DType, a: str, b: str) -> str:
    """With the sign of the divisor, as in NumPy."""
    if dtype is DType.INT32:
        return writer.add("Mod", a, _nonzero(writer, b))
    rest = writer.add("Mod", a, b, fmod=1)  # with the sign of `a`, the only one for floats
    signs = writer.add("Mul", writer.add("Sign", rest), writer.add("Sign", b))
    signs_differ = writer.add("Less", signs, writer.size(0, dtype))
    return writer.add("Where", signs_differ, writer.add("Add", rest, b), rest)


def _floor_divide(writer: Writer, dtype: DType, a: str, b: str) -> str:
    multiple = writer.add("Sub", a, _remainder(writer, dtype, a, b))
    by_zero = writer.add("Equal", b, writer.size(0, dtype))
    if dtype is DType.INT32:
        return writer.add("Where", by_zero, b, writer.add("Div", multiple, _nonzero(writer, b)))
    quotient = writer.add("Round", writer.add("Div", multiple, b))
    return writer.add("Where", by_zero, writer.add("Div", a, b), quotient)


def _nonzero(writer: Writer, divisor: str) -> str:
    """An integer division by 0 gives 0 here, and may stop a runtime."""
    is_zero = writer.add("Equal", divisor, writer.size(0, DType.INT32))
    return writer.add("Where", is_zero, writer.size(1, DType.INT32), divisor)


_COMPOSITES: dict[Op, Callable[..., str]] = {
    Op.EXPM1: _expm1,
    Op.LOG1P: _log1p,
    Op.REMAINDER: _remainder,
    Op.FLOOR_DIVIDE: _floor_divide,
}
WRITTEN_MAPS = frozenset({*_OPERATORS, *_LOGICAL, *_COMPOSITES, Op.CAST, Op.CHECK_INDEX})
