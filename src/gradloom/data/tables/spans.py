"""Cells that stay where they are in a file's bytes, and are parsed by NumPy, many at a time."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from gradloom.data.tables.cells import Cells, Words
from gradloom.dtypes import Array

_WIDEST_WORD = 64  # bytes of a cell that NumPy handles
_WIDEST_NUMBER = 32
_WIDEST_BYTE_BY_BYTE = 4  # NumPy fetches so many single bytes sooner than one unaligned word
_ROWS_IN_CACHE = 1 << 14
_ROWS_GROUPED = 1 << 17  # Python sees each word once for so many rows
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_POWERS_OF_TEN = np.array([float(10**power) for power in range(256)])
_MAY_BEGIN_SPACE = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3])  # in UTF-8
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


# Rows -> where the cell of each starts and ends.
Spans: TypeAlias = Callable[[Array], tuple[Array, Array]]


class SpanCells(Cells):
    """Stretches of UTF-8 `text`, in which any quotes are still doubled."""

    def __init__(self, text: Array, spans: Spans, rows: Array) -> None:
        self._text, self._spans, self._rows = text, spans, rows

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, positions: Array) -> Cells:
        return SpanCells(self._text, self._spans, self._rows[positions])

    def equal_to(self, word: str) -> Array:
        starts, ends = self._spans(self._rows)
        if not word:
            is_empty = starts == ends
            maybe = np.flatnonzero(~is_empty & _MAY_BEGIN_SPACE[self._text.take(starts)])
            is_empty[maybe] = [not text for text in self._decoded(starts[maybe], ends[maybe])]
            return np.flatnonzero(is_empty)
        wanted = word.replace('"', '""').encode()
        positions = np.flatnonzero(ends - starts == len(wanted))
        for place, byte in enumerate(wanted):
            positions = positions[self._text[starts[positions] + place] == byte]
        return positions

    def words(self) -> Words:
        numbering: dict[str, int] = {}
        codes = np.empty(len(self), np.intp)
        for part, starts, ends in self._parts(_ROWS_GROUPED):
            examples, kinds = self._group(starts, ends - starts)
            texts = self._decoded(starts[examples], ends[examples])
            numbers = [numbering.setdefault(text, len(numbering)) for text in texts]
            codes[part] = np.array(numbers)[kinds]
        return Words(list(numbering), codes)

    def plain_numbers(self, mark: str | None) -> Array:
        numbers = np.empty(len(self))
        for part, starts, ends in self._parts(_ROWS_IN_CACHE):
            lengths = ends - starts
            lengths[lengths > _WIDEST_NUMBER] = 0
            numbers[part] = _parse(self._bytes(starts, lengths), lengths.astype(np.uint8), mark)
        return numbers

    def _bytes(self, starts: Array, lengths: Array) -> Array:
        """[cells, width], with zeros after each cell's end."""
        width = max(int(lengths.max()), 1)
        if width > _WIDEST_BYTE_BY_BYTE:
            return np.stack(self._pieces(starts, lengths), 1).view(np.uint8)
        places = range(width)
        rows = [self._text[at:].take(starts, mode="clip") * (lengths > at) for at in places]
        return np.stack(rows).T

    def _parts(self, size: int) -> Iterator[tuple[slice, Array, Array]]:
        for start in range(0, len(self), size):
            part = slice(start, start + size)
            yield part, *self._spans(self._rows[part])

    def _group(self, starts: Array, lengths: Array) -> tuple[Array, Array]:
        """One cell of each kind, and each cell's kind. At worst, every cell is its own."""
        if lengths.max() <= _WIDEST_WORD:
            pieces = self._pieces(starts, lengths)
            hashes = pieces[0]
            for piece in pieces[1:]:
                hashes = (hashes ^ hashes >> np.uint64(29)) * _HASH_FACTOR + piece
            order = np.argsort(hashes)
            is_new = np.append(True, np.diff(hashes[order]) != 0)
            examples, kinds = order[is_new], np.empty_like(order)
            kinds[order] = is_new.cumsum() - 1
            if all(np.array_equal(piece[examples][kinds], piece) for piece in pieces):
                return examples, kinds
        return np.arange(len(starts)), np.arange(len(starts))

    def _pieces(self, starts: Array, lengths: Array) -> list[Array]:
        """The cells' bytes, eight to an integer, with zeros after each cell's end."""
        text = self._text if len(self._text) >= 8 else np.resize(self._text, 8)
        at_every_byte = np.ndarray((len(text) - 7,), "<u8", text, strides=(1,))
        last, pieces = len(text) - 8, []
        for place in range(0, max(int(lengths.max()), 1), 8):
            places = starts + place if place else starts
            if places.max() <= last:
                piece = at_every_byte[places]
            else:  # at the end of the text, read from further back and shift
                overshoot = (places - last).clip(0, 7).astype(np.uint64)
                piece = at_every_byte[np.minimum(places, last)] >> overshoot * np.uint64(8)
            piece &= _FIRST_BYTES.take(lengths - place, mode="clip")
            pieces.append(piece)
        return pieces

    def _decoded(self, starts: Array, ends: Array) -> list[str]:
        text, spans = self._text.data, zip(starts.tolist(), ends.tolist(), strict=True)
        return [str(text[start:end], "utf-8").replace('""', '"').strip() for start, end in spans]


def _parse(cells: Array, lengths: Array, mark: str | None) -> Array:
    """Bytes [rows, width] as numbers: a sign, digits with one `mark`, and an exponent. Or NaN."""
    width = 1 << max(int(lengths.max()) - 1, 0).bit_length()
    places = np.zeros((width, len(cells)), np.uint8)
    places[: cells.shape[1]] = cells[:, :width].T
    digits = places - np.uint8(ord("0"))
    is_digit = (digits < 10).view(np.uint8)
    is_mark = (places == ord(mark or "\xff")).view(np.uint8)  # that byte is never in UTF-8
    is_negative = (places[0] == ord("-")).view(np.uint8)

    numbers = _join_digits(digits * is_digit, is_digit * np.uint8(9) + np.uint8(1))
    marks, digit_count = is_mark.sum(0, np.uint8), is_digit.sum(0, np.uint8)
    if marks.any():
        up_to_mark = (is_mark * np.arange(1, width + 1, dtype=np.uint8)[:, None]).max(0)
        numbers /= _POWERS_OF_TEN.take((lengths - up_to_mark) * marks)
    if is_negative.any():
        numbers *= 1 - 2 * is_negative.view(np.int8)

    others = lengths - digit_count - marks - is_negative
    is_plain = (others == 0) & (marks <= 1) & (digit_count > 0)
    if not is_plain.all():
        numbers[~is_plain] = np.nan
        if mark == ".":
            _parse_exponents(cells, np.flatnonzero((others > 0) & (digit_count > 1)), numbers)
    return numbers


def _join_digits(values: Array, factors: Array) -> Array:
    """[places, rows] to [rows]. A digit's factor is 10; anything else has 1, and the value 0.

    Neighbours are joined in pairs, in the narrowest type that holds the result.
    """
    for kind in (np.uint8, np.uint16, np.uint32, np.float64, np.float64):
        if len(values) > 1:
            values, factors = values.astype(kind, copy=False), factors.astype(kind, copy=False)
            values = values[::2] * factors[1::2] + values[1::2]
            factors = factors[::2] * factors[1::2]
    return np.asarray(values[0], np.float64)


def _parse_exponents(cells: Array, rows: Array, numbers: Array) -> None:
    """NumPy's own conversion is several times slower, and refuses all if one cell is no number."""
    rows = rows[((cells[rows] | 0x20) == ord("e")).any(1)]
    with contextlib.suppress(ValueError), np.errstate(over="ignore"):
        texts = np.ascontiguousarray(cells[rows]).view(f"S{cells.shape[1]}")
        numbers[rows] = texts[:, 0].astype(np.float64)
