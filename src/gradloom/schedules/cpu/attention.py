"""Fused attention on a CPU, forward and backward.

As in FlashAttention, the scores are never stored whole: they stay in a core's cache.

A task is one head. It packs the head's keys and values once, and then takes the queries a strip at
a time. Under a causal mask a strip stops at its last query's key, which saves nearly half the work.
Since one task sees all of a head's scores, it makes all three gradients in one pass over them.

Tiles reach past the edges of queries, keys and features. What they make there is never stored, and
no sum runs over it.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from gradloom.kernel import maths
from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.cpu.maps import CACHE_LINE
from gradloom.schedules.cpu.packing import Matrix, Panels, Sheet
from gradloom.schedules.cpu.reductions import across_lanes
from gradloom.schedules.cpu.tiles import UNROLLED_STEPS, Tile, choose_tile, segments, steps
from gradloom.schedules.problems import (
    NO_KEYS_LOGSUMEXP,
    Attention,
    AttentionBackward,
    AttentionForward,
    AttentionShape,
    Bias,
    Operand,
    Reduction,
    RowStore,
    ceiling_divide,
    round_up,
)

# With fewer heads, separate kernels keep more cores busy. Fewer positions leave tiles half empty.
_FEWEST_HEADS = 8
_FEWEST_POSITIONS = 32
# The gradients of keys and values are sums over the queries, of which so many strips go together.
_STRIPS_IN_A_BLOCK = 8
_LOWEST_MAXIMUM = float(np.finfo(np.float32).min)  # finite, so that -inf gives a weight of 0


def can_attend(capabilities: Capabilities, shape: AttentionShape) -> bool:
    """The backward pass holds five matrices the size of the keys, and five with a block's rows."""
    if shape.heads < _FEWEST_HEADS or min(shape.queries, shape.keys) < _FEWEST_POSITIONS:
        return False
    tile = choose_tile(capabilities, shape.queries, min(shape.keys, shape.size))
    keys, size = (round_up(extent, tile.columns) for extent in (shape.keys, shape.size))
    # A sheet's rows are padded by up to two lines, and those of scores reach past the keys.
    by_feature, by_key = size + 2 * CACHE_LINE, keys + 4 * CACHE_LINE
    floats = 5 * (keys + CACHE_LINE) * by_feature
    floats += _STRIPS_IN_A_BLOCK * tile.rows * (2 * by_key + 3 * by_feature)
    return 4 * floats <= capabilities.group_memory


class _Head:
    """What the forward and backward kernels share: the packed operands, mask and products."""

    def __init__(self, builder: Builder, attention: Attention) -> None:
        self.builder, self.attention = builder, attention
        self.shape = shape = attention.shape
        self.number, _ = builder.launch(shape.heads)
        self.tile = choose_tile(builder.capabilities, shape.queries, min(shape.keys, shape.size))
        # Two vectors go together, because exp is a long chain of dependent instructions.
        self.lanes = math.gcd(2 * builder.capabilities.lanes, self.tile.columns)
        # `add_to_keys` takes whole tiles and whole unrolled iterations, so it reads this far past a
        # causal mask.
        self._overlook = round_up(self.tile.rows + UNROLLED_STEPS, self.lanes)

    def by_feature(self, rows: int) -> Sheet:
        return Sheet(self.builder, rows, round_up(self.shape.size, self.tile.columns))

    def by_key(self, rows: int) -> Sheet:
        columns = round_up(self.shape.keys, self.tile.columns) + self._overlook
        return Sheet(self.builder, rows, columns)

    def _pack(self, b: Matrix) -> Panels:
        width = self.tile.columns
        panels = Panels(self.builder, b, width, round_up(b.outer, width), b.k)
        panels.copy(ZERO, ZERO)
        return panels

    def pack_for_dots(self, operand: Operand) -> Panels:
        return self._pack(Matrix(operand, self.number, self.shape.keys, self.shape.size))

    def pack_for_sums(self, operand: Operand) -> Panels:
        return self._pack(
            Matrix(operand, self.number, self.shape.keys, self.shape.size).transpose()
        )

    def queries(self, first: Index, count: int) -> Iterator[Index]:
        return self.builder.loop(count, first, self.shape.queries)

    def fetch(self, operand: Operand, query: Index, sheet: Sheet, row: Index) -> None:
        for feature in self.builder.vectors(self.shape.size):
            sheet.store(row, feature, operand.load(self.number, query, feature))

    def keys_seen(self, stop: Index) -> Index:
        """How many keys the queries before `stop` can see."""
        keys = self.shape.keys
        return self.builder.clamp(stop, keys + 1) if self.attention.is_causal else Index(keys)

    def key_vectors(self, seen: Index) -> Iterator[Index]:
        for first, count in segments(self.builder, ZERO, seen, self.shape.keys, self.lanes):
            yield first + lane(count)

    def clear_past_mask(self, sheet: Sheet, row: Index, seen: Index) -> None:
        if self.attention.is_causal:
            after = (seen + self.lanes - 1) // self.lanes * self.lanes + lane(self.lanes)
            for offset in range(0, self._overlook, self.lanes):
                sheet.store(row, after + offset, self.builder.constant(0, Type.FLOAT))

    def score(self, dot: Value, query: Index, keys: Index) -> Value:
        """The score of a dot product. It is -inf where the query may not look."""
        builder, attention = self.builder, self.attention
        score = dot * attention.scale
        if attention.bias is not None:
            score = Bias.added(score, *(load(self.number, query, keys) for load in attention.bias))
        if attention.is_causal:
            score = (builder.integer(keys) <= builder.integer(query)).select(score, -math.inf)
        return score

    def kept(self, value: Value, query: Index, keys: Index) -> Value:
        """The value, times dropout's mask if there is one."""
        keep = self.attention.keep
        return value if keep is None else value * keep(self.number, query, keys)

    # Products. Each is for the strip of its sheets that starts at row `top`.

    def dots(self, left: Sheet, right: Panels, result: Sheet, top: Index, seen: Index) -> None:
        """[queries, features] by [features, keys]"""
        builder, width, size = self.builder, self.tile.columns, self.shape.size
        for panel in builder.between(ZERO, (seen + width - 1) // width):
            tile = Tile(builder, self.tile)
            for feature in steps(builder, ZERO, Index(size), size):
                tile.add_step(left.down(top, feature), partial(right.load, panel, feature))
            result.store_tile(top, panel * width, tile)

    def weighted_sum(
        self, left: Sheet, right: Panels, result: Sheet, top: Index, seen: Index
    ) -> None:
        """[queries, keys] by [keys, features]"""
        builder, width = self.builder, self.tile.columns
        for panel in builder.loop(ceiling_divide(self.shape.size, width)):
            tile = Tile(builder, self.tile)
            for key in steps(builder, ZERO, seen, self.shape.keys):
                tile.add_step(left.down(top, key), partial(right.load, panel, key))
            result.store_tile(top, panel * width, tile)

    def add_to_keys(
        self, left: Sheet, right: Sheet, total: Sheet, first: Index, stop: Index
    ) -> None:
        """[queries, keys]ᵀ by [queries, features], for the queries from `first` up to `stop`."""
        builder, (height, width) = self.builder, self.tile
        for strip in builder.between(ZERO, (self.keys_seen(stop) + height - 1) // height):
            key, start = strip * height, first
            # Start at the later of `first` and `key`, rounded down to a whole unrolled iteration.
            if self.attention.is_causal:
                iteration = key // UNROLLED_STEPS
                start = (
                    iteration - builder.clamp(iteration - first // UNROLLED_STEPS, 1)
                ) * UNROLLED_STEPS
            for panel in builder.loop(ceiling_divide(self.shape.size, width)):
                tile = total.load_tile(key, panel * width, self.tile)
                for query in steps(builder, start, stop, self.shape.queries):
                    row = query - first
                    tile.add_step(left.along(row, key), right.along(row, panel * width))
                total.store_tile(key, panel * width, tile)

    def store(self, store: RowStore, position: Index, load: Callable[[Index], Value]) -> None:
        for feature in self.builder.vectors(self.shape.size):
            store(self.number, position, feature, load(feature))


class _RowTotal:
    """A reduction along one row of scores, a vector at a time."""

    def __init__(
        self, head: _Head, identity: float, combine: Callable[[Value, Value], Value]
    ) -> None:
        self._builder, self._lanes = head.builder, head.lanes
        self._reduction = Reduction(head.builder.constant(identity, Type.FLOAT), combine)
        self._total = head.builder.local(head.builder.splat(self._reduction.identity, head.lanes))

    def add(self, term: Value) -> None:
        if lacking := self._lanes - term.lanes:
            present = [term[number] for number in range(term.lanes)]
            term = self._builder.pack(present + [self._reduction.identity] * lacking)
        self._total.set(self._reduction.combine(self._total.get(), term))

    def result(self) -> Value:
        return across_lanes(self._builder, self._reduction, self._total.get())


def schedule_forward(builder: Builder, problem: AttentionForward) -> None:
    attention = problem.attention
    head = _Head(builder, attention)
    height = head.tile.rows
    keys, values = head.pack_for_dots(attention.key), head.pack_for_sums(attention.value)
    queries, output, weights = head.by_feature(height), head.by_feature(height), head.by_key(height)
    maxima, totals = builder.array(height), builder.array(height)

    for strip in builder.loop(ceiling_divide(head.shape.queries, height)):
        first = strip * height
        seen = head.keys_seen(first + height)
        for query in head.queries(first, height):
            head.fetch(attention.query, query, queries, query - first)
        head.dots(queries, keys, weights, ZERO, seen)

        for query in head.queries(first, height):
            # A maximum may pass over a NaN, which still reaches the total through its own weight.
            row, largest = query - first, _RowTotal(head, _LOWEST_MAXIMUM, Value.at_least)
            for at in head.key_vectors(seen):
                score = head.score(weights.load(row, at), query, at)
                weights.store(row, at, score)
                largest.add(score)
            builder.store(maxima, row, largest.result())
        for query in head.queries(first, height):
            row, total = query - first, _RowTotal(head, 0, operator.add)
            maximum = builder.load(maxima, row)
            for at in head.key_vectors(seen):
                weight = maths.exp(weights.load(row, at) - maximum)
                weights.store(row, at, head.kept(weight, query, at))
                total.add(weight)
            builder.store(totals, row, total.result())

        if problem.store is not None:
            head.weighted_sum(weights, values, output, ZERO, seen)
        for query in head.queries(first, height):
            row = query - first
            divisor = builder.load(totals, row)
            sees_nothing = divisor.equals(0.0)
            if problem.store is not None:
                scale = sees_nothing.select(0.0, 1.0 / divisor)
                for feature in builder.vectors(head.shape.size):
                    problem.store(head.number, query, feature, output.load(row, feature) * scale)
            if problem.store_logsumexp is not None:
                logsumexp = builder.load(maxima, row) + maths.log(divisor)
                logsumexp = sees_nothing.select(NO_KEYS_LOGSUMEXP, logsumexp)
                problem.store_logsumexp(head.number, query, logsumexp)


def schedule_backward(builder: Builder, problem: AttentionBackward) -> None:
    attention = problem.attention
    head = _Head(builder, attention)
    shape, height = head.shape, head.tile.rows
    block = _STRIPS_IN_A_BLOCK * height
    keys, values = head.pack_for_dots(attention.key), head.pack_for_dots(attention.value)
    keys_to_sum = head.pack_for_sums(attention.key)
    queries, gradients, query_gradients = (head.by_feature(block) for _ in range(3))
    weights, score_gradients = head.by_key(block), head.by_key(block)
    # Each result that is a sum over the queries: its two operands, the sum so far, and its store.
    sums = [
        (left, right, head.by_feature(round_up(shape.keys, height)), store)
        for left, right, store in [
            (score_gradients, queries, problem.store_key),
            (weights, gradients, problem.store_value),
        ]
        if store is not None
    ]
    for _, _, total, _ in sums:
        total.clear()

    def make_weights_and_gradients(query: Index, row: Index, seen: Index) -> None:
        """Overwrite the two rows of dot products with the weights and the scores' gradients."""
        logsumexp = problem.logsumexp(head.number, query)
        delta = problem.delta(head.number, query)
        for at in head.key_vectors(seen):
            weight = maths.exp(head.score(weights.load(row, at), query, at) - logsumexp)
            weight_gradient = head.kept(score_gradients.load(row, at), query, at)
            weights.store(row, at, head.kept(weight, query, at))
            score_gradients.store(row, at, weight * (weight_gradient - delta) * attention.scale)
        head.clear_past_mask(weights, row, seen)
        head.clear_past_mask(score_gradients, row, seen)

    for number in builder.loop(ceiling_divide(shape.queries, block)):
        first = number * block
        for query in head.queries(first, block):
            head.fetch(attention.query, query, queries, query - first)
            head.fetch(problem.gradient, query, gradients, query - first)
        strips = ceiling_divide(shape.queries, height)
        for strip in builder.loop(_STRIPS_IN_A_BLOCK, first // height, strips):
            top = strip * height - first
            seen = head.keys_seen(first + top + height)
            head.dots(queries, keys, weights, top, seen)
            head.dots(gradients, values, score_gradients, top, seen)
            for query in head.queries(first + top, height):
                make_weights_and_gradients(query, query - first, seen)
            if problem.store_query is not None:
                head.weighted_sum(score_gradients, keys_to_sum, query_gradients, top, seen)
                for query in head.queries(first + top, height):
                    load = partial(query_gradients.load, query - first)
                    head.store(problem.store_query, query, load)
        for left, right, total, _ in sums:
            head.add_to_keys(left, right, total, first, first + block)

    for _, _, total, store in sums:
        for key in builder.loop(shape.keys):
            head.store(store, key, partial(total.load, key))
