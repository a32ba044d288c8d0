"""Finds out whether a table has several rows for each person or thing.

A model can learn such a group by heart from some of its rows. A random split then rewards that,
and the score says nothing about new customers, patients or machines.
"""

import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from gradloom.data.tables.numbers import parse_number
from gradloom.data.tables.personal import KEY_WORDS, identifying_content, names_a_person
from gradloom.data.tables.row_keys import chance_of_equality
from gradloom.data.tables.survey import Survey, joint_codes, run_count
from gradloom.dtypes import Array

# The rows still to come are of new people, and probably of new things. Of fixtures, such as shops
# and products, they are probably of the same ones.
Subject = Literal["person", "thing", "fixture"]


def _named(words: str) -> re.Pattern[str]:
    return re.compile(rf"(^| )({words}) ?({KEY_WORDS}|nbr)?$")


_FIXTURE_NAME = _named(
    "shop|store|branch|outlet|restaurant|warehouse|product|item|sku|station|site|school|hospital|"
    "clinic|hotel|supplier|vendor|ticker|filiale|magasin|tienda"
)
_THING_NAME = _named(
    "machine|device|sensor|engine|unit|vehicle|animal|cow|mouse|rat|plant|tree|specimen|sample|"
    "batch|lot|plot|session|trial|run|experiment|household|family|account|company|firm|building|"
    "well|battery|molecule|recording|document|group|serial"
)
_KIND_NAME = _named(
    "type|kind|category|class|grade|status|level|segment|brand|make|model|colou?r|country|state|"
    "region|province|county|city|town|district|area|zone|neighbou?rhood|zip|zipcode|post|postal|"
    "department|occupation|job|industry|sector|language|currency|genre|species|diagnosis|"
    "age group|year|quarter|month|week|day|hour"
)
_ENDS_AS_A_KEY = re.compile(rf" ({KEY_WORDS}|nbr)$")
_ID_NAME = re.compile(r"(^| )(id|uid|uuid|guid)$|^id ")
_NUMBERED_LABEL = re.compile(r"\D{1,12}\d+|[\da-f-]{8,}")
_FEWEST: dict[Subject, int] = {"person": 5, "thing": 10, "fixture": 4}
_SAMPLE = 20_000


class Groups(NamedTuple):
    columns: tuple[int, ...]  # whose values together tell the groups apart
    subject: Subject
    likeness: float  # the intraclass correlation of the target


def find_groups(survey: Survey, leave_out: Sequence[int]) -> Groups | None:
    """People come before things, and then the column whose groups tell most about the target."""
    columns = [column for column in survey.columns if column not in leave_out]
    found = [groups for column in columns if (groups := _groups_by(survey, column))]
    ranks = {"person": 2, "thing": 1, "fixture": 0}
    return max(found, key=lambda x: (ranks[x.subject], x.likeness), default=None)


def group_ids(survey: Survey, columns: Sequence[int]) -> Array:
    """A number from 0 for each group. A row with only gaps in `columns` is a group of its own."""
    codes = [survey.codes(column) for column in columns]
    ids = joint_codes(codes)
    is_alone = np.logical_and.reduce([one < 0 for one in codes])
    if is_alone.any():
        ids[is_alone] = ids.max() + 1 + np.arange(is_alone.sum())
        return joint_codes([ids])
    return ids


def _groups_by(survey: Survey, column: int) -> Groups | None:
    subject, is_plain = _subject_of(survey, column)
    if subject is None or not _may_repeat(survey, column, _FEWEST[subject]):
        return None
    ids = group_ids(survey, [column])
    sizes = np.bincount(ids)
    if len(sizes) < _FEWEST[subject] or len(sizes) > 0.97 * len(ids) or sizes.max() > len(ids) / 2:
        return None
    likeness = _likeness(survey.goals, ids)
    are_together = run_count(ids) <= 1.1 * len(sizes) and len(sizes) <= len(ids) / 2
    words = survey.some_words(column)
    if is_plain:
        is_group = likeness > 0 or (are_together and subject != "fixture")
    elif survey.type(column) == "number":
        is_group = are_together and likeness >= 0.1 and _is_erratic(survey.goals, ids)
    elif all(map(_NUMBERED_LABEL.fullmatch, words)):
        is_group = likeness >= (0.1 if are_together else 0.3)
    else:  # unknown words are a category, unless they are many and each has a few like rows
        is_many = len(sizes) >= 20 and len(sizes) >= len(ids) / 30
        are_words = sum(parse_number(word) is None for word in words) > len(words) / 2
        is_group = is_many and are_words and likeness >= (0.3 if are_together else 0.6)
        subject = "thing" if are_together else "fixture"
    return Groups((column,), subject, likeness) if is_group else None


def _subject_of(survey: Survey, column: int) -> tuple[Subject | None, bool]:
    """What the column's groups would be, and whether its name or its cells say so plainly."""
    name, kind = survey.name(column), survey.type(column)
    if kind == "date" or _KIND_NAME.search(name):
        return None, False
    if column not in survey.inputs and identifying_content(survey.table, column, survey.spelling):
        return "person", True
    if kind == "number" and not survey.holds_whole_numbers(column):
        return None, False
    # Numbers under `patient` or `store no` are names. Under `miles to store` they are not.
    if kind != "number" or " " not in name or _ENDS_AS_A_KEY.search(name):
        if names_a_person(name):
            return "person", True
        if _FIXTURE_NAME.search(name):
            return "fixture", True
        if _THING_NAME.search(name) or _ID_NAME.search(name):
            return "thing", True
    if kind == "number":
        values = survey.quantities(column)
        return (
            "thing" if values is not None and run_count(values) <= len(values) / 2 else None
        ), False
    return "thing", False


def _is_erratic(goals: Array, ids: Array) -> bool:
    """Whether the targets of consecutive numbers are unrelated, as they are not for an `age`."""
    means = np.stack([np.bincount(ids, goal) / np.bincount(ids) for goal in goals.T], 1)
    means -= means.mean(0)
    return bool((means[1:] * means[:-1]).sum() < 0.3 * np.square(means).sum())


def groups_of_panel(survey: Survey, column: int) -> Groups | None:
    """A column that has a row for each of its values at each time, whatever it is called."""
    ids = group_ids(survey, [column])
    subject: Subject = "fixture" if _KIND_NAME.search(survey.name(column)) else "thing"
    likeness = _likeness(survey.goals, ids)
    return Groups((column,), subject, likeness) if likeness and ids.max() >= 9 else None


def _may_repeat(survey: Survey, column: int, fewest: int) -> bool:
    """Judged from a sample, because a long column of identifiers is slow to read."""
    cells = survey.table.cells(column)
    if len(cells) <= _SAMPLE:
        return True
    drawn = np.random.RandomState(0).randint(len(cells), size=_SAMPLE)
    rows = np.union1d(drawn, np.arange(100))
    return fewest <= len(cells.take(rows).words().distinct) < len(rows)


def _likeness(goals: Array, ids: Array) -> float:
    """The correlation of the targets of two rows of one group, or 0 if chance explains it."""
    sizes = np.bincount(ids).astype(np.float64)
    pairs = float(sizes @ (sizes - 1))
    products = [np.square(np.bincount(ids, goal)).sum() - goal @ goal for goal in goals.T]
    likeness = float(np.mean(products)) / max(pairs, 1)
    return likeness if likeness > max(3.5 * math.sqrt(2 / max(pairs, 1)), 0.02) else 0.0


def find_unnamed_groups(survey: Survey, originals: Array | None) -> Groups | None:
    """Groups without a column of their own, whose rows repeat a few measurements such as height.

    `originals` marks the duplicates, which repeat every column and are no groups.
    """
    rows = np.arange(min(len(survey), _SAMPLE))
    if originals is not None:
        rows = rows[originals[rows] == rows]
    numbers = survey.inputs_of("number")
    codes = {at: np.unique(x[rows], return_inverse=True)[1] for at, x in numbers.items()}
    counts = {at: int(one.max()) + 1 for at, one in codes.items()}
    repeating = sorted(
        (at for at in codes if 10 <= counts[at] <= len(rows) / 2), key=counts.__getitem__
    )
    if not repeating:
        return None
    columns = [repeating.pop()]
    ids = codes[columns[0]]
    for column in reversed(repeating):
        finer = joint_codes([ids, codes[column]])
        # A column that is the same throughout each group parts only those that collided.
        if finer.max() < min(2 * ids.max(), len(rows) / 2):
            columns, ids = [*columns, column], finer
    are_together = run_count(ids) <= 1.1 * (ids.max() + 1)
    twins = len(rows) * math.prod(chance_of_equality(codes[column]) for column in columns)
    if len(columns) < (2 if are_together else 3) or (twins > 0.25 and not are_together):
        return None
    likeness = _likeness(survey.goals[rows], ids)
    return Groups(tuple(sorted(columns)), "thing", likeness) if likeness >= 0.1 else None
