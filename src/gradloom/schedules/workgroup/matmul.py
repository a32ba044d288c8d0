"""Matrix products on a GPU.

A group computes one tile of the result. It takes the depth a step at a time: its threads copy that
step of A and of B into shared memory, and each then multiplies its own few rows by its own few
columns in registers. While they multiply, the loads of the next step are already on their way.
"""

import functools
import operator

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Local, Type, Value
from gradloom.schedules.problems import Factor, Matmul, ceiling_divide
from gradloom.schedules.workgroup.tiling import LANES, SKEW, ranked_tilings

# The 32 threads that run in step cover 4 by 8 places, so that they read few distinct vectors.
_WARP_ROWS, _WARP_COLUMNS = 4, 8


class _Stage:
    """One factor's step in shared memory, as [depth, outer] whatever its order in device memory."""

    def __init__(
        self, group: "_Group", factor: Factor, first: Index, size: int, extent: int, offset: int
    ) -> None:
        self._group, self._factor = group, factor
        self._first, self._extent = first, extent
        self._offset, self._stride = offset, size + SKEW
        self.end = offset + group.tiling.depth * self._stride

        # Each thread copies some vectors of four along the outer axis. Neighbouring threads take
        # what is adjacent in device memory, so that their loads merge.
        builder, depth, across = group.builder, group.tiling.depth, size // LANES
        self._copies: list[tuple[Index, Index, Index, Local]] = []
        for start in range(0, depth * across, group.tiling.threads):
            is_needed = below(group.thread + start, depth * across)
            if factor.is_contiguous_in_depth:
                vector, step = divmod(group.thread + start, depth)
            else:
                step, vector = divmod(group.thread + start, across)
            register = builder.local(builder.constant(0, Type.FLOAT, LANES))
            self._copies.append((is_needed, step, vector, register))

    def fetch(self, start: Index) -> None:
        """Start loading the step at depth `start` into registers."""
        builder, depth = self._group.builder, self._group.shape.depth
        zeros = builder.constant(0, Type.FLOAT, LANES)
        for is_needed, step, vector, register in self._copies:
            load = functools.partial(self._load, self._first // LANES + vector, start + step)
            register.set(builder.guarded([is_needed, below(start + step, depth)], load, zeros))

    def _load(self, vector: Index, depth: Index) -> Value:
        """Rows past the edge repeat the last one. Their products are never stored."""
        builder, batch, load = self._group.builder, self._group.batch, self._factor.load
        if self._extent % LANES == 0:
            vector = builder.clamp(vector, self._extent // LANES)
            return load(batch, vector * LANES + lane(LANES), depth)
        rows = [builder.clamp(vector * LANES + n, self._extent) for n in range(LANES)]
        return builder.pack([load(batch, row, depth) for row in rows])

    def _place(self, origin: Index, step: Index, vector: Index) -> Index:
        return origin + self._offset + step * self._stride + vector * LANES + lane(LANES)

    def publish(self, origin: Index) -> None:
        builder = self._group.builder
        for is_needed, step, vector, register in self._copies:
            with builder.when(builder.holds(is_needed)):
                builder.store(self._group.shared, self._place(origin, step, vector), register.get())

    def read(self, origin: Index, step: Index, vector: Index) -> Value:
        return self._group.builder.load(self._group.shared, self._place(origin, step, vector))


class _Group:
    def __init__(self, builder: Builder, problem: Matmul) -> None:
        self.builder, self.problem, self.shape = builder, problem, problem.shape
        self.tiling = tiling = builder.choose(ranked_tilings(builder.capabilities, self.shape))
        down = ceiling_divide(self.shape.rows, tiling.rows)
        across = ceiling_divide(self.shape.columns, tiling.columns)
        group, self.thread = builder.launch(
            self.shape.batch * down * across, tiling.threads, tiling.residency
        )
        self.batch = group // (down * across)
        self.first_row = group // across % down * tiling.rows
        self.first_column = group % across * tiling.columns
        self.steps = ceiling_divide(self.shape.depth, tiling.depth)

        # With two stages, threads can fill one while slower ones still read the other.
        has_room = 2 * 4 * tiling.stage_floats <= builder.capabilities.group_memory
        self.stages = 2 if has_room and self.steps > 1 else 1
        self.shared = builder.array(max(self.stages * tiling.stage_floats, tiling.team_floats))
        self.a = _Stage(self, problem.a, self.first_row, tiling.rows, self.shape.rows, 0)
        self.b = _Stage(
            self, problem.b, self.first_column, tiling.columns, self.shape.columns, self.a.end
        )

        # A thread's rows and columns are vectors of four, spread evenly over the tile.
        self.team, member = divmod(self.thread, tiling.team_size)
        high, wide = tiling.rows // tiling.thread_rows, tiling.columns // tiling.thread_columns
        y, x = _place_in_team(member, high, wide)
        self.row_vectors = [y + n * high for n in range(tiling.thread_rows // LANES)]
        self.column_vectors = [x + n * wide for n in range(tiling.thread_columns // LANES)]
        self.sums = {
            (row * LANES + n, column): builder.local(builder.constant(0, Type.FLOAT, LANES))
            for row in self.row_vectors
            for n in range(LANES)
            for column in self.column_vectors
        }

    def run(self) -> None:
        builder, tiling = self.builder, self.tiling
        self.a.fetch(ZERO)
        self.b.fetch(ZERO)
        for step in builder.loop(self.steps):
            origin = step % self.stages * tiling.stage_floats
            self.a.publish(origin)
            self.b.publish(origin)
            builder.barrier()
            if self.steps > 1:
                with builder.when(builder.holds(below(step + 1, self.steps))):
                    following = builder.assuming(step + 1, self.steps)
                    self.a.fetch(following * tiling.depth)
                    self.b.fetch(following * tiling.depth)
            self._multiply(origin)
            if self.stages == 1 and self.steps > 1:
                builder.barrier()
        if tiling.teams > 1:
            self._add_up_teams()
        else:
            for (row, vector), total in self.sums.items():
                self._store(row, vector, total.get())

    def _multiply(self, origin: Index) -> None:
        builder, tiling = self.builder, self.tiling
        turns = ceiling_divide(min(tiling.depth, self.shape.depth), tiling.teams)
        # A GPU wants this unrolled. An emulator gains nothing, and takes seconds to compile it.
        is_unrolled = not builder.capabilities.is_emulated
        for unrolled in [range(turns)] if is_unrolled else ([n] for n in builder.loop(turns)):
            sums = {key: total.get() for key, total in self.sums.items()}
            for turn in unrolled:
                step = self.team + turn * tiling.teams
                b = {column: self.b.read(origin, step, column) for column in self.column_vectors}
                for row in self.row_vectors:
                    a = self.a.read(origin, step, row)
                    for n in range(LANES):
                        for column in self.column_vectors:
                            key = (row * LANES + n, column)
                            sums[key] = a[n].multiply_add(b[column], sums[key])
            for key, total in self.sums.items():
                total.set(sums[key])

    def _add_up_teams(self) -> None:
        builder, tiling = self.builder, self.tiling
        across, size = tiling.columns // LANES, tiling.rows * tiling.columns
        builder.barrier()
        for (row, vector), total in self.sums.items():
            place = self.team * size + (row * across + vector) * LANES + lane(LANES)
            builder.store(self.shared, place, total.get())
        builder.barrier()
        for start in range(0, size // LANES, tiling.threads):
            own = self.thread + start
            with builder.when(builder.holds(below(own, size // LANES))):
                places = [team * size + own * LANES + lane(LANES) for team in range(tiling.teams)]
                shares = [builder.load(self.shared, place) for place in places]
                self._store(own // across, own % across, functools.reduce(operator.add, shares))

    def _store(self, row: Index, vector: Index, value: Value) -> None:
        builder, shape = self.builder, self.shape
        row, first = self.first_row + row, self.first_column + vector * LANES
        if shape.columns % LANES == 0:
            pieces = [(first, LANES, value)]
        else:
            pieces = [(first + n, 1, value[n]) for n in range(LANES)]
        for column, lanes, piece in pieces:
            is_inside = [below(row, shape.rows), below(column, shape.columns)]
            if all(condition.high >= 0 for condition in is_inside):
                with builder.when(builder.holds(*is_inside)):
                    self.problem.store(self.batch, row, column + lane(lanes), piece)


def _place_in_team(member: Index, high: int, wide: int) -> tuple[Index, Index]:
    if high % _WARP_ROWS or wide % _WARP_COLUMNS:
        return divmod(member, wide)
    warp, thread = divmod(member, _WARP_ROWS * _WARP_COLUMNS)
    warp_y, warp_x = divmod(warp, wide // _WARP_COLUMNS)
    y, x = divmod(thread, _WARP_COLUMNS)
    return warp_y * _WARP_ROWS + y, warp_x * _WARP_COLUMNS + x


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    _Group(builder, problem).run()
