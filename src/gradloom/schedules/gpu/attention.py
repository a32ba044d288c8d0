"""FlashAttention in float32 on any GPU, forward and backward. The scores never reach memory.

A group *owns* some positions of one head and each step of its main loop takes as many of the
*other* positions. The forward pass and the queries' gradient own queries; the gradients of keys and
values own keys. So the backward pass computes the scores twice, and needs no atomics.

All the work is products of square *tiles*: [positions, features] of an operand, or [own positions,
other positions] of scores. The threads form a square too, and thread (y, x) holds the 4 by 4
*block* of a tile that starts at row 4y and column 4x. To be multiplied, two tiles pass through
shared memory. A wide head takes several tiles in turn, so it needs no more of that memory.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gradloom.kernel import maths
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Type
from gradloom.kernel.values import Local, Value
from gradloom.schedules.attention_steps import visible_steps
from gradloom.schedules.gpu.teams import Team
from gradloom.schedules.gpu.tiling import LANES, ROW_PADDING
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
)

# A tile's side. The large one takes 256 threads and 38 KiB, the small one 64 threads and 10 KiB.
_LARGE_SIDE, _SMALL_SIDE = 64, 32
_MOST_TILES_A_HEAD = 4  # the accumulators of all of a head's tiles stay in registers
_UNROLL = 2
_LOWEST_MAXIMUM = float(np.finfo(np.float32).min)  # finite, so that -inf gives a weight of 0

Block = list[Value]  # four rows, each a vector of four columns
Accumulator = list[Local]  # a block that is being added to


def _tile_floats(side: int) -> int:
    return side * (side + ROW_PADDING)


def _fits(capabilities: Capabilities, side: int) -> bool:
    """There are two tiles in shared memory, and a vector a thread for reducing along rows."""
    threads = (side // LANES) ** 2
    floats = 2 * _tile_floats(side) + threads * LANES
    return threads <= capabilities.threads and 4 * floats <= capabilities.group_memory


def _choose_side(capabilities: Capabilities, size: int) -> int:
    """Large tiles load half as much for each product, but a small head would leave them empty."""
    return _LARGE_SIDE if size > _SMALL_SIDE and _fits(capabilities, _LARGE_SIDE) else _SMALL_SIDE


def can_attend(capabilities: Capabilities, shape: AttentionShape) -> bool:
    side = _choose_side(capabilities, shape.size)
    tiles = ceiling_divide(shape.size, side)
    # A step has at most four products for each tile, and a few iterations of the loops around them.
    iterations_a_step = 4 * tiles * (side // LANES + 3)
    steps = ceiling_divide(max(shape.queries, shape.keys), side)
    return (
        _fits(capabilities, side)
        and tiles <= _MOST_TILES_A_HEAD
        and steps * iterations_a_step < capabilities.loop_turns
    )


def _transposed(block: Block) -> Block:
    return [block[0].builder.pack([row[n] for row in block]) for n in range(LANES)]


def _read(accumulator: Accumulator) -> Block:
    return [row.get() for row in accumulator]


def _fold_rows(block: Block, combine: Callable[[Value, Value], Value]) -> Value:
    """A vector with one lane for each row of the block."""
    return functools.reduce(combine, _transposed(block))


def _columns_of(vector: Index, extent: int) -> list[Index]:
    """A vector's four columns: together, or one by one if an edge may run between them."""
    if extent % LANES == 0:
        return [vector * LANES + lane(LANES)]
    return [vector * LANES + n for n in range(LANES)]


def _load_block(
    builder: Builder,
    load: Callable[[Index, Index], Value],
    at: tuple[Index, Index],
    extents: tuple[int, int],
) -> Block:
    """The block with these numbers, of a matrix that is taken to be zero past its extents."""
    (down, across), (rows, columns) = at, extents

    def load_columns(row: Index, column: Index) -> Value:
        lanes, first = column.lanes, column.at_lane(0)
        nearest = builder.clamp(first // lanes, columns // lanes) * lanes + lane(lanes)
        value = builder.splat(load(builder.clamp(row, rows), nearest), lanes)
        if row.high < rows and first.high < columns:
            return value
        return builder.holds(below(row, rows), below(first, columns)).select(value, 0.0)

    return [
        builder.pack([load_columns(down * LANES + n, own) for own in _columns_of(across, columns)])
        for n in range(LANES)
    ]


class _SharedTile:
    """A tile in shared memory, as [row within a block, block's row, padded columns].

    Neighbouring threads read the same row of consecutive blocks. In this order those rows are
    adjacent, and the padding puts them in different banks.
    """

    def __init__(self, builder: Builder, side: int) -> None:
        self._builder, self._side = builder, side
        self._memory = builder.array(_tile_floats(side))

    def _places(self, down: Index, across: Index) -> list[Index]:
        rows = (down + n * (self._side // LANES) for n in range(LANES))
        return [row * (self._side + ROW_PADDING) + across * LANES + lane(LANES) for row in rows]

    def write(self, down: Index, across: Index, block: Block) -> None:
        for place, row in zip(self._places(down, across), block, strict=True):
            self._builder.store(self._memory, place, row)

    def read(self, down: Index, across: Index) -> Block:
        return [self._builder.load(self._memory, place) for place in self._places(down, across)]


class _Loop:
    """What the three kernels share: the main loop, the scores, and the two products."""

    def __init__(self, builder: Builder, attention: Attention, *, owns_keys: bool) -> None:
        self.builder, self.attention, self.owns_keys = builder, attention, owns_keys
        shape = attention.shape
        extents = (shape.keys, shape.queries) if owns_keys else (shape.queries, shape.keys)
        self.own_extent, self.other_extent = extents
        self.side = _choose_side(builder.capabilities, shape.size)
        self.blocks = self.side // LANES  # along each side of a tile
        self.feature_tiles = ceiling_divide(shape.size, self.side)

        tiles = ceiling_divide(self.own_extent, self.side)
        # Two large groups on a processor leave a thread 128 registers: enough for a small head.
        blocks_per_sm = 2 if self.side == _LARGE_SIDE and self.feature_tiles == 1 else None
        group, self.thread = builder.launch(shape.heads * tiles, self.blocks**2, blocks_per_sm)
        self.head, tile = divmod(group, tiles)
        # Under a causal mask late queries and early keys have the most to do, so they go first.
        self.own_tile = tile if owns_keys else tiles - 1 - tile
        self.y, self.x = divmod(self.thread, self.blocks)
        self.own_block = self.own_tile * self.blocks + self.y
        self._left, self._right = _SharedTile(builder, self.side), _SharedTile(builder, self.side)

    def steps(self) -> Iterator[Index]:
        """The main loop, over tiles of other positions. It skips those that a mask hides."""
        group = (self.head, self.own_tile * self.side, self.side)
        start, stop = visible_steps(
            self.builder, self.attention, *group, self.side, owns_keys=self.owns_keys
        )
        return self.builder.between(start, stop)

    def own_position(self, row: int) -> Index:
        return self.own_block * LANES + row

    # Products.

    def _zeros(self) -> Accumulator:
        zeros = self.builder.constant(0, Type.FLOAT, LANES)
        return [self.builder.local(zeros) for _ in range(LANES)]

    def new_result(self) -> list[Accumulator]:
        """Zeros for [own positions, features], a tile at a time."""
        return [self._zeros() for _ in range(self.feature_tiles)]

    def _fetch(
        self, operand: Operand, tile: Index, y: Index, extent: int, first_vector: Index
    ) -> Block:
        """Block (y, x) of a tile of positions, with features from `first_vector` on."""
        at = (tile * self.blocks + y, first_vector + self.x)
        load = functools.partial(operand.load, self.head)
        return _load_block(self.builder, load, at, (extent, self.attention.shape.size))

    def _store_to_shared(self, y: Index, left: Block | None, right: Block) -> None:
        """Replace the shared tiles with the threads' blocks. None keeps the left one."""
        self.builder.barrier()  # the last product's readers have finished
        if left is not None:
            self._left.write(y, self.x, left)
        self._right.write(y, self.x, right)
        self.builder.barrier()

    def _multiply(
        self, accumulator: Accumulator, iterations: int, read_right: Callable[[Index], Block]
    ) -> None:
        """Accumulate the first `iterations` blocks in the thread's row of the left tile."""
        builder = self.builder
        # Unrolling doubles the registers that hold operands. A software GPU gains nothing from it,
        # and takes seconds to compile it.
        is_rolled = builder.capabilities.is_emulated or builder.capabilities.has_few_registers
        unrolled = 1 if is_rolled else math.gcd(iterations, _UNROLL)
        for round_ in builder.loop(iterations // unrolled):
            totals = _read(accumulator)
            for iteration in (round_ * unrolled + n for n in range(unrolled)):
                left, right = self._left.read(self.y, iteration), read_right(iteration)
                for k in range(LANES):
                    for row in range(LANES):
                        totals[row] = left[row][k].multiply_add(right[k], totals[row])
            for row_accumulator, total in zip(accumulator, totals, strict=True):
                row_accumulator.set(total)

    def dots(self, own: Operand, other: Operand, step: Index) -> Block:
        """Each own position's dot product with each other position."""
        accumulator, vectors = self._zeros(), ceiling_divide(self.attention.shape.size, LANES)
        # Each tile takes an equal share of the features, and its further columns go unread.
        iterations = ceiling_divide(vectors, self.feature_tiles)
        # A compiler loads a block once and then holds it in registers: an own block through all
        # steps, and the other until `weighted_sum` needs it. Where registers are few, a thread
        # copies another block in each step, which leaves the compiler nothing to hold.
        y = (self.y + step) % self.blocks if self.builder.capabilities.has_few_registers else self.y
        for feature_tile in self.builder.loop(self.feature_tiles):
            self._store_to_shared(
                y,
                self._fetch(own, self.own_tile, y, self.own_extent, feature_tile * iterations),
                self._fetch(other, step, y, self.other_extent, feature_tile * iterations),
            )
            self._multiply(
                accumulator,
                iterations,
                lambda iteration: _transposed(self._right.read(self.x, iteration)),
            )
        return _read(accumulator)

    def weighted_sum(
        self, result: Sequence[Accumulator], weights: Block, other: Operand, step: Index
    ) -> None:
        """Add the other positions' features, weighted, to the result."""
        for feature_tile, accumulator in enumerate(result):
            features = self._fetch(
                other, step, self.y, self.other_extent, Index(feature_tile * self.blocks)
            )
            self._store_to_shared(self.y, weights if feature_tile == 0 else None, features)
            self._multiply(
                accumulator, self.blocks, lambda iteration: self._right.read(iteration, self.x)
            )

    # Blocks of [own positions, other positions].

    def gather(self, load: Callable[[Index, Index, Index], Value], step: Index) -> Block:
        """The block of load(head, query, key). It loads along the keys, whichever are owned."""
        shape, other_block = self.attention.shape, step * self.blocks + self.x
        at = (other_block, self.own_block) if self.owns_keys else (self.own_block, other_block)
        in_head = functools.partial(load, self.head)
        block = _load_block(self.builder, in_head, at, (shape.queries, shape.keys))
        return _transposed(block) if self.owns_keys else block

    def scores(self, step: Index) -> Block:
        """The block of scores.

        It is -inf where a query may not look, and past the last position.
        """
        builder, attention = self.builder, self.attention
        query, key = attention.query, attention.key
        dots = self.dots(key, query, step) if self.owns_keys else self.dots(query, key, step)
        scores = [(row * attention.scale).fenced() for row in dots]
        if attention.bias is not None:
            scores = list(map(Bias.added, scores, *(self.gather(x, step) for x in attention.bias)))
        others = builder.integer(step * self.side + self.x * LANES + lane(LANES))
        if self.other_extent % self.side:
            scores = [(others < self.other_extent).select(row, -math.inf) for row in scores]
        if attention.is_causal:
            for row in range(LANES):
                own = builder.integer(self.own_position(row))
                is_visible = own <= others if self.owns_keys else others <= own
                scores[row] = is_visible.select(scores[row], -math.inf)
        return scores

    def kept(self, block: Block, step: Index) -> Block:
        """The block, times dropout's mask if there is one."""
        if self.attention.keep is None:
            return block
        return list(map(operator.mul, block, self.gather(self.attention.keep, step)))

    def store(
        self, result: Sequence[Accumulator], store: RowStore, scales: Value | None = None
    ) -> None:
        """Store the result times `scales`, which has a lane for each of the thread's rows."""
        builder, size = self.builder, self.attention.shape.size
        for feature_tile, accumulator in enumerate(result):
            features = _columns_of(self.x + feature_tile * self.blocks, size)
            for row, total in enumerate(_read(accumulator)):
                position = self.own_position(row)
                scaled = total if scales is None else total * scales[row]
                for n, feature in enumerate(features):
                    is_inside = [below(position, self.own_extent), below(feature.at_lane(0), size)]
                    if all(condition.high >= 0 for condition in is_inside):
                        with builder.when(builder.holds(*is_inside)):
                            value = scaled if feature.lanes > 1 else scaled[n]
                            store(self.head, position, feature, value)


def schedule_forward(builder: Builder, problem: AttentionForward) -> None:
    """Online softmax: when a row's maximum grows, what it has summed so far is rescaled."""
    attention = problem.attention
    loop = _Loop(builder, attention, owns_keys=False)
    team = Team(builder, loop.thread, loop.blocks)  # the threads that have the same queries
    lowest = builder.constant(_LOWEST_MAXIMUM, Type.FLOAT, LANES)
    zeros = builder.constant(0, Type.FLOAT, LANES)
    # These have a lane for each of the thread's queries. Until the loop ends, the totals cover only
    # the thread's own columns.
    maxima, totals = builder.local(lowest), builder.local(zeros)
    output = loop.new_result()

    for step in loop.steps():
        scores = loop.scores(step)
        # A maximum may pass over a NaN, which still reaches the total through its own weight.
        largest = team.reduce(Reduction(lowest, Value.at_least), _fold_rows(scores, Value.at_least))
        largest = largest.at_least(maxima.get())
        rescales = maths.exp(maxima.get() - largest)
        maxima.set(largest)
        weights = [maths.exp(scores[row] - largest[row]) for row in range(LANES)]
        totals.set(totals.get().multiply_add(rescales, _fold_rows(weights, operator.add)))
        if problem.store is not None:
            for accumulator in output:
                for row, row_accumulator in enumerate(accumulator):
                    row_accumulator.set(row_accumulator.get() * rescales[row])
            loop.weighted_sum(output, loop.kept(weights, step), attention.value, step)

    total = team.reduce(Reduction(zeros, operator.add), totals.get())
    sees_nothing = total.equals(0.0) & ~total.is_nan()  # a shader may take NaN to equal anything
    if problem.store is not None:
        loop.store(output, problem.store, sees_nothing.select(0.0, 1.0 / total))
    if problem.store_logsumexp is not None:
        logsumexps = sees_nothing.select(NO_KEYS_LOGSUMEXP, maxima.get() + maths.log(total))
        for row in range(LANES):
            query = loop.own_position(row)
            if query.low < loop.own_extent:
                with builder.when(builder.holds(below(query, loop.own_extent), below(loop.x, 1))):
                    problem.store_logsumexp(loop.head, query, logsumexps[row])


def schedule_backward(builder: Builder, problem: AttentionBackward) -> None:
    """The gradients of queries and of keys are one computation, with the two roles exchanged."""
    attention, owns_keys = problem.attention, problem.store_query is None
    loop = _Loop(builder, attention, owns_keys=owns_keys)
    if owns_keys:
        store_own, partner = problem.store_key, attention.query
        weight_gradient_operands = (attention.value, problem.gradient)
    else:
        store_own, partner = problem.store_query, attention.key
        weight_gradient_operands = (problem.gradient, attention.value)
    own_gradient, value_gradient = loop.new_result(), loop.new_result()

    for step in loop.steps():
        scores = loop.scores(step)
        logsumexps = loop.gather(lambda head, query, _: problem.logsumexp(head, query), step)
        weights = [maths.exp(scores[row] - logsumexps[row]) for row in range(LANES)]
        if store_own is not None:
            weight_gradients = loop.kept(loop.dots(*weight_gradient_operands, step), step)
            deltas = loop.gather(lambda head, query, _: problem.delta(head, query), step)
            score_gradients = [
                weights[row] * (weight_gradients[row] - deltas[row]) * attention.scale
                for row in range(LANES)
            ]
            loop.weighted_sum(own_gradient, score_gradients, partner, step)
        if problem.store_value is not None:
            loop.weighted_sum(value_gradient, loop.kept(weights, step), problem.gradient, step)

    if store_own is not None:
        loop.store(own_gradient, store_own)
    if problem.store_value is not None:
        loop.store(value_gradient, problem.store_value)
