"""Matvec on a GPU: streams matrices from memory as fast as it delivers them.

A team of threads shares out a row in chunks of a few weights, and takes several rows at once. So
each thread has many loads in flight, and uses its part of the vector for all those rows. The first
loads start before the vector is prepared, and where launches overlap, before it even exists.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.graph.attributes import NIBBLE_ZERO
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.conversions import from_bits, is_emulated
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.gpu.teams import Team, only_if
from gradloom.schedules.problems import Matvec, Reduction, StreamedMatrix, ceiling_divide

_LANES = 4
# The weights in a chunk, and the words that they take. With more weights, neighbouring threads'
# parts of the vector would lie too far apart for their loads to coalesce.
_CHUNKS = {
    DType.FLOAT32: (4, 4),
    DType.BFLOAT16: (8, 4),
    DType.FLOAT16: (8, 4),
    DType.INT8: (8, 2),
    DType.INT32: (8, 1),
}
_LOADS_IN_FLIGHT = 8  # chunks that a thread asks for before it uses any
_SHORT_LOADS_IN_FLIGHT = 16  # of quantised weights
_MOST_ROUND_STEPS = 4
_GROUPS_A_PROCESSOR = 2  # fewer rows go to a team if there would not be so many groups
_FAN_IN = 8


class _Layout(NamedTuple):
    team_size: int
    steps: int  # chunks of a row for each thread
    round_steps: int  # of which it loads so many at once
    team_rows: int


def _layout(capabilities: Capabilities, problem: Matvec, chunks: int) -> _Layout:
    team_size = capabilities.threads
    while team_size > 4 and -chunks % team_size > chunks // 8:  # too many threads would idle
        team_size //= 2
    steps = ceiling_divide(chunks, team_size)
    # A GPU in software takes long to compile unrolled code, and gains nothing from it.
    usual = _SHORT_LOADS_IN_FLIGHT if problem.matrices[0].group_size else _LOADS_IN_FLIGHT
    loads = (2 if capabilities.is_emulated else usual) // len(problem.matrices)
    round_steps = ceiling_divide(steps, ceiling_divide(steps, min(_MOST_ROUND_STEPS, loads or 1)))
    enough_teams = _GROUPS_A_PROCESSOR * capabilities.processors * capabilities.threads // team_size
    rows = 1
    while 2 * rows * round_steps <= loads and problem.rows >= 2 * rows * enough_teams:
        rows *= 2
    return _Layout(team_size, steps, round_steps, rows)


class _Chunk(NamedTuple):
    """What a thread has loaded of one row."""

    vectors: list[Value]  # floats, or one vector of words
    scale: Value | None


def _load_chunk(builder: Builder, matrix: StreamedMatrix, row: Index, chunk: Index) -> _Chunk:
    size, words = _CHUNKS[matrix.dtype]
    first = chunk * size
    is_converted = matrix.dtype is DType.FLOAT16 and not is_emulated(
        builder.capabilities, matrix.dtype
    )
    if matrix.dtype is DType.FLOAT32 or is_converted:
        starts = range(0, size, _LANES)
        return _Chunk([matrix.load(row, first + n + lane(_LANES)) for n in starts], None)
    scale = matrix.scale(row, first // matrix.group_size) if matrix.group_size else None
    return _Chunk([matrix.load_words(row, chunk * words + lane(words))], scale)


def _integers(word: Value, bits: int, zero: int) -> list[Value]:
    """Each unsigned field of `word`, minus `zero`, as a float.

    Converting an integer is a slow instruction. A field is instead masked into the fraction of a
    power of two whose last place there is 1, and that power is subtracted again.
    """
    fields = []
    for half in word, word >> 16:
        for shift in range(0, 16, bits):
            exponent = 23 - shift
            biased = (half & ((1 << bits) - 1 << shift)) | (127 + exponent << 23)
            fields.append((biased.bitcast(Type.FLOAT) - (2.0**exponent + zero)).fenced())
    return fields


def _weights(dtype: DType, chunk: _Chunk) -> list[Value]:
    """The chunk's weights in order, without their scale."""
    scalars = [vector[n] for vector in chunk.vectors for n in range(vector.lanes)]
    if scalars[0].type is Type.FLOAT:
        return scalars
    unpack: Callable[[Value], list[Value]] = {
        DType.BFLOAT16: lambda x: [(x << 16).bitcast(Type.FLOAT), (x & -65536).bitcast(Type.FLOAT)],
        DType.FLOAT16: lambda x: [from_bits(x & 65535, dtype), from_bits(x >> 16, dtype)],
        DType.INT8: lambda x: _integers(x ^ 0x80808080, 8, 128),
        DType.INT32: lambda x: _integers(x, 4, NIBBLE_ZERO),
    }[dtype]
    return [weight for word in scalars for weight in unpack(word)]


def schedule_matvec(builder: Builder, problem: Matvec) -> None:
    threads, dtype = builder.capabilities.threads, problem.matrices[0].dtype
    size, _ = _CHUNKS[dtype]
    chunks = problem.k // size
    team_size, steps, round_steps, team_rows = _layout(builder.capabilities, problem, chunks)
    group_rows = threads // team_size * team_rows
    group, thread = builder.launch(ceiling_divide(problem.rows, group_rows), threads)
    team, member = divmod(thread, team_size)
    first_row = group * group_rows + team * team_rows
    rows = [builder.clamp(first_row + n, problem.rows) for n in range(team_rows)]
    zero = builder.constant(0, Type.FLOAT)

    def load(first_step: Index, count: int) -> list[tuple[Index, list[_Chunk]]]:
        places = [(first_step + n) * team_size + member for n in range(count)]
        both = [(matrix, row) for matrix in problem.matrices for row in rows]
        return [
            (at, [_load_chunk(builder, *own, builder.clamp(at, chunks)) for own in both])
            for at in places
        ]

    def accumulate(loaded: list[tuple[Index, list[_Chunk]]]) -> None:
        for at, own_chunks in loaded:
            first = builder.clamp(at, chunks) * size
            parts = [vector(first + n + lane(_LANES)) for n in range(0, size, _LANES)]
            factors = [part[n] for part in parts for n in range(_LANES)]
            for total, chunk in zip(totals, own_chunks, strict=True):
                (weight, factor), *others = zip(_weights(dtype, chunk), factors, strict=True)
                dot = weight * factor
                for weight, factor in others:
                    dot = weight.multiply_add(factor, dot)
                dot = dot if chunk.scale is None else dot * chunk.scale
                total.set(total.get() + only_if(builder, [below(at, chunks)], dot, zero))

    first_round = load(Index(0), round_steps)
    builder.routine.await_earlier_kernels()
    # No compiler moves a load up past a barrier, and each one that starts late adds its latency.
    for at, _ in first_round:
        for n in range(0, size, _LANES):
            problem.fetch_column(builder.clamp(at, chunks) * size + n + lane(_LANES))
    own = thread % group_rows
    stored_row = builder.clamp(group * group_rows + own, problem.rows)
    problem.fetch_row(stored_row)
    vector = problem.prepare(
        functools.partial(_reduce, builder, Team(builder, thread, threads), thread, problem.k)
    )
    totals = [builder.local(zero) for _ in range(len(problem.matrices) * team_rows)]
    accumulate(first_round)
    rounds, rest = divmod(steps, round_steps)
    for round_ in builder.loop(rounds - 1, Index(1)):
        accumulate(load(round_ * round_steps, round_steps))
    accumulate(load(Index(steps - rest), rest))

    shares = [x.get() for x in totals]
    by_matrix = [shares[n : n + team_rows] for n in range(0, len(shares), team_rows)]
    sums = _row_sums(builder, thread, team_size, by_matrix)
    row = group * group_rows + thread
    with builder.when(builder.holds(below(thread, group_rows), below(row, problem.rows))):
        problem.store(stored_row, sums(own))


def _reduce(
    builder: Builder,
    everyone: Team,
    thread: Index,
    k: int,
    reduction: Reduction,
    term: Callable[[Index], Value],
) -> Value:
    """A reduction over the whole vector, which every group computes for itself."""
    threads, vectors = builder.routine.threads, k // _LANES
    total = builder.local(reduction.identity)
    count = ceiling_divide(vectors, threads)
    for step in map(Index, range(count)) if count <= _LOADS_IN_FLIGHT else builder.loop(count):
        at = step * threads + thread
        terms = term(builder.clamp(at, vectors) * _LANES + lane(_LANES))
        folded = functools.reduce(reduction.combine, (terms[n] for n in range(_LANES)))
        folded = only_if(builder, [below(at, vectors)], folded, reduction.identity)
        total.set(reduction.combine(total.get(), folded))
    return everyone.reduce(reduction, total.get())


def _across_subgroup(
    builder: Builder, thread: Index, width: int, shares: Sequence[Value]
) -> list[Value]:
    """Adds up each share over `width` neighbouring threads, which divide the sums among them.

    While a thread has several shares, each exchange gives half of them away. Thread t is left with
    the sums whose numbers are t modulo the smaller of `width` and their count.
    """
    distance = 1
    while distance < width:
        if len(shares) == 1:
            shares = [shares[0] + builder.exchange(shares[0], distance)]
        else:
            is_even = builder.holds(below(thread // distance % 2, 1))
            shares = [
                is_even.select(even, odd) + builder.exchange(is_even.select(odd, even), distance)
                for even, odd in zip(shares[::2], shares[1::2], strict=True)
            ]
        distance *= 2
    return list(shares)


def _row_sums(
    builder: Builder, thread: Index, team_size: int, by_matrix: list[list[Value]]
) -> Callable[[Index], list[Value]]:
    """Brings the threads' shares together. The result gives one row's sum for each matrix."""
    threads, team_rows = builder.routine.threads, len(by_matrix[0])
    width = min(team_size, builder.capabilities.subgroup)
    holders, count = min(width, team_rows), team_size // width
    (team, member), group_rows = divmod(thread, team_size), threads // team_size * team_rows
    # Each matrix has an array of [count, group's rows] partial sums.
    arrays = [builder.array(count * group_rows) for _ in by_matrix]
    reduced = [_across_subgroup(builder, thread, width, shares) for shares in by_matrix]
    with builder.when(builder.holds(below(member % width, holders))):
        place = member // width * group_rows + team * team_rows + member % holders
        for array, sums in zip(arrays, reduced, strict=True):
            for number, total in enumerate(sums):
                builder.store(array, place + number * holders, total)
    builder.barrier()

    def added(place: Index, terms: int, stride: int) -> list[Value]:
        loads = ([builder.load(x, place + n * stride) for n in range(terms)] for x in arrays)
        return [functools.reduce(operator.add, own) for own in loads]

    while count > _FAN_IN:  # only without subgroups
        count //= _FAN_IN
        left = count * group_rows
        for first in range(0, left, threads):
            with builder.when(builder.holds(below(first + thread, left))):
                place = builder.assuming(first + thread, left)
                for array, total in zip(arrays, added(place, _FAN_IN, left), strict=True):
                    builder.store(array, place, total)
        builder.barrier()
    return lambda row: added(row, count, group_rows)
