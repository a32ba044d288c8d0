"""Matrix products on tensor cores, with a multistage software pipeline.

A group (a thread block) computes one tile of the result. Each step of its main loop multiplies
TILE_K of the K axis, while the tiles of the next few steps are being loaded into a ring of stages
in shared memory. With wgmma, TMA loads them if both operands have tensor maps. Anything else, such
as the windows of an implicit GEMM convolution, is loaded by the threads: see `tiles`.

Here every thread loads, multiplies and stores. For Hopper's large products, `warp_specialised`
gives those jobs to different warps.
"""

import operator
from collections.abc import Callable

from gradloom.kernel.builder import Builder, at_least, below
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.values import Value
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.column_sums import ColumnSumsOfA
from gradloom.schedules.nvidia.epilogue import EpilogueBuffer, store_together
from gradloom.schedules.nvidia.grid import Grid, Load
from gradloom.schedules.nvidia.mma import (
    WARP,
    WARP_ROWS,
    Mma,
    WarpgroupMma,
    WarpMma,
    with_uniform_warp,
)
from gradloom.schedules.nvidia.tiles import PANEL, finish_copies, start_copies
from gradloom.schedules.nvidia.tiling import SHALLOW_TILING, TILE_K, Tiling, ranked_tilings
from gradloom.schedules.nvidia.tma import Mbarriers, acquire_tensor_maps, start_tma_loads
from gradloom.schedules.nvidia.warp_specialised import schedule_warp_specialised
from gradloom.schedules.problems import Matmul
from gradloom.schedules.tile_grid import split_shape


def _mma(builder: Builder, thread: Index, tiling: Tiling) -> tuple[Mma, int]:
    """This warp's share of the tile, and the number of columns in that share."""
    if tiling.uses_wgmma:
        return WarpgroupMma(builder, with_uniform_warp(builder, thread)), tiling.columns
    assert tiling.warp_columns is not None
    y, x = divmod(thread // WARP, tiling.warp_columns)
    height = tiling.rows * tiling.warp_columns // (tiling.threads // WARP)
    width = tiling.columns // tiling.warp_columns
    rows = [y * height + offset for offset in range(0, height, WARP_ROWS)]
    return WarpMma(builder, thread, rows, x * width), width


def _is_thin(problem: Matmul) -> bool:
    return problem.split_k is None and min(problem.shape.columns, problem.shape.k) < PANEL


def _suits_tma(problem: Matmul) -> bool:
    """Threads copy a thin product's tiles up to three times as fast as TMA does."""
    return problem.has_tensor_maps and not _is_thin(problem)


class _MatmulWriter:
    """Writes the code that each thread block runs."""

    def __init__(self, builder: Builder, problem: Matmul, tiling: Tiling) -> None:
        self.builder, self.tiling = builder, tiling
        self.grid = Grid(builder, problem, tiling)
        group, self.thread = builder.launch(self.grid.count, tiling.threads, tiling.blocks_per_sm)
        self.place, self.steps = self.grid.place(group), self.grid.steps
        self.mma, width = _mma(builder, self.thread, tiling)
        self.accumulators = [builder.local(zeros) for zeros in self.mma.zeros(width)]
        self.column_sums = None
        if problem.store_column_sum is not None:
            self.column_sums = ColumnSumsOfA(self.grid, self.place, self.thread)

    def run(self) -> None:
        tiling, grid = self.tiling, self.grid
        if tiling.uses_wgmma and _suits_tma(grid.problem):
            self._loop_with_tma()
        else:
            self._loop_with_copies()
        fragments = self.mma.wait([accumulator.get() for accumulator in self.accumulators])
        buffer = EpilogueBuffer(grid.memory, ZERO, tiling.rows, tiling.columns)
        store_together(self.mma, fragments, buffer, grid.destination(self.place))
        if self.column_sums is not None:
            self.column_sums.store()

    def _loads(self, step: Index) -> tuple[Load, Load]:
        return self.grid.loads(self.place, step, step % self.tiling.stages)

    def _multiply(self, step: Index, pending: int) -> None:
        tiles = self.grid.tiles(step % self.tiling.stages)
        fragments: list[Value] = [accumulator.get() for accumulator in self.accumulators]
        fragments = self.mma.wait(self.mma.start(fragments, *tiles, TILE_K), pending)
        for accumulator, value in zip(self.accumulators, fragments, strict=True):
            accumulator.set(value)
        if self.column_sums is not None:
            self.column_sums.add(tiles[0])

    def _loop_with_copies(self) -> None:
        builder, ahead = self.builder, self.tiling.stages - 1

        def start_loads(step: Index) -> Callable[[], None]:
            # An empty batch is committed too, so that each step adds exactly one.
            loads = self._loads(builder.assuming(step, self.steps)) if step.low < self.steps else ()
            return start_copies(builder, self.thread, loads, below(step, self.steps))

        # `store_from_registers` does nothing except on Turing, which has no cp.async. There a tile
        # waits in registers while the previous one is multiplied.
        for first in range(ahead):
            store_from_registers = start_loads(Index(first))
            store_from_registers()
        for step in builder.loop(self.steps):
            # After the barrier in `finish_copies`, no thread still reads the previous step's stage,
            # so the next loads may overwrite it.
            finish_copies(builder, pending=ahead - 1)
            store_from_registers = start_loads(step + ahead)
            self._multiply(step, pending=0)
            store_from_registers()

    def _loop_with_tma(self) -> None:
        builder, stages = self.builder, self.tiling.stages
        stage_full, is_first_thread = Mbarriers(builder, stages), below(self.thread, 1)
        with builder.when(builder.holds(is_first_thread)):
            acquire_tensor_maps(self.grid)
            stage_full.initialise(arrivals=1)
            ptx.fence_async_proxy(builder)
            for first in map(Index, range(min(stages, self.steps))):
                start_tma_loads(self._loads(first), stage_full.at(first))
        builder.barrier()
        for step in builder.loop(self.steps):
            stage_full.wait(step % stages, phase=step // stages)
            # This step's wgmma stays in flight while the previous step's stage is refilled.
            self._multiply(step, pending=1)
            if self.steps > stages:
                builder.barrier()
                refilled = step - 1 + stages
                is_due = at_least(step, 1), below(refilled, self.steps)
                with builder.when(builder.holds(is_first_thread, *is_due)):
                    start_tma_loads(self._loads(refilled), stage_full.at(refilled % stages))


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    shape = split_shape(problem.shape, problem.split_k or problem.shape.k)
    # Warp specialisation loads by TMA, and passes accumulators to its epilogue warps in 16 bits.
    may_specialise = _suits_tma(problem) and problem.may_round
    # The sums for a norm's gradient load several tensors, which is too much for those few warps.
    statistics = problem.statistics
    may_specialise &= statistics is None or all(statistics.has_spread)
    tilings = ranked_tilings(builder.capabilities, shape, may_specialise=may_specialise)
    if statistics is not None:  # something has to multiply during such a long epilogue
        tilings.sort(key=lambda x: x.blocks_per_sm == 1 and not x.is_warp_specialised)
    if _is_thin(problem) and shape.k <= 2 * TILE_K and tilings[0].uses_wgmma:
        tilings.insert(0, SHALLOW_TILING)
    # Each instruction sums in an order of its own, and warp specialisation also rounds.
    order = operator.attrgetter("uses_wgmma", "is_warp_specialised")
    tiling = builder.choose(tilings, None if problem.has_other_sums else order)
    if tiling.is_warp_specialised:
        schedule_warp_specialised(builder, problem, tiling)
    else:
        _MatmulWriter(builder, problem, tiling).run()
