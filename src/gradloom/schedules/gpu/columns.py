"""Reductions down columns on a GPU, and where long reductions are split."""

import functools

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import lane
from gradloom.schedules.gpu.maps import lanes_for
from gradloom.schedules.gpu.teams import Team, only_if
from gradloom.schedules.problems import Columns, ceiling_divide, power_of_two_above, round_up

_LONGEST_ROW = 65536
_LONE_ROW_PART = 4096
_COLUMN_THREADS = 8  # threads across the columns, so that a row's loads fill a 128-byte line
_COLUMN_LOADS_IN_FLIGHT = 4


def length_of_one_kernel(capabilities: Capabilities, outer: int, length: int, inner: int) -> int:
    """Split a long reduction that has too few results to fill the device."""
    if inner == 1:
        longest = _LONE_ROW_PART if outer < 8 else _LONGEST_ROW
        return length if length <= longest else _LONE_ROW_PART
    groups = outer * ceiling_divide(inner, _COLUMN_THREADS * lanes_for(capabilities, inner))
    parts = min(4 * capabilities.processors // groups, length // 256)
    parts = max(parts, ceiling_divide(length, 16384))
    return length if parts <= 1 else round_up(ceiling_divide(length, parts), 128)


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
    for iteration in builder.loop(
        ceiling_divide(problem.length, team_size * _COLUMN_LOADS_IN_FLIGHT)
    ):
        terms = []
        for load in range(_COLUMN_LOADS_IN_FLIGHT):
            position = (iteration * _COLUMN_LOADS_IN_FLIGHT + load) * team_size + member
            term = problem.load(outer, builder.clamp(position, problem.length), column)
            is_inside = below(position, problem.length)
            terms.append(only_if(builder, [is_inside], term, reduction.identity))
        total.set(reduction.combine(total.get(), functools.reduce(reduction.combine, terms)))
    result = Team(builder, thread, team_size, width).reduce(reduction, total.get())
    with builder.when(builder.holds(below(own, results), below(member, 1))):
        problem.store(outer, column, result)
