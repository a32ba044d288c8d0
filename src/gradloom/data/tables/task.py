"""Decides whether a target is classes or a number, and reads it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom.data.classes import is_numbering, may_be_classes
from gradloom.data.tables.cells import Words
from gradloom.data.tables.inference import FEW_VALUES, apparent_type, note_merged
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import Quantities, read_numbers
from gradloom.data.tables.spelling import USUAL_MISSING, Spelling, folded, name_words
from gradloom.data.tables.targets import Answers, ClassTarget, require_numbers, whole_number
from gradloom.data.tables.wording import counted, listed, option, shown
from gradloom.dtypes import Array
from gradloom.errors import DataError

TASKS = ("classification", "regression")
_MOST_CLASSES = 10_000
_MOST_CLASSES_UNASKED = 1000
_CLASS_NAME = re.compile(r"\b(class|label|category|type|group|cluster|digit|id|code)(e?s)?$")
_AMOUNT_NAME = re.compile(
    r"\b(count|num|number|n|amount|price|cost|age|years|days|hours|total|qty|quantity)\b"
)
_COMMON = 0.05  # a share of the rows that a mere gap seldom reaches


class Classes(NamedTuple):
    target: ClassTarget
    answers: Answers


def read_target(
    table: Table, column: int, spelling: Spelling, task: str | None
) -> Classes | Quantities:
    name, kind = table.names[column], apparent_type(table.cells(column), spelling)
    if kind == "date" and task is None:
        raise DataError(
            f"The target {shown(name)} holds dates. Predict a number of days instead, or make each "
            f"date a class with {option('task', 'classification')}."
        )
    if task == "regression" or (task is None and kind == "number"):
        found = read_numbers(table, column, spelling.missing)
        present = found.values[~np.isnan(found.values)]
        if task == "regression" or not _are_classes(name, present, found.style):
            require_numbers(table, column, found)
            if not len(present) or present.min() == present.max():
                raise _nothing_to_learn(table, name, [f"{value:g}" for value in present[:1]])
            return found
    return _read_classes(table, column, spelling, is_forced=task is not None)


def _are_classes(name: str, values: Array, unit: str) -> bool:
    """Whole numbers are classes if they are few, or look like a numbering and not like a count."""
    if len(np.unique(values[:10_000])) > _MOST_CLASSES_UNASKED:
        return False
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 2:
        return True
    if len(distinct) < 2 or unit or not may_be_classes(distinct, len(values)):
        return False
    if _CLASS_NAME.search(name_words(name)):
        return True
    if _AMOUNT_NAME.search(name_words(name)):
        return False
    span = distinct[-1] - distinct[0] + 1
    if len(distinct) <= 10:
        return bool(span <= 2 * len(distinct) + 1 or len(distinct) <= 4)
    are_balanced = bool(2 * counts.min() > counts.mean())
    return is_numbering(distinct) and len(distinct) <= 4 * FEW_VALUES and are_balanced


def _read_classes(table: Table, column: int, spelling: Spelling, *, is_forced: bool) -> Classes:
    cells, name = table.cells(column), table.names[column]
    words = cells.words()
    groups = _sparing_labels(table, name, words, spelling).groups(words)
    groups.pop("", None)
    note_merged(table, column, groups)
    spellings = [next(iter(group)) for group in groups.values()]
    wholes = [whole_number(word) for word in spellings]
    labels: list[str | int | bool] = [*spellings]
    if spellings and None not in wholes:
        labels = [*sorted({whole for whole in wholes if whole is not None})]
    elif cells.holds_truths():
        labels = [word == "True" for word in spellings]
    if len(labels) < 2:
        raise _nothing_to_learn(table, name, labels)
    rows = sum(sum(group.values()) for group in groups.values())
    most = _MOST_CLASSES if is_forced else min(_MOST_CLASSES_UNASKED, max(rows // 2, FEW_VALUES))
    if len(labels) > most:
        remedy = "" if is_forced else f", or insist with {option('task', 'classification')}"
        raise DataError(
            f"The target {shown(name)} has {len(labels):,} different values in {rows:,} rows, such "
            f"as {listed([shown(label) for label in labels[:3]])}: too many to be classes, and not "
            f"all numbers. Choose another column{remedy}."
        )
    target = ClassTarget(name, tuple(labels))
    return Classes(target, target.among(words, spelling))


def _sparing_labels(table: Table, name: str, words: Words, spelling: Spelling) -> Spelling:
    """Some spellings of a gap are also names of classes: "none", "-" beside "+", NA beside EU."""
    if spelling.missing != USUAL_MISSING:
        return spelling
    groups = spelling.groups(words)
    gaps = {word: count for word, count in groups.pop("", {}).items() if word}
    others = [next(iter(group)) for group in groups.values()]
    spared = set()
    if "+" in others:
        spared |= {"-", "--", "---"}
    if others and all(re.fullmatch("[A-Z]{2}", word) for word in others) and "NO" not in others:
        spared.add("na")
    is_sole_gap = len({folded(word) for word in gaps}) == 1
    is_common = sum(gaps.values()) >= _COMMON * len(words.codes)
    if is_sole_gap and is_common and not all(whole_number(word) is not None for word in others):
        spared |= {"none", "nil"}
    for word in [word for word in gaps if folded(word) in spared][:1]:
        table.note(
            f"{shown(word)} is a class of {shown(name)} ({counted(gaps[word], 'row')}). If it "
            f"means that the value is missing, pass {option('missing', [word])}."
        )
    return Spelling(tuple(set(spelling.missing) - spared), spelling.keep_case)


def _nothing_to_learn(table: Table, name: str, values: Sequence[object]) -> DataError:
    found = f"has only one value, {shown(values[0])}" if values else "is empty"
    return DataError(
        f"The target {shown(name)} of {table.name} {found}, so there is nothing to learn. Add "
        "rows of more than one class or value, or choose another column."
    )
