"""The four kinds of column that a model can take, each with what training taught about it.

A column `read`s a table's cells into compact values, and `write`s the features of some rows into
zeros [rows, width]. A model file stores the fields, so their meaning may never change.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from gradloom.data.tables.cells import Words
from gradloom.data.tables.dates import read_dates
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.notations import NOTATIONS, parser_for
from gradloom.data.tables.numbers import Known, Quantities, read_numbers
from gradloom.data.tables.scale import Scale
from gradloom.data.tables.spelling import Spelling
from gradloom.data.tables.stored import damaged
from gradloom.data.tables.terms import Bags, bags_of
from gradloom.data.tables.wording import counted, shown
from gradloom.dtypes import Array
from gradloom.errors import DataError

MOST_STRAYS = 0.1  # the share of a column's cells that may hold something else


@dataclass(frozen=True)
class NumberColumn:
    type: ClassVar[str] = "number"
    name: str
    scale: Scale
    unit: str
    typical: float  # the median size
    notations: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.typical <= 0 or not NOTATIONS.keys() >= set(self.notations):
            raise damaged(self)

    @property
    def width(self) -> int:
        return self.scale.width

    def read(self, table: Table, column: int, spelling: Spelling) -> Array:
        known, parse = Known(self.unit, self.typical), parser_for(self.notations)
        found = read_numbers(table, column, spelling.missing, known, parse)
        return _new_values(table, column, found, self.scale, self.type)

    def write(self, out: Array, values: Array, rows: Array) -> None:
        self.scale.write(out, values.take(rows))


@dataclass(frozen=True)
class DateColumn:
    """Time as a number, and its place in the year, the week and the day as points on circles."""

    type: ClassVar[str] = "date"
    name: str
    scale: Scale
    periods: tuple[float, ...]  # in days
    order: str | None

    def __post_init__(self) -> None:
        if min(self.periods, default=1) <= 0:
            raise damaged(self)

    @property
    def width(self) -> int:
        return self.scale.width + 2 * len(self.periods)

    def read(self, table: Table, column: int, spelling: Spelling) -> Array:
        found = read_dates(table, column, spelling.missing, self.order)
        return _new_values(table, column, found, self.scale, self.type)

    def write(self, out: Array, values: Array, rows: Array) -> None:
        days = values.take(rows)
        self.scale.write(out, days)
        turns = days[:, None] / np.array(self.periods)
        angles = (2 * math.pi * (turns - np.rint(turns))).astype(np.float32)
        out[:, self.scale.width :: 2] = np.sin(angles)
        out[:, self.scale.width + 1 :: 2] = np.cos(angles)
        out[np.isnan(days), self.scale.width :] = 0


@dataclass(frozen=True)
class CategoryColumn:
    """One feature for each value, where "" is a missing one. Any other value sets none."""

    type: ClassVar[str] = "category"
    name: str
    values: tuple[str, ...]

    @property
    def width(self) -> int:
        return len(self.values)

    def read(self, table: Table, column: int, spelling: Spelling) -> Array:
        ids = self.ids(table.cells(column).words(), spelling)
        if len(unseen := np.flatnonzero(ids < 0)):
            table.note(
                f"The model does not know {table.quote(column, unseen[0])}{_in_all(unseen)}, and "
                "predicts from the other columns there."
            )
        return ids

    def ids(self, words: Words, spelling: Spelling) -> Array:
        ids: Array = spelling.positions(words.distinct, self.values)[words.codes]
        return ids

    def write(self, out: Array, values: Array, rows: Array) -> None:
        ids = values.take(rows)
        known = np.flatnonzero(ids >= 0)
        out[known, ids[known]] = 1


@dataclass(frozen=True)
class TextColumn:
    """One feature for each term: its weight if the text has it. Together they have length 1.

    With a `centre`, the sentence encoder's vector follows them, less that and times `gain`.
    """

    type: ClassVar[str] = "text"
    name: str
    terms: tuple[str, ...]
    weights: tuple[float, ...]
    centre: tuple[float, ...] = ()
    gain: float = 1.0

    def __post_init__(self) -> None:
        if len(self.terms) != len(self.weights) or min(self.weights, default=1) <= 0:
            raise damaged(self)

    @property
    def width(self) -> int:
        return len(self.terms) + len(self.centre)

    def read(self, table: Table, column: int, spelling: Spelling) -> Bags:
        bags = bags_of(texts_in(table, column, spelling), self.terms, self.weights)
        bare = np.flatnonzero(np.diff(bags.starts)[bags.codes] == 0)
        if len(bare) and not self.centre:
            table.note(f"The model knows no word of {table.quote(column, bare[0])}{_in_all(bare)}.")
        return bags

    def write(self, out: Array, values: Bags, rows: Array) -> None:
        owners, ids, weights = values.entries(rows)
        out[owners, ids] = weights
        if values.vectors is not None:
            vectors = values.vectors[values.codes[rows]]
            out[:, len(self.terms) :] = (vectors - np.array(self.centre)) * self.gain


Column: TypeAlias = NumberColumn | DateColumn | CategoryColumn | TextColumn


def texts_in(table: Table, column: int, spelling: Spelling) -> Words:
    distinct, codes = table.cells(column).words()
    return Words([text if spelling.key(text) else "" for text in distinct], codes)


def note_strays(table: Table, column: int, found: Quantities, kind: str) -> None:
    if len(found.strays):
        table.note(
            f"{table.quote(column, found.strays[0])} is not a {kind}, and counts as missing"
            f"{_in_all(found.strays)}."
        )


def _new_values(table: Table, column: int, found: Quantities, scale: Scale, kind: str) -> Array:
    """The values of a table to predict on, with a word about any that the model cannot use."""
    if len(found.strays) > MOST_STRAYS * len(table):
        raise DataError(
            f"{table.quote(column, found.strays[0])} is not a {kind}{_in_all(found.strays)}, but "
            f"the model was trained on {kind}s there. Correct it, or leave the cell empty."
        )
    note_strays(table, column, found, kind)
    if np.isnan(found.values).all():
        table.note(f"The column {shown(table.names[column])} is empty, so typical values fill it.")
    if len(far := np.flatnonzero((found.values < scale.low) | (found.values > scale.high))):
        table.note(
            f"{table.quote(column, far[0])} is far outside what the model was trained on"
            f"{_in_all(far)}, so the prediction there is doubtful."
        )
    return found.values


def _in_all(positions: Array) -> str:
    return f" ({counted(len(positions), 'such cell')} in all)" if len(positions) > 1 else ""
