"""The epilogue: takes a product's accumulators to the operations that are fused after it.

A fragment's rows are scattered over a warp, so the accumulators first go to the *epilogue buffer*
in shared memory. They leave it as whole rows, which makes the epilogue's loads and stores coalesce.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.kernel.builder import Builder, at_least, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.conversions import already_rounded
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Buffer, Prefetch, Statement, Type
from gradloom.kernel.values import Local, Value
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.mma import WARP, WARP_ROWS, WARPGROUP_ROWS, Mma
from gradloom.schedules.nvidia.tiles import PANEL
from gradloom.schedules.problems import MatmulShape
from gradloom.schedules.statistics import Summary
from gradloom.schedules.tile_grid import Destination

_ROW_PADDING = 8  # elements after each row, which avoid bank conflicts in a warp's stores
_SPARE_REGISTERS = 32  # that any kernel can spend on values that wait to be stored
_LEAST_ROWS_FOR_TWO_PATHS = 256
_CACHE_LINE = 32  # floats
_STATISTIC_LANES = 4


class EpilogueBuffer(NamedTuple):
    """Shared memory that holds [rows, columns] of accumulators on their way to the epilogue."""

    memory: Buffer
    origin: Index
    rows: int
    columns: int
    dtype: DType = DType.FLOAT32  # a 16-bit type is rounded to, and lies two to a word

    @property
    def is_half(self) -> bool:
        return self.dtype is not DType.FLOAT32

    def _place(self, row: Index, column: Index) -> Index:
        position = row * (self.columns + _ROW_PADDING) + column
        return self.origin + (position // 2 if self.is_half else position)

    def write(self, mma: Mma, accumulators: Sequence[Value]) -> None:
        builder = mma.builder
        for number, fragment in enumerate(accumulators):
            if self.is_half:
                self._write_rounded(mma, mma.rows[number], fragment)
                continue
            for first in range(0, fragment.lanes, 2):
                row, columns = mma.row_of(first // 2 % 2, number), mma.columns_of(first // 4)
                value = builder.pick([fragment], [first, first + 1])
                builder.store(self.memory, self._place(row, columns), value)

    def _write_rounded(self, mma: Mma, top: Index, fragment: Value) -> None:
        """Each stmatrix stores two octets of the fragment, or the last one alone."""
        builder, (second, row) = mma.builder, divmod(mma.thread % WARP, WARP_ROWS)
        lanes = range(0, fragment.lanes, 2)
        words = [ptx.pair(fragment[n], fragment[n + 1], self.dtype) for n in lanes]
        for octet in range(0, len(words) // 2, 2):
            place = self._place(top + row, mma.first_column + 8 * (octet + second))
            ptx.stmatrix(builder.address(self.memory, place), builder.pack(words[2 * octet :][:4]))

    def overwrite(self, builder: Builder, row: Index, column: Index, value: Value) -> None:
        assert not self.is_half
        builder.store(self.memory, self._place(row, column) + lane(value.lanes), value)

    def read(self, builder: Builder, row: Index, column: Index, lanes: int) -> Value:
        place = self._place(row, column)
        if not self.is_half:
            return builder.load(self.memory, place + lane(lanes))
        words = builder.load(self.memory, place + lane(max(1, lanes // 2)))
        values = ptx.unpaired(words, self.dtype)
        if lanes == 1:
            values = builder.holds(below(column % 2, 1)).select(values[0], values[1])
        return already_rounded(values, self.dtype)


def epilogue_buffer_words(rows: int, columns: int, *, is_half: bool = False) -> int:
    return rows * (columns + _ROW_PADDING) // (2 if is_half else 1)


class _Strip(NamedTuple):
    """One thread's share of a strip: the same few columns, in some rows of the epilogue buffer."""

    builder: Builder
    buffer: EpilogueBuffer
    to: Destination
    top: Index  # the strip's first row in the buffer
    rows: list[Index]  # counted from `top`
    column: Index
    lanes: int
    summary: list[Local]  # of the thread's rows, if the product has statistics

    def run(self, registers: int, *, is_whole: bool) -> None:
        """Run the epilogue on each row, with up to `registers` spent on delaying its stores.

        A load cannot pass an earlier store, so delaying the stores lets several rows' loads
        overlap. In a strip that is not whole, rows past the edge repeat the last one and store
        nothing.
        """
        builder, to, lanes = self.builder, self.to, self.lanes
        top, vector = to.first_row + self.top, (to.first_column + self.column) // lanes
        if is_whole:
            top = builder.assuming(top, to.rows - self.rows[-1].high)
        with builder.when(builder.holds(below(vector, to.columns // lanes))):
            columns = builder.assuming(vector, to.columns // lanes) * lanes + lane(lanes)
            held: list[tuple[list[Index], list[Statement]]] = []
            accesses = 0  # loads and stores since the last release; each may hold a vector
            terms = []
            for row in self.rows:
                sums = self.buffer.read(builder, self.top + row, self.column, lanes)
                before = builder.accesses
                with builder.holding_stores() as stores:
                    terms.append(to.store(builder.clamp(top + row, to.rows), columns, sums) or [])
                held.append(([below(top + row, to.rows)], stores))
                accesses += builder.accesses - before
                if accesses * lanes >= registers or row is self.rows[-1]:
                    builder.release_stores(held)
                    held, accesses = [], 0
            if to.statistics:
                _set(self.summary, to.statistics.summarise(terms))


def _set(registers: Sequence[Local], values: Sequence[Value]) -> None:
    for register, value in zip(registers, values, strict=True):
        register.set(value)


def statistic_rows(capabilities: Capabilities, shape: MatmulShape) -> int | None:
    return WARPGROUP_ROWS if shape.columns % _STATISTIC_LANES == 0 else None


class _StripStatistics:
    """Takes the summaries of strips to those of blocks, which are a few strips high."""

    def __init__(
        self, builder: Builder, buffer: EpilogueBuffer, to: Destination, height: int
    ) -> None:
        assert to.statistics is not None
        self._builder, self._buffer, self._to, self._height = builder, buffer, to, height
        self._statistics = to.statistics
        zeros = builder.constant(0, Type.FLOAT, _STATISTIC_LANES)
        self.own, self._previous = (
            [builder.local(zeros) for _ in range(to.statistics.length)] for _ in range(2)
        )

    def add(self, strip: _Strip, own_row: Index) -> None:
        """Every thread of a warp calls this after each strip."""
        builder, statistics, height = self._builder, self._statistics, self._height
        own, across = [register.get() for register in self.own], PANEL // _STATISTIC_LANES
        summary = statistics.merge_across(own, len(strip.rows), across, WARP // across)
        if self._buffer.is_half:
            # With warp specialisation, one warp has both strips of a block, one after the other.
            assert statistics.rows == 2 * height == self._buffer.rows
            with builder.when(builder.holds(below(own_row, 1), at_least(strip.top, height))):
                both = statistics.merge([x.get() for x in self._previous], summary, height)
                self._store(ZERO, strip.column, both)
            _set(self._previous, summary)
            return
        # The strip's own rows of the buffer have been read, so its summary can wait there.
        with builder.when(builder.holds(below(own_row, 1))):
            for number, value in enumerate(summary):
                self._buffer.overwrite(builder, strip.top + number, strip.column, value)

    def finish(self, thread: Index) -> None:
        builder, buffer, statistics = self._builder, self._buffer, self._statistics
        if buffer.is_half:
            return
        builder.barrier()
        across, blocks = buffer.columns // _STATISTIC_LANES, buffer.rows // statistics.rows
        with builder.when(builder.holds(below(thread, blocks * across))):
            block, vector = divmod(builder.assuming(thread, blocks * across), across)
            top, column = block * statistics.rows, vector * _STATISTIC_LANES
            strips = [
                [
                    buffer.read(builder, top + first + number, column, _STATISTIC_LANES)
                    for number in range(statistics.length)
                ]
                for first in range(0, statistics.rows, self._height)
            ]
            self._store(top, column, statistics.merge_all(strips, self._height))

    def _store(self, top: Index, column: Index, summary: Summary) -> None:
        builder, to, rows = self._builder, self._to, self._statistics.rows
        block, vector = (to.first_row + top) // rows, (to.first_column + column) // _STATISTIC_LANES
        blocks, vectors = to.rows // rows, to.columns // _STATISTIC_LANES
        with builder.when(builder.holds(below(block, blocks), below(vector, vectors))):
            columns = builder.assuming(vector, vectors) * _STATISTIC_LANES + lane(_STATISTIC_LANES)
            self._statistics.store(builder.assuming(block, blocks), columns, summary)


def run_epilogue(
    builder: Builder, buffer: EpilogueBuffer, thread: Index, to: Destination, unroll: int = 8
) -> None:
    """Run the epilogue on the whole buffer, with all the threads in the range of `thread`.

    A warp takes a *strip* at a time, which is one panel wide and gives each thread up to `unroll`
    rows. A thread keeps its columns for the whole strip, so it loads their bias only once. A larger
    `unroll` takes more registers.
    """
    lanes = next(n for n in (4, 2, 1) if to.columns % n == 0)
    across = min(PANEL // lanes, WARP)  # the threads that share one row
    warps, panels = (thread.high + 1) // WARP, buffer.columns // PANEL
    height = min(unroll * WARP // across, buffer.rows * panels // warps)
    strips = buffer.rows // height * panels
    assert strips % warps == 0
    own_row, own_vector = divmod(thread % WARP, across)
    statistics = _StripStatistics(builder, buffer, to, height) if to.statistics else None
    for iteration in builder.loop(strips // warps):
        down, panel = divmod(iteration * warps + thread // WARP, panels)
        rows = [first + own_row for first in range(0, height, WARP // across)]
        top = to.first_row + down * height
        is_begun = builder.holds(below(top, to.rows))
        is_whole = builder.holds(below(top + height - 1, to.rows))
        for across_panel in builder.loop(PANEL // (across * lanes)):
            column = panel * PANEL + (across_panel * across + own_vector) * lanes
            summary = statistics.own if statistics else []
            strip = _Strip(builder, buffer, to, down * height, rows, column, lanes, summary)
            if to.rows % height == 0:
                with builder.when(is_begun):
                    strip.run(_SPARE_REGISTERS + 4 * unroll, is_whole=True)
            elif to.rows < _LEAST_ROWS_FOR_TWO_PATHS:
                with builder.when(is_begun):
                    strip.run(2 * _SPARE_REGISTERS, is_whole=False)
            else:
                # Whole strips get code without a test for each row, so their rows can overlap.
                with builder.when(is_whole):
                    strip.run(_SPARE_REGISTERS + 4 * unroll, is_whole=True)
                with builder.when(is_begun & ~is_whole):
                    strip.run(_SPARE_REGISTERS, is_whole=False)
            if statistics:
                statistics.add(strip, own_row)
    if statistics:
        statistics.finish(thread)


def prefetch(builder: Builder, buffer: EpilogueBuffer, thread: Index, to: Destination) -> None:
    """Prefetch the large tensors that the epilogue will read, such as a residual."""

    def is_wanted(request: Prefetch) -> bool:
        return not request.is_written and request.address.buffer.size >= to.rows * to.columns

    across = buffer.columns // _CACHE_LINE
    for first in range(0, buffer.rows * across, thread.high + 1):
        row, line = divmod(thread + first, across)
        row = builder.clamp(to.first_row + row, to.rows)
        column = builder.clamp(to.first_column + line * _CACHE_LINE, to.columns)
        with builder.prefetching(is_wanted):
            to.store(row, column, builder.constant(0, Type.FLOAT))


def store_together(
    mma: Mma, accumulators: Sequence[Value], buffer: EpilogueBuffer, to: Destination
) -> None:
    """Buffer the accumulators and run the epilogue, with every thread of the group.

    The buffer reuses the memory of the operands' tiles, so a barrier comes first.
    """
    builder = mma.builder
    builder.barrier()
    buffer.write(mma, accumulators)
    builder.barrier()
    run_epilogue(builder, buffer, mma.thread, to)
