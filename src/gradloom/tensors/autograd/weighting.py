"""Losses that know their weight, so that those of several batches combine into that of the whole.

The mean loss of a batch divides by the batch's own count of elements, of labelled tokens, or of
class weights. The mean over several batches is therefore sum(loss * weight) / sum(weight), with
that denominator as the weight, and the same holds for the gradients.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from numpy.typing import DTypeLike

from gradloom.graph.node import Node
from gradloom.tensors.tensor import Axes, Tensor

if TYPE_CHECKING:
    from gradloom.tensors.record import TensorLike


class Weight(NamedTuple):
    """What a batch counts for beside others. A batch whose `value` is 0 counts for nothing."""

    value: Tensor | int  # the denominator of the batch's mean
    is_sum: bool = False  # the loss has not been divided, so those of several batches add up
    # Whether an optimizer that does not accumulate is to test `value` for 0, and then skip its
    # update. The test costs launches, so it is asked for only where the labels call for it.
    may_be_zero: bool = False


class WeightedLoss(Tensor):
    """One number with its weight. Operations give plain tensors, except those defined here.

    A mean times a Python number is still a mean with the same weight. A sum loses its weight when
    it is scaled, because the number may be the batch's length, which makes it a mean.
    """

    __slots__ = ("_weight",)
    _weight: Weight | None

    @classmethod
    def _of(cls, node: Node) -> Self:
        """A compiled function rebuilds its results with this, and the weight stays inside it."""
        loss = super()._of(node)
        loss._weight = None
        return loss

    def _scaled(self, result: Tensor, factor: object) -> Tensor:
        is_mean = self._weight is not None and not self._weight.is_sum
        keeps_weight = is_mean and isinstance(factor, numbers.Real)
        return with_weight(result, self._weight) if keeps_weight else result

    def __mul__(self, other: TensorLike) -> Tensor:
        return self._scaled(super().__mul__(other), other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return self._scaled(super().__rmul__(other), other)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return self._scaled(super().__truediv__(other), other)

    def __neg__(self) -> Tensor:
        return with_weight(super().__neg__(), self._weight)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return with_weight(super().astype(dtype), self._weight)

    # The mean and the sum of one number are that number.

    def mean(self, axis: Axes = None, **options: Any) -> Tensor:
        return with_weight(super().mean(axis, **options), self._weight)

    def sum(self, axis: Axes = None, **options: Any) -> Tensor:
        return with_weight(super().sum(axis, **options), self._weight)

    def __repr__(self) -> str:
        return repr(self.detach())


class WeightedGradients(list[Any]):
    """The gradients of a loss, with the weight of that loss."""

    def __init__(self, gradients: Iterable[Any], weight: Weight | None = None) -> None:
        super().__init__(gradients)
        self._weight = weight


def weight_of(loss_or_gradients: object) -> Weight | None:
    if isinstance(loss_or_gradients, WeightedLoss | WeightedGradients):
        return loss_or_gradients._weight
    return None


def with_weight(loss: Tensor, weight: Weight | None) -> Tensor:
    """The same value with the same history."""
    if weight is None:
        return loss
    weighted = WeightedLoss._of(loss._node)
    weighted._links, weighted._weight = loss._links, weight
    return weighted


def gradients_with_weight(gradients: list[Any], weight: Weight | None) -> list[Any]:
    return gradients if weight is None else WeightedGradients(gradients, weight)
