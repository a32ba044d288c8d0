"""Running sums and products, and the product of elements, each in log2(length) passes."""

import math
from collections.abc import Callable

from gradloom.dtypes import DType
from gradloom.tensors.arithmetic import add, multiply, promote
from gradloom.tensors.axes import resolve_axes, resolve_axis
from gradloom.tensors.habits import numpy_keywords
from gradloom.tensors.record import TensorLike, fused, with_gradient
from gradloom.tensors.shapes import flip, moveaxis, pad, slice_axis
from gradloom.tensors.tensor import Axes, Tensor


def _operand_and_axis(name: str, x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    (x,) = promote(x, at_least=DType.INT32)
    return (x.flatten(), 0) if axis is None else (x, resolve_axis(name, axis, x.shape))


def _running(
    combine: Callable[[Tensor, Tensor], Tensor], identity: int, x: Tensor, axis: int
) -> Tensor:
    """Hillis and Steele's scan: each pass doubles how many elements every position covers."""
    length, covered = x.shape[axis], 1
    while covered < length:
        widths = [(covered if at == axis else 0, 0) for at in range(x.ndim)]
        earlier = slice_axis(x, axis, range(length - covered))
        x = combine(pad(earlier, widths, constant_values=identity), x)
        covered *= 2
    return x


@numpy_keywords
@fused
def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running sums along `axis`, or of all elements in a row. Bool and uint8 give int32."""
    x, along = _operand_and_axis("cumsum", x, axis)

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        return flip(cumsum(flip(gradient, along), along), along)

    return with_gradient(_running(add, 0, x, along), (x, rule))


@numpy_keywords
@fused
def cumprod(x: TensorLike, axis: int | None = None) -> Tensor:
    """Running products along `axis`, or of all elements in a row. Bool and uint8 give int32."""
    return _running(multiply, 1, *_operand_and_axis("cumprod", x, axis))


@numpy_keywords
@fused
def prod(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The product; of bool or uint8, as int32. Its gradient divides by nothing, so 0 is safe."""
    (x,) = promote(x, at_least=DType.INT32)
    axes = sorted(resolve_axes("prod", axis, x.shape))
    others = [extent for at, extent in enumerate(x.shape) if at not in axes]
    length = math.prod(x.shape[at] for at in axes)
    rows: Tensor = moveaxis(x, axes, range(-len(axes), 0)).reshape(math.prod(others), length)
    width = 1 << max(length - 1, 0).bit_length()  # the next power of two
    rows = pad(rows, [(0, 0), (0, width - length)], constant_values=1)
    while rows.shape[1] > 1:
        rows = rows[:, 0::2] * rows[:, 1::2]
    kept = [1 if at in axes else extent for at, extent in enumerate(x.shape)]
    return rows.reshape(kept if keepdims else others)
