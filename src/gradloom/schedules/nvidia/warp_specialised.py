"""Large products on Hopper, by groups whose warps form three crews.

    loader ── ring of tiles ──> multipliers ── staged sums ──> finishers

Each multiprocessor has one group, which takes one tile of the result after another. One thread
orders the factors from the tensor memory accelerator. Two warpgroups multiply, each its own *slab*
of 64 rows, and leave their sums to three warps that run the epilogue. So an activation or a
residual costs the tensor cores no time: they have gone on to the next tile by then.

The crews meet at no barrier. Each hand-over has a mbarrier that says "filled" and one that says
"emptied". A mbarrier tells only whether it has been complete an odd or an even number of times,
which is enough because no crew can get a whole turn ahead of the next.

Sums are staged as bfloat16. In float32 they would take the room of the ring's fourth stage, without
which the multipliers wait for memory a tenth of the time.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from gradloom.kernel.builder import Builder, below, within
from gradloom.kernel.index import ZERO, Index
from gradloom.schedules.nvidia import epilogue, ptx
from gradloom.schedules.nvidia.epilogue import Staging, staging_words
from gradloom.schedules.nvidia.grid import Grid, Place
from gradloom.schedules.nvidia.mma import WARP, WARPGROUP, WARPGROUP_ROWS, WarpgroupMma
from gradloom.schedules.nvidia.tiles import PANEL
from gradloom.schedules.nvidia.tiling import TILE_K, Tiling, last_width
from gradloom.schedules.nvidia.tma import Mbarriers, acquire_tensor_maps, start_tma_loads
from gradloom.schedules.problems import Matmul, ceiling_divide

# With more steps than this, what was fetched at a tile's start has left the cache by its end.
_MOST_STEPS_AHEAD = 16
_FINISHER_TURNS = 16  # they are few, so each must have many loads under way


class _Group:
    def __init__(self, builder: Builder, problem: Matmul, tiling: Tiling) -> None:
        self.builder, self.tiling = builder, tiling
        self.grid = Grid(builder, problem, tiling)
        self.slabs = tiling.rows // WARPGROUP_ROWS
        self.slab_finishers = tiling.columns // PANEL * WARP
        self.delivered, self.multiplied = (Mbarriers(builder, tiling.stages) for _ in range(2))
        self.staged, self.finished = (Mbarriers(builder, self.slabs) for _ in range(2))
        self.last_width = last_width(problem.shape, tiling)
        self.groups = self._count_groups()
        threads = self.slabs * (WARPGROUP + self.slab_finishers) + WARP
        self.group, self.thread = builder.launch(self.groups, threads, blocks_per_sm=1)

    def _count_groups(self) -> int:
        count, processors = self.grid.count, self.builder.capabilities.processors
        if self.last_width == self.tiling.columns or count <= processors:
            return ceiling_divide(count, ceiling_divide(count, processors))  # more would only wait
        # With a common factor, some groups would get all the narrow tiles.
        return next(n for n in range(processors, 0, -1) if math.gcd(n, self.grid.across) == 1)

    def run(self) -> None:
        builder = self.builder
        multipliers, finishers = self.slabs * WARPGROUP, self.slabs * self.slab_finishers
        with builder.when(builder.holds(below(self.thread, 1))):
            self.delivered.open(senders=1)
            self.multiplied.open(senders=multipliers // WARP)
            self.staged.open(senders=WARPGROUP)
            self.finished.open(senders=self.slab_finishers)
            ptx.fence_async_proxy(builder)
        builder.barrier()
        with self._crew(multipliers + finishers, 1):
            self._load()
        with self._crew(0, multipliers) as thread:
            self._multiply(thread)
        with self._crew(multipliers, finishers) as thread:
            self._finish(thread)

    @contextmanager
    def _crew(self, first: int, threads: int) -> Iterator[Index]:
        """The code of some threads, which it sees numbered from 0."""
        builder, own = self.builder, self.thread - first
        with builder.when(builder.holds(*within(own, threads))):
            yield builder.index(builder.integer(own), 0, threads - 1)
            ptx.exit_thread(builder)

    def _places(self) -> Iterator[tuple[Index, Place]]:
        """Each of this group's rounds, and its tile."""
        builder, count = self.builder, self.grid.count
        for round_ in builder.between(ZERO, (count - 1 - self.group) // self.groups + 1):
            number = builder.assuming(round_ * self.groups + self.group, count)
            yield round_, self.grid.place(number)

    def _turn_and_stage(self, round_: Index, step: Index) -> tuple[Index, Index]:
        return divmod(round_ * self.grid.steps + step, self.tiling.stages)

    def _staging(self, slab: Index) -> Staging:
        columns = self.tiling.columns
        origin = (
            slab * staging_words(WARPGROUP_ROWS, columns, is_half=True) + self.tiling.ring_words
        )
        return Staging(self.grid.memory, origin, WARPGROUP_ROWS, columns, is_half=True)

    def _load(self) -> None:
        grid = self.grid
        acquire_tensor_maps(grid)
        for round_, place in self._places():
            for step in self.builder.loop(grid.steps):
                turn, stage = self._turn_and_stage(round_, step)
                self.multiplied.wait(stage, turn - 1)
                start_tma_loads(grid.loads(place, step, stage), self.delivered.at(stage))

    def _multiply(self, thread: Index) -> None:
        builder, columns = self.builder, self.tiling.columns
        for round_, place in self._places():
            if self.last_width == columns or self.grid.across == 1:
                self._multiply_tile(thread, round_, self.last_width)
                continue
            is_last = builder.holds(place.first_column - (self.grid.across - 1) * columns)
            for condition, width in (~is_last, columns), (is_last, self.last_width):
                with builder.when(condition):
                    self._multiply_tile(thread, round_, width)

    def _multiply_tile(self, thread: Index, round_: Index, width: int) -> None:
        builder, steps = self.builder, self.grid.steps
        slab, own = divmod(thread, WARPGROUP)
        mma = WarpgroupMma(builder, thread)

        def hand_back(step: Index) -> None:
            """Each warp says that it has done with the stage of a step, if there is such a step."""
            with builder.when(builder.holds(below(thread % WARP, 1), step)):
                ptx.mbarrier_arrive(
                    builder, self.multiplied.at(self._turn_and_stage(round_, step)[1])
                )

        total = builder.local(*mma.zeros(width))
        for step in builder.loop(steps):
            turn, stage = self._turn_and_stage(round_, step)
            self.delivered.wait(stage, turn)
            sums = mma.start([total.get()], *self.grid.tiles(stage), TILE_K)
            total.set(*mma.finish(sums, products_left=1))
            hand_back(step - 1)
        sums = mma.finish([total.get()])
        hand_back(Index(steps - 1))
        self.finished.wait(slab, round_ - 1)
        self._staging(slab).write(WarpgroupMma(builder, own), sums)
        ptx.mbarrier_arrive(builder, self.staged.at(slab))

    def _finish(self, thread: Index) -> None:
        builder = self.builder
        slab, own = divmod(thread, self.slab_finishers)
        staging = self._staging(slab)
        for round_, place in self._places():
            to = self.grid.destination(
                place._replace(first_row=place.first_row + slab * WARPGROUP_ROWS)
            )
            if self.grid.steps <= _MOST_STEPS_AHEAD:
                epilogue.prefetch(builder, staging, own, to)
            self.staged.wait(slab, round_)
            epilogue.finish(builder, staging, own, to, _FINISHER_TURNS)
            ptx.mbarrier_arrive(builder, self.finished.at(slab))


def schedule_warp_specialised(builder: Builder, problem: Matmul, tiling: Tiling) -> None:
    _Group(builder, problem, tiling).run()
