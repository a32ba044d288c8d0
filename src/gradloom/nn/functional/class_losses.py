"""Losses of scores [..., classes], against class ids [...] or probabilities [..., classes]."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gradloom.dtypes import is_float
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph.attributes import IndexKind
from gradloom.nn.functional.activations import log_softmax
from gradloom.nn.functional.losses import checked_target
from gradloom.nn.functional.reduction import note_labels, reduce, reduce_labelled
from gradloom.tensors.autograd.gradients import Unreached
from gradloom.tensors.autograd.loss_scaling import is_scaled
from gradloom.tensors.context import context
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import checked_indices, gather_rows
from gradloom.tensors.ops.maths import as_float, exp, log
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.shapes import recomputed
from gradloom.tensors.record import TensorLike, fused_at_any_size, with_gradient
from gradloom.tensors.tensor import Tensor

_MANY_LOGITS = 2**26
_compared: ContextVar[list[tuple[Tensor, Tensor]] | None] = ContextVar("compared", default=None)


@contextmanager
def noting_labels() -> Iterator[list[tuple[Tensor, Tensor]]]:
    """The list gets the scores and the class ids of each loss that is computed inside."""
    pairs: list[tuple[Tensor, Tensor]] = []
    token = _compared.set(pairs)
    try:
        yield pairs
    finally:
        _compared.reset(token)


class _Labels:
    """Checked class ids, and what each of them counts for."""

    def __init__(
        self, name: str, scores: Tensor, given: Tensor, weight: TensorLike, ignore_index: int
    ) -> None:
        if scores.ndim == 0 or given.shape != scores.shape[:-1]:
            raise ShapeError(
                f"{name} takes scores [..., classes] and one label a row, so scores of shape "
                f"{scores.shape} need labels of shape {scores.shape[:-1]}, but got {given.shape}. "
                "Put the classes last, and give class ids (argmax turns one-hot rows into ids)."
            )
        if is_float(given.dtype):
            raise DTypeError(
                f"{name} takes integer class ids, but got {given.dtype} labels. Convert them "
                "with .astype('int32'), or use mse_loss to predict numbers."
            )
        classes = scores.shape[-1]
        note_labels(ignore_index, weight)
        if (pairs := _compared.get()) is not None:
            pairs.append((scores, given))
        self.counts = given != ignore_index
        ids = checked_indices(where(self.counts, given, 0), IndexKind.LABEL, classes)
        self.is_target = arange(classes) == ids[..., None]
        self.class_weights = _class_weights(name, weight, classes)
        self._weights = None if self.class_weights is None else gather_rows(self.class_weights, ids)

    def picked(self, scores: Tensor) -> Tensor:
        return where(self.is_target, scores, 0).sum(-1)

    def weighted(self, losses: Tensor) -> Tensor:
        return losses if self._weights is None else losses * self._weights

    def reduce(self, losses: Tensor, reduction: str) -> Tensor:
        losses = where(self.counts, losses, 0)
        return reduce_labelled(losses, reduction, self.weighted(self.counts))


def _class_weights(name: str, weight: TensorLike, classes: int) -> Tensor | None:
    weights = None if weight is None else as_float(weight)
    if weights is not None and weights.shape != (classes,):
        raise ShapeError(
            f"{name} takes one weight for each of the {classes} classes, but got shape "
            f"{weights.shape}."
        )
    return weights


def _surprise(logits: Tensor, labels: _Labels) -> Tensor:
    """-log_softmax(logits) at each label. Nothing as large as the logits is kept for the rule."""
    largest = logits.detach().max(-1, keepdims=True)
    shifted = logits - largest
    total = exp(shifted).sum(-1, keepdims=True)
    losses = log(total).reshape(logits.shape[:-1]) - labels.picked(shifted)

    def rule(gradient: Tensor, _: Tensor) -> Tensor:
        probabilities = exp(recomputed(logits) - largest) * (1 / total)
        return where(labels.is_target, probabilities - 1, probabilities) * gradient[..., None]

    return with_gradient(losses, (logits, rule))


def _with_bound_for_scaling(losses: Tensor, logits: Tensor, labels: _Labels) -> Tensor:
    """Lets float16's loss scale come from a bound on the logits' gradient, which needs no logits.

    Otherwise no row's gradient could start before all rows were measured, so all would be stored.
    The bound is reached where a label has no probability, and among so many rows some come near it.
    """

    def exact(gradient: Tensor, _: Tensor) -> Tensor:
        return Unreached._of(gradient._node) if context.is_estimating else gradient

    def bound(gradient: Tensor, _: Tensor) -> Tensor:
        largest = where(labels.is_target, -labels.weighted(gradient)[..., None], 0)
        return largest if context.is_estimating else Unreached._of(largest._node)

    return with_gradient(losses, (losses, exact), (logits, bound))


def _expected_surprise(logits: Tensor, shares: Tensor | float, weights: Tensor | None) -> Tensor:
    logs = log_softmax(logits)
    # A masked class without a share costs nothing, though 0 * inf is NaN.
    terms = where((logs == -math.inf) & (shares == 0), 0, logs) * shares
    return -(terms if weights is None else terms * weights).sum(-1)


@in_float32("input", "target")
@fused_at_any_size
def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of logits [..., classes] against class ids [...], or probabilities of their shape.

    With class weights and ids, the mean divides by the sum of the labels' weights.
    """
    if not 0 <= label_smoothing <= 1:
        raise UsageError(f"label_smoothing is a number from 0 to 1, but got {label_smoothing!r}.")
    logits, target = as_float(input), checked_target("cross_entropy", target)
    if logits.ndim and target.shape == logits.shape and is_float(target.dtype):
        if ignore_index >= 0:
            raise UsageError(
                "ignore_index needs class ids, but the targets are probabilities. Give a row that "
                "should not count probabilities of zero."
            )
        classes = logits.shape[-1]
        if label_smoothing:
            target = target * (1 - label_smoothing) + label_smoothing / classes
        weights = _class_weights("cross_entropy", weight, classes)
        return reduce(_expected_surprise(logits, target, weights), reduction)
    labels = _Labels("cross_entropy", logits, target, weight, ignore_index)
    losses = labels.weighted(_surprise(logits, labels))
    if label_smoothing:
        share = label_smoothing / logits.shape[-1]
        losses = losses * (1 - label_smoothing)
        losses += _expected_surprise(logits, share, labels.class_weights)
    if logits.size >= _MANY_LOGITS and is_scaled(losses):
        losses = _with_bound_for_scaling(losses, logits, labels)
    return labels.reduce(losses, reduction)


@in_float32("input", "target")
@fused_at_any_size
def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The loss of log probabilities [..., classes] against class ids [...]."""
    logs, target = as_float(input), checked_target("nll_loss", target)
    labels = _Labels("nll_loss", logs, target, weight, ignore_index)
    return labels.reduce(labels.weighted(-labels.picked(logs)), reduction)
