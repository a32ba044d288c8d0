"""Chooses the rows to validate on, so that the score foretells that on the rows still to come."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from gradloom.data.splitting import held_out_fraction, stratified_split
from gradloom.data.tables.groups import find_groups, find_unnamed_groups, group_ids, groups_of_panel
from gradloom.data.tables.survey import Survey
from gradloom.data.tables.time_order import (
    find_time_column,
    follows_row_order,
    in_time_order,
    latest_count,
    panel_column,
    times_in,
    with_finer_parts,
)
from gradloom.data.tables.wording import listed, option, shown
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError

# A small table needs every row to learn from, so a tenth is held out, unless that is too few.
_FEWEST_HELD_OUT = 15
# The latest rows are learnt in the end, so holding out more of them costs the model nothing.
_LATEST, _LATEST_AT_MOST = 0.2, 0.35
_FEWEST_FOR_A_PATTERN = 20
_STRATA = 10  # of a numeric target
_BLOCKS = 8  # of the latest rows, each taken as one observation for the score's uncertainty


class Rule(NamedTuple):
    """How rows are divided. "time" without columns goes by the order of the rows."""

    kind: Literal["random", "time", "group", "file"]
    columns: tuple[int, ...] = ()


RANDOM = Rule("random")


class Division(NamedTuple):
    """Positions among the rows that have a target, each in rising order."""

    train: Array
    held_out: Array
    fraction: float
    clusters: Array  # for each held-out row, a number that it shares with the rows it resembles

    @classmethod
    def of_everything(cls, count: int) -> "Division":
        """All rows train, since another file validates."""
        nothing = np.zeros(0, np.intp)
        return cls(np.arange(count), nothing, held_out_fraction(count), nothing)


def requested_rule(split: object, survey: Survey) -> Rule:
    """The rule that `--split` names."""
    kind, _, name = str(split).partition(":")
    if kind in ("random", "time") and not name:
        if kind == "random":
            return RANDOM
        order = find_time_column(survey)
        return Rule("time", order.columns if order else ())
    if kind not in ("time", "group") or not name:
        raise UsageError(
            f"--split (split=) is random, time, time:COLUMN or group:COLUMN, but got {split!r}."
        )
    column = survey.table.require(name)
    if column not in survey.columns:
        raise UsageError(
            f"{shown(name)} is the target, so it cannot divide the rows. Name another."
        )
    if kind == "group":
        return Rule("group", (column,))
    times = times_in(survey, column)
    if times is None or not np.fmin.reduce(times) < np.fmax.reduce(times):
        raise DataError(
            f"The column {shown(name)} has no dates or numbers that differ, so it cannot say which "
            f"rows are the latest. If the last rows are, pass {option('split', 'time')}."
        )
    return Rule("time", with_finer_parts(survey, column))


def inferred_rules(survey: Survey, originals: Array | None) -> tuple[Rule, Rule | None]:
    """The rule for the likeliest use of the model, and one for another use that is plausible."""
    if len(survey) < _FEWEST_FOR_A_PATTERN:
        return RANDOM, None
    time = find_time_column(survey)
    groups = find_groups(survey, time.columns if time else ())
    if groups is None and time and (column := panel_column(survey, time.columns)) is not None:
        groups = groups_of_panel(survey, column)
    if groups is not None and set(survey.inputs) <= set(groups.columns):
        groups = None  # nothing else could tell a new group's target
    if groups is None:
        if time is not None:
            return Rule("time", time.columns), None
        if unnamed := find_unnamed_groups(survey, originals):
            return Rule("group", unnamed.columns), RANDOM
        return (Rule("time") if follows_row_order(survey, originals) else RANDOM), None

    by_group = Rule("group", groups.columns)
    is_fixture = groups.subject == "fixture"
    if time and (
        time.spans_table or is_fixture or (time.is_calendar and groups.subject == "thing")
    ):
        return Rule("time", time.columns), by_group if groups.likeness else None
    if is_fixture:
        return RANDOM, by_group
    may_be_known = groups.subject == "thing" and groups.columns[0] in survey.inputs
    return by_group, RANDOM if may_be_known and groups.likeness else None


def random_rows(targets: Array, fraction: float, seed: int) -> tuple[Array, Array]:
    """Each class, or each tenth of the range of numbers by rank, gives its share."""
    if targets.dtype.kind == "f":
        strata = min(_STRATA, max(len(targets) // _STRATA, 1))
        edges = np.sort(targets)[np.arange(1, strata) * len(targets) // strata]
        targets = np.searchsorted(edges, targets)
    return stratified_split(targets.astype(np.int16), fraction, seed)


def at_random(targets: Array, fraction: float | None, seed: int) -> Division:
    fraction = fraction or held_out_fraction(len(targets), _FEWEST_HELD_OUT)
    train, held_out = random_rows(targets, fraction, seed)
    return Division(train, held_out, fraction, np.arange(len(held_out)))


def divide(
    survey: Survey,
    rule: Rule,
    fraction: float | None,
    seed: int,
    originals: Array | None,
    is_trained: Array,
) -> Division:
    """No row is held out that `is_trained` marks, or whose duplicate is trained on.

    `originals` has, for each row, the first row that equals it.
    """
    count, fresh = len(survey), np.flatnonzero(~is_trained)
    is_held_out, is_left_out = np.zeros(count, bool), np.zeros(count, bool)
    if rule.kind == "group":
        ids = group_ids(survey, rule.columns)
        fraction = fraction or held_out_fraction(int(ids.max()) + 1)
        is_held_out = _whole_groups(survey, ids, fraction, seed, is_trained)[ids]
        # These rows may not validate, and training on them would give their group away.
        is_left_out = is_held_out & is_trained
    elif rule.kind == "time":
        most = round(count * (1.25 * fraction if fraction else _LATEST_AT_MOST))
        fraction = fraction or _LATEST
        order = in_time_order(survey, rule.columns)
        wanted = min(max(round(count * fraction), 1), count - 1)
        latest = latest_count(survey, rule.columns, order, wanted, most)
        is_held_out[order[count - latest :]] = True
        if not (is_held_out & ~is_trained).any():
            is_held_out[order[~is_trained[order]][-latest:]] = True
    else:
        fraction = fraction or held_out_fraction(count, _FEWEST_HELD_OUT)
        if is_trained.any() and len(fresh) <= 2 * fraction * count:
            is_held_out[fresh] = True
        else:
            share = fraction * (count / len(fresh))
            is_held_out[fresh[random_rows(survey.targets[fresh], share, seed)[1]]] = True
    is_held_out &= ~is_trained
    if originals is not None:
        is_held_out = _with_duplicates(is_held_out, originals, rule, is_trained, is_left_out)

    held_out = np.flatnonzero(is_held_out)
    if rule.kind == "group":
        clusters = ids[held_out]
    elif rule.kind == "time":
        clusters = np.argsort(order[is_held_out[order]]) * _BLOCKS // max(len(held_out), 1)
    else:
        clusters = held_out if originals is None else originals[held_out]
    return Division(np.flatnonzero(~is_held_out & ~is_left_out), held_out, fraction, clusters)


def _whole_groups(
    survey: Survey, ids: Array, fraction: float, seed: int, is_trained: Array
) -> Array:
    """Whether each group is held out. Groups are stratified as rows are."""
    sizes = np.bincount(ids)
    if survey.has_classes:
        targets = survey.targets[np.unique(ids, return_index=True)[1]]
    else:
        targets = np.bincount(ids, survey.targets) / sizes
    # A filter of trained rows wrongly claims a few rows of any large group.
    fresh = np.flatnonzero(np.bincount(ids, is_trained) < 0.4 * sizes)
    is_held_out = np.zeros(len(sizes), bool)
    if len(fresh) < len(sizes) and len(fresh) <= 2 * fraction * len(sizes):
        is_held_out[fresh] = True
    elif len(fresh) > 1:
        share = fraction * (len(sizes) / len(fresh))
        chosen = random_rows(targets[fresh], share, seed)[1]
        if not len(chosen):  # each group is the only one to begin with its class
            chosen = random_rows(np.zeros(len(fresh), int), share, seed)[1]
        is_held_out[fresh[chosen]] = True
    return is_held_out


def _with_duplicates(
    is_held_out: Array, originals: Array, rule: Rule, is_trained: Array, is_left_out: Array
) -> Array:
    """Copies follow their original in a random split. In any other, a trained copy wins."""
    is_candidate = is_held_out[originals] if rule.kind == "random" else is_held_out
    is_barred = (~is_candidate & ~is_left_out) | is_trained
    has_barred_copy = np.bincount(originals, is_barred, len(originals)) > 0
    kept: Array = is_candidate & ~has_barred_copy[originals]
    if kept.any() or rule.kind != "random":
        return kept
    # Only copies were drawn, so their originals follow them.
    is_drawn = np.isin(originals, originals[is_held_out])
    return is_drawn & ~np.isin(originals, originals[is_trained])


def describe_rule(rule: Rule, names: Sequence[str], clusters: Array) -> str:
    """The held-out rows, as in "Validating on ..."."""
    columns = listed([shown(names[column]) for column in rule.columns])
    if rule.kind == "time":
        return f"the latest rows by {columns}" if columns else "the last rows, as later in time"
    if rule.kind == "group":
        return f"all the rows of {len(np.unique(clusters)):,} unseen values of {columns}"
    return "rows drawn at random"
