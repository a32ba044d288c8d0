"""`gl.explain`: which columns of a table matter to a model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.data.tables.features import Features
from gradloom.data.tables.numbers import spelled_number
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.data.tables.wording import counted, escaped
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError
from gradloom.nn import Module
from gradloom.recipes.logits import before_softmax
from gradloom.recipes.table.importance import ColumnEffect, column_effects
from gradloom.tensors.context import no_grad
from gradloom.tensors.tracing.compile import compile
from gradloom.train.arguments import in_mode

_FEWEST_ROWS, _MOST_ROWS = 10, 2000
_MOST_FEATURES = 2**24  # of all the rows that are studied
_BATCH_SIZE = 200
_BAR = 20  # characters


@dataclass(frozen=True)
class Explanation:
    """`columns` has the most important first. Print it for a summary."""

    columns: list[ColumnEffect]
    rows: int  # that were studied
    has_truth: bool  # whether the table had the target

    def __str__(self) -> str:
        names = [escaped(column.name) for column in self.columns]
        width = max(map(len, names))
        return "\n".join(
            f"{name:<{width}}  {x.importance:6.1%}  {'#' * round(_BAR * x.importance):<{_BAR}}  "
            f"{_remark(x)}".rstrip()
            for name, x in zip(names, self.columns, strict=True)
        )


def _remark(column: ColumnEffect) -> str:
    if column.is_redundant:
        return "other columns tell the same"
    if not column.values:
        return ""

    def point(at: np.intp) -> str:
        value = column.values[at]
        place = escaped(value) or "a gap" if isinstance(value, str) else spelled_number(value)
        return f"{column.predictions[at]:,.4g} at {place}"

    lowest, highest = np.argmin(column.predictions), np.argmax(column.predictions)
    return f"{escaped(column.outcome)}: from {point(lowest)} to {point(highest)}"


def in_batches(forward: Any, features: Array, batch_size: int) -> Array:
    """The last batch is filled up with repeats, so that all of them share one trace."""
    shape = (batch_size, features.shape[1])
    parts = (features[at : at + batch_size] for at in range(0, len(features), batch_size))
    return np.concatenate([forward(np.resize(part, shape)).numpy()[: len(part)] for part in parts])


def explain(model: Module, data: Any) -> Explanation:
    """How much each column of the table `data` matters to `model`, and how it moves the prediction.

    Up to 2,000 rows are studied. If the table has the target, a column that only follows others is
    marked, and ranked after those that matter by themselves.
    """
    preprocessing = getattr(model, "preprocessing", None)
    if not isinstance(preprocessing, TablePreprocessing):
        raise UsageError(
            "Only a model that was trained on a table has columns to explain, but this one has "
            f"{'no' if preprocessing is None else 'another'} preprocessing. Train one on a table."
        )
    table = preprocessing.read(data)
    features = Features(preprocessing.columns, preprocessing.values_in(table))
    positions, targets = np.arange(len(table)), None
    if all(table.find(target.name) is not None for target in preprocessing.targets):
        positions, _, targets = preprocessing.answers_in(table)
        if preprocessing.labels is not None:  # a class that the model lacks has no loss
            positions, targets = positions[targets >= 0], targets[targets >= 0]
    if table is not data:
        table.warn_of_notes()
    if len(positions) < _FEWEST_ROWS:
        raise DataError(
            f"{table.name} has {counted(len(positions), 'row')} to study, but shuffling a column "
            f"takes at least {_FEWEST_ROWS}. Give more rows, such as the training table."
        )
    count = max(min(_MOST_ROWS, _MOST_FEATURES // features.width), _FEWEST_ROWS)
    chosen = np.random.default_rng(0).permutation(len(positions))[:count]
    forward = compile(before_softmax(model).__call__)
    with in_mode(model, training=False), no_grad():
        columns = column_effects(
            lambda x: in_batches(forward, x, _BATCH_SIZE),
            preprocessing,
            features.spread(positions[chosen]),
            None if targets is None else targets[chosen],
        )
    return Explanation(columns, len(chosen), targets is not None)
