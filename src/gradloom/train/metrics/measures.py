"""What is measured on each batch: the loss, and metrics by name or as functions.

A metric is no mean of the batches' values. Each step writes down counts and sums, the host adds
them up in float64, and the result comes from the totals.
"""

import functools
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.dtypes import Array, is_float
from gradloom.errors import ShapeError, UsageError
from gradloom.graph.attributes import IndexKind
from gradloom.nn.containers import last_layer
from gradloom.tensors.autograd.weighting import Weight, weight_of, with_weight
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import checked_indices
from gradloom.tensors.ops.maths import as_float, floor
from gradloom.tensors.ops.promotion import widened
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor
from gradloom.train.arguments import accepts
from gradloom.train.metrics import scores
from gradloom.train.named import main_output, own_loss

# (output, target) -> the mean over the batch, as a tensor with one element.
MeanFunction: TypeAlias = Callable[..., Any]

# Single numbers and vectors, which stand side by side in a step's row of the log.
Measure: TypeAlias = Sequence[Tensor | float]


class Answers(NamedTuple):
    """What a model has made of one batch."""

    output: Any
    target: Any
    rows: int
    has_loss: bool
    threshold: float  # above which a single output means class 1
    ignored: int  # a label that is padding, like all negative ones


def ratio(sums: Array) -> float:
    total, weight = sums.tolist()
    return float(total / weight) if weight else float("nan")


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Answers], Measure]
    result: Callable[[Array], float] = ratio  # of the sums over all steps
    # From the logged rows, [steps, columns], to rows that can be added up.
    summands: Callable[[Array], Array] = np.asarray
    direction: str | None = None  # "max" if more is better, "min" if less is
    is_function: bool = False  # a user's function gets the model's whole output


# Classes.


def _labels(answers: Answers) -> tuple[Tensor, Tensor, int]:
    """The true classes, with padding negative; whether each counts; and the number of classes."""
    output, target = answers.output, _target(answers)
    is_single = output.ndim == 1 or output.shape[-1:] == (1,)
    if output.ndim == 0 or target.shape not in (output.shape[:-1], output.shape):
        raise ShapeError(
            "A metric of classes takes logits [rows, ..., classes], or one logit for two classes, "
            f"with class ids [rows, ...] or one-hot targets, but got shapes {output.shape} and "
            f"{target.shape}."
        )
    classes = 2 if is_single else output.shape[-1]
    if target.shape == output.shape and not is_single:
        labels = where(target.any(-1), target.argmax(-1), -1).flatten()
        return labels, labels >= 0, classes
    labels = (floor(target + 0.5) if is_float(target.dtype) else target).astype("int32").flatten()
    if answers.ignored >= 0:
        labels = where(labels == answers.ignored, -1, labels)
    counts = labels >= 0
    if is_single or not answers.has_loss:  # a loss over classes has checked them
        checked = checked_indices(where(counts, labels, 0), IndexKind.LABEL, classes)
        labels = where(counts, checked, labels)
    return labels, counts, classes


def _choices(answers: Answers) -> Tensor:
    output: Tensor = answers.output
    if output.ndim == 1 or output.shape[-1] == 1:
        return (output > answers.threshold).astype("int32").flatten()
    return output.argmax(-1).flatten()


def _accuracy(answers: Answers) -> Measure:
    labels, counts, _ = _labels(answers)
    return (_choices(answers) == labels).sum(), counts.sum()


def _top_k_accuracy(k: int, answers: Answers) -> Measure:
    """Of equal logits the later class ranks higher, as in scikit-learn."""
    labels, counts, classes = _labels(answers)
    if answers.output.size == labels.size:  # one logit
        return _accuracy(answers) if k == 1 else (counts.sum(), counts.sum())
    logits, ids = answers.output.reshape(-1, classes), arange(classes)
    own = where(ids == labels[:, None], logits, 0).sum(-1, keepdims=True)
    is_outranked = (logits < own) | ((logits == own) & (ids <= labels[:, None]))
    return (((~is_outranked).sum(-1) < k) & counts).sum(), counts.sum()


def _class_counts(answers: Answers) -> Measure:
    """For each class: the rows rightly given it, all rows given it, and the rows that have it."""
    labels, counts, classes = _labels(answers)
    is_true = labels[:, None] == arange(classes)
    is_chosen = (_choices(answers)[:, None] == arange(classes)) & counts[:, None]
    return (is_true & is_chosen).sum(0), is_chosen.sum(0), is_true.sum(0)


def _of_classes(
    measure: Callable[[Answers], Measure], result: Callable[[Array], float] = ratio
) -> Metric:
    """A kernel cannot raise, so the step counts the rows with several classes, for the host."""

    def measure_and_count(answers: Answers) -> Measure:
        values, target = measure(answers), answers.target
        is_rows = target.shape == answers.output.shape and target.ndim > 1
        return [((target > 0.5).sum(-1) > 1).sum() if is_rows else 0, *values]

    def summands(rows: Array) -> Array:
        scores.require_one_class_a_row(rows[:, 0])
        return rows[:, 1:]

    return Metric(measure_and_count, result, summands, direction="max")


def _mean_over_classes(name: str, is_weighted: bool, sums: Array) -> float:
    by_class = scores.ClassScores(*sums.reshape(3, -1))
    return float(getattr(by_class.weighted if is_weighted else by_class.macro, name))


# Numbers.


def _errors(answers: Answers) -> Tensor:
    """In the target's shape."""
    output, target = as_float(answers.output), as_float(_target(answers))
    if not scores.have_equal_shapes(output.shape, target.shape):
        raise ShapeError(
            f"A metric of errors needs a target of the output's shape, {output.shape}, but got "
            f"{target.shape}. Reshape the target, or change the number of outputs."
        )
    return output.reshape(target.shape) - target


def _absolute_errors(answers: Answers) -> Measure:
    errors = _errors(answers)
    return abs(errors).sum(), errors.size


def _squared_errors(answers: Answers) -> Measure:
    errors = _errors(answers)
    return (errors * errors).sum(), errors.size


def _errors_and_spread(answers: Answers) -> Measure:
    """For each output. Targets are summed about their mean, or float32 would lose their spread."""
    errors = _errors(answers)
    shape = (-1, errors.shape[-1] if errors.ndim > 1 else 1)
    errors, targets = errors.reshape(shape), as_float(answers.target).reshape(shape)
    centre = targets.mean(0)
    offsets = targets - centre
    squares = (offsets * offsets).sum(0)
    return len(targets), (errors * errors).sum(0), centre, offsets.sum(0), squares


def _about_zero(rows: Array) -> Array:
    count = rows[:, :1]
    errors, centre, offsets, squares = np.split(rows[:, 1:], 4, axis=1)
    total = count * centre + offsets
    return np.hstack([count, errors, total, squares + centre * (total + offsets)])


def _r2(sums: Array) -> float:
    errors, total, squares = sums[1:].reshape(3, -1)
    spread = squares - total * total / sums[0]
    is_rounding = spread <= 1e-14 * squares  # float32 targets cannot differ by less
    return scores.r2(errors, np.where(is_rounding, 0, spread))


def _target(answers: Answers) -> Tensor:
    if answers.target is None:
        raise UsageError("A metric given by name needs targets, but the data is (x, None).")
    if not isinstance(answers.output, Tensor):
        raise UsageError(
            "A metric given by name needs one tensor, but the model returns a "
            f"{type(answers.output).__name__}. Pass a function of (output, target) instead."
        )
    target: Tensor = answers.target
    return target


# By name.

_BY_NAME = {
    "accuracy": _of_classes(_accuracy),
    **{
        prefix + name: _of_classes(
            _class_counts, functools.partial(_mean_over_classes, name, bool(prefix))
        )
        for prefix in ("", "weighted_")
        for name in ("precision", "recall", "f1")
    },
    "mae": Metric(_absolute_errors, direction="min"),
    "rmse": Metric(_squared_errors, lambda sums: float(ratio(sums) ** 0.5), direction="min"),
    "r2": Metric(_errors_and_spread, _r2, _about_zero, direction="max"),
}


def _named(name: str) -> Metric | None:
    if match := re.fullmatch(r"top_([1-9][0-9]{0,8})_accuracy", name):
        return _of_classes(functools.partial(_top_k_accuracy, int(match[1])))
    return _BY_NAME.get(name)


def better_direction(result_name: str) -> str | None:
    """Either "max" or "min", or None for a user's own metric."""
    name = result_name.removeprefix("val_")
    metric = _named(name)
    return "min" if name == "loss" else metric.direction if metric else None


def resolve_metrics(metrics: Iterable[str | MeanFunction] | None) -> dict[str, Metric]:
    resolved: dict[str, Metric] = {}
    for entry in [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or ():
        if callable(entry):
            name, metric = name_of(entry), of_function(entry)
        elif isinstance(entry, str) and (found := _named(entry)):
            name, metric = entry, found
        else:
            raise UsageError(
                f"A metric is {', '.join(map(repr, _BY_NAME))}, 'top_5_accuracy' with any number, "
                f"or a function of (output, target), but got {entry!r}. For values by class and "
                "the confusion matrix, call gl.metrics.classification_report."
            )
        if name in resolved or name == "loss":
            raise UsageError(
                f"Two results would be named {name!r}. Give each function its own name."
            )
        resolved[name] = metric
    return resolved


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


# What the model and the loss say about classes.

# Each of these makes a single output approach the targets 0 and 1 themselves.
_ON_THE_SCALE_OF_TARGETS = {
    *("Sigmoid", "BCELoss", "MSELoss", "L1Loss", "HuberLoss"),
    *("binary_cross_entropy", "mse_loss", "l1_loss", "huber_loss"),
}
_ACTIVATION_INSIDE = {
    **dict.fromkeys(("CrossEntropyLoss", "cross_entropy"), "Softmax"),
    **dict.fromkeys(("BCEWithLogitsLoss", "binary_cross_entropy_with_logits"), "Sigmoid"),
}


def threshold_of(model: object, loss: object) -> float:
    """A single output is a logit, unless the last layer or the loss shows it is a probability."""
    return 0.5 if _ON_THE_SCALE_OF_TARGETS.intersection(_ending(model, loss)) else 0.0


def warn_of_repeated_activation(model: object, loss: object) -> None:
    layer, function = _ending(model, loss)
    if _ACTIVATION_INSIDE.get(function) == layer:
        warnings.warn(
            f"The model ends in {layer}, but {function} takes logits and applies that again, which "
            "slows learning and distorts the loss. Leave the layer out, as model[:-1] does.",
            stacklevel=3,
        )


def _ending(model: object, loss: object) -> tuple[str, str]:
    """The names of the last layer and of the loss."""
    loss = loss.func if isinstance(loss, functools.partial) else loss
    return name_of(last_layer(model)), name_of(loss)


def ignored_by(loss: object) -> int:
    """The `ignore_index` that a user's own loss shows, if it shows one."""
    if isinstance(loss, functools.partial):
        return int(loss.keywords.get("ignore_index", -1))
    return int(getattr(loss, "ignore_index", -1))


# The loss, and metrics that are functions.


def of_function(function: MeanFunction) -> Metric:
    def measure(answers: Answers) -> Measure:
        value = batch_mean("A metric", function, answers.output, answers.target)
        return weighted_measure(value, weight_of(value) or Weight(answers.rows), answers.rows)

    return Metric(measure, whole_value, is_function=True)


def weighted_measure(value: Tensor, weight: Weight, rows: int) -> Measure:
    """The batch's total, its weight, and the rows that it averages over. A sum has only a total."""
    return (value, 0, 0) if weight.is_sum else (value * weight.value, weight.value, rows)


def whole_value(sums: Array) -> float:
    """Of the batches whose weighted measures add up to `sums`."""
    is_sum = not sums[1:].any()
    return float(sums[0]) if is_sum else ratio(sums[:2])


def step_values(measures: Array) -> Array:
    """Each step's own value. That of a batch without labels is 0."""
    totals, weights, _ = measures.T
    return np.asarray(totals / np.where(weights == 0, 1, weights))


def upgraded_sums(sums: Array, steps: int, next_measure: Array) -> Array:
    """Early checkpoints have (total, rows) for an epoch's `steps`, all weighted by their rows.

    Those rows get the weight of a row in the step that follows them.
    """
    (total, rows), (_, next_weight, next_rows) = sums, next_measure
    if not next_rows:
        return np.array([total / rows * steps, 0, 0])
    scale = next_weight / next_rows or 1
    return np.array([total * scale, rows * scale, rows])


def require_loss(loss: object) -> None:
    if not callable(loss) or isinstance(loss, type):
        raise UsageError(
            f"loss is a function of (output, target), such as F.cross_entropy, but got {loss!r}."
        )


def _is_built_in(function: MeanFunction) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__module__", "").startswith("gradloom.")


def batch_mean(role: str, function: MeanFunction, output: Any, target: Tensor | None) -> Tensor:
    """Call a loss or a metric. Without targets it may take (output) or (output, None)."""
    if _is_built_in(function) and function is not own_loss:
        output = main_output(output)
    if isinstance(output, Tensor):
        output = widened(as_tensor(output))  # so that the loss is not rounded to 16 bits
    takes_output_alone = accepts(function, 1) and (target is None or not accepts(function, 2))
    value = function(output) if takes_output_alone else function(output, target)
    if not isinstance(value, Tensor) or value.size != 1:
        found = f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
        raise ShapeError(
            f"{role} must return a tensor with one number for the whole batch, but returned "
            f"{found}. End it with .mean()."
        )
    return with_weight(widened(value.reshape(())), weight_of(value))
