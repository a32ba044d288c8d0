"""Warp specialisation: a persistent kernel for large matrix products on Hopper.

    producer ── ring of tiles ──> consumer warps ── epilogue buffers ──> epilogue warps

Each SM runs one group, which computes one tile of the result after another. The producer is a
single thread that issues TMA loads. Two consumer warpgroups run wgmma, each on its own 64 rows, and
each leaves its accumulators in shared memory for three epilogue warps. So an activation or a
residual costs the tensor cores little time: they have gone on to the next tile by then.

The consumers are the group's last warps. A scheduler seems to prefer those, so an epilogue with
much arithmetic delays their next wgmma less.

After the start, the roles never meet at a group barrier. Each buffer between two roles has one
mbarrier that says "full" and one that says "empty". An mbarrier shows only the parity of its phase,
which is enough because no role can get a whole phase ahead of the next.

The epilogue buffers hold 16-bit floats. In float32 they would take the room of the ring's fourth
stage, without which the consumers wait for memory a tenth of the time.

There are no clusters, because multicasting the tiles of B to two groups gains nothing here, even at
the card's power limit. More epilogue warps do not fit: each thread needs wgmma's 122 registers from
the launch on, whatever `setmaxnreg` does later.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from gradloom.kernel.builder import Builder, at_least, below, within
from gradloom.kernel.index import ZERO, Index
from gradloom.schedules.nvidia import epilogue, ptx
from gradloom.schedules.nvidia.epilogue import EpilogueBuffer, epilogue_buffer_words
from gradloom.schedules.nvidia.grid import Grid
from gradloom.schedules.nvidia.mma import (
    WARP,
    WARPGROUP,
    WARPGROUP_ROWS,
    WarpgroupMma,
    with_uniform_warp,
)
from gradloom.schedules.nvidia.tiles import PANEL
from gradloom.schedules.nvidia.tiling import TILE_K, Tiling, last_width
from gradloom.schedules.nvidia.tma import Mbarriers, acquire_tensor_maps, start_tma_loads
from gradloom.schedules.problems import Matmul, ceiling_divide, round_up
from gradloom.schedules.tile_grid import Place

# The epilogue's inputs are prefetched when a tile starts, unless its K loop has more steps than
# this. They would then leave the cache again before the tile ends.
_MOST_STEPS_AHEAD = 16
_EPILOGUE_UNROLL = 16  # Epilogue warps are few, so each must have many loads in flight.


class _MatmulWriter:
    """Writes the code that each thread block runs."""

    def __init__(self, builder: Builder, problem: Matmul, tiling: Tiling) -> None:
        self.builder, self.tiling = builder, tiling
        self.grid = Grid(builder, problem, tiling)
        self.warpgroups = tiling.rows // WARPGROUP_ROWS
        # Each consumer warpgroup has one epilogue warp for each panel of columns.
        self.epilogue_threads = tiling.columns // PANEL * WARP
        self.stage_full, self.stage_empty = (Mbarriers(builder, tiling.stages) for _ in range(2))
        self.buffer_full, self.buffer_empty = (
            Mbarriers(builder, self.warpgroups) for _ in range(2)
        )
        self.last_width = last_width(problem.shape, tiling)
        self.groups = self._count_groups()
        self.producer = self.warpgroups * self.epilogue_threads
        self.first_consumer = round_up(self.producer + WARP, WARPGROUP)
        threads = self.first_consumer + self.warpgroups * WARPGROUP
        self.group, self.thread = builder.launch(self.groups, threads, blocks_per_sm=1)

    def _count_groups(self) -> int:
        count, processors = self.grid.count, self.builder.capabilities.processors
        if self.last_width == self.tiling.columns or count <= processors:
            # Launch the fewest groups that need no extra wave of tiles.
            return ceiling_divide(count, ceiling_divide(count, processors))
        # The last tile of each row is thinner, and so quicker. If the number of groups shared a
        # factor with the tiles in a row, the same groups would get all of those.
        return next(n for n in range(processors, 0, -1) if math.gcd(n, self.grid.across) == 1)

    def run(self) -> None:
        builder = self.builder
        consumers, epilogues = self.warpgroups * WARPGROUP, self.warpgroups * self.epilogue_threads
        with builder.when(builder.holds(below(self.thread, 1))):
            self.stage_full.initialise(arrivals=1)
            self.stage_empty.initialise(arrivals=consumers // WARP)
            self.buffer_full.initialise(arrivals=WARPGROUP)
            self.buffer_empty.initialise(arrivals=self.epilogue_threads)
            ptx.fence_async_proxy(builder)
        builder.barrier()
        thread = with_uniform_warp(builder, self.thread)
        # TMA's instructions are cheaper where the assembler can see that only one thread runs them.
        is_producer = within(self.thread - self.producer, 1)
        with self._role(thread, self.producer, WARP), builder.when(builder.holds(*is_producer)):
            self._produce()
        with self._role(thread, self.first_consumer, consumers) as own:
            self._consume(own)
        with self._role(thread, 0, epilogues) as own:
            self._run_epilogue(own)

    @contextmanager
    def _role(self, thread: Index, first: int, threads: int) -> Iterator[Index]:
        """Code for `threads` threads in whole warps, from `first` on. It numbers them from 0."""
        builder, warp, warps = self.builder, thread // WARP - first // WARP, threads // WARP
        with builder.when(builder.holds(*within(warp, warps))):
            yield builder.index(builder.integer(warp), 0, warps - 1) * WARP + thread % WARP
            ptx.exit_thread(builder)

    def _places(self) -> Iterator[tuple[Index, Place]]:
        """The group's loop over its tiles: each wave's number, and the tile in it."""
        builder, count = self.builder, self.grid.count
        for wave in builder.between(ZERO, (count - 1 - self.group) // self.groups + 1):
            number = builder.assuming(wave * self.groups + self.group, count)
            yield wave, self.grid.place(number)

    def _phase_and_stage(self, wave: Index, step: Index) -> tuple[Index, Index]:
        return divmod(wave * self.grid.steps + step, self.tiling.stages)

    def _epilogue_buffer(self, warpgroup: Index) -> EpilogueBuffer:
        columns = self.tiling.columns
        words = epilogue_buffer_words(WARPGROUP_ROWS, columns, is_half=True)
        origin = warpgroup * words + self.tiling.ring_words
        return EpilogueBuffer(
            self.grid.memory, origin, WARPGROUP_ROWS, columns, self.grid.problem.a.dtype
        )

    def _produce(self) -> None:
        grid = self.grid
        acquire_tensor_maps(grid)
        for wave, place in self._places():
            for step in self.builder.loop(grid.steps):
                phase, stage = self._phase_and_stage(wave, step)
                self.stage_empty.wait(stage, phase - 1)
                start_tma_loads(grid.loads(place, step, stage), self.stage_full.at(stage))

    def _consume(self, thread: Index) -> None:
        builder, columns = self.builder, self.tiling.columns
        for wave, place in self._places():
            if self.last_width == columns or self.grid.across == 1:
                self._multiply_tile(thread, wave, self.last_width)
                continue
            is_last = builder.holds(at_least(place.first_column, (self.grid.across - 1) * columns))
            for condition, width in (~is_last, columns), (is_last, self.last_width):
                with builder.when(condition):
                    self._multiply_tile(thread, wave, width)

    def _multiply_tile(self, thread: Index, wave: Index, width: int) -> None:
        builder, steps = self.builder, self.grid.steps
        warpgroup, own = divmod(thread, WARPGROUP)
        mma = WarpgroupMma(builder, thread)

        def release_stage(step: Index) -> None:
            """Each warp tells the producer that it has read a step's stage. Step -1 has none."""
            with builder.when(builder.holds(below(thread % WARP, 1), at_least(step, 0))):
                self.stage_empty.arrive(self._phase_and_stage(wave, step)[1])

        accumulator = builder.local(*mma.zeros(width))
        for step in builder.loop(steps):
            phase, stage = self._phase_and_stage(wave, step)
            self.stage_full.wait(stage, phase)
            fragments = mma.start([accumulator.get()], *self.grid.tiles(stage), TILE_K)
            accumulator.set(*mma.wait(fragments, pending=1))
            release_stage(step - 1)
        fragments = mma.wait([accumulator.get()])
        release_stage(Index(steps - 1))
        self.buffer_empty.wait(warpgroup, wave - 1)
        self._epilogue_buffer(warpgroup).write(WarpgroupMma(builder, own), fragments)
        self.buffer_full.arrive(warpgroup)

    def _run_epilogue(self, thread: Index) -> None:
        builder = self.builder
        warpgroup, own = divmod(thread, self.epilogue_threads)
        buffer = self._epilogue_buffer(warpgroup)
        for wave, place in self._places():
            first_row = place.first_row + warpgroup * WARPGROUP_ROWS
            to = self.grid.destination(place._replace(first_row=first_row))
            if self.grid.steps <= _MOST_STEPS_AHEAD:
                epilogue.prefetch(builder, buffer, own, to)
            self.buffer_full.wait(warpgroup, wave)
            epilogue.run_epilogue(builder, buffer, own, to, _EPILOGUE_UNROLL)
            self.buffer_empty.arrive(warpgroup)


def schedule_warp_specialised(builder: Builder, problem: Matmul, tiling: Tiling) -> None:
    _MatmulWriter(builder, problem, tiling).run()
