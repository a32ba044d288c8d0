"""Splits CSV and its relatives into cells, without making a Python object for each."""

import re
from collections import Counter

import numpy as np

from gradloom.data.tables.cells import Cells
from gradloom.data.tables.grid import Grid
from gradloom.data.tables.spans import WIDEST, SpanCells
from gradloom.dtypes import INT32_MAX, Array

# Commas come last: they also stand in numbers and sentences, so they lose a tie.
_DELIMITERS = "\t;|,"
_EXCEL_HINT = re.compile(rb'"?sep=([ -~\t])"?[,;\t]*\n', re.IGNORECASE)
_SAMPLE_BYTES = 1 << 18
_BYTES_IN_CACHE = 1 << 19
_NEWLINE, _QUOTE, _SPACE = b'\n" '


class DelimitedGrid(Grid):
    def __init__(self, name: str, text: bytes, delimiter: str) -> None:
        """`text` is UTF-8, and its lines end with \\n."""
        self.name, self.delimiter = name, delimiter
        self._text = text + (b"" if text.endswith(b"\n") else b"\n") + bytes(WIDEST)
        self._bytes = np.frombuffer(self._text, np.uint8)
        self._has_quotes, self._has_spaces = _QUOTE in text, _SPACE in text
        # Cell i of the whole file lies between boundaries i and i + 1.
        self._boundaries = self._find_boundaries(ord(delimiter))
        row_ends = np.flatnonzero(self._bytes[self._boundaries[1:]] == _NEWLINE) + 1
        self._first_cells = np.append(0, row_ends[:-1])
        self.widths = row_ends - self._first_cells

    def row(self, row: int) -> list[str]:
        return self._cells(self._first_cells[row] + np.arange(self.widths[row])).texts()

    def column(self, column: int, rows: Array) -> Cells:
        return self._cells(self._first_cells[rows] + column)

    def _cells(self, numbers: Array) -> Cells:
        starts, ends = self._boundaries[numbers] + 1, self._boundaries[1:][numbers]
        if self._has_spaces or self._has_quotes:
            self._trim(starts, ends)
        return SpanCells(self._text, starts, ends)

    def _trim(self, starts: Array, ends: Array) -> None:
        """Take spaces, and then a pair of quotes, off each cell."""
        first, last = self._bytes[starts], self._bytes[ends - 1]
        for edges, outermost, step, offset in ((starts, first, 1, 0), (ends, last, -1, -1)):
            spaced = np.flatnonzero(outermost == _SPACE)
            while len(spaced := spaced[starts[spaced] < ends[spaced]]):
                edges[spaced] += step
                outermost[spaced] = self._bytes[edges[spaced] + offset]
                spaced = spaced[outermost[spaced] == _SPACE]
        is_quoted = (first == _QUOTE) & (last == _QUOTE) & (ends - starts >= 2)
        starts += is_quoted
        ends -= is_quoted

    def _find_boundaries(self, delimiter: int) -> Array:
        quotes = self._enclosing_quotes(delimiter) if self._has_quotes else None
        kind = np.int32 if len(self._bytes) <= INT32_MAX else np.int64
        parts = [np.array([-1], kind)]
        for start in range(0, len(self._bytes), _BYTES_IN_CACHE):
            part = self._bytes[start : start + _BYTES_IN_CACHE]
            is_boundary = (part == delimiter) | (part == _NEWLINE)
            if quotes is not None:
                # The quotes cut the part into stretches, of which every other one is inside.
                before, after = np.searchsorted(quotes, [start, start + len(part)])
                lengths = np.diff(quotes[before:after], prepend=start, append=start + len(part))
                is_boundary &= np.repeat(np.arange(before, after + 1) % 2 == 0, lengths)
            parts.append((np.flatnonzero(is_boundary) + start).astype(kind))
        return np.concatenate(parts)

    def _enclosing_quotes(self, delimiter: int) -> Array:
        """The positions of the quotes that open and close, in turn."""
        quotes = np.flatnonzero(self._bytes == _QUOTE)
        may_touch = np.isin(np.arange(256), [delimiter, _NEWLINE, _QUOTE, 0])
        before, after = self._bytes[quotes[::2] - 1], self._bytes[quotes[1::2] + 1]
        if len(before) == len(after) and may_touch[before].all() and may_touch[after].all():
            return quotes
        # Some are plain text, as in 5" nails. Only a pair around a whole cell counts.
        edge = re.escape(bytes([delimiter])) + b"\n"
        quoted_cell = re.compile(rb'(?<![^%b]) *+(")(?:[^"]++|"")*+(") *(?=[%b])' % (edge, edge))
        found = quoted_cell.finditer(self._text)
        return np.array([match.start(quote) for match in found for quote in (1, 2)], np.intp)


def find_delimiter(text: bytes) -> str:
    """The one that cuts the most rows into equally many cells."""
    if hint := _EXCEL_HINT.match(text):
        return hint[1].decode()
    sample = text[: text.find(b"\n", _SAMPLE_BYTES) + 1 or len(text)]

    def even_rows(delimiter: str) -> int:
        widths = DelimitedGrid("", sample, delimiter).widths
        return max(Counter(widths[widths > 1].tolist()).values(), default=0)

    return max((d for d in _DELIMITERS if ord(d) in sample), key=even_rows, default=",")
