"""Cuts the result of a product into tiles, and says which of them each group computes.

The schedules for every kind of matrix unit share this.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from gradloom.kernel.builder import Builder, at_least
from gradloom.kernel.index import Index
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Matmul, MatmulShape, Operand, ceiling_divide
from gradloom.schedules.statistics import Statistics

# Threadblock rasterisation: in a wide result, consecutive tiles go down so many rows of tiles
# before they move one column across. Tiles that run at the same time then share both operands in
# the L2 cache. One pass across the whole result is a *sweep*.
_RASTER_HEIGHT = 16


class Place(NamedTuple):
    """The position of one tile of the result."""

    result: Index  # which matrix of the batch; under split-K, each part has a batch of its own
    first_row: Index
    first_column: Index


class Source(NamedTuple):
    """One matrix of an operand, of size [outer, k]. Beyond that size it reads as zeros."""

    operand: Operand
    batch: Index
    outer: int
    k: int


class Destination(NamedTuple):
    """Where a tile belongs in a result of [rows, columns], whose edge may cut it off."""

    first_row: Index
    first_column: Index
    rows: int
    columns: int
    # (row, column, value) -> the terms of the statistics, if there are any
    store: Callable[[Index, Index, Value], list[Value] | None]
    statistics: Statistics | None = None


def split_shape(shape: MatmulShape, k: int) -> MatmulShape:
    """The shape under split-K, where each part of length `k` counts as a product of its own."""
    return shape._replace(batch=shape.batch * ceiling_divide(shape.k, k), k=k)


class TileGrid:
    """The [rows, columns] tiles of a product, each of which takes `k` of the K axis at a step."""

    def __init__(self, builder: Builder, problem: Matmul, rows: int, columns: int, k: int) -> None:
        self.builder, self.problem = builder, problem
        self._rows, self._columns, self._k = rows, columns, k
        self._split = split_shape(problem.shape, problem.split_k or problem.shape.k)
        self.down = ceiling_divide(problem.shape.rows, rows)
        self.across = ceiling_divide(problem.shape.columns, columns)
        self.count = self._split.batch * self.down * self.across
        self.steps = ceiling_divide(self._split.k, k)

    def place(self, number: Index) -> Place:
        """The position of the tile with this number."""
        builder, down, across = self.builder, self.down, self.across
        result, tile = divmod(number, down * across)
        height = min(down, _RASTER_HEIGHT) if across > _RASTER_HEIGHT else 1
        sweep, within = divmod(tile, height * across)
        column, row = divmod(within, height)
        if last_height := down % height:
            is_last = builder.holds(at_least(sweep, down // height))
            column = builder.select_index(is_last, within // last_height, column, column.high + 1)
            row = builder.select_index(is_last, within % last_height, row, row.high + 1)
        return Place(result, (sweep * height + row) * self._rows, column * self._columns)

    def sources(self, place: Place) -> tuple[Source, Source]:
        problem, shape = self.problem, self.problem.shape
        batch = place.result % shape.batch
        return (
            Source(problem.a, batch, shape.rows, shape.k),
            Source(problem.b, batch, shape.columns, shape.k),
        )

    def first_k(self, place: Place, step: Index) -> Index:
        return place.result // self.problem.shape.batch * self._split.k + step * self._k

    def destination(self, place: Place) -> Destination:
        problem, (result, top, left) = self.problem, place
        store, shape = functools.partial(problem.store, result), problem.shape
        return Destination(top, left, shape.rows, shape.columns, store, problem.statistics)
