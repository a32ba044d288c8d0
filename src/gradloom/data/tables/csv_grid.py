"""CSV and its relatives, split into columns by Apache Arrow's reader."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np
from arro3 import core as arrow
from arro3.io import read_csv

from gradloom.data.tables.arrow_cells import SWAP_MARKS, ArrowCells, csv_schema
from gradloom.data.tables.cells import Cells
from gradloom.data.tables.csv_repair import Block, tidy_blocks
from gradloom.data.tables.grid import Grid, most_cells
from gradloom.dtypes import Array
from gradloom.errors import DataError

_SAMPLE_BYTES = 1 << 16
_BLOCKS_JOINED = 16
_WORTHWHILE_SHARE = 0.25  # of columns with integers, which repays the check of how they are written
_MOST_BYTES_KEPT = 30 << 20


class CsvGrid(Grid):
    delimiter: str

    def __init__(self, name: str, text: bytes, delimiter: str) -> None:
        """`text` is UTF-8, and its lines end with \\n."""
        self.name, self.delimiter = name, delimiter
        _keep_freed_memory()
        blocks = tidy_blocks(text, delimiter)
        self.widths = np.concatenate([block.widths for block in blocks])
        # Arrow skips empty lines, which would change the rows' numbers. With two cells, none is.
        width = max(int(self.widths.max()), 2)
        if width * len(self.widths) > most_cells(len(text)):
            raise DataError(
                f"Row {self.widths.argmax() + 1} of {name} has {width:,} cells, far more than the "
                "other rows. Mend the row, or remove it."
            )
        self._mark = _commoner_mark(text, delimiter)
        batches = self._batches(blocks, width)
        self._columns = [ArrowCells(chunks, self._mark) for chunks in zip(*batches, strict=True)]

    def row(self, row: int) -> list[str]:
        return [column.text_at(int(row)) for column in self._columns[: self.widths[row]]]

    def column(self, column: int, rows: Array) -> Cells:
        return self._columns[column].take(rows)

    def _batches(self, blocks: list[Block], width: int) -> Iterator[list[arrow.Array]]:
        """One chunk of each column for every few blocks.

        Arrow reads an integer faster than it makes a string. So a column is read as integers for
        as long as it holds nothing else, and wherever they tell how each cell was written.
        """
        first = self._split(blocks[:1], csv_schema(width))
        yield first
        if len(blocks) == 1:
            return
        below_header = len(blocks[0].widths) // 2
        integers = {at for at in range(width) if _are_integers(first[at].slice(below_header))}
        for start in range(1, len(blocks), _BLOCKS_JOINED):
            some, chunks = blocks[start : start + _BLOCKS_JOINED], None
            are_many = len(integers) >= _WORTHWHILE_SHARE * width
            may_try = are_many and all(block.has_plain_integers(self.delimiter) for block in some)
            if may_try:
                with contextlib.suppress(Exception):  # arro3 has no narrower type for a bad cell
                    chunks = self._split(some, csv_schema(width, integers))
            if chunks is None:
                chunks = self._split(some, csv_schema(width))
                if may_try:
                    integers = {at for at in integers if _are_integers(chunks[at])}
            yield chunks

    def _split(self, blocks: Sequence[Block], schema: arrow.Schema) -> list[arrow.Array]:
        batches: list[arrow.RecordBatch] = []
        for block in blocks:
            text = block.padded(len(schema), self.delimiter).tobytes()
            batches += read_csv(
                text if self._mark == "." else text.translate(SWAP_MARKS),
                schema,
                has_header=False,
                delimiter=self.delimiter,
                batch_size=len(block.widths),
            )
        # Joining copies the cells, and frees their many small buffers for the next blocks to reuse.
        return [column.combine_chunks() for column in arrow.Table.from_batches(batches).columns]


def _keep_freed_memory() -> None:
    """Saves a page fault for each page of every temporary array, up to a sixth of the time.

    glibc gives freed memory back to the system until it has seen a larger block freed, of at most
    32 MB (M_MMAP_THRESHOLD in `man mallopt`). This block is never touched, so it costs nothing.
    """
    np.empty(_MOST_BYTES_KEPT, np.uint8)


def _are_integers(strings: arrow.Array) -> bool:
    """Whether every cell is empty or fits 32 bits. The cast gives null for any other."""
    return strings.cast(arrow.DataType.int32()).null_count == strings.null_count


def _commoner_mark(text: bytes, delimiter: str) -> str:
    """This only chooses which numbers parse faster. numbers.py decides what a column means."""
    if delimiter in ".,":
        return "."
    marks = re.findall(rb"\d([.,])\d", text[:_SAMPLE_BYTES])
    return "," if marks.count(b",") > marks.count(b".") else "."
