"""Reductions, and their gradient rules."""

import builtins
import math

from gradloom.dtypes import FLOATS, INT32_MAX, DType, Shape, promoted
from gradloom.errors import ShapeError
from gradloom.graph import build
from gradloom.graph.ops import Op
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.axes import resolve_axes, resolve_axis
from gradloom.tensors.ops.maths import as_float, exp, isinf, isnan, log, sqrt
from gradloom.tensors.ops.overflow import checked_int32
from gradloom.tensors.ops.promotion import in_float32, promote
from gradloom.tensors.ops.shapes import broadcast_to, strided_slice
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, as_tensor, fused, record
from gradloom.tensors.tensor import Axes, Tensor

_LARGEST_TERMS = {DType.UINT8: 255, DType.INT8: 128, DType.INT32: INT32_MAX}


def _kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def _count(name: str, x: Tensor, axis: Axes) -> int:
    return math.prod(x.shape[position] for position in resolve_axes(name, axis, x.shape))


@numpy_keywords
@in_float32("x")
def sum(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The sum; of integers or bool, as int32, or an error if it does not fit."""
    x = as_tensor(x)
    axes = resolve_axes("sum", axis, x.shape)
    largest = _LARGEST_TERMS.get(x._node.dtype)
    if largest is not None and largest * _count("sum", x, axes) > INT32_MAX:
        return _checked_sum(x, axes, keepdims)
    return _sum(x, axes, keepdims)


@fused
def _checked_sum(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return checked_int32(_sum(x, axes, keepdims), _sum(as_float(x), axes, keepdims))


@fused
def _sum(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    (x,) = promote(x, at_least=DType.INT32)
    kept = _kept_shape(x.shape, axes)
    node = build.reduce(Op.SUM, x._node, axes)
    return record(
        build.reshape(node, kept) if keepdims else node,
        (x, lambda gradient, _: broadcast_to(gradient.reshape(kept), x.shape)),
    )


def _extreme(op: Op, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    name = op.name.lower()
    axes = resolve_axes(name, axis, x.shape)
    if _count(name, x, axes) == 0:
        raise ShapeError(f"{name} needs at least one element along its axes, but got {x.shape}.")
    kept = _kept_shape(x.shape, axes)
    widened = build.cast(x._node, promoted(x._node.dtype, DType.INT32))
    node = build.cast(build.reduce(op, widened, axes), x._node.dtype)

    def rule(gradient: Tensor, result: Tensor) -> Tensor:
        # Ties share the gradient evenly.
        wins = (x == result.reshape(kept)) | isnan(x)
        return where(wins, gradient.reshape(kept) / sum(wins, axes, keepdims=True), 0)

    return record(build.reshape(node, kept) if keepdims else node, (x, rule))


@numpy_keywords
def max(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element along `axis`. Ties share the gradient."""
    return _extreme(Op.MAX, as_tensor(x), axis, keepdims)


@numpy_keywords
def min(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element along `axis`. Ties share the gradient."""
    return _extreme(Op.MIN, as_tensor(x), axis, keepdims)


@numpy_keywords
@in_float32("x")
@fused
def mean(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean along `axis`; of integers or bool, as float32."""
    x = as_float(x)
    count = _count("mean", x, axis)
    return sum(x, axis, keepdims=keepdims) / count


@numpy_keywords
@in_float32("x")
@fused
def logsumexp(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, without its overflow."""
    x = as_float(x)
    if _count("logsumexp", x, axis) == 0:
        return log(sum(x, axis, keepdims=keepdims))
    largest = max(x.detach(), axis, keepdims=True)
    shift = where(isinf(largest), 0, largest)
    total = sum(exp(x - shift), axis, keepdims=keepdims)
    return log(total) + shift.reshape(total.shape)


def first_along(x: Tensor, axes: Axes) -> Tensor:
    """The first element along `axes`, which are kept, without a gradient.

    Statistics are taken of the differences from it. Those are exact where the elements are close,
    whereas a mean of the elements themselves is off by a few roundings of their common size.
    """
    along = resolve_axes("first_along", axes, x.shape)
    ranges = [range(n)[:1] if axis in along else range(n) for axis, n in enumerate(x.shape)]
    return strided_slice(x.detach(), ranges)


@numpy_keywords
@in_float32("x")
@fused
def var(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance along `axis`: the sum of squared deviations over their count less `ddof`."""
    x = as_float(x)
    count = builtins.max(_count("var", x, axis) - ddof, 0)
    shifted = x - first_along(x, axis)
    centred = shifted - mean(shifted, axis, keepdims=True)
    return sum(centred * centred, axis, keepdims=keepdims) / count


@numpy_keywords
@in_float32("x")
@fused
def std(x: TensorLike, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`."""
    variance = var(x, axis, ddof=ddof, keepdims=keepdims)
    # The root has no slope at 0. As in PyTorch, equal elements get the gradient 0.
    is_constant = variance == 0
    return where(is_constant, 0, sqrt(where(is_constant, 1, variance)))


@numpy_keywords
@fused
def any(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element along `axis` is true."""
    return sum(as_tensor(x).astype(bool), axis, keepdims=keepdims) > 0


@numpy_keywords
@fused
def all(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element along `axis` is true."""
    return ~any(~as_tensor(x).astype(bool), axis, keepdims=keepdims)


@fused
def _position_of_extreme(op: Op, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    """The first position of the extreme; a NaN counts as the extreme, as in NumPy."""
    if axis is None:
        position = _position_of_extreme(op, x.flatten(), 0, False)
        return position.reshape((1,) * x.ndim) if keepdims else position
    axis = resolve_axis(f"arg{op.name.lower()}", axis, x.shape)
    wins = x == _extreme(op, x, axis, True)
    if x._node.dtype in FLOATS:
        wins = wins | isnan(x)
    positions = Tensor._of(build.iota((x.shape[axis],) + (1,) * (x.ndim - axis - 1)))
    return min(where(wins, positions, x.shape[axis]), axis, keepdims=keepdims)


@numpy_keywords
def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element along `axis`."""
    return _position_of_extreme(Op.MAX, as_tensor(x), axis, keepdims)


@numpy_keywords
def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element along `axis`."""
    return _position_of_extreme(Op.MIN, as_tensor(x), axis, keepdims)
