"""Convolutions, resizing, norms and dropout, between PyTorch's layout and ours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.frontends.torch.aten.table import (
    Ints,
    channels_first,
    channels_last,
    operator,
    operators,
)
from gradloom.nn import functional as F
from gradloom.nn.functional import convolutions
from gradloom.nn.functional.activations import dropout_factors
from gradloom.tensors.ops.maths import sqrt
from gradloom.tensors.ops.shapes import expand_dims, moveaxis
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor


def in_our_layout(rank: int, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function` of [batch, channels, *lengths], or of one such example, with `rank` lengths."""
    if x.ndim == rank + 1:
        return in_our_layout(rank, function, expand_dims(x, 0)).squeeze(0)
    return channels_first(function(channels_last(x)))


def each_axis(rank: int, lengths: int | Ints) -> tuple[int, ...]:
    """PyTorch takes one length for all the axes."""
    listed = (lengths,) if isinstance(lengths, int) else tuple(lengths)
    return listed * rank if len(listed) == 1 else listed


@operator("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def _convolve(
    x: Tensor, weight: Tensor, bias: Any, stride: Ints, padding: Any, dilation: Ints, groups: int
) -> Tensor:
    rank = weight.ndim - 2
    sides = padding if isinstance(padding, str) else each_axis(rank, padding)
    options = bias, each_axis(rank, stride), sides, each_axis(rank, dilation), groups
    kernel = channels_last(weight)
    return in_our_layout(rank, lambda x: convolutions.convolution(rank, x, kernel, *options), x)


@operator("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Tensor:
    rank = weight.ndim - 2
    # PyTorch's weight is [in, out / groups, *kernel], and ours is [out, *kernel, in / groups].
    inputs, outputs, *window = weight.shape
    by_group = weight.reshape(groups, inputs // groups, outputs, *window)
    kernel = moveaxis(by_group, 1, -1).reshape(groups * outputs, *window, inputs // groups)
    lengths = [each_axis(rank, given) for given in (stride, padding, output_padding)]
    options: Any = (bias, *lengths, groups, each_axis(rank, dilation))
    convolve = convolutions.transposed_convolution
    return in_our_layout(rank, lambda x: convolve(rank, x, kernel, *options), x)


@operator("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    if transposed:
        return _convolve_transposed(
            x, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return _convolve(x, weight, bias, stride, padding, dilation, groups)


def _resize(mode: str, x: Tensor, size: Ints | None, corners: Any, factors: Any) -> Tensor:
    resize = functools.partial(
        F.interpolate, size=size, scale_factor=factors, mode=mode, align_corners=corners
    )
    return in_our_layout(x.ndim - 2, resize, x)


@operator("batch_norm")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: State | None,
    variance: State | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    options = mean, variance, weight, bias, training, momentum, eps
    return channels_first(F.batch_norm(channels_last(x), *options))


@operator("group_norm")
def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float, _: bool) -> Tensor:
    return channels_first(F.group_norm(channels_last(x), groups, weight, bias, eps))


@operator("instance_norm")
def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: State | None,
    variance: State | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    options = mean, variance, weight, bias, use_input_stats, momentum, eps
    return channels_first(F.instance_norm(channels_last(x), *options))


@operator("_weight_norm")
def _weight_norm(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    axes = [axis for axis in range(direction.ndim) if axis != dim]
    return direction * (length / sqrt((direction * direction).sum(axes, keepdims=True)))


@operator("feature_dropout")
def _drop_channels(x: Tensor, p: float, training: bool) -> Tensor:
    shape: Sequence[int] = (*x.shape[:2], *[1] * (x.ndim - 2))
    factors = dropout_factors(tuple(shape), p) if training else None
    return x if factors is None else x * factors


operators(
    {
        "upsample_nearest1d.vec upsample_nearest2d.vec": (
            lambda x, size, factors: _resize("nearest", x, size, None, factors)
        ),
        "upsample_linear1d.vec": functools.partial(_resize, "linear"),
        "upsample_bilinear2d.vec": functools.partial(_resize, "bilinear"),
        "layer_norm": lambda x, shape, weight, bias, eps, _: F.layer_norm(
            x, shape, weight, bias, eps
        ),
        "rms_norm": F.rms_norm,
        "dropout": F.dropout,
    }
)
