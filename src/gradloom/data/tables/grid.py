"""All the rows of a file or a sheet, before it is known which of them are the table."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gradloom.data.tables.cells import Cells, ValueCells, spelled
from gradloom.dtypes import Array


class Grid(ABC):
    """Rows count from 0 here, and from 1 in whatever a user sees."""

    name: str
    widths: Array  # the number of cells in each row
    delimiter: str | None = None

    @abstractmethod
    def row(self, row: int) -> list[str]:
        """One row's cells as text without outer spaces."""

    @abstractmethod
    def column(self, column: int, rows: Array) -> Cells:
        """The cell is empty in a row that is too short to have this column."""


class ListGrid(Grid):
    """Rows of Python values, as a workbook or a JSON file gives them."""

    def __init__(self, name: str, rows: list[list[Any]]) -> None:
        self.name, self._rows = name, rows
        self.widths = np.array([len(row) for row in rows])

    def row(self, row: int) -> list[str]:
        return [spelled(value) for value in self._rows[row]]

    def column(self, column: int, rows: Array) -> Cells:
        chosen = map(self._rows.__getitem__, rows.tolist())
        return ValueCells([row[column] if column < len(row) else None for row in chosen])


def most_cells(file_bytes: int) -> int:
    """The limit on rows times columns, which the gaps of very uneven rows could make vast."""
    return max(10**7, 16 * file_bytes)
