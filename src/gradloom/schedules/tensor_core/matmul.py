"""Matrix products on tensor cores.

A group computes one tile of the result, 64 of the depth at a step. The tiles of several steps are
on their way into a ring of stages in shared memory while an earlier one is multiplied. Plain
matrices come by the tensor memory accelerator where there is one; anything else, such as the
windows of a convolution, is copied by the threads.
"""

import math

from gradloom.kernel import ptx
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Address, Value
from gradloom.schedules.problems import Matmul, ceiling_divide
from gradloom.schedules.tensor_core.engines import (
    WARP,
    WARP_ROWS,
    Engine,
    WarpEngine,
    WarpgroupEngine,
)
from gradloom.schedules.tensor_core.tiles import (
    PANEL,
    Source,
    Tile,
    finish_copies,
    start_copy,
    tile_words,
)
from gradloom.schedules.tensor_core.tiling import DEPTH, THREADS, Tiling, choose_tiling, part_shape

# Groups that run together go down this many tiles before they go across, so that they share both
# factors in the cache.
_BAND = 16
_MAILBOX_WORDS = 2


def _engine(builder: Builder, thread: Index, tiling: Tiling) -> tuple[Engine, int]:
    """The engine, and how many columns each warp has."""
    if tiling.warp_columns is None:
        return WarpgroupEngine(builder, thread), tiling.columns
    y, x = divmod(thread // WARP, tiling.warp_columns)
    height = tiling.rows * tiling.warp_columns // (THREADS // WARP)
    width = tiling.columns // tiling.warp_columns
    rows = [y * height + offset for offset in range(0, height, WARP_ROWS)]
    return WarpEngine(builder, thread, rows, x * width), width


class _Group:
    def __init__(self, builder: Builder, problem: Matmul) -> None:
        self.builder, self.problem, shape = builder, problem, problem.shape
        own = part_shape(shape, problem.part_depth or shape.depth)
        self.tiling = tiling = choose_tiling(builder.capabilities, own)
        down = ceiling_divide(shape.rows, tiling.rows)
        across = ceiling_divide(shape.columns, tiling.columns)
        group, self.thread = builder.launch(own.batch * down * across, THREADS, tiling.residency)
        band = math.gcd(down, _BAND) if across > _BAND else 1
        self.result, place = divmod(group, down * across)
        self.first_row = (place // (band * across) * band + place % band) * tiling.rows
        self.first_column = place // band % across * tiling.columns
        part, batch = divmod(self.result, shape.batch)
        self.first_depth = part * own.depth
        self.steps = ceiling_divide(own.depth, DEPTH)

        self.memory = builder.array(tiling.words + tiling.stages * _MAILBOX_WORDS)
        self.sources = (
            Source(problem.a, batch, shape.rows, shape.depth),
            Source(problem.b, batch, shape.columns, shape.depth),
        )
        self.engine, width = _engine(builder, self.thread, tiling)
        self.sums = [builder.local(zeros) for zeros in self.engine.zeros(width)]

    def run(self) -> None:
        problem, tiling = self.problem, self.tiling
        if tiling.warp_columns is None and problem.a.tile_map and problem.b.tile_map:
            self._multiply_delivered_tiles()
        else:
            self._multiply_copied_tiles()
        self.engine.store(
            self.engine.finish([total.get() for total in self.sums]),
            self.memory,
            (tiling.rows, tiling.columns),
            (self.first_row, self.first_column, problem.shape.rows, problem.shape.columns),
            lambda row, column, value: problem.store(self.result, row, column, value),
        )

    def _tiles(self, step: Index) -> tuple[Tile, Tile]:
        tiling, (a, b) = self.tiling, self.sources
        origin = step % tiling.stages * tiling.stage_words

        def tile(origin: Index, outer: int, source: Source) -> Tile:
            is_transposed = not source.factor.is_contiguous_in_depth
            return Tile(self.builder, self.memory, origin, outer, DEPTH, is_transposed)

        second = origin + tile_words(tiling.rows, DEPTH)
        return tile(origin, tiling.rows, a), tile(second, tiling.columns, b)

    def _loads(self, step: Index) -> list[tuple[Tile, Source, Index, Index]]:
        """For each factor: where its tile of this step goes, and comes from."""
        corners = (self.first_row, self.first_column)
        depth = self.first_depth + step * DEPTH
        both = zip(self._tiles(step), self.sources, corners, strict=True)
        return [(tile, source, outer, depth) for tile, source, outer in both]

    def _multiply(self, step: Index, products_left: int) -> None:
        sums: list[Value] = [total.get() for total in self.sums]
        sums = self.engine.finish(self.engine.start(sums, *self._tiles(step), DEPTH), products_left)
        for total, value in zip(self.sums, sums, strict=True):
            total.set(value)

    def _multiply_copied_tiles(self) -> None:
        builder, ahead = self.builder, self.tiling.stages - 1

        def request(step: Index) -> None:
            if step.low < self.steps:
                with builder.when(builder.holds(below(step, self.steps))):
                    for tile, source, outer, depth in self._loads(
                        builder.assuming(step, self.steps)
                    ):
                        start_copy(tile, self.thread, source, outer, depth)
            ptx.end_copy_group(builder)  # even an empty one, which keeps the count

        for first in range(ahead):
            request(Index(first))
        for step in builder.loop(self.steps):
            # Past this barrier nobody still reads the step before, so its stage is free.
            finish_copies(builder, groups_left=ahead - 1)
            request(step + ahead)
            self._multiply(step, products_left=0)

    def _mailbox(self, step: Index) -> Address:
        stage = step % self.tiling.stages
        return self.builder.address(self.memory, stage * _MAILBOX_WORDS + self.tiling.words)

    def _tile_map(self, tile: Tile, source: Source) -> Address:
        assert source.factor.tile_map is not None
        return self.builder.address(source.factor.tile_map((PANEL, tile.rows)), ZERO)

    def _order(self, step: Index) -> None:
        """Have the accelerator bring the step's tiles, a panel at a time."""
        builder, mailbox = self.builder, self._mailbox(step)
        ptx.expect_bytes(mailbox, 4 * self.tiling.stage_words)
        for tile, source, outer, depth in self._loads(step):
            row, column = (depth, outer) if tile.is_transposed else (outer, depth)
            for panel in range(tile.columns // PANEL):
                ptx.start_tile_copy(
                    builder.address(self.memory, tile.origin + panel * tile.panel_words),
                    self._tile_map(tile, source),
                    builder.integer(column + panel * PANEL),
                    builder.integer(row),
                    mailbox,
                )

    def _multiply_delivered_tiles(self) -> None:
        builder, stages = self.builder, self.tiling.stages
        is_leader = below(self.thread, 1)
        with builder.when(builder.holds(is_leader)):
            for tile, source, *_ in self._loads(ZERO):
                ptx.adopt_tile_map(self._tile_map(tile, source))
            for stage in range(stages):
                ptx.open_mailbox(self._mailbox(Index(stage)))
            ptx.publish_to_warpgroups(builder)
            for first in range(min(stages, self.steps)):
                self._order(Index(first))
        builder.barrier()
        for step in builder.loop(self.steps):
            ptx.wait_for_delivery(self._mailbox(step), builder.integer(step // stages % 2))
            # This step's product keeps the tensor cores busy while the last one's stage refills.
            self._multiply(step, products_left=1)
            if self.steps > stages:
                builder.barrier()
                refilled = step - 1 + stages
                with builder.when(builder.holds(is_leader, step - 1, below(refilled, self.steps))):
                    self._order(refilled)


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    _Group(builder, problem).run()
