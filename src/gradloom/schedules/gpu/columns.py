"""Reductions and moments down columns on a GPU, and where long reductions are split."""

import functools
from collections.abc import Sequence

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.gpu.maps import lanes_for
from gradloom.schedules.gpu.teams import Team, only_if
from gradloom.schedules.problems import (
    Columns,
    Moments,
    Reduction,
    ceiling_divide,
    power_of_two_above,
    round_up,
)

_LONGEST_ROW = 65536
_LONE_ROW_PART = 4096
_COLUMN_THREADS = 8  # threads across the columns, so that a row's loads fill a 128-byte line
_COLUMN_LOADS_IN_FLIGHT = 4
_GROUPS_A_PROCESSOR = 4
_MOMENT_ROWS = 16  # that one thread keeps in registers between its two passes


def length_of_one_kernel(capabilities: Capabilities, outer: int, length: int, inner: int) -> int:
    """Split a long reduction that has too few results to fill the device."""
    if inner == 1:
        longest = _LONE_ROW_PART if outer < 8 else _LONGEST_ROW
        return length if length <= longest else _LONE_ROW_PART
    groups = outer * ceiling_divide(inner, _COLUMN_THREADS * lanes_for(capabilities, inner))
    parts = min(_GROUPS_A_PROCESSOR * capabilities.processors // groups, length // 256)
    parts = max(parts if length >= 1024 else 1, ceiling_divide(length, 16384))
    if parts <= 1:
        return length
    # Equal parts need no test for the column's end around each load.
    even = (length // n for n in range(parts, parts * 2 // 3, -1) if length % n == 0)
    return next(even, round_up(ceiling_divide(length, parts), 128))


def schedule_columns(builder: Builder, problem: Columns) -> None:
    """A group takes a few adjacent columns, and its threads share out their length."""
    threads, lanes = builder.capabilities.threads, lanes_for(builder.capabilities, problem.inner)
    reductions, vectors = problem.reductions, problem.inner // lanes
    team_size = power_of_two_above(ceiling_divide(problem.length, _COLUMN_LOADS_IN_FLIGHT))
    results = problem.outer * vectors
    # With few results, the time goes in waiting for one load after another, so teams are larger.
    is_narrow = results * 2 <= builder.capabilities.processors
    across = 2 if is_narrow else min(_COLUMN_THREADS, power_of_two_above(vectors))
    width = max(threads // team_size, across)
    team_size = threads // width
    group, thread = builder.launch(ceiling_divide(results, width), threads)
    member, own = thread // width, group * width + thread % width
    outer, vector = divmod(builder.clamp(own, results), vectors)
    column = vector * lanes + lane(lanes)

    totals = [builder.local(builder.splat(each.identity, lanes)) for each in reductions]
    for iteration in builder.loop(
        ceiling_divide(problem.length, team_size * _COLUMN_LOADS_IN_FLIGHT)
    ):
        rows = []
        for load in range(_COLUMN_LOADS_IN_FLIGHT):
            position = (iteration * _COLUMN_LOADS_IN_FLIGHT + load) * team_size + member
            terms = problem.load(outer, builder.clamp(position, problem.length), column)
            is_inside = [below(position, problem.length)]
            pairs = zip(terms, reductions, strict=True)
            rows.append([only_if(builder, is_inside, x, each.identity) for x, each in pairs])
        for total, each, *terms in zip(totals, reductions, *rows, strict=True):
            total.set(each.combine(total.get(), functools.reduce(each.combine, terms)))
    team = Team(builder, thread, team_size, width)
    values = team.reduce_all(reductions, [total.get() for total in totals])
    with builder.when(builder.holds(below(own, results), below(member, 1))):
        problem.store(outer, column, values)


def moment_rows(capabilities: Capabilities, length: int, inner: int) -> int:
    most = capabilities.threads // _COLUMN_THREADS * _MOMENT_ROWS
    return ceiling_divide(length, ceiling_divide(length, most))


def _team_moments(
    builder: Builder, team: Team, values: Sequence[tuple[Value, list[Index]]], count: Value
) -> list[Value]:
    """The moments of a team's `count` values. Each is left out unless its conditions hold."""
    zero = builder.constant(0, Type.FLOAT)
    adding = Reduction(zero, Value.__add__)

    def total(terms: Sequence[Value]) -> Value:
        pairs = zip(terms, values, strict=True)
        counted = (only_if(builder, conditions, term, zero) for term, (_, conditions) in pairs)
        return functools.reduce(Value.__add__, counted)

    centre = (team.reduce(adding, total([value for value, _ in values])) / count).fenced()
    offsets = [(value.fenced() - centre).fenced() for value, _ in values]
    first, second = team.reduce_all([adding] * 2, [total(offsets), total([x * x for x in offsets])])
    return Moments.of_sums(centre, first, second, count)


def schedule_moments(builder: Builder, problem: Moments) -> None:
    """A team holds a block of a few adjacent columns in its registers."""
    threads, lanes = builder.capabilities.threads, lanes_for(builder.capabilities, problem.inner)
    width, vectors = _COLUMN_THREADS, problem.inner // lanes
    team_size, results = threads // width, problem.outer * problem.blocks * vectors
    group, thread = builder.launch(ceiling_divide(results, width), threads)
    member, own = thread // width, group * width + thread % width
    rest, vector = divmod(builder.clamp(own, results), vectors)
    (outer, block), column = divmod(rest, problem.blocks), vector * lanes + lane(lanes)

    values = []
    for first in range(0, problem.rows, team_size):
        row = block * problem.rows + member + first
        is_inside = [below(member + first, problem.rows), below(row, problem.length)]
        value = problem.load(outer, builder.clamp(row, problem.length), column)
        values.append((builder.splat(value, lanes), is_inside))
    team = Team(builder, thread, team_size, width)
    moments = _team_moments(builder, team, values, problem.count_of(builder, block))
    with builder.when(builder.holds(below(own, results), below(member, 1))):
        problem.store(outer, block, column, moments)
