"""How a built-in loss turns its elements' losses into one number that knows its weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gradloom.errors import UsageError
from gradloom.tensors.arithmetic import where
from gradloom.tensors.maths import as_float
from gradloom.tensors.record import with_gradient
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.weighting import Weight, with_weight


@dataclass
class BatchOfMany:
    """What the built-in losses tell about a batch that is measured as a part of a whole."""

    ignore_index: int | None = None  # that of the last loss over class ids


_batch: ContextVar[BatchOfMany | None] = ContextVar("batch", default=None)


@contextmanager
def batch_of_many() -> Iterator[BatchOfMany]:
    """Inside, the mean over no labels is 0. Outside it is NaN, as in PyTorch.

    A NaN would spoil the whole, also from inside a user's loss that adds other terms to the mean.
    """
    token = _batch.set(batch := _batch.get() or BatchOfMany())
    try:
        yield batch
    finally:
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


def reduce_labelled(losses: Tensor, reduction: str, weights: Tensor, ignore_index: int) -> Tensor:
    """The mean divides by the sum of `weights`, which are 0 where a label is ignored."""
    if (batch := _batch.get()) is not None:
        batch.ignore_index = ignore_index
    if _checked(reduction) == "none":
        return losses
    total, weight = losses.sum(), as_float(weights.sum())
    if reduction == "sum":
        return with_weight(total, Weight(weight.detach(), is_sum=True))
    # The divisor is never 0, so the gradient of a batch without labels is 0 and not 0 * inf.
    mean = total / where(weight == 0, 1, weight)
    if batch is None:
        mean = with_gradient(total / weight, (mean, lambda gradient, _: gradient))
    return with_weight(mean, Weight(weight.detach()))
