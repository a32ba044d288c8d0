"""Matrix products on a CPU, with packed operands and a register-tile microkernel, as in BLIS.

A task computes one block of the result. For each K-block it packs its part of B into *panels* one
register tile wide, which stay in the L2 cache. Then it takes A a *strip* at a time, one tile high,
which stays in the L1 cache. The microkernel multiplies each strip by each panel.
"""

import math
from functools import partial

from gradloom.kernel.builder import Builder, at_least
from gradloom.kernel.capabilities import MatrixInterface
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.cpu import amx, pairs
from gradloom.schedules.cpu.blocking import ranked_blockings
from gradloom.schedules.cpu.maps import CACHE_LINE
from gradloom.schedules.cpu.packing import Matrix, Panels, is_read_in_place, strips_of
from gradloom.schedules.cpu.tiles import MultiplyAdd, Tile, steps
from gradloom.schedules.problems import Matmul, ceiling_divide

# An activation is a long chain of dependent instructions, so several go side by side.
_VECTORS_STORED_TOGETHER = 4


class _Task:
    def __init__(self, builder: Builder, problem: Matmul, multiply_add: MultiplyAdd) -> None:
        self.builder, self.problem, self.shape = builder, problem, problem.shape
        self.multiply_add = multiply_add
        copies_a = not is_read_in_place(problem.a)
        blockings = ranked_blockings(builder.capabilities, problem.shape, copies_a=copies_a)
        self.block = block = builder.choose(blockings)
        shape, tile = problem.shape, block.tile
        down = ceiling_divide(shape.rows, block.rows)
        across = ceiling_divide(shape.columns, block.columns)
        task, _ = builder.launch(shape.batch * down * across)
        self.batch = task // (down * across)
        self.first_strip = task // across % down * (block.rows // tile.rows)
        self.first_column = task % across * block.columns
        self.k_blocks = ceiling_divide(shape.k, block.k_block)

        self.a = Matrix(problem.a, self.batch, shape.rows, shape.k)
        self.b = Matrix(problem.b, self.batch, shape.columns, shape.k)
        self.strips = strips_of(builder, self.a, tile.rows, block.k_block, block.rows // tile.rows)
        self.panels = Panels(builder, self.b, tile.columns, block.columns, block.k_block)
        # Finished accumulators pass through this array, so that the epilogue's code is written once
        # and not for every register. With several K-blocks, it holds the whole block between them.
        self.accumulators = builder.array(
            (tile.rows if self.k_blocks == 1 else block.rows) * block.columns
        )

    def run(self) -> None:
        builder, block, together = self.builder, self.block, self.strips.count
        all_strips = ceiling_divide(self.shape.rows, block.tile.rows)
        stop = builder.clamp(self.first_strip + block.rows // block.tile.rows, all_strips + 1)
        for k_block in builder.loop(self.k_blocks):
            self.panels.copy(self.first_column, k_block * block.k_block)
            for iteration in builder.between(
                ZERO, (stop - self.first_strip + together - 1) // together
            ):
                first = builder.assuming(self.first_strip + iteration * together, all_strips)
                self.strips.copy(first, k_block * block.k_block)
                for place in builder.loop(together):
                    with builder.when(builder.holds(stop - 1 - first - place)):
                        strip = builder.assuming(first + place, all_strips)
                        self._multiply_strip(strip, place, k_block)

    def _multiply_strip(self, strip: Index, place: Index, k_block: Index) -> None:
        builder, shape, block, tile = self.builder, self.shape, self.block, self.block.tile
        held = (
            ZERO if self.k_blocks == 1 else (strip - self.first_strip) * tile.rows * block.columns
        )
        first_panel = self.first_column // tile.columns
        all_panels = ceiling_divide(shape.columns, tile.columns)
        for panel in builder.loop(block.columns // tile.columns, first_panel, all_panels):
            with builder.prefetching():
                self._prefetch_stores(strip, panel, k_block)
                self._prefetch_next_strips(strip, place, panel - first_panel, k_block)
            self._multiply_tile(strip, place, panel - first_panel, k_block, held)
        with builder.when(builder.holds(at_least(k_block, self.k_blocks - 1))):
            self._store_strip(strip, held)

    def _multiply_tile(
        self, strip: Index, place: Index, panel: Index, k_block: Index, held: Index
    ) -> None:
        builder, block, start = self.builder, self.block, k_block * self.block.k_block

        def held_at(row: int, column: Index) -> Index:
            return held + row * block.columns + panel * block.tile.columns + column

        tile = Tile(builder, block.tile)
        if self.k_blocks > 1:
            with builder.when(builder.holds(at_least(k_block, 1))):
                tile.fill(lambda row, column: builder.load(self.accumulators, held_at(row, column)))
        load_a = self.strips.reader(strip, place, start)
        for k in steps(builder, start, start + block.k_block, self.shape.k):
            load_b = partial(self.panels.load, panel, k - start)
            tile.add_step(partial(load_a, k), load_b, self.multiply_add)
        for row, column, total in tile.sums():
            builder.store(self.accumulators, held_at(row, column), total)

    def _store_strip(self, strip: Index, held: Index) -> None:
        builder, shape, block = self.builder, self.shape, self.block
        lanes = math.gcd(_VECTORS_STORED_TOGETHER * builder.capabilities.lanes, block.columns)
        for row in builder.loop(block.tile.rows, strip * block.tile.rows, shape.rows):
            origin = held + (row - self.strips.top(strip)) * block.columns - self.first_column
            for column in builder.vectors(block.columns, self.first_column, shape.columns, lanes):
                self.problem.store(
                    self.batch, row, column, builder.load(self.accumulators, origin + column)
                )

    # The microkernel leaves the memory bus idle, so each tile prefetches a share of what the
    # packing and the epilogue will need next.

    def _prefetch_stores(self, strip: Index, panel: Index, k_block: Index) -> None:
        builder, shape, tile = self.builder, self.shape, self.block.tile
        with builder.when(builder.holds(at_least(k_block, self.k_blocks - 1))):
            for row in builder.loop(tile.rows, self.strips.top(strip)):
                for offset in range(0, tile.columns, CACHE_LINE):
                    column = builder.clamp(panel * tile.columns + offset, shape.columns)
                    self.problem.store(self.batch, row, column, builder.constant(0, Type.FLOAT))

    def _prefetch_next_strips(
        self, strip: Index, place: Index, panel: Index, k_block: Index
    ) -> None:
        builder, shape, block, together = self.builder, self.shape, self.block, self.strips.count
        panels = block.columns // block.tile.columns
        if self.problem.a.vector_width < CACHE_LINE or panels < 4:
            return
        height = together * block.tile.rows
        following = (strip - place) * block.tile.rows + height
        row_step, k_stride = (1, CACHE_LINE) if self.problem.a.is_k_major else (CACHE_LINE, 1)
        share = ceiling_divide(block.k_block // k_stride, panels * together)
        first = k_block * (block.k_block // k_stride) + (place * panels + panel) * share
        for step in builder.loop(share, first, shape.k // k_stride):
            for offset in range(0, height, row_step):
                self.a.load(builder.clamp(following + offset, shape.rows), step * k_stride)


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    paired = pairs.in_pairs(builder, problem)
    interfaces = {shape.interface for shape in builder.capabilities.matrices}
    if paired and MatrixInterface.DOT_PAIRS in interfaces:
        _Task(builder, paired, pairs.dot_pairs).run()
    elif paired and MatrixInterface.AMX in interfaces and amx.is_worthwhile(paired.shape):
        amx.schedule_matmul(builder, paired)
    else:
        _Task(builder, problem, Value.multiply_add).run()
