"""Row programs, such as softmax and layer norm, on a GPU.

A team of threads takes a row, and a group has one or several teams. Each iteration of a pass over
the row gives each thread one vector. With fused column sums, a group takes a block of many rows,
and each thread also adds up its own columns down that block.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradloom.kernel.builder import Builder, below, within
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Local, Value
from gradloom.schedules.gpu.maps import lanes_for
from gradloom.schedules.gpu.teams import Team, only_if
from gradloom.schedules.problems import (
    ColumnSums,
    Reduction,
    Row,
    Rows,
    ceiling_divide,
    power_of_two_above,
    round_up,
)

# A pass of up to so many iterations is unrolled, and the row stays in registers between passes.
_MOST_UNROLLED = 4
_WIDE_ROW_ITERATIONS = 4
# Fewer rows are better summed by one kernel of their own, which takes in the optimizer's update.
_FEWEST_SUMMED_ROWS = 512
_FEWEST_BLOCK_ROWS = 8
# Column sums take many registers, so few threads fit a processor. Small groups drift apart in time,
# which lets some load while others compute.
_SUMMING_THREADS = 128
_BLOCKS_A_PROCESSOR = 4
_MOST_SHARED_SUMS = 4  # the vectors of sums that each thread has in shared memory at a time


class _Layout(NamedTuple):
    threads: int
    team_size: int
    lanes: int
    vectors: int  # in a row
    blocks_per_sm: int | None = None

    @property
    def teams(self) -> int:
        return self.threads // self.team_size

    @property
    def iterations(self) -> int:
        return ceiling_divide(self.vectors, self.team_size)


def _layout(
    capabilities: Capabilities, rows: int, columns: int, sums_columns: bool, is_half: bool = False
) -> _Layout:
    threads, lanes = capabilities.threads, lanes_for(capabilities, columns)
    vectors = columns // lanes
    if vectors > _WIDE_ROW_ITERATIONS * capabilities.most_threads:
        # Fewer rows are then in progress at once, so each stays in the cache between passes.
        threads = capabilities.most_threads
        if is_half and (wide := capabilities.half_lanes) > lanes and columns % wide == 0:
            # Half the threads keep as many bytes in flight, and then two rows share a processor:
            # one loads while the other computes.
            return _Layout(threads // 2, threads // 2, wide, columns // wide, blocks_per_sm=2)
    # With few rows, large teams cut the latency. With many, small teams exchange fewer values.
    is_crowded = rows * vectors > 4 * threads * capabilities.processors
    # Each iteration's column sums stay in registers.
    lacks_registers = sums_columns and capabilities.has_few_registers
    iterations = _MOST_UNROLLED if is_crowded and not lacks_registers else 2
    team_size = min(threads, power_of_two_above(ceiling_divide(vectors, iterations)))
    if sums_columns and is_crowded:
        threads = max(team_size, min(threads, _SUMMING_THREADS))
    return _Layout(threads, team_size, lanes, vectors)


def column_sum_rows(capabilities: Capabilities, rows: int, columns: int) -> int | None:
    """The rows in a block.

    Few blocks store few sums, but there must be enough to fill the device.
    """
    layout = _layout(capabilities, rows, columns, sums_columns=True)
    if rows < _FEWEST_SUMMED_ROWS or layout.iterations > _MOST_UNROLLED:
        return None
    length = ceiling_divide(rows, _BLOCKS_A_PROCESSOR * capabilities.processors)
    length = min(length, capabilities.loop_turns // 4)
    return round_up(max(length, _FEWEST_BLOCK_ROWS), layout.teams)


class _Group:
    def __init__(self, builder: Builder, problem: Rows) -> None:
        self.builder, self._problem = builder, problem
        sums_columns = problem.column_sums is not None
        self.layout = layout = _layout(
            builder.capabilities,
            problem.rows,
            problem.columns,
            sums_columns,
            problem.reads_one_half,
        )
        self._length = problem.column_sums.block_rows if problem.column_sums else layout.teams
        groups = ceiling_divide(problem.rows, self._length)
        group, self._thread = builder.launch(groups, layout.threads, layout.blocks_per_sm)
        # The last rows go first. The previous kernel has left them in the cache, and the next
        # kernel starts with the rows that this one ends with.
        self._number = groups - 1 - group
        self._team_number, self.member = divmod(self._thread, layout.team_size)
        is_in_loop = self._length > layout.teams
        self.team = Team(builder, self._thread, layout.team_size, is_in_loop=is_in_loop)
        # For each iteration, this thread's share of each column sum.
        self.zero = builder.constant(0, Type.FLOAT, layout.lanes)
        self.sums: list[list[Local]] = []
        if problem.column_sums:
            for _ in range(layout.iterations):
                self.sums.append([builder.local(self.zero) for _ in problem.column_sums.stores])

    def run(self) -> None:
        problem, teams = self._problem, self.layout.teams
        for step in self.builder.loop(ceiling_divide(self._length, teams)):
            own = step * teams + self._team_number
            row = self._number * self._length + own
            is_real = [below(own, self._length), below(row, problem.rows)]
            problem.program(_Row(self, self.builder.clamp(row, problem.rows), is_real))
        if problem.column_sums:
            self._store_sums(problem.column_sums)

    def column(self, iteration: Index) -> tuple[Index, Index]:
        """This thread's columns in an iteration, and the condition that they are inside the row."""
        _, team_size, lanes, vectors, _ = self.layout
        vector = iteration * team_size + self.member
        return self.builder.clamp(vector, vectors) * lanes + lane(lanes), below(vector, vectors)

    def _store_sums(self, column_sums: ColumnSums) -> None:
        """The teams' shares meet in shared memory, where one team adds up each vector of them."""
        builder, (threads, team_size, lanes, *_) = self.builder, self.layout
        parts = [
            (iteration, total, store)
            for iteration, totals in enumerate(self.sums)
            for total, store in zip(totals, column_sums.stores, strict=True)
        ]
        room = builder.capabilities.most_group_memory // 2 // (4 * threads * lanes)
        room = min(room, _MOST_SHARED_SUMS, len(parts))
        shared = builder.array(room * threads * lanes)

        def place(slot: int, thread: Index) -> Index:
            return (slot * threads + thread) * lanes + lane(lanes)

        for first in range(0, len(parts), room):
            batch = list(enumerate(parts[first : first + room]))
            if first:
                builder.barrier()  # the last batch's readers have finished
            for slot, (_, total, _) in batch:
                builder.store(shared, place(slot, self._thread), total.get())
            builder.barrier()
            for slot, (iteration, total, store) in batch:
                column, is_inside = self.column(Index(iteration))
                is_chosen = within(self._team_number - slot % self.layout.teams, 1)
                with builder.when(builder.holds(*is_chosen, is_inside)):
                    total.set(self.zero)
                    for team in builder.loop(self.layout.teams):
                        part = builder.load(shared, place(slot, team * team_size + self.member))
                        total.set(total.get() + part)
                    store(self._number, column, total.get())


class _Row(Row):
    """Threads past an edge load what the last one loads, and store nothing.

    They cannot leave early, because every thread of a group must reach its barriers.
    """

    def __init__(self, group: _Group, number: Index, is_real: list[Index]) -> None:
        self._group, self._builder = group, group.builder
        self.number, self._is_real = number, is_real

    def _rounds(self) -> Iterator[list[tuple[Index, Index]]]:
        """This thread's columns, several iterations at a time so that their loads overlap."""
        group, iterations = self._group, self._group.layout.iterations
        rounds, rest = divmod(iterations, _MOST_UNROLLED)
        for round_ in self._builder.loop(rounds):
            first = round_ * _MOST_UNROLLED
            yield [group.column(first + n) for n in range(_MOST_UNROLLED)]
        yield [group.column(Index(iteration)) for iteration in range(iterations - rest, iterations)]

    def _sweep(self) -> Iterator[tuple[Index, Index]]:
        for columns in self._rounds():
            yield from columns

    def fetch(self, load: Callable[[Index], None]) -> None:
        if self._group.layout.iterations <= _MOST_UNROLLED:
            for column, _ in self._sweep():
                load(column)

    def reduce(
        self, reductions: Sequence[Reduction], terms: Callable[[Index], list[Value]]
    ) -> list[Value]:
        builder, lanes = self._builder, self._group.layout.lanes
        totals = [builder.local(reduction.identity) for reduction in reductions]
        for column, is_inside in self._sweep():
            for reduction, total, term in zip(reductions, totals, terms(column), strict=True):
                folded = functools.reduce(reduction.combine, (term[n] for n in range(lanes)))
                folded = only_if(builder, [is_inside], folded, reduction.identity)
                total.set(reduction.combine(total.get(), folded))
        return self._group.team.reduce_all(reductions, [total.get() for total in totals])

    def add_to_column_sums(self, terms: Callable[[Index], list[Value]]) -> None:
        group = self._group
        for iteration, totals in enumerate(group.sums):
            column, _ = group.column(Index(iteration))
            for total, term in zip(totals, terms(column), strict=True):
                total.set(total.get() + only_if(self._builder, self._is_real, term, group.zero))

    def each(self, element: Callable[[Index], Callable[[], None]]) -> None:
        for columns in self._rounds():
            # A load cannot start before an earlier store that may be to the same memory.
            stores = [(element(column), is_inside) for column, is_inside in columns]
            for store, is_inside in stores:
                with self._builder.when(self._builder.holds(*self._is_real, is_inside)):
                    store()

    def once(self, store: Callable[[], None]) -> None:
        with self._builder.when(self._builder.holds(*self._is_real, below(self._group.member, 1))):
            store()


def schedule_rows(builder: Builder, problem: Rows) -> None:
    _Group(builder, problem).run()
