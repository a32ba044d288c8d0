"""Decides what a model may make of a clock: a date, a year or any column that grows with time.

Every later row has a clock beyond all that training saw. Left alone, a network learns from it when
each thing happened, and then extrapolates at random. So a clock gets one of three treatments:

- If the target has a trend that lasts, the clock stays, and the model extrapolates the trend.
- If the target's level wanders, the clock stops at the last row that the model has learnt, so that
  later rows get the latest level.
- Otherwise the clock is left out. A date keeps its place in the year, the week and the day.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from gradloom.data.tables.columns import Column, DateColumn, NumberColumn
from gradloom.data.tables.features import Features
from gradloom.data.tables.inference import Decision
from gradloom.data.tables.survey import Survey
from gradloom.dtypes import Array

_MOST_ROWS = 5000
_MOST_FEATURES = 300
_WORTHWHILE = 0.05  # the share of a linear model's error that a clock must remove
_BLOCKS = 40
_SIGNIFICANT = 3.4  # standard errors
_YEAR = 365
_ALL_DAYS = 1e7  # further from 1970 than any date
_VANISHING = 1e30  # a deviation that turns every date into the feature 0


class Clocks(NamedTuple):
    decisions: dict[int, Decision]  # for every column, while the latest rows are held out
    at_the_end: dict[int, Column]  # the columns that change once the model learns those rows too


def treat_clocks(
    survey: Survey,
    decisions: dict[int, Decision],
    sorted_by: tuple[int, ...],
    order: Array,
    trained: int,
    forced: set[int],
) -> Clocks:
    """`order` has the rows in time order, and the first `trained` train. `forced` columns stay."""
    early, numbers = _thinned(order[:trained]), survey.inputs_of("number", "date")
    clocks = [at for at, x in numbers.items() if at in sorted_by[:1] or _only_grows(x[early])]
    clocks = [at for at in clocks if at not in forced and decisions[at].column]
    for at in sorted_by[:1]:  # labels such as 2021-Q3, none of which will come again
        if decisions[at].type == "category" and at not in forced and len(survey.inputs) > 1:
            decisions = decisions | {at: _timeless(decisions[at])}
    if not clocks:
        return Clocks(decisions, {})
    running = decisions | {at: _running(decisions[at], numbers[at][early]) for at in clocks}
    timeless = decisions | {at: _timeless(decisions[at]) for at in clocks}
    if _has_trend(survey, running, timeless, early):
        return Clocks(running, {})
    if any(d.column for d in timeless.values()) and not _wanders(survey, timeless, _thinned(order)):
        return Clocks(timeless, {})
    details = "stopped at the last row learnt, as the target's level wanders"
    stopped = {
        at: running[at]._replace(
            column=_stopped(running[at], numbers[at][order[:trained]]),
            details=f"{running[at].details}; {details}",
        )
        for at in clocks
    }
    return Clocks(decisions | stopped, {at: _stopped(running[at], numbers[at]) for at in clocks})


def _thinned(rows: Array) -> Array:
    some: Array = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(np.intp)]
    return some


def _has_trend(
    survey: Survey, running: dict[int, Decision], timeless: dict[int, Decision], rows: Array
) -> bool:
    """Whether the clocks help a linear model of the first 70% of `rows` with the rest."""
    goals, cut = survey.goals[rows], max(len(rows) * 7 // 10, 1)
    with_time, without = (_inputs(survey, one, rows) for one in (running, timeless))
    errors = [np.square(_residuals(x, goals, cut)[cut:]).sum() for x in (with_time, without)]
    helps = errors[0] < (1 - _WORTHWHILE) * errors[1]
    return bool(helps) and not _is_random_walk(goals, _residuals(with_time, goals, len(rows)))


def _wanders(survey: Survey, timeless: dict[int, Decision], rows: Array) -> bool:
    """Whether a linear model's error in one block of rows foretells that in the next."""
    residuals = _residuals(_inputs(survey, timeless, rows), survey.goals[rows], len(rows))
    levels = _block_means(residuals)
    gain = np.square(levels[1:]).mean() - np.square(np.diff(levels, axis=0)).mean()
    return bool(gain > _WORTHWHILE * np.square(residuals).mean())


def _stopped(decision: Decision, values: Array) -> Column:
    column = decision.column
    assert isinstance(column, NumberColumn | DateColumn)
    if np.isnan(values).all():
        return column
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    return dataclasses.replace(column, scale=dataclasses.replace(column.scale, low=low, high=high))


def _only_grows(values: Array) -> bool:
    """Or only falls. Either way, later values lie outside the known ones."""
    steps = np.diff(values[~np.isnan(values)])
    return bool(steps.any()) and abs(steps.sum()) >= 0.9 * np.abs(steps).sum()


def _running(decision: Decision, days: Array) -> Decision:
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
    levels, strays = _block_means(goals), _block_means(residuals)
    steps = np.diff(levels, axis=0)
    drifts = len(steps) * np.square(steps.mean(0)).sum() > _SIGNIFICANT**2 * steps.var(0).sum()
    correlation = (strays[1:] * strays[:-1]).sum() / max(np.square(strays).sum(), 1e-12)
    returns = len(strays) * (1 - correlation) > _SIGNIFICANT**2 * (1 + correlation)
    return not (drifts or returns)


def _block_means(values: Array) -> Array:
    return np.array([block.mean(0) for block in np.array_split(values, min(len(values), _BLOCKS))])
