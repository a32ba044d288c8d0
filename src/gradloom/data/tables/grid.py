"""All the rows of a file or a sheet, before it is known which of them are the table."""

from abc import ABC, abstractmethod

from gradloom.data.tables.cells import Cells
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
        """Each of `rows` must be wide enough to have this column."""
