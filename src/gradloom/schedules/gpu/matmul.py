"""Tiled matrix products on any GPU, with register blocking and double buffering.

A group computes one tile of the result, and takes K a step at a time. Its threads copy that step of
A and of B into shared memory. Each thread then multiplies its own few rows by its own few columns,
into accumulators in registers. While they multiply, the next step's loads are in flight.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.kernel import conversions
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import ZERO, Index, lane, unflatten
from gradloom.kernel.language import Type
from gradloom.kernel.values import Local, Value
from gradloom.schedules.gpu.tiling import LANES, ROW_PADDING, ranked_tilings
from gradloom.schedules.problems import Matmul, Operand, ceiling_divide

# The 32 threads of a warp cover 4 by 8 places, so that they read few distinct vectors.
_WARP_ROWS, _WARP_COLUMNS = 4, 8
_VECTORS_STORED_TOGETHER = 4
_BLOCKS_PER_SM_WITHOUT_A_LOOP = 2


class _Span(NamedTuple):
    """A tile's rows, or its columns: `size` of the `extent`, from `first`, in vectors of four."""

    first: Index
    size: int
    extent: int

    @property
    def is_ragged(self) -> bool:
        return self.extent % LANES != 0

    def place(self, vector: Index, number: Index | int) -> Index:
        """The row or column that lane `number` of a vector stands for.

        A ragged span's lanes go to memory one by one. They lie a quarter of the tile apart, so that
        neighbouring threads take adjacent elements, and their accesses coalesce.
        """
        if self.is_ragged:
            return self.first + number * (self.size // LANES) + vector
        return self.first + vector * LANES + number

    def holds(self, vector: Index, number: Index | int) -> Index:
        """The condition that a lane is inside. Unless the span is ragged, all four share it."""
        if self.is_ragged:
            return below(self.place(vector, number), self.extent)
        return below(self.first // LANES + vector, self.extent // LANES)

    def clamped(self, builder: Builder, vector: Index) -> list[Index]:
        """A vector's places, as one index or, in a ragged span, as four. They stop at the edge."""
        if self.is_ragged:
            return [builder.clamp(self.place(vector, n), self.extent) for n in range(LANES)]
        vector = builder.clamp(self.first // LANES + vector, self.extent // LANES)
        return [vector * LANES + lane(LANES)]


class _Stage(ABC):
    """One step of one operand in shared memory, as [k, outer] whatever its order in memory."""

    def __init__(self, group: "_Group", operand: Operand, span: _Span, offset: int) -> None:
        self._group, self._operand, self._span = group, operand, span
        self._offset, self._stride = offset, span.size + ROW_PADDING
        self.end = offset + group.tiling.k * self._stride

    @abstractmethod
    def fetch(self, start: Index) -> None:
        """Start loading the step that begins at `start` along K, into registers."""

    @abstractmethod
    def store_to_shared(self, origin: Index) -> None: ...

    def _place(self, origin: Index, k: Index, vector: Index) -> Index:
        return origin + self._offset + k * self._stride + vector * LANES + lane(LANES)

    def read(self, origin: Index, k: Index, vector: Index) -> Value:
        return self._group.builder.load(self._group.shared, self._place(origin, k, vector))


class _ElementStage(_Stage):
    """Takes any operand, with whatever is inlined into its loads."""

    def __init__(self, group: "_Group", operand: Operand, span: _Span, offset: int) -> None:
        super().__init__(group, operand, span, offset)
        # Each thread copies some vectors of four along the outer axis. Neighbouring threads take
        # what is adjacent in device memory, so that their loads coalesce.
        builder, length, across = group.builder, group.tiling.k, span.size // LANES
        self._copies: list[tuple[Index, Index, Index, Local]] = []
        for start in range(0, length * across, group.tiling.threads):
            is_needed = below(group.thread + start, length * across)
            if operand.is_k_major:
                vector, k = divmod(group.thread + start, length)
            else:
                k, vector = divmod(group.thread + start, across)
            register = builder.local(builder.constant(0, Type.FLOAT, LANES))
            self._copies.append((is_needed, k, vector, register))

    def fetch(self, start: Index) -> None:
        builder, length = self._group.builder, self._group.shape.k
        zeros = builder.constant(0, Type.FLOAT, LANES)
        for is_needed, k, vector, register in self._copies:
            load = functools.partial(self._load, vector, start + k)
            register.set(builder.guarded([is_needed, below(start + k, length)], load, zeros))

    def _load(self, vector: Index, k: Index) -> Value:
        """Rows past the edge repeat the last one. Their products are never stored."""
        builder, batch = self._group.builder, self._group.batch
        values = [self._operand.load(batch, x, k) for x in self._span.clamped(builder, vector)]
        return builder.pack(values) if self._span.is_ragged else values[0]

    def store_to_shared(self, origin: Index) -> None:
        builder = self._group.builder
        for is_needed, k, vector, register in self._copies:
            with builder.when(builder.holds(is_needed)):
                builder.store(self._group.shared, self._place(origin, k, vector), register.get())


class _WordStage(_Stage):
    """Takes a stored 16-bit operand as words, which it widens on their way to shared memory.

    A thread that widened each element as it loaded it would wait for the load before it multiplies.
    Each copy is one chunk along the outer axis, or else a pair along K from each of four rows. So
    shared memory only ever gets whole vectors, without which WGSL could not read it by vectors.
    """

    def __init__(self, group: "_Group", operand: Operand, span: _Span, offset: int) -> None:
        super().__init__(group, operand, span, offset)
        builder, length = group.builder, group.tiling.k
        self._loads = LANES if operand.is_k_major else 1  # for each copy
        self._zeros = builder.constant(0, Type.INT, operand.chunk // 2)
        count = length * span.size // (self._loads * operand.chunk)
        self._copies: list[tuple[Index, Index, Index, list[Local]]] = []
        for start in range(0, count, group.tiling.threads):
            own = group.thread + start
            if operand.is_k_major:
                # Eight neighbours take four pairs of two vectors, which lie in different banks.
                high_vector, high_pair, low_vector, low_pair = unflatten(
                    own, (ceiling_divide(own.high + 1, length), length // 8, 2, 4)
                )
                k, vector = (high_pair * 4 + low_pair) * 2, high_vector * 2 + low_vector
            else:
                k, chunk = divmod(own, span.size // operand.chunk)
                vector = chunk * (operand.chunk // LANES)
            registers = [builder.local(self._zeros) for _ in range(self._loads)]
            self._copies.append((below(own, count), k, vector, registers))

    def fetch(self, start: Index) -> None:
        group, span, builder = self._group, self._span, self._group.builder
        for is_needed, k, vector, registers in self._copies:
            for n, register in enumerate(registers):
                at = group.batch, span.place(vector, n), start + k
                load = functools.partial(self._operand.load_chunk, *at)
                is_inside = [span.holds(vector, n), below(start + k, group.shape.k)]
                register.set(builder.guarded([is_needed, *is_inside], load, self._zeros))

    def store_to_shared(self, origin: Index) -> None:
        builder, dtype = self._group.builder, self._operand.dtype
        for is_needed, k, vector, registers in self._copies:
            with builder.when(builder.holds(is_needed)):
                words = [x[n] for x in (own.get() for own in registers) for n in range(x.lanes)]
                values = [conversions.from_bits(x, dtype) for w in words for x in (w, w >> 16)]
                for n in range(len(values) // LANES):
                    if self._operand.is_k_major:
                        place, lanes = self._place(origin, k + n, vector), values[n::2]
                    else:
                        place = self._place(origin, k, vector + n)
                        lanes = values[n * LANES : (n + 1) * LANES]
                    builder.store(self._group.shared, place, builder.pack(lanes))


def _stage_for(group: "_Group", operand: Operand, span: _Span, offset: int) -> _Stage:
    # Words are widened by integer operations, one for a bfloat16 but ten for a float16.
    is_cheap = operand.dtype is DType.BFLOAT16
    kind = _WordStage if operand.chunk and is_cheap else _ElementStage
    return kind(group, operand, span, offset)


class _Group:
    def __init__(self, builder: Builder, problem: Matmul) -> None:
        self.builder, self.problem, self.shape = builder, problem, problem.shape
        capabilities, k = builder.capabilities, self.shape.k
        tilings = ranked_tilings(capabilities, self.shape)
        self.tiling = tiling = builder.choose(tilings, lambda x: x.order_of_sums(k))
        down = ceiling_divide(self.shape.rows, tiling.rows)
        across = ceiling_divide(self.shape.columns, tiling.columns)
        self.steps = ceiling_divide(self.shape.k, tiling.k)
        blocks_per_sm = tiling.blocks_per_sm
        # Without a loop the compiler may hold both operands in registers at once.
        if self.steps == 1:
            blocks_per_sm = min(blocks_per_sm, _BLOCKS_PER_SM_WITHOUT_A_LOOP)
        groups = self.shape.batch * down * across
        group, self.thread = builder.launch(groups, tiling.threads, blocks_per_sm)
        self.batch = group // (down * across)
        self.rows = _Span(group // across % down * tiling.rows, tiling.rows, self.shape.rows)
        self.columns = _Span(group % across * tiling.columns, tiling.columns, self.shape.columns)

        self.stages = tiling.stages(capabilities, k)
        self.shared = builder.array(tiling.floats(capabilities, k))
        self.a = _stage_for(self, problem.a, self.rows, 0)
        self.b = _stage_for(self, problem.b, self.columns, self.a.end)

        # A thread's rows and columns are vectors of four, spread evenly over the tile.
        self.team, member = divmod(self.thread, tiling.team_size)
        high, wide = tiling.rows // tiling.thread_rows, tiling.columns // tiling.thread_columns
        y, x = _place_in_team(member, high, wide)
        self.row_vectors = [y + n * high for n in range(tiling.thread_rows // LANES)]
        self.column_vectors = [x + n * wide for n in range(tiling.thread_columns // LANES)]
        self.accumulators = {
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
            self.a.store_to_shared(origin)
            self.b.store_to_shared(origin)
            builder.barrier()
            if self.steps > 1:
                with builder.when(builder.holds(below(step + 1, self.steps))):
                    following = builder.assuming(step + 1, self.steps)
                    self.a.fetch(following * tiling.k)
                    self.b.fetch(following * tiling.k)
            self._multiply(origin)
            if self.stages == 1 and self.steps > 1:
                builder.barrier()
        if tiling.teams > 1:
            self._add_up_teams()
        else:
            values = [(*key, accumulator) for key, accumulator in self.accumulators.items()]
            # Each lane of a ragged vector has addresses of its own.
            is_tight = self.columns.is_ragged and builder.capabilities.has_few_registers
            together = 1 if is_tight else _VECTORS_STORED_TOGETHER
            for first in range(0, len(values), together):
                some = values[first : first + together]
                self._store([(row, vector, accumulator.get()) for row, vector, accumulator in some])

    def _multiply(self, origin: Index) -> None:
        builder, tiling = self.builder, self.tiling
        iterations = ceiling_divide(min(tiling.k, self.shape.k), tiling.teams)
        # A GPU is faster with this loop unrolled. A software GPU gains nothing, and takes seconds
        # to compile it.
        is_unrolled = not builder.capabilities.is_emulated
        bodies = [range(iterations)] if is_unrolled else ([n] for n in builder.loop(iterations))
        for unrolled in bodies:
            values = {key: accumulator.get() for key, accumulator in self.accumulators.items()}
            for iteration in unrolled:
                k = self.team + iteration * tiling.teams
                b = {column: self.b.read(origin, k, column) for column in self.column_vectors}
                for row in self.row_vectors:
                    a = self.a.read(origin, k, row)
                    for n in range(LANES):
                        for column in self.column_vectors:
                            key = (row * LANES + n, column)
                            values[key] = a[n].multiply_add(b[column], values[key])
            for key, accumulator in self.accumulators.items():
                accumulator.set(values[key])

    def _add_up_teams(self) -> None:
        """Sliced-K: add the teams' accumulators in shared memory, and store their sums."""
        builder, tiling = self.builder, self.tiling
        across, size = tiling.columns // LANES, tiling.rows * tiling.columns
        builder.barrier()
        for (row, vector), accumulator in self.accumulators.items():
            place = self.team * size + (row * across + vector) * LANES + lane(LANES)
            builder.store(self.shared, place, accumulator.get())
        builder.barrier()
        for start in range(0, size // LANES, tiling.threads):
            own = self.thread + start
            with builder.when(builder.holds(below(own, size // LANES))):
                places = [team * size + own * LANES + lane(LANES) for team in range(tiling.teams)]
                shares = [builder.load(self.shared, place) for place in places]
                self._store([(*divmod(own, across), functools.reduce(operator.add, shares))])

    def _store(self, values: list[tuple[Index, Index, Value]]) -> None:
        """Run the epilogue on each (row of the tile, vector of columns, value), and then store.

        No load can pass a conditional store. If each were stored at once, each one's loads would
        wait for memory alone.
        """
        builder, held = self.builder, []
        for is_inside, row, column, value in [x for own in values for x in self._stores_of(*own)]:
            with builder.holding_stores() as stores:
                self.problem.store(self.batch, row, column, value)
            held.append((is_inside, stores))
        builder.release_stores(held)

    def _stores_of(
        self, row: Index, vector: Index, value: Value
    ) -> Iterator[tuple[list[Index], Index, Index, Value]]:
        """The stores of one vector, each as (conditions that it is inside, row, column, value)."""
        builder, rows, columns = self.builder, self.rows, self.columns
        row_lane = divmod(row, LANES)
        row = builder.clamp(rows.place(*row_lane), rows.extent)
        for n, column in enumerate(columns.clamped(builder, vector)):
            is_inside = [rows.holds(*row_lane), columns.holds(vector, n)]
            if all(condition.high >= 0 for condition in is_inside):
                yield is_inside, row, column, value[n] if columns.is_ragged else value


def _place_in_team(member: Index, high: int, wide: int) -> tuple[Index, Index]:
    """Warp tiling: the (row, column) of a thread in its team's grid of `high` by `wide`."""
    if high % _WARP_ROWS or wide % _WARP_COLUMNS:
        return divmod(member, wide)
    warp, thread = divmod(member, _WARP_ROWS * _WARP_COLUMNS)
    warp_y, warp_x = divmod(warp, wide // _WARP_COLUMNS)
    y, x = divmod(thread, _WARP_COLUMNS)
    return warp_y * _WARP_ROWS + y, warp_x * _WARP_COLUMNS + x


def schedule_matmul(builder: Builder, problem: Matmul) -> None:
    _Group(builder, problem).run()
