"""Matrix products on tensor cores, by groups whose threads all do the same.

A group computes one tile of the result, 64 of the depth at a step. The tiles of several steps are
on their way into a ring of stages in shared memory while an earlier one is multiplied. Plain
matrices come by the tensor memory accelerator where there is one; anything else, such as the
windows of a convolution, is copied by the threads. Hopper's large products go to `crews` instead.
"""

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Value
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.crews import schedule_in_crews
from gradloom.schedules.nvidia.delivery import Mailboxes, adopt_tile_maps, order_tiles
from gradloom.schedules.nvidia.depth_sums import DepthSums
from gradloom.schedules.nvidia.engines import (
    WARP,
    WARP_ROWS,
    Engine,
    WarpEngine,
    WarpgroupEngine,
)
from gradloom.schedules.nvidia.epilogue import Staging, store_together
from gradloom.schedules.nvidia.product import Load, Product
from gradloom.schedules.nvidia.tiles import finish_copies, start_copy
from gradloom.schedules.nvidia.tiling import DEPTH, Tiling, part_shape, ranked_tilings
from gradloom.schedules.problems import Matmul


def _engine(builder: Builder, thread: Index, tiling: Tiling) -> tuple[Engine, int]:
    """The engine, and how many columns each warp has."""
    if tiling.warp_columns is None:
        return WarpgroupEngine(builder, thread), tiling.columns
    y, x = divmod(thread // WARP, tiling.warp_columns)
    height = tiling.rows * tiling.warp_columns // (tiling.threads // WARP)
    width = tiling.columns // tiling.warp_columns
    rows = [y * height + offset for offset in range(0, height, WARP_ROWS)]
    return WarpEngine(builder, thread, rows, x * width), width


class _Group:
    def __init__(self, builder: Builder, problem: Matmul, tiling: Tiling) -> None:
        self.builder, self.tiling = builder, tiling
        self.product = Product(builder, problem, tiling)
        group, self.thread = builder.launch(self.product.count, tiling.threads, tiling.residency)
        self.place, self.steps = self.product.place(group), self.product.steps
        self.engine, width = _engine(builder, self.thread, tiling)
        self.sums = [builder.local(zeros) for zeros in self.engine.zeros(width)]
        self.depth_sums = None
        if problem.store_depth_sum is not None:
            self.depth_sums = DepthSums(self.product, self.place, self.thread)

    def run(self) -> None:
        tiling, product = self.tiling, self.product
        if tiling.warp_columns is None and product.problem.has_tile_maps:
            self._multiply_delivered_tiles()
        else:
            self._multiply_copied_tiles()
        sums = self.engine.finish([total.get() for total in self.sums])
        staging = Staging(product.memory, ZERO, tiling.rows, tiling.columns)
        store_together(self.engine, sums, staging, product.destination(self.place))
        if self.depth_sums is not None:
            self.depth_sums.store()

    def _loads(self, step: Index) -> tuple[Load, Load]:
        return self.product.loads(self.place, step, step % self.tiling.stages)

    def _multiply(self, step: Index, products_left: int) -> None:
        tiles = self.product.tiles(step % self.tiling.stages)
        sums: list[Value] = [total.get() for total in self.sums]
        sums = self.engine.finish(self.engine.start(sums, *tiles, DEPTH), products_left)
        for total, value in zip(self.sums, sums, strict=True):
            total.set(value)
        if self.depth_sums is not None:
            self.depth_sums.add(tiles[0])

    def _multiply_copied_tiles(self) -> None:
        builder, ahead = self.builder, self.tiling.stages - 1

        def request(step: Index) -> None:
            if step.low < self.steps:
                with builder.when(builder.holds(below(step, self.steps))):
                    for load in self._loads(builder.assuming(step, self.steps)):
                        start_copy(load.tile, self.thread, load.source, load.outer, load.depth)
            ptx.end_copy_group(builder)  # even an empty one, which keeps the count

        for first in range(ahead):
            request(Index(first))
        for step in builder.loop(self.steps):
            # Past this barrier nobody still reads the step before, so its stage is free.
            finish_copies(builder, groups_left=ahead - 1)
            request(step + ahead)
            self._multiply(step, products_left=0)

    def _multiply_delivered_tiles(self) -> None:
        builder, stages = self.builder, self.tiling.stages
        delivered, is_leader = Mailboxes(builder, stages), below(self.thread, 1)
        with builder.when(builder.holds(is_leader)):
            adopt_tile_maps(self.product)
            delivered.open(senders=1)
            ptx.publish_to_warpgroups(builder)
            for first in map(Index, range(min(stages, self.steps))):
                order_tiles(self._loads(first), delivered.at(first))
        builder.barrier()
        for step in builder.loop(self.steps):
            delivered.wait(step % stages, turn=step // stages)
            # This step's product keeps the tensor cores busy while the last one's stage refills.
            self._multiply(step, products_left=1)
            if self.steps > stages:
                builder.barrier()
                refilled = step - 1 + stages
                with builder.when(builder.holds(is_leader, step - 1, below(refilled, self.steps))):
                    order_tiles(self._loads(refilled), delivered.at(refilled % stages))


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    part = part_shape(problem.shape, problem.part_depth or problem.shape.depth)
    allows_crews = problem.has_tile_maps and problem.may_round
    tiling = builder.choose(ranked_tilings(builder.capabilities, part, allows_crews=allows_crews))
    if tiling.has_crews:
        schedule_in_crews(builder, problem, tiling)
    else:
        _Group(builder, problem, tiling).run()
