"""Rewrites delimited text as people save it into strict CSV (RFC 4180), which Arrow can split.

Arrow needs rows of one width, lets a stray quote swallow the rows after it, and does not take a
number with spaces around it. Titles, totals and hand-typed cells break all three rules.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from gradloom.data.tables.threads import map_slices
from gradloom.dtypes import Array

# Commas come last: they also stand in numbers and sentences, so they lose a tie.
_DELIMITERS = "\t;|,"
_EXCEL_HINT = re.compile(rb'"?sep=([ -~\t])"?[,;\t]*\n', re.IGNORECASE)
_SAMPLE_BYTES = 1 << 18
# A small block's masks stay in the processor's cache. But each block costs an Arrow array for each
# column, so the blocks of a wide table are larger.
_ROWS_IN_BLOCK = 4096
_BLOCK_BYTES = (1 << 19, 1 << 24)  # the least and the most
_NEWLINE, _QUOTE, _SPACE = b'\n" '
_ZERO, _PLUS, _MINUS, _POINT = b"0+-."
_LINE_END = np.array([_NEWLINE], np.uint8)


class Block(NamedTuple):
    """Whole rows of strict CSV, except that their widths may differ."""

    text: Array  # uint8
    row_ends: Array  # the position of each row's \n
    widths: Array  # the number of cells in each row

    def padded(self, width: int, delimiter: str) -> Array:
        """The text with empty cells added, so that every row has `width` of them."""
        places = np.repeat(self.row_ends, width - self.widths)
        return np.insert(self.text, places, ord(delimiter)) if len(places) else self.text

    def has_plain_integers(self, delimiter: str) -> bool:
        """False if any cell may be an integer that is written like 007, +7 or -0."""
        text = np.concatenate([_LINE_END, self.text, _LINE_END])
        before, first, second, third = text[:-3], text[1:-2], text[2:-1], text[3:]
        is_odd = (first == _ZERO) & (second - _ZERO < 10)  # Bytes below "0" wrap around.
        is_odd |= first == _PLUS
        is_odd |= (first == _MINUS) & (second == _ZERO) & (third != _POINT)
        # Line ends, tabs and spaces all come before the quote in ASCII.
        return not (is_odd & ((before == ord(delimiter)) | (before <= _QUOTE))).any()


def find_delimiter(text: bytes) -> str:
    """The one that cuts the most rows into equally many cells."""
    if hint := _EXCEL_HINT.match(text):
        return hint[1].decode()
    sample = text[: text.find(b"\n", _SAMPLE_BYTES) + 1 or len(text)]

    def even_rows(delimiter: str) -> int:
        widths = np.concatenate([block.widths for block in tidy_blocks(sample, delimiter)])
        return max(Counter(widths[widths > 1].tolist()).values(), default=0)

    return max((d for d in _DELIMITERS if ord(d) in sample), key=even_rows, default=",")


def tidy_blocks(text: bytes, delimiter: str) -> list[Block]:
    text = text if text.endswith(b"\n") else text + b"\n"
    has_quotes = _QUOTE in text
    if has_quotes and not _is_strictly_quoted(text, ord(delimiter)):
        text = _requoted(text, delimiter)
    row_bytes = _SAMPLE_BYTES // max(text.count(b"\n", 0, _SAMPLE_BYTES), 1)
    size, start = int(np.clip(_ROWS_IN_BLOCK * row_bytes, *_BLOCK_BYTES)), 0
    pieces: list[tuple[Array, int, bool]] = []
    while start < len(text):
        end = text.find(b"\n", start + size) + 1 or len(text)
        quotes = text.count(b'"', start, end) if has_quotes else 0
        while quotes % 2:  # This line end is inside a cell.
            end, before = text.index(b"\n", end) + 1, end
            quotes += text.count(b'"', before, end)
        pieces.append((np.frombuffer(text, np.uint8)[start:end], ord(delimiter), quotes > 0))
        start = end
    return map_slices(lambda part: _block(*pieces[part.start]), len(pieces), 1)


def _block(text: Array, delimiter: int, has_quotes: bool) -> Block:
    is_row_end, is_delimiter = text == _NEWLINE, text == delimiter
    if has_quotes:
        is_outside = ~np.logical_xor.accumulate(text == _QUOTE)
        is_row_end &= is_outside
        is_delimiter &= is_outside
    if delimiter != _SPACE and len(padding := _padding(text, is_row_end, is_delimiter)):
        text, is_row_end, is_delimiter = (
            np.delete(values, padding) for values in (text, is_row_end, is_delimiter)
        )
    row_ends = np.flatnonzero(is_row_end)
    row_starts = np.append(0, row_ends[:-1] + 1)
    narrowest = np.min_scalar_type((row_ends - row_starts).max())  # is the fastest to count in
    delimiters = np.add.reduceat(is_delimiter.view(np.uint8), row_starts, dtype=narrowest)
    return Block(text, row_ends, delimiters.astype(np.int32) + 1)


def _padding(text: Array, is_row_end: Array, is_delimiter: Array) -> Array:
    """The positions of the spaces at either end of a cell."""
    is_space, is_edge = text == _SPACE, is_row_end | is_delimiter
    if not (is_space[0] or _touch(is_space, is_edge)):  # Most files have spaces only between words.
        return np.zeros(0, np.intp)
    spaces = np.flatnonzero(is_space)
    firsts = spaces[np.diff(spaces, prepend=-2) > 1]  # of each run of spaces
    lasts = spaces[np.diff(spaces, append=len(text) + 1) > 1]
    before, after = firsts - 1, lasts + 1  # Position -1 is the block's last row end.
    is_padding = is_edge[before] | is_edge[after]
    padding: Array = spaces[np.repeat(is_padding, after - firsts)]
    return padding


def _touch(is_one: Array, is_other: Array) -> bool:
    """Whether a byte of one kind stands beside a byte of the other."""
    return bool((is_one[1:] & is_other[:-1]).any() or (is_one[:-1] & is_other[1:]).any())


def _is_strictly_quoted(text: bytes, delimiter: int) -> bool:
    """Whether every quote opens a cell, closes one, or is doubled inside one."""
    values = np.frombuffer(text, np.uint8)
    quotes = np.flatnonzero(values == _QUOTE)
    may_touch = np.isin(np.arange(256), [delimiter, _NEWLINE, _QUOTE])
    before, after = values[quotes[::2] - 1], values[quotes[1::2] + 1]
    return len(before) == len(after) and bool(may_touch[before].all() and may_touch[after].all())


def _requoted(text: bytes, delimiter: str) -> bytes:
    """Only a pair of quotes around a whole cell counts. Others are text, as in `5" nails`."""
    edge, spaces = re.escape(delimiter) + "\n", "" if delimiter == " " else " *+"
    quoted = f'{spaces}("(?:[^"]++|"")*+"){spaces}(?=[{edge}])'
    with_stray_quote = f'([^{edge}"]*+"[^{edge}]*+)'
    cell = re.compile(f"(?<![^{edge}])(?:{quoted}|{with_stray_quote})".encode())
    return cell.sub(lambda match: match[1] or b'"%b"' % match[2].replace(b'"', b'""'), text)
