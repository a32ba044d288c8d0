"""Pooling layers. By default, the windows do not overlap."""

from typing import ClassVar

from gradloom.nn.checks import checked_size
from gradloom.nn.functional import pooling
from gradloom.nn.functional.pooling import OutputSize
from gradloom.nn.functional.windows import Lengths, Padding, as_lengths, as_padding
from gradloom.nn.module import Module
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class _Pool(Module):
    _argument_names: ClassVar[tuple[str, ...]] = ("kernel_size", "stride", "padding", "ceil_mode")
    _rank: ClassVar[int]

    def __init__(
        self, kernel_size: Lengths, stride: Lengths | None, padding: Padding, ceil_mode: bool
    ) -> None:
        self.kernel_size = as_lengths("kernel_size", kernel_size, self._rank)
        self.stride = as_lengths("stride", kernel_size if stride is None else stride, self._rank)
        self.padding = as_padding(padding, self._rank)
        self.ceil_mode = bool(ceil_mode)


class _MaxPool(_Pool):
    _argument_names = (*_Pool._argument_names, "dilation")

    def __init__(
        self,
        kernel_size: Lengths,
        stride: Lengths | None = None,
        padding: Padding = 0,
        dilation: Lengths = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.dilation = as_lengths("dilation", dilation, self._rank)

    def forward(self, input: TensorLike) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return pooling.max_pooling(self._rank, input, *window, self.ceil_mode)


class MaxPool1d(_MaxPool):
    """The largest element of each window of [batch, length, channels]."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """The largest element of each window of [batch, height, width, channels]."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The largest element of each window of [batch, depth, height, width, channels]."""

    _rank = 3


class _AvgPool(_Pool):
    _argument_names: ClassVar[tuple[str, ...]] = (*_Pool._argument_names, "count_include_pad")
    divisor_override: int | None = None

    def __init__(
        self,
        kernel_size: Lengths,
        stride: Lengths | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = bool(count_include_pad)

    def forward(self, input: TensorLike) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return pooling.average_pooling(
            self._rank, input, *window, self.count_include_pad, self.divisor_override
        )


class AvgPool1d(_AvgPool):
    """The mean of each window of [batch, length, channels]."""

    _rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of [batch, height, width, channels]."""

    _argument_names = (*_AvgPool._argument_names, "divisor_override")
    _rank = 2

    def __init__(
        self,
        kernel_size: Lengths,
        stride: Lengths | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)
        if divisor_override is not None:
            self.divisor_override = checked_size(self, "divisor_override", divisor_override)


class AvgPool3d(AvgPool2d):
    """The mean of each window of [batch, depth, height, width, channels]."""

    _rank = 3


class _AdaptivePool(Module):
    _argument_names = ("output_size",)
    _rank: ClassVar[int]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = pooling.as_output_size(output_size, self._rank)


class _AdaptiveMaxPool(_AdaptivePool):
    def forward(self, input: TensorLike) -> Tensor:
        return pooling.adaptive_max_pooling(self._rank, input, self.output_size)


class _AdaptiveAvgPool(_AdaptivePool):
    def forward(self, input: TensorLike) -> Tensor:
        return pooling.adaptive_average_pooling(self._rank, input, self.output_size)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling of any length to `output_size`. With 1, it is global pooling."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling of any height and width to `output_size`. With 1, it is global pooling."""

    _rank = 2


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling of any length to `output_size`. With 1, it is global pooling."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling of any height and width to `output_size`. With 1, it is global pooling."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Average pooling of any volume to `output_size`. With 1, it is global pooling."""

    _rank = 3


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max pooling of any volume to `output_size`. With 1, it is global pooling."""

    _rank = 3
