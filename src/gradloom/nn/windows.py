"""Convolution and pooling layers, for images [batch, height, width, channels]."""

import math

from gradloom.errors import ShapeError
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import check_choice, checked_size
from gradloom.nn.functional.windows import Pair, as_pair, make_window
from gradloom.nn.module import Module
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor


class Conv2d(Module):
    """A convolution with a weight [out_channels, height, width, in_channels]."""

    _argument_names = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "bias",
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        check_choice(self, "groups", groups, 1)
        window = make_window(kernel_size, stride, padding, dilation)
        self.in_channels = checked_size(self, "in_channels", in_channels)
        self.out_channels = checked_size(self, "out_channels", out_channels)
        self.kernel_size, self.stride, self.dilation = window.size, window.stride, window.dilation
        self.padding = padding if isinstance(padding, str) else as_pair("padding", padding, 0)
        shape = (self.out_channels, *self.kernel_size, self.in_channels)
        bound = 1 / math.sqrt(math.prod(shape[1:]))
        self.weight = initial.uniform(shape, bound)
        self.bias = initial.uniform((self.out_channels,), bound) if bias else None

    def forward(self, input: TensorLike) -> Tensor:
        images = as_tensor(input)
        shape, channels = images.shape, self.weight.shape[-1]
        if images.ndim != 4 or shape[-1] != channels:
            if images.ndim != 4:
                remedy = "Add a channel axis with x[..., None], or a batch axis with x[None]."
            elif shape[1] == channels:
                remedy = "Channels come last: convert with x.transpose(0, 2, 3, 1)."
            else:
                remedy = f"Use nn.Conv2d({shape[-1]}, {self.out_channels}, ...)."
            raise ShapeError(
                f"{type(self).__name__} expects images [batch, height, width, {channels}], but "
                f"got shape {shape}. {remedy}"
            )
        return F.conv2d(images, self.weight, self.bias, self.stride, self.padding, self.dilation)


class MaxPool2d(Module):
    """The largest element of each window. By default the windows do not overlap."""

    _argument_names = ("kernel_size", "stride", "padding", "dilation")

    def __init__(
        self, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
    ) -> None:
        self.kernel_size = as_pair("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else as_pair("stride", stride)
        self.padding = as_pair("padding", padding, 0)
        self.dilation = as_pair("dilation", dilation)

    def forward(self, input: TensorLike) -> Tensor:
        return F.max_pool2d(input, self.kernel_size, self.stride, self.padding, self.dilation)
