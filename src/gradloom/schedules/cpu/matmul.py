"""Matrix products on a CPU.

A task computes one block of the result. For each slab of the depth it copies its part of B into
*panels* one register tile wide, which stay in the second-level cache. Then it copies A a few
*strips* at a time, each one register tile high, which stay in the first. The inner loop multiplies
a strip by a panel with the whole tile in registers. Copying makes both contiguous, whatever views
or convolution windows they came through.
"""

import math
from typing import NamedTuple

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Type, Value
from gradloom.schedules.cpu.maps import LINE
from gradloom.schedules.problems import Matmul, MatmulShape, ceiling_divide, round_up

_LONGEST_SLAB = 384
_PANEL_FLOATS = 64 * 1024  # of B at a time: half of a small second-level cache
_MOST_BLOCK_ROWS = 528
_MOST_BLOCK_COLUMNS = 512
_STRIPS_AT_A_TIME = 8  # when A's rows are adjacent, so that whole cache lines are used
_WIDEST_COPY = 32  # floats that share one address calculation
_SMALLEST_TASK = 2**18  # multiplications


def depth_of_one_kernel(capabilities: Capabilities, shape: MatmulShape) -> int:
    """Split a deep product with a small result, such as a convolution's weight gradient."""
    is_small = shape.batch * shape.rows * shape.columns <= 2**16
    if not is_small or shape.depth < 4096:
        return shape.depth
    return round_up(ceiling_divide(shape.depth, min(32, shape.depth // 512)), _WIDEST_COPY)


class _Blocking(NamedTuple):
    tile_rows: int
    tile_columns: int
    block_rows: int
    block_columns: int
    slab: int


def _even_size(extent: int, parts: int, multiple: int) -> int:
    return round_up(ceiling_divide(extent, parts), multiple)


def _choose_blocking(capabilities: Capabilities, shape: MatmulShape) -> _Blocking:
    lanes = capabilities.lanes
    # The tile, a row of the panel and one element of the strip must fit the registers together.
    vectors = min(capabilities.vector_registers // 8, ceiling_divide(shape.columns, lanes))
    most_rows = min(lanes, (capabilities.vector_registers - vectors - 2) // vectors)
    tile_rows = _even_size(shape.rows, ceiling_divide(shape.rows, most_rows), 1)
    tile_columns = vectors * lanes
    slab = _even_size(shape.depth, ceiling_divide(shape.depth, _LONGEST_SLAB), _WIDEST_COPY)
    slab = min(slab, shape.depth)

    # Each cut across the rows copies B once more, and each cut across the columns A. Take the cuts
    # whose slowest core ends first, counting a copy as so many multiplications.
    widest = min(_MOST_BLOCK_COLUMNS, _PANEL_FLOATS // slab)
    fewest_down = ceiling_divide(shape.rows, _MOST_BLOCK_ROWS)
    fewest_across = ceiling_divide(shape.columns, widest)
    cuts = range(4 * capabilities.processors)
    blocks = {
        (
            _even_size(shape.rows, fewest_down + down, tile_rows),
            _even_size(shape.columns, fewest_across + across, tile_columns),
        )
        for down in cuts
        for across in cuts
    }

    def finishing_time(block: tuple[int, int]) -> float:
        rows, columns = block
        tasks = shape.batch * ceiling_divide(shape.rows, rows)
        tasks *= ceiling_divide(shape.columns, columns)
        one = (rows * columns + lanes * (rows + 2 * columns)) * shape.depth + _SMALLEST_TASK / 4
        # Cores never quite keep step, which costs a part of a task.
        return (ceiling_divide(tasks, capabilities.processors) + 0.15) * one

    return _Blocking(tile_rows, tile_columns, *min(sorted(blocks), key=finishing_time), slab)


def _transposed(builder: Builder, rows: list[Value]) -> list[Value]:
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


class _Task:
    def __init__(self, builder: Builder, problem: Matmul) -> None:
        self.builder, self.problem, self.shape = builder, problem, problem.shape
        self.lanes = builder.capabilities.lanes
        self.blocking = blocking = _choose_blocking(builder.capabilities, self.shape)
        down = ceiling_divide(self.shape.rows, blocking.block_rows)
        across = ceiling_divide(self.shape.columns, blocking.block_columns)
        task, _ = builder.launch(self.shape.batch * down * across)
        self.batch = task // (down * across)
        self.first_row = task // across % down * blocking.block_rows
        self.first_column = task % across * blocking.block_columns

        self.slabs = ceiling_divide(self.shape.depth, blocking.slab)
        strips = blocking.block_rows // blocking.tile_rows
        self.is_a_by_rows = problem.a.is_contiguous_in_depth or self.shape.rows == 1
        self.strips_at_a_time = 1 if self.is_a_by_rows else min(strips, _STRIPS_AT_A_TIME)
        self.strip_size = round_up(blocking.slab, self.lanes) * self.lanes
        self.strips = builder.array(self.strips_at_a_time * self.strip_size)
        self.panels = builder.array(blocking.block_columns * blocking.slab)
        # Finished sums pass through here, so that the code that stores them is written once and
        # not for every register. Sums of several slabs wait here for the whole block.
        rows_held = blocking.tile_rows if self.slabs == 1 else blocking.block_rows
        self.sums = builder.array(rows_held * blocking.block_columns)

    def run(self) -> None:
        builder, shape, blocking = self.builder, self.shape, self.blocking
        strips = blocking.block_rows // blocking.tile_rows
        first_strip = self.first_row // blocking.tile_rows
        last_strip = ceiling_divide(shape.rows, blocking.tile_rows)
        for slab in builder.loop(self.slabs):
            start = slab * blocking.slab
            self._copy_panels(start)
            for turn in builder.loop(ceiling_divide(strips, self.strips_at_a_time)):
                first = turn * self.strips_at_a_time
                if not self.is_a_by_rows:
                    self._copy_strips_by_depth(first_strip + first, start)
                for strip in builder.loop(self.strips_at_a_time, first, strips):
                    with builder.when(builder.holds(below(first_strip + strip, last_strip))):
                        row = builder.assuming(first_strip + strip, last_strip) * blocking.tile_rows
                        if self.is_a_by_rows:
                            self._copy_strip_by_rows(row, start)
                        self._finish_strip(strip, strip - first, row, slab)

    def _finish_strip(self, strip: Index, place: Index, first_row: Index, slab: Index) -> None:
        builder, shape, blocking = self.builder, self.shape, self.blocking
        held = ZERO if self.slabs == 1 else strip * (blocking.tile_rows * blocking.block_columns)
        first_panel = self.first_column // blocking.tile_columns
        for panel in builder.loop(
            blocking.block_columns // blocking.tile_columns,
            first_panel,
            ceiling_divide(shape.columns, blocking.tile_columns),
        ):
            with builder.prefetching():
                self._rehearse_stores(first_row, panel, slab)
                self._rehearse_next_strips(first_row, place, panel - first_panel, slab)
            self._multiply_tile(place, panel - first_panel, slab, held)
        with builder.when(builder.holds(slab - (self.slabs - 1))):
            for row in builder.loop(blocking.tile_rows, first_row, shape.rows):
                origin = held + (row - first_row) * blocking.block_columns - self.first_column
                for column in builder.vectors(
                    blocking.block_columns, self.first_column, shape.columns
                ):
                    total = builder.load(self.sums, origin + column)
                    self.problem.store(self.batch, row, column, total)

    # The inner loop leaves the path to memory idle, so each tile asks for a share of what the
    # copies and stores after it will need.

    def _rehearse_stores(self, first_row: Index, panel: Index, slab: Index) -> None:
        builder, shape, width = self.builder, self.shape, self.blocking.tile_columns
        with builder.when(builder.holds(slab - (self.slabs - 1))):
            for row in builder.loop(self.blocking.tile_rows, first_row, shape.rows):
                for offset in range(0, width, LINE):
                    column = builder.clamp(panel * width + offset, shape.columns)
                    self.problem.store(self.batch, row, column, builder.constant(0, Type.FLOAT))

    def _rehearse_next_strips(
        self, first_row: Index, place: Index, panel: Index, slab: Index
    ) -> None:
        builder, shape, blocking = self.builder, self.shape, self.blocking
        panels = blocking.block_columns // blocking.tile_columns
        if self.problem.a.run < LINE or panels < 4:
            return
        height = self.strips_at_a_time * blocking.tile_rows
        following = first_row - place * blocking.tile_rows + height
        row_step, depth_step = (1, LINE) if self.is_a_by_rows else (LINE, 1)
        share = ceiling_divide(blocking.slab // depth_step, panels * self.strips_at_a_time)
        first = slab * (blocking.slab // depth_step) + (place * panels + panel) * share
        for step in builder.loop(share, first, shape.depth // depth_step):
            for offset in range(0, height, row_step):
                row = builder.clamp(following + offset, shape.rows)
                self.problem.a.load(self.batch, row, step * depth_step)

    def _multiply_tile(self, strip: Index, panel: Index, slab: Index, held: Index) -> None:
        builder, blocking, lanes = self.builder, self.blocking, self.lanes
        offsets = range(0, blocking.tile_columns, lanes)
        origin = held + panel * blocking.tile_columns + lane(lanes)
        places = {
            (row, offset): origin + row * blocking.block_columns + offset
            for row in range(blocking.tile_rows)
            for offset in offsets
        }
        tile = {key: builder.local(builder.constant(0, Type.FLOAT, lanes)) for key in places}
        if self.slabs > 1:
            with builder.when(builder.holds(slab - 1)):
                for key, total in tile.items():
                    total.set(builder.load(self.sums, places[key]))

        start = slab * blocking.slab
        for depth in builder.loop(blocking.slab, start, self.shape.depth):
            step = depth - start
            across = (panel * blocking.slab + step) * blocking.tile_columns + lane(lanes)
            b = {offset: builder.load(self.panels, across + offset) for offset in offsets}
            for row in range(blocking.tile_rows):
                a = builder.load(self.strips, self._strip_place(strip, Index(row), step))
                for offset in offsets:
                    tile[row, offset].set(a.multiply_add(b[offset], tile[row, offset].get()))
        for key, total in tile.items():
            builder.store(self.sums, places[key], total.get())

    # A strip keeps the order that A has in memory, so copying it never transposes.

    def _strip_place(self, strip: Index, row: Index, step: Index) -> Index:
        if self.is_a_by_rows:
            return row * (self.strip_size // self.lanes) + step
        return strip * self.strip_size + step * self.lanes + row

    def _copy_strip_by_rows(self, first_row: Index, start: Index) -> None:
        builder = self.builder
        for offset in builder.loop(self.blocking.tile_rows):
            row = builder.clamp(first_row + offset, self.shape.rows)
            lanes = max(self.lanes, self.problem.a.run)
            for depth in builder.vectors(self.blocking.slab, start, self.shape.depth, lanes):
                value = self.problem.a.load(self.batch, row, depth)
                builder.store(self.strips, self._strip_place(ZERO, offset, depth - start), value)

    def _copy_strips_by_depth(self, first_strip: Index, start: Index) -> None:
        builder, rows, height = self.builder, self.shape.rows, self.blocking.tile_rows
        # A strip is read as a whole vector, of which only its height is used, if that stays inside.
        wide_strips = max(0, (rows - self.lanes) // height + 1)

        def copy(strip: Index, lanes: int, depth: Index) -> None:
            value = self.problem.a.load(self.batch, strip * height + lane(lanes), depth)
            if lanes < self.lanes:
                value = builder.pack([value[min(n, lanes - 1)] for n in range(self.lanes)])
            place = self._strip_place(strip - first_strip, lane(self.lanes), depth - start)
            builder.store(self.strips, place, value)

        for depth in builder.loop(self.blocking.slab, start, self.shape.depth):
            for strip in builder.loop(self.strips_at_a_time, first_strip, wide_strips):
                copy(strip, self.lanes, depth)
            for last in range(wide_strips, ceiling_divide(rows, height)):
                is_among = [last - first_strip, first_strip + (self.strips_at_a_time - 1 - last)]
                with builder.when(builder.holds(*is_among)):
                    copy(Index(last), min(height, rows - last * height), depth)

    # A panel is [depth, tile columns]. Columns past B's edge hold anything; they are never stored.

    def _panel_place(self, column: Index, step: Index) -> Index:
        width, size = self.blocking.tile_columns, self.blocking.tile_columns * self.blocking.slab
        panel = column // width - self.first_column // width
        return panel * size + step * width + column % width

    def _copy_panels(self, start: Index) -> None:
        builder, shape, blocking = self.builder, self.shape, self.blocking
        load, lanes = self.problem.b.load, self.lanes
        if not self.problem.b.is_contiguous_in_depth:
            wide = math.gcd(max(lanes, self.problem.b.run), blocking.block_columns)
            for depth in builder.loop(blocking.slab, start, shape.depth):
                for column in builder.vectors(
                    blocking.block_columns, self.first_column, shape.columns, wide
                ):
                    value = builder.splat(load(self.batch, column, depth), column.lanes)
                    for offset in range(0, column.lanes, lanes):
                        own = range(offset, min(offset + lanes, column.lanes))
                        first = self._panel_place(column.at_lane(offset), depth - start)
                        part = builder.pick([value], own) if column.lanes > 1 else value
                        builder.store(self.panels, first + lane(len(own)), part)
            return
        for vector in builder.loop(
            blocking.block_columns // lanes,
            self.first_column // lanes,
            ceiling_divide(shape.columns, lanes),
        ):
            columns = [builder.clamp(vector * lanes + n, shape.columns) for n in range(lanes)]
            for depth in builder.vectors(blocking.slab, start, shape.depth):
                square = [load(self.batch, column, depth) for column in columns]
                if depth.lanes == lanes:
                    steps = _transposed(builder, square)
                else:
                    steps = [builder.pack([row[n] for row in square]) for n in range(depth.lanes)]
                for n, value in enumerate(steps):
                    place = self._panel_place(
                        vector * lanes + lane(lanes), depth.at_lane(n) - start
                    )
                    builder.store(self.panels, place, value)


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    _Task(builder, problem).run()
