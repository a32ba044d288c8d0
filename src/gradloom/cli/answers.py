"""A model's answers as the columns that `gradloom predict` writes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.cli.flags import PredictFlags
from gradloom.cli.output import tell
from gradloom.data.preprocessing import Preprocessing
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.targets import ClassTarget
from gradloom.dtypes import Array
from gradloom.nn import Module, Softmax
from gradloom.nn.containers import last_layer
from gradloom.train.prediction import Predictions, find_answers, predict

# Columns by name, each with a value for each input. None and NaN are empty cells.
Columns = dict[str, Any]

_DECIMALS = 6  # float32 holds about seven digits, and more would only be noise
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Answers:
    sources: Columns  # which input each row is for
    results: Columns

    def columns(self) -> Columns:
        """A column of the user's that is named like one of ours gets a prefix."""
        columns: Columns = {}
        for name, values in self.sources.items():
            while name in self.results or name in columns:
                name = f"input_{name}"
            columns[name] = values
        return columns | self.results


def answer(model: Module, data: Any, flags: PredictFlags, sources: Columns) -> Answers:
    """`data` is anything that `gl.predict` takes for this model."""
    if model.preprocessing is None:
        return Answers(sources, raw_columns(model, predict(model, data, **flags.running), flags))
    if isinstance(model.preprocessing, TablePreprocessing) and len(model.preprocessing.targets) > 1:
        return Answers(sources, _several_targets(model, model.preprocessing, data, flags))
    found = predictions(model, data, flags)
    answers = found.answers
    if answers.dtype == np.float64:
        answers = _rounded(answers, model.preprocessing)
    columns = result_columns(answers, found.probabilities, found.labels, flags)
    if found.intervals is not None:
        columns |= _ends("prediction", _rounded(found.intervals, model.preprocessing))
    return Answers(sources, columns)


def _ends(name: str, intervals: Array) -> Columns:
    return {f"{name}_low": intervals[:, 0], f"{name}_high": intervals[:, 1]}


def _several_targets(
    model: Module, known: TablePreprocessing, data: Any, flags: PredictFlags
) -> Columns:
    """The columns that each target would have alone, with its name after the first word."""
    found = find_answers(model, data, "all", **flags.running)
    if found.probabilities is None:
        flags.refuse(["probabilities"], f"is for a classifier, but {flags.model} gives numbers")
    columns: Columns = {}
    first_class = 0
    for at, target in enumerate(known.targets):
        answers = found.answers[:, at]
        if isinstance(target, ClassTarget):
            assert found.probabilities is not None
            shares = found.probabilities[:, first_class : first_class + target.width]
            own = result_columns(answers, shares, target.labels, flags)
            first_class += target.width
        else:
            digits = _DECIMALS - math.floor(math.log10(target.deviation))
            own = {"prediction": answers.astype(np.float64).round(digits)}
            if found.intervals is not None:
                own |= _ends("prediction", found.intervals[:, at].round(digits))
        for title, cells in own.items():
            word, mark, rest = title.partition("_")
            name = f"{word}_{target.name}{mark}{rest}"
            while name in columns:  # as with the targets `price` and `price_low`
                name += "_"
            columns[name] = cells
    return columns


def predictions(model: Module, data: Any, flags: PredictFlags) -> Predictions:
    """Every class's probability is kept only if it will be written: classes may be thousands."""
    return find_answers(model, data, "all" if flags.probabilities else "largest", **flags.running)


def _rounded(answers: Array, preprocessing: Preprocessing) -> Array:
    """Numbers in the user's units, to as many digits as the model's scaled outputs have."""
    zeros = np.zeros((1, getattr(preprocessing, "outputs", answers[0].size)), np.float32)
    unit = np.abs(preprocessing.answers(zeros + 1) - preprocessing.answers(zeros)).min()
    return answers.round(_DECIMALS - math.floor(math.log10(unit))) if unit else answers


def result_columns(
    answers: Array, probabilities: Array | None, labels: Any, flags: PredictFlags
) -> Columns:
    if probabilities is None:
        flags.refuse(["probabilities"], f"is for a classifier, but {flags.model} gives numbers")
        values = answers.reshape(len(answers), -1)
        return {"prediction": values[:, 0]} if values.shape[1] == 1 else _each("prediction", values)
    # Rounding is exact only in float64, so it goes a few rows at a time to spare memory.
    shares = probabilities
    for start in range(0, len(shares), _ROWS_AT_ONCE):
        rows = shares[start : start + _ROWS_AT_ONCE]
        rows[:] = rows.astype(np.float64).round(_DECIMALS)
    columns = {"prediction": answers, "probability": shares.max(1)}
    return columns | _each("probability", shares, labels) if flags.probabilities else columns


def raw_columns(model: Module, outputs: Array, flags: PredictFlags) -> Columns:
    """For a model without preprocessing, which does not say what its outputs mean."""
    outputs = outputs.reshape(len(outputs), -1)
    notes = model.metadata if isinstance(model.metadata, dict) else {}
    if outputs.shape[1] == 1 or notes.get("task") == "regression":
        return result_columns(outputs, None, None, flags)
    labels = notes.get("labels")  # A classifier from scikit-learn has them, and probabilities.
    is_labelled = isinstance(labels, list) and len(labels) == outputs.shape[1]
    if is_labelled and np.allclose(outputs.sum(1), 1, atol=1e-3) and outputs.min() >= 0:
        answers = np.fromiter(labels or (), object)[outputs.argmax(1)]
        return result_columns(answers, outputs, labels, flags)
    flags.refuse(["probabilities"], f"needs labels, but {flags.model} has none")
    tell(f"{flags.model} has no labels, so the prediction is the number of its largest output.")
    columns = {"prediction": np.where(np.isnan(outputs).any(1), None, outputs.argmax(1))}
    if isinstance(last_layer(model), Softmax):
        columns["probability"] = outputs.max(1)
    return columns | _each("output", outputs)


def _each(prefix: str, values: Array, names: Any = None) -> Columns:
    names = range(values.shape[1]) if names is None else names
    return {f"{prefix}_{name}": column for name, column in zip(names, values.T, strict=True)}
