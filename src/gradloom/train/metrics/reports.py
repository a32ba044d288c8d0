"""Reports on a model's answers for every row, computed on the host."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.checks import checked_count
from gradloom.data.examples import Examples
from gradloom.dtypes import Array, is_float
from gradloom.errors import DataError, RangeError, ShapeError, UsageError
from gradloom.tensors.context import no_grad
from gradloom.tensors.tensor import Tensor
from gradloom.train.arguments import in_mode, require_model
from gradloom.train.forms import as_batch, as_source
from gradloom.train.metrics import scores
from gradloom.train.prediction import compile_forward


def targets_and_outputs(
    model: Callable[..., Any],
    data: Any,
    *,
    batch_size: int = 128,
    precision: str = "f32",
    max_rows: int | None = None,
) -> tuple[Array, Array]:
    """The targets of `data` and the model's raw outputs for it, in order, in eval mode."""
    require_model(model)
    source, batch_size = as_source(data), checked_count("batch_size", batch_size)
    max_rows = None if max_rows is None else checked_count("max_rows", max_rows)
    batches = source.batches(batch_size) if isinstance(source, Examples) else map(as_batch, source)
    forward = compile_forward(model, source, batch_size, precision)
    all_targets, outputs, rows = [], [], 0
    with in_mode(model, training=False), no_grad():
        for inputs, targets in batches:
            output = forward(inputs)
            if targets is None or not isinstance(output, Tensor):
                raise UsageError("A report needs data with targets, and a model with one output.")
            all_targets.append(np.array(targets))
            outputs.append(output.numpy())
            rows += len(targets)
            if max_rows is not None and rows >= max_rows:
                break
    if not outputs:
        raise DataError("The data gave no batches, so there is nothing to report on.")
    return np.concatenate(all_targets)[:max_rows], np.concatenate(outputs)[:max_rows]


@dataclass(frozen=True, eq=False, repr=False)
class ClassificationReport(scores.ClassScores):
    """Each class's scores, which print as a table. Classes are numbered as in `labels`."""

    labels: list[Any]
    true: Array  # each row's class, or a negative number for padding
    predicted: Array
    confidence: Array | None  # the probability of each row's predicted class, if it is known

    @property
    def accuracy(self) -> float:
        return float(self._hits.sum() / self.support.sum())

    @property
    def confusion_matrix(self) -> Array:
        """The count of rows, by [true class, predicted class]."""
        classes, counts = len(self.labels), self.true >= 0
        cells = self.true[counts] * classes + self.predicted[counts]
        return np.bincount(cells, minlength=classes * classes).reshape(classes, classes)

    @property
    def misclassified(self) -> Array:
        """The numbers of the rows that are wrong, the most confident first."""
        rows = np.flatnonzero((self.true >= 0) & (self.true != self.predicted))
        if self.confidence is None:
            return rows
        return rows[np.argsort(-self.confidence[rows], kind="stable")]

    def __repr__(self) -> str:
        total = self.support.sum()
        # A label is a user's text, which must not steer a terminal.
        names = [text if (text := str(x)).isprintable() else repr(text) for x in self.labels]
        width = max(map(len, [*names, "weighted mean"]))

        def line(name: str, values: Iterable[float], support: int) -> str:
            return f"{name:<{width}}{''.join(f'{x:11.4f}' for x in values):>33}{support:11,}"

        headings = "".join(f"{name:>11}" for name in (*scores.Means._fields, "support"))
        by_class = zip(self.precision, self.recall, self.f1, strict=True)
        lines = [" " * width + headings, *map(line, names, by_class, self.support), ""]
        lines += [line("mean", self.macro, total), line("weighted mean", self.weighted, total)]
        return "\n".join([*lines, line("accuracy", [self.accuracy], total)])


def classification_report(
    targets: Any, outputs: Any, labels: Iterable[Any] | None = None, *, threshold: float = 0.0
) -> ClassificationReport:
    """Compare class ids, one-hot rows or labels with logits, class ids or labels.

    `labels` names the classes in the order of their ids. A single float output means class 1
    where it is above `threshold`: 0 for a logit, 0.5 for a probability.
    """
    targets, outputs = np.asarray(targets), np.asarray(outputs)
    names = None if labels is None else list(labels)
    if not targets.size:
        raise DataError("There are no rows to report on.")
    classes, confidence = None, None
    if is_float(outputs.dtype):
        outputs = outputs.astype(np.promote_types(outputs.dtype, np.float32), copy=False)
        if outputs.shape == targets.shape and outputs.ndim > 1 and outputs.shape[-1] > 1:
            scores.require_one_class_a_row((targets > 0.5).sum(-1) > 1)
            targets = np.where(targets.any(-1), targets.argmax(-1), -1)
        has_classes = outputs.shape[:-1] == targets.shape and outputs.shape[-1:] != (1,)
        classes = outputs.shape[-1] if has_classes else 2
        outputs, confidence = _decide(outputs, has_classes, threshold)
    if len(targets := targets.ravel()) != len(outputs := outputs.ravel()):
        raise ShapeError(
            f"A report needs one answer for each target, but got {len(outputs):,} for "
            f"{len(targets):,}. Logits are [rows, classes], and their targets [rows]."
        )
    if names is None and not _are_ids(targets):
        if _are_ids(outputs):
            raise UsageError("The targets are labels, so pass labels=, in the order of the ids.")
        names = sorted({*targets.tolist(), *outputs.tolist()}, key=str)
    true, predicted = _as_ids(targets, names), _as_ids(outputs, names)
    if names is None:
        names = list(range(classes or max(true.max(), predicted.max()) + 1))
    if classes not in (None, len(names)):
        raise ShapeError(f"The outputs are of {classes} classes, but got {len(names)} labels.")
    for wrong in true[true >= len(names)], predicted[(predicted < 0) | (predicted >= len(names))]:
        if wrong.size:
            raise RangeError(f"There is no class {wrong[0]} among {len(names)}. Ids start at 0.")
    counts = true >= 0
    if not counts.any():
        raise DataError("Every target is negative, which means padding, so no row counts.")
    hits, chosen, support = (
        np.bincount(ids, minlength=len(names))
        for ids in (true[true == predicted], predicted[counts], true[counts])
    )
    return ClassificationReport(hits, chosen, support, names, true, predicted, confidence)


def _decide(outputs: Array, has_classes: bool, threshold: float) -> tuple[Array, Array]:
    """Each row's class, and its probability."""
    if has_classes:
        logits = outputs.reshape(-1, outputs.shape[-1])
        if logits.min() >= 0 and np.allclose(logits.sum(1), 1, atol=1e-4):  # after a softmax
            return logits.argmax(1), logits.max(1)
        return logits.argmax(1), 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    single = outputs.ravel()
    is_one = single > threshold
    return is_one, np.where(is_one, single, 1 - single) if threshold else _sigmoid(abs(single))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _are_ids(values: Array) -> bool:
    return values.dtype.kind in "biuf"


def _as_ids(values: Array, labels: list[Any] | None) -> Array:
    if _are_ids(values):
        if not np.isfinite(values).all():
            raise DataError("The targets hold NaN or infinity. Leave those rows out.")
        return np.asarray(np.rint(values), np.int64)
    ids = {label: number for number, label in enumerate(labels or ())}
    try:
        return np.array([ids[value] for value in values.tolist()])
    except KeyError as error:
        raise DataError(f"The label {error} is not among labels=. Add it there.") from None


@dataclass(frozen=True)
class RegressionReport:
    """The mean absolute error `mae`, the root of the mean squared error `rmse`, and `r2`."""

    mae: float
    rmse: float
    r2: float

    def __str__(self) -> str:
        return f"MAE {self.mae:.6g}  RMSE {self.rmse:.6g}  R² {self.r2:.4f}"


def regression_report(targets: Any, outputs: Any) -> RegressionReport:
    """The errors over all values, and R² as the mean over the outputs along the last axis."""
    true, predicted = (np.asarray(values, np.float64) for values in (targets, outputs))
    if not true.size:
        raise DataError("There are no rows to report on.")
    if not scores.have_equal_shapes(true.shape, predicted.shape):
        raise ShapeError(
            f"A report needs outputs of the targets' shape, {true.shape}, not {predicted.shape}."
        )
    true = true.reshape(-1, true.shape[-1] if true.ndim > 1 else 1)
    errors = predicted.reshape(true.shape) - true
    spread = (true - true[0]).var(0) * len(true)  # exactly 0 for a constant
    r2 = scores.r2((errors**2).sum(0), spread)
    return RegressionReport(float(abs(errors).mean()), float((errors**2).mean() ** 0.5), r2)
