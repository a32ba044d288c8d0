"""What a model makes of examples: a confusion matrix or predicted against true, and mistakes."""

import base64
from typing import Any

import numpy as np

from gradloom.data.array_scaling import ArrayPreprocessing
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.tensors.compile import compile
from gradloom.tensors.tensor import Tensor
from gradloom.train.metrics import ignored_by, threshold_of
from gradloom.train.reports import ClassificationReport, classification_report, regression_report
from gradloom.train.run import Run
from gradloom.watch.examples import ExampleSource
from gradloom.watch.passes import undone
from gradloom.watch.thumbnails import picture_shape, thumbnails

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 256, 20_000
_MOST_OUTPUTS = 2**24  # numbers that one look keeps
_MOST_CLASSES = 16  # in the matrix
_MOST_POINTS = 1000
_MISTAKES_AS_PICTURES, _MISTAKES_AS_ROWS = 18, 10


class Findings:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._preprocessing = getattr(run.model, "preprocessing", None)

        def forward(*inputs: Tensor) -> Any:
            with undone(run.model):
                return run.model(*inputs)

        self._forward = compile(forward, precision=run.precision)

    def look(self, examples: ExampleSource, affordable_rows: int) -> dict[str, Any]:
        inputs, first_target = examples.pick(examples.spread(1))
        if first_target is None:
            raise UsageError("The data has no targets.")
        wanted = min(max(affordable_rows, _FEWEST_EXAMPLES), _MOST_EXAMPLES)
        numbers, targets, outputs = self._run_on(examples, examples.spread(wanted))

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
        for mistake, number in zip(mistakes, chosen, strict=True):
            mistake["example"] = number
        if shape and mistakes:
            batch = examples.pick(chosen)[0][0].reshape(-1, *shape)
            pictures = thumbnails(batch, self._preprocessing)
            found["picture_shape"] = pictures.shape[1:]
            for mistake, picture in zip(mistakes, pictures, strict=True):
                mistake["picture"] = base64.b64encode(picture.tobytes()).decode()
        basis = {"count": len(numbers), "source": examples.name, "step": self._run.step}
        return {**basis, **found, "mistakes": mistakes}

    def _run_on(self, examples: ExampleSource, numbers: Array) -> tuple[Array, Array, Array]:
        """The numbers of the examples that were run, their targets, and the outputs."""
        size = self._run.batch_size
        targets: list[Array] = []
        outputs: list[Array] = []
        for start in range(0, len(numbers), size):
            # The last batch is filled up with repeats, so that all of them share one trace.
            own = numbers[start : start + size]
            inputs, batch_targets = examples.pick(np.resize(own, size))
            output = self._forward(*inputs)
            if not isinstance(output, Tensor) or output.shape[:1] != (size,):
                raise UsageError("The model's output is not one tensor with a row an example.")
            targets.append(batch_targets[: len(own)])
            outputs.append(output.numpy()[: len(own)])
            if output.size * len(outputs) >= _MOST_OUTPUTS:
                break
        joined = np.concatenate(outputs)
        if not np.isfinite(joined).all():
            raise UsageError("The model's outputs are not finite.")
        return numbers[: len(joined)], np.concatenate(targets), joined

    def _classes(
        self, targets: Array, outputs: Array, most: int
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        run = self._run
        if targets.dtype.kind in "iu" and (ignored := ignored_by(run.loss)) >= 0:
            targets = np.where(targets == ignored, -1, targets.astype(np.int32))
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
        return {"confusion": _confusion(report, names), "accuracy": report.accuracy}, mistakes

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
        scatter = {
            "name": getattr(getattr(self._preprocessing, "target", None), "name", "value"),
            "truths": truths.flat[shown],
            "predictions": predictions.flat[shown],
            "r2": report.r2,
            "mae": report.mae,
        }
        return {"scatter": scatter}, mistakes

    def _in_own_units(self, values: Array) -> Array:
        rows = values.reshape(len(values), -1)
        if isinstance(self._preprocessing, TablePreprocessing | ArrayPreprocessing):
            rows = self._preprocessing.answers(rows)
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
    """Of many classes, those with the most mistakes get a row each, and the others share one."""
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
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (places[true], places[predicted]), 1)
    return {"labels": names, "counts": counts}
