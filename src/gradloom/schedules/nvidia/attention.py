"""FlashAttention on tensor cores, forward and backward. The scores never reach memory.

The scores of one step of the main loop (`attention_loop`) exist only as accumulator fragments, and
go from those registers into the next product. In the forward pass and for the queries' gradient a
group owns queries; for the gradients of keys and values it owns keys. So the backward pass computes
the scores twice. In return no two groups add to one result, so it needs no atomics and repeats bit
for bit.
"""

import functools
import operator
from collections.abc import Callable

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.values import Value
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.attention_loop import LOG2_E, MainLoop, QueryNumbers
from gradloom.schedules.nvidia.tiles import CHUNK
from gradloom.schedules.problems import (
    LOWEST_SCORE,
    NO_KEYS_LOGSUMEXP,
    AttentionBackward,
    AttentionForward,
    Operand,
)

# A row's running maximum stays as it is until some weight would exceed 2 to this power. So most
# steps rescale nothing, while a weight that outweighs all others is still exactly 1.
_HEADROOM = 3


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
    loop = MainLoop(
        builder, attention, "forward", [attention.query], [attention.key, attention.value]
    )
    mma, base = loop.mma, loop.to_base_two
    output = builder.local(mma.zeros(loop.k)[0])
    maxima = [builder.local(builder.constant(LOWEST_SCORE, Type.FLOAT)) for _ in range(2)]
    row_sums = [builder.local(builder.constant(0, Type.FLOAT)) for _ in range(2)]

    def raise_maxima(scores: Value) -> None:
        own = [_fold_row(scores, row_half, ptx.maximum) for row_half in range(2)]
        limits = [maximum.get() + _HEADROOM / base for maximum in maxima]
        with builder.when(ptx.in_any_thread((own[0] > limits[0]) | (own[1] > limits[1]))):
            rescales = []
            for row_half, (maximum, row_sum) in enumerate(zip(maxima, row_sums, strict=True)):
                # Each row decides by itself, so that no query's rounding depends on another's.
                largest = _across_quad(own[row_half], ptx.maximum)
                raised = (largest > limits[row_half]).select(largest, maximum.get())
                rescales.append(ptx.exp2((maximum.get() - raised) * base))
                maximum.set(raised)
                row_sum.set(row_sum.get() * rescales[row_half])
            output.set(output.get() * loop.by_row(rescales, loop.k))

    for first_key, (_, values), (dots,) in loop.steps():
        scores = loop.scores(mma.wait([dots])[0], first_key)
        raise_maxima(scores)
        largest = [maximum.get() for maximum in maxima]
        if loop.is_prescaled:
            # Subtract first: with a huge bias, score * base would round too coarsely.
            weights = ptx.exp2((scores - loop.by_row(largest)) * base)
        else:
            weights = ptx.exp2(scores.multiply_add(base, loop.by_row([x * -base for x in largest])))
        for row_half, row_sum in enumerate(row_sums):
            row_sum.set(row_sum.get() + _fold_row(weights, row_half, operator.add))
        kept = loop.kept(weights, first_key)
        output.set(*mma.wait(loop.start_weighted_sum(output.get(), kept, values)))

    scales, logsumexps = [], []
    for maximum, row_sum in zip(maxima, row_sums, strict=True):
        whole_sum = _across_quad(row_sum.get(), operator.add)
        sees_nothing = whole_sum.equals(0.0)
        reciprocal = builder.apply(Instruction.APPROXIMATE_RECIPROCAL, whole_sum)
        scales.append(sees_nothing.select(0.0, reciprocal))
        logsumexp = maximum.get().multiply_add(base / LOG2_E, ptx.log2(whole_sum) * (1 / LOG2_E))
        logsumexps.append(sees_nothing.select(NO_KEYS_LOGSUMEXP, logsumexp))
    loop.store_by_row(logsumexps, problem.store_logsumexp)
    loop.store(output.get() * loop.by_row(scales, loop.k), problem.store)


def _make_deltas(loop: MainLoop, gradient: Operand, result: Operand) -> list[Value]:
    """For each of the thread's two queries, the dot product of its gradient and its result."""
    builder, size, totals = loop.builder, loop.attention.shape.size, []
    zeros = builder.constant(0, Type.INT, CHUNK // 2)
    for query in loop.own_positions():
        total = builder.constant(0, Type.FLOAT)
        for first in range(0, size, 4 * CHUNK):  # the threads of a quad take a chunk each
            feature, chunks = first + loop.thread % 4 * CHUNK, []
            for operand in gradient, result:
                load = functools.partial(operand.load_chunk, loop.head, query, feature)
                words = builder.guarded([below(feature, size)], load, zeros)
                chunks.append(ptx.unpaired(words, operand.dtype))
            for n in range(CHUNK):
                total = chunks[0][n].multiply_add(chunks[1][n], total)
        totals.append(total)
    return [_across_quad(total, operator.add) for total in totals]


def _weights(loop: MainLoop, scores: Value, exponents: Value) -> Value:
    """The softmax of the scores, given the logsumexps times `_logsumexp_factor` as `exponents`."""
    if loop.is_prescaled:
        return ptx.exp2((scores + exponents) * LOG2_E)
    return ptx.exp2(scores.multiply_add(loop.to_base_two, exponents))


def _logsumexp_factor(loop: MainLoop) -> float:
    return -1.0 if loop.is_prescaled else -LOG2_E


def _schedule_queries(builder: Builder, problem: AttentionBackward) -> None:
    attention = problem.attention
    own, others = [attention.query, problem.gradient], [attention.key, attention.value]
    loop = MainLoop(builder, attention, "queries", own, others)
    mma, queries = loop.mma, loop.own_positions()
    exponents = [problem.logsumexp(loop.head, x) * _logsumexp_factor(loop) for x in queries]
    if problem.result is None:
        deltas = [problem.delta(loop.head, x) for x in queries]
    else:
        deltas = _make_deltas(loop, problem.gradient, problem.result)
    loop.store_by_row(deltas, problem.store_delta)
    if problem.store_query is None:
        loop.finish()
        return

    gradient = builder.local(mma.zeros(loop.k)[0])
    for first_key, (keys, _), (dots, weight_gradients) in loop.steps():
        scores = loop.scores(mma.wait([dots], pending=1)[0], first_key)
        weights = _weights(loop, scores, loop.by_row(exponents))
        kept = loop.kept(mma.wait([weight_gradients])[0], first_key)
        score_gradients = weights * (kept - loop.by_row(deltas))
        gradient.set(*mma.wait(loop.start_weighted_sum(gradient.get(), score_gradients, keys)))
    loop.store(gradient.get() * attention.scale, problem.store_query)


def _schedule_keys(builder: Builder, problem: AttentionBackward) -> None:
    attention = problem.attention
    own, others = [attention.key, attention.value], [attention.query, problem.gradient]
    loop = MainLoop(builder, attention, "keys", own, others)
    mma = loop.mma
    numbers = QueryNumbers(loop, [problem.logsumexp, problem.delta], [_logsumexp_factor(loop), 1.0])
    key_gradient, value_gradient = (builder.local(mma.zeros(loop.slab)[0]) for _ in range(2))

    for first_query, (queries, gradients), (dots, weight_gradients) in loop.steps():
        with numbers.at(first_query) as fragment:
            exponents = fragment(0)
            scores = loop.scores(mma.wait([dots], pending=1)[0], first_query)
            weights, deltas = _weights(loop, scores, exponents), fragment(1)
            kept = loop.kept(mma.wait([weight_gradients])[0], first_query)
            started = {
                key_gradient: loop.start_weighted_sum(
                    key_gradient.get(), weights * (kept - deltas), queries
                )
            }
            if problem.store_value is not None:
                started[value_gradient] = loop.start_weighted_sum(
                    value_gradient.get(), loop.kept(weights, first_query), gradients
                )
        for gradient, pending in started.items():
            gradient.set(*mma.wait(pending))
    loop.store(key_gradient.get() * attention.scale, problem.store_key)
    loop.store(value_gradient.get(), problem.store_value)


def schedule_backward(builder: Builder, problem: AttentionBackward) -> None:
    """Recompute each step's weights from the logsumexp. `AttentionBackward` has the equations."""
    owns_keys = problem.store_key is not None or problem.store_value is not None
    (_schedule_keys if owns_keys else _schedule_queries)(builder, problem)
