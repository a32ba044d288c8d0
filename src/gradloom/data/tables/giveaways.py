"""Finds target leakage: a column that alone gives the target away.

Such a column is usually filled in after the outcome, as a `status` of "closed" is after a customer
has left. The score is then perfect, and the model useless.
"""

import numpy as np

from gradloom.data.splitting import shuffled
from gradloom.data.tables.survey import Survey, direction
from gradloom.dtypes import Array

_FEWEST_ROWS, _MOST_ROWS = 30, 5000
# The share of a blind guess's error that such a column leaves, at most.
_LEFT_OF_CLASSES, _LEFT_OF_NUMBERS = 0.04, 0.01


def find_giveaways(survey: Survey, columns: set[int], in_time: Array | None) -> list[int]:
    """Those among `columns`. A row's target is guessed from its neighbour in the column's order.

    `in_time` has rows in order of time, if they have one. In a column that grows with time, a row's
    neighbour is just the day before, so such a column is passed over.
    """
    if len(survey) < _FEWEST_ROWS:
        return []
    rows = shuffled(min(len(survey), _MOST_ROWS), 0) * len(survey) // min(len(survey), _MOST_ROWS)
    targets = survey.targets[rows]
    allowed = _errors(targets).mean() * (
        _LEFT_OF_CLASSES if survey.has_classes else _LEFT_OF_NUMBERS
    )
    found = []
    for column, values in survey.inputs_of("number", "date", "category", "text").items():
        if in_time is not None and abs(direction(values[in_time])) > 0.9:
            continue
        order = np.argsort(values[rows], kind="stable")
        errors = _errors(targets[order])
        if survey.type(column) in ("category", "text"):
            errors = errors[np.diff(values[rows[order]]) == 0]
        if column in columns and len(errors) >= len(rows) / 2 and errors.mean() < allowed:
            found.append(column)
    return found


def _errors(targets: Array) -> Array:
    changes = np.diff(targets)
    return np.square(changes) if targets.dtype.kind == "f" else changes != 0
