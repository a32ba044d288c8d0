"""CSV and its relatives, split into columns by Apache Arrow's reader."""

from collections.abc import Sequence

import numpy as np
from arro3 import core as arrow
from arro3.io import read_csv

from gradloom.data.tables.arrow_cells import ArrowCells, joined, text_schema
from gradloom.data.tables.cells import Cells
from gradloom.data.tables.csv_repair import Block, tidy_blocks
from gradloom.data.tables.grid import Grid, most_cells
from gradloom.dtypes import Array
from gradloom.errors import DataError

_ROWS_AT_ONCE = 4096


class CsvGrid(Grid):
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
        self._columns = _split(blocks, delimiter, width)

    def row(self, row: int) -> list[str]:
        cells = (column[int(row)].as_py() for column in self._columns[: self.widths[row]])
        return [cell.strip() if cell else "" for cell in cells]

    def column(self, column: int, rows: Array) -> Cells:
        return ArrowCells(self._columns[column]).take(rows)


def _split(blocks: Sequence[Block], delimiter: str, width: int) -> list[arrow.Array]:
    schema = text_schema(width)
    chunks: list[list[arrow.Array]] = [[] for _ in range(width)]
    for block in blocks:
        for batch in read_csv(
            arrow.Buffer(block.padded(width, delimiter).data),
            schema,
            has_header=False,
            delimiter=delimiter,
            batch_size=min(len(block.widths), _ROWS_AT_ONCE),
        ):
            for column, chunk in zip(chunks, batch.columns, strict=True):
                column.append(chunk)
    # Each column's chunks are freed as soon as they are joined.
    return [joined(arrow.ChunkedArray(chunks.pop())) for _ in range(width)][::-1]
