"""Connectionist temporal classification: the loss of a label sequence whose alignment is unknown.

The forward algorithm sums over all alignments, in one scan over time. Its *states* are the labels
with a blank before, between and after them. An alignment may stay in a state, go to the next, or
skip a blank between two different labels.
"""

import math

import numpy as np

from gradloom.dtypes import INTEGERS
from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError
from gradloom.graph.attributes import IndexKind
from gradloom.nn.functional.losses import checked_target
from gradloom.nn.functional.reduction import reduce
from gradloom.tensors.ops.arithmetic import maximum, where
from gradloom.tensors.ops.creation import arange, full, full_like
from gradloom.tensors.ops.cumulative import cumsum
from gradloom.tensors.ops.indexing import checked_indices, gather_rows, take
from gradloom.tensors.ops.maths import as_float, exp, log
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.reductions import logsumexp
from gradloom.tensors.ops.shapes import pad, stack
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.scan import scan

# The log probability of a state that cannot be reached. It is finite, so that no gradient is NaN.
_IMPOSSIBLE = -1e30


def _checked_lengths(name: str, given: TensorLike, batch: int, longest: int) -> Tensor:
    lengths = full(batch, longest) if given is None else as_tensor(given)
    if lengths.shape != (batch,):
        raise ShapeError(
            f"ctc_loss takes log_probs [batch, time, classes], with the batch first, and {name} "
            f"[batch], but got a batch of {batch} and shape {lengths.shape}."
        )
    if lengths._node.dtype not in INTEGERS:
        raise DTypeError(f"ctc_loss takes integer {name}, but got {lengths.dtype}.")
    if not isinstance(given, Tensor | None) and not np.isin(given, range(longest + 1)).all():
        raise RangeError(
            f"ctc_loss takes {name} from 0 to {longest}, which is the length of their axis, but "
            f"got some from {np.min(given)} to {np.max(given)}. The batch axis comes first."
        )
    beyond = longest + 1  # a negative length must not count from the end, as a position would
    return checked_indices(
        where(lengths < 0, beyond, lengths.astype("int32")), IndexKind.POSITION, beyond
    )


def _padded_targets(
    targets: Tensor, given_lengths: TensorLike, batch: int
) -> tuple[Tensor, Tensor]:
    """[batch, longest] and the lengths, also of targets that are joined end to end."""
    if targets.ndim not in (1, 2) or (targets.ndim == 2 and len(targets) != batch):
        raise ShapeError(
            "ctc_loss takes log_probs [batch, time, classes], with the batch first, and targets "
            f"[batch, labels], but got a batch of {batch} and shape {targets.shape}."
        )
    lengths = _checked_lengths("target_lengths", given_lengths, batch, targets.shape[-1])
    if targets.ndim == 2:
        return targets, lengths
    if given_lengths is None:
        raise UsageError("ctc_loss needs target_lengths for targets that are joined end to end.")
    is_known = not isinstance(given_lengths, Tensor)
    places = arange(int(np.max(given_lengths, initial=0)) if is_known else targets.size)
    starts = (cumsum(lengths) - lengths)[:, None]
    return take(targets, where(places < lengths[:, None], starts + places, 0)), lengths


def _earlier(states: Tensor, places: int, fill: float) -> Tensor:
    return pad(states, [(0, 0), (places, 0)], constant_values=fill)[:, :-places]


@in_float32("log_probs")
@fused
def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike = None,
    target_lengths: TensorLike = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The loss of log probabilities [batch, time, classes] against labels [batch, labels].

    Lengths of None are the whole axes. The mean first divides each loss by its target's length.
    A target that is too long for its input has an infinite loss, or 0 with `zero_infinity`.
    """
    scores = as_float(log_probs)
    if scores.ndim != 3 or not 0 <= blank < scores.shape[-1]:
        raise ShapeError(
            f"ctc_loss takes log_probs [batch, time, classes] whose classes include the blank, "
            f"{blank}, but got shape {scores.shape}."
        )
    batch, time, classes = scores.shape
    labels, counts = _padded_targets(checked_target("ctc_loss", targets), target_lengths, batch)
    durations = _checked_lengths("input_lengths", input_lengths, batch, time)[:, None]
    labels = where(arange(labels.shape[1]) < counts[:, None], labels, blank)
    labels = checked_indices(labels, IndexKind.LABEL, classes)
    states = stack([full_like(labels, blank), labels], -1).reshape(batch, 2 * labels.shape[1])
    states = pad(states, [(0, 0), (0, 1)], constant_values=blank)
    may_skip = states != _earlier(states, 2, blank)
    rows = (arange(batch) * time + arange(time)[:, None])[..., None] * classes + states
    emitted = maximum(gather_rows(scores.flatten(), rows), _IMPOSSIBLE)  # [time, batch, states]

    def step(reached: Tensor, items: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        skipping = where(may_skip, _earlier(reached, 2, _IMPOSSIBLE), _IMPOSSIBLE)
        ways = reached, _earlier(reached, 1, _IMPOSSIBLE), skipping
        best = maximum(maximum(ways[0], ways[1]), ways[2]).detach()
        total = best + log(sum(exp(way - best) for way in ways))
        return where(items[1] < durations, total + items[0], reached), None

    places = arange(states.shape[1])
    start = where(places == 0, 0.0, full(states.shape, _IMPOSSIBLE))
    reached, _ = scan(step, start, (emitted, arange(time)))
    is_end = (places == 2 * counts[:, None]) | (places == 2 * counts[:, None] - 1)
    likelihood = logsumexp(where(is_end, reached, _IMPOSSIBLE), 1)
    losses = where(likelihood < _IMPOSSIBLE / 2, 0 if zero_infinity else math.inf, -likelihood)
    return reduce(losses / maximum(counts, 1) if reduction == "mean" else losses, reduction)
