"""Attention to a KV cache on a GPU, which is how a language model generates a token.

A group has one query. A few neighbouring threads share a row's features, and each such team keeps
an online softmax of its own over every so-manyth row. The teams meet only at the end. The time goes
into waiting for memory, so a team loads the keys and values of several rows at once. A long cache
is divided among several groups (flash decoding), and compiler/passes/kv_cache.py combines those.
"""

import functools
import math
import operator

from gradloom.kernel import maths
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.gpu.teams import Team, only_if
from gradloom.schedules.problems import (
    LOWEST_SCORE,
    CachedAttention,
    Reduction,
    ceiling_divide,
    power_of_two_above,
)

_THREADS = 512  # if there are too few queries to fill the device, and the cache is long
_VECTORS_A_THREAD = 2
_ROWS_AT_ONCE = 4
# Combining the parts takes another launch, which costs as much as walking so many rows.
_MOST_ROWS_IN_ONE_PART = 1024
_FEWEST_PART_ROWS = 256
_MOST_PARTS = 16


def cache_parts(capabilities: Capabilities, queries: int, rows: int) -> int:
    if rows <= _MOST_ROWS_IN_ONE_PART:
        return 1
    return max(1, min(rows // _FEWEST_PART_ROWS, capabilities.processors // queries, _MOST_PARTS))


def schedule_cached_attention(builder: Builder, problem: CachedAttention) -> None:
    capabilities, parts = builder.capabilities, problem.parts
    threads, groups = capabilities.threads, problem.queries * parts
    if groups <= capabilities.processors and problem.rows > _FEWEST_PART_ROWS:
        threads = max(threads, min(_THREADS, capabilities.most_threads))
    lanes = math.gcd(problem.size, capabilities.lanes)
    vectors = problem.size // lanes
    across = min(power_of_two_above(ceiling_divide(vectors, _VECTORS_A_THREAD)), threads)
    down, at_once = threads // across, 1 if capabilities.is_emulated else _ROWS_AT_ONCE
    tile = down * at_once
    group, thread = builder.launch(groups, threads)
    query, part = divmod(group, parts)
    team, member = divmod(thread, across)
    own_vectors = [member + n for n in range(0, vectors, across)]
    features = [builder.clamp(vector, vectors) * lanes + lane(lanes) for vector in own_vectors]

    def rows_of(iteration: Index) -> list[Index]:
        """A part takes every `parts`-th tile, starting at its own number."""
        return [(iteration * parts + part) * tile + n * down + team for n in range(at_once)]

    if problem.prefetch is not None:
        for first in rows_of(ZERO):
            problem.prefetch(query, builder.clamp(first, problem.rows), features[0])
    builder.routine.await_earlier_kernels()

    seen = problem.seen(query)
    own_tiles = ((seen + (tile - 1)) / tile - builder.integer(part) + (parts - 1)) / parts
    iterations = builder.index(own_tiles, 0, ceiling_divide(problem.rows, tile * parts))
    zero, lowest = (builder.constant(x, Type.FLOAT) for x in (0, LOWEST_SCORE))
    factors = [
        only_if(builder, [below(vector, vectors)], problem.query(query, at) * problem.scale, zero)
        for vector, at in zip(own_vectors, features, strict=True)
    ]
    for at in features:
        problem.prepare(query, at)

    def share_of_score(keys: list[Value]) -> Value:
        products: Value = functools.reduce(operator.add, map(operator.mul, factors, keys))
        return functools.reduce(Value.__add__, (products[n] for n in range(lanes)))

    adding = Reduction(zero, operator.add)
    neighbours = Team(builder, thread, across, is_in_loop=True)
    largest, total = builder.local(lowest), builder.local(zero)
    sums = [builder.local(builder.splat(zero, lanes)) for _ in features]
    for iteration in builder.between(ZERO, iterations):
        rows = [builder.integer(row) for row in rows_of(iteration)]
        # Past the last row that the query sees, that last row is loaded again.
        places = [builder.index(row.at_most(seen - 1), 0, problem.rows - 1) for row in rows]
        keys = [[problem.key(query, row, at) for at in features] for row in places]
        values = [[problem.value(query, row, at) for at in features] for row in places]
        scores = neighbours.reduce_all([adding] * at_once, [*map(share_of_score, keys)])
        top = functools.reduce(Value.at_least, scores, largest.get())
        rescale = maths.exp(largest.get() - top)
        largest.set(top)
        for own in (total, *sums):
            own.set(own.get() * rescale)
        for row, score, own_values in zip(rows, scores, values, strict=True):
            weight = (row < seen).select(maths.exp(score - top), 0.0)
            total.set(total.get() + weight)
            for own, value in zip(sums, own_values, strict=True):
                own.set(value.multiply_add(weight, own.get()))

    top = Team(builder, thread, down, across).reduce(
        Reduction(lowest, Value.at_least), largest.get()
    )
    rescale = maths.exp(largest.get() - top)
    shares = [builder.splat(own.get() * rescale, lanes) for own in (total, *sums)]
    totals, *results = Team(builder, thread, down, across).reduce_all(
        [adding] * len(shares), shares
    )
    divisor = totals[0].equals(0.0).select(1.0, totals[0])
    for vector, at, result in zip(own_vectors, features, results, strict=True):
        with builder.when(builder.holds(below(team, 1), below(vector, vectors))):
            problem.store(query, part, at, result / divisor)
    if parts > 1:
        with builder.when(builder.holds(below(thread, 1))):
            problem.store_logsumexp(query, part, top + maths.log(divisor))
