"""How a built-in loss turns its elements' losses into one number that knows its weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gradloom.errors import UsageError
from gradloom.tensors.autograd.weighting import Weight, with_weight
from gradloom.tensors.context import context
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import TensorLike, with_gradient
from gradloom.tensors.tensor import Tensor


@dataclass
class BatchOfMany:
    """What the built-in losses tell about a batch that is measured as a part of a whole."""

    # The arguments of the last loss over class ids.
    ignore_index: int | None = None
    class_weights: TensorLike = None


_batch: ContextVar[BatchOfMany | None] = ContextVar("batch", default=None)


@contextmanager
def batch_of_many() -> Iterator[BatchOfMany]:
    """Inside, the mean over no labels is 0. Outside it is NaN, as in PyTorch.

    A NaN would spoil the whole, also from inside a user's loss that adds other terms to the mean.
    """
    token = _batch.set(batch := BatchOfMany())
    was_observed, context.is_observed = context.is_observed, True
    try:
        yield batch
    finally:
        context.is_observed = was_observed
        _batch.reset(token)


def _checked(reduction: str) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise UsageError(f"reduction is 'mean', 'sum' or 'none', but got {reduction!r}.")
    return reduction


def reduce(losses: Tensor, reduction: str) -> Tensor:
    """Each element has the weight 1."""
    if _checked(reduction) == "none":
        return losses
    is_sum, total = reduction == "sum", losses.sum()
    return with_weight(total if is_sum else total / losses.size, Weight(losses.size, is_sum))


def note_labels(ignore_index: int, class_weights: TensorLike) -> None:
    """Tell the batch that is being measured, if there is one, which labels count for what."""
    if (batch := _batch.get()) is not None:
        batch.ignore_index, batch.class_weights = ignore_index, class_weights


def reduce_labelled(losses: Tensor, reduction: str, weights: Tensor) -> Tensor:
    """The mean divides by the sum of `weights`, which are 0 where a label is ignored."""
    if _checked(reduction) == "none":
        return losses
    total, weight = losses.sum(), as_float(weights.sum())
    if reduction == "sum":
        return with_weight(total, Weight(weight.detach(), is_sum=True))
    # The divisor is never 0, so the gradient of a batch without labels is 0 and not 0 * inf.
    mean = total / where(weight == 0, 1, weight)
    if _batch.get() is None:
        mean = with_gradient(total / weight, (mean, lambda gradient, _: gradient))
    return with_weight(mean, Weight(weight.detach()))
