"""Finds out whether a table's rows follow one another in time.

A model of such rows will be asked about later ones. A random split lets it look at each held-out
row's neighbours instead, and the score then says nothing about the future.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom.data.tables.survey import Survey, direction, joint_codes, run_count
from gradloom.dtypes import Array

_YEAR_NAME = re.compile(
    r"(^| )(year|yr|fy|season|jahr|ann[eé]e|a[nñ]o|anno|jaar|rok|år|год|年)( |$)"
)
_COUNTER_NAME = re.compile(
    r"^(t|ts)$|(^| )(time|timestamp|datetime|date|epoch|period|step|tick|cycle|quarter|month|week|"
    r"day|hour|yyyymm|tag|monat|woche|zeit|jour|mois|dia|mes)( (no|nr|num|number|id|index|s|ms))?$"
)
# These dates describe the row's subject, and do not say when the row was recorded.
_ATTRIBUTE_NAME = re.compile(r"birth|\b(dob|born|built|founded|construction|expiry|geburt\w*)\b")
_PARTS_OF_A_YEAR = (
    "quarter|qtr",
    "month|mo|monat|mois|mes",
    "week|woche",
    "day|tag|jour|dia",
    "hour",
)
_YEAR_IN_A_LABEL = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_SAMPLE = 50_000
_SORTED = 0.8  # as `direction` measures it: nine changes in ten go the same way
_FOLLOWS = 0.4  # the correlation of neighbours' targets from which they give each other away


class TimeOrder(NamedTuple):
    columns: tuple[int, ...]  # from the coarsest to the finest; none if only the rows' order tells
    spans_table: bool  # whether time runs through the whole file, and not anew for each group
    is_calendar: bool  # whether it is a date or a year, and not a count such as a visit's day


def find_time_column(survey: Survey) -> TimeOrder | None:
    if survey.has_classes and run_count(survey.targets) <= survey.targets.max() + 1:
        return None  # sorted by class, so the last rows would be of a class never trained on
    found = [order for column in survey.columns if (order := _order_by(survey, column))]
    # Of two clocks, one that the file is sorted by is the better, and then a date.
    return max(
        found,
        key=lambda x: (x.spans_table, x.is_calendar, survey.type(x.columns[0]) == "date"),
        default=None,
    )


def _order_by(survey: Survey, column: int) -> TimeOrder | None:
    name = survey.name(column)
    is_calendar = _is_calendar(survey, column)
    if _ATTRIBUTE_NAME.search(name) or not (is_calendar or _COUNTER_NAME.search(name)):
        return None
    times = times_in(survey, column)
    if times is None or np.isnan(times).mean() > 0.1:
        return None
    present = times[~np.isnan(times)]
    if (present == np.median(present[:: len(present) // 1000 + 1])).mean() > 0.9:
        return None
    columns = with_finer_parts(survey, column)
    trend = abs(np.corrcoef(present, np.arange(len(present)))[0, 1])
    is_sorted = abs(direction(present)) >= _SORTED
    if (is_sorted and trend >= 0.7) or (trend >= 0.95 and not _is_sorted_by_target(survey)):
        return TimeOrder(columns, True, is_calendar)
    is_series = (is_sorted and is_calendar) or panel_column(survey, columns) is not None
    if not is_series and survey.type(column) == "date":  # a series may have been shuffled
        some = slice(None, None, len(times) // _SAMPLE + 1)
        is_series = _follows_neighbours(
            survey.goals[some][np.argsort(times[some], kind="stable")], 0.6
        )
    return TimeOrder(columns, False, is_calendar) if is_series else None


def _is_calendar(survey: Survey, column: int) -> bool:
    kind = survey.type(column)
    if kind == "text":
        return False
    words = survey.some_words(column)
    if kind == "date":  # but not a time of day alone
        return not all(re.match(r"\d\d?:", word) for word in words)
    if kind == "category":  # periods such as 2021-Q3, or dates in a spelling that is not read
        return bool(words) and all(len(x) <= 32 and _YEAR_IN_A_LABEL.search(x) for x in words)
    return bool(_YEAR_NAME.search(survey.name(column))) and not any("-" in x for x in words)


def times_in(survey: Survey, column: int) -> Array | None:
    """The column as numbers that grow with time: its own, or the years in its labels."""
    if (values := survey.quantities(column)) is not None:
        return values
    distinct, codes = survey.table.cells(column).words()
    years = [_YEAR_IN_A_LABEL.search(word) for word in distinct]
    values = np.array([float(year[0]) if year else np.nan for year in years])
    return values[codes[survey.positions]] if any(years) else None


def with_finer_parts(survey: Survey, column: int) -> tuple[int, ...]:
    """A column of years, and after it those of the month, the day and so on."""
    if survey.type(column) != "number" or not _YEAR_NAME.search(survey.name(column)):
        return (column,)
    finer = [
        at
        for part in _PARTS_OF_A_YEAR
        for at in survey.columns
        if re.fullmatch(part, survey.name(at)) and survey.quantities(at) is not None
    ]
    return (column, *finer)


def panel_column(survey: Survey, columns: Sequence[int]) -> int | None:
    """A column each of whose values, such as a shop, has one row at nearly every time."""
    # Labels such as 2021-Q3 tell moments apart more finely than their years do.
    clocks = [survey.codes(at) if (x := survey.quantities(at)) is None else x for at in columns]
    moments = len(np.unique(clocks[0])) if len(clocks) == 1 else int(_moments(clocks).max()) + 1
    if moments < 3 or 2 * moments > len(survey):
        return None
    values = len(survey) / moments  # that the column would have
    for column in survey.columns:
        if column in columns or survey.type(column) in ("date", "text"):
            continue
        in_sample = len(survey.table.cells(column).sample(1000).words().distinct)
        if not min(values, 1000) / 2 <= in_sample <= 2 * values:
            continue
        if survey.type(column) == "number" and not survey.holds_whole_numbers(column):
            continue
        codes = survey.codes(column) + 1
        cells = np.count_nonzero(np.bincount(codes)) * moments
        is_filled = 0.7 * cells <= len(survey) <= 1.02 * cells
        if is_filled and len(np.unique(codes * moments + _moments(clocks))) >= 0.97 * len(survey):
            return column
    return None


def _moments(clocks: Sequence[Array]) -> Array:
    """A number from 0 for each moment."""
    return joint_codes([np.unique(times, return_inverse=True)[1] for times in clocks])


def follows_row_order(survey: Survey, originals: Array | None) -> bool:
    """Whether neighbouring rows have like targets, and no sorting of the table explains it."""
    goals = survey.goals
    if not _follows_neighbours(goals, _FOLLOWS) or _is_sorted_by_target(survey):
        return False
    numbers = survey.inputs_of("number", "date").values()
    is_sorted = [abs(direction(values)) >= _SORTED for values in numbers]
    # In a table that is sorted by one measurement, the others do not drift as they do in time.
    drifts = [
        _follows_neighbours(np.nan_to_num(values - np.nanmean(values))[:, None], _FOLLOWS)
        for values, is_key in zip(numbers, is_sorted, strict=True)
        if not is_key and not np.isnan(values).all()
    ]
    if any(is_sorted) and not any(drifts) and not _wanders(goals):
        return False
    # A table that is sorted by a column of few values has blocks of like rows.
    for values in survey.inputs_of("category", "number").values():
        if run_count(values) <= len(values) / 4 and run_count(values) <= 3 * len(np.unique(values)):
            runs = np.append(0, np.cumsum(values[1:] != values[:-1]))
            means = np.stack([np.bincount(runs, x) / np.bincount(runs) for x in goals.T], 1)
            goals = goals - means[runs]
    if survey.has_classes and np.square(goals).mean() < 0.2:
        return False
    if originals is not None:  # a copy beside its original is no sign of time
        goals = goals[originals == np.arange(len(goals))]
    return _follows_neighbours(goals, _FOLLOWS)


def _follows_neighbours(goals: Array, least: float) -> bool:
    """Whether the lag-1 autocorrelation of centred `goals` is above `least`, and above chance."""
    spread = float(np.einsum("ij,ij", goals, goals))
    products = float(np.einsum("ij,ij", goals[1:], goals[:-1]))
    correlation = products / spread if spread > 1e-9 else 0.0
    return correlation >= max(least, 4 / len(goals) ** 0.5)


def _wanders(goals: Array) -> bool:
    """Whether the mean squared change grows in step with the distance, as in a random walk.

    Around a smooth curve it stays level while noise rules, and then grows with the square.
    """
    one, four, sixteen = (float(np.square(goals[n:] - goals[:-n]).mean()) for n in (1, 4, 16))
    return goals.shape[1] == 1 and 2.5 * one < four < 6 * one and 2 * four < sixteen < 7 * four


def _is_sorted_by_target(survey: Survey) -> bool:
    """In the whole table, or within each of a few blocks."""
    if survey.has_classes:
        return run_count(survey.targets) <= 4 * (int(survey.targets.max()) + 1)
    return abs(direction(survey.targets)) >= _SORTED


def in_time_order(survey: Survey, columns: Sequence[int]) -> Array:
    """The rows from the earliest to the latest. One without a time counts as early."""
    clocks, rows = _clocks(survey, columns), np.arange(len(survey))
    is_falling = bool(clocks) and direction(clocks[0][np.isfinite(clocks[0])]) < -0.5
    return np.lexsort([-rows if is_falling else rows, *reversed(clocks)])


def latest_count(
    survey: Survey, columns: Sequence[int], order: Array, wanted: int, most: int
) -> int:
    """How many rows at the end of `order` to hold out: whole years or days, where those fit."""
    is_start = np.zeros(len(order), bool)  # of a period
    for times in _clocks(survey, columns):
        is_start[1:] |= times[order[1:]] != times[order[:-1]]
        counts = len(order) - np.flatnonzero(is_start)
        if len(counts := counts[(counts >= wanted / 2) & (counts <= most)]):
            return int(counts[np.abs(counts - wanted).argmin()])
    return wanted


def _clocks(survey: Survey, columns: Sequence[int]) -> list[Array]:
    clocks = (times_in(survey, column) for column in columns)
    return [np.where(np.isnan(times), -np.inf, times) for times in clocks if times is not None]
