"""Operators on 8-bit integers with scales. No gradient passes their roundings."""

from typing import Literal

import numpy as np

from gradloom.frontends.onnx.operators.table import TypeNumber, dtype_numbered, operator
from gradloom.frontends.onnx.operators.windows import AutoPad, Numbers, convolution
from gradloom.tensors.ops import maths
from gradloom.tensors.ops.arithmetic import maximum, minimum, where
from gradloom.tensors.ops.axes import resolve_axis
from gradloom.tensors.ops.repeating import repeat
from gradloom.tensors.tensor import Tensor

# A sum of this many products of bytes is below 2**24, so float32 holds it exactly.
_EXACT_TERMS = 256


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, as floats that broadcast to `x`."""
    values = values.astype("float32")
    if values.size == 1:
        return values.reshape(())
    axis = resolve_axis("Quantisation", axis, x.shape)
    if block_size:
        return repeat(values, block_size, axis)[*[slice(None)] * axis, : x.shape[axis]]
    return values.reshape(-1, *[1] * (x.ndim - axis - 1)) if values.ndim == 1 else values


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    floats = x.astype("float32")
    return floats if zero is None else floats - _spread(zero, x, axis, block_size)


@operator("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 2, 3] = 0,
    saturate: int = 1,
    precision: Literal[0, 1] = 0,
) -> Tensor:
    dtype = dtype_numbered(output_dtype or 2) if zero is None else zero.dtype
    levels = maths.round(x.astype("float32") / _spread(scale, x, axis, block_size))
    if zero is not None:
        levels = levels + _spread(zero, x, axis, block_size)
    return levels.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@operator("DequantizeLinear")
def dequantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: TypeNumber = 0,
) -> Tensor:
    result = _centred(x, zero, axis, block_size) * _spread(scale, x, axis, block_size)
    return result.astype(dtype_numbered(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def quantise_to_fit(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = minimum(x.min(), 0), maximum(x.max(), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = maths.round(-low / scale).clip(0, 255).astype("uint8")
    return quantise(x, scale, zero), scale, zero


@operator("MatMulInteger")
def integer_product(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left, right = _centred(a, a_zero, -2), _centred(b, b_zero, -1)
    parts = (slice(start, start + _EXACT_TERMS) for start in range(0, a.shape[-1], _EXACT_TERMS))
    first, *others = ((left[..., part] @ right[..., part, :]).astype("int32") for part in parts)
    return sum(others, first)


@operator("ConvInteger")
def integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: AutoPad = "NOTSET",
) -> Tensor:
    """Summed in float32, so a result past 2**24 is rounded to that type's precision."""
    sums = convolution(
        _centred(x, x_zero, 1),
        _centred(weight, weight_zero, 0),
        group=group,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    return maths.round(sums).astype("int32")
