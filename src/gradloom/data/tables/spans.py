"""Cells that stay where they are in a file's bytes, and are parsed by NumPy, many at a time."""

import contextlib

import numpy as np

from gradloom.data.tables.cells import Cells, Words, words_of
from gradloom.dtypes import Array

WIDEST = 64  # bytes of a cell that NumPy handles; the text is followed by as many spare ones
_WIDEST_NUMBER = 32
_ROWS_IN_CACHE = 1 << 14
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_POWERS_OF_TEN = np.array([float(10**power) for power in range(256)])
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class SpanCells(Cells):
    """Cell i is `text[starts[i]:ends[i]]`, in UTF-8, with any quotes inside it still doubled."""

    def __init__(self, text: bytes, starts: Array, ends: Array) -> None:
        self._text, self._starts, self._ends = text, starts, ends

    def __len__(self) -> int:
        return len(self._starts)

    def take(self, positions: Array) -> Cells:
        return SpanCells(self._text, self._starts[positions], self._ends[positions])

    def equal_to(self, word: str) -> Array:
        wanted = word.replace('"', '""').encode()
        positions = np.flatnonzero(self._ends - self._starts == len(wanted))
        text = np.frombuffer(self._text, np.uint8)
        for place, byte in enumerate(wanted):
            positions = positions[text[self._starts[positions] + place] == byte]
        return positions

    def words(self) -> Words:
        lengths = self._ends - self._starts
        if len(self) and lengths.max() <= WIDEST:
            pieces = self._pieces(self._starts, lengths)
            hashes = pieces[0]
            for piece in pieces[1:]:
                hashes = (hashes ^ hashes >> np.uint64(29)) * _HASH_FACTOR + piece
            ordered = np.sort(hashes)
            distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
            codes = np.searchsorted(distinct, hashes)
            examples = np.empty(len(distinct), np.intp)
            examples[codes] = np.arange(len(self))
            # Two cells may share a hash. Then the slow way below is taken.
            if all(np.array_equal(piece[examples][codes], piece) for piece in pieces[1:]):
                words = words_of(self._decoded(examples))
                return Words(words.distinct, words.codes[codes])
        return words_of(self._decoded(np.arange(len(self))))

    def plain_numbers(self, mark: str | None) -> Array:
        numbers = np.empty(len(self))
        for start in range(0, len(self), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            lengths = self._ends[rows] - self._starts[rows]
            lengths[lengths > _WIDEST_NUMBER] = 0
            pieces = self._pieces(self._starts[rows], lengths)
            numbers[rows] = _parse(np.stack(pieces, 1).view(np.uint8), lengths, mark)
        return numbers

    def _pieces(self, starts: Array, lengths: Array) -> list[Array]:
        """The cells' bytes, eight to an integer, with zeros after each cell's end."""
        at_every_byte = np.ndarray((len(self._text) - 7,), "<u8", self._text, strides=(1,))
        return [
            at_every_byte[starts + place] & _FIRST_BYTES.take(lengths - place, mode="clip")
            for place in range(0, max(int(lengths.max()), 1), 8)
        ]

    def _decoded(self, positions: Array) -> list[str]:
        spans = zip(self._starts[positions].tolist(), self._ends[positions].tolist(), strict=True)
        return [self._text[start:end].decode().replace('""', '"').strip() for start, end in spans]


def _parse(cells: Array, lengths: Array, mark: str | None) -> Array:
    """Bytes [rows, width] as numbers: a sign, digits with one `mark`, and an exponent. Or NaN."""
    places = np.ascontiguousarray(cells[:, : max(int(lengths.max()), 1)].T)  # [width, rows]
    digits = places - np.uint8(ord("0"))
    is_digit = digits < 10
    is_mark = places == ord(mark) if mark else np.zeros_like(is_digit)
    is_negative = places[0] == ord("-")

    numbers = np.zeros(len(cells))
    for factor, digit in zip(is_digit * np.uint8(9) + np.uint8(1), digits * is_digit, strict=True):
        numbers *= factor
        numbers += digit
    marks, digit_count = is_mark.sum(0, np.uint8), is_digit.sum(0, np.uint8)
    up_to_mark = (is_mark * np.arange(1, len(places) + 1, dtype=np.uint8)[:, None]).max(0)
    numbers /= _POWERS_OF_TEN[(lengths - up_to_mark) * (marks > 0)]
    numbers *= 1 - 2 * is_negative.view(np.int8)

    others = lengths - digit_count - marks - is_negative
    is_plain = (others == 0) & (marks <= 1) & (digit_count > 0)
    if not is_plain.all():
        numbers[~is_plain] = np.nan
        if mark == ".":
            _parse_exponents(cells, np.flatnonzero((others > 0) & (digit_count > 1)), numbers)
    return numbers


def _parse_exponents(cells: Array, rows: Array, numbers: Array) -> None:
    """NumPy's own conversion is several times slower, and refuses all if one cell is no number."""
    rows = rows[((cells[rows] | 0x20) == ord("e")).any(1)]
    with contextlib.suppress(ValueError), np.errstate(over="ignore"):
        numbers[rows] = cells[rows].view(f"S{cells.shape[1]}")[:, 0].astype(np.float64)
