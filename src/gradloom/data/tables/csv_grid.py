"""CSV and its relatives, split into columns by Apache Arrow's reader."""

import functools
import re

import numpy as np
from arro3 import core as arrow
from arro3.io import read_csv

from gradloom.data.tables.arrow_cells import SWAP_MARKS, ArrowCells, as_written, joined, text_schema
from gradloom.data.tables.cells import Cells
from gradloom.data.tables.csv_repair import Block, tidy_blocks
from gradloom.data.tables.grid import Grid, most_cells
from gradloom.dtypes import Array
from gradloom.errors import DataError

_SAMPLE_BYTES = 1 << 16
_BLOCKS_JOINED = 16


class CsvGrid(Grid):
    delimiter: str

    def __init__(self, name: str, text: bytes, delimiter: str) -> None:
        """`text` is UTF-8, and its lines end with \\n."""
        self.name, self.delimiter = name, delimiter
        blocks = list(tidy_blocks(text, delimiter))
        self.widths = np.concatenate([block.widths for block in blocks])
        # Arrow skips empty lines, which would change the rows' numbers. With two cells, none is.
        width = max(int(self.widths.max()), 2)
        if width * len(self.widths) > most_cells(len(text)):
            raise DataError(
                f"Row {self.widths.argmax() + 1} of {name} has {width:,} cells, far more than the "
                "other rows. Mend the row, or remove it."
            )
        self._mark = _commoner_mark(text, delimiter)
        schema = text_schema(width)
        # Joining copies the cells. Done a few batches at a time, it frees their many small buffers
        # for the next batches to reuse.
        self._chunks: list[list[arrow.Array]] = [[] for _ in range(width)]
        for start in range(0, len(blocks), _BLOCKS_JOINED):
            batches = [self._split(b, schema) for b in blocks[start : start + _BLOCKS_JOINED]]
            columns = arrow.Table.from_batches(batches).columns
            for chunks, column in zip(self._chunks, columns, strict=True):
                chunks.append(column.combine_chunks())

    @functools.cached_property
    def _columns(self) -> list[arrow.Array]:
        """The last join waits until the caller has let go of the text."""
        columns = []
        for chunks in self._chunks:
            columns.append(joined(arrow.ChunkedArray(chunks)))
            chunks.clear()
        return columns

    def row(self, row: int) -> list[str]:
        cells = (column[int(row)].as_py() for column in self._columns[: self.widths[row]])
        return as_written([cell.strip() if cell else "" for cell in cells], self._mark)

    def column(self, column: int, rows: Array) -> Cells:
        return ArrowCells(self._columns[column], self._mark).take(rows)

    def _split(self, block: Block, schema: arrow.Schema) -> arrow.RecordBatch:
        text = block.padded(len(schema), self.delimiter).tobytes()
        (batch,) = read_csv(
            text if self._mark == "." else text.translate(SWAP_MARKS),
            schema,
            has_header=False,
            delimiter=self.delimiter,
            batch_size=len(block.widths),
        )
        return batch


def _commoner_mark(text: bytes, delimiter: str) -> str:
    """This only chooses which numbers parse faster. numbers.py decides what a column means."""
    if delimiter in ".,":
        return "."
    marks = re.findall(rb"\d([.,])\d", text[:_SAMPLE_BYTES])
    return "," if marks.count(b",") > marks.count(b".") else "."
