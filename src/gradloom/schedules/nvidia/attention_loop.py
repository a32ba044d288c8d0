"""The main loop that FlashAttention's three kernels share.

A group *owns* some positions of one head, and each step of its main loop takes 64 of the *other*
positions, whose tiles were copied into shared memory during the step before.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Index, lane, unflatten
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
    Attention,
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
_NUMBER_WORDS = _STAGES * 2 * _OTHERS  # of `QueryNumbers`
_LARGEST_HEAD = 4 * PANEL
# A thread's registers hold the gradients of keys and of values for so many features. A wider head
# is cut into *slabs* of features, each with groups of its own.
_WIDEST_SLAB = 2 * PANEL
# The last heads' tiles may take so much of Hopper's L2 cache: see `_head_and_rank`.
_CACHED_BYTES = 16 * 2**20
LOG2_E = math.log2(math.e)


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
# With wgmma, heads of 64 and no mask or dropout, threads need so few registers that these fit.
_CROWDED_LAYOUTS = {"forward": [Layout(64, 5)], "queries": [Layout(64, 4)], "keys": []}


def _tile_width(size: int) -> int:
    """Features past the head's size are zeros."""
    return max(PANEL, power_of_two_above(size))


def can_attend(capabilities: Capabilities, shape: AttentionShape) -> bool:
    # The gradients' kernels hold two tiles of their own positions, and two in each stage.
    words = 2 * (1 + _STAGES) * tile_words(_OTHERS, _tile_width(shape.size))
    return (
        shape.size <= _LARGEST_HEAD
        and 4 * (words + _NUMBER_WORDS) <= capabilities.most_group_memory
    )


class MainLoop:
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
        has_wgmma = ptx.has_wgmma(builder.capabilities)
        self.owns_keys = role == "keys"
        extents = (shape.keys, shape.queries) if self.owns_keys else (shape.queries, shape.keys)
        self.own_extent, self.other_extent = extents
        self.width = _tile_width(shape.size)
        self.k = round_up(shape.size, MMA_K)  # the features that are multiplied
        self.slab = min(self.k, _WIDEST_SLAB) if self.owns_keys else self.k  # of the results
        slabs = ceiling_divide(self.k, self.slab)
        ring_words = _STAGES * len(others) * tile_words(_OTHERS, self.width)
        room = builder.capabilities.most_group_memory // 4 - ring_words
        room -= _NUMBER_WORDS if self.owns_keys else 0
        layouts = LAYOUTS[role][self.width]
        is_plain = attention.bias is None and attention.keep is None
        if has_wgmma and self.width == PANEL and is_plain:
            layouts = [*dict.fromkeys(_CROWDED_LAYOUTS[role] + layouts)]
        self.owned, blocks_per_sm = builder.choose(
            [x for x in layouts if len(own) * tile_words(x.owned, self.width) <= room]
        )

        own_words = tile_words(self.owned, self.width)
        self._ring = len(own) * own_words
        words = max(self._ring + ring_words, epilogue_buffer_words(self.owned, self.width))

        blocks = ceiling_divide(self.own_extent, self.owned)
        threads = self.owned // WARP_ROWS * WARP
        group, self.thread = builder.launch(shape.heads * blocks * slabs, threads, blocks_per_sm)
        number, slab = divmod(group, slabs)
        self._first_feature = slab * self.slab
        reorders = attention.is_causal and has_wgmma
        self.head, rank = (
            self._head_and_rank(number, blocks) if reorders else divmod(number, blocks)
        )
        # Under a causal mask late queries and early keys have the most to do, so they go first.
        self.first = (rank if self.owns_keys else blocks - 1 - rank) * self.owned
        self.mma: Mma = (
            WarpgroupMma(builder, self.thread)
            if has_wgmma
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
        self.start, self._stop = visible_steps(
            builder, attention, *group_owns, _OTHERS, owns_keys=self.owns_keys
        )
        store_from_registers = self._start_loads(self.start)
        store_from_registers()  # only Turing needs this: see `start_copies`
        self._needs_bias = needs_bias(builder, attention, *group_owns, owns_keys=self.owns_keys)
        # Without a bias, the scale folds into the change of base that exp2 needs anyway.
        self.is_prescaled = attention.bias is not None or attention.scale <= 0
        self.to_base_two = LOG2_E if self.is_prescaled else LOG2_E * attention.scale

    def _head_and_rank(self, number: Index, blocks: int) -> tuple[Index, Index]:
        """A group's head, and its rank among that head's blocks, from the longest to the shortest.

        Heads go one after another, so that their blocks find each other's tiles in the cache. But a
        long block that started late would keep the whole GPU waiting. So the last heads, as many
        as the cache holds, go together: rank by rank.
        """
        builder, shape = self.builder, self.attention.shape
        head_bytes = 2 * self.other_extent * shape.size * self.attention.query.dtype.size
        last = max(1, _CACHED_BYTES // head_bytes)
        if last >= shape.heads:
            return number % shape.heads, number // shape.heads
        early = shape.heads - last
        is_early = builder.holds(below(number, early * blocks))
        later = builder.integer(number - early * blocks).at_least(0)
        rank, head = divmod(builder.index(later, 0, last * blocks - 1), last)
        head = builder.select_index(is_early, number // blocks, head + early, shape.heads)
        return head, builder.select_index(is_early, number % blocks, rank, blocks)

    def _tile(self, origin: Index, positions: int) -> Tile:
        dtype = self.attention.query.dtype
        return Tile(self.builder, self.memory, dtype, origin, positions, self.width)

    def _other_tiles(self, step: Index) -> list[Tile]:
        count, words = len(self._others), tile_words(_OTHERS, self.width)
        origin = step % _STAGES * (count * words) + self._ring
        return [self._tile(origin + n * words, _OTHERS) for n in range(count)]

    def _start_loads(self, step: Index) -> Callable[[], None]:
        builder, count = self.builder, ceiling_divide(self.other_extent, _OTHERS)
        first = builder.assuming(step, count) * _OTHERS
        pairs = zip(self._other_tiles(step), self._others, strict=True)
        copies = [(tile, source, first, ZERO) for tile, source in pairs]
        return start_copies(builder, self.thread, copies, self._stop - step - 1)

    def steps(self) -> Iterator[tuple[Index, list[Tile], list[Value]]]:
        """The main loop, which skips the steps that a mask hides entirely.

        It yields each step's first other position, its tiles, and for each own tile the dot
        products with the other tile of the same number. Those have only been started.
        """
        mma = self.mma
        for step in self.builder.between(self.start, self._stop):
            finish_copies(self.builder, pending=0)
            store_from_registers = self._start_loads(step + 1)
            tiles = self._other_tiles(step)
            pairs = zip(self.own, tiles, strict=False)
            dots = [mma.start(mma.zeros(_OTHERS), a, b, self.k)[0] for a, b in pairs]
            yield step * _OTHERS, tiles, dots
            store_from_registers()
        self.finish()

    def finish(self) -> None:
        """If the loop had no step, the copies of the group's own tiles are still in flight."""
        wait_for_own_copies(self.builder, 0)

    def start_weighted_sum(self, accumulator: Value, weights: Value, other: Tile) -> list[Value]:
        """Start adding the other positions' features, times `weights`, to the accumulator."""
        origin = other.origin + self._first_feature // PANEL * other.panel_words
        features = other._replace(origin=origin).transposed()
        return self.mma.start([accumulator], weights, features, _OTHERS)

    def own_position(self, row_half: int) -> Index:
        return self.first + self.mma.row_of(row_half)

    def own_positions(self) -> list[Index]:
        """Those of the thread's two rows. Past the edge they repeat the last one."""
        return [self.builder.clamp(self.own_position(n), self.own_extent) for n in range(2)]

    def by_row(self, of_rows: Sequence[Value], columns: int = _OTHERS) -> Value:
        """A fragment in which each of the thread's two rows has one value."""
        return self.builder.pack([of_rows[n // 2 % 2] for n in range(columns // 2)])

    def gather(self, first_other: Index, load: Callable[[Index, Index], Value]) -> Value:
        """A fragment of load(query, key). Positions past an edge repeat the last one."""
        builder, lanes = self.builder, []
        for octet in range(_OCTETS):
            others = first_other + self.mma.columns_of(octet)
            for own in self.own_positions():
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

    def store_by_row(
        self, of_rows: Sequence[Value], store: Callable[[Index, Index, Value], None] | None
    ) -> None:
        """Store one value for each own position. Two threads of a quad take a row each."""
        if store is None:
            return
        builder, place = self.builder, self.thread % 4
        position = self.own_position(0) + 8 * (place % 2)
        with builder.when(builder.holds(below(position, self.own_extent), below(place, 2))):
            value = builder.holds(below(place, 1)).select(of_rows[0], of_rows[1])
            store(self.head, builder.assuming(position, self.own_extent), value)

    def store(self, accumulator: Value, store: RowStore | None) -> None:
        if store is not None:
            extent = (self.own_extent, self.attention.shape.size)
            corner = (self.first, self._first_feature)
            to = Destination(*corner, *extent, functools.partial(store, self.head))
            buffer = EpilogueBuffer(self.memory, ZERO, self.owned, _tile_width(self.slab))
            store_together(self.mma, [accumulator], buffer, to)


class QueryNumbers:
    """Some numbers for each query, such as its logsumexp, for a group that owns keys.

    A thread needs those of a quarter of a step's queries. It loads only one query's, a step early,
    and the group deals them out through shared memory. There they lie in the order that lets a
    thread read four at a time.
    """

    def __init__(
        self,
        loop: MainLoop,
        loads: Sequence[Callable[[Index, Index], Value]],
        factors: Sequence[float],
    ) -> None:
        self._loop, self._loads, self._factors = loop, loads, factors
        self._memory = loop.builder.array(_STAGES * len(loads) * _OTHERS)
        first = loop.start * _OTHERS
        self._put(first, self._load(first))

    def _origin(self, first_query: Index, number: int) -> Index:
        return (first_query // _OTHERS % _STAGES * len(self._loads) + number) * _OTHERS

    def _load(self, first_query: Index) -> list[Value]:
        loop = self._loop
        query = loop.builder.clamp(first_query + loop.thread % _OTHERS, loop.other_extent)
        return [load(loop.head, query) for load in self._loads]

    def _put(self, first_query: Index, values: Sequence[Value]) -> None:
        loop = self._loop
        sixteen, octet, reader, n = unflatten(loop.thread % _OTHERS, (_OTHERS // 16, 2, 4, 2))
        place = 16 * sixteen + 4 * reader + 2 * octet + n
        for number, (value, factor) in enumerate(zip(values, self._factors, strict=True)):
            origin = self._origin(first_query, number)
            loop.builder.store(self._memory, origin + place, value * factor)

    @contextmanager
    def at(self, first_query: Index) -> Iterator[Callable[[int], Value]]:
        """Around the work of one step. It gives a function for the fragment of each number.

        The barrier between two steps keeps the reads of a stage apart from its writes.
        """
        loop, builder = self._loop, self._loop.builder

        def fragment(number: int) -> Value:
            first = self._origin(first_query, number) + loop.thread % 4 * 4 + lane(4)
            fours = [builder.load(self._memory, first + n) for n in range(0, _OTHERS, 16)]
            return builder.pack([four[n] for four in fours for n in (0, 1, 0, 1, 2, 3, 2, 3)])

        following = self._load(first_query + _OTHERS)
        yield fragment
        self._put(first_query + _OTHERS, following)
