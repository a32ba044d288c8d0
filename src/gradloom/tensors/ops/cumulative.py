"""Running sums and products, and the product of elements, each in log2(length) passes."""

import functools
import math
from collections.abc import Callable

from gradloom.dtypes import DType
from gradloom.tensors.ops.arithmetic import add, clip, multiply
from gradloom.tensors.ops.axes import resolve_axes, resolve_axis
from gradloom.tensors.ops.overflow import checked_int32
from gradloom.tensors.ops.promotion import in_float32, promote
from gradloom.tensors.ops.shapes import flip, moveaxis, pad, slice_axis
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.tensor import Axes, Tensor

Combiner = Callable[[Tensor, Tensor], Tensor]

_BEYOND_INT32 = 2.0**60  # and a product of two such numbers is still finite


def _without_overflow(
    fold: Callable[[Combiner, Tensor], Tensor], op: Combiner, x: Tensor
) -> Tensor:
    """`fold(op, x)`; for integers, in int32, with an error where the result does not fit."""
    result = fold(op, promote(x, at_least=DType.INT32)[0])
    if x._node.dtype in (DType.FLOAT32, DType.BOOL):
        return result
    estimate = fold(lambda a, b: clip(op(a, b), -_BEYOND_INT32, _BEYOND_INT32), x.astype("float32"))
    return checked_int32(result, estimate)


def _operand_and_axis(name: str, x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    x = as_tensor(x)
    return (x.flatten(), 0) if axis is None else (x, resolve_axis(name, axis, x.shape))


def _running(combine: Combiner, x: Tensor, *, identity: int, axis: int) -> Tensor:
    """Hillis and Steele's scan: each pass doubles how many elements every position covers."""
    length, covered = x.shape[axis], 1
    while covered < length:
        widths = [(covered if at == axis else 0, 0) for at in range(x.ndim)]
        earlier = slice_axis(x, axis, range(length - covered))
        x = combine(pad(earlier, widths, constant_values=identity), x)
        covered *= 2
    return x


@numpy_keywords
@in_float32("x")
@fused
def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running sums along `axis`, or of all elements in a row. Bool and integers give int32."""
    x, along = _operand_and_axis("cumsum", x, axis)

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        return flip(cumsum(flip(gradient, along), along), along)

    sums = _without_overflow(functools.partial(_running, identity=0, axis=along), add, x)
    return with_gradient(sums, (x, rule))


@numpy_keywords
@in_float32("x")
@fused
def cumprod(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running products along `axis`, or of all elements in a row. Bool and integers give int32."""
    x, along = _operand_and_axis("cumprod", x, axis)
    return _without_overflow(functools.partial(_running, identity=1, axis=along), multiply, x)


def _in_pairs(combine: Combiner, rows: Tensor) -> Tensor:
    """Folds rows whose length is a power of two down to one column."""
    while rows.shape[1] > 1:
        rows = combine(rows[:, 0::2], rows[:, 1::2])
    return rows


@numpy_keywords
@in_float32("x")
@fused
def prod(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The product; of bool or integers, as int32. Its gradient never divides, so 0 is safe."""
    x = as_tensor(x)
    axes = sorted(resolve_axes("prod", axis, x.shape))
    others = [extent for at, extent in enumerate(x.shape) if at not in axes]
    length = math.prod(x.shape[at] for at in axes)
    rows: Tensor = moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(others), length)
    width = 1 << max(length - 1, 0).bit_length()  # the next power of two
    rows = pad(rows, [(0, 0), (0, width - length)], constant_values=1)
    kept = [1 if at in axes else extent for at, extent in enumerate(x.shape)]
    return _without_overflow(_in_pairs, multiply, rows).reshape(kept if keepdims else others)
