"""Writes columns to CSV or xlsx, so that a spreadsheet shows text as text and runs none of it."""

import hashlib
import io
import math
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError
from gradloom.outputs import Kind, writing
from gradloom.outputs.kinds import begins_with, file_digest

_DELIMITERS = {".csv": ",", ".txt": ",", "": ",", ".tsv": "\t", ".tab": "\t"}
_ROWS_IN_SHEET, _COLUMNS_IN_SHEET, _CHARACTERS_IN_CELL = 1_048_576, 16_384, 32_767
_EXACT_IN_SHEET = 10**15
# What a spreadsheet computes when it opens a CSV file. A signed number, or a lone sign, is safe.
_FORMULA = re.compile(r"[\t\r]|\s*([=@\uff1d\uff20]|[-+\uff0b\uff0d].)", re.DOTALL)
_SIGNED_NUMBER = re.compile(r"[-+][0-9.,]*[0-9]([eE][-+]?[0-9]+)?%?")
_NEEDS_QUOTES = re.compile('[,;\t"\r\n]')
_ZIP = b"PK\x03\x04"
_LONGEST_FIRST_LINE = 2**20


def _has_answers(path: Path) -> bool:
    """Whether the file is a workbook, or has our column among the names in its first line."""
    with path.open("rb") as file:
        return begins_with(path, _ZIP) or b"prediction" in file.readline(_LONGEST_FIRST_LINE)


def _contents_digest(path: Path) -> str:
    """A workbook's digest leaves out the part that says when it was written."""
    if not begins_with(path, _ZIP):
        return file_digest(path)
    try:
        with zipfile.ZipFile(path) as workbook:
            parts = [x for x in workbook.infolist() if x.filename != "docProps/core.xml"]
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return file_digest(path)
    listing = [(part.filename, part.file_size, part.CRC) for part in parts]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


PREDICTIONS = Kind(name="table of predictions", resembles=_has_answers, digest=_contents_digest)


def write_table(
    columns: Mapping[str, Sequence[Any] | Array], out: str | os.PathLike[str] | TextIO
) -> None:
    """To a stream as CSV, or to a file by its suffix. None and NaN are empty cells."""
    if not isinstance(out, str | os.PathLike):
        _write_delimited(columns, out, ",")
        return
    path = Path(out)
    require_writable_table(path, max(map(len, columns.values()), default=0))
    with writing(path, PREDICTIONS) as temporary:
        if path.suffix.lower() == ".xlsx":
            _write_workbook(columns, temporary)
        else:
            with temporary.open("w", encoding="utf-8", newline="") as file:
                _write_delimited(columns, file, _DELIMITERS[path.suffix.lower()])


def require_writable_table(path: str | os.PathLike[str], rows: int = 0) -> None:
    suffix = Path(path).suffix.lower()
    if suffix not in (*_DELIMITERS, ".xlsx"):
        raise UsageError(f"A table is written as .csv, .tsv or .xlsx, but got {path}. Rename it.")
    if suffix == ".xlsx" and rows >= _ROWS_IN_SHEET:
        raise UsageError(
            f"A sheet holds {_ROWS_IN_SHEET - 1:,} rows below its header, but there are {rows:,}. "
            "Write a .csv file instead."
        )


def _rows(columns: Mapping[str, Sequence[Any] | Array]) -> Iterator[Sequence[Any]]:
    yield [_plain(name) for name in columns]
    yield from zip(*(map(_plain, values) for values in columns.values()), strict=True)


def _plain(value: Any) -> Any:
    """None, a string, or a finite Python number. A float32 keeps its own few digits."""
    if isinstance(value, float | np.floating):
        return None if math.isnan(value) else str(value) if math.isinf(value) else float(str(value))
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    if value is None:
        return None
    # The name of a file may hold bytes that the locale could not decode.
    try:
        return str(value).encode("utf-8", "surrogateescape").decode("utf-8", "replace")
    except UnicodeEncodeError:
        return str(value).encode("utf-8", "replace").decode()


def _write_delimited(
    columns: Mapping[str, Sequence[Any] | Array], stream: TextIO, delimiter: str
) -> None:
    for row in _rows(columns):
        stream.write((delimiter.join(map(_delimited_cell, row)) or '""') + "\n")


def _delimited_cell(value: str | float | None) -> str:
    """Not the csv module, which leaves a semicolon bare: in Europe that starts a new cell."""
    if not isinstance(value, str):
        return "" if value is None else str(value).removesuffix(".0")
    if _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value):
        value = "'" + value
    return '"' + value.replace('"', '""') + '"' if _NEEDS_QUOTES.search(value) else value


def _write_workbook(columns: Mapping[str, Sequence[Any] | Array], path: Path) -> None:
    import xlsxwriter

    if len(columns) > _COLUMNS_IN_SHEET:
        raise UsageError(
            f"A sheet holds {_COLUMNS_IN_SHEET:,} columns, but there are {len(columns):,}. Write a "
            ".csv file instead."
        )
    # The archive is built in memory, because the library leaves it open when a write fails. Rows
    # wait in the output's own temporary folder, which is removed whatever happens.
    archive = _Archive()
    workbook = xlsxwriter.Workbook(archive, {"constant_memory": True, "tmpdir": str(path.parent)})
    try:
        sheet = workbook.add_worksheet()
        as_text = workbook.add_format({"num_format": "@"})  # also after the cell is edited
        sheet.freeze_panes(1, 0)
        for row, values in enumerate(_rows(columns)):
            for column, value in enumerate(values):
                if isinstance(value, str) and len(value) > _CHARACTERS_IN_CELL:
                    raise DataError(
                        f"A cell of a sheet holds {_CHARACTERS_IN_CELL:,} characters, but one in "
                        f"row {row + 1} has {len(value):,}. Write a .csv file instead."
                    )
                if isinstance(value, str) or (type(value) is int and abs(value) >= _EXACT_IN_SHEET):
                    _write_text(sheet, row, column, str(value), as_text)
                elif value is not None:
                    sheet.write_number(row, column, value)
        workbook.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None  # The OSError itself.
    finally:
        for sheet in workbook.worksheets():
            with suppress(OSError):
                sheet.row_data_fh.close()
    path.write_bytes(archive.getbuffer())


class _Archive(io.BytesIO):
    def close(self) -> None:
        """It stays open for an abandoned ZipFile, which writes once more when it is collected."""


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter would take this for its own markup of rich text, and copy it unescaped.
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:], style)
    elif text:
        sheet.write_string(row, column, text, style)
