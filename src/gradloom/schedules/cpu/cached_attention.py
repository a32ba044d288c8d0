"""Attention to a key-value cache on a CPU."""

import functools
import math
import operator
from collections.abc import Callable

from gradloom.kernel import maths
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Type, Value
from gradloom.schedules.cpu.maps import schedule_map
from gradloom.schedules.problems import LOWEST_SCORE, CachedAttention, Map, ceiling_divide


def schedule_cached_attention(builder: Builder, problem: CachedAttention) -> None:
    def element(query: Index, _: Index) -> None:
        _attend(builder, problem, query)

    schedule_map(builder, Map(problem.queries, 1, element, work=problem.size * problem.rows))


def _attend(builder: Builder, problem: CachedAttention, query: Index) -> None:
    """A running softmax. Each turn takes as many rows as make one vector of scores."""
    lanes = math.gcd(problem.size, builder.capabilities.lanes)
    features = [first + lane(lanes) for first in range(0, problem.size, lanes)]
    seen = problem.seen(query)
    turns = builder.index((seen + (lanes - 1)) / lanes, 0, ceiling_divide(problem.rows, lanes))

    def seen_row(row: Index) -> Index:
        """The last turn repeats the last row that is seen."""
        return builder.index(builder.integer(row).at_most(seen - 1), 0, problem.rows - 1)

    def products_with(row: Index) -> Value:
        total = builder.constant(0, Type.FLOAT, lanes)
        for at in features:
            total = problem.query(query, at).multiply_add(problem.key(query, row, at), total)
        return total

    largest = builder.local(builder.constant(LOWEST_SCORE, Type.FLOAT))
    totals = builder.local(builder.constant(0, Type.FLOAT, lanes))
    sums = [builder.local(builder.constant(0, Type.FLOAT, lanes)) for _ in features]
    for turn in builder.between(ZERO, turns):
        rows = [seen_row(turn * lanes + n) for n in range(lanes)]
        scores = _in_pairs(_add_neighbours, list(map(products_with, rows))) * problem.scale
        top = largest.get().at_least(_across_lanes(Value.at_least, scores))
        is_seen = builder.integer(turn * lanes + lane(lanes)) < seen
        weights = is_seen.select(maths.exp(scores - top), 0.0)
        fading = maths.exp(largest.get() - top)
        largest.set(top)
        totals.set(totals.get().multiply_add(fading, weights))
        for own in sums:
            own.set(own.get() * fading)
        for n, row in enumerate(rows):
            for own, at in zip(sums, features, strict=True):
                own.set(problem.value(query, row, at).multiply_add(weights[n], own.get()))

    total = _across_lanes(operator.add, totals.get())
    divisor = total.equals(0.0).select(1.0, total)
    for own, at in zip(sums, features, strict=True):
        problem.store(query, ZERO, at, own.get() / divisor)


def _add_neighbours(a: Value, b: Value) -> Value:
    """The sums of adjacent lanes of `a`, then of `b`. A tree of these sums n vectors to n lanes."""
    even, odd = (a.builder.pick([a, b], range(first, 2 * a.lanes, 2)) for first in (0, 1))
    return even + odd


def _across_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    return _in_pairs(combine, [vector[n] for n in range(vector.lanes)])


def _in_pairs(combine: Callable[[Value, Value], Value], values: list[Value]) -> Value:
    """A tree, so that the steps need not wait for each other."""
    while len(values) > 1:
        values = [functools.reduce(combine, values[n : n + 2]) for n in range(0, len(values), 2)]
    return values[0]
