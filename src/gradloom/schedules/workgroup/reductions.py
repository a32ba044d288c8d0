"""Row programs and column reductions on a GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Buffer, Type, Value
from gradloom.schedules.problems import (
    Columns,
    Reduction,
    Row,
    Rows,
    ceiling_divide,
    power_of_two_above,
    round_up,
)
from gradloom.schedules.workgroup.maps import lanes_for

# Up to this many turns a pass is unrolled, and a row then stays in registers between passes.
_MOST_UNROLLED_TURNS = 4
_WIDE_ROW_TURNS = 4
_LONGEST_ROW = 65536
_LONE_ROW_PART = 4096
_COLUMN_THREADS = 8  # side by side, so that a row's loads fill a 128-byte line
_COLUMN_LOADS_IN_FLIGHT = 4
_FAN_IN = 8


def length_of_one_kernel(capabilities: Capabilities, outer: int, length: int, inner: int) -> int:
    """Split a long reduction that has too few results to fill the device."""
    if inner == 1:
        longest = 4 * _LONE_ROW_PART if outer < 8 else _LONGEST_ROW
        return length if length <= longest else _LONE_ROW_PART
    groups = outer * ceiling_divide(inner, _COLUMN_THREADS * lanes_for(capabilities, inner))
    parts = min(4 * capabilities.processors // groups, length // 256)
    parts = max(parts, ceiling_divide(length, 16384))
    return length if parts <= 1 else round_up(ceiling_divide(length, parts), 128)


class Team:
    """Threads of one group that reduce together: `size` of them, `stride` apart."""

    def __init__(self, builder: Builder, thread: Index, size: int, stride: int = 1) -> None:
        self._builder, self._thread, self._size, self._stride = builder, thread, size, stride
        self._shared: Buffer | None = None

    def reduce(self, reduction: Reduction, value: Value) -> Value:
        """The team's total. Every member combines in the same order, and gets the same bits."""
        builder = self._builder
        distance, end = self._stride, self._stride * self._size
        while distance < min(end, builder.capabilities.subgroup):
            others = [builder.exchange(value[n], distance) for n in range(value.lanes)]
            value = reduction.combine(value, builder.pack(others))
            distance *= 2
        while distance < end:
            count = min(_FAN_IN, end // distance)
            value = functools.reduce(reduction.combine, self._share(value, distance, count))
            distance *= count
        return value

    def _share(self, value: Value, distance: int, count: int) -> list[Value]:
        """The values of the `count` threads, `distance` apart, among which this one stands."""
        builder, thread, lanes = self._builder, self._thread, value.lanes
        if self._shared is None:
            self._shared = builder.array(builder.routine.threads * lanes)
        else:
            builder.barrier()  # the last round's readers have finished
        builder.store(self._shared, thread * lanes + lane(lanes), value.bitcast(Type.FLOAT))
        builder.barrier()
        first = thread // (distance * count) * (distance * count) + thread % distance
        places = [(first + n * distance) * lanes + lane(lanes) for n in range(count)]
        return [builder.load(self._shared, place).bitcast(value.type) for place in places]


def _only_if(builder: Builder, condition: Index, value: Value, otherwise: Value) -> Value:
    return value if condition.low >= 0 else builder.holds(condition).select(value, otherwise)


class _Row(Row):
    """Threads past an edge load what the last one loads, and store nothing.

    They cannot leave early, because every thread of a group must reach its barriers.
    """

    def __init__(self, builder: Builder, rows: int, columns: int) -> None:
        self._builder = builder
        threads = builder.capabilities.threads
        self._lanes = lanes_for(builder.capabilities, columns)
        self._vectors = columns // self._lanes
        if self._vectors > _WIDE_ROW_TURNS * builder.capabilities.most_threads:
            # Fewer rows are then in progress at once, so each stays in the cache between passes.
            threads = builder.capabilities.most_threads
        # With few rows, more threads on each shorten the wait; with many, fewer share less.
        is_crowded = rows * self._vectors > 4 * threads * builder.capabilities.processors
        turns = _MOST_UNROLLED_TURNS if is_crowded else 2
        self._size = min(threads, power_of_two_above(ceiling_divide(self._vectors, turns)))
        group_rows = threads // self._size
        group, thread = builder.launch(ceiling_divide(rows, group_rows), threads)
        row = group * group_rows + thread // self._size
        self.number = builder.clamp(row, rows)
        self._is_real = below(row, rows)
        self._member = thread % self._size
        self._team = Team(builder, thread, self._size)

    def _sweep(self) -> Iterator[tuple[Index, Index]]:
        """This thread's columns, each with the condition that it is inside the row."""
        count = ceiling_divide(self._vectors, self._size)
        # Several turns at a time, so that their loads are under way together.
        rounds, rest = divmod(count, _MOST_UNROLLED_TURNS)
        looped = (
            round_ * _MOST_UNROLLED_TURNS + n
            for round_ in self._builder.loop(rounds)
            for n in range(_MOST_UNROLLED_TURNS)
        )
        for turn in itertools.chain(looped, map(Index, range(count - rest, count))):
            vector = turn * self._size + self._member
            column = self._builder.clamp(vector, self._vectors) * self._lanes + lane(self._lanes)
            yield column, below(vector, self._vectors)

    def reduce(
        self, reductions: Sequence[Reduction], terms: Callable[[Index], list[Value]]
    ) -> list[Value]:
        builder = self._builder
        totals = [builder.local(reduction.identity) for reduction in reductions]
        for column, is_inside in self._sweep():
            for reduction, total, term in zip(reductions, totals, terms(column), strict=True):
                folded = functools.reduce(reduction.combine, (term[n] for n in range(self._lanes)))
                folded = _only_if(builder, is_inside, folded, reduction.identity)
                total.set(reduction.combine(total.get(), folded))
        return [
            self._team.reduce(reduction, total.get())
            for reduction, total in zip(reductions, totals, strict=True)
        ]

    def each(self, element: Callable[[Index], Callable[[], None]]) -> None:
        for column, is_inside in self._sweep():
            store = element(column)
            with self._builder.when(self._builder.holds(self._is_real, is_inside)):
                store()

    def once(self, store: Callable[[], None]) -> None:
        with self._builder.when(self._builder.holds(self._is_real, below(self._member, 1))):
            store()


def schedule_rows(builder: Builder, problem: Rows) -> None:
    problem.program(_Row(builder, problem.rows, problem.columns))


def schedule_columns(builder: Builder, problem: Columns) -> None:
    """A group takes a few adjacent columns, and its threads share out their length."""
    threads, lanes = builder.capabilities.threads, lanes_for(builder.capabilities, problem.inner)
    reduction, vectors = problem.reduction, problem.inner // lanes
    team_size = power_of_two_above(ceiling_divide(problem.length, _COLUMN_LOADS_IN_FLIGHT))
    width = max(threads // team_size, min(_COLUMN_THREADS, power_of_two_above(vectors)))
    team_size = threads // width
    results = problem.outer * vectors
    group, thread = builder.launch(ceiling_divide(results, width), threads)
    member, own = thread // width, group * width + thread % width
    outer, vector = divmod(builder.clamp(own, results), vectors)
    column = vector * lanes + lane(lanes)

    total = builder.local(builder.splat(reduction.identity, lanes))
    for turn in builder.loop(ceiling_divide(problem.length, team_size * _COLUMN_LOADS_IN_FLIGHT)):
        terms = []
        for step in range(_COLUMN_LOADS_IN_FLIGHT):
            position = (turn * _COLUMN_LOADS_IN_FLIGHT + step) * team_size + member
            term = problem.load(outer, builder.clamp(position, problem.length), column)
            is_inside = below(position, problem.length)
            terms.append(_only_if(builder, is_inside, term, reduction.identity))
        total.set(reduction.combine(total.get(), functools.reduce(reduction.combine, terms)))
    result = Team(builder, thread, team_size, width).reduce(reduction, total.get())
    with builder.when(builder.holds(below(own, results), below(member, 1))):
        problem.store(outer, column, result)
