"""Packing: copies of a product's operands, in the order in which the microkernel reads them.

Packing makes them contiguous, whatever views or convolution windows they came through. A copy holds
one K-block, and a *step* is a position along K counted from that block's start.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.cpu.maps import CACHE_LINE
from gradloom.schedules.cpu.tiles import Tile, TileShape, transposed
from gradloom.schedules.problems import Operand, ceiling_divide, round_up

_STRIPS_AT_A_TIME = 8


class Matrix(NamedTuple):
    """One matrix of an operand's batch. `outer` is the number of A's rows or B's columns."""

    operand: Operand
    batch: Index
    outer: int
    k: int

    def load(self, outer: Index, k: Index) -> Value:
        return self.operand.load(self.batch, outer, k)

    def transpose(self) -> "Matrix":
        """The same matrix, with K and the outer axis exchanged."""
        load, is_contiguous = self.operand.load, self.operand.is_k_major
        operand = self.operand._replace(
            load=lambda batch, outer, k: load(batch, k, outer),
            is_k_major=not is_contiguous,
            is_contiguous=False,
        )
        return Matrix(operand, self.batch, self.k, self.outer)


def _copied_lanes(builder: Builder, operand: Operand) -> int:
    """Windows over 24 channels load as vectors of 8. Longer ones would be gathered lane by lane."""
    is_short = operand.vector_width > 1 and not operand.is_contiguous
    return max(operand.vector_width, 1 if is_short else builder.capabilities.lanes)


class Sheet:
    """A matrix in the thread's scratch, row by row. Tiles can read it as either operand."""

    def __init__(self, builder: Builder, rows: int, columns: int) -> None:
        self._builder = builder
        self._stride = self.stride(columns)
        self._memory = builder.array(rows * self._stride)

    @staticmethod
    def stride(columns: int) -> int:
        """An odd number of cache lines, so that a column spreads over all the sets of the cache."""
        return (ceiling_divide(columns, CACHE_LINE) | 1) * CACHE_LINE

    def load(self, row: Index, column: Index) -> Value:
        return self._builder.load(self._memory, row * self._stride + column)

    def store(self, row: Index, column: Index, value: Value) -> None:
        self._builder.store(self._memory, row * self._stride + column, value)

    def clear(self) -> None:
        for place in self._builder.vectors(self._memory.size):
            self._builder.store(self._memory, place, self._builder.constant(0, Type.FLOAT))

    def down(self, top: Index, column: Index) -> Callable[[int], Value]:
        return lambda offset: self.load(top + offset, column)

    def along(self, row: Index, left: Index) -> Callable[[Index | int], Value]:
        return lambda offset: self.load(row, left + offset)

    def load_tile(self, top: Index, left: Index, shape: TileShape) -> Tile:
        tile = Tile(self._builder, shape)
        tile.fill(lambda row, column: self.load(top + row, left + column))
        return tile

    def store_tile(self, top: Index, left: Index, tile: Tile) -> None:
        for row, column, total in tile.sums():
            self.store(top + row, left + column, total)


class Panels:
    """Some columns of B, as [panel, step, one tile's columns].

    Columns past B's edge hold anything. What is made of them must never be stored.
    """

    def __init__(self, builder: Builder, b: Matrix, width: int, columns: int, k_block: int) -> None:
        self._builder, self._b = builder, b
        self._width, self._columns, self._k_block = width, columns, k_block
        # The added cache line keeps the same step of all panels from falling into one cache set.
        self._size = width * k_block + CACHE_LINE
        self._memory = builder.array(columns // width * self._size)

    def load(self, panel: Index, step: Index, column: Index) -> Value:
        return self._builder.load(self._memory, panel * self._size + step * self._width + column)

    def _store(self, first_column: Index, column: Index, step: Index, value: Value) -> None:
        panel = column.at_lane(0) // self._width - first_column // self._width
        place = panel * self._size + step * self._width + column.at_lane(0) % self._width
        self._builder.store(self._memory, place + lane(column.lanes), value)

    def copy(self, first_column: Index, start: Index) -> None:
        if self._b.operand.is_k_major:
            self._copy_transposing(first_column, start)
        else:
            self._copy_straight(first_column, start)

    def _copy_straight(self, first_column: Index, start: Index) -> None:
        builder, b, lanes = self._builder, self._b, self._builder.capabilities.lanes
        wide = math.gcd(_copied_lanes(builder, b.operand), self._columns)
        for k in builder.loop(self._k_block, start, b.k):
            for column in builder.vectors(self._columns, first_column, b.outer, wide):
                value = builder.splat(b.load(column, k), column.lanes)
                for offset in range(0, column.lanes, lanes):
                    own = range(offset, min(offset + lanes, column.lanes))
                    vector = builder.pick([value], own) if column.lanes > 1 else value
                    place = column.at_lane(offset) + lane(len(own))
                    self._store(first_column, place, k - start, vector)

    def _copy_transposing(self, first_column: Index, start: Index) -> None:
        builder, b, lanes = self._builder, self._b, self._builder.capabilities.lanes
        vectors = ceiling_divide(b.outer, lanes)
        for vector in builder.loop(self._columns // lanes, first_column // lanes, vectors):
            columns = [builder.clamp(vector * lanes + n, b.outer) for n in range(lanes)]
            for k in builder.vectors(self._k_block, start, b.k):
                square = [b.load(column, k) for column in columns]
                if k.lanes == lanes:
                    steps = transposed(builder, square)
                else:
                    steps = [builder.pack([row[n] for row in square]) for n in range(k.lanes)]
                for n, value in enumerate(steps):
                    place = vector * lanes + lane(lanes)
                    self._store(first_column, place, k.at_lane(n) - start, value)


class Strips(ABC):
    """A few strips of A, each one tile high. They keep A's own order, so nothing is transposed.

    A last strip that would reach past A's edge is moved up, and overlaps the one before it.
    """

    count = 1

    def __init__(self, builder: Builder, a: Matrix, height: int, k_block: int) -> None:
        self._builder, self._a, self._height, self._k_block = builder, a, height, k_block

    def top(self, strip: Index) -> Index:
        return self._builder.clamp(strip * self._height, self._a.outer - self._height + 1)

    @abstractmethod
    def copy(self, first_strip: Index, start: Index) -> None: ...

    @abstractmethod
    def reader(self, strip: Index, place: Index, start: Index) -> Callable[[Index, int], Value]:
        """Loads (k, row) of a strip, which had this place among those that were copied."""


class _StripInPlace(Strips):
    """Rows that lie contiguous in memory need no copy."""

    def copy(self, first_strip: Index, start: Index) -> None:
        pass

    def reader(self, strip: Index, place: Index, start: Index) -> Callable[[Index, int], Value]:
        top = self.top(strip)
        return lambda k, row: self._a.load(top + row, k)


class _StripByRows(Strips):
    """A packed strip, as [row, step]."""

    def __init__(self, builder: Builder, a: Matrix, height: int, k_block: int) -> None:
        super().__init__(builder, a, height, k_block)
        self._stride = round_up(k_block, CACHE_LINE)
        self._memory = builder.array(height * self._stride)

    def copy(self, first_strip: Index, start: Index) -> None:
        builder, a, top = self._builder, self._a, self.top(first_strip)
        lanes = _copied_lanes(builder, a.operand)
        for row in builder.loop(self._height):
            for k in builder.vectors(self._k_block, start, a.k, lanes):
                place = row * self._stride + k - start
                builder.store(self._memory, place, a.load(top + row, k))

    def reader(self, strip: Index, place: Index, start: Index) -> Callable[[Index, int], Value]:
        load = self._builder.load
        return lambda k, row: load(self._memory, k - start + row * self._stride)


class _StripsByK(Strips):
    """Packed strips, as [strip, step, row]. Packing several uses whole cache lines of A."""

    def __init__(self, builder: Builder, a: Matrix, height: int, k_block: int, most: int) -> None:
        super().__init__(builder, a, height, k_block)
        self.count = min(most, _STRIPS_AT_A_TIME)
        self._size = round_up(k_block * height, CACHE_LINE) + CACHE_LINE
        self._memory = builder.array(self.count * self._size)

    def copy(self, first_strip: Index, start: Index) -> None:
        builder, a, height = self._builder, self._a, self._height
        lanes = builder.capabilities.lanes

        def move(number: Index, top: Index, k: Index, width: int) -> None:
            place = number * self._size + (k - start) * height + lane(width)
            builder.store(self._memory, place, a.load(top + lane(width), k))

        # Away from A's edge a whole vector is moved, and the next step overwrites its excess.
        is_inside = a.outer - lanes - (first_strip + self.count - 1) * height
        if is_inside.high >= 0:
            with builder.when(builder.holds(is_inside)):
                for k in builder.loop(self._k_block, start, a.k):
                    for number in self._numbers():
                        move(number, (first_strip + number) * height, k, lanes)
        if is_inside.low < 0:
            with builder.when(builder.holds(-1 - is_inside)):
                for k in builder.loop(self._k_block, start, a.k):
                    for number in builder.loop(self.count):
                        move(number, self.top(first_strip + number), k, height)

    def _numbers(self) -> Iterator[Index]:
        """A loop over the strips. It is unrolled, except for views, whose loads take much code."""
        is_short = self._a.operand.is_contiguous
        return map(Index, range(self.count)) if is_short else self._builder.loop(self.count)

    def reader(self, strip: Index, place: Index, start: Index) -> Callable[[Index, int], Value]:
        load, first = self._builder.load, place * self._size
        return lambda k, row: load(self._memory, first + (k - start) * self._height + row)


def is_read_in_place(a: Operand) -> bool:
    return a.is_contiguous and a.is_k_major


def strips_of(builder: Builder, a: Matrix, height: int, k_block: int, most: int) -> Strips:
    if is_read_in_place(a.operand):
        return _StripInPlace(builder, a, height, k_block)
    if a.operand.is_k_major or a.operand.vector_width == 1:
        return _StripByRows(builder, a, height, k_block)
    return _StripsByK(builder, a, height, k_block, most)
