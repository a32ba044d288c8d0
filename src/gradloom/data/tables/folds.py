"""Divides a table's rows for cross-validation, keeping together what its split keeps together."""

from typing import NamedTuple

import numpy as np

from gradloom.data.splitting import shuffled
from gradloom.data.tables.groups import group_ids
from gradloom.data.tables.splits import Division, Rule
from gradloom.data.tables.survey import Survey
from gradloom.data.tables.time_order import in_time_order, latest_count
from gradloom.data.tables.wording import option
from gradloom.dtypes import Array
from gradloom.errors import DataError


class Fold(NamedTuple):
    number: int  # from 0
    among: int


def divide_for(
    fold: Fold, survey: Survey, rule: Rule, seed: int, originals: Array | None
) -> Division:
    """`originals` has, for each row, the first row that equals it.

    In time, a fold trains on the rows before its own (forward chaining).
    """
    originals = np.arange(len(survey)) if originals is None else originals
    if rule.kind == "time":
        folds = _periods(survey, rule, fold.among)
        is_trained, clusters = folds < fold.number, folds
    else:
        clusters = group_ids(survey, rule.columns) if rule.kind == "group" else originals
        folds = _stratified(survey.targets, clusters, fold.among, seed)
        is_trained = folds != fold.number
    has_trained_copy = np.bincount(originals, is_trained, len(survey))[originals] > 0
    held_out = np.flatnonzero((folds == fold.number) & ~has_trained_copy)
    if not len(held_out) or is_trained.sum() < 2:
        what = {"group": "groups", "time": "periods"}.get(rule.kind, "rows")
        raise DataError(
            f"{survey.table.name} has too few different {what} for {option('folds', fold.among)}. "
            "Ask for fewer folds."
        )
    return Division(np.flatnonzero(is_trained), held_out, 1 / fold.among, clusters[held_out])


def _stratified(targets: Array, clusters: Array, count: int, seed: int) -> Array:
    """Each row's fold. Clusters are sorted by their first target, and dealt out in turn."""
    _, first, cluster_of_row = np.unique(clusters, return_index=True, return_inverse=True)
    order = shuffled(len(first), seed)
    order = order[np.argsort(targets[first[order]], kind="stable")]
    folds: Array = (np.argsort(order) % count)[cluster_of_row]
    return folds


def _periods(survey: Survey, rule: Rule, count: int) -> Array:
    """Each row's fold among `count` + 1 periods, of which the earliest is -1 and only trains."""
    order, folds = in_time_order(survey, rule.columns), np.full(len(survey), -1)
    for number in range(count):
        # Each period is cut off the end of the rows that are left, between two times if possible.
        wanted = len(order) // (count + 1 - number)
        latest = latest_count(survey, rule.columns, order, wanted, wanted * 3 // 2) if wanted else 0
        order, period = np.split(order, [len(order) - latest])
        folds[period] = count - 1 - number
    return folds
