"""Normalisation over the last axes, over groups of channels, and over the batch."""

import math
from collections.abc import Sequence

from gradloom.checks import checked_count
from gradloom.errors import ShapeError, UsageError
from gradloom.graph import build
from gradloom.nn.functional.affine import affine
from gradloom.tensors.ops.arithmetic import as_bias, as_centred, where
from gradloom.tensors.ops.axes import as_shape
from gradloom.tensors.ops.maths import as_float, sqrt
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.reductions import first_along
from gradloom.tensors.ops.shapes import recomputed
from gradloom.tensors.record import TensorLike, fused, record, with_gradient
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor

_FLOAT32_EPSILON = 2.0**-23


def _last_axes(name: str, x: Tensor, normalized_shape: int | Sequence[int]) -> tuple[int, ...]:
    shape = as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{name} expects an input that ends in {shape}, but got shape {x.shape}. "
            "Give it the lengths of the input's last axes."
        )
    return tuple(range(-len(shape), 0))


def _centred_rows(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`x` less its mean, and its variance, by the corrected two-pass algorithm.

    The first mean is off by a few roundings, which matters where the elements are large and close.
    The second pass over a row measures that error beside the squares, so it needs no third.
    """
    rough_mean = x.mean(axes, keepdims=True)
    rough = x - rough_mean
    error, squares = rough.mean(axes, keepdims=True), (rough * rough).mean(axes, keepdims=True)
    # An error within a few roundings of the spread is itself only noise, and is left alone.
    error = where(error * error > squares * (8 * _FLOAT32_EPSILON) ** 2, error, 0)
    variance, noise = squares - error * error, squares * (8 * _FLOAT32_EPSILON)
    return x - (rough_mean + error), where(variance > noise, variance, noise)


def _normalise(x: Tensor, axes: tuple[int, ...], eps: float, *, centre: bool) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return values.mean(axes, keepdims=True)

    centred, variance = _centred_rows(x, axes) if centre else (x, mean(x * x))
    scale = 1 / sqrt(variance + eps)

    def rule(gradient: Tensor, result: Tensor) -> Tensor:
        # Take out the parts of the gradient that would only shift or stretch the row.
        unshifted = gradient - mean(gradient) if centre else gradient
        return (unshifted - result * mean(gradient * result)) * scale

    return with_gradient(centred * scale, (x, rule))


@in_float32("input")
@fused
def layer_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    bias: TensorLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """Brings the last axes to mean 0 and variance 1, then scales and shifts them."""
    x = as_float(input)
    result = _normalise(x, _last_axes("layer_norm", x, normalized_shape), eps, centre=True)
    return affine("layer_norm", result, as_shape(normalized_shape), weight=weight, bias=bias)


@in_float32("input")
@fused
def rms_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    eps: float | None = None,
) -> Tensor:
    """Divides the last axes by their root mean square, then scales them."""
    eps = _FLOAT32_EPSILON if eps is None else eps
    x = as_float(input)
    result = _normalise(x, _last_axes("rms_norm", x, normalized_shape), eps, centre=False)
    return affine("rms_norm", result, as_shape(normalized_shape), weight=weight)


@in_float32("input")
@fused
def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike = None,
    bias: TensorLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each group of channels in each example of [batch, ..., channels]."""
    x, groups = as_float(input), checked_count("num_groups", num_groups)
    shapes = [as_float(part).shape for part in (weight, bias) if part is not None]
    if x.ndim < 2 or x.shape[-1] % groups or any(shape != x.shape[-1:] for shape in shapes):
        raise ShapeError(
            f"group_norm takes [batch, ..., channels], whose channels {groups} groups share "
            f"equally, and one weight and bias a channel, but got shapes {x.shape} and {shapes}. "
            "Put the channels last."
        )
    by_group = x.reshape(len(x), math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    by_channel = by_group.shape[2:]
    weight, bias = (None if p is None else as_float(p).reshape(by_channel) for p in (weight, bias))
    return _by_group_statistics(by_group, weight, bias, eps).reshape(x.shape)


def _stored(x: Tensor) -> Tensor:
    return record(build.copy_of(x._node), (x, lambda gradient, _: gradient))


def _by_group_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """`x` is [batch, places, groups, channels of a group].

    All three gradients follow from two sums over the places, which one pass over memory makes.
    """
    # With the statistics stored, the result is cheap enough for a gradient to make it again.
    count, first = x.shape[1] * x.shape[3], _stored(first_along(x, (1, 3)))
    offset = _stored((x - first).mean((1, 3), keepdims=True))
    centred = x - first - offset
    scale = _stored(1 / sqrt((centred * centred).mean((1, 3), keepdims=True) + eps))

    def weighted(values: Tensor) -> Tensor:
        return values if weight is None else values * weight

    def centred_again() -> Tensor:
        return recomputed(x) - first - offset

    def total(gradient: Tensor) -> Tensor:
        return gradient.sum(1, keepdims=True)

    def agreement(gradient: Tensor) -> Tensor:
        return total(gradient * centred_again()) * scale

    def input_rule(gradient: Tensor, _: Tensor) -> Tensor:
        # Take out the parts of the gradient that would only shift or stretch a group.
        # Marked as a bias, the weight keeps these from making a 16-bit gradient float32.
        share = (1 if weight is None else as_bias(weight)) / count
        shift, stretch = (
            (sums * share).sum(3, keepdims=True)
            for sums in (total(gradient), agreement(gradient) * scale)
        )
        return (weighted(gradient) - shift - centred_again() * stretch) * scale

    result, links = weighted(centred * scale), [(x, input_rule)]
    if weight is not None:
        links.append((weight, lambda gradient, _: agreement(gradient).sum((0, 1))))
    if bias is not None:
        result = result + as_bias(bias)
        links.append((bias, lambda gradient, _: total(gradient).sum((0, 1))))
    return with_gradient(result, *links)


@in_float32("input")
def batch_norm(
    input: TensorLike,
    running_mean: TensorLike,
    running_var: TensorLike,
    weight: TensorLike = None,
    bias: TensorLike = None,
    training: bool = False,
    momentum: Tensor | float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of [batch, ..., channels].

    In training it uses the batch's own statistics, and moves the running ones, which are Buffers
    or None, towards them.
    """
    x, running = as_float(input), (running_mean, running_var)
    by_channel = [None if part is None else as_float(part) for part in (*running, weight, bias)]
    shapes = [part.shape for part in by_channel if part is not None]
    if x.ndim < 2 or any(shape != x.shape[-1:] for shape in shapes):
        raise ShapeError(
            f"batch_norm takes [batch, ..., channels] and one value a channel for the rest, but "
            f"got shapes {x.shape} and {shapes}. Put the channels last."
        )
    old_mean, old_variance, weight, bias = by_channel
    if not training:
        if old_mean is None or old_variance is None:
            raise UsageError("Outside training, batch_norm needs running_mean and running_var.")
        return _by_running_statistics(x, old_mean, old_variance, weight, bias, eps)
    if not all(isinstance(part, State | None) for part in running):
        raise UsageError(
            "In training, batch_norm assigns to running_mean and running_var. Make them with "
            "nn.Buffer(array), or pass None."
        )
    count = math.prod(x.shape[:-1])
    if count < 2:
        raise ShapeError(
            f"In training, batch normalisation needs two or more values a channel, but got shape "
            f"{x.shape}. Use a larger batch, or call eval() first."
        )
    result, mean, variance = _by_batch_statistics(x, weight, bias, eps)
    if running_mean is not None:
        running_mean.assign(_moved(running_mean, mean, 1.0, momentum))
    if running_var is not None:
        running_var.assign(_moved(running_var, variance, count / (count - 1), momentum))
    return result


@fused
def _moved(old: Tensor, new: Tensor, correction: float, momentum: Tensor | float) -> Tensor:
    return as_float(old) * (1 - momentum) + new * (correction * momentum)


def _gain(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return (1 if weight is None else weight) / sqrt(variance + eps)


@fused
def _by_running_statistics(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    result = (x - as_bias(mean)) * _gain(variance, weight, eps)
    return result if bias is None else result + as_bias(bias)


@fused
def _by_batch_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the mean and the variance. The gradients need only `x`, and two sums over it."""
    axes, count = range(x.ndim - 1), math.prod(x.shape[:-1])
    first = first_along(x, axes).flatten()
    mean = first + (x - first).mean(axes)
    centred = x - mean
    # Of the centred values, since mean(x²) - mean² loses the variance where the mean is large.
    variance = (centred * centred).mean(axes)
    gain = _gain(variance, weight, eps)

    def agreement(gradient: Tensor) -> Tensor:
        return (gradient * (recomputed(x) - mean)).sum(axes)

    def input_rule(gradient: Tensor, _: Tensor) -> Tensor:
        # Take out the parts of the gradient that would only shift or stretch a channel.
        shift = gradient.sum(axes) * (1 / count)
        stretch = agreement(gradient) / (count * (variance + eps))
        return as_centred((gradient - shift - (recomputed(x) - mean) * stretch) * gain)

    result, links = centred * gain, [(x, input_rule)]
    if weight is not None:
        links.append((weight, lambda gradient, _: agreement(gradient) / sqrt(variance + eps)))
    if bias is not None:
        result = result + as_bias(bias)
        links.append((bias, lambda gradient, _: gradient.sum(axes)))
    return with_gradient(result, *links), mean, variance
