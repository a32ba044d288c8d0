"""Attention: as one operation where the device has fused kernels for it, and otherwise in parts."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom.backends.choice import current_device
from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.attributes import Attending
from gradloom.graph.ops import Op
from gradloom.tensors.arithmetic import where
from gradloom.tensors.context import context
from gradloom.tensors.creation import arange, zeros_like
from gradloom.tensors.gradients import history_of, pull_back
from gradloom.tensors.maths import exp
from gradloom.tensors.record import record, with_gradient
from gradloom.tensors.shapes import broadcast_to
from gradloom.tensors.tensor import Link, Tensor

_LOWEST = float(np.finfo(np.float32).min)
_GRADIENTS = (Op.ATTENTION_QUERY_GRADIENT, Op.ATTENTION_KEY_GRADIENT, Op.ATTENTION_VALUE_GRADIENT)


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None  # added to the scores
    keep: Tensor | None  # multiplies the weights
    scores_shape: Shape  # [..., queries, keys], to which all of them broadcast


def attend(operands: Operands, attending: Attending) -> Tensor:
    query, key, value, _, keep, shape = operands
    precision = context.trace.precision if context.trace else "f32"
    size = query.shape[-1]
    is_plain = math.prod(shape) * size > 0 and value.shape[-1] == size
    is_plain &= shape[-2:] == (query.shape[-2], key.shape[-2])
    is_plain &= not (context.is_scanning or (context.trace and context.trace.is_portable))
    nodes = [None if x is None else x._node for x in operands[:5]]
    if is_plain and current_device().fuses_attention(precision, nodes, shape):
        return _fused(operands._replace(bias=_levelled(operands, attending)), attending)
    weights = attention_weights(operands, attending)
    mixed: Tensor = (weights if keep is None else weights * keep) @ value
    return mixed


def softmax_gradient(gradient: Tensor, result: Tensor, axis: int) -> Tensor:
    return result * (gradient - (gradient * result).sum(axis, keepdims=True))


def _hide_later_keys(scores: Tensor, queries: int, keys: int) -> Tensor:
    return where(arange(keys) <= arange(queries)[:, None], scores, -math.inf)


def _levelled(operands: Operands, attending: Attending) -> Tensor | None:
    """The bias less the largest that each query sees, which leaves the softmax as it is.

    Beside a bias such as -1e9, a row's log total would round away, and its gradients be wrong.
    """
    if operands.bias is None:
        return None
    seen = operands.bias.detach().reshape(operands.bias.shape or (1,))
    if attending.is_causal:
        seen = _hide_later_keys(seen, *operands.scores_shape[-2:])
    largest = seen.max(-1, keepdims=True)
    return operands.bias - where(largest == -math.inf, 0, largest)


def attention_weights(operands: Operands, attending: Attending) -> Tensor:
    """Softmax over the keys, but zeros for a query whose keys are all masked."""
    scores = operands.query @ operands.key.swapaxes(-1, -2) * attending.scale
    if attending.is_causal:
        scores = _hide_later_keys(scores, *scores.shape[-2:])
    if operands.bias is not None:
        scores = scores + operands.bias
    weights = exp(scores - scores.max(-1, keepdims=True).clip(min=_LOWEST))
    total = weights.sum(-1, keepdims=True)
    return with_gradient(
        weights * where(total == 0, 0, 1 / total),
        (scores, lambda gradient, result: softmax_gradient(gradient, result, -1)),
    )


def _fused(operands: Operands, attending: Attending) -> Tensor:
    *leading, queries, keys = operands.scores_shape
    heads = (math.prod(leading[:-1]), *(leading[-1:] or [1]))  # (batch, heads)

    def by_head(x: Tensor, matrix: Shape) -> Tensor:
        return broadcast_to(x, (*leading, *matrix)).reshape(*heads, *matrix)

    def by_score(x: Tensor | None, otherwise: float) -> Tensor:
        if x is None:
            return Tensor._of(build.constant(otherwise, (*heads, queries, keys), DType.FLOAT32))
        return by_head(x, (queries, keys))

    query, key, value = (by_head(x, x.shape[-2:]) for x in operands[:3])
    bias, keep = by_score(operands.bias, 0), by_score(operands.keep, 1)
    nodes = [x._node for x in (query, key, value, bias, keep)]

    def rule(op: Op, gradient: Tensor, result: Tensor) -> Tensor:
        agreement = (gradient * result).sum(-1).swapaxes(1, 2)
        log_totals = build.attention(Op.ATTENTION_LOG_TOTALS, nodes, attending)
        known = [gradient.swapaxes(1, 2)._node, log_totals, agreement._node]
        sources = (query, key, value, bias, keep, gradient)
        rules = (functools.partial(second_rule, op, sources, at) for at in range(len(sources)))
        share = record(
            build.attention(op, [*nodes, *known], attending), *zip(sources, rules, strict=True)
        )
        return share.swapaxes(1, 2)

    def second_rule(op: Op, sources: Sequence[Tensor], at: int, outer: Tensor, _: Tensor) -> Tensor:
        """A second derivative is taken the unfused way."""
        # Stand-ins, because the sources may have been made from each other.
        stand_ins = [with_gradient(x, (x, lambda gradient, _: gradient)) for x in sources]
        *factors, own_bias, own_keep, gradient = stand_ins
        query, key, value = factors
        weights = attention_weights(
            Operands(query, key, value, own_bias, None, bias.shape), attending
        )
        mixed = (weights * own_keep @ value).swapaxes(1, 2)
        first = _pulled_back(mixed, gradient, factors[_GRADIENTS.index(op)])
        return _pulled_back(first, outer.swapaxes(1, 2), stand_ins[at])

    def bias_rule(gradient: Tensor, _: Tensor) -> Tensor:
        # A learned bias has a gradient as large as the scores, so there is nothing to save.
        weights = attention_weights(Operands(query, key, value, bias, keep, bias.shape), attending)
        slopes = gradient.swapaxes(1, 2) @ value.swapaxes(-1, -2) * keep
        return softmax_gradient(slopes, weights, -1)

    rules = (functools.partial(rule, op) for op in _GRADIENTS)
    links: list[Link] = [*zip((query, key, value), rules, strict=True), (bias, bias_rule)]
    mixed = record(build.attention(Op.ATTENTION, nodes, attending), *links)
    return mixed.swapaxes(1, 2).reshape(*leading, queries, query.shape[-1])


def _pulled_back(result: Tensor, gradient: Tensor, source: Tensor) -> Tensor:
    (share,) = pull_back([(result, gradient)], history_of([result]), [source])
    return zeros_like(source) if share is None else share
