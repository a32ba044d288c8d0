"""Finds NaN in the data before training, and explains a loss that stops being finite."""

from collections.abc import Iterator, Mapping

import numpy as np

from gradloom.dtypes import Array, is_float
from gradloom.errors import DataError, GradloomError
from gradloom.tensors.state import Parameter
from gradloom.train.float16_range import find_overflow, inputs_of, is_f16
from gradloom.train.forms import Source, arrays_at_hand, in_pieces
from gradloom.train.run import Run, Steps
from gradloom.train.weights import states_of

_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_LARGE_INPUT = 1e3  # scaled data stays far below


class DivergenceError(GradloomError, ArithmeticError):
    """A loss or a weight that is NaN or infinite."""


def _float_pieces(source: Source) -> Iterator[tuple[str, int, Array]]:
    for name, array in arrays_at_hand(source).items():
        if is_float(array.dtype) and array.size:
            yield from ((name, start, piece) for start, piece in in_pieces(array))


def _place(start: int, is_wrong: Array) -> str:
    row, *rest = np.unravel_index(is_wrong.argmax(), is_wrong.shape)
    return f"[{', '.join(map(str, [start + row, *rest]))}]"


def require_no_nan(source: Source, role: str) -> None:
    """Infinities pass, because a mask may hold them."""
    for name, start, piece in _float_pieces(source):
        if np.isnan(piece.max()):
            raise DataError(
                f"The {role} has NaN in {name}, first at {_place(start, np.isnan(piece))}. Fill in "
                "the missing values, for example with np.nan_to_num, or leave those rows out."
            )


def require_finite_losses(run: Run, steps: Steps) -> None:
    """`run` does not include `steps` yet."""
    are_finite = np.isfinite(steps.losses)
    if not are_finite.all():
        first = int(are_finite.argmin())
        earlier = np.concatenate([run.history.steps["loss"], steps.losses[:first]])
        raise DivergenceError(
            f"The loss became {steps.losses[first]} at step {run.step + first + 1}, in epoch "
            f"{run.epoch + 1}. {_likely_cause(run, earlier, steps.learning_rates[first])}"
        )


def require_finite_weights(run: Run, copies: Mapping[str, Array] | None = None) -> None:
    """A step's loss says nothing of the weights that the step leaves. `copies` save a read."""
    for name, state in states_of(run).items():
        is_trained = isinstance(state, Parameter) and state.requires_grad
        if is_trained and not np.isfinite(copies[name] if copies else state.numpy()).all():
            losses, rates = run.history.steps["loss"], run.history.steps["lr"]
            raise DivergenceError(
                f"The weight {name!r} has become NaN or infinite by step {run.step}. "
                + _likely_cause(run, losses, rates[-1])
            )


def _likely_cause(run: Run, losses: Array, rate: float) -> str:
    """`losses` are all the finite ones before."""
    if not is_f16(run.precision):
        return _cause_at_any_precision(run, losses, rate)
    return find_overflow(run.model, inputs_of(run.data, run.batch_size)) or (
        f"{_cause_at_any_precision(run, losses, rate)} If precision 'bf16' or 'f32' trains, the "
        "model's values are too large for f16."
    )


def _cause_at_any_precision(run: Run, losses: Array, rate: float) -> str:
    largest = 0.0
    for name, start, piece in _float_pieces(run.data):
        sizes = np.abs(piece)
        if float(sizes.max()) > _LARGEST_FLOAT:
            place = _place(start, sizes.astype(np.float64) > _LARGEST_FLOAT)
            return f"The likely cause is that {name} is infinite at {place}. Replace such values."
        largest = max(largest, float(sizes.max()))
    lower = f"Start again with a learning rate below {rate:.3g}, or with max_grad_norm=1."
    if largest > _LARGE_INPUT:
        return f"The likely cause is unscaled data, with values up to {largest:.3g}. Scale it."
    if len(losses) and losses[-1] > max(10 * abs(losses.min()), losses[0]):
        return f"The loss had grown to {losses[-1]:.3g}, so the steps are likely too large. {lower}"
    unseen = "" if arrays_at_hand(run.data) else "NaN in a batch, "
    return (
        f"The loss had not been growing, so the likely cause is {unseen}a logarithm, root or "
        f"quotient of 0; GRADLOOM_FIND_NAN=1 finds the operation. {lower if len(losses) else ''}"
    ).strip()
