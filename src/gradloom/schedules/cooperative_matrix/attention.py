"""FlashAttention on cooperative matrices, forward and backward. No kernel stores the scores.

Each subgroup *owns* some positions of one head, and keeps their operands and results in registers.
Its group walks over the *other* positions a step at a time, and brings their tiles into shared
memory. The forward pass and the queries' gradient own queries, and the gradients of keys and values
own keys. So the scores are computed twice in the backward pass, and no two groups add to one
result.

In the paper's letters: S is the scores, P their softmax, O the result, and dX the gradient of X.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

from gradloom.kernel import maths
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import MatrixShape
from gradloom.kernel.index import ZERO, Index, lane
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.matrices import VECTOR_WORDS, MatrixUnit
from gradloom.kernel.values import Value
from gradloom.schedules.attention_steps import needs_bias, visible_steps
from gradloom.schedules.cooperative_matrix.accumulators import Accumulators, Fragments, from_tile
from gradloom.schedules.cooperative_matrix.attention_layouts import (
    Role,
    padded_width,
    ranked_layouts,
)
from gradloom.schedules.cooperative_matrix.epilogue import run_epilogue
from gradloom.schedules.cooperative_matrix.scores import Scores, folded
from gradloom.schedules.cooperative_matrix.tiles import Copy, Tile, tile_words
from gradloom.schedules.problems import (
    LOWEST_SCORE,
    NO_KEYS_LOGSUMEXP,
    Attention,
    AttentionBackward,
    AttentionForward,
    Bias,
    Operand,
    RowStore,
    ceiling_divide,
)
from gradloom.schedules.tile_grid import Destination, Source

_LOG2_E = math.log2(math.e)


def _exp2(x: Value) -> Value:
    if x.builder.capabilities.has_approximate_maths:
        return x.builder.apply(Instruction.APPROXIMATE_EXP2, x)
    return maths.exp(x * math.log(2))


class _Loop:
    """What the three kernels share: the tiles, the loop over the other positions, and S."""

    def __init__(self, unit: MatrixUnit, attention: Attention, role: Role) -> None:
        builder, shape = unit.builder, attention.shape
        self.unit, self.builder, self.attention = unit, builder, attention
        self.owns_keys = role is Role.KEY_GRADIENTS
        extents = (shape.keys, shape.queries) if self.owns_keys else (shape.queries, shape.keys)
        self.own_extent, self.other_extent = extents
        self.width = padded_width(shape)
        self.layout = layout = builder.choose(ranked_layouts(builder.capabilities, role, shape))

        size, self._span = builder.capabilities.subgroup, layout.subgroups * layout.owned
        blocks = ceiling_divide(self.own_extent, self._span)
        group, self.thread = builder.launch(shape.heads * blocks, layout.subgroups * size)
        self.head, block = divmod(group, blocks)
        subgroup, member = divmod(self.thread, size)
        # Under a causal mask late queries and early keys have the most to do, so they go first.
        self._group_first = (block if self.owns_keys else blocks - 1 - block) * self._span
        self.first = self._group_first + subgroup * layout.owned
        owned = (self.head, self._group_first, self._span)
        self._first_step, self._stop = visible_steps(
            builder, attention, *owned, layout.step, owns_keys=self.owns_keys
        )
        self._needs_bias = needs_bias(builder, attention, *owned, owns_keys=self.owns_keys)

        self.memory = builder.array(layout.words(role, self.width))
        self._extent = layout.scores_extent(role)
        self._stages_origin = layout.own_words(role, self.width)
        stages_end = self._stages_origin + layout.stages * layout.stage_words(self.width)
        origin = stages_end + subgroup * layout.scores_words(role)
        self.scores = Scores(unit, self.memory, origin, member, self._extent)

        # Without a bias, the scale folds into the change of base that exp2 needs anyway.
        self.is_prescaled = attention.bias is not None or attention.scale <= 0
        self.to_base_two = _LOG2_E if self.is_prescaled else _LOG2_E * attention.scale

    def _source(self, operand: Operand, extent: int) -> Source:
        return Source(operand, self.head, extent, self.attention.shape.size)

    def own(self, operand: Operand, number: int = 0) -> Fragments:
        """Load the subgroup's positions of an operand, into registers if there are enough."""
        builder, shape, stays = self.builder, self.unit.shape, self.layout.reloads_own
        origin = Index(stays * number * tile_words(self._span, self.width))
        tile = Tile(self.unit, self.memory, origin, self._span, self.width)
        copy = Copy(tile, self.thread, self._source(operand, self.own_extent))
        copy.fetch(self._group_first, ZERO)
        copy.publish(tile)
        type_, side = (Type.MATRIX_A, shape.m) if self.owns_keys else (Type.MATRIX_B, shape.n)
        load = from_tile(tile, type_, self.first - self._group_first)
        if stays:
            return load  # each step has a barrier before it loads
        builder.barrier()
        fragments = {
            (outer, k): load(outer, k)
            for outer in range(0, self.layout.owned, side)
            for k in range(0, self.width, shape.k)
        }
        builder.barrier()
        return lambda *corner: fragments[corner]

    def steps(self, *operands: Operand) -> Iterator[Sequence[Tile]]:
        """A loop that yields the operands' tiles for each step that the mask leaves any of."""
        builder, layout = self.builder, self.layout
        count = ceiling_divide(self.other_extent, layout.step)

        def tiles_of(step: Index) -> tuple[Tile, Tile]:
            origin = self._stages_origin + step % layout.stages * layout.stage_words(self.width)
            first = Tile(self.unit, self.memory, origin, layout.step, self.width)
            return first, first._replace(origin=first.end)

        def fetch(step: Index) -> None:
            for copy in copies:
                copy.fetch(builder.clamp(step, count) * layout.step, ZERO)

        sources = (self._source(operand, self.other_extent) for operand in operands)
        copies = [Copy(tiles_of(ZERO)[0], self.thread, source) for source in sources]
        fetch(self._first_step)
        for step in builder.between(self._first_step, self._stop):
            tiles = tiles_of(step)
            for copy, tile in zip(copies, tiles, strict=True):
                copy.publish(tile)
            builder.barrier()
            fetch(step + 1)
            firsts = (self.first, step * layout.step)
            self._first_query, self._first_key = firsts[::-1] if self.owns_keys else firsts
            yield tiles
            if layout.stages == 1:
                builder.barrier()

    @property
    def queries(self) -> list[Index]:
        """The thread's queries in this step. Past the edge, the last one repeats."""
        extent = self.attention.shape.queries
        return [self.builder.clamp(self._first_query + row, extent) for row in self.scores.rows]

    def for_queries(self, load: Callable[[Index, Index], Value]) -> Callable[[], list[Value]]:
        """A function that each step calls once, for load(head, query) of the thread's queries.

        Where the queries change, their values are loaded a step ahead, so that nothing waits.
        """
        builder, extent = self.builder, self.attention.shape.queries

        def values(first: Index) -> list[Value]:
            return [load(self.head, builder.clamp(first + row, extent)) for row in self.scores.rows]

        if not self.owns_keys:
            return values(self.first).copy
        registers = [builder.local(x) for x in values(self._first_step * self.layout.step)]

        def take() -> list[Value]:
            taken = [register.get() for register in registers]
            following = values(self._first_query + self.layout.step)
            for register, value in zip(registers, following, strict=True):
                register.set(value)
            return taken

        return take

    def dots(self, own: Fragments, other: Tile) -> list[Value]:
        """The thread's part of [queries, keys], the dot products of own and other positions.

        Keys are the product's rows, because NVIDIA's fragments then store without bank conflicts.
        """
        block = Accumulators(self.unit, *self._extent[::-1])
        if self.owns_keys:
            block.add_product(own, from_tile(other, Type.MATRIX_B), self.width)
        else:
            block.add_product(from_tile(other, Type.MATRIX_A), own, self.width)
        return self.scores.read(block)

    def mix(self, block: Accumulators, weights: Tile, other: Tile) -> None:
        """Add the other positions' features to `block`, with weights that are [queries, keys]."""
        a = from_tile(weights.transposed() if self.owns_keys else weights, Type.MATRIX_A)
        block.add_product(a, from_tile(other.transposed(), Type.MATRIX_B), self.layout.step)

    def gather(self, load: Callable[[Index, Index, Index], Value], query: Index) -> Value:
        """load(head, query, key) for the thread's keys. Past the edge, the last ones repeat."""
        builder, keys, first = self.builder, self.attention.shape.keys, self._first_key
        lanes = 1 if keys % VECTOR_WORDS else VECTOR_WORDS
        values = []
        for offset in range(0, self.scores.count, lanes):
            vector = builder.clamp((first + self.scores.first_key + offset) // lanes, keys // lanes)
            loaded = load(self.head, query, vector * lanes + lane(lanes))
            values += [loaded[n] for n in range(lanes)]
        return builder.pack(values)

    def masked_scores(self, own: Fragments, other: Tile) -> list[Value]:
        """S, in units that `to_base_two` converts, with -inf where a query may not look."""
        attention, runs = self.attention, []
        dots = self.dots(own, other)
        first_other = self._first_query if self.owns_keys else self._first_key
        for row, query, run in zip(self.scores.rows, self.queries, dots, strict=True):
            scores = run * attention.scale if self.is_prescaled else run
            if attention.bias is not None:
                biased = self.builder.local(scores)
                with self.builder.when(self._needs_bias(first_other, self.layout.step)):
                    terms = (self.gather(load, query) for load in attention.bias)
                    biased.set(Bias.added(scores, *terms))
                scores = biased.get()
            runs.append(self._masked(scores, self._first_query + row))
        return runs

    def _masked(self, run: Value, query: Index) -> Value:
        builder, shape, (queries, keys) = self.builder, self.attention.shape, self._extent

        def is_visible(query: Index, key: Index) -> list[Index]:
            """Own positions past the edge need no mask, because their results are not stored."""
            inside = below(query, shape.queries) if self.owns_keys else below(key, shape.keys)
            return [inside, query - key] if self.attention.is_causal else [inside]

        # Only blocks on the diagonal or at the edge hide anything, which their last key shows.
        last_key = self._first_key + (keys - 1)
        is_clear = [
            x for n in (0, queries - 1) for x in is_visible(self._first_query + n, last_key)
        ]
        if all(condition.low >= 0 for condition in is_clear):
            return run
        masked, first = builder.local(run), self._first_key + self.scores.first_key
        with builder.when(~builder.holds(*is_clear)):
            visible = [builder.holds(*is_visible(query, first + n)) for n in range(run.lanes)]
            masked.set(builder.pack(visible).select(run, -math.inf))
        return masked.get()

    def keeps(self) -> list[Value | None]:
        """Dropout's factors for each of the thread's queries."""
        keep = self.attention.keep
        return [self.gather(keep, query) if keep else None for query in self.queries]

    def store(self, block: Accumulators, store: RowStore | None, scale: float = 1) -> None:
        if store is None:
            return

        def store_scaled(position: Index, feature: Index, value: Value) -> None:
            store(self.head, position, feature, value if scale == 1 else value * scale)

        self.builder.barrier()  # a subgroup's epilogue takes memory that the others have used
        to = Destination(self.first, ZERO, self.own_extent, self.attention.shape.size, store_scaled)
        run_epilogue(block, self.memory, self.thread, to)


def _kept(run: Value, keep: Value | None) -> Value:
    return run if keep is None else run * keep


def schedule_forward(instruction: MatrixShape, builder: Builder, problem: AttentionForward) -> None:
    """With an online softmax: when a row's maximum grows, all that it has summed so far is
    rescaled.
    """
    attention, unit = problem.attention, MatrixUnit(builder, instruction)
    loop = _Loop(unit, attention, Role.FORWARD)
    scores, base, queries = loop.scores, loop.to_base_two, loop.own(attention.query)
    result = Accumulators(unit, loop.layout.owned, loop.width)
    maxima = [builder.local(builder.constant(LOWEST_SCORE, Type.FLOAT)) for _ in scores.rows]
    totals = [builder.local(builder.constant(0, Type.FLOAT)) for _ in scores.rows]

    for keys, values in loop.steps(attention.key, attention.value):
        weights, shrinks = [], []
        rows = zip(loop.masked_scores(queries, keys), loop.keeps(), maxima, totals, strict=True)
        for run, keep, maximum, total in rows:
            largest = scores.across_sharers(folded(run, Value.at_least), Value.at_least)
            largest = largest.at_least(maximum.get())
            shrinks.append(_exp2((maximum.get() - largest) * base))
            p = _exp_of_difference(loop, run, largest, base)
            maximum.set(largest)
            total.set(total.get().multiply_add(shrinks[-1], folded(p, operator.add)))
            weights.append(_kept(p, keep))
        (tile,) = scores.as_operands(weights)
        scores.scale_rows(result, shrinks)
        loop.mix(result, tile, values)

    factors = []
    for row, maximum, total in zip(scores.rows, maxima, totals, strict=True):
        row_total = scores.across_sharers(total.get(), operator.add)
        sees_nothing = row_total.equals(0.0)
        factors.append(sees_nothing.select(0.0, 1.0 / row_total))
        if problem.store_logsumexp is not None:
            logsumexp = maximum.get().multiply_add(base / _LOG2_E, maths.log(row_total))
            query = loop.first + row
            with builder.when(builder.holds(below(query, loop.own_extent), ZERO - scores.sharer)):
                value = sees_nothing.select(NO_KEYS_LOGSUMEXP, logsumexp)
                problem.store_logsumexp(loop.head, query, value)
    scores.scale_rows(result, factors)
    loop.store(result, problem.store)


def _exp_of_difference(loop: _Loop, scores: Value, offset: Value, offset_to_base: float) -> Value:
    if loop.is_prescaled:  # a bias may be so large that its product would round too coarsely
        return _exp2((scores - offset) * _LOG2_E)
    return _exp2(scores.multiply_add(loop.to_base_two, offset * -offset_to_base))


def schedule_backward(
    instruction: MatrixShape, builder: Builder, problem: AttentionBackward
) -> None:
    """P = exp(S - logsumexp), dP = dO Vᵀ and dS = P (dP - delta). No row needs a reduction."""
    attention, unit = problem.attention, MatrixUnit(builder, instruction)
    role = Role.KEY_GRADIENTS if problem.store_query is None else Role.QUERY_GRADIENT
    loop = _Loop(unit, attention, role)
    by_query, by_key = (attention.query, problem.gradient), (attention.key, attention.value)
    owned, walked = (by_key, by_query) if loop.owns_keys else (by_query, by_key)
    for_s, for_dp = loop.own(owned[0]), loop.own(owned[1], 1)
    new_block = functools.partial(Accumulators, unit, loop.layout.owned, loop.width)
    own_gradient = new_block()
    value_gradient = new_block() if problem.store_value else None
    statistics = [loop.for_queries(load) for load in (problem.logsumexp, problem.delta)]

    for others in loop.steps(*walked):
        logsumexps, deltas = (take() for take in statistics)
        s, dp = loop.masked_scores(for_s, others[0]), loop.dots(for_dp, others[1])
        ds, weights = [], []
        for row, keep in enumerate(loop.keeps()):
            p = _exp_of_difference(loop, s[row], logsumexps[row], _LOG2_E)
            ds.append(p * (_kept(dp[row], keep) - deltas[row]))
            weights += [_kept(p, keep)] if value_gradient else []
        tiles = loop.scores.as_operands(*filter(None, (ds, weights)))
        loop.mix(own_gradient, tiles[0], others[0])
        if value_gradient:
            loop.mix(value_gradient, tiles[1], others[1])

    loop.store(own_gradient, problem.store_query or problem.store_key, attention.scale)
    if value_gradient:
        loop.store(value_gradient, problem.store_value)
