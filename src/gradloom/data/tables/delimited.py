"""Splits CSV and its relatives into cells, without making a Python object for each."""

import re
from collections import Counter

import numpy as np

from gradloom.data.tables.cells import Cells
from gradloom.data.tables.grid import Grid
from gradloom.data.tables.parts import in_parts
from gradloom.data.tables.spans import SpanCells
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
        self._text = np.frombuffer(text if text.endswith(b"\n") else text + b"\n", np.uint8)
        self._is_padded = _QUOTE in text  # whether any cell may have spaces or quotes around it
        # Cell i of the whole file lies between boundaries i and i + 1.
        self._boundaries, self.widths = self._split(ord(delimiter))
        self._first_cells = self.widths.cumsum() - self.widths

    def row(self, row: int) -> list[str]:
        cells = self._first_cells[row] + np.arange(self.widths[row])
        return SpanCells(self._text, self._spans, cells).texts()

    def column(self, column: int, rows: Array) -> Cells:
        return SpanCells(
            self._text, lambda some: self._spans(self._first_cells.take(some) + column), rows
        )

    def _spans(self, cells: Array) -> tuple[Array, Array]:
        starts = np.add(self._boundaries.take(cells), 1, dtype=np.intp)
        ends = self._boundaries[1:].take(cells).astype(np.intp)
        if self._is_padded:
            self._trim(starts, ends)
        return starts, ends

    def _trim(self, starts: Array, ends: Array) -> None:
        """Take spaces, and then a pair of quotes, off each cell."""
        first, last = self._text.take(starts), self._text.take(ends - 1)
        for edges, outermost, step, offset in ((starts, first, 1, 0), (ends, last, -1, -1)):
            spaced = np.flatnonzero(outermost == _SPACE)
            while len(spaced := spaced[starts[spaced] < ends[spaced]]):
                edges[spaced] += step
                outermost[spaced] = self._text[edges[spaced] + offset]
                spaced = spaced[outermost[spaced] == _SPACE]
        if (is_quoted := first == _QUOTE).any():
            is_quoted &= (last == _QUOTE) & (ends - starts >= 2)
            starts += is_quoted
            ends -= is_quoted

    def _split(self, delimiter: int) -> tuple[Array, Array]:
        """The positions of the delimiters and line ends outside quotes, and each row's width."""
        quotes = self._enclosing_quotes(delimiter) if self._is_padded else None

        def is_boundary(part: slice) -> Array:
            found: Array = (self._text[part] == delimiter) | (self._text[part] == _NEWLINE)
            if quotes is not None:
                # The quotes cut the part into stretches, of which every other one is inside.
                before, after = np.searchsorted(quotes, [part.start, part.stop])
                lengths = np.diff(quotes[before:after], prepend=part.start, append=part.stop)
                found &= np.repeat(np.arange(before, after + 1) % 2 == 0, lengths)
            return found

        def count(part: slice) -> int:
            found = is_boundary(part)
            if not self._is_padded and self._has_padding(part.start, found):
                self._is_padded = True
            return int(np.count_nonzero(found))

        # Counting first costs less than the memory of a second copy.
        firsts = np.cumsum([1, *in_parts(count, len(self._text), _BYTES_IN_CACHE)])
        boundaries = np.empty(firsts[-1], np.int32 if len(self._text) <= INT32_MAX else np.int64)
        boundaries[0] = -1

        def record(part: slice) -> Array:
            """Gives the numbers of the boundaries that end a row."""
            found, first = np.flatnonzero(is_boundary(part)), firsts[part.start // _BYTES_IN_CACHE]
            np.add(found, part.start, out=boundaries[first : first + len(found)], casting="unsafe")
            row_ends: Array = np.flatnonzero(self._text[part].take(found) == _NEWLINE) + first
            return row_ends

        row_ends = np.concatenate(in_parts(record, len(self._text), _BYTES_IN_CACHE))
        return boundaries, np.diff(row_ends, prepend=0)

    def _has_padding(self, start: int, is_boundary: Array) -> bool:
        """Whether a space stands beside one of the boundaries of the part from `start`."""
        is_space = self._text[start : start + len(is_boundary) + 1] == _SPACE
        return bool(
            (self._text[max(start - 1, 0)] == _SPACE and (start == 0 or is_boundary[0]))
            or (is_space[1:] & is_boundary[: len(is_space) - 1]).any()
            or (is_space[: len(is_boundary) - 1] & is_boundary[1:]).any()
        )

    def _enclosing_quotes(self, delimiter: int) -> Array:
        """The positions of the quotes that open and close, in turn."""
        quotes = np.flatnonzero(self._text == _QUOTE)
        may_touch = np.isin(np.arange(256), [delimiter, _NEWLINE, _QUOTE])
        before, after = self._text[quotes[::2] - 1], self._text[quotes[1::2] + 1]
        if len(before) == len(after) and may_touch[before].all() and may_touch[after].all():
            return quotes
        # Some are plain text, as in 5" nails. Only a pair around a whole cell counts.
        edge = re.escape(bytes([delimiter])) + b"\n"
        quoted_cell = re.compile(rb'(?<![^%b]) *+(")(?:[^"]++|"")*+(") *(?=[%b])' % (edge, edge))
        found = quoted_cell.finditer(self._text.data)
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
