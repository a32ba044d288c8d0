"""Row programs, column reductions and moments on a CPU."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index, unflatten
from gradloom.kernel.language import Buffer, Type
from gradloom.kernel.values import Value
from gradloom.schedules.cpu.maps import CACHE_LINE, TASK_ELEMENTS
from gradloom.schedules.cpu.tiles import even_size
from gradloom.schedules.problems import Columns, Moments, Reduction, Row, Rows, ceiling_divide

# Longer sums are split, which keeps their rounding error small and gives every core a share.
_LONGEST_ROW = 65536
_LONGEST_LONE_ROW = 8192
_LONGEST_COLUMN = 1024
# So many rows are added up by themselves before they join the total. Batch norm's gradients magnify
# a mean's rounding error, which this makes several times smaller.
_COLUMN_RUN = 32
_TASK_COLUMNS = 256
_ROWS_AHEAD = 4
_MOMENT_ELEMENTS = 2**15  # in a block, which must stay in the cache between two passes
_MOST_KEPT_VALUES = 8


def length_of_one_kernel(capabilities: Capabilities, outer: int, length: int, inner: int) -> int:
    if inner > 1:
        return length if length <= _LONGEST_COLUMN else _LONGEST_COLUMN // 2
    longest = _LONGEST_LONE_ROW if outer == 1 else _LONGEST_ROW
    return length if length <= longest else _LONGEST_LONE_ROW // 2


def column_sum_rows(capabilities: Capabilities, rows: int, columns: int) -> int | None:
    """The rows in a block.

    A short matrix gets no fused sums, since it is still in the cache later.
    """
    is_worthwhile = rows >= 8 * _COLUMN_RUN and CACHE_LINE <= columns <= _LONGEST_LONE_ROW
    return _COLUMN_RUN if is_worthwhile else None


def across_lanes(builder: Builder, reduction: Reduction, vector: Value) -> Value:
    """A horizontal reduction: fold a vector in halves until one lane is left."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        low, high = (builder.pick([vector], range(start, start + half)) for start in (0, half))
        vector = reduction.combine(low, high)
    return vector


class _Row(Row):
    def __init__(self, builder: Builder, number: Index, columns: int, sums: list[Buffer]) -> None:
        self.number = number
        self._column_sums = sums
        self._builder = builder
        self._columns = columns
        self._kept: dict[Hashable, Buffer] = {}  # filled by earlier passes
        self._keeping: dict[Hashable, Buffer] = {}  # filled by this pass too
        self._room = _MOST_KEPT_VALUES

    def reduce(
        self, reductions: Sequence[Reduction], terms: Callable[[Index], list[Value]]
    ) -> list[Value]:
        builder, lanes = self._builder, self._builder.capabilities.lanes
        totals = [builder.local(builder.splat(each.identity, lanes)) for each in reductions]
        for column in builder.vectors(self._columns):
            for reduction, total, term in zip(reductions, totals, terms(column), strict=True):
                if column.lanes < lanes:
                    present = [term[lane] for lane in range(column.lanes)]
                    term = builder.pack(present + [reduction.identity] * (lanes - column.lanes))
                total.set(reduction.combine(total.get(), term))
        self._kept |= self._keeping
        return [
            across_lanes(builder, reduction, total.get())
            for reduction, total in zip(reductions, totals, strict=True)
        ]

    def add_to_column_sums(self, terms: Callable[[Index], list[Value]]) -> None:
        builder = self._builder
        for column in builder.vectors(self._columns):
            for sums, term in zip(self._column_sums, terms(column), strict=True):
                builder.store(sums, column, builder.load(sums, column) + term)
        self._kept |= self._keeping

    def each(self, element: Callable[[Index], Callable[[], None]]) -> None:
        self._room = 0  # no pass follows
        for column in self._builder.vectors(self._columns):
            element(column)()

    def once(self, store: Callable[[], None]) -> None:
        store()

    def keep(self, key: Hashable, column: Index, compute: Callable[[], Value]) -> Value:
        """Kept values wait in the thread's scratch, which stays in the cache."""
        if key in self._kept:
            return self._builder.load(self._kept[key], column)
        value = compute()
        has_room = len(self._keeping) < self._room
        if value.type is Type.FLOAT and key not in self._keeping and has_room:
            self._keeping[key] = self._builder.array(self._columns)
        if key in self._keeping:
            self._builder.store(self._keeping[key], column, value)
        return value


def schedule_rows(builder: Builder, problem: Rows) -> None:
    rows, columns, column_sums = problem.rows, problem.columns, problem.column_sums
    task_rows = (
        column_sums.block_rows if column_sums else min(rows, ceiling_divide(TASK_ELEMENTS, columns))
    )
    task, _ = builder.launch(ceiling_divide(rows, task_rows))
    stores = {
        builder.array(columns): store for store in (column_sums.stores if column_sums else [])
    }
    for sums in stores:
        for column in builder.vectors(columns):
            builder.store(sums, column, builder.constant(0, Type.FLOAT))
    for row in builder.loop(task_rows, task * task_rows, rows):
        problem.program(_Row(builder, row, columns, list(stores)))
    for sums, store in stores.items():
        for column in builder.vectors(columns):
            store(task, column, builder.load(sums, column))


class _ColumnTotals:
    """Running totals in a task's scratch: one for each reduction and each of the task's columns."""

    def __init__(
        self, builder: Builder, reductions: Sequence[Reduction], first: Index, width: int
    ) -> None:
        self._builder, self._first = builder, first
        self._arrays = [(each, builder.array(width)) for each in reductions]

    def get(self, column: Index) -> list[Value]:
        return [
            self._builder.load(array, column - self._first).bitcast(each.identity.type)
            for each, array in self._arrays
        ]

    def set(self, column: Index, values: Sequence[Value]) -> None:
        for (_, array), value in zip(self._arrays, values, strict=True):
            self._builder.store(array, column - self._first, value.bitcast(Type.FLOAT))

    def clear(self, column: Index) -> None:
        self.set(column, [each.identity for each, _ in self._arrays])

    def add(self, column: Index, terms: Sequence[Value]) -> None:
        triples = zip(self._arrays, self.get(column), terms, strict=True)
        self.set(column, [each.combine(total, term) for (each, _), total, term in triples])


def schedule_columns(builder: Builder, problem: Columns) -> None:
    """A task walks down some columns a row at a time, with their totals in its scratch."""
    inner = problem.inner
    task_columns = min(inner, even_size(inner, ceiling_divide(inner, _TASK_COLUMNS), CACHE_LINE))
    across = ceiling_divide(inner, task_columns)
    task, _ = builder.launch(problem.outer * across)
    outer, first = task // across, task % across * task_columns

    def columns() -> Iterator[Index]:
        return builder.vectors(task_columns, first, inner)

    totals, recent = (
        _ColumnTotals(builder, problem.reductions, first, task_columns) for _ in range(2)
    )
    for column in columns():
        totals.clear(column)
    for run in builder.loop(ceiling_divide(problem.length, _COLUMN_RUN)):
        for column in columns():
            recent.clear(column)
        for position in builder.loop(_COLUMN_RUN, run * _COLUMN_RUN, problem.length):
            if across > 1:  # the processor's own prefetching does not jump from row to row
                with builder.prefetching():
                    ahead = builder.clamp(position + _ROWS_AHEAD, problem.length)
                    for line in builder.loop(
                        task_columns // CACHE_LINE, first // CACHE_LINE, inner // CACHE_LINE
                    ):
                        problem.load(outer, ahead, line * CACHE_LINE)
            for column in columns():
                recent.add(column, problem.load(outer, position, column))
        for column in columns():
            totals.add(column, recent.get(column))
    for column in columns():
        problem.store(outer, column, totals.get(column))


def moment_rows(capabilities: Capabilities, length: int, inner: int) -> int:
    most = min(max(_MOMENT_ELEMENTS // inner, 2 * _COLUMN_RUN), 8 * _COLUMN_RUN)
    return ceiling_divide(length, ceiling_divide(length, most))


def schedule_moments(builder: Builder, problem: Moments) -> None:
    """A task makes two passes over one block, and the second finds it in the cache."""
    inner, adding = problem.inner, Reduction(builder.constant(0, Type.FLOAT), Value.__add__)
    width = min(inner, even_size(inner, ceiling_divide(inner, 4 * _TASK_COLUMNS), CACHE_LINE))
    grid = (problem.outer, problem.blocks, ceiling_divide(inner, width))
    task, _ = builder.launch(math.prod(grid))
    outer, block, across = unflatten(task, grid)
    first, count = across * width, problem.count_of(builder, block)

    def columns() -> Iterator[Index]:
        return builder.vectors(width, first, inner)

    def elements() -> Iterator[tuple[Index, Value]]:
        for row in builder.loop(problem.rows, block * problem.rows, problem.length):
            for column in columns():
                yield column, problem.load(outer, row, column)

    centres, sums = (_ColumnTotals(builder, [adding] * n, first, width) for n in (1, 2))
    for column in columns():
        centres.clear(column)
        sums.clear(column)
    for column, value in elements():
        centres.add(column, [value])
    for column in columns():
        centres.set(column, [total / count for total in centres.get(column)])
    for column, value in elements():
        offset = value - centres.get(column)[0]
        sums.add(column, [offset, offset * offset])
    for column in columns():
        (centre,), (offsets, squares) = centres.get(column), sums.get(column)
        problem.store(outer, block, column, Moments.of_sums(centre, offsets, squares, count))
