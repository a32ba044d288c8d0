"""A table as the choice of a split sees it: every column, used or not, beside the target."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.tables.dates import read_dates
from gradloom.data.tables.inference import apparent_type
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import read_numbers
from gradloom.data.tables.spelling import Spelling, name_words
from gradloom.data.tables.terms import Bags
from gradloom.dtypes import Array
from gradloom.errors import DataError

_MOST_CLASSES = 5


class Input(NamedTuple):
    """A column that the model sees: its type, and what it read from the table."""

    type: str
    values: Any


class Survey:
    """Each array has one entry for each row with a target. Columns are read when first needed."""

    def __init__(
        self,
        table: Table,
        target_columns: Sequence[int],
        positions: Array,
        targets: Array,
        inputs: Mapping[int, Input],
        spelling: Spelling,
    ) -> None:
        """`targets` are class ids, or numbers as floats."""
        self.table = copy.copy(table)
        self.table.notes = []  # what is amiss in a column that the model does not see is no news
        self.columns = [at for at in range(len(table.names)) if at not in target_columns]
        self.positions, self.targets, self.inputs = positions, targets, inputs
        self.spelling = spelling
        self._rows = slice(None) if len(positions) == len(table) else positions
        self.type = functools.cache(self._type)
        self.quantities = functools.cache(self._quantities)
        self.codes = functools.cache(self._codes)

    def __len__(self) -> int:
        return len(self.positions)

    def name(self, column: int) -> str:
        """The column's name as lower-case words."""
        return name_words(self.table.header[column])

    @property
    def has_classes(self) -> bool:
        return self.targets.dtype.kind != "f"

    @functools.cached_property
    def goals(self) -> Array:
        """[rows, goals], standardised: the target without outliers, or its commonest classes."""
        if self.has_classes:
            common = np.argsort(-np.bincount(self.targets), kind="stable")[:_MOST_CLASSES]
            goals = (self.targets == common[:, None]).astype(np.float64)
        else:
            goals = self.targets.clip(*np.quantile(self.targets, [0.01, 0.99]))[None]
        for goal in goals:  # Each is contiguous, which NumPy sums many times faster.
            goal -= goal.mean()
            goal /= math.sqrt(np.einsum("i,i", goal, goal) / len(goal)) or 1
        standardised: Array = goals.T
        return standardised

    def some_words(self, column: int) -> list[str]:
        return [
            word for word in self.table.cells(column).sample(100).texts() if self.spelling.key(word)
        ]

    def holds_whole_numbers(self, column: int) -> bool:
        return all(word.removesuffix(".0").isdecimal() for word in self.some_words(column))

    def inputs_of(self, *types: str) -> dict[int, Array]:
        """What the model's columns of these types read. A text is the number of its spelling."""
        chosen = {at: one.values for at, one in self.inputs.items() if one.type in types}
        return {at: (x.codes if isinstance(x, Bags) else x)[self._rows] for at, x in chosen.items()}

    def _type(self, column: int) -> str:
        if column in self.inputs:
            return self.inputs[column].type
        return apparent_type(self.table.cells(column), self.spelling)

    def _quantities(self, column: int) -> Array | None:
        """A column of numbers, or of dates as days, with NaN for a gap. None for any other."""
        if self.type(column) not in ("number", "date"):
            return None
        if column in self.inputs:
            values: Array = self.inputs[column].values
            return values[self._rows]
        read = read_dates if self.type(column) == "date" else read_numbers
        try:
            return read(self.table, column, self.spelling.missing).values[self._rows]
        except DataError:  # the user may have left the column out because it cannot be read
            return None

    def _codes(self, column: int) -> Array:
        """A number from 0 for each value of the column, and -1 for a gap."""
        if (values := self.quantities(column)) is not None:
            return np.where(np.isnan(values), -1, np.unique(values, return_inverse=True)[1])
        distinct, codes = self.table.cells(column).words()
        keys = {"": -1}
        merged = [keys.setdefault(self.spelling.key(word), len(keys) - 1) for word in distinct]
        numbered: Array = np.array(merged)[codes[self._rows]]
        return numbered


def joint_codes(columns: Sequence[Array]) -> Array:
    """A number from 0 for each combination of codes."""
    joint = np.zeros(len(columns[0]), np.int64)
    for codes in columns:
        joint = _ranks(joint * (int(codes.max()) + 2) + codes + 1)
    return joint


def _ranks(codes: Array) -> Array:
    """Renumbers codes from 0 without holes, in order. Counting is faster than sorting."""
    if codes.max() > len(codes):
        return np.unique(codes, return_inverse=True)[1]
    ranks: Array = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    return ranks


def run_count(values: Array) -> int:
    """How many stretches of equal neighbours there are."""
    return int(np.count_nonzero(values[1:] != values[:-1])) + 1


def direction(values: Array) -> float:
    """From 1 where every change from row to row is a rise, to -1 where every one is a fall."""
    steps = np.diff(values[~np.isnan(values)])
    rises, falls = int(np.count_nonzero(steps > 0)), int(np.count_nonzero(steps < 0))
    return (rises - falls) / max(rises + falls, 1)
