"""Which steps of its main loop a FlashAttention kernel can skip, because a mask hides them whole.

A causal mask is known while the kernel is written. Any other mask is data, such as a sliding
window, padding, or the borders between packed documents. For it the compiler works out a *reach*
once, which all layers share. Positions are cut into blocks. For each block of queries, and after
those for each block of keys, the reach has the first block of the other kind that is visible to it,
and the end of the last one.
"""

import functools

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index
from gradloom.kernel.values import Value
from gradloom.schedules.problems import Attention, ceiling_divide

REACH_BLOCK = 32  # positions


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
    own, others = (shape.keys, shape.queries) if owns_keys else (shape.queries, shape.keys)
    count = ceiling_divide(others, step)
    start, stop = ZERO, Index(count)
    if attention.is_causal and owns_keys:
        start = first // step
    elif attention.is_causal:
        stop = builder.clamp((first + (owned - 1)) // step + 1, count + 1)
    if attention.reach is None:
        return start, stop

    offset = ceiling_divide(shape.queries, REACH_BLOCK) if owns_keys else 0
    positions = (first + n for n in (*range(0, owned, REACH_BLOCK), owned - 1))
    blocks = dict.fromkeys(builder.clamp(x, own) // REACH_BLOCK + offset for x in positions)
    firsts, ends = ([attention.reach(head, x, Index(n)) for x in blocks] for n in range(2))
    lowest = functools.reduce(Value.at_most, firsts) * REACH_BLOCK / step
    highest = (functools.reduce(Value.at_least, ends) * REACH_BLOCK + (step - 1)) / step
    return (
        builder.index(lowest.at_least(builder.integer(start)).at_most(count), 0, count),
        builder.index(highest.at_most(builder.integer(stop)), 0, count),
    )
