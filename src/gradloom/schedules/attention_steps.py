"""Which steps of its main loop a FlashAttention kernel can skip, because a mask hides them whole.

A causal mask is known while the kernel is written. Any other mask is data, such as a sliding
window, padding, or the borders between packed documents. For it the compiler works out a *reach*
once, which all layers share. Positions are cut into blocks. For each block of queries, and after
those for each block of keys, the reach has two spans of blocks of the other kind, each as its start
and its stop. Outside the first nothing is visible. Inside the second the mask changes no score, so
it need not be read.
"""

import functools
from collections.abc import Callable

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Attention, ceiling_divide

REACH_BLOCK = 32  # positions


def _spans(
    builder: Builder,
    attention: Attention,
    head: Index,
    first: Index,
    owned: int,
    *,
    owns_keys: bool,
) -> list[list[Value]]:
    """Each of the reach's four numbers, as a position, for each block that a group owns part of."""
    assert attention.reach is not None
    shape = attention.shape
    extent = shape.keys if owns_keys else shape.queries
    offset = ceiling_divide(shape.queries, REACH_BLOCK) if owns_keys else 0
    positions = (first + n for n in (*range(0, owned, REACH_BLOCK), owned - 1))
    blocks = dict.fromkeys(builder.clamp(x, extent) // REACH_BLOCK + offset for x in positions)
    return [[attention.reach(head, x, Index(n)) * REACH_BLOCK for x in blocks] for n in range(4)]


def visible_steps(
    builder: Builder,
    attention: Attention,
    head: Index,
    first: Index,
    owned: int,
    step: int,
    *,
    owns_keys: bool,
) -> tuple[Index, Index]:
    """(start, stop) for a group that owns `owned` positions from `first`, a multiple of that, on.

    Each step takes `step` of the other positions. The start may lie past the stop.
    """
    shape = attention.shape
    count = ceiling_divide(shape.queries if owns_keys else shape.keys, step)
    start, stop = ZERO, Index(count)
    if attention.is_causal and owns_keys:
        start = first // step
    elif attention.is_causal:
        stop = builder.clamp((first + (owned - 1)) // step + 1, count + 1)
    if attention.reach is None:
        return start, stop

    starts, stops, *_ = _spans(builder, attention, head, first, owned, owns_keys=owns_keys)
    lowest = functools.reduce(Value.at_most, starts) / step
    highest = (functools.reduce(Value.at_least, stops) + (step - 1)) / step
    return (
        builder.index(lowest.at_least(builder.integer(start)).at_most(count), 0, count),
        builder.index(highest.at_most(builder.integer(stop)), 0, count),
    )


def needs_bias(
    builder: Builder,
    attention: Attention,
    head: Index,
    first: Index,
    owned: int,
    *,
    owns_keys: bool,
) -> Callable[[Index, int], Value]:
    """For such a group, a test of whether the bias matters at (first other position, how many)."""
    if attention.reach is None:
        return lambda *_: builder.constant(True, Type.BOOL)
    *_, starts, stops = _spans(builder, attention, head, first, owned, owns_keys=owns_keys)
    start, stop = functools.reduce(Value.at_least, starts), functools.reduce(Value.at_most, stops)
    return lambda other, count: (
        (builder.integer(other) < start) | (builder.integer(other + count) > stop)
    )
