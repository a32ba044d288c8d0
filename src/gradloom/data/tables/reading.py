"""Opens a table in any of the forms that it may come in."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.data.decoding import read_bytes, utf8_lines
from gradloom.data.tables.delimited import DelimitedGrid, find_delimiter
from gradloom.data.tables.form import Form, option
from gradloom.data.tables.frames import frame_table, is_frame
from gradloom.data.tables.layout import table_in
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import read_numbers
from gradloom.data.tables.spelling import name_key
from gradloom.data.tables.workbooks import WORKBOOK_MARKS, sheets
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError

_SUFFIXES = {".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_UNREAD_SUFFIXES = {".json", ".parquet", ".feather", ".arrow"}
_NO_DELIMITER = "\x1f"  # a control character that text does not have


def is_table_path(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES


def is_table_source(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Table) or is_frame(source)


def read_table(source: Any, form: Form, expected: Sequence[str] = ()) -> Table:
    """`expected` are columns that it should have. They help to find the sheet and the header."""
    if isinstance(source, Table):
        return source
    if is_frame(source):
        return frame_table(source, form)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            "A table is the path of a file, a pandas or polars data frame, a dict of columns or a "
            f"list of dicts, but got {type(source).__name__}. Columns are known by their names."
        )
    path = Path(source)
    content = read_bytes(path)
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise DataError(
            f"{path} is a {path.suffix} file, but tables are read from CSV files and workbooks. "
            "Save it as CSV, or in Python read it with pandas and pass the data frame."
        )
    if content.startswith(WORKBOOK_MARKS):
        return _from_workbook(str(path), content, form, expected)
    if form.sheet is not None:
        raise UsageError(f"{path} is plain text and has no sheets. Leave --sheet (sheet=) out.")
    content = utf8_lines(path, content, form.encoding)
    delimiter = form.separator or find_delimiter(content)
    first_line = content[: max(content.find(b"\n"), 0)].decode().strip('"')
    if form.separator is None and list(map(name_key, expected)) == [name_key(first_line)] != [""]:
        delimiter = _NO_DELIMITER  # one column, so a comma belongs to its cell
    return table_in(DelimitedGrid(str(path), content, delimiter), form, expected)


def _from_workbook(name: str, content: bytes, form: Form, expected: Sequence[str]) -> Table:
    """The first sheet that has the most of the expected columns."""
    tables: list[Table] = []
    failure = DataError(f"{name} is empty. Give a table with a header and rows of data.")

    def found(table: Table) -> int:
        return len(set(map(name_key, expected)) & set(map(name_key, table.names)))

    for grid in sheets(name, content, form.sheet):
        try:
            tables.append(table_in(grid, form, expected))
        except DataError as error:  # a cover sheet, perhaps
            failure = error
        if tables and found(tables[-1]) == len(expected):
            break
    if not tables:
        raise failure
    table = max(tables, key=lambda table: (found(table), len(table) * len(table.names)))
    if form.sheet is None and table.name != name:
        table.note(f"Read {table.name}. To choose another, pass {option('sheet', 'NAME')}.")
    return table


def plain_numbers(source: Any, form: Form, leave_out: Sequence[str] = ()) -> tuple[Array, Table]:
    """The columns as float32 [rows, columns], for a model that has no preprocessing."""
    table = read_table(source, form, leave_out)
    left_out = set(table.require_all(leave_out))
    columns = [column for column in range(len(table.names)) if column not in left_out]
    numbers = np.empty((len(table), len(columns)), np.float32)
    for values, column in zip(numbers.T, columns, strict=True):
        with np.errstate(over="ignore"):
            values[:] = read_numbers(table, column, ()).values
        for position in np.flatnonzero(~np.isfinite(values))[:1]:
            raise DataError(
                f"{table.quote(column, position)} is not a number. This model has no stored "
                "preprocessing, so it needs a number in every cell."
            )
    return numbers, table
