"""Convolution and pooling. ONNX has channels on axis 1, and the compiler removes the transposes."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np

from gradloom.dtypes import Shape
from gradloom.errors import ShapeError
from gradloom.frontends.onnx.elements import UnsupportedError
from gradloom.frontends.onnx.operators.shapes import padded_or_cropped
from gradloom.frontends.onnx.operators.table import operator
from gradloom.graph.attributes import Window
from gradloom.nn import functional as F
from gradloom.nn.functional.windows import as_images, require_fit, unpadded_window
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.products import max_pool, sum_pool
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.shapes import moveaxis, pad
from gradloom.tensors.tensor import Tensor

AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Numbers: TypeAlias = list[int] | None

_MOST_WINDOWS = 2**24  # along one axis of an average pooling, whose divisors the host works out


def channels_last(x: Tensor) -> Tensor:
    return moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return moveaxis(x, -1, 1)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    smaller, larger = total // 2, total - total // 2
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)


def _window(
    extent: Shape, size: Shape, strides: Numbers, dilations: Numbers, pads: Numbers, auto_pad: str
) -> Window:
    rank = len(extent)
    if not 1 <= rank == len(size) <= 3:
        raise ShapeError(f"A window of {tuple(size)} cannot slide over the lengths {extent}.")
    window = unpadded_window(size, strides or 1, dilations or 1, rank)
    if auto_pad.startswith("SAME"):
        totals = (
            max(span - 1 - (length - 1) % stride, 0)
            for length, span, stride in zip(extent, window.span, window.stride, strict=True)
        )
        return window._replace(padding=tuple(_halves(total, auto_pad) for total in totals))
    if not pads or auto_pad == "VALID":
        return window
    return window._replace(padding=tuple(zip(pads[:rank], pads[rank:], strict=True)))


@operator("Conv")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: AutoPad = "NOTSET",
) -> Tensor:
    _, stride, padding, dilation = _window(
        x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad
    )
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    return channels_first(
        convolve(channels_last(x), channels_last(weight), bias, stride, padding, dilation, group)
    )


@operator("ConvTranspose")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Numbers = None,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: AutoPad = "NOTSET",
    output_padding: Numbers = None,
    output_shape: Numbers = None,
) -> Tensor:
    extent, size, rank = x.shape[2:], weight.shape[2:], x.ndim - 2
    window = _window(extent, size, strides, dilations, pads, "NOTSET")
    extras, sides = output_padding or [0] * rank, list(window.padding)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] if output_shape else np.multiply(extent, window.stride)
        reached = (np.array(extent) - 1) * window.stride + window.span + extras
        sides = [
            _halves(total, auto_pad) if total >= 0 else (0, total)
            for total in (reached - wanted).tolist()
        ]
    # What is cut from each side of all that the windows cover. A negative cut adds zeros.
    cuts = [(before, after - extra) for (before, after), extra in zip(sides, extras, strict=True)]
    # From [in, out / groups, *size] to [out, *size, in / groups].
    weight = moveaxis(weight.reshape(group, -1, *weight.shape[1:]), 1, -1)
    weight = weight.reshape(-1, *weight.shape[2:])
    result = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1](
        channels_last(x),
        weight,
        stride=window.stride,
        padding=[(before, max(after, 0)) for before, after in cuts],
        groups=group,
        dilation=window.dilation,
    )
    result = padded_or_cropped(
        result, [(0, 0), *((0, max(-after, 0)) for _, after in cuts), (0, 0)]
    )
    return channels_first(result if bias is None else result + bias)


def _rounded_up(window: Window, extent: Shape) -> Window:
    """Padding for one more window along each axis, unless that would start in the padding."""
    sides = []
    for length, (before, after), span, stride in zip(
        extent, window.padding, window.span, window.stride, strict=True
    ):
        count = -(-(before + length + after - span) // stride) + 1
        count -= (count - 1) * stride >= before + length
        sides.append((before, max((count - 1) * stride + span - before - length, 0)))
    return window._replace(padding=tuple(sides))


def _pooled(pool: Callable[..., Tensor], x: Tensor, window: Window, fill: float) -> Tensor:
    """`x` has its channels last, and `fill` is what leaves a window's result as it is."""
    require_fit("The pooling", x, window)
    if any(max(pair) >= span for pair, span in zip(window.padding, window.span, strict=True)):
        x = pad(x, [(0, 0), *window.padding, (0, 0)], constant_values=fill)
        window = window._replace(padding=((0, 0),) * len(window.size))
    return as_images(pool, x, window=window)


@operator("MaxPool", most_outputs=1)
def maximum_pool(
    x: Tensor,
    *,
    kernel_shape: Shape,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Tensor:
    window = _window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded_up(window, x.shape[2:]) if ceil_mode else window
    pooled = _pooled(max_pool, channels_last(x.astype("float32")), window, -math.inf)
    return channels_first(pooled).astype(x.dtype)


@operator("AveragePool")
@in_float32("x")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Shape,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    extent = x.shape[2:]
    asked = _window(extent, kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded_up(asked, extent) if ceil_mode else asked
    overhangs = np.greater(window.padding, asked.padding).any()
    if count_include_pad and max(window.dilation) > 1 and overhangs:
        raise UnsupportedError(
            "ONNX and its runtimes disagree on the divisor of a dilated window that ceil_mode "
            "takes past the padding. Export it without count_include_pad."
        )
    result = _pooled(sum_pool, channels_last(as_float(x)), window, 0)
    for axis, (before, after) in enumerate(asked.padding):
        places = result.shape[1 + axis]
        if places > _MOST_WINDOWS:
            raise ShapeError(f"An axis has {places:,} windows, and the limit is {_MOST_WINDOWS:,}.")
        # What ceil_mode added never counts.
        low, high = (-before, extent[axis] + after) if count_include_pad else (0, extent[axis])
        starts, gap = np.arange(places) * window.stride[axis] - before, window.dilation[axis]
        first, last = (
            np.ceil((end - starts) / gap).clip(0, window.size[axis]) for end in (low, high)
        )
        counts = (last - first).clip(min=1).reshape(places, *[1] * (len(extent) - axis))
        result = result / (counts if np.ptp(counts) else counts.item(0))
    return channels_first(result)


@operator("LpPool")
@in_float32("x")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Shape,
    p: int = 2,
    strides: Numbers = None,
    dilations: Numbers = None,
    pads: Numbers = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
) -> Tensor:
    window = _window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded_up(window, x.shape[2:]) if ceil_mode else window
    return channels_first(_pooled(sum_pool, channels_last(abs(x) ** p), window, 0) ** (1 / p))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
@in_float32("x")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return (abs(x) ** p).sum(range(2, x.ndim), keepdims=True) ** (1 / p)
