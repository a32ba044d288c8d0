"""Poses a group of flash nodes as a problem for a FlashAttention schedule."""

import functools
from collections.abc import Callable

from gradloom.compiler.lowering.evaluate import Evaluator
from gradloom.compiler.lowering.operands import as_operand
from gradloom.compiler.lowering.paging import Memory
from gradloom.compiler.queries import attention_shape, makes_delta, matrix_family_of
from gradloom.graph.attention import is_filled_with
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Index, flatten, unflatten
from gradloom.kernel.values import Value
from gradloom.schedules import attention_for
from gradloom.schedules.problems import (
    Attention,
    AttentionBackward,
    AttentionForward,
    Bias,
    RowStore,
)


def lower_attention(
    builder: Builder,
    roots: list[Node],
    sources: dict[Node, Memory],
    root_memories: dict[Node, Memory],
) -> None:
    query, key, value, bias, keep, largest, reach, *backward = roots[0].operands
    batch, heads, queries, _ = query.shape
    shape = attention_shape(roots[0])
    units = matrix_family_of(roots[0], builder.capabilities)
    family = units.attention if units else attention_for(builder.capabilities, shape)
    assert family is not None
    operand = functools.partial(as_operand, builder, sources, k_axis=-1, units=units)
    results = {root.op: root for root in roots}

    def loader(x: Node) -> Callable[..., Value]:
        evaluator = Evaluator(builder, sources)
        return lambda head, *at: evaluator.value(x, (*unflatten(head, (batch, heads)), *at))

    def load_largest(head: Index, position: Index, _: Index) -> Value:
        return loader(largest)(head, position, ZERO)

    def storer(op: Op) -> RowStore | None:
        def store(head: Index, position: Index, feature: Index, value: Value) -> None:
            example, own_head = unflatten(head, (batch, heads))
            at = (example, position, own_head, feature)
            root_memories[results[op]].store(flatten(at, results[op].shape), value)

        return store if op in results else None

    def query_storer(op: Op) -> Callable[[Index, Index, Value], None] | None:
        def store(head: Index, position: Index, value: Value) -> None:
            root_memories[results[op]].store(head * queries + position, value)

        return store if op in results else None

    scale, is_causal = roots[0].attribute
    attention = Attention(
        shape,
        scale,
        is_causal,
        operand(query),
        operand(key),
        operand(value),
        bias=None if is_filled_with(bias, 0) else Bias(loader(bias), load_largest),
        keep=None if is_filled_with(keep, 1) else loader(keep),
        reach=None if reach.op is Op.CONSTANT else loader(reach),
    )
    if not backward:
        totals = query_storer(Op.FLASH_LOGSUMEXP)
        family.forward(builder, AttentionForward(attention, storer(Op.FLASH_ATTENTION), totals))
        return
    gradient, logsumexps, last = backward
    problem = AttentionBackward(
        attention,
        operand(gradient),
        loader(logsumexps),
        loader(last),
        store_query=storer(Op.FLASH_QUERY_GRADIENT),
        store_key=storer(Op.FLASH_KEY_GRADIENT),
        store_value=storer(Op.FLASH_VALUE_GRADIENT),
        result=operand(last) if makes_delta(roots[0]) else None,
        store_delta=query_storer(Op.FLASH_DELTA),
    )
    family.backward(builder, problem)
