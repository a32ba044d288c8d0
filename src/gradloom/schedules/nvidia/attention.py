"""Attention on tensor cores, forward and backward, without ever storing the scores.

A group *owns* some positions of one head and walks over the *other* positions 64 at a time. The
scores of one step exist only as fragments in registers, and go from there into the next product.
The forward pass and the queries' gradient own queries; the gradients of keys and values own keys.
So the scores are computed twice on the way back, and in return no two groups add to one result.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradloom.kernel import maths
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.epilogue import (
    Destination,
    Staging,
    staging_words,
    store_together,
)
from gradloom.schedules.nvidia.mma import (
    MMA_K,
    WARP,
    WARP_ROWS,
    Mma,
    WarpgroupMma,
    WarpMma,
)
from gradloom.schedules.nvidia.tiles import (
    PANEL,
    Source,
    Tile,
    finish_copies,
    start_copy,
    tile_words,
)
from gradloom.schedules.problems import (
    LOWEST_SCORE,
    NO_KEYS_LOGSUMEXP,
    Attention,
    AttentionBackward,
    AttentionForward,
    AttentionShape,
    Bias,
    Operand,
    RowStore,
    ceiling_divide,
    round_up,
)

_OTHERS = 64
_BLOCKS = _OTHERS // 8
_STAGES = 2
_LARGEST_HEAD = 2 * PANEL
_LOG2_E = math.log2(math.e)


class Layout(NamedTuple):
    owned: int  # positions; a warp takes 16
    blocks_per_sm: int


# By kernel, and by the largest head that they leave registers for. The fastest on an H100 is first.
LAYOUTS = {
    "forward": {
        64: [Layout(64, 4), Layout(128, 2), Layout(64, 3)],
        128: [Layout(128, 2), Layout(64, 2), Layout(128, 1)],
    },
    "queries": {
        64: [Layout(64, 3), Layout(64, 4), Layout(128, 2)],
        128: [Layout(64, 2), Layout(128, 1)],
    },
    "keys": {64: [Layout(64, 3), Layout(64, 2)], 128: [Layout(64, 2), Layout(128, 1)]},
}


def can_attend(capabilities: Capabilities, shape: AttentionShape) -> bool:
    return shape.size <= _LARGEST_HEAD


class _Walk:
    """What the three kernels share: the tiles, the walk over the others, and the scores."""

    def __init__(
        self,
        builder: Builder,
        attention: Attention,
        role: str,
        own: Sequence[Operand],
        others: Sequence[Operand],
    ) -> None:
        self.builder, self.attention, shape = builder, attention, attention.shape
        self.owns_keys = role == "keys"
        extents = (shape.keys, shape.queries) if self.owns_keys else (shape.queries, shape.keys)
        self.own_extent, self.other_extent = extents
        self.width = round_up(shape.size, PANEL)  # features past the head's size are zeros
        self.k = round_up(shape.size, MMA_K)  # the features that are multiplied
        ring_words = _STAGES * len(others) * tile_words(_OTHERS, self.width)
        room = builder.capabilities.most_group_memory // 4 - ring_words
        layouts = LAYOUTS[role][self.width]
        self.owned, blocks_per_sm = builder.choose(
            [x for x in layouts if len(own) * tile_words(x.owned, self.width) <= room]
        )

        blocks = ceiling_divide(self.own_extent, self.owned)
        threads = self.owned // WARP_ROWS * WARP
        group, self.thread = builder.launch(shape.heads * blocks, threads, blocks_per_sm)
        self.head, block = divmod(group, blocks)
        # Under a causal mask late queries and early keys have the most to do, so they go first.
        self.first = (block if self.owns_keys else blocks - 1 - block) * self.owned
        self.mma: Mma = (
            WarpgroupMma(builder, self.thread)
            if ptx.has_wgmma(builder.capabilities)
            else WarpMma(builder, self.thread, [self.thread // WARP * WARP_ROWS], ZERO)
        )

        own_words = tile_words(self.owned, self.width)
        self._ring = len(own) * own_words
        words = self._ring + ring_words
        self.memory = builder.array(max(words, staging_words(self.owned, self.width)))
        self._others = [Source(x, self.head, self.other_extent, shape.size) for x in others]
        self.own = [self._tile(Index(n * own_words), self.owned) for n in range(len(own))]
        for tile, operand in zip(self.own, own, strict=True):
            source = Source(operand, self.head, self.own_extent, shape.size)
            start_copy(tile, self.thread, source, self.first, ZERO)

        # Without a bias, the scale folds into the change of base that exp2 needs anyway.
        self.is_prescaled = attention.bias is not None or attention.scale <= 0
        self.to_base_two = _LOG2_E if self.is_prescaled else _LOG2_E * attention.scale

    def _tile(self, origin: Index, positions: int) -> Tile:
        return Tile(self.builder, self.memory, origin, positions, self.width)

    def _other_tiles(self, step: Index) -> list[Tile]:
        count, words = len(self._others), tile_words(_OTHERS, self.width)
        origin = step % _STAGES * (count * words) + self._ring
        return [self._tile(origin + n * words, _OTHERS) for n in range(count)]

    def steps(self) -> Iterator[tuple[Index, list[Tile]]]:
        """The first other position of each step that the mask leaves any of, and its tiles."""
        builder, count = self.builder, ceiling_divide(self.other_extent, _OTHERS)
        start, stop = ZERO, Index(count)
        if self.attention.is_causal and self.owns_keys:
            start = self.first // _OTHERS
        elif self.attention.is_causal:
            stop = builder.clamp((self.first + self.owned) // _OTHERS, count + 1)

        def request(step: Index) -> None:
            with builder.when(builder.holds(stop - step - 1)):
                for tile, source in zip(self._other_tiles(step), self._others, strict=True):
                    inside = builder.assuming(step, count)
                    start_copy(tile, self.thread, source, inside * _OTHERS, ZERO)
            ptx.cp_async_commit(builder)

        request(start)
        for step in builder.between(start, stop):
            finish_copies(builder, groups_left=0)
            request(step + 1)
            yield step * _OTHERS, self._other_tiles(step)
        ptx.cp_async_wait(builder, 0)  # if there was no step, the own tiles are still under way

    def start_dots(self, own: Tile, other: Tile) -> list[Value]:
        """Each own position's dot product with each other position."""
        return self.mma.start(self.mma.zeros(_OTHERS), own, other, self.k)

    def start_mixing(self, sums: Value, weights: Value, other: Tile) -> list[Value]:
        """sums + the other positions' features, weighted."""
        return self.mma.start([sums], weights, other.transposed(), _OTHERS)

    def own_position(self, half: int) -> Index:
        return self.first + self.mma.row_of(half)

    def by_row(self, halves: Sequence[Value], lanes: int = _OTHERS // 2) -> Value:
        """A fragment in which each of the thread's two rows has one value."""
        return self.builder.pack([halves[lane // 2 % 2] for lane in range(lanes)])

    def gather(self, first_other: Index, load: Callable[[Index, Index], Value]) -> Value:
        """A fragment of load(query, key). Positions past an edge repeat the last one."""
        builder, lanes = self.builder, []
        for block in range(_BLOCKS):
            others = first_other + self.mma.columns_of(block)
            for half in range(2):
                own = builder.clamp(self.own_position(half), self.own_extent)
                for n in range(2):
                    other = builder.clamp(others.at_lane(n), self.other_extent)
                    lanes.append(load(other, own) if self.owns_keys else load(own, other))
        return builder.pack(lanes)

    def scores(self, dots: Value, first_other: Index) -> Value:
        """The scores over `to_base_two / log2(e)`, with -inf where a query may not look."""
        builder, attention = self.builder, self.attention
        if self.is_prescaled:
            dots = dots * attention.scale
        if attention.bias is not None:
            loads = (functools.partial(load, self.head) for load in attention.bias)
            dots = Bias.added(dots, *(self.gather(first_other, load) for load in loads))

        def is_visible(own: Index, other: Index) -> list[Index]:
            order = other - own if self.owns_keys else own - other
            return [below(other, self.other_extent), *([order] if attention.is_causal else [])]

        # Only steps on the diagonal or at the end hide anything. Their hardest corner tells.
        last_own, last_other = self.first + (self.owned - 1), first_other + (_OTHERS - 1)
        corner = (last_own, first_other) if self.owns_keys else (self.first, last_other)
        is_clear = [below(last_other, self.other_extent), *is_visible(*corner)]
        if all(condition.low >= 0 for condition in is_clear):
            return dots
        scores = builder.local(dots)
        with builder.when(~builder.holds(*is_clear)):
            visible = [
                builder.holds(*is_visible(self.own_position(half), others.at_lane(n)))
                for others in (first_other + self.mma.columns_of(j) for j in range(_BLOCKS))
                for half in range(2)
                for n in range(2)
            ]
            scores.set(builder.pack(visible).select(dots, -math.inf))
        return scores.get()

    def kept(self, values: Value, first_other: Index) -> Value:
        if self.attention.keep is None:
            return values
        return values * self.gather(first_other, functools.partial(self.attention.keep, self.head))

    def store(self, sums: Value, store: RowStore | None) -> None:
        if store is not None:
            extent = (self.own_extent, self.attention.shape.size)
            to = Destination(self.first, ZERO, *extent, functools.partial(store, self.head))
            store_together(self.mma, [sums], Staging(self.memory, ZERO, self.owned, self.width), to)


def _fold_half(fragment: Value, half: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine what this thread has of one of its two rows."""
    lanes = (fragment[lane] for lane in range(fragment.lanes) if lane // 2 % 2 == half)
    return functools.reduce(combine, lanes)


def _across_quad(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for distance in 1, 2:
        value = combine(value, value.builder.exchange(value, distance))
    return value


def schedule_forward(builder: Builder, problem: AttentionForward) -> None:
    """Softmax on the way: when a row's maximum grows, all that it has summed so far shrinks."""
    attention = problem.attention
    walk = _Walk(builder, attention, "forward", [attention.query], [attention.key, attention.value])
    mma, base = walk.mma, walk.to_base_two
    mixed = builder.local(mma.zeros(walk.k)[0])
    maxima = [builder.local(builder.constant(LOWEST_SCORE, Type.FLOAT)) for _ in range(2)]
    totals = [builder.local(builder.constant(0, Type.FLOAT)) for _ in range(2)]

    for first_key, (keys, values) in walk.steps():
        (dots,) = mma.finish(walk.start_dots(walk.own[0], keys))
        scores = walk.scores(dots, first_key)
        largest, shrinks = [], []
        for half, maximum in enumerate(maxima):
            own = _across_quad(_fold_half(scores, half, ptx.maximum), ptx.maximum)
            largest.append(ptx.maximum(own, maximum.get()))
            shrinks.append(ptx.exp2((maximum.get() - largest[half]) * base))
            maximum.set(largest[half])
        if walk.is_prescaled:  # a bias may be so large that its product would round too coarsely
            weights = ptx.exp2((scores - walk.by_row(largest)) * base)
        else:
            weights = ptx.exp2(scores.multiply_add(base, walk.by_row([x * -base for x in largest])))
        for half, total in enumerate(totals):
            total.set(
                total.get().multiply_add(shrinks[half], _fold_half(weights, half, operator.add))
            )
        shrunk = mixed.get() * walk.by_row(shrinks, walk.k // 2)
        mixed.set(*mma.finish(walk.start_mixing(shrunk, walk.kept(weights, first_key), values)))

    scales = []
    for half in range(2):
        row_total = _across_quad(totals[half].get(), operator.add)
        sees_nothing = row_total.equals(0.0)
        scales.append(sees_nothing.select(0.0, 1.0 / row_total))
        if problem.store_logsumexp is not None:
            logsumexp = maxima[half].get().multiply_add(base / _LOG2_E, maths.log(row_total))
            query = walk.own_position(half)
            with builder.when(
                builder.holds(below(query, walk.own_extent), below(walk.thread % 4, 1))
            ):
                value = sees_nothing.select(NO_KEYS_LOGSUMEXP, logsumexp)
                problem.store_logsumexp(walk.head, query, value)
    walk.store(mixed.get() * walk.by_row(scales, walk.k // 2), problem.store)


def schedule_backward(builder: Builder, problem: AttentionBackward) -> None:
    attention, owns_keys = problem.attention, problem.store_query is None
    by_query, by_key = [attention.query, problem.gradient], [attention.key, attention.value]
    if owns_keys:
        walk = _Walk(builder, attention, "keys", by_key, by_query)
    else:
        walk = _Walk(builder, attention, "queries", by_query, by_key)
    mma = walk.mma
    own_gradient = builder.local(mma.zeros(walk.k)[0])
    value_gradient = builder.local(mma.zeros(walk.k)[0])

    for first_other, others in walk.steps():
        dots = walk.start_dots(walk.own[0], others[0])
        sensitivities = walk.start_dots(walk.own[1], others[1])  # gradient · value
        logsumexps = walk.gather(first_other, lambda query, _: problem.logsumexp(walk.head, query))
        scores = walk.scores(mma.finish(dots, products_left=1)[0], first_other)
        if walk.is_prescaled:
            weights = ptx.exp2((scores - logsumexps) * _LOG2_E)
        else:
            weights = ptx.exp2(scores.multiply_add(walk.to_base_two, logsumexps * -_LOG2_E))
        deltas = walk.gather(first_other, lambda query, _: problem.delta(walk.head, query))
        slopes = weights * (walk.kept(mma.finish(sensitivities)[0], first_other) - deltas)
        pending = walk.start_mixing(own_gradient.get(), slopes, others[0])
        if problem.store_value is not None:
            kept = walk.kept(weights, first_other)
            value_gradient.set(
                *mma.finish(walk.start_mixing(value_gradient.get(), kept, others[1]))
            )
        own_gradient.set(*mma.finish(pending))

    walk.store(own_gradient.get() * attention.scale, problem.store_query or problem.store_key)
    walk.store(value_gradient.get(), problem.store_value)
