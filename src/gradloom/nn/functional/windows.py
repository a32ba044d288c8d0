"""Convolution and pooling over images [batch, height, width, channels]."""

from collections.abc import Sequence
from typing import TypeAlias

from gradloom.errors import ShapeError, UsageError
from gradloom.graph.attributes import Window
from gradloom.tensors.axes import whole_numbers
from gradloom.tensors.maths import as_float
from gradloom.tensors.products import convolve, max_pool
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.tensor import Tensor

Pair: TypeAlias = int | Sequence[int]


def as_pair(name: str, given: Pair, lowest: int = 1) -> tuple[int, ...]:
    numbers = whole_numbers(name, given)
    if len(numbers) not in (1, 2) or min(numbers) < lowest:
        raise UsageError(
            f"{name} is a whole number from {lowest} up, or a pair of them, but got {given!r}."
        )
    return numbers * (2 // len(numbers))


def make_window(size: Pair, stride: Pair, padding: Pair | str, dilation: Pair) -> Window:
    window = Window(
        as_pair("kernel_size", size),
        as_pair("stride", stride),
        ((0, 0), (0, 0)),
        as_pair("dilation", dilation),
    )
    if not isinstance(padding, str):
        return window._replace(padding=tuple((n, n) for n in as_pair("padding", padding, 0)))
    if padding == "valid":
        return window
    if padding == "same" and window.stride == (1, 1):
        return window._replace(padding=tuple(((n - 1) // 2, n // 2) for n in window.span))
    raise UsageError(
        f"padding is a number, a pair, 'valid', or with a stride of 1 'same', but got {padding!r} "
        f"with stride {window.stride}."
    )


def _check_images(name: str, images: Tensor, window: Window) -> None:
    if images.ndim != 4:
        raise ShapeError(
            f"{name} expects images [batch, height, width, channels], but got shape "
            f"{images.shape}. Add a channel axis with x[..., None], or a batch axis with x[None]."
        )
    if min(window.output_extent(images.shape[1:3])) < 1:
        raise ShapeError(
            f"{name} has a window of {window.span}, which does not fit images of shape "
            f"{images.shape} (channels come last). Use larger images, a smaller window or padding."
        )


@fused
def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
) -> Tensor:
    """Convolve images with weight [out, height, width, in]."""
    images, weight = as_float(input), as_float(weight)
    if weight.ndim != 4 or (images.ndim == 4 and images.shape[-1] != weight.shape[-1]):
        raise ShapeError(
            "conv2d takes images [batch, height, width, in] and a weight [out, height, width, in], "
            f"but got shapes {images.shape} and {weight.shape}. Channels come last: convert "
            "PyTorch's layout with transpose(0, 2, 3, 1)."
        )
    window = make_window(weight.shape[1:3], stride, padding, dilation)
    _check_images("conv2d", images, window)
    result = convolve(images, weight, window)
    return result if bias is None else result + bias


@fused
def max_pool2d(
    input: TensorLike,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> Tensor:
    images = as_float(input)
    window = make_window(kernel_size, kernel_size if stride is None else stride, padding, dilation)
    if any(2 * pad > size for (pad, _), size in zip(window.padding, window.size, strict=True)):
        raise UsageError(
            f"max_pool2d's padding is at most half its window {window.size}, but got {padding}."
        )
    _check_images("max_pool2d", images, window)
    return max_pool(images, window)
