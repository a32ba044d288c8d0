"""What a model makes of examples: a confusion matrix or predicted against true, and mistakes."""

import base64
import contextlib
import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from gradloom.data.arrays.scaling import ArrayPreprocessing
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.nn import Softmax
from gradloom.nn.containers import last_layer
from gradloom.recipes.table.explanation import Explanation, in_batches
from gradloom.recipes.table.importance import column_effects
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile
from gradloom.train.metrics.measures import ignored_by, threshold_of
from gradloom.train.metrics.reports import (
    ClassificationReport,
    classification_report,
    regression_report,
)
from gradloom.train.named import call, main_output
from gradloom.train.run import Run
from gradloom.watch.examples import ExampleSource
from gradloom.watch.passes import undone
from gradloom.watch.thumbnails import picture_shape, thumbnails

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 256, 20_000
_MOST_OUTPUTS = 2**24  # numbers that one look keeps
_MOST_CLASSES = 16  # in the matrix
_MOST_POINTS = 1000
_EXPLAINED_EXAMPLES, _MOST_COLUMNS = 500, 200  # each column takes two passes over the examples
_MISTAKES_AS_PICTURES, _MISTAKES_AS_ROWS = 18, 10


class Findings:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._preprocessing: Any = getattr(run.model, "preprocessing", None)

        def forward(inputs: tuple[Tensor, ...]) -> Any:
            with undone(run.model):
                return main_output(call(run.model, inputs))

        self._forward = compile(forward, precision=run.precision)

    def look(self, examples: ExampleSource, affordable_rows: int | None) -> dict[str, Any]:
        """The findings on about `affordable_rows` examples, or with None on all of them."""
        inputs, first_target = examples.pick(examples.spread(1))
        if first_target is None:
            raise UsageError("The data has no targets.")
        wanted = len(examples)
        if affordable_rows is not None:
            wanted = min(max(affordable_rows, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
        _, first_output = self._run_on(examples, examples.spread(1))
        numbers = examples.spread(min(wanted, max(_MOST_OUTPUTS // first_output.size, 1)))
        targets, outputs = self._run_on(examples, numbers)

        shape = picture_shape(inputs[0], self._preprocessing)
        most = _MISTAKES_AS_PICTURES if shape else _MISTAKES_AS_ROWS
        if _is_classifier(targets, outputs, self._preprocessing):
            found, mistakes = self._classes(targets, outputs, most)
        elif targets.size == outputs.size:
            found, mistakes = self._numbers(targets, outputs, most)
        else:
            raise UsageError(
                f"Outputs of shape {outputs.shape[1:]} are neither the classes nor the values of "
                f"targets of shape {targets.shape[1:]}."
            )
        chosen = numbers[[mistake.pop("row") for mistake in mistakes]]
        found["origin_kind"], origins = examples.origins(chosen.astype(np.intp))
        for mistake, origin in zip(mistakes, origins, strict=True):
            mistake["origin"] = origin
        if shape and mistakes:
            batch = examples.pick(chosen)[0][0].reshape(-1, *shape)
            pictures = thumbnails(batch, self._preprocessing)
            found["picture_shape"] = pictures.shape[1:]
            for mistake, picture in zip(mistakes, pictures, strict=True):
                mistake["picture"] = base64.b64encode(picture.tobytes()).decode()
        basis = {
            "count": len(numbers),
            "total": examples.total,
            "source": examples.name,
            "step": self._run.step,
        }
        return {**basis, **found, "mistakes": mistakes}

    def columns(self, examples: ExampleSource) -> dict[str, Any]:
        """For a table's model, what `gl.explain` finds."""
        (features,), targets = examples.pick(examples.spread(_EXPLAINED_EXAMPLES))
        if self._preprocessing.labels is not None:
            features, targets = features[targets >= 0], targets[targets >= 0]
        ends_in_softmax = isinstance(last_layer(self._run.model), Softmax)

        def forward(features: Array) -> Array:
            outputs = in_batches(lambda x: self._forward((x,)), features, self._run.batch_size)
            return np.log(np.maximum(outputs, 1e-30)) if ends_in_softmax else outputs

        effects = column_effects(forward, self._preprocessing, features, targets)
        return dataclasses.asdict(Explanation(effects, len(features), has_truth=True))

    @property
    def has_columns(self) -> bool:
        is_table = isinstance(self._preprocessing, TablePreprocessing)
        return is_table and len(self._preprocessing.columns) <= _MOST_COLUMNS

    def _run_on(self, examples: ExampleSource, numbers: Array) -> tuple[Array, Array]:
        """The targets of these examples, and the model's outputs for them."""
        size = self._run.batch_size
        targets: list[Array] = []
        outputs: list[Array] = []
        for start in range(0, len(numbers), size):
            # The last batch is filled up with repeats, so that all of them share one trace.
            own = numbers[start : start + size]
            inputs, batch_targets = examples.pick(np.resize(own, size))
            output = self._forward(inputs)
            if not isinstance(output, Tensor) or output.shape[:1] != (size,):
                raise UsageError("The model's output is not one tensor with a row an example.")
            targets.append(batch_targets[: len(own)])
            outputs.append(output.numpy()[: len(own)])
        joined = np.concatenate(outputs)
        if not np.isfinite(joined).all():
            raise UsageError("The model's outputs are not finite.")
        return np.concatenate(targets), joined

    @cached_property
    def _training_targets(self) -> Array | None:
        """The trivial answer comes from these, and is scored on the same examples as the model."""
        with contextlib.suppress(UsageError):  # data that is a stream cannot be read
            return ExampleSource(self._run.data, "training").targets()
        return None

    def _classes(
        self, targets: Array, outputs: Array, most: int
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        run = self._run
        is_one_hot = targets.shape == outputs.shape and targets.ndim > 1 and targets.shape[-1] > 1
        targets = self._with_padding_marked(targets)
        labels = getattr(self._preprocessing, "labels", None)
        report = classification_report(
            targets, outputs, labels, threshold=threshold_of(run.model, run.loss)
        )
        assert report.confidence is not None
        names = [str(label) for label in report.labels]
        positions = len(report.true) // len(outputs)  # a sequence has a class at each
        mistakes = [
            {
                "row": at // positions,
                "truth": names[report.true[at]],
                "predicted": names[report.predicted[at]],
                "size": report.confidence[at],
            }
            for at in report.misclassified[:most]
        ]
        found = {"confusion": _confusion(report, names), "accuracy": report.accuracy}
        if (training := self._training_targets) is not None:
            ids = training.argmax(-1) if is_one_hot else self._with_padding_marked(training).round()
            commonest = np.bincount(ids[ids >= 0].astype(np.intp), minlength=1).argmax()
            share = report.support[commonest] / report.support.sum()
            found["baseline"] = {"score": share, "answer": names[commonest]}
        return found, mistakes

    def _with_padding_marked(self, targets: Array) -> Array:
        """The class that the loss ignores becomes -1."""
        if targets.dtype.kind in "iu" and (ignored := ignored_by(self._run.loss)) >= 0:
            return np.where(targets == ignored, -1, targets.astype(np.int32))
        return targets

    def _numbers(
        self, targets: Array, outputs: Array, most: int
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        truths, predictions = (self._in_own_units(x) for x in (targets, outputs))  # [rows, values]
        report = regression_report(truths, predictions)
        errors = abs(predictions - truths)
        mistakes = [
            {
                "row": row,
                "truth": truths[row, column],
                "predicted": predictions[row, column],
                "size": errors[row, column],
            }
            for row in np.argsort(-errors.max(1), kind="stable")[:most]
            for column in [errors[row].argmax()]
        ]
        shown = np.random.default_rng(0).choice(
            truths.size, min(truths.size, _MOST_POINTS), replace=False
        )
        shown = shown[truths.flat[shown].argsort()]  # the chart takes its points from left to right
        target = getattr(self._preprocessing, "target", None)
        scatter = {
            "name": getattr(target, "name", "value"),
            "unit": getattr(target, "unit", ""),
            "truths": truths.flat[shown],
            "predictions": predictions.flat[shown],
            "r2": report.r2,
            "mae": report.mae,
        }
        found: dict[str, Any] = {"scatter": scatter}
        training = self._training_targets
        if training is not None and training.shape[1:] == targets.shape[1:]:
            mean = self._in_own_units(training.mean(0, dtype=np.float64, keepdims=True))
            trivial = regression_report(truths, np.broadcast_to(mean, truths.shape))
            found["baseline"] = {"score": trivial.r2, "mae": trivial.mae}
        return found, mistakes

    def _in_own_units(self, values: Array) -> Array:
        rows = values.reshape(len(values), -1)
        if isinstance(self._preprocessing, TablePreprocessing | ArrayPreprocessing):
            answers = self._preprocessing.answers(rows)
            # Several targets with classes among them have no common unit.
            rows = rows if answers.dtype == object else answers
        return np.asarray(rows, np.float64).reshape(len(values), -1)


def _is_classifier(targets: Array, outputs: Array, preprocessing: object) -> bool:
    """The model exists already, so its outputs tell, and not how the targets are spread."""
    if isinstance(preprocessing, TablePreprocessing | ArrayPreprocessing):
        return preprocessing.labels is not None
    if outputs.size != targets.size:
        return outputs.shape[:-1] == targets.shape
    if outputs.size == len(outputs):  # one output, for yes or no
        return bool(np.isin(targets, (0, 1)).all())
    return bool(targets.min() >= 0 and np.allclose(targets.sum(-1), 1, atol=1e-4))


def _confusion(report: ClassificationReport, names: list[str]) -> dict[str, Any]:
    """Of many classes, those with the most mistakes get a row each, and the others share one.

    The diagonal counts right answers alone. Where one of the others is taken for another of
    them, the count goes to one more column, which has no row.
    """
    counted = report.true >= 0
    true, predicted = report.true[counted], report.predicted[counted]
    places = np.arange(len(names))
    if len(names) > _MOST_CLASSES:
        wrong = true != predicted
        troubles = np.bincount(np.r_[true[wrong], predicted[wrong]], minlength=len(names))
        kept = np.sort(np.argsort(-troubles, kind="stable")[: _MOST_CLASSES - 1])
        places = np.full(len(names), len(kept))
        places[kept] = np.arange(len(kept))
        names = [*(names[at] for at in kept), f"{len(names) - len(kept):,} others"]
    rows, columns = places[true], places[predicted]
    is_mixed_up = (rows == columns) & (true != predicted)
    counts = np.zeros((len(names), len(names) + is_mixed_up.any()), int)
    np.add.at(counts, (rows, columns + is_mixed_up), 1)
    return {"labels": names, "counts": counts, "has_others": len(names) < len(places)}
