"""Arithmetic, comparisons and casts, with NumPy's broadcasting, and their gradient rules."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from gradloom.dtypes import FLOATS, HALVES, DType, Shape, requested_dtype
from gradloom.errors import DTypeError, ShapeError
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import PREDICATES, Op
from gradloom.tensors.context import context
from gradloom.tensors.ops.promotion import (
    PYTHON_TYPES,
    WeakFloat,
    cast,
    in_float32,
    promote,
    same_gradient,
    widened,
)
from gradloom.tensors.record import TensorLike, as_tensor, fused, record, with_gradient
from gradloom.tensors.tensor import Rule, Tensor

_LARGEST_MULTIPLIED_POWER = 8


def common_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    with_axes = {*shapes} - {()}
    if len(with_axes) <= 1:
        return with_axes.pop() if with_axes else ()
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(
            f"{name} cannot broadcast shapes {' and '.join(map(str, shapes))}: counted from the "
            "last axis, lengths must be equal or 1. Reshape one, or add an axis with [:, None]."
        ) from None


def sum_to_shape(gradient: Tensor, shape: Shape) -> Tensor:
    """The gradient of broadcasting from `shape`."""
    if gradient.shape == shape:
        return gradient
    aligned = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, extent in enumerate(aligned) if extent != gradient.shape[axis]]
    return gradient.sum(axes).reshape(shape)


def apply(op: Op, operands: Sequence[Tensor], *rules: Rule) -> Tensor:
    """Map `op` over broadcast operands. `rules` belong to the last operands, in order."""
    if operands[-1]._node.dtype in HALVES:
        return _apply_in_float32(op, operands, rules)
    nodes = [operand._node for operand in operands]
    shape = common_shape(op._name_.lower(), [node.shape for node in nodes])
    node = build.apply(op, *[x if x.shape == shape else _stretched(x, shape) for x in nodes])
    if not context.grad_enabled:
        return record(node)
    ruled = zip(operands[len(operands) - len(rules) :], rules, strict=True)
    return record(node, *[(operand, _summed(rule, operand.shape)) for operand, rule in ruled])


def _stretched(x: Node, shape: Shape) -> Node:
    """A number is one node of the full shape. Its broadcast would take two more nodes."""
    if x.op is Op.CONSTANT:
        return Node(Op.CONSTANT, (), shape, x.dtype, x.attribute)
    return build.broadcast(x, shape)


def _summed(rule: Rule, operand_shape: Shape) -> Rule:
    return lambda gradient, result: sum_to_shape(rule(gradient, result), operand_shape)


@fused
def _apply_in_float32(op: Op, operands: Sequence[Tensor], rules: Sequence[Rule]) -> Tensor:
    result = apply(op, [widened(operand) for operand in operands], *rules)
    return result if op in PREDICATES else cast(result, operands[-1]._node.dtype)


def astype(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """Convert to another type.

    A 16-bit float is the nearest one. On the way to an integer, a float rounds toward zero and
    saturates at int32's limits. An integer that does not fit 8 bits wraps.
    """
    source, target = as_tensor(x), requested_dtype(dtype)
    if source._node.dtype is target and type(source) is not WeakFloat:
        return source
    return record(build.cast(source._node, target), (source, same_gradient))


def as_bias(x: Tensor) -> Tensor:
    """`x`, marked as a layer's bias: in mixed precision, adding it keeps an activation 16-bit."""
    return _marked(x, build.bias)


def as_centred(x: Tensor) -> Tensor:
    """`x`, marked as summing to zero in each channel: such a sum shows every rounding."""
    return _marked(x, build.centred)


def _marked(x: Tensor, mark: Callable[[Node], Node]) -> Tensor:
    if context.trace is None or context.trace.precision == "f32":
        return x
    return record(mark(x._node), (x, lambda gradient, _: gradient))


def _numbers(name: str, *values: TensorLike) -> list[Tensor]:
    tensors = promote(*values)
    if tensors[0]._node.dtype is DType.BOOL:
        raise DTypeError(
            f"{name} takes numbers, but got only bool. Use ~ or ^ for logic, or convert with "
            ".astype('int32')."
        )
    return tensors


def negative(x: TensorLike) -> Tensor:
    """`-x`."""
    return apply(Op.NEGATE, _numbers("negative", x), lambda gradient, _: -gradient)


def abs(x: TensorLike) -> Tensor:
    """The absolute value. Its gradient at 0 is 0."""
    if isinstance(x, tuple) and hasattr(x, "imag"):  # a gl.fft.Complex
        magnitude: Tensor = operator.abs(x)  # type: ignore[arg-type]
        return magnitude
    operand = as_tensor(x)
    if operand._node.dtype in (DType.BOOL, DType.UINT8):
        return operand
    return apply(Op.ABS, [operand], lambda gradient, _: gradient * sign(operand))


@fused
def sign(x: TensorLike) -> Tensor:
    """-1, 0 or 1."""
    (x,) = _numbers("sign", x)
    if x._node.dtype is DType.UINT8:
        return minimum(x, 1)
    return where(x > 0, 1, where(x < 0, -1, x.detach()))


# The commonest operations are fused only to get shortcuts. Their operands are promoted outside, so
# that an eager call's Python number stays data.


def add(a: TensorLike, b: TensorLike) -> Tensor:
    """`a + b`."""
    return _add(*promote(a, b))


@fused
def _add(a: Tensor, b: Tensor) -> Tensor:
    op = Op.OR if a._node.dtype is DType.BOOL else Op.ADD
    return apply(op, [a, b], lambda gradient, _: gradient, lambda gradient, _: gradient)


def subtract(a: TensorLike, b: TensorLike) -> Tensor:
    """`a - b`."""
    return _subtract(*_numbers("subtract", a, b))


@fused
def _subtract(a: Tensor, b: Tensor) -> Tensor:
    return apply(Op.SUBTRACT, [a, b], lambda gradient, _: gradient, lambda gradient, _: -gradient)


def multiply(a: TensorLike, b: TensorLike) -> Tensor:
    """`a * b`."""
    return _multiply(*promote(a, b))


@fused
def _multiply(a: Tensor, b: Tensor) -> Tensor:
    op = Op.AND if a._node.dtype is DType.BOOL else Op.MULTIPLY
    return apply(op, [a, b], lambda gradient, _: gradient * b, lambda gradient, _: gradient * a)


def divide(a: TensorLike, b: TensorLike) -> Tensor:
    """`a / b`; of integers, as float32."""
    return _divide(*promote(a, b, at_least=DType.FLOAT32))


@fused
def _divide(a: Tensor, b: Tensor) -> Tensor:
    return apply(
        Op.DIVIDE,
        [a, b],
        lambda gradient, _: gradient / b,
        lambda gradient, quotient: -gradient * quotient / b,
    )


def floor_divide(a: TensorLike, b: TensorLike) -> Tensor:
    """`a // b`."""
    return apply(Op.FLOOR_DIVIDE, _numbers("floor_divide", a, b), zero_rule, zero_rule)


def remainder(a: TensorLike, b: TensorLike) -> Tensor:
    """What is left by `floor_divide`; it has the sign of `b`."""
    a, b = _numbers("remainder", a, b)
    return apply(
        Op.REMAINDER, [a, b], lambda gradient, _: gradient, lambda gradient, _: -gradient * (a // b)
    )


def zero_rule(gradient: Tensor, result: Tensor) -> Tensor:
    """The gradient rule of a step function."""
    return Tensor._of(build.constant(0, gradient.shape, DType.FLOAT32))


def power(base: TensorLike, exponent: TensorLike) -> Tensor:
    """`base ** exponent`."""
    if type(exponent) in (int, float):
        (base,) = promote(base, at_least=DType.FLOAT32 if type(exponent) is float else DType.BOOL)
        if base._node.dtype is DType.BOOL:
            base = cast(base, DType.UINT8)
        if exponent < 0 and base._node.dtype not in FLOATS:
            raise DTypeError(
                f"An integer tensor has no power {exponent}. Convert it with .astype('float32')."
            )
        if exponent in range(-_LARGEST_MULTIPLIED_POWER, _LARGEST_MULTIPLIED_POWER + 1):
            return _multiplied_power(base, int(exponent))
    return _general_power(*_numbers("power", base, exponent))


@in_float32("base", "exponent")
def _general_power(base: Tensor, exponent: Tensor) -> Tensor:
    def base_rule(gradient: Tensor, _: Tensor) -> Tensor:
        return gradient * where(exponent == 0, 0, exponent * base ** (exponent - 1))

    def exponent_rule(gradient: Tensor, result: Tensor) -> Tensor:
        positive = where(base == 0, 1, base)
        return gradient * result * apply(Op.LOG, [positive], lambda inner, _: inner / positive)

    return apply(Op.POWER, [base, exponent], base_rule, exponent_rule)


@in_float32("base")
@fused
def _multiplied_power(base: Tensor, exponent: int) -> Tensor:
    """A small whole power as products: exact where the general power is only close."""
    if exponent < 0:
        # The quotient's own rule squares the result, which overflows long before the gradient.
        def rule(gradient: Tensor, result: Tensor) -> Tensor:
            return gradient * (exponent * result / base)

        return with_gradient(1 / _multiplied_power(base, -exponent), (base, rule))
    if exponent == 0:
        return record(build.constant(1, base.shape, base._node.dtype), (base, zero_rule))
    if exponent == 1:
        return base
    half = _multiplied_power(base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _extreme(op: Op, a: TensorLike, b: TensorLike) -> Tensor:
    a, b = promote(a, b)
    if a._node.dtype is DType.BOOL:
        return apply(Op.OR if op is Op.MAXIMUM else Op.AND, [a, b])
    loses = operator.lt if op is Op.MAXIMUM else operator.gt

    def rule(own: Tensor, other: Tensor) -> Rule:
        # A tie shares the gradient, as in PyTorch.
        return lambda gradient, _: where(
            loses(own, other), 0, where(own == other, gradient * 0.5, gradient)
        )

    return apply(op, [a, b], rule(a, b), rule(b, a))


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger of the two, element by element."""
    return _extreme(Op.MAXIMUM, a, b)


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The smaller of the two, element by element."""
    return _extreme(Op.MINIMUM, a, b)


@fused
def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """Limit `x` to a range. An element on a limit keeps its whole gradient. NaN gives NaN."""
    result = as_tensor(x)
    for limit, is_beyond in (min, less), (max, greater):
        if limit is not None:
            takes_limit = is_beyond(result, limit)
            if type(limit) not in PYTHON_TYPES or math.isnan(limit):
                takes_limit |= apply(Op.IS_NAN, promote(limit, at_least=DType.FLOAT32))
            result = where(takes_limit, limit, result)
    return result


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where `condition` is true, and `b` elsewhere."""
    condition = cast(as_tensor(condition), DType.BOOL)
    return apply(
        Op.WHERE,
        [condition, *promote(a, b)],
        lambda gradient, _: where(condition, gradient, 0),
        lambda gradient, _: where(condition, 0, gradient),
    )


def _compare(op: Op, a: TensorLike, b: TensorLike) -> Tensor:
    # As int32 at least, so that a uint8 can be compared with -1 or 300.
    return apply(op, promote(a, b, at_least=DType.INT32))


def less(a: TensorLike, b: TensorLike) -> Tensor:
    """`a < b`."""
    return _compare(Op.LESS, a, b)


def less_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`a <= b`."""
    return _compare(Op.LESS_EQUAL, a, b)


def greater(a: TensorLike, b: TensorLike) -> Tensor:
    """`a > b`."""
    return _compare(Op.LESS, b, a)


def greater_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`a >= b`."""
    return _compare(Op.LESS_EQUAL, b, a)


def equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`a == b`."""
    return _compare(Op.EQUAL, a, b)


def not_equal(a: TensorLike, b: TensorLike) -> Tensor:
    """`a != b`."""
    return invert(equal(a, b))


def _bitwise(op: Op, *values: TensorLike) -> Tensor:
    operands = promote(*values)
    if (dtype := operands[0]._node.dtype) in FLOATS:
        raise DTypeError(
            f"The operators &, |, ^ and ~ take bool or integers, but got {dtype}. Put each "
            "comparison in brackets, as in (x > 0) & (x < 1)."
        )
    return apply(op, operands)


def invert(x: TensorLike) -> Tensor:
    """`~x`."""
    return _bitwise(Op.NOT, x)


def bitwise_and(a: TensorLike, b: TensorLike) -> Tensor:
    """`a & b`."""
    return _bitwise(Op.AND, a, b)


def bitwise_or(a: TensorLike, b: TensorLike) -> Tensor:
    """`a | b`."""
    return _bitwise(Op.OR, a, b)


def bitwise_xor(a: TensorLike, b: TensorLike) -> Tensor:
    """`a ^ b`."""
    return _bitwise(Op.XOR, a, b)


def _truths(*values: TensorLike) -> list[Tensor]:
    return [cast(as_tensor(value), DType.BOOL) for value in values]


def logical_not(x: TensorLike) -> Tensor:
    """Whether each element is false."""
    return apply(Op.NOT, _truths(x))


def logical_and(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether both are true."""
    return apply(Op.AND, _truths(a, b))


def logical_or(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether either is true."""
    return apply(Op.OR, _truths(a, b))


def logical_xor(a: TensorLike, b: TensorLike) -> Tensor:
    """Whether exactly one is true."""
    return apply(Op.XOR, _truths(a, b))
