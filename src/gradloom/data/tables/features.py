"""A table's rows as a model's input: kept compact, and spread into features when they are due."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gradloom.data.examples import Batch, Rows
from gradloom.data.tables.columns import Column
from gradloom.data.tables.threads import map_slices
from gradloom.dtypes import Array

_MOST_SPREAD = 1 << 26  # features of all the rows together, which take 256 MB
_SPREAD_AT_ONCE = 1 << 20  # so that the columns are written side by side in the cache
_FEWEST_ROWS_AT_ONCE = 512


class Encoded(np.ndarray):
    """Features, which `gl.predict` must tell from raw numbers lest it scale them again."""

    # Where each row stands in its table. A slice or a copy does not inherit the numbers.
    row_numbers: Array | None = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from them is a plain array or a number."""
        return array[()] if return_scalar else np.asarray(array)


class Features:
    def __init__(self, columns: Sequence[Column], values: Sequence[Any]) -> None:
        """`values` has what each column read from the table."""
        self._columns, self._values = columns, values
        self.width = sum(column.width for column in columns)

    def spread(self, rows: Array) -> Encoded:
        """float32 [rows, width]."""
        features = np.zeros((len(rows), self.width), np.float32)

        def write(part: slice) -> None:
            left = 0
            for column, values in zip(self._columns, self._values, strict=True):
                column.write(features[part, left : left + column.width], values, rows[part])
                left += column.width

        map_slices(write, len(rows), max(_SPREAD_AT_ONCE // self.width, _FEWEST_ROWS_AT_ONCE))
        return features.view(Encoded)

    def batches(self, rows: Array, batch_size: int) -> Iterator[Array]:
        step = batch_size * max(_SPREAD_AT_ONCE * 4 // (batch_size * self.width), 1)
        for start in range(0, len(rows), step):
            part = self.spread(rows[start : start + step])
            yield from (part[at : at + batch_size] for at in range(0, len(part), batch_size))

    def examples(self, rows: Array, targets: Array, rows_in_all: int, row_numbers: Array) -> Any:
        """Data for `gl.fit`: a pair of arrays, unless those would be very large.

        `row_numbers` is the whole table's `rows`, by which a report names its worst mistakes.
        """
        if rows_in_all * self.width <= _MOST_SPREAD:
            features = self.spread(rows)
            features.row_numbers = row_numbers[rows]
            return features, targets
        packed = PackedRows(self, rows, targets)
        packed.row_numbers = row_numbers[rows]
        return packed


class PackedRows(Rows):
    """Examples whose features, nearly all zero, exist only for a few batches at a time."""

    stays_on_host = True

    def __init__(self, features: Features, rows: Array, targets: Array) -> None:
        super().__init__([rows], targets)
        self._features = features

    def pick(self, arrays: Sequence[Any], positions: Any) -> Batch:
        rows, targets = arrays
        return (self._features.spread(rows[positions]),), targets[positions]


class WholeBatches(Rows):
    """Rows whose shuffled epoch repeats a few of them to fill its last batch.

    A shorter batch would be compiled for its own shape, and one of a few rows makes a noisy step.
    """

    def count(self, batch_size: int, shuffle: bool) -> int:
        return -(-len(self) // batch_size) * batch_size if shuffle else len(self)

    def order(self, batch_size: int, shuffle: bool) -> Array:
        return np.resize(super().order(batch_size, shuffle), self.count(batch_size, shuffle))


def in_whole_batches(data: Any) -> Rows:
    """What `Features.examples` gave. Packed rows stay as they are."""
    return data if isinstance(data, Rows) else WholeBatches([data[0]], data[1])


def targets_of(data: Any) -> Array:
    """The targets of what `Features.examples` gave."""
    return np.asarray(data.arrays[-1] if isinstance(data, Rows) else data[1])
