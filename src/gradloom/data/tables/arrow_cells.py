"""A column of text in Apache Arrow's format, whose kernels parse and group the cells."""

import bisect
import io
import itertools
from collections.abc import Container, Sequence
from typing import cast

import numpy as np
from arro3 import compute
from arro3 import core as arrow
from arro3.io import read_csv, write_csv

from gradloom.data.tables.cells import Cells, Words, words_of
from gradloom.dtypes import Array

SWAP_MARKS = bytes.maketrans(b",.", b".,")
_MOST_SHORT_OFFSET = 2**31 - 1
_FEWEST_IN_CHUNK = 1000  # cells, below which a call for each chunk costs more than joining them


class ArrowCells(Cells):
    """Arrow arrays of strings, one after another, in which an empty cell may be null.

    A chunk may hold integers in place of strings, if each cell was written as `str` writes it.

    Arrow parses only decimal points. If `mark` is a comma, the strings are stored with their commas
    and points swapped, so that numbers with a decimal comma are the ones that parse at full speed.
    """

    def __init__(self, chunks: Sequence[arrow.Array], mark: str = ".") -> None:
        self._chunks, self._mark = chunks, mark
        self._starts = list(itertools.accumulate(map(len, chunks), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def text_at(self, position: int) -> str:
        at = bisect.bisect(self._starts, position) - 1
        cell = self._chunks[at][position - self._starts[at]].as_py()
        return "" if cell is None else _as_written([str(cell).strip()], self._mark)[0]

    def take(self, positions: Array) -> "ArrowCells":
        if not (positions[1:] > positions[:-1]).all():
            rising, places = np.unique(positions, return_inverse=True)
            strings = _as_strings(self.take(rising)._chunks)
            return ArrowCells([strings.take(arrow.Array.from_numpy(places))], self._mark)
        cuts = np.searchsorted(positions, self._starts).tolist()
        # Nearly every table's rows are one run, and a slice copies nothing.
        is_run = not len(positions) or positions[-1] - positions[0] == len(positions) - 1
        parts = []
        for at, chunk in enumerate(self._chunks):
            if len(share := positions[cuts[at] : cuts[at + 1]]):
                if is_run:
                    parts.append(chunk.slice(int(share[0]) - self._starts[at], len(share)))
                else:
                    parts.append(chunk.take(arrow.Array.from_numpy(share - self._starts[at])))
        is_scattered = len(parts) > 1 and len(positions) < _FEWEST_IN_CHUNK * len(parts)
        return ArrowCells([_as_strings(parts)] if is_scattered else parts, self._mark)

    def words(self) -> Words:
        if not len(self):
            return words_of([])
        strings = _as_strings(self._chunks)
        encoded = compute.dictionary_encode(strings)
        stored = cast("list[str]", arrow.dictionary_dictionary(encoded).to_pylist())
        spellings = _as_written(stored, self._mark)
        codes = to_numpy(arrow.dictionary_indices(encoded), len(spellings), np.intp)
        distinct = list(map(str.strip, spellings))
        if strings.null_count:
            distinct.append("")
        if distinct[: len(spellings)] == spellings and distinct.count("") < 2:
            return Words(distinct, codes)
        merged = words_of(distinct)  # Some cells differ only in their outer spaces.
        return Words(merged.distinct, merged.codes[codes])

    def plain_numbers(self, mark: str | None) -> Array:
        kind = arrow.DataType.int64() if mark is None else arrow.DataType.float64()
        numbers = np.empty(len(self))
        for chunk, start in zip(self._chunks, self._starts, strict=False):
            part = numbers[start : start + len(chunk)]
            if _holds_integers(chunk):
                part[:] = to_numpy(chunk, np.nan, np.float64)
            elif len(chunk):
                strings = chunk if mark in (None, self._mark) else _swapped(chunk)
                # The cast gives null for what is no number. It knows "inf", which is a gap here.
                part[:] = to_numpy(strings.cast(kind), np.nan, np.float64)
                part[np.isinf(part)] = np.nan
        return numbers

    def equal_to(self, word: str) -> Array:
        if word.strip("0123456789+-.,eE") or not word:
            # Only the cells that are no numbers can hold this word, and the others are many.
            others = np.flatnonzero(np.isnan(self.plain_numbers(self._mark)))
            found: Array = others[Cells.equal_to(self.take(others), word)]
            return found
        return super().equal_to(word)


def _as_written(stored: list[str], mark: str) -> list[str]:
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


def csv_schema(width: int, integer_columns: Container[int] = ()) -> arrow.Schema:
    string, integer = arrow.DataType.string(), arrow.DataType.int32()
    kinds = (integer if at in integer_columns else string for at in range(width))
    return arrow.Schema([arrow.Field(str(at), kind) for at, kind in enumerate(kinds)])


def joined(chunks: arrow.ChunkedArray) -> arrow.Array:
    """One array. Past 2 GB, strings need offsets of 64 bits."""
    if chunks.num_chunks == 1:
        return chunks.chunk(0)
    if chunks.nbytes > _MOST_SHORT_OFFSET and arrow.DataType.is_string(chunks.type):
        chunks = chunks.cast(arrow.DataType.large_string())
    return chunks.combine_chunks()


def _holds_integers(chunk: arrow.Array) -> bool:
    return arrow.DataType.is_integer(chunk.type)


def _as_strings(chunks: Sequence[arrow.Array]) -> arrow.Array:
    string = arrow.DataType.string()
    return joined(arrow.ChunkedArray([x.cast(string) if _holds_integers(x) else x for x in chunks]))


def _swapped(strings: arrow.Array) -> arrow.Array:
    """With commas for points and points for commas. arro3 can edit strings only as bytes."""
    lines = io.BytesIO()
    write_csv(arrow.Table.from_arrays([strings], names=[""]), lines, header=False, delimiter="\t")
    swapped = io.BytesIO(lines.getvalue().translate(SWAP_MARKS))
    return joined(read_csv(swapped, csv_schema(1), has_header=False, delimiter="\t").read_all()[0])
