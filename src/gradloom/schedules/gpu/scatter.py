"""Deterministic scatter-add on a GPU: adding rows into a table, as an embedding's gradient does.

Every element of the table has one owner among the threads, which adds its items in their order. So
there are no atomics, and results repeat. A group's threads first look through a batch of the items
together, and list the *hits* on the group's rows. Then each goes through that list.
"""

import itertools
import math

from gradloom.dtypes import DType
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, lane, unflatten
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.gpu.maps import lanes_for
from gradloom.schedules.problems import Scatter, ceiling_divide

_SHORTEST_SCATTER = 64
_MOST_PARTIAL_SUMS = 2**20
_GROUPS_A_PROCESSOR = 8
_ITEMS_A_THREAD = 8  # in one batch
_HITS_IN_FLIGHT = 4
_COUNTED_TOGETHER = 16  # threads


def count_of_one_scatter(capabilities: Capabilities, count: int, size: int) -> int:
    """The items in one part of a split scatter.

    A thread adds its items one after another, so a small table is made in many copies that are
    summed afterwards.
    """
    parts = max(1, min(count // _SHORTEST_SCATTER, _MOST_PARTIAL_SUMS // size))
    return min(ceiling_divide(count, parts), capabilities.loop_turns // 4)


class _Group:
    """A team of threads spans a row, or a strip of a wide one.

    Rows are dealt out to the teams in turn, since the most frequent tokens tend to be neighbours.
    That starts again in each *span* of rows, so that a group reaches few pages of a large table.
    """

    def __init__(self, builder: Builder, problem: Scatter) -> None:
        self._builder, self._problem = builder, problem
        capabilities = builder.capabilities
        self._threads = threads = capabilities.threads
        lanes = lanes_for(capabilities, problem.width)
        vectors = problem.width // lanes
        strips = ceiling_divide(vectors, threads)
        team_size = ceiling_divide(vectors, strips)
        self._teams = teams = threads // team_size
        page_rows = ceiling_divide(capabilities.page_size(DType.FLOAT32), problem.width)
        self._span = min(problem.rows, page_rows)
        spans = ceiling_divide(problem.rows, self._span)
        wanted = _GROUPS_A_PROCESSOR * capabilities.processors
        down = ceiling_divide(wanted, problem.parts * spans * strips)
        down = max(down, ceiling_divide(self._span, teams * capabilities.loop_turns // 4))
        down = min(down, ceiling_divide(self._span, teams))
        self._owners = down * teams  # a span's row r belongs to team r % owners

        grid = (problem.parts, spans, down, strips)
        group, self._thread = builder.launch(math.prod(grid), threads)
        self._part, span, self._number, strip = unflatten(group, grid)
        self._first_row = span * self._span
        team, member = divmod(self._thread, team_size)
        vector = strip * team_size + member
        self._is_working = (below(team, teams), below(vector, vectors))
        self._owner = self._number * teams + builder.clamp(team, teams)
        self._column = builder.clamp(vector, vectors) * lanes + lane(lanes)

        # Counts and positions in a batch are small, so floats hold them exactly.
        self._items_a_thread = min(_ITEMS_A_THREAD, ceiling_divide(problem.items, threads))
        self._hits = builder.array(threads * self._items_a_thread)
        self._counts = builder.array(threads), builder.array(threads // _COUNTED_TOGETHER)

    def run(self) -> None:
        builder, problem, batch = self._builder, self._problem, self._threads * self._items_a_thread
        with builder.when(builder.holds(*self._is_working)):
            for iteration in builder.loop(ceiling_divide(self._span, self._owners)):
                own = iteration * self._owners + self._owner
                row = self._first_row + own
                with builder.when(builder.holds(below(own, self._span), below(row, problem.rows))):
                    row = self._as_index(builder.integer(row))
                    problem.write(self._part, row, self._column, builder.constant(0, Type.FLOAT))
        for number in builder.loop(ceiling_divide(problem.items, batch)):
            count = self._list_hits(number * batch)
            iterations = (count + (_HITS_IN_FLIGHT - 1)) / _HITS_IN_FLIGHT
            with builder.when(builder.holds(*self._is_working)):
                most = ceiling_divide(batch, _HITS_IN_FLIGHT)
                for iteration in builder.between(ZERO, builder.index(iterations, 0, most)):
                    self._add_hits(
                        number * batch, builder.integer(iteration) * _HITS_IN_FLIGHT, count
                    )

    def _as_index(self, row: Value) -> Index:
        end = min(self._first_row.high + self._span, self._problem.rows)
        return self._builder.index(row, self._first_row.low, end - 1)

    def _owner_of(self, row: Value) -> Value:
        """The team that has this row, if it is in the group's span."""
        return (row - self._builder.integer(self._first_row)).at_least(0) % self._owners

    def _list_hits(self, start: Index) -> Value:
        """List the hits in the batch from item `start` on, in order, and return how many."""
        builder, problem = self._builder, self._problem
        places = [self._thread * self._items_a_thread + n for n in range(self._items_a_thread)]
        first_row, are_hits = builder.integer(self._first_row), []
        for item in (start + place for place in places):
            row = problem.target(self._part, builder.clamp(item, problem.items))
            is_in_span = (row >= first_row) & (row < first_row + self._span)
            is_ours = (self._owner_of(row) / self._teams).equals(builder.integer(self._number))
            are_hits.append(builder.holds(below(item, problem.items)) & is_in_span & is_ours)
        first, *others = (is_hit.select(1.0, 0.0) for is_hit in are_hits)
        position, count = self._running_count(sum(others, first))
        for place, is_hit in zip(places, are_hits, strict=True):
            with builder.when(is_hit):
                at = builder.index(position, 0, self._hits.size - 1)
                builder.store(self._hits, at, builder.integer(place).convert(Type.FLOAT))
            position += is_hit.select(1, 0)
        builder.barrier()
        return count

    def _running_count(self, own: Value) -> tuple[Value, Value]:
        """A prefix sum: the sum of `own` over the threads before this one, and over all."""
        builder = self._builder
        by_thread, by_block = self._counts
        block, member = divmod(self._thread, _COUNTED_TOGETHER)

        def sums(counts: list[Value], own_place: Index) -> tuple[Value, Value]:
            *befores, total = itertools.accumulate(counts, initial=builder.constant(0, Type.FLOAT))
            # Each bit of the place halves the candidates. A comparison for each candidate would
            # take more scalar registers than AMD's GPUs have.
            while len(befores) > 1:
                own_place, bit = divmod(own_place, 2)
                is_even = builder.holds(below(bit, 1))
                pairs = zip(befores[::2], befores[1::2], strict=True)
                befores = [is_even.select(even, odd) for even, odd in pairs]
            return befores[0], total

        builder.store(by_thread, self._thread, own)
        builder.barrier()
        neighbours = (block * _COUNTED_TOGETHER + n for n in range(_COUNTED_TOGETHER))
        in_block, of_block = sums([builder.load(by_thread, at) for at in neighbours], member)
        with builder.when(builder.holds(below(member, 1))):
            builder.store(by_block, block, of_block)
        builder.barrier()
        before, total = sums(
            [builder.load(by_block, Index(n)) for n in range(by_block.size)], block
        )
        return (before + in_block).convert(Type.INT), total.convert(Type.INT)

    def _add_hits(self, start: Index, first: Value, count: Value) -> None:
        """Adds a few hits from the `first` on. All loads come first, so that they overlap."""
        builder, problem, part, column = self._builder, self._problem, self._part, self._column
        last_place = self._hits.size - 1
        added: list[tuple[Value, Value]] = []  # (row, its new total)
        for n in range(_HITS_IN_FLIGHT):
            hit = builder.index((first + n).at_most(count - 1), 0, last_place)
            place = builder.index(builder.load(self._hits, hit).convert(Type.INT), 0, last_place)
            item = builder.assuming(start + place, problem.items)
            row = problem.target(part, item)
            total = problem.read(part, self._as_index(row), column)
            for earlier_row, earlier_total in added:
                total = row.equals(earlier_row).select(earlier_total, total)
            added.append((row, total + problem.load(part, item, column)))
        for n, (row, total) in enumerate(added):
            is_own = self._owner_of(row).equals(builder.integer(self._owner))
            with builder.when(is_own & (first + n < count)):
                problem.write(part, self._as_index(row), column, total)


def schedule_scatter(builder: Builder, problem: Scatter) -> None:
    _Group(builder, problem).run()
