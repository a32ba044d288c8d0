"""Matrix products on tensor cores, by groups whose threads all do the same.

A group computes one tile of the result, 64 of the depth at a step. The tiles of several steps are
on their way into a ring of stages in shared memory while an earlier one is multiplied. Plain
matrices come by the tensor memory accelerator where there is one; anything else, such as the
windows of a convolution, is copied by the threads. Hopper's large products go to `crews` instead.
"""

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.values import Value
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.column_sums import ColumnSumsOfA
from gradloom.schedules.nvidia.epilogue import Staging, store_together
from gradloom.schedules.nvidia.grid import Grid, Load
from gradloom.schedules.nvidia.mma import (
    WARP,
    WARP_ROWS,
    Mma,
    WarpgroupMma,
    WarpMma,
)
from gradloom.schedules.nvidia.tiles import finish_copies, start_copy
from gradloom.schedules.nvidia.tiling import TILE_K, Tiling, ranked_tilings, split_shape
from gradloom.schedules.nvidia.tma import Mbarriers, acquire_tensor_maps, start_tma_loads
from gradloom.schedules.nvidia.warp_specialised import schedule_warp_specialised
from gradloom.schedules.problems import Matmul


def _mma(builder: Builder, thread: Index, tiling: Tiling) -> tuple[Mma, int]:
    """The engine, and how many columns each warp has."""
    if tiling.warp_columns is None:
        return WarpgroupMma(builder, thread), tiling.columns
    y, x = divmod(thread // WARP, tiling.warp_columns)
    height = tiling.rows * tiling.warp_columns // (tiling.threads // WARP)
    width = tiling.columns // tiling.warp_columns
    rows = [y * height + offset for offset in range(0, height, WARP_ROWS)]
    return WarpMma(builder, thread, rows, x * width), width


class _Group:
    def __init__(self, builder: Builder, problem: Matmul, tiling: Tiling) -> None:
        self.builder, self.tiling = builder, tiling
        self.grid = Grid(builder, problem, tiling)
        group, self.thread = builder.launch(self.grid.count, tiling.threads, tiling.blocks_per_sm)
        self.place, self.steps = self.grid.place(group), self.grid.steps
        self.mma, width = _mma(builder, self.thread, tiling)
        self.sums = [builder.local(zeros) for zeros in self.mma.zeros(width)]
        self.column_sums = None
        if problem.store_column_sum is not None:
            self.column_sums = ColumnSumsOfA(self.grid, self.place, self.thread)

    def run(self) -> None:
        tiling, grid = self.tiling, self.grid
        if tiling.warp_columns is None and grid.problem.has_tensor_maps:
            self._multiply_delivered_tiles()
        else:
            self._multiply_copied_tiles()
        sums = self.mma.finish([total.get() for total in self.sums])
        staging = Staging(grid.memory, ZERO, tiling.rows, tiling.columns)
        store_together(self.mma, sums, staging, grid.destination(self.place))
        if self.column_sums is not None:
            self.column_sums.store()

    def _loads(self, step: Index) -> tuple[Load, Load]:
        return self.grid.loads(self.place, step, step % self.tiling.stages)

    def _multiply(self, step: Index, products_left: int) -> None:
        tiles = self.grid.tiles(step % self.tiling.stages)
        sums: list[Value] = [total.get() for total in self.sums]
        sums = self.mma.finish(self.mma.start(sums, *tiles, TILE_K), products_left)
        for total, value in zip(self.sums, sums, strict=True):
            total.set(value)
        if self.column_sums is not None:
            self.column_sums.add(tiles[0])

    def _multiply_copied_tiles(self) -> None:
        builder, ahead = self.builder, self.tiling.stages - 1

        def request(step: Index) -> None:
            if step.low < self.steps:
                with builder.when(builder.holds(below(step, self.steps))):
                    for load in self._loads(builder.assuming(step, self.steps)):
                        start_copy(load.tile, self.thread, load.source, load.outer, load.k)
            ptx.cp_async_commit(builder)  # even an empty one, which keeps the count

        for first in range(ahead):
            request(Index(first))
        for step in builder.loop(self.steps):
            # Past this barrier nobody still reads the step before, so its stage is free.
            finish_copies(builder, groups_left=ahead - 1)
            request(step + ahead)
            self._multiply(step, products_left=0)

    def _multiply_delivered_tiles(self) -> None:
        builder, stages = self.builder, self.tiling.stages
        delivered, is_leader = Mbarriers(builder, stages), below(self.thread, 1)
        with builder.when(builder.holds(is_leader)):
            acquire_tensor_maps(self.grid)
            delivered.open(senders=1)
            ptx.fence_async_proxy(builder)
            for first in map(Index, range(min(stages, self.steps))):
                start_tma_loads(self._loads(first), delivered.at(first))
        builder.barrier()
        for step in builder.loop(self.steps):
            delivered.wait(step % stages, turn=step // stages)
            # This step's product keeps the tensor cores busy while the last one's stage refills.
            self._multiply(step, products_left=1)
            if self.steps > stages:
                builder.barrier()
                refilled = step - 1 + stages
                with builder.when(builder.holds(is_leader, step - 1, below(refilled, self.steps))):
                    start_tma_loads(self._loads(refilled), delivered.at(refilled % stages))


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    part = split_shape(problem.shape, problem.split_k or problem.shape.k)
    may_specialise = problem.has_tensor_maps and problem.may_round
    tiling = builder.choose(
        ranked_tilings(builder.capabilities, part, may_specialise=may_specialise)
    )
    if tiling.is_warp_specialised:
        schedule_warp_specialised(builder, problem, tiling)
    else:
        _Group(builder, problem, tiling).run()
