"""Poses a group of attention results as a problem for a fused schedule."""

import functools
import math
from collections.abc import Callable, Sequence

from gradloom.compiler.evaluate import Evaluator
from gradloom.compiler.factors import as_factor
from gradloom.compiler.inline import behind_views
from gradloom.compiler.limits import Memory, bindings_needed
from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index, flatten, unflatten
from gradloom.kernel.language import Value
from gradloom.schedules import attention_for, tensor_core
from gradloom.schedules.problems import (
    Attention,
    AttentionBackward,
    AttentionForward,
    AttentionShape,
    RowStore,
)


def attention_shape(node: Node) -> AttentionShape:
    query, key = node.operands[:2]
    batch, heads, queries, size = query.shape
    return AttentionShape(batch * heads, queries, key.shape[2], size)


def should_fuse(
    capabilities: Capabilities, operands: Sequence[Node | None], scores_shape: Shape
) -> bool:
    """For query, key, value, bias and keep, of which the last two may be None.

    The kernel for the keys' and values' gradients binds the most, so it is the one that must fit.
    """
    query, key, value, bias, keep = operands
    assert query is not None
    *leading, queries, keys = scores_shape
    shape = AttentionShape(math.prod(leading), queries, keys, query.shape[-1])

    def pages(floats_a_head: int) -> int:
        return len(capabilities.pages(DType.FLOAT32, shape.heads * floats_a_head))

    stored = {behind_views(x) for x in (query, key, value, bias) if x is not None}
    bindings = bindings_needed(stored, capabilities)
    bindings += bias is not None  # the largest bias of each query is subtracted from it
    bindings += keep is not None  # dropout reads only its random key
    bindings += pages(queries * shape.size) + 2 * pages(queries)  # gradient, log totals, agreements
    bindings += 2 * pages(keys * shape.size)  # the results
    return attention_for(capabilities, shape, bindings) is not None


def lower_attention(
    builder: Builder, roots: list[Node], sources: dict[Node, Memory], targets: dict[Node, Memory]
) -> None:
    query, key, value, bias, keep, *backward = roots[0].operands
    batch, heads, queries, _ = query.shape
    shape = attention_shape(roots[0])
    family = attention_for(builder.capabilities, shape)
    assert family is not None
    is_narrow = family is tensor_core.ATTENTION
    factor = functools.partial(as_factor, builder, sources, depth_axis=-1, is_narrow=is_narrow)
    results = {root.op: root for root in roots}

    def loader(x: Node) -> Callable[..., Value]:
        evaluator = Evaluator(builder, sources)
        return lambda head, *at: evaluator.value(x, (*unflatten(head, (batch, heads)), *at))

    def unless_all(x: Node, neutral: float) -> Callable[..., Value] | None:
        is_neutral = x.op is Op.CONSTANT and build.decode(x.attribute, x.dtype) == neutral
        return None if is_neutral else loader(x)

    def storer(op: Op) -> RowStore | None:
        def store(head: Index, position: Index, feature: Index, value: Value) -> None:
            example, own_head = unflatten(head, (batch, heads))
            at = (example, position, own_head, feature)
            targets[results[op]].store(flatten(at, results[op].shape), value)

        return store if op in results else None

    def store_log_total(head: Index, position: Index, value: Value) -> None:
        targets[results[Op.ATTENTION_LOG_TOTALS]].store(head * queries + position, value)

    scale, is_causal = roots[0].attribute
    attention = Attention(
        shape,
        scale,
        is_causal,
        factor(query),
        factor(key),
        factor(value),
        bias=unless_all(bias, 0),
        keep=unless_all(keep, 1),
    )
    if not backward:
        totals = store_log_total if Op.ATTENTION_LOG_TOTALS in results else None
        family.forward(builder, AttentionForward(attention, storer(Op.ATTENTION), totals))
        return
    gradient, log_totals, agreements = backward
    problem = AttentionBackward(
        attention,
        factor(gradient),
        loader(log_totals),
        loader(agreements),
        store_query=storer(Op.ATTENTION_QUERY_GRADIENT),
        store_key=storer(Op.ATTENTION_KEY_GRADIENT),
        store_value=storer(Op.ATTENTION_VALUE_GRADIENT),
    )
    family.backward(builder, problem)
