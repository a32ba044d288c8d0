"""One column's cells, as a file or a data frame holds them.

Everything above works on a column's *distinct* words, or on the few cells that are not plain
numbers. So Python looks at each spelling once, and NumPy or Arrow does the work for each row.
"""

import datetime
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from gradloom.dtypes import Array


class Words(NamedTuple):
    """Row i holds `distinct[codes[i]]`."""

    distinct: list[str]
    codes: Array

    def counts(self, rows: Array | None = None) -> Array:
        codes = self.codes if rows is None else self.codes[rows]
        return np.bincount(codes, minlength=len(self.distinct))


class Cells(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, positions: Array) -> "Cells": ...

    @abstractmethod
    def words(self) -> Words:
        """The cells as text without outer spaces. Typed numbers have a point; dates are ISO."""

    @abstractmethod
    def plain_numbers(self, mark: str | None) -> Array:
        """float64: typed numbers, and perhaps text of bare digits around `mark`. Elsewhere NaN."""

    def equal_to(self, word: str) -> Array:
        """The positions of the cells that hold `word`."""
        distinct, codes = self.words()
        return np.flatnonzero(codes == (distinct.index(word) if word in distinct else -1))

    def texts(self) -> list[str]:
        distinct, codes = self.words()
        return [distinct[code] for code in codes.tolist()]

    def sample(self, size: int = 1000) -> "Cells":
        """Cells from all over the column. Not at even steps, which rows in a cycle would fool."""
        if len(self) <= size:
            return self
        return self.take(_scattered(len(self), size))

    def holds_truths(self) -> bool:
        """Whether these are typed booleans."""
        return False


class NumberCells(Cells):
    """An array of integers or floats."""

    def __init__(self, values: Array) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def take(self, positions: Array) -> Cells:
        return NumberCells(self._values[positions])

    def words(self) -> Words:
        distinct, codes = np.unique(self._values, return_inverse=True)
        return Words([spelled(value) for value in distinct], codes)

    def plain_numbers(self, mark: str | None) -> Array:
        return self._values.astype(np.float64)


class ValueCells(Cells):
    """Python values of any types, as a workbook or a column of objects gives them."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def take(self, positions: Array) -> Cells:
        return ValueCells([self._values[position] for position in positions.tolist()])

    def words(self) -> Words:
        return words_of([spelled(value) for value in self._values])

    def plain_numbers(self, mark: str | None) -> Array:
        typed = [value if _is_number(value) else math.nan for value in self._values]
        return np.array(typed, np.float64)

    def holds_truths(self) -> bool:
        return all(isinstance(v, bool | np.bool_) or not spelled(v) for v in self._values)


def words_of(texts: Sequence[str]) -> Words:
    codes: dict[str, int] = {}
    numbered = [codes.setdefault(text, len(codes)) for text in texts]
    return Words(list(codes), np.array(numbered, np.intp))


def spelled(value: Any) -> str:
    """A typed value as a clean CSV file would have it."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace").strip()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return spelled(value.total_seconds())
    return "" if value is None else str(value)


@functools.lru_cache(maxsize=8)  # Every column of a table asks for the same ones.
def _scattered(length: int, count: int) -> Array:
    golden_steps = np.arange(count) * (math.sqrt(5) - 1) / 2 % 1
    return np.unique((golden_steps * length).astype(np.intp))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | Decimal) and not isinstance(value, bool)
