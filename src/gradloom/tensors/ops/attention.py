"""Attention and its gradient rules. It is recorded whole, and the compiler takes it apart."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.attention import GRADIENTS, attention
from gradloom.graph.attributes import Attending
from gradloom.graph.ops import Op
from gradloom.tensors.autograd.gradients import history_of, pull_back
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange, zeros_like
from gradloom.tensors.ops.maths import exp
from gradloom.tensors.ops.shapes import broadcast_to
from gradloom.tensors.record import record, with_gradient
from gradloom.tensors.tensor import Link, Tensor

_LOWEST = float(np.finfo(np.float32).min)


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None  # added to the scores
    keep: Tensor | None  # multiplies the weights
    scores_shape: Shape  # [..., queries, keys], to which all of them broadcast


def softmax_gradient(gradient: Tensor, result: Tensor, axis: int) -> Tensor:
    return result * (gradient - (gradient * result).sum(axis, keepdims=True))


def _hide_later_keys(scores: Tensor, queries: int, keys: int) -> Tensor:
    return where(arange(keys) <= arange(queries)[:, None], scores, -math.inf)


def attention_weights(operands: Operands, attending: Attending) -> Tensor:
    """The weights themselves, which are zeros for a query whose keys are all masked."""
    scores = operands.query @ operands.key.swapaxes(-1, -2) * attending.scale
    if attending.is_causal:
        scores = _hide_later_keys(scores, *scores.shape[-2:])
    if operands.bias is not None:
        scores = scores + operands.bias
    weights = exp(scores - scores.max(-1, keepdims=True).clip(min=_LOWEST))
    total = weights.sum(-1, keepdims=True)
    return with_gradient(
        weights * (1 / where(total == 0, 1, total)),
        (scores, lambda gradient, result: softmax_gradient(gradient, result, -1)),
    )


def attend(operands: Operands, attending: Attending) -> Tensor:
    *leading, queries, keys = operands.scores_shape
    heads = (math.prod(leading[:-1]), *(leading[-1:] or [1]))  # (batch, heads)

    def by_head(x: Tensor, matrix: Shape) -> Tensor:
        return broadcast_to(x, (*leading, *matrix)).reshape(*heads, *matrix)

    def by_score(x: Tensor | None, otherwise: float) -> Tensor:
        if x is None:
            return Tensor._of(build.constant(otherwise, (*heads, queries, keys), DType.FLOAT32))
        return by_head(x, (queries, keys))

    positions = zip(operands[:3], (queries, keys, keys), strict=True)
    query, key, value = (by_head(x, (count, x.shape[-1])) for x, count in positions)
    bias, keep = by_score(operands.bias, 0), by_score(operands.keep, 1)
    nodes = [x._node for x in (query, key, value, bias, keep)]

    def rule(op: Op, gradient: Tensor, result: Tensor) -> Tensor:
        sources = (query, key, value, bias, keep, gradient)
        rules = (functools.partial(second_rule, op, sources, at) for at in range(len(sources)))
        share = attention(op, [*nodes, gradient._node, result._node], attending)
        return record(share, *zip(sources, rules, strict=True))

    def second_rule(op: Op, sources: Sequence[Tensor], at: int, outer: Tensor, _: Tensor) -> Tensor:
        """A second derivative is taken the unfused way."""
        # Stand-ins, because the sources may have been made from each other.
        stand_ins = [with_gradient(x, (x, lambda gradient, _: gradient)) for x in sources]
        *factors, own_bias, own_keep, gradient = stand_ins
        query, key, value = factors
        weights = attention_weights(
            Operands(query, key, value, own_bias, None, bias.shape), attending
        )
        mixed = weights * own_keep @ value
        first = _pulled_back(mixed, gradient, factors[GRADIENTS.index(op)])
        return _pulled_back(first, outer, stand_ins[at])

    def bias_rule(gradient: Tensor, _: Tensor) -> Tensor:
        # A learned bias has a gradient as large as the scores, so there is nothing to save.
        weights = attention_weights(Operands(query, key, value, bias, keep, bias.shape), attending)
        slopes = gradient @ value.swapaxes(-1, -2) * keep
        return softmax_gradient(slopes, weights, -1)

    rules = (functools.partial(rule, op) for op in GRADIENTS)
    links: list[Link] = [*zip((query, key, value), rules, strict=True), (bias, bias_rule)]
    mixed = record(attention(Op.ATTENTION, nodes, attending), *links)
    return mixed.reshape(*leading, queries, value.shape[-1])


def _pulled_back(result: Tensor, gradient: Tensor, source: Tensor) -> Tensor:
    (share,) = pull_back([(result, gradient)], history_of([result]), [source])
    return zeros_like(source) if share is None else share
