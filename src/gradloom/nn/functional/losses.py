"""Losses."""

from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph.attributes import IndexKind
from gradloom.tensors.arithmetic import where
from gradloom.tensors.creation import arange
from gradloom.tensors.indexing import checked_indices
from gradloom.tensors.maths import as_float, exp, log
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.shapes import recomputed
from gradloom.tensors.tensor import Tensor


def _reduce(losses: Tensor, reduction: str, count: Tensor | int) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise UsageError(f"reduction is 'mean', 'sum' or 'none', but got {reduction!r}.")
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


@fused
def cross_entropy(
    input: TensorLike, target: TensorLike, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The loss of logits [..., classes] against class ids [...]."""
    logits, labels = as_float(input), as_tensor(target)
    if logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ShapeError(
            f"cross_entropy takes logits [..., classes] and one label a row, so logits of shape "
            f"{logits.shape} need labels of shape {logits.shape[:-1]}, but got {labels.shape}. "
            "Put the classes last, and give class ids (argmax turns one-hot rows into ids)."
        )
    if labels.dtype.kind == "f":
        raise DTypeError(
            f"cross_entropy takes integer class ids, but got {labels.dtype} labels. Convert them "
            "with .astype('int32'), or use mse_loss to predict numbers."
        )
    classes = logits.shape[-1]
    counts = labels != ignore_index
    labels = checked_indices(where(counts, labels, 0), IndexKind.LABEL, classes)
    is_target = arange(classes) == labels[..., None]

    largest = logits.detach().max(-1, keepdims=True)
    shifted = logits - largest
    total = exp(shifted).sum(-1, keepdims=True)
    losses = log(total).reshape(labels.shape) - where(is_target, shifted, 0).sum(-1)

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        probabilities = exp(recomputed(logits) - largest) * (1 / total)
        return where(is_target, probabilities - 1, probabilities) * gradient[..., None]

    losses = where(counts, with_gradient(losses, (logits, rule)), 0)
    return _reduce(losses, reduction, counts.sum())


@fused
def mse_loss(input: TensorLike, target: TensorLike, *, reduction: str = "mean") -> Tensor:
    """The squared error. Shapes never broadcast, but a last axis of length 1 may be left out."""
    prediction, target = as_float(input), as_float(target)
    if prediction.shape not in (target.shape, (*target.shape, 1)) and target.shape != (
        *prediction.shape,
        1,
    ):
        raise ShapeError(
            f"mse_loss needs a target of the prediction's shape, {prediction.shape}, but got "
            f"{target.shape}. Reshape the target, or change the number of outputs."
        )
    error = prediction - target.reshape(prediction.shape)
    return _reduce(error * error, reduction, error.size)
