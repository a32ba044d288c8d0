"""Layers that pad images, cut them into patches, or trade channels for pixels."""

from typing import ClassVar

from gradloom.nn import functional as F
from gradloom.nn.checks import checked_size
from gradloom.nn.functional.windows import (
    Lengths,
    Padding,
    as_lengths,
    as_padding,
    extent_of,
    unpadded_window,
)
from gradloom.nn.module import Module
from gradloom.tensors.ops.shapes import pad
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor


class _ReflectionPad(Module):
    _argument_names = ("padding",)
    _rank: ClassVar[int]

    def __init__(self, padding: Lengths) -> None:
        self.padding = as_lengths("padding", padding, 2 * self._rank, 0)

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        extent_of(type(self).__name__, x, self._rank)
        pairs = [*zip(self.padding[::2], self.padding[1::2], strict=True)][::-1]
        return pad(x, [(0, 0), *pairs, (0, 0)], "reflect")


class ReflectionPad1d(_ReflectionPad):
    """Mirrors [batch, length, channels] at its ends, by one number or by (before, after)."""

    _rank = 1


class ReflectionPad2d(_ReflectionPad):
    """Mirrors images at their edges, by one number or by (left, right, top, bottom)."""

    _rank = 2


class PixelShuffle(Module):
    """Makes images `upscale_factor` times as high and as wide, from their channels."""

    _argument_names = ("upscale_factor",)

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = checked_size(self, "upscale_factor", upscale_factor)

    def forward(self, input: TensorLike) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Module):
    """The inverse of PixelShuffle."""

    _argument_names = ("downscale_factor",)

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = checked_size(self, "downscale_factor", downscale_factor)

    def forward(self, input: TensorLike) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)


class Unfold(Module):
    """Images to their patches, [batch, patches, channels * kernel]."""

    _argument_names = ("kernel_size", "dilation", "padding", "stride")

    def __init__(
        self, kernel_size: Lengths, dilation: Lengths = 1, padding: Padding = 0, stride: Lengths = 1
    ) -> None:
        window = unpadded_window(kernel_size, stride, dilation, 2)
        self.kernel_size, self.stride, self.dilation = window.size, window.stride, window.dilation
        self.padding = as_padding(padding, 2)

    def forward(self, input: TensorLike) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)
