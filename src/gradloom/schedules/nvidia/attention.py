"""FlashAttention on tensor cores, forward and backward. The scores never reach memory.

A group *owns* some positions of one head, and each step of its main loop takes 64 of the *other*
positions. The scores of one step exist only as accumulator fragments, and go from those registers
into the next product. The forward pass and the queries' gradient own queries; the gradients of keys
and values own keys. So the backward pass computes the scores twice. In return no two groups add to
one result, so it needs no atomics and repeats bit for bit.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradloom.kernel import maths
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, unflatten
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.attention_steps import needs_bias, visible_steps
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.epilogue import (
    EpilogueBuffer,
    epilogue_buffer_words,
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
    Tile,
    finish_copies,
    start_copies,
    tile_words,
    wait_for_own_copies,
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
    power_of_two_above,
    round_up,
)
from gradloom.schedules.tile_grid import Destination, Source

_OTHERS = 64
_OCTETS = _OTHERS // 8
_STAGES = 2
_LARGEST_HEAD = 4 * PANEL
# A thread's registers hold the gradients of keys and of values for so many features. A wider head
# is cut into *slabs* of features, each with groups of its own.
_WIDEST_SLAB = 2 * PANEL
_LOG2_E = math.log2(math.e)


class Layout(NamedTuple):
    owned: int  # the positions that a group owns; each warp takes 16
    blocks_per_sm: int


# The layouts for each kernel and each largest head size. The fastest on an H100 comes first.
LAYOUTS = {
    "forward": {
        64: [Layout(64, 4), Layout(128, 2), Layout(64, 3)],
        128: [Layout(128, 2), Layout(64, 2), Layout(128, 1)],
        256: [Layout(128, 1), Layout(64, 1)],
    },
    "queries": {
        64: [Layout(64, 3), Layout(64, 4), Layout(128, 2)],
        128: [Layout(64, 2), Layout(128, 1)],
        256: [Layout(64, 1)],
    },
    "keys": {
        64: [Layout(64, 3), Layout(64, 2)],
        128: [Layout(64, 2), Layout(128, 1)],
        256: [Layout(64, 1)],
    },
}


def _tile_width(size: int) -> int:
    """Features past the head's size are zeros."""
    return max(PANEL, power_of_two_above(size))


def can_attend(capabilities: Capabilities, shape: AttentionShape) -> bool:
    # The gradients' kernels hold two tiles of their own positions, and two in each stage.
    words = 2 * (1 + _STAGES) * tile_words(_OTHERS, _tile_width(shape.size))
    return shape.size <= _LARGEST_HEAD and 4 * words <= capabilities.most_group_memory


class _Loop:
    """What the three kernels share: the tiles, the loop over other positions, and the scores."""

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
        self.width = _tile_width(shape.size)
        self.k = round_up(shape.size, MMA_K)  # the features that are multiplied
        self.slab = min(self.k, _WIDEST_SLAB) if self.owns_keys else self.k  # of the results
        slabs = ceiling_divide(self.k, self.slab)
        ring_words = _STAGES * len(others) * tile_words(_OTHERS, self.width)
        room = builder.capabilities.most_group_memory // 4 - ring_words
        layouts = LAYOUTS[role][self.width]
        self.owned, blocks_per_sm = builder.choose(
            [x for x in layouts if len(own) * tile_words(x.owned, self.width) <= room]
        )

        own_words = tile_words(self.owned, self.width)
        self._ring = len(own) * own_words
        words = max(self._ring + ring_words, epilogue_buffer_words(self.owned, self.width))

        blocks = ceiling_divide(self.own_extent, self.owned)
        threads = self.owned // WARP_ROWS * WARP
        group, self.thread = builder.launch(shape.heads * blocks * slabs, threads, blocks_per_sm)
        self.head, block, slab = unflatten(group, (shape.heads, blocks, slabs))
        self._first_feature = slab * self.slab
        # Under a causal mask late queries and early keys have the most to do, so they go first.
        self.first = (block if self.owns_keys else blocks - 1 - block) * self.owned
        self.mma: Mma = (
            WarpgroupMma(builder, self.thread)
            if ptx.has_wgmma(builder.capabilities)
            else WarpMma(builder, self.thread, [self.thread // WARP * WARP_ROWS], ZERO)
        )

        self.memory = builder.array(words)
        self._others = [Source(x, self.head, self.other_extent, shape.size) for x in others]
        self.own = [self._tile(Index(n * own_words), self.owned) for n in range(len(own))]
        copies = [
            (tile, Source(operand, self.head, self.own_extent, shape.size), self.first, ZERO)
            for tile, operand in zip(self.own, own, strict=True)
        ]
        store_from_registers = start_copies(builder, self.thread, copies)
        store_from_registers()

        group_owns = (self.head, self.first, self.owned)
        self._needs_bias = needs_bias(builder, attention, *group_owns, owns_keys=self.owns_keys)
        # Without a bias, the scale folds into the change of base that exp2 needs anyway.
        self.is_prescaled = attention.bias is not None or attention.scale <= 0
        self.to_base_two = _LOG2_E if self.is_prescaled else _LOG2_E * attention.scale

    def _tile(self, origin: Index, positions: int) -> Tile:
        dtype = self.attention.query.dtype
        return Tile(self.builder, self.memory, dtype, origin, positions, self.width)

    def _other_tiles(self, step: Index) -> list[Tile]:
        count, words = len(self._others), tile_words(_OTHERS, self.width)
        origin = step % _STAGES * (count * words) + self._ring
        return [self._tile(origin + n * words, _OTHERS) for n in range(count)]

    def steps(self) -> Iterator[tuple[Index, list[Tile]]]:
        """The main loop. It yields each step's first other position, and that step's tiles.

        Steps that a mask hides entirely are skipped.
        """
        builder, count = self.builder, ceiling_divide(self.other_extent, _OTHERS)
        group = (self.head, self.first, self.owned)
        start, stop = visible_steps(
            builder, self.attention, *group, _OTHERS, owns_keys=self.owns_keys
        )

        def start_loads(step: Index) -> Callable[[], None]:
            first = builder.assuming(step, count) * _OTHERS
            pairs = zip(self._other_tiles(step), self._others, strict=True)
            copies = [(tile, source, first, ZERO) for tile, source in pairs]
            return start_copies(builder, self.thread, copies, stop - step - 1)

        store_from_registers = start_loads(start)  # only Turing needs this: see `start_copies`
        store_from_registers()
        for step in builder.between(start, stop):
            finish_copies(builder, pending=0)
            store_from_registers = start_loads(step + 1)
            yield step * _OTHERS, self._other_tiles(step)
            store_from_registers()
        # If the loop had no step, the copies of the group's own tiles are still in flight.
        wait_for_own_copies(builder, 0)

    def start_dots(self, own: Tile, other: Tile) -> list[Value]:
        """Start the dot product of each own position with each other position."""
        return self.mma.start(self.mma.zeros(_OTHERS), own, other, self.k)

    def start_weighted_sum(self, accumulator: Value, weights: Value, other: Tile) -> list[Value]:
        """Start adding the other positions' features, times `weights`, to the accumulator."""
        origin = other.origin + self._first_feature // PANEL * other.panel_words
        features = other._replace(origin=origin).transposed()
        return self.mma.start([accumulator], weights, features, _OTHERS)

    def own_position(self, row_half: int) -> Index:
        return self.first + self.mma.row_of(row_half)

    def by_row(self, of_rows: Sequence[Value], lanes: int = _OTHERS // 2) -> Value:
        """A fragment in which each of the thread's two rows has one value."""
        return self.builder.pack([of_rows[lane // 2 % 2] for lane in range(lanes)])

    def gather(self, first_other: Index, load: Callable[[Index, Index], Value]) -> Value:
        """A fragment of load(query, key). Positions past an edge repeat the last one."""
        builder, lanes = self.builder, []
        for octet in range(_OCTETS):
            others = first_other + self.mma.columns_of(octet)
            for row_half in range(2):
                own = builder.clamp(self.own_position(row_half), self.own_extent)
                for n in range(2):
                    other = builder.clamp(others.at_lane(n), self.other_extent)
                    lanes.append(load(other, own) if self.owns_keys else load(own, other))
        return builder.pack(lanes)

    def scores(self, dots: Value, first_other: Index) -> Value:
        """The fragment of scores, with -inf where a query may not look.

        Unless `is_prescaled`, they still lack the scale, which `to_base_two` applies later.
        """
        builder, attention = self.builder, self.attention
        if self.is_prescaled:
            dots = dots * attention.scale
        if attention.bias is not None:
            biased = builder.local(dots)
            with builder.when(self._needs_bias(first_other, _OTHERS)):
                loads = (functools.partial(load, self.head) for load in attention.bias)
                biased.set(Bias.added(dots, *(self.gather(first_other, load) for load in loads)))
            dots = biased.get()

        def is_visible(own: Index, other: Index) -> list[Index]:
            order = other - own if self.owns_keys else own - other
            return [below(other, self.other_extent), *([order] if attention.is_causal else [])]

        # Only steps on the diagonal or at the end need masking. If the corner of the tile that
        # would be hidden first is visible, the whole tile is.
        last_own, last_other = self.first + (self.owned - 1), first_other + (_OTHERS - 1)
        corner = (last_own, first_other) if self.owns_keys else (self.first, last_other)
        is_clear = [below(last_other, self.other_extent), *is_visible(*corner)]
        if all(condition.low >= 0 for condition in is_clear):
            return dots
        scores = builder.local(dots)
        with builder.when(~builder.holds(*is_clear)):
            visible = [
                builder.holds(*is_visible(self.own_position(row_half), others.at_lane(n)))
                for others in (first_other + self.mma.columns_of(j) for j in range(_OCTETS))
                for row_half in range(2)
                for n in range(2)
            ]
            scores.set(builder.pack(visible).select(dots, -math.inf))
        return scores.get()

    def kept(self, values: Value, first_other: Index) -> Value:
        """The values, times dropout's mask if there is one."""
        if self.attention.keep is None:
            return values
        return values * self.gather(first_other, functools.partial(self.attention.keep, self.head))

    def store(self, accumulator: Value, store: RowStore | None) -> None:
        if store is not None:
            extent = (self.own_extent, self.attention.shape.size)
            corner = (self.first, self._first_feature)
            to = Destination(*corner, *extent, functools.partial(store, self.head))
            buffer = EpilogueBuffer(self.memory, ZERO, self.owned, _tile_width(self.slab))
            store_together(self.mma, [accumulator], buffer, to)


def _fold_row(fragment: Value, row_half: int, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine this thread's elements in one of its two rows."""
    lanes = (fragment[lane] for lane in range(fragment.lanes) if lane // 2 % 2 == row_half)
    return functools.reduce(combine, lanes)


def _across_quad(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a value over the four threads that share a row, with warp shuffles."""
    for distance in 1, 2:
        value = combine(value, value.builder.exchange(value, distance))
    return value


def schedule_forward(builder: Builder, problem: AttentionForward) -> None:
    """Online softmax: when a row's maximum grows, what it has summed so far is rescaled."""
    attention = problem.attention
    loop = _Loop(builder, attention, "forward", [attention.query], [attention.key, attention.value])
    mma, base = loop.mma, loop.to_base_two
    output = builder.local(mma.zeros(loop.k)[0])
    maxima = [builder.local(builder.constant(LOWEST_SCORE, Type.FLOAT)) for _ in range(2)]
    row_sums = [builder.local(builder.constant(0, Type.FLOAT)) for _ in range(2)]

    for first_key, (keys, values) in loop.steps():
        (dots,) = mma.wait(loop.start_dots(loop.own[0], keys))
        scores = loop.scores(dots, first_key)
        largest, rescales = [], []
        for row_half, maximum in enumerate(maxima):
            own = _across_quad(_fold_row(scores, row_half, ptx.maximum), ptx.maximum)
            largest.append(ptx.maximum(own, maximum.get()))
            rescales.append(ptx.exp2((maximum.get() - largest[row_half]) * base))
            maximum.set(largest[row_half])
        if loop.is_prescaled:
            # Subtract first: with a huge bias, score * base would round too coarsely.
            weights = ptx.exp2((scores - loop.by_row(largest)) * base)
        else:
            weights = ptx.exp2(scores.multiply_add(base, loop.by_row([x * -base for x in largest])))
        for row_half, row_sum in enumerate(row_sums):
            earlier, added = row_sum.get(), _fold_row(weights, row_half, operator.add)
            row_sum.set(earlier.multiply_add(rescales[row_half], added))
        rescaled = output.get() * loop.by_row(rescales, loop.k // 2)
        output.set(
            *mma.wait(loop.start_weighted_sum(rescaled, loop.kept(weights, first_key), values))
        )

    scales = []
    for row_half in range(2):
        whole_sum = _across_quad(row_sums[row_half].get(), operator.add)
        sees_nothing = whole_sum.equals(0.0)
        scales.append(sees_nothing.select(0.0, 1.0 / whole_sum))
        if problem.store_logsumexp is not None:
            logsumexp = maxima[row_half].get().multiply_add(base / _LOG2_E, maths.log(whole_sum))
            query = loop.own_position(row_half)
            with builder.when(
                builder.holds(below(query, loop.own_extent), below(loop.thread % 4, 1))
            ):
                value = sees_nothing.select(NO_KEYS_LOGSUMEXP, logsumexp)
                problem.store_logsumexp(loop.head, query, value)
    loop.store(output.get() * loop.by_row(scales, loop.k // 2), problem.store)


def schedule_backward(builder: Builder, problem: AttentionBackward) -> None:
    """Recompute each step's weights from the logsumexp. `AttentionBackward` has the equations."""
    attention, owns_keys = problem.attention, problem.store_query is None
    by_query, by_key = [attention.query, problem.gradient], [attention.key, attention.value]
    if owns_keys:
        loop = _Loop(builder, attention, "keys", by_key, by_query)
    else:
        loop = _Loop(builder, attention, "queries", by_query, by_key)
    mma = loop.mma
    own_gradient = builder.local(mma.zeros(loop.slab)[0])
    value_gradient = builder.local(mma.zeros(loop.slab)[0])

    for first_other, others in loop.steps():
        dots = loop.start_dots(loop.own[0], others[0])
        weight_gradients = loop.start_dots(loop.own[1], others[1])  # gradient · value
        logsumexps = loop.gather(first_other, lambda query, _: problem.logsumexp(loop.head, query))
        scores = loop.scores(mma.wait(dots, pending=1)[0], first_other)
        if loop.is_prescaled:
            weights = ptx.exp2((scores - logsumexps) * _LOG2_E)
        else:
            weights = ptx.exp2(scores.multiply_add(loop.to_base_two, logsumexps * -_LOG2_E))
        deltas = loop.gather(first_other, lambda query, _: problem.delta(loop.head, query))
        score_gradients = weights * (loop.kept(mma.wait(weight_gradients)[0], first_other) - deltas)
        pending = loop.start_weighted_sum(own_gradient.get(), score_gradients, others[0])
        if problem.store_value is not None:
            kept = loop.kept(weights, first_other)
            value_gradient.set(
                *mma.wait(loop.start_weighted_sum(value_gradient.get(), kept, others[1]))
            )
        own_gradient.set(*mma.wait(pending))

    loop.store(own_gradient.get() * attention.scale, problem.store_query or problem.store_key)
    loop.store(value_gradient.get(), problem.store_value)
