"""Losses of predicted numbers, and of probabilities that something is so."""

import math

from gradloom.checks import checked_choice, checked_number
from gradloom.errors import ShapeError, UsageError
from gradloom.nn.functional.activations import softplus
from gradloom.nn.functional.reduction import reduce
from gradloom.tensors.ops.arithmetic import clip, common_shape, where
from gradloom.tensors.ops.maths import as_float, exp, log, log1p
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.record import TensorLike, as_tensor, fused_at_any_size, with_gradient
from gradloom.tensors.tensor import Tensor

# PyTorch's limits, which keep binary cross-entropy and its gradient finite at 0 and 1.
_LOWEST_LOG = -100.0
_SMALLEST_VARIANCE = 1e-12


def checked_target(name: str, target: TensorLike) -> Tensor:
    if target is None:
        raise UsageError(f"{name} needs targets, but got None. Give the data as (x, y).")
    return as_tensor(target)


def _paired(name: str, input: TensorLike, target: TensorLike) -> tuple[Tensor, Tensor]:
    """Both in one shape. Shapes never broadcast, but a last axis of length 1 may be left out."""
    prediction, target = as_float(input), as_float(checked_target(name, target))
    if prediction.shape not in (target.shape, (*target.shape, 1)) and target.shape != (
        *prediction.shape,
        1,
    ):
        raise ShapeError(
            f"{name} needs a target of the prediction's shape, {prediction.shape}, but got "
            f"{target.shape}. Reshape the target, or change the number of outputs."
        )
    return prediction, target.reshape(prediction.shape)


def _error(name: str, input: TensorLike, target: TensorLike) -> Tensor:
    prediction, target = _paired(name, input, target)
    error: Tensor = prediction - target
    return error


def _weighted(name: str, losses: Tensor, weight: TensorLike) -> Tensor:
    if weight is None:
        return losses
    factors = as_float(weight)
    if losses.shape == (*factors.shape, 1):
        factors = factors.reshape(losses.shape)
    if common_shape(name, [losses.shape, factors.shape]) != losses.shape:
        raise ShapeError(
            f"{name} must broadcast to the prediction's shape, {losses.shape}, but has shape "
            f"{factors.shape}. Reshape it."
        )
    return losses * factors


@in_float32("input", "target")
@fused_at_any_size
def mse_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    error = _error("mse_loss", input, target)
    return reduce(error * error, reduction)


@in_float32("input", "target")
@fused_at_any_size
def l1_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    return reduce(abs(_error("l1_loss", input, target)), reduction)


@in_float32("input", "target")
@fused_at_any_size
def mean_bias_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The prediction minus the target. It has no minimum, so it suits measuring, not training."""
    return reduce(_error("mean_bias_loss", input, target), reduction)


@in_float32("input", "target")
@fused_at_any_size
def huber_loss(
    input: TensorLike, target: TensorLike, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line from there."""
    if not delta > 0:
        raise UsageError(f"huber_loss's delta is a number above 0, but got {delta!r}.")
    error = _error("huber_loss", input, target)
    slope = clip(error, -delta, delta)
    losses = with_gradient(
        slope * (error - 0.5 * slope), (error, lambda gradient, _: gradient * slope)
    )
    return reduce(losses, reduction)


@in_float32("input", "target")
@fused_at_any_size
def smooth_l1_loss(
    input: TensorLike, target: TensorLike, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute error, rounded off to a parabola where it is below `beta`."""
    beta, error = checked_number("beta", beta), _error("smooth_l1_loss", input, target)
    size = abs(error)
    if beta:
        size = where(size < beta, error * error * (0.5 / beta), size - 0.5 * beta)
    return reduce(size, reduction)


@in_float32("input", "target")
@fused_at_any_size
def kl_div(
    input: TensorLike, target: TensorLike, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """The Kullback-Leibler divergence of the probabilities `target` from the logarithms `input`.

    "batchmean" gives the mean divergence of an example, and "mean" also divides by the classes.
    """
    checked_choice("reduction", reduction, "mean", "batchmean", "sum", "none")
    logs, truth = _paired("kl_div", input, target)
    chances = exp(truth) if log_target else truth
    # An impossible class adds nothing, even where its logarithms are infinite.
    is_possible = chances != 0
    true_logs = where(is_possible, truth, 0) if log_target else log(where(is_possible, truth, 1))
    losses = chances * (true_logs - where(is_possible, logs, 0))
    if reduction == "batchmean":
        return reduce(losses.sum(range(1, losses.ndim)), "mean")
    return reduce(losses, reduction)


@in_float32("input", "target")
@fused_at_any_size
def binary_cross_entropy(
    input: TensorLike, target: TensorLike, weight: TensorLike = None, *, reduction: str = "mean"
) -> Tensor:
    """The loss of probabilities against targets from 0 to 1. Other predictions give NaN."""
    chance, truth = _paired("binary_cross_entropy", input, target)
    log_yes, log_no = clip(log(chance), _LOWEST_LOG), clip(log1p(-chance), _LOWEST_LOG)

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        return gradient * (chance - truth) / clip(chance * (1 - chance), _SMALLEST_VARIANCE)

    losses = with_gradient(
        (truth - 1) * log_no - truth * log_yes,
        (chance, rule),
        (truth, lambda gradient, _: gradient * (log_no - log_yes)),
    )
    return reduce(_weighted("binary_cross_entropy's weight", losses, weight), reduction)


def _softplus(x: Tensor) -> Tensor:
    return softplus(x, threshold=math.inf)


@in_float32("input", "target")
@fused_at_any_size
def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    reduction: str = "mean",
    pos_weight: TensorLike = None,
) -> Tensor:
    """The loss of sigmoid(input) against targets from 0 to 1, accurate however sure the input."""
    name = "binary_cross_entropy_with_logits"
    logits, truth = _paired(name, input, target)
    missed = _weighted(f"{name}'s pos_weight", truth * _softplus(-logits), pos_weight)
    losses = missed + (1 - truth) * _softplus(logits)
    return reduce(_weighted(f"{name}'s weight", losses, weight), reduction)
