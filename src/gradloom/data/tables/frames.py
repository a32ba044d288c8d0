"""Tables that are in memory already. Neither pandas nor polars is imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradloom.data.tables.cells import Cells, NumberCells, ValueCells, spelled
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.wording import shown
from gradloom.errors import DataError

_NAME = "the data frame"


def is_frame(source: Any) -> bool:
    """A data frame, a dict of columns, or a list of dicts with one for each row."""
    if isinstance(source, list):
        return bool(source) and all(isinstance(row, Mapping) for row in source)
    return isinstance(source, Mapping) or hasattr(type(source), "columns")


def frame_table(frame: Any, options: ReadOptions) -> Table:
    if hasattr(type(frame), "collect"):  # a lazy frame of polars
        frame = frame.collect()
    if isinstance(frame, list):
        names = dict.fromkeys(name for row in frame for name in row)
        frame = {name: [row.get(name) for row in frame] for name in names}
    if hasattr(frame, "items"):
        named = list(frame.items())
    else:
        named = [(name, frame[name]) for name in frame.columns]
    columns = [_cells(name, values) for name, values in named]
    for (name, _), cells in zip(named, columns, strict=True):
        if len(cells) != len(columns[0]):
            raise DataError(
                f"The column {shown(name)} has {len(cells)} values, but {shown(named[0][0])} has "
                f"{len(columns[0])}. Give each column one value for each row."
            )
    if not (columns and len(columns[0])):
        raise DataError("The data frame is empty. Give one with rows in it.")
    header = [spelled(name) for name, _ in named]
    return Table(_NAME, header, np.arange(len(columns[0])), columns.__getitem__, options)


def _cells(name: Any, values: Any) -> Cells:
    if isinstance(values, list | tuple | range):
        return ValueCells(values)
    if isinstance(values, str) or not hasattr(values, "__len__"):  # one row, as a dict of values
        return ValueCells([values])
    array = np.asarray(values)
    if array.ndim != 1:
        raise DataError(
            f"The column {shown(name)} has shape {array.shape}, but a column holds one value for "
            "each row. Split it into several columns."
        )
    if array.dtype.kind in "iuf":
        return NumberCells(array)
    if array.dtype.kind in "mM":  # in nanoseconds, they would come out as integers
        return ValueCells(array.astype(f"{array.dtype.kind}8[us]").tolist())
    if hasattr(values, "isna"):  # pandas has several objects that stand for no value
        array = np.where(np.asarray(values.isna()), np.array(None), array)
    return ValueCells(array.tolist())
