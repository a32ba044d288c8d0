"""Pooling over sequences, images and volumes, whose channels come last."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gradloom.dtypes import Array, Shape
from gradloom.errors import ShapeError, UsageError
from gradloom.graph.attributes import Window
from gradloom.nn.functional.windows import (
    Lengths,
    Padding,
    as_images,
    as_lengths,
    extent_of,
    padded,
    require_fit,
    unpadded_window,
)
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.products import max_pool, sum_pool
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.tensor import Tensor

# None keeps an axis as long as it is.
OutputSize: TypeAlias = int | Sequence[int | None] | None

# The bounds of each adaptive window are worked out on the host.
_MOST_ADAPTIVE_WINDOWS = 65_536


def _window(
    name: str,
    x: Tensor,
    rank: int,
    size: Lengths,
    stride: Lengths | None,
    padding: Padding,
    dilation: Lengths = 1,
) -> Window:
    window = unpadded_window(size, size if stride is None else stride, dilation, rank)
    window = padded(window, padding, extent_of(name, x, rank))
    for sides, span in zip(window.padding, window.span, strict=True):
        if max(sides) >= span or 2 * min(sides) > span:
            raise UsageError(
                f"{name}'s padding is at most half its window {window.span}, or on one side alone "
                f"less than the window, but got {padding}."
            )
    return window


def _rounded_up(window: Window, extent: Shape) -> Window:
    """Padding for one more window, where some of the input would be left over."""
    sides = []
    for length, (before, after), span, stride in zip(
        extent, window.padding, window.span, window.stride, strict=True
    ):
        room = before + length + after - span
        missing = -room % stride
        starts_inside = room + missing < before + length
        sides.append((before, after + missing * starts_inside))
    return window._replace(padding=tuple(sides))


@in_float32("input")
@fused
def max_pooling(
    rank: int,
    input: TensorLike,
    size: Lengths,
    stride: Lengths | None,
    padding: Padding,
    dilation: Lengths,
    ceil_mode: bool,
) -> Tensor:
    name, x = f"max_pool{rank}d", as_float(input)
    window = _window(name, x, rank, size, stride, padding, dilation)
    if ceil_mode:
        window = _rounded_up(window, x.shape[1:-1])
    require_fit(name, x, window)
    return as_images(max_pool, x, window=window)


def max_pool1d(
    input: TensorLike,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Padding = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of [batch, length, channels]."""
    return max_pooling(1, input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: TensorLike,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Padding = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of [batch, height, width, channels]."""
    return max_pooling(2, input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool3d(
    input: TensorLike,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Padding = 0,
    dilation: Lengths = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of [batch, depth, height, width, channels]."""
    return max_pooling(3, input, kernel_size, stride, padding, dilation, ceil_mode)


def _outer_product(by_axis: Sequence[Array]) -> Tensor | float:
    """A factor for each place, which broadcasts to [*places, 1]. The device multiplies it out."""
    product: Tensor | float = 1.0
    for axis, factors in enumerate(by_axis):
        column = factors.reshape(-1, *[1] * (len(by_axis) - axis))
        product = product * (as_float(column) if np.ptp(factors) else float(factors[0]))
    return product


@in_float32("input")
@fused
def average_pooling(
    rank: int,
    input: TensorLike,
    size: Lengths,
    stride: Lengths | None,
    padding: Padding,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Tensor:
    name, x = f"avg_pool{rank}d", as_float(input)
    asked, extent = _window(name, x, rank, size, stride, padding), x.shape[1:-1]
    window = _rounded_up(asked, extent) if ceil_mode else asked
    require_fit(name, x, window)
    sums = as_images(sum_pool, x, window=window)
    if divisor is not None:
        return sums / as_lengths("divisor_override", divisor, 1)[0]
    counts = []  # what ceil_mode added never counts
    for axis, (before, after) in enumerate(asked.padding):
        starts = np.arange(sums.shape[1 + axis]) * window.stride[axis] - before
        counted = (-before, extent[axis] + after) if count_include_pad else (0, extent[axis])
        counts.append((starts + window.size[axis]).clip(*counted) - starts.clip(*counted))
    return sums / _outer_product(counts)


def avg_pool1d(
    input: TensorLike,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of [batch, length, channels]."""
    return average_pooling(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: TensorLike,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of [batch, height, width, channels]."""
    return average_pooling(
        2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: TensorLike,
    kernel_size: Lengths,
    stride: Lengths | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of [batch, depth, height, width, channels]."""
    return average_pooling(
        3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def as_output_size(given: OutputSize, rank: int) -> tuple[int | None, ...]:
    lengths = list(given) if isinstance(given, Sequence) else [given]
    if len(lengths) not in (1, rank):
        raise UsageError(f"output_size has one length for each of {rank} axes, but got {given!r}.")
    checked = tuple(None if x is None else as_lengths("output_size", x, 1)[0] for x in lengths)
    if any(length is not None and length > _MOST_ADAPTIVE_WINDOWS for length in checked):
        raise UsageError(
            f"output_size is at most {_MOST_ADAPTIVE_WINDOWS:,}, but got {given!r}. Use pooling "
            "with a kernel_size."
        )
    return checked * (rank // len(checked))


def adaptive_windows(length: int, count: int) -> tuple[Array, Array]:
    """Each window's positions [count, longest], and the mask of those that are no repeats."""
    numbers = np.arange(count)[:, None]
    starts, stops = numbers * length // count, -(-(numbers + 1) * length // count)
    positions = starts + np.arange((stops - starts).max())
    return np.minimum(positions, stops - 1), positions < stops


def _side_by_side(name: str, x: Tensor, size: OutputSize, rank: int) -> tuple[Tensor, list[Array]]:
    """`x` with its adaptive windows made equally long, and laid out so that they do not overlap.

    A short window repeats its last element. Each axis has a mask [windows, longest] of the others.
    """
    extent = extent_of(name, x, rank)
    if 0 in extent:
        raise ShapeError(f"{name} needs at least one element to pool, but got shape {x.shape}.")
    masks = []
    for axis, (length, wanted) in enumerate(zip(extent, as_output_size(size, rank), strict=True)):
        count = wanted or length
        positions, mask = adaptive_windows(length, count)
        masks.append(mask)
        if length % count:
            x = take(x, positions.ravel(), 1 + axis)
    return x, masks


def _tiles(masks: list[Array]) -> Window:
    size = [mask.shape[1] for mask in masks]
    return unpadded_window(size, size, 1, len(masks))


@in_float32("input")
@fused
def adaptive_max_pooling(rank: int, input: TensorLike, output_size: OutputSize) -> Tensor:
    x, masks = _side_by_side(f"adaptive_max_pool{rank}d", as_float(input), output_size, rank)
    return as_images(max_pool, x, window=_tiles(masks))


@in_float32("input")
@fused
def adaptive_average_pooling(rank: int, input: TensorLike, output_size: OutputSize) -> Tensor:
    x, masks = _side_by_side(f"adaptive_avg_pool{rank}d", as_float(input), output_size, rank)
    window = _tiles(masks)
    if all(mask.all() for mask in masks):
        return as_images(sum_pool, x, window=window) / math.prod(window.size)
    shares = _outer_product([(mask / mask.sum(1, keepdims=True)).ravel() for mask in masks])
    return as_images(sum_pool, x * shares, window=window)


def adaptive_max_pool1d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """The maxima of `output_size` windows that cover [batch, length, channels]."""
    return adaptive_max_pooling(1, input, output_size)


def adaptive_max_pool2d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """The maxima of `output_size` windows that cover [batch, height, width, channels]."""
    return adaptive_max_pooling(2, input, output_size)


def adaptive_max_pool3d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """The maxima of `output_size` windows that cover [batch, depth, height, width, channels]."""
    return adaptive_max_pooling(3, input, output_size)


def adaptive_avg_pool1d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover [batch, length, channels]."""
    return adaptive_average_pooling(1, input, output_size)


def adaptive_avg_pool2d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover [batch, height, width, channels]."""
    return adaptive_average_pooling(2, input, output_size)


def adaptive_avg_pool3d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover [batch, depth, height, width, channels]."""
    return adaptive_average_pooling(3, input, output_size)
