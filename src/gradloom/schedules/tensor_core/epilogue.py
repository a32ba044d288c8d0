"""Takes finished sums from registers, through shared memory, to whatever is fused after them.

A fragment's rows are scattered over a warp. From shared memory they leave as whole rows, so that
the loads and stores of an epilogue are contiguous.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradloom.kernel import ptx
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Buffer, Prefetch, Statement, Type, Value
from gradloom.schedules.tensor_core.engines import WARP, Engine
from gradloom.schedules.tensor_core.tiles import PANEL

_SKEW = 8  # elements between rows, so that a warp's stores meet no bank twice
_LINE = 32  # floats in a line of the cache


class Staging(NamedTuple):
    """Shared memory for [rows, columns] of sums."""

    memory: Buffer
    origin: Index
    rows: int
    columns: int
    is_narrow: bool = False  # it holds them as bfloat16

    def _place(self, row: Index, column: Index) -> Index:
        position = row * (self.columns + _SKEW) + column
        return self.origin + (position // 2 if self.is_narrow else position)

    def write(self, engine: Engine, sums: Sequence[Value]) -> None:
        builder = engine.builder
        for number, fragment in enumerate(sums):
            for first in range(0, fragment.lanes, 2):
                row, columns = engine.row_of(first // 2 % 2, number), engine.columns_of(first // 4)
                if self.is_narrow:
                    value = ptx.pair(fragment[first], fragment[first + 1]).bitcast(Type.FLOAT)
                else:
                    value = builder.pick([fragment], [first, first + 1])
                builder.store(self.memory, self._place(row, columns), value)

    def read(self, builder: Builder, row: Index, column: Index, lanes: int) -> Value:
        place = self._place(row, column)
        if not self.is_narrow:
            return builder.load(self.memory, place + lane(lanes))
        values = ptx.unpaired(builder.load(self.memory, place + lane(max(1, lanes // 2))))
        if lanes == 1:
            return builder.holds(below(column % 2, 1)).select(values[0], values[1])
        return values


def staging_words(rows: int, columns: int, *, is_narrow: bool = False) -> int:
    return rows * (columns + _SKEW) // (2 if is_narrow else 1)


class Destination(NamedTuple):
    """Where staged sums belong in a matrix, which may end before they do."""

    first_row: Index
    first_column: Index
    rows: int
    columns: int
    store: Callable[[Index, Index, Value], None]  # (row, column, value)


class _HeldStores:
    """Stores wait for later turns, whose loads can then be under way together."""

    def __init__(self, builder: Builder, to: Destination, most_values: int) -> None:
        self._builder, self._to, self._most_values = builder, to, most_values
        self._held: list[tuple[list[Index], list[Statement]]] = []
        self._values = 0

    def add(self, own_row: Index, own_column: Index, sums: Value) -> None:
        """Past an edge, the epilogue runs on the last row or vector, and nothing is stored."""
        builder, to, lanes = self._builder, self._to, sums.lanes
        row, vector = to.first_row + own_row, (to.first_column + own_column) // lanes
        columns = builder.clamp(vector, to.columns // lanes) * lanes + lane(lanes)
        before = builder.accesses
        with builder.holding_stores() as stores:
            to.store(builder.clamp(row, to.rows), columns, sums)
        self._held.append(([below(row, to.rows), below(vector, to.columns // lanes)], stores))
        self._values += (builder.accesses - before) * lanes  # each may take a register
        if self._values >= self._most_values:
            self.release()

    def release(self) -> None:
        for conditions, stores in self._held:
            with self._builder.when(self._builder.holds(*conditions)):
                for store in stores:
                    self._builder.add(store)
        self._held, self._values = [], 0


def finish(
    builder: Builder, staging: Staging, thread: Index, to: Destination, turns: int = 8
) -> None:
    """The threads that `thread` runs over give each staged sum to the epilogue.

    A warp takes a *strip* at a time: one panel wide, and some unrolled turns high. All that time a
    thread stays in its columns, and so keeps their bias. More turns take more registers.
    """
    lanes = next(n for n in (4, 2, 1) if to.columns % n == 0)
    across = min(PANEL // lanes, WARP)  # threads side by side
    warps, panels = (thread.high + 1) // WARP, staging.columns // PANEL
    height = min(turns * WARP // across, staging.rows * panels // warps)
    strips = staging.rows // height * panels
    assert strips % warps == 0
    own_row, own_vector = divmod(thread % WARP, across)
    for round_ in builder.loop(strips // warps):
        strip, panel = divmod(round_ * warps + thread // WARP, panels)
        top, left = strip * height, panel * PANEL
        is_inside = [below(to.first_row + top, to.rows), below(to.first_column + left, to.columns)]
        with builder.when(builder.holds(*is_inside)):
            stores = _HeldStores(builder, to, most_values=32 + 4 * turns)
            for first_row in range(0, height, WARP // across):
                for first_column in range(0, PANEL, across * lanes):
                    row, column = (
                        top + first_row + own_row,
                        left + first_column + own_vector * lanes,
                    )
                    stores.add(row, column, staging.read(builder, row, column, lanes))
            stores.release()


def prefetch(builder: Builder, staging: Staging, thread: Index, to: Destination) -> None:
    """Have the cache fetch the matrices that the epilogue will read, such as a residual."""

    def is_wanted(request: Prefetch) -> bool:
        return not request.is_written and request.address.buffer.size >= to.rows * to.columns

    across = staging.columns // _LINE
    for first in range(0, staging.rows * across, thread.high + 1):
        row, line = divmod(thread + first, across)
        row = builder.clamp(to.first_row + row, to.rows)
        column = builder.clamp(to.first_column + line * _LINE, to.columns)
        with builder.prefetching(is_wanted):
            to.store(row, column, builder.constant(0, Type.FLOAT))


def store_together(
    engine: Engine, sums: Sequence[Value], staging: Staging, to: Destination
) -> None:
    """For a group whose threads have all multiplied, and whose staging held tiles until now."""
    builder = engine.builder
    builder.barrier()
    staging.write(engine, sums)
    builder.barrier()
    finish(builder, staging, engine.thread, to)
