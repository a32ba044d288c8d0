"""Moves between images [batch, height, width, channels] and their patches.

The features of a patch are in PyTorch's order, channel by channel, so its weights fit unchanged.
"""

import math

from gradloom.checks import checked_count
from gradloom.errors import ShapeError
from gradloom.nn.functional.windows import (
    Lengths,
    Padding,
    as_lengths,
    extent_of,
    padded,
    require_fit,
    unpadded_window,
)
from gradloom.tensors.ops.frames import frames, overlap_add
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.shapes import pad
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor


@fused
def unfold(
    input: TensorLike,
    kernel_size: Lengths,
    dilation: Lengths = 1,
    padding: Padding = 0,
    stride: Lengths = 1,
) -> Tensor:
    """The patches that a convolution would see (im2col), as [batch, patches, channels * kernel]."""
    x = as_tensor(input)
    extent = extent_of("unfold", x, 2)
    window = padded(unpadded_window(kernel_size, stride, dilation, 2), padding, extent)
    require_fit("unfold", x, window)
    x = pad(x, [(0, 0), *window.padding, (0, 0)])
    for axis in 1, 0:
        x = frames(x, 1 + axis, window.size[axis], window.stride[axis], window.dilation[axis])
    x = x.transpose(0, 1, 3, 5, 2, 4)
    return x.reshape(len(x), math.prod(x.shape[1:3]), math.prod(x.shape[3:]))


@in_float32("input")
@fused
def fold(
    input: TensorLike,
    output_size: Lengths,
    kernel_size: Lengths,
    dilation: Lengths = 1,
    padding: Padding = 0,
    stride: Lengths = 1,
) -> Tensor:
    """Adds the patches of `unfold` back into images of `output_size` (col2im)."""
    x, extent = as_float(input), as_lengths("output_size", output_size, 2)
    window = padded(unpadded_window(kernel_size, stride, dilation, 2), padding, extent)
    places, taps = window.output_extent(extent), math.prod(window.size)
    if x.ndim != 3 or min(places) < 1 or x.shape[1] != math.prod(places) or x.shape[2] % taps:
        raise ShapeError(
            f"fold expects [batch, patches, channels * {taps}] with {places[0]} by {places[1]} "
            f"patches for these arguments, but got shape {x.shape}. The features come last."
        )
    x = x.reshape(len(x), *places, x.shape[2] // taps, *window.size).transpose(0, 1, 4, 2, 5, 3)
    for axis, (length, sides) in enumerate(zip(extent, window.padding, strict=True)):
        x = overlap_add(
            x, 1 + axis, length + sum(sides), window.stride[axis], window.dilation[axis]
        )
    (top, _), (left, _) = window.padding
    return x[:, top : top + extent[0], left : left + extent[1]]


@fused
def pixel_shuffle(input: TensorLike, upscale_factor: int) -> Tensor:
    """[batch, height, width, channels * r²] to [batch, height * r, width * r, channels]."""
    x, side = as_tensor(input), checked_count("upscale_factor", upscale_factor)
    height, width = extent_of("pixel_shuffle", x, 2)
    channels, rest = divmod(x.shape[-1], side * side)
    if rest:
        raise ShapeError(
            f"pixel_shuffle needs a multiple of {side * side} channels, but got shape {x.shape}. "
            "Channels come last."
        )
    x = x.reshape(len(x), height, width, channels, side, side).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(len(x), height * side, width * side, channels)


@fused
def pixel_unshuffle(input: TensorLike, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    x, side = as_tensor(input), checked_count("downscale_factor", downscale_factor)
    height, width = extent_of("pixel_unshuffle", x, 2)
    if height % side or width % side:
        raise ShapeError(
            f"pixel_unshuffle needs a height and a width that {side} divides, but got shape "
            f"{x.shape}. Channels come last."
        )
    patches = unfold(x, side, stride=side)
    return patches.reshape(len(x), height // side, width // side, patches.shape[-1])
