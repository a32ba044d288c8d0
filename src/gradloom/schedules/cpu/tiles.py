"""The microkernel of every product on a CPU: a *tile* of the result is accumulated in registers.

One step along K loads a few vectors of B, and multiplies each by an element of A from each of the
tile's rows. A core starts two fused multiply-adds a cycle, and needs about ten independent
accumulators to do that, so the tile takes nearly all the registers.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.problems import ceiling_divide, round_up

# The K loop is unrolled, because a core that runs two threads has no issue slots to spare for the
# loop's own instructions.
UNROLLED_STEPS = 4


class TileShape(NamedTuple):
    rows: int
    columns: int  # a whole number of vectors


def even_size(extent: int, parts: int, multiple: int = 1) -> int:
    """The size of each of so many parts that cover the extent."""
    return round_up(ceiling_divide(extent, parts), multiple)


def choose_tile(capabilities: Capabilities, rows: int, columns: int) -> TileShape:
    """The tile for a result of this size. It shares the registers with B's row and A's element."""
    lanes, registers = capabilities.lanes, capabilities.vector_registers
    in_a_row = ceiling_divide(columns, lanes)
    vectors = even_size(in_a_row, ceiling_divide(in_a_row, registers // 8))
    most_rows = min(lanes, (registers - vectors - 2) // vectors)
    return TileShape(even_size(rows, ceiling_divide(rows, most_rows)), vectors * lanes)


def segments(
    builder: Builder, start: Index, stop: Index, limit: int, size: int
) -> Iterator[tuple[Index, int]]:
    """A loop over segments (first, count) that cover `start` to `stop`, but end at `limit`."""
    assert start.is_multiple_of(size)
    whole, rest = divmod(limit, size)
    last = builder.clamp((stop + size - 1) // size, whole + 1) if whole else ZERO
    for iteration in builder.between(start // size, last):
        yield iteration * size, size
    if rest and stop.high > whole * size:
        with builder.when(builder.holds(whole * size - start, stop - 1 - whole * size)):
            yield Index(whole * size), rest


def steps(builder: Builder, start: Index, stop: Index, limit: int) -> Iterator[Index]:
    """An unrolled loop over K. It may pass `stop`, but never `limit`."""
    for first, count in segments(builder, start, stop, limit, UNROLLED_STEPS):
        yield from (first + step for step in range(count))


MultiplyAdd = Callable[[Value, Value, Value], Value]


class Tile:
    """Accumulators that start at zero. A column is an index that spans a vector's lanes."""

    def __init__(self, builder: Builder, shape: TileShape) -> None:
        lanes = builder.capabilities.lanes
        zeros = builder.constant(0, Type.FLOAT, lanes)
        self._rows = range(shape.rows)
        self._columns = [lane(lanes) + first for first in range(0, shape.columns, lanes)]
        self._accumulators = {
            (row, column): builder.local(zeros) for row in self._rows for column in self._columns
        }

    def fill(self, load: Callable[[int, Index], Value]) -> None:
        for (row, column), accumulator in self._accumulators.items():
            accumulator.set(load(row, column))

    def add_step(
        self,
        a: Callable[[int], Value],
        b: Callable[[Index], Value],
        multiply_add: MultiplyAdd = Value.multiply_add,
    ) -> None:
        """Add a(row) * b(column) everywhere."""
        vectors = {column: b(column) for column in self._columns}
        for row in self._rows:
            element = a(row)
            for column, vector in vectors.items():
                accumulator = self._accumulators[row, column]
                accumulator.set(multiply_add(element, vector, accumulator.get()))

    def sums(self) -> Iterator[tuple[int, Index, Value]]:
        """Each (row, column, sum)."""
        return (
            (row, column, accumulator.get())
            for (row, column), accumulator in self._accumulators.items()
        )


def transposed(builder: Builder, rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors by exchanging ever larger off-diagonal blocks."""
    count = len(rows)
    rows = [builder.splat(row, count) for row in rows]
    size = 1
    while size < count:
        upper = [lane - size + count if lane & size else lane for lane in range(count)]
        lower = [lane + count if lane & size else lane + size for lane in range(count)]
        rows = [
            builder.pick([rows[row & ~size], rows[row | size]], lower if row & size else upper)
            for row in range(count)
        ]
        size *= 2
    return rows
