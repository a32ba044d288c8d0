"""Opens a table in any of the forms that it may come in."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.data.decoding import as_utf8, read_bytes
from gradloom.data.tables.compression import inner_suffix, unpacked
from gradloom.data.tables.csv_repair import find_delimiter
from gradloom.data.tables.frames import frame_table, is_frame
from gradloom.data.tables.grid import Grid
from gradloom.data.tables.json_records import json_table
from gradloom.data.tables.layout import table_in
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.numbers import read_numbers
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.spelling import name_key
from gradloom.data.tables.wording import option
from gradloom.data.tables.workbooks import WORKBOOK_MARKS, sheets
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_SUFFIXES = {".csv", ".tsv", ".tab", ".parquet", ".pq", *_JSON_SUFFIXES, *_WORKBOOK_SUFFIXES}
_UNREAD_SUFFIXES = {".feather", ".arrow"}
_PARQUET_MARK = b"PAR1"
_JSON_START = re.compile(rb'\s*+\[?\s*+\{\s*+"')
_NAME_THE_ENCODING = ", or name its encoding with --encoding (in Python, encoding=)"
_NO_DELIMITER = "\x1f"  # a control character that text does not have


def is_table_path(path: str | os.PathLike[str]) -> bool:
    return inner_suffix(Path(path)) in _SUFFIXES


def is_table_source(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Table) or is_frame(source)


def read_table(source: Any, options: ReadOptions, expected: Sequence[str] = ()) -> Table:
    """`expected` are columns that it should have. They help to find the sheet and the header."""
    if isinstance(source, Table):
        return source
    if is_frame(source):
        return frame_table(source, options)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(
            "A table is the path of a file, a pandas or polars data frame, a dict of columns or a "
            f"list of dicts, but got {type(source).__name__}. Columns are known by their names."
        )
    return _from_file(Path(source), options, expected)


def _from_file(path: Path, options: ReadOptions, expected: Sequence[str]) -> Table:
    """The content decides the format where it can, because files are often misnamed."""
    content = unpacked(path, read_bytes(path))
    if path.suffix.lower() in _UNREAD_SUFFIXES:
        raise DataError(
            f"{path} is a {path.suffix} file, which is not read. Save it as Parquet or CSV, or in "
            "Python read it with pandas and pass the data frame."
        )
    if content.startswith(WORKBOOK_MARKS):
        return _from_workbook(str(path), content, options, expected)
    if options.sheet is not None:
        raise UsageError(f"{path} is no workbook and has no sheets. Leave --sheet (sheet=) out.")
    if content.startswith(_PARQUET_MARK) and 0 in content:  # A CSV header may begin so too.
        from gradloom.data.tables.parquet import parquet_table  # This loads Arrow.

        return parquet_table(str(path), content, options)
    content = as_utf8(path, content, options.encoding, _NAME_THE_ENCODING)
    if inner_suffix(path) in _JSON_SUFFIXES or _JSON_START.match(content):
        text = content.decode()
        del content  # Each form of a large file is freed as soon as the next one exists.
        return json_table(str(path), text, options, expected)
    grid = _csv_grid(str(path), content, options, expected)
    del content
    return table_in(grid, options, expected)


def _csv_grid(name: str, content: bytes, options: ReadOptions, expected: Sequence[str]) -> Grid:
    from gradloom.data.tables.csv_grid import CsvGrid  # This loads Arrow.

    delimiter = options.separator or find_delimiter(content)
    first_line = content[: max(content.find(b"\n"), 0)].decode().strip('"')
    if options.separator is None and list(map(name_key, expected)) == [name_key(first_line)] != [
        ""
    ]:
        delimiter = _NO_DELIMITER  # one column, so a comma belongs to its cell
    return CsvGrid(name, content, delimiter)


def _from_workbook(
    name: str, content: bytes, options: ReadOptions, expected: Sequence[str]
) -> Table:
    """The first sheet that has the most of the expected columns."""
    tables: list[Table] = []
    failure = DataError(f"{name} is empty. Give a table with a header and rows of data.")

    def found(table: Table) -> int:
        return len(set(map(name_key, expected)) & set(map(name_key, table.names)))

    for grid in sheets(name, content, options.sheet):
        try:
            tables.append(table_in(grid, options, expected))
        except DataError as error:  # a cover sheet, perhaps
            failure = error
        if tables and found(tables[-1]) == len(expected):
            break
    if not tables:
        raise failure
    table = max(tables, key=lambda table: (found(table), len(table) * len(table.names)))
    if options.sheet is None and table.name != name:
        table.note(f"Read {table.name}. To choose another, pass {option('sheet', 'NAME')}.")
    return table


def plain_numbers(
    source: Any, options: ReadOptions, leave_out: Sequence[str] = ()
) -> tuple[Array, Table]:
    """The columns as float32 [rows, columns], for a model that has no preprocessing."""
    table = read_table(source, options, leave_out)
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
