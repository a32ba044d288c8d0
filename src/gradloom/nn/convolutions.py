"""Convolution layers. Channels come last, and every weight is [out, *kernel, in / groups]."""

import math
from typing import ClassVar

from gradloom.errors import UsageError
from gradloom.nn import initial
from gradloom.nn.checks import checked_channels, checked_size
from gradloom.nn.functional.convolutions import convolution, transposed_convolution, transposed_cuts
from gradloom.nn.functional.windows import (
    Lengths,
    Padding,
    as_lengths,
    as_padding,
    unpadded_window,
)
from gradloom.nn.module import Module
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class Convolution(Module):
    """What the convolution layers share."""

    _argument_names: ClassVar[tuple[str, ...]] = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
        "bias",
    )
    _rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Lengths,
        stride: Lengths = 1,
        padding: Padding = 0,
        dilation: Lengths = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        window = unpadded_window(kernel_size, stride, dilation, self._rank)
        self.in_channels = checked_size(self, "in_channels", in_channels)
        self.out_channels = checked_size(self, "out_channels", out_channels)
        self.kernel_size, self.stride, self.dilation = window.size, window.stride, window.dilation
        self.padding = as_padding(padding, self._rank)
        self.groups = checked_size(self, "groups", groups)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise UsageError(
                f"{type(self).__name__}'s groups share the channels equally, but {groups} does not "
                f"divide both {in_channels} and {out_channels}. Choose a number that does."
            )
        shape = (self.out_channels, *self.kernel_size, self.in_channels // self.groups)
        bound = 1 / math.sqrt(self._fan() // self.groups * math.prod(self.kernel_size))
        self.weight = initial.uniform(shape, bound)
        self.bias = initial.uniform((self.out_channels,), bound) if bias else None

    def _fan(self) -> int:
        """The channels by which PyTorch scales the initial weights."""
        return self.in_channels

    def _checked_input(self, input: TensorLike) -> Tensor:
        channels = self.weight.shape[-1] * self.groups
        return checked_channels(self, input, self._rank, channels, f", {self.out_channels}, ...")

    def forward(self, input: TensorLike) -> Tensor:
        settings = self.stride, self.padding, self.dilation, self.groups
        return convolution(
            self._rank, self._checked_input(input), self.weight, self.bias, *settings
        )


class Conv1d(Convolution):
    """A convolution of sequences [batch, length, in_channels]."""

    _rank = 1


class Conv2d(Convolution):
    """A convolution of images [batch, height, width, in_channels]."""

    _rank = 2


class Conv3d(Convolution):
    """A convolution of volumes [batch, depth, height, width, in_channels]."""

    _rank = 3


class TransposedConvolution(Convolution):
    """What the transposed convolutions share."""

    _argument_names = (*Convolution._argument_names, "output_padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Lengths,
        stride: Lengths = 1,
        padding: Padding = 0,
        output_padding: Lengths = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Lengths = 1,
    ) -> None:
        self.output_padding = as_lengths("output_padding", output_padding, self._rank, 0)
        window = unpadded_window(kernel_size, stride, dilation, self._rank)
        transposed_cuts(window, padding, output_padding)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )

    def _fan(self) -> int:
        return self.out_channels

    def forward(self, input: TensorLike) -> Tensor:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return transposed_convolution(
            self._rank, self._checked_input(input), self.weight, self.bias, *settings
        )


class ConvTranspose1d(TransposedConvolution):
    """Each step adds a window to the output, so a stride makes the sequences longer."""

    _rank = 1


class ConvTranspose2d(TransposedConvolution):
    """Each pixel adds a window to the output, so a stride makes the images larger."""

    _rank = 2


class ConvTranspose3d(TransposedConvolution):
    """Each voxel adds a window to the output, so a stride makes the volumes larger."""

    _rank = 3
