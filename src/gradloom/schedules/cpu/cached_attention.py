"""Attention to a KV cache on a CPU, which is how a language model generates a token."""

import math
import operator

from gradloom.kernel import maths
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.cpu.maps import schedule_map
from gradloom.schedules.cpu.reductions import across_lanes
from gradloom.schedules.problems import (
    LOWEST_SCORE,
    CachedAttention,
    Map,
    Reduction,
    ceiling_divide,
)


def schedule_cached_attention(builder: Builder, problem: CachedAttention) -> None:
    def element(query: Index, _: Index) -> None:
        _attend(builder, problem, query)

    schedule_map(builder, Map(problem.queries, 1, element, work=problem.size * problem.rows))


def _attend(builder: Builder, problem: CachedAttention, query: Index) -> None:
    """An online softmax. Each iteration takes as many rows as make one vector of scores."""
    lanes = math.gcd(problem.size, builder.capabilities.lanes)
    features = [first + lane(lanes) for first in range(0, problem.size, lanes)]
    seen = problem.seen(query)
    iterations = builder.index((seen + (lanes - 1)) / lanes, 0, ceiling_divide(problem.rows, lanes))

    def seen_row(row: Index) -> Index:
        """The row to load: past the last row that the query sees, that last row again."""
        return builder.index(builder.integer(row).at_most(seen - 1), 0, problem.rows - 1)

    def products_with(row: Index) -> Value:
        total = builder.constant(0, Type.FLOAT, lanes)
        for at in features:
            total = problem.query(query, at).multiply_add(problem.key(query, row, at), total)
        return total

    zero, lowest = (builder.constant(x, Type.FLOAT) for x in (0, LOWEST_SCORE))
    largest, totals = builder.local(lowest), builder.local(builder.splat(zero, lanes))
    sums = [builder.local(builder.splat(zero, lanes)) for _ in features]
    for iteration in builder.between(ZERO, iterations):
        rows = [seen_row(iteration * lanes + n) for n in range(lanes)]
        scores = _sum_of_each([products_with(row) for row in rows]) * problem.scale
        top = largest.get().at_least(
            across_lanes(builder, Reduction(lowest, Value.at_least), scores)
        )
        is_seen = builder.integer(iteration * lanes + lane(lanes)) < seen
        weights = is_seen.select(maths.exp(scores - top), 0.0)
        rescale = maths.exp(largest.get() - top)
        largest.set(top)
        totals.set(totals.get().multiply_add(rescale, weights))
        for own in sums:
            own.set(own.get() * rescale)
        for n, row in enumerate(rows):
            for own, at in zip(sums, features, strict=True):
                own.set(problem.value(query, row, at).multiply_add(weights[n], own.get()))

    total = across_lanes(builder, Reduction(zero, operator.add), totals.get())
    divisor = total.equals(0.0).select(1.0, total)
    for own, at in zip(sums, features, strict=True):
        problem.store(query, ZERO, at, own.get() / divisor)


def _sum_of_each(vectors: list[Value]) -> Value:
    """The horizontal sums of n vectors of n lanes, as one vector.

    Each round adds adjacent lanes.
    """
    builder, lanes = vectors[0].builder, len(vectors)
    while len(vectors) > 1:
        pairs = [vectors[n : n + 2] for n in range(0, len(vectors), 2)]
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [builder.pick(pair, evens) + builder.pick(pair, odds) for pair in pairs]
    return vectors[0]
