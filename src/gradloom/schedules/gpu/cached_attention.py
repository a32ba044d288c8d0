"""Attention to a KV cache on a GPU, which is how a language model generates a token.

A group has one query, and keeps an online softmax over tiles of as many rows as it has threads.
First each thread scores one row. Then neighbouring threads share a row's features, and add up the
weighted values. A long cache is divided among several groups (flash decoding), whose results
compiler/passes/kv_cache.py combines.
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
from gradloom.schedules.gpu.teams import Team
from gradloom.schedules.problems import (
    LOWEST_SCORE,
    CachedAttention,
    Reduction,
    ceiling_divide,
    power_of_two_above,
)

# Combining the parts takes two more launches, which cost as much as a few tiles.
_MOST_TILES_IN_ONE_PART = 4
_MOST_PARTS = 32


def cache_parts(capabilities: Capabilities, queries: int, rows: int) -> int:
    tiles = ceiling_divide(rows, capabilities.threads)
    if tiles <= _MOST_TILES_IN_ONE_PART:
        return 1
    return min(tiles, ceiling_divide(2 * capabilities.processors, queries), _MOST_PARTS)


def schedule_cached_attention(builder: Builder, problem: CachedAttention) -> None:
    threads, parts = builder.capabilities.threads, problem.parts
    lanes = math.gcd(problem.size, builder.capabilities.lanes)
    vectors = problem.size // lanes
    across = min(power_of_two_above(vectors), threads)
    down = threads // across
    group, thread = builder.launch(problem.queries * parts, threads)
    query, part = divmod(group, parts)
    first_row, first_vector = divmod(thread, across)
    # Each thread has one vector of features, unless a head has more vectors than there are threads.
    own_vectors = [first_vector + n for n in range(0, vectors, across)]
    features = [builder.clamp(vector, vectors) * lanes + lane(lanes) for vector in own_vectors]

    seen = problem.seen(query)
    seen_tiles = (seen + (threads - 1)) / threads
    # A part takes every `parts`-th tile, starting at its own number.
    own_tiles = (seen_tiles - builder.integer(part) + (parts - 1)) / parts
    iterations = builder.index(own_tiles, 0, ceiling_divide(problem.rows, threads * parts))

    def seen_row(row: Index) -> Index:
        """The row to load: past the last row that the query sees, that last row again."""
        return builder.index(builder.integer(row).at_most(seen - 1), 0, problem.rows - 1)

    def score_of(row: Index) -> Value:
        products = builder.constant(0, Type.FLOAT, lanes)
        for first in range(0, problem.size, lanes):
            at = first + lane(lanes)
            products = problem.query(query, at).multiply_add(problem.key(query, row, at), products)
        return functools.reduce(operator.add, (products[n] for n in range(lanes))) * problem.scale

    zero, lowest = (builder.constant(x, Type.FLOAT) for x in (0, LOWEST_SCORE))
    everyone, weights = Team(builder, thread, threads, is_in_loop=True), builder.array(threads)
    largest, total = builder.local(lowest), builder.local(zero)
    sums = [builder.local(builder.splat(zero, lanes)) for _ in features]
    for iteration in builder.between(ZERO, iterations):
        origin = (iteration * parts + part) * threads
        score = score_of(seen_row(origin + thread))
        # The team's barrier also waits for those who still read the last tile's weights.
        top = largest.get().at_least(everyone.reduce(Reduction(lowest, Value.at_least), score))
        is_seen = builder.integer(origin + thread) < seen
        builder.store(weights, thread, is_seen.select(maths.exp(score - top), 0.0))
        builder.barrier()
        rescale = maths.exp(largest.get() - top)
        largest.set(top)
        for own in (total, *sums):
            own.set(own.get() * rescale)
        for row in (first_row + n for n in range(0, threads, down)):
            weight, place = builder.load(weights, row), seen_row(origin + row)
            total.set(total.get() + weight)
            for own, at in zip(sums, features, strict=True):
                own.set(problem.value(query, place, at).multiply_add(weight, own.get()))

    adding = [Reduction(zero, operator.add)] * (1 + len(sums))
    shares = [builder.splat(own.get(), lanes) for own in (total, *sums)]
    totals, *results = Team(builder, thread, down, across).reduce_all(adding, shares)
    divisor = totals[0].equals(0.0).select(1.0, totals[0])
    for vector, at, result in zip(own_vectors, features, results, strict=True):
        with builder.when(builder.holds(below(first_row, 1), below(vector, vectors))):
            problem.store(query, part, at, result / divisor)
    if parts > 1:
        with builder.when(builder.holds(below(thread, 1))):
            problem.store_logsumexp(query, part, largest.get() + maths.log(divisor))
