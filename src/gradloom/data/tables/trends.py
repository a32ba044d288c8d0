"""Takes the passing of time out of a model's inputs, unless the target has a trend that lasts.

Every later row has a year, a date or a running total beyond all that training saw. With one, a
network learns when each thing happened, and then extrapolates from that. On five years of air
pollution, `year` took the R² of the following year from above 0.5 to 0.05.
"""

import dataclasses

import numpy as np

from gradloom.data.tables.columns import DateColumn
from gradloom.data.tables.features import Features
from gradloom.data.tables.inference import Decision
from gradloom.data.tables.survey import Survey
from gradloom.dtypes import Array

_MOST_ROWS = 5000
_MOST_FEATURES = 300
_WORTHWHILE = 0.05  # the share of the error on later rows that a trend must remove
_BLOCKS = 40
_SIGNIFICANT = 3.4  # standard errors
_YEAR = 365
_ALL_DAYS = 1e7  # further from 1970 than any date
_VANISHING = 1e30  # a deviation that turns every date into the feature 0


def without_idle_clocks(
    survey: Survey,
    decisions: dict[int, Decision],
    clock: tuple[int, ...],
    rows: Array,
    forced: set[int],
) -> dict[int, Decision]:
    """`rows` are the training rows in the order of the `clock` columns. `forced` ones stay."""
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(np.intp)]
    numbers = survey.inputs_of("number", "date")
    clocks = [at for at, x in numbers.items() if at in clock[:1] or _only_grows(x[rows])]
    clocks += [at for at in clock[:1] if decisions[at].type == "category"]  # as 2021-Q3
    clocks = [at for at in clocks if at not in forced and decisions[at].column]
    changed = decisions | {column: _timeless(decisions[column]) for column in clocks}
    if not clocks or not any(decision.column for decision in changed.values()):
        return decisions
    trending = decisions | {at: _trending(decisions[at], numbers[at][rows]) for at in clocks if at in numbers}
    goals, cut = survey.goals[rows], max(len(rows) * 7 // 10, 1)
    with_time, without = (_inputs(survey, one, rows) for one in (trending, changed))
    later_errors = [np.square(_residuals(x, goals, cut)[cut:]).sum() for x in (with_time, without)]
    helps = later_errors[0] < (1 - _WORTHWHILE) * later_errors[1]
    lasts = helps and not _is_random_walk(goals, _residuals(with_time, goals, len(rows)))
    return trending if lasts else changed


def _only_grows(values: Array) -> bool:
    """Or only falls. Either way, later values lie outside the known ones."""
    steps = np.diff(values[~np.isnan(values)])
    return bool(steps.any()) and abs(steps.sum()) >= 0.9 * np.abs(steps).sum()


def _trending(decision: Decision, days: Array) -> Decision:
    """Until the year has come round twice, a model would draw the trend with its seasons."""
    column = decision.column
    if not isinstance(column, DateColumn):
        return decision
    span = np.fmax.reduce(days) - np.fmin.reduce(days)
    is_kept = span >= 2 * _YEAR
    periods = tuple(period for period in column.periods if is_kept or period < _YEAR / 4)
    return decision._replace(column=dataclasses.replace(column, periods=periods))


def _timeless(decision: Decision) -> Decision:
    """A date keeps its place in the year, the week and the day."""
    column = decision.column
    if not isinstance(column, DateColumn) or not column.periods:
        return Decision("unused", "runs with time, and shows no trend that lasts")
    scale = dataclasses.replace(
        column.scale, low=-_ALL_DAYS, high=_ALL_DAYS, deviation=_VANISHING, tail=None
    )
    details = f"{decision.details}; only its cycles, as it shows no trend that lasts"
    return decision._replace(column=dataclasses.replace(column, scale=scale), details=details)


def _inputs(survey: Survey, decisions: dict[int, Decision], rows: Array) -> Array:
    used = [d for d in decisions.values() if d.column and d.type != "text"]
    inputs = np.zeros((len(rows), 0))
    if used:
        features = Features([d.column for d in used if d.column], [d.values for d in used])
        inputs = np.asarray(features.spread(survey.positions[rows]))
    return inputs[:, np.argsort(-inputs.var(0), kind="stable")[:_MOST_FEATURES]]


def _residuals(inputs: Array, goals: Array, count: int) -> Array:
    """Of all rows, under a ridge regression that learns from the first `count`."""
    inputs, goals = inputs - inputs[:count].mean(0, np.float64), goals - goals[:count].mean(0)
    early = inputs[:count]
    weights = np.linalg.solve(early.T @ early + np.eye(early.shape[1]), early.T @ goals[:count])
    residuals: Array = goals - inputs @ weights
    return residuals


def _is_random_walk(goals: Array, residuals: Array) -> bool:
    """Whether the target strays from its line for good, and its steps have no steady drift.

    A line often fits a random walk well, and then says nothing about where it goes next. The first
    test is Dickey and Fuller's. Both are on means of blocks of rows, which have little noise.
    """
    levels, strays = (
        np.array([block.mean(0) for block in np.array_split(x, min(len(x), _BLOCKS))])
        for x in (goals, residuals)
    )
    steps = np.diff(levels, axis=0)
    drifts = len(steps) * np.square(steps.mean(0)).sum() > _SIGNIFICANT**2 * steps.var(0).sum()
    correlation = (strays[1:] * strays[:-1]).sum() / max(np.square(strays).sum(), 1e-12)
    returns = len(strays) * (1 - correlation) > _SIGNIFICANT**2 * (1 + correlation)
    return not (drifts or returns)
