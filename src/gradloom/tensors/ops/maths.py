"""The functions of one number, and their gradient rules."""

import math

import numpy as np

from gradloom.dtypes import FLOATS, LARGEST_HALF, DType
from gradloom.graph.ops import Op
from gradloom.tensors.ops.arithmetic import apply, where, zero_rule
from gradloom.tensors.ops.promotion import in_float32, promote, widened
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.tensor import Tensor


def as_float(x: TensorLike) -> Tensor:
    """`x` as float32."""
    return widened(promote(x, at_least=DType.FLOAT32)[0])


@in_float32("x")
def exp(x: TensorLike) -> Tensor:
    """e to the power of `x`."""
    return apply(Op.EXP, [as_float(x)], lambda gradient, result: gradient * result)


@in_float32("x")
def expm1(x: TensorLike) -> Tensor:
    """exp(x) - 1, accurate near zero."""
    x = as_float(x)
    return apply(Op.EXPM1, [x], lambda gradient, _: gradient * exp(x))


@in_float32("x")
def log(x: TensorLike) -> Tensor:
    """The natural logarithm."""
    x = as_float(x)
    return apply(Op.LOG, [x], lambda gradient, _: gradient / x)


@in_float32("x")
def log1p(x: TensorLike) -> Tensor:
    """log(1 + x), accurate near zero."""
    x = as_float(x)
    return apply(Op.LOG1P, [x], lambda gradient, _: gradient / (1 + x))


@in_float32("x")
@fused
def log2(x: TensorLike) -> Tensor:
    """The logarithm to base 2."""
    x = rest = as_float(x)
    # Powers of two come off first, without rounding, so that log2(8192) is not 12.999999.
    whole: Tensor | int = 0
    for bits in 64, 32, 16, 8, 4, 2, 1:
        is_large, is_small = rest >= 2.0**bits, rest <= 2.0**-bits
        rest = rest * where(is_large, 2.0**-bits, where(is_small, 2.0**bits, 1))
        whole = whole + where(is_large, bits, where(is_small, -bits, 0))
    value = whole + log(rest) / math.log(2)
    return with_gradient(value, (x, lambda gradient, _: gradient / x / math.log(2)))


@in_float32("x")
@fused
def log10(x: TensorLike) -> Tensor:
    """The logarithm to base 10."""
    return log(x) / math.log(10)


@in_float32("x")
def sqrt(x: TensorLike) -> Tensor:
    """The square root."""
    return apply(Op.SQRT, [as_float(x)], lambda gradient, result: gradient / (2 * result))


@in_float32("x")
@fused
def rsqrt(x: TensorLike) -> Tensor:
    """`1 / sqrt(x)`."""
    x = as_float(x)
    return with_gradient(1 / sqrt(x), (x, lambda gradient, result: gradient * (-0.5 * result / x)))


def square(x: TensorLike) -> Tensor:
    """`x * x`."""
    return as_tensor(x) ** 2


@in_float32("x")
def sin(x: TensorLike) -> Tensor:
    """The sine of radians."""
    x = as_float(x)
    return apply(Op.SIN, [x], lambda gradient, _: gradient * cos(x))


@in_float32("x")
def cos(x: TensorLike) -> Tensor:
    """The cosine of radians."""
    x = as_float(x)
    return apply(Op.COS, [x], lambda gradient, _: -gradient * sin(x))


@in_float32("x")
@fused
def tan(x: TensorLike) -> Tensor:
    """The tangent of radians."""
    return sin(x) / cos(x)


@in_float32("x")
def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent."""
    return _tanh(as_float(x))


@fused  # for the shortcut
def _tanh(x: Tensor) -> Tensor:
    return apply(Op.TANH, [x], lambda gradient, result: gradient * (1 - result * result))


@in_float32("x")
def erf(x: TensorLike) -> Tensor:
    """The error function."""
    x = as_float(x)
    return apply(Op.ERF, [x], lambda gradient, _: gradient * (2 / math.sqrt(math.pi) * exp(-x * x)))


def _whole(op: Op, x: TensorLike) -> Tensor:
    x = as_tensor(x)
    return apply(op, [x], zero_rule) if x._node.dtype in FLOATS else x


def floor(x: TensorLike) -> Tensor:
    """The nearest whole number that is not greater."""
    return _whole(Op.FLOOR, x)


@fused
def ceil(x: TensorLike) -> Tensor:
    """The nearest whole number that is not less."""
    x = as_tensor(x)
    return -floor(-x) if x._node.dtype in FLOATS else x


def round(x: TensorLike) -> Tensor:
    """The nearest whole number; a half goes to the even one."""
    return _whole(Op.ROUND, x)


@fused
def trunc(x: TensorLike) -> Tensor:
    """The nearest whole number toward zero."""
    x = as_tensor(x)
    return where(x < 0, ceil(x), floor(x))


def isnan(x: TensorLike) -> Tensor:
    """Whether each element is NaN."""
    return apply(Op.IS_NAN, [as_float(x)])


@fused
def isinf(x: TensorLike) -> Tensor:
    """Whether each element is infinite."""
    return (abs(as_float(x)) == math.inf) & ~isnan(x)


@fused
def isfinite(x: TensorLike) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return ~(isinf(x) | isnan(x))


@fused
def nan_to_num(
    x: TensorLike, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`x` with numbers in place of NaN and the infinities; by default 0 and the type's limits."""
    x = as_tensor(x)
    if x._node.dtype not in FLOATS:
        return as_tensor(x)
    largest = LARGEST_HALF.get(x._node.dtype, float(np.finfo(np.float32).max))
    above, below = largest if posinf is None else posinf, -largest if neginf is None else neginf
    limit = where(x > 0, float(above), below).astype(x.dtype)
    return where(isnan(x), nan, where(isinf(x), limit, x))
