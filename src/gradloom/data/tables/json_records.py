"""Tables in JSON and JSON Lines, in the shapes that pandas, databases and web services write."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradloom.data.tables.cells import Cells, ValueCells
from gradloom.data.tables.grid import ListGrid, most_cells
from gradloom.data.tables.layout import table_in
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.spelling import name_key
from gradloom.data.tables.wording import listed, shown
from gradloom.errors import DataError

_SPACE = re.compile(r"\s*")
_MOST_DIGITS = 300  # An integer with more would overflow a float.


def json_table(name: str, text: str, options: ReadOptions, expected: Sequence[str]) -> Table:
    """Rows are numbered from 1 in their list, and by their line in JSON Lines."""
    try:
        lines, documents = zip(*_documents(text), strict=True)
        rows = _rows_in(name, documents[0], expected) if len(documents) == 1 else list(documents)
        if rows and all(isinstance(row, list) for row in rows):
            return table_in(ListGrid(name, rows), options, expected)
        numbers = np.arange(1, len(rows) + 1) if len(documents) == 1 else np.array(lines)
        for number, row in zip(numbers, rows, strict=True):
            if not isinstance(row, dict):
                raise DataError(
                    f"Row {number} of {name} is {shown(json.dumps(row))}, but each row of a table "
                    'is an object with the names of its columns, as in {"size": 3, "kind": "a"}.'
                )
        records = [_flattened(row) for row in rows]
    except json.JSONDecodeError as error:
        raise DataError(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
            "Mend it there."
        ) from None
    except RecursionError:
        raise DataError(f"{name} is nested too deeply for a table. Give flat rows.") from None

    header = list({key: None for record in records for key in record})
    if not header:
        raise DataError(f"{name} is empty. Give a table with columns and rows of data.")
    if len(header) * len(records) > most_cells(len(text)):
        raise DataError(
            f"The rows of {name} have {len(header):,} different names between them, and few in "
            "common. Give each row the same names."
        )
    columns = [[record.get(key) for record in records] for key in header]
    cells: list[Cells] = [ValueCells(values) for values in columns]
    table = Table(name, header, numbers, cells.__getitem__, options)
    for key, values in zip(header, columns, strict=True):
        if list in map(type, values):
            table.note(f"The column {shown(key)} holds lists, which are read as text.")
    return table


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with the line that it starts on. JSON Lines has many."""
    decoder = json.JSONDecoder(parse_int=lambda n: int(n) if len(n) < _MOST_DIGITS else n)
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        document, end = decoder.raw_decode(text, start)
        yield line, document


def _rows_in(name: str, document: Any, expected: Sequence[str]) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys() and all(type(row) is list for row in lists["data"]):
        return [lists["columns"], *lists["data"]]  # pandas' orient="split"
    wanted = set(map(name_key, expected))

    def matches(keys: Any) -> int:
        return len(wanted & set(map(name_key, keys)))

    # A web service wraps its rows, as in {"count": 2, "results": [{...}, {...}]}.
    wrapped = [key for key, rows in lists.items() if rows and isinstance(rows[0], dict)]
    best = max([matches(document), *(matches(lists[key][0]) for key in wrapped)])
    if wrapped := [key for key in wrapped if matches(lists[key][0]) == best]:
        if len(wrapped) > 1:
            raise DataError(
                f"{name} holds several tables: {listed([shown(key) for key in wrapped])}. Save "
                "the one that you mean in a file of its own."
            )
        return lists[wrapped[0]]
    values = list(document.values())
    if values and len(lists) == len(values):  # one list for each column
        if len(lengths := sorted({len(column) for column in values})) > 1:
            raise DataError(
                f"The columns of {name} have from {lengths[0]:,} to {lengths[-1]:,} values. Give "
                "each column one value for each row."
            )
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        if matches(values[0]) > matches(document):  # pandas' orient="index"
            return values
        by_label: dict[str, dict[str, Any]] = {}  # orient="columns", which is pandas' default
        for key, column in document.items():
            for label, value in column.items():
                by_label.setdefault(label, {})[key] = value
        return list(by_label.values())
    return [document]


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Each field of an inner object is a column, named like `address.town`."""
    if dict not in map(type, record.values()):
        return record
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": cell for inner, cell in _flattened(value).items()}
        else:
            flat[key] = value
    return flat
