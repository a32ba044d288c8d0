"""Matvec on a CPU: each task prepares the vector in its scratch, and then streams some rows.

Quantised weights meet the vector in float32, so the result is that of the dequantised matrix.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from gradloom.dtypes import DType
from gradloom.graph.attributes import NIBBLE_ZERO, NIBBLES
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Buffer, Type
from gradloom.kernel.values import Value
from gradloom.schedules.cpu.reductions import across_lanes
from gradloom.schedules.problems import (
    MATVEC_ALIGNMENT,
    Matvec,
    Reduction,
    StreamedMatrix,
    ceiling_divide,
    round_up,
)

_ROWS_AT_ONCE = 4  # they share each load of the vector, and their sums do not wait for each other
_FEWEST_TASK_ROWS = 64  # so that preparing the vector is a small part of a task
_MOST_TASK_ROWS = 512  # so that a core which falls behind can be helped
_TASKS_A_PROCESSOR = 2
_PREFETCH_BYTES = 4096  # how far ahead
_LINE_BYTES = 64

Stream = tuple[StreamedMatrix, Index]  # one row of one matrix
# It loops over a row, and gives each stream's next terms as (factor, other factor).
Terms = Callable[[Sequence[Stream]], Iterator[list[tuple[Value, Value]]]]


def schedule_matvec(builder: Builder, problem: Matvec) -> None:
    rows, k, dtype = problem.rows, problem.k, problem.matrices[0].dtype
    at_once = math.gcd(rows, max(_ROWS_AT_ONCE // len(problem.matrices), 1))
    share = ceiling_divide(rows, _TASKS_A_PROCESSOR * builder.capabilities.processors)
    task_rows = round_up(
        min(max(share, _FEWEST_TASK_ROWS), _MOST_TASK_ROWS), builder.capabilities.lanes
    )
    task, _ = builder.launch(ceiling_divide(rows, task_rows))
    vector = problem.prepare(functools.partial(_reduce, builder, k))
    scratch = builder.array(k)
    for column in builder.vectors(k):
        builder.store(scratch, column, vector(column))
    lanes = builder.capabilities.lanes
    if dtype is DType.INT32:
        lanes = math.gcd(lanes, k // NIBBLES)
        terms = _nibble_terms(builder, scratch, k, lanes)
    else:
        terms = functools.partial(_plain_terms, builder, scratch, k)

    zero = builder.constant(0, Type.FLOAT, lanes)
    sums = [builder.array(task_rows) for _ in problem.matrices]
    first_block = task * (task_rows // at_once)
    for block in builder.loop(task_rows // at_once, first_block, rows // at_once):
        own_rows = [block * at_once + n for n in range(at_once)]
        streams = [(matrix, row) for matrix in problem.matrices for row in own_rows]
        totals = [builder.local(zero) for _ in streams]
        for products in terms(streams):
            for total, (first, second) in zip(totals, products, strict=True):
                total.set(first.multiply_add(second, total.get()))
        places = [(array, row - task * task_rows) for array in sums for row in own_rows]
        for place, total in zip(places, totals, strict=True):
            builder.store(*place, across_lanes(builder, Reduction(zero, operator.add), total.get()))
    # The epilogue takes a vector of rows at a time.
    for row in builder.vectors(task_rows, task * task_rows, rows):
        problem.store(row, [builder.load(array, row - task * task_rows) for array in sums])


def _reduce(
    builder: Builder, k: int, reduction: Reduction, term: Callable[[Index], Value]
) -> Value:
    total = builder.local(builder.splat(reduction.identity, builder.capabilities.lanes))
    for column in builder.vectors(k):
        total.set(reduction.combine(total.get(), term(column)))
    return across_lanes(builder, reduction, total.get())


def _prefetch(builder: Builder, streams: Sequence[Stream], step: Index, weights: int) -> None:
    """Asks for as many lines, further on, as a step of so many `weights` a row uses up.

    A block's rows are walked side by side, which the processor's own prefetching cannot follow.
    These requests go through memory in order.
    """
    rows = list(dict.fromkeys(row for _, row in streams))
    with builder.prefetching():
        for matrix in (matrix for matrix, row in streams if row == rows[0]):
            size = matrix.dtype.size
            elements = len(rows) * (weights // NIBBLES if matrix.dtype is DType.INT32 else weights)
            for offset in range(0, elements, _LINE_BYTES // size):
                matrix.load(rows[0], step * elements + offset + _PREFETCH_BYTES // size)


def _plain_terms(
    builder: Builder, vector: Buffer, k: int, streams: Sequence[Stream]
) -> Iterator[list[tuple[Value, Value]]]:
    """For floats, and for int8 with a scale for each group."""
    lanes, first = builder.capabilities.lanes, streams[0][0]
    step = MATVEC_ALIGNMENT
    for number in builder.loop(k // step):
        _prefetch(builder, streams, number, step)
        columns = [number * step + n + lane(lanes) for n in range(0, step, lanes)]
        factors = [builder.load(vector, column) for column in columns]
        if first.group_size is None:
            for column, factor in zip(columns, factors, strict=True):
                yield [(matrix.load(row, column), factor) for matrix, row in streams]
            continue
        products = []
        for matrix, row in streams:
            levels = [matrix.load(row, column).convert(Type.FLOAT) for column in columns]
            dot = levels[0] * factors[0]
            for level, factor in zip(levels[1:], factors[1:], strict=True):
                dot = level.multiply_add(factor, dot)
            assert matrix.group_size is not None
            products.append((dot, matrix.scale(row, number * step // matrix.group_size)))
        yield products


def _nibble_terms(builder: Builder, vector: Buffer, k: int, lanes: int) -> Terms:
    """For 4-bit weights, of which each takes a mask, a conversion and a multiply-add.

    Each lane has one word. Nibble j is masked where it stands, which leaves it 16^j times too
    large. So the vector is first laid out to match: for each block of words, the factors of all
    their nibbles j, divided by 16^j. After those comes what the nibbles' zero takes away.
    """
    block, last = NIBBLES * lanes, NIBBLES - 1
    factors = builder.array(k // block * (block + lanes))

    def place(number: Index, nibble: int) -> Index:
        return number * (block + lanes) + nibble * lanes + lane(lanes)

    for number in builder.loop(k // block):
        whole = builder.load(vector, number * block + lane(block))
        parts = [builder.pick([whole], range(j, block, NIBBLES)) for j in range(NIBBLES)]
        for j, part in enumerate(parts):
            builder.store(factors, place(number, j), part if j == last else part * 16.0**-j)
        offsets = functools.reduce(operator.add, parts) * float(-NIBBLE_ZERO)
        builder.store(factors, place(number, NIBBLES), offsets)

    def scales_of(matrix: StreamedMatrix, row: Index, number: Index) -> Value:
        assert matrix.group_size is not None
        if matrix.group_size % block == 0:
            return matrix.scale(row, number * block // matrix.group_size)
        groups = block // matrix.group_size
        own = matrix.scale(row, number * groups + lane(groups))
        return builder.pick([own], [n * groups // lanes for n in range(lanes)])

    def terms(streams: Sequence[Stream]) -> Iterator[list[tuple[Value, Value]]]:
        for number in builder.loop(k // block):
            _prefetch(builder, streams, number, block)
            words = [matrix.load(row, number * lanes + lane(lanes)) for matrix, row in streams]
            dots = [builder.load(factors, place(number, NIBBLES))] * len(streams)
            for j in range(NIBBLES):
                factor = builder.load(factors, place(number, j))
                # In its place, the last nibble would reach the sign.
                nibbles = [x >> 4 * j if j == last else x & 15 << 4 * j for x in words]
                pairs = zip(nibbles, dots, strict=True)
                dots = [x.convert(Type.FLOAT).multiply_add(factor, dot) for x, dot in pairs]
            yield [(dot, scales_of(*own, number)) for dot, own in zip(dots, streams, strict=True)]

    return terms
