"""Parquet files, read by Apache Arrow. Their columns have names and types already."""

import io
from collections.abc import Iterator

import numpy as np
from arro3 import core as arrow
from arro3.io import read_parquet

from gradloom.data.tables.arrow_cells import ArrowCells, joined, to_numpy
from gradloom.data.tables.cells import Cells, NumberCells, ValueCells
from gradloom.data.tables.compression import unpacked_limit
from gradloom.data.tables.named_columns import Table
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.wording import shown
from gradloom.errors import DataError

_Type = arrow.DataType
_UNNAMED_INDEX = "__index_level_"  # pandas stores a frame's row labels under this prefix.


def parquet_table(name: str, content: bytes, options: ReadOptions) -> Table:
    if not content.endswith(b"PAR1"):  # arro3 would print a Rust panic before it raised.
        raise DataError(f"{name} is Parquet that is cut short or damaged. Copy it again.")
    try:
        stored = _read(name, content)
        columns = [
            leaf
            for title, chunks in zip(stored.column_names, stored.columns, strict=True)
            if not title.startswith(_UNNAMED_INDEX)
            for leaf in _flattened(title, joined(chunks))
        ]
        cells = [_cells(values) for _, values in columns]
    except (DataError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # arro3 raises plain `Exception`, and a Rust panic is not one.
        raise DataError(
            f"{name} is damaged, or is Parquet of a kind that cannot be read ({error}). Copy it "
            "again, or save the table as CSV."
        ) from None
    header, rows = [title for title, _ in columns], np.arange(1, stored.num_rows + 1)
    table = Table(name, header, rows, cells.__getitem__, options)
    for title, values in columns:
        if _Type.is_nested(values.type):
            table.note(f"The column {shown(title)} holds lists, which are read as text.")
    return table


def _read(name: str, content: bytes) -> arrow.Table:
    batches, size, limit = [], 0, unpacked_limit(len(content))
    for batch in read_parquet(io.BytesIO(content)):
        batches.append(batch)
        size += batch.nbytes + batch.num_rows  # A column of nulls has no bytes, but its rows cost.
        if size > limit:
            raise DataError(
                f"{name} unpacks to more than {limit / 1e6:,.0f} MB, the limit for a file of its "
                "size. If the table really is so large, save it as CSV or pass a data frame."
            )
    if not (batches and batches[0].num_columns):
        raise DataError(f"{name} is empty. Give a table with columns and rows of data.")
    return arrow.Table.from_batches(batches)


def _flattened(title: str, values: arrow.Array) -> Iterator[tuple[str, arrow.Array]]:
    """Each field of a struct is a column, named like `address.town`."""
    if not _Type.is_struct(values.type):
        yield title, values
        return
    for at, field in enumerate(values.type.fields):
        yield from _flattened(f"{title}.{field.name}", arrow.struct_field(values, at))


def _cells(values: arrow.Array) -> Cells:
    if _Type.is_dictionary(values.type):
        values = arrow.dictionary_dictionary(values).take(arrow.dictionary_indices(values))
    kind = values.type
    if _Type.is_floating(kind):
        return NumberCells(to_numpy(values, np.nan, values.slice(0, 0).to_numpy().dtype.type))
    if _Type.is_decimal(kind):
        return NumberCells(to_numpy(values.cast(_Type.float64()), np.nan, np.float64))
    if _Type.is_integer(kind) and not values.null_count:
        return NumberCells(values.to_numpy())
    # Integers with gaps become text, because floats would round a long identifier.
    is_text = _Type.is_string(kind) or _Type.is_large_string(kind) or _Type.is_string_view(kind)
    if is_text or _Type.is_integer(kind) or _Type.is_date(kind) or _Type.is_timestamp(kind):
        return ArrowCells([values.cast(_Type.large_string())])
    return ValueCells(values.to_pylist())
