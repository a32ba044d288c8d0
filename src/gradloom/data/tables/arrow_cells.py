"""A column of text in Apache Arrow's format, whose kernels parse and group the cells."""

import io
from typing import cast

import numpy as np
from arro3 import compute
from arro3 import core as arrow
from arro3.io import read_csv, write_csv

from gradloom.data.tables.cells import Cells, Words, words_of
from gradloom.dtypes import Array

SWAP_MARKS = bytes.maketrans(b",.", b".,")
_MOST_SHORT_OFFSET = 2**31 - 1


class ArrowCells(Cells):
    """An Arrow array of strings, in which an empty cell may be null.

    Arrow parses only decimal points. If `mark` is a comma, the strings are stored with their commas
    and points swapped, so that numbers with a decimal comma are the ones that parse at full speed.
    """

    def __init__(self, strings: arrow.Array, mark: str = ".") -> None:
        self._strings, self._mark = strings, mark

    def __len__(self) -> int:
        return len(self._strings)

    def take(self, positions: Array) -> "ArrowCells":
        first = int(positions[0]) if len(positions) else 0
        is_run = len(positions) < 2 or (
            positions[-1] - first == len(positions) - 1 and (positions[1:] > positions[:-1]).all()
        )
        if is_run:  # Nearly every table's rows are one run, and a slice copies nothing.
            return ArrowCells(self._strings.slice(first, len(positions)), self._mark)
        indices = arrow.Array.from_numpy(positions.astype(np.int64))
        return ArrowCells(self._strings.take(indices), self._mark)

    def words(self) -> Words:
        if not len(self):
            return words_of([])
        encoded = compute.dictionary_encode(self._strings)
        stored = cast("list[str]", arrow.dictionary_dictionary(encoded).to_pylist())
        spellings = as_written(stored, self._mark)
        codes = to_numpy(arrow.dictionary_indices(encoded), len(spellings), np.intp)
        distinct = list(map(str.strip, spellings))
        if self._strings.null_count:
            distinct.append("")
        if distinct[: len(spellings)] == spellings and distinct.count("") < 2:
            return Words(distinct, codes)
        merged = words_of(distinct)  # Some cells differ only in their outer spaces.
        return Words(merged.distinct, merged.codes[codes])

    def plain_numbers(self, mark: str | None) -> Array:
        if not len(self):
            return np.empty(0)
        strings = self._strings if mark in (None, self._mark) else _swapped(self._strings)
        kind = arrow.DataType.int64() if mark is None else arrow.DataType.float64()
        # The cast gives null for what is no number. It also knows "inf", which is a gap here.
        numbers = to_numpy(strings.cast(kind), np.nan, np.float64)
        numbers[np.isinf(numbers)] = np.nan
        return numbers

    def equal_to(self, word: str) -> Array:
        if word.strip("0123456789+-.,eE") or not word:
            # Only the cells that are no numbers can hold this word, and the others are many.
            others = np.flatnonzero(np.isnan(self.plain_numbers(self._mark)))
            found: Array = others[Cells.equal_to(self.take(others), word)]
            return found
        return super().equal_to(word)


def as_written(stored: list[str], mark: str) -> list[str]:
    """Undoes the swap of commas and points that `ArrowCells` describes."""
    return stored if mark == "." else [s.encode().translate(SWAP_MARKS).decode() for s in stored]


def to_numpy(values: arrow.Array, null: float, dtype: type) -> Array:
    """A new NumPy array, with `null` where the Arrow array has none."""
    if not values.null_count:
        return np.require(values.to_numpy(), dtype, "W")
    is_present = compute.is_not_null(values)
    result: Array = np.full(len(values), null, dtype)
    result[is_present.to_numpy()] = compute.filter(values, is_present).to_numpy()
    return result


def text_schema(columns: int) -> arrow.Schema:
    return arrow.Schema([arrow.Field(str(at), arrow.DataType.string()) for at in range(columns)])


def joined(chunks: arrow.ChunkedArray) -> arrow.Array:
    """One array. Past 2 GB, strings need offsets of 64 bits."""
    if chunks.nbytes > _MOST_SHORT_OFFSET and arrow.DataType.is_string(chunks.type):
        chunks = chunks.cast(arrow.DataType.large_string())
    return chunks.combine_chunks()


def _swapped(strings: arrow.Array) -> arrow.Array:
    """With commas for points and points for commas. arro3 can edit strings only as bytes."""
    lines = io.BytesIO()
    write_csv(arrow.Table.from_arrays([strings], names=[""]), lines, header=False, delimiter="\t")
    swapped = io.BytesIO(lines.getvalue().translate(SWAP_MARKS))
    return joined(read_csv(swapped, text_schema(1), has_header=False, delimiter="\t").read_all()[0])
