"""Convolutions. Channels come last, and every weight is [out, *kernel, in / groups]."""

import functools

from gradloom.errors import ShapeError, UsageError
from gradloom.graph.attributes import Window
from gradloom.nn.functional.affine import affine
from gradloom.nn.functional.windows import (
    Lengths,
    Padding,
    as_images,
    as_lengths,
    describe_input,
    extent_of,
    padded,
    padding_sides,
    require_fit,
    unpadded_window,
)
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.products import convolve, convolve_transposed
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.shapes import pad
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.tensor import Tensor


def _check_weight(name: str, x: Tensor, weight: Tensor, groups: int, rank: int) -> None:
    (groups,) = as_lengths("groups", groups, 1)
    if weight.ndim != rank + 2 or x.shape[-1] != weight.shape[-1] * groups or not weight.size:
        raise ShapeError(
            f"{name} takes {describe_input(rank, 'in')} and a weight [out, *kernel, in / groups], "
            f"but got shapes {x.shape} and {weight.shape} with groups={groups}. Channels come "
            "last: bring PyTorch's weights over with gl.from_torch."
        )
    if len(weight) % groups:
        raise ShapeError(
            f"{name}'s groups share the output channels equally, but {groups} does not divide "
            f"{len(weight)}. Change one of them."
        )


@in_float32("input", "weight", "bias")
@fused
def convolution(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    stride: Lengths,
    padding: Padding,
    dilation: Lengths,
    groups: int,
) -> Tensor:
    name, x, weight = f"conv{rank}d", as_float(input), as_float(weight)
    extent = extent_of(name, x, rank)
    _check_weight(name, x, weight, groups, rank)
    window = padded(unpadded_window(weight.shape[1:-1], stride, dilation, rank), padding, extent)
    require_fit(name, x, window)
    result = as_images(convolve, x, weight, window=window)
    return affine(name, result, weight.shape[:1], bias=bias)


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve sequences [batch, length, in] with weight [out, kernel, in / groups]."""
    return convolution(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve images [batch, height, width, in] with weight [out, height, width, in / groups]."""
    return convolution(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    dilation: Lengths = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve [batch, depth, height, width, in] with weight [out, *kernel, in / groups]."""
    return convolution(3, input, weight, bias, stride, padding, dilation, groups)


def transposed_cuts(
    window: Window, padding: Padding, output_padding: Lengths
) -> list[tuple[int, int]]:
    """How much a transposed convolution cuts from each side of all that its windows cover.

    A negative cut adds elements that no window reaches.
    """
    rank = len(window.size)
    extras = as_lengths("output_padding", output_padding, rank, 0)
    if padding == "same" and any(extras):
        raise UsageError("padding='same' decides the output's size, so leave out output_padding.")
    limits = tuple(map(max, window.stride, window.dilation))
    if any(extra >= limit for extra, limit in zip(extras, limits, strict=True)):
        raise UsageError(
            f"output_padding must be smaller than the stride or the dilation, {limits}, but got "
            f"{output_padding}."
        )
    overlaps = [span - stride for span, stride in zip(window.span, window.stride, strict=True)]
    sides = padding_sides(padding, rank, [max(overlap, 0) for overlap in overlaps])
    if padding == "same":
        extras = tuple(max(-overlap, 0) for overlap in overlaps)
    return [(before, after - extra) for (before, after), extra in zip(sides, extras, strict=True)]


@in_float32("input", "weight", "bias")
@fused
def transposed_convolution(
    rank: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike,
    stride: Lengths,
    padding: Padding,
    output_padding: Lengths,
    groups: int,
    dilation: Lengths,
) -> Tensor:
    name, images, weight = f"conv_transpose{rank}d", as_float(input), as_float(weight)
    places = extent_of(name, images, rank)
    _check_weight(name, images, weight, groups, rank)
    window = unpadded_window(weight.shape[1:-1], stride, dilation, rank)
    cuts = transposed_cuts(window, padding, output_padding)
    window = window._replace(padding=tuple((before, max(after, 0)) for before, after in cuts))
    extent = tuple(
        (count - 1) * step + span - sum(sides)
        for count, step, span, sides in zip(
            places, window.stride, window.span, window.padding, strict=True
        )
    )
    if min(*extent, *places) < 1:
        raise ShapeError(
            f"{name}'s padding {padding!r} leaves nothing of its output for an input of "
            f"shape {images.shape} (channels come last). Use less padding or a larger input."
        )
    image_extent = (1, *extent) if rank == 1 else extent
    result = as_images(
        functools.partial(convolve_transposed, extent=image_extent), images, weight, window=window
    )
    result = pad(result, [(0, 0), *((0, max(-after, 0)) for _, after in cuts), (0, 0)])
    return affine(name, result, weight.shape[:1], bias=bias)


def conv_transpose1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    output_padding: Lengths = 0,
    groups: int = 1,
    dilation: Lengths = 1,
) -> Tensor:
    """Each step of [batch, length, in] adds a window of weight [out, kernel, in / groups]."""
    settings = stride, padding, output_padding, groups, dilation
    return transposed_convolution(1, input, weight, bias, *settings)


def conv_transpose2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    output_padding: Lengths = 0,
    groups: int = 1,
    dilation: Lengths = 1,
) -> Tensor:
    """Each pixel adds a window of weight [out, height, width, in / groups] to the output.

    With padding="same", the output is `stride` times as high and as wide as the input.
    """
    settings = stride, padding, output_padding, groups, dilation
    return transposed_convolution(2, input, weight, bias, *settings)


def conv_transpose3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Lengths = 1,
    padding: Padding = 0,
    output_padding: Lengths = 0,
    groups: int = 1,
    dilation: Lengths = 1,
) -> Tensor:
    """`conv_transpose2d` for volumes [batch, depth, height, width, in]."""
    settings = stride, padding, output_padding, groups, dilation
    return transposed_convolution(3, input, weight, bias, *settings)
