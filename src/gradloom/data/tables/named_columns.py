"""A table's named columns, whatever they were read from."""

import difflib
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from gradloom.data.tables.cells import Cells
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.spelling import folded, name_key
from gradloom.data.tables.wording import listed, shown
from gradloom.dtypes import Array
from gradloom.errors import DataError


class Table:
    def __init__(
        self,
        name: str,
        header: Sequence[str],
        rows: Array,
        cells: Callable[[int], Cells],
        options: ReadOptions,
        delimiter: str | None = None,
    ) -> None:
        """`rows` has each row's number: as a spreadsheet shows it, or in a frame from 0."""
        self.name, self.rows, self.options, self.delimiter = name, rows, options, delimiter
        self.header = [" ".join(title.split()) for title in header]
        self.names = _distinct_names(self.header)
        self.cells = cells
        self.notes: list[str] = []  # what was skipped or assumed, for the user to read
        self.decimal_marks: set[str] | None = None  # those that any column proves, once needed
        self._warns = False

    def __len__(self) -> int:
        return len(self.rows)

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)
            if self._warns:
                warnings.warn(line, stacklevel=2)

    def warn_of_notes(self) -> None:
        """Make a warning of each note so far, and of each to come."""
        self._warns = True
        for line in self.notes:
            warnings.warn(line, stacklevel=2)

    def quote(self, column: int, position: int) -> str:
        """A cell and its place, for a message."""
        (word,) = self.cells(column).take(np.array([position])).texts()
        place = f"column {shown(self.names[column])}, row {self.rows[position]} of {self.name}"
        return f"{shown(word)} in {place}"

    def quote_word(self, column: int, word: str) -> str:
        """The same for the first cell that holds `word`."""
        distinct, codes = self.cells(column).words()
        return self.quote(column, int(np.argmax(codes == distinct.index(word))))

    def find(self, name: str) -> int | None:
        """The column of this name, or else the only one that differs in case and spaces alone."""
        if name in self.names:
            return self.names.index(name)
        for key in (folded, name_key):
            wanted = key(name)
            matches = [at for at, other in enumerate(self.names) if key(other) == wanted]
            if len(matches) > 1:
                raise DataError(
                    f"{shown(name)} could be the column {shown(self.names[matches[0]])} or "
                    f"{shown(self.names[matches[1]])} of {self.name}. Spell it exactly."
                )
            if matches and wanted:
                return matches[0]
        return None

    def require(self, name: str) -> int:
        column = self.find(name)
        if column is None:
            nearest = self.nearest(name, self.names)
            guess = f" Did you mean {shown(nearest)}?" if nearest else ""
            raise DataError(f"{self.name} has no column {shown(name)}.{guess} {self.listing()}")
        return column

    def require_all(self, entries: Sequence[str]) -> list[int]:
        """Each entry is a column's name, or else several with commas between them."""
        return [
            self.require(name.strip())
            for entry in entries
            for name in ([entry] if self.find(entry) is not None else entry.split(","))
            if name.strip()
        ]

    @staticmethod
    def nearest(name: str, names: Sequence[str]) -> str | None:
        by_key = {name_key(other): other for other in names}
        close = difflib.get_close_matches(name_key(name), by_key, n=1)
        close = close or [key for key in by_key if name_key(name) in key]
        return by_key[close[0]] if close else None

    def listing(self) -> str:
        return f"Its columns are {listed([shown(name) for name in self.names], 30)}."

    def texts(self, name: str) -> list[str]:
        """A column's cells as they are written."""
        return self.cells(self.require(name)).texts()

    def numbers(self, name: str) -> Array | None:
        """A column as float64, NaN where empty; None if that would lose anything, as from 007."""
        distinct, codes = self.cells(self.require(name)).words()
        try:
            numbers = [float(word or "nan") for word in distinct]
        except ValueError:
            return None
        for word, number in zip(distinct, numbers, strict=True):
            if word and not (np.isfinite(number) and word.removesuffix(".0") == f"{number:.15g}"):
                return None
        column: Array = np.array(numbers)[codes]
        return column


def _distinct_names(header: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, title in enumerate(header, 1):
        name, copy = title or f"column {number}", 1
        while (numbered := name if copy == 1 else f"{name} ({copy})") in names:
            copy += 1
        names[numbered] = None
    return list(names)
