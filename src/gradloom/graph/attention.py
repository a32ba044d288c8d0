"""Attention and its gradients, as nodes that are recorded whole and as products and a softmax.

With S = scale * Q Kᵀ + bias and P = softmax(S) over the keys, the result is O = (P * keep) V. A
query whose keys are all masked by -inf gets zeros. Given dO, the gradients are

    dV = (P * keep)ᵀ dO
    dP = dO Vᵀ * keep
    dS = P * (dP - rowsum(dP * P))
    dQ = scale * dS K
    dK = scale * dSᵀ Q
"""

import math
from collections.abc import Sequence

import numpy as np

from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.attributes import Attending
from gradloom.graph.node import Node
from gradloom.graph.ops import Op

# The gradients of query, key and value, in the order of those operands.
GRADIENTS = (Op.ATTENTION_QUERY_GRADIENT, Op.ATTENTION_KEY_GRADIENT, Op.ATTENTION_VALUE_GRADIENT)
_LOWEST = float(np.finfo(np.float32).min)


def attention(op: Op, operands: Sequence[Node], attending: Attending) -> Node:
    """Attention, or one of its gradients. Each has the layout [batch, heads, positions, size]."""
    if op is Op.ATTENTION:
        shape = (*operands[0].shape[:-1], operands[2].shape[-1])
    else:
        shape = operands[GRADIENTS.index(op)].shape
    return Node(op, tuple(operands), shape, DType.FLOAT32, attending)


def is_filled_with(x: Node, value: float) -> bool:
    """Whether `x` is this constant. No bias is a bias of zeros, and no dropout a `keep` of ones."""
    return x.op is Op.CONSTANT and build.decode(x.attribute, x.dtype) == value


def _map(op: Op, *operands: Node | float) -> Node:
    """A map whose operands are broadcast against each other, and may be numbers."""
    shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Node)))
    return build.apply(
        op,
        *(
            build.broadcast(x, shape)
            if isinstance(x, Node)
            else build.constant(x, shape, DType.FLOAT32)
            for x in operands
        ),
    )


def _over_keys(op: Op, x: Node) -> Node:
    return build.reshape(build.reduce(op, x, [len(x.shape) - 1]), (*x.shape[:-1], 1))


def _hiding_later_keys(x: Node, scores: Shape, fill: float) -> Node:
    *_, queries, keys = scores
    by_query = build.reshape(build.iota((queries,)), (queries, 1))
    return _map(Op.WHERE, _map(Op.LESS_EQUAL, build.iota((keys,)), by_query), x, fill)


def largest_bias(bias: Node, attending: Attending) -> Node:
    """The largest bias among the keys that each query sees, or 0 if that is -inf.

    The result is [batch, heads, queries, 1]. A mask that heads share is searched only once.
    """
    source = bias.operands[0] if bias.op is Op.BROADCAST else bias
    if attending.is_causal:
        source = _hiding_later_keys(source, bias.shape, -math.inf)
    largest = _over_keys(Op.MAX, source)
    finite = _map(Op.WHERE, _map(Op.EQUAL, largest, -math.inf), 0, largest)
    return build.broadcast(finite, (*bias.shape[:-1], 1))


def _softmax_of_scores(query: Node, key: Node, bias: Node, attending: Attending) -> Node:
    scores = _map(Op.MULTIPLY, build.matmul(query, build.transpose_matrices(key)), attending.scale)
    if attending.is_causal:
        scores = _hiding_later_keys(scores, scores.shape, -math.inf)
    if not is_filled_with(bias, 0):
        scores = _map(Op.ADD, scores, bias)
    # A finite maximum makes the exponentials of a row that is all -inf zeros, and not NaN.
    largest = _map(Op.MAXIMUM, _over_keys(Op.MAX, scores), _LOWEST)
    exponentials = _map(Op.EXP, _map(Op.SUBTRACT, scores, largest))
    total = _over_keys(Op.SUM, exponentials)
    divisor = _map(Op.WHERE, _map(Op.EQUAL, total, 0), 1, total)
    return _map(Op.MULTIPLY, exponentials, _map(Op.DIVIDE, 1, divisor))


def decomposed(node: Node) -> Node:
    """An attention or one of its gradients as products and maps, by the formulas above.

    Each gradient spells the softmax out again, and common subexpression elimination then lets it
    share the forward pass's. Every product takes operands of the query's type.
    """
    query, key, value, bias, keep, *backward = node.operands

    def as_operand(x: Node) -> Node:
        return build.cast(x, query.dtype)

    def kept(x: Node) -> Node:
        return x if is_filled_with(keep, 1) else _map(Op.MULTIPLY, x, keep)

    def product(a: Node, b: Node) -> Node:
        return build.matmul(a, b).with_dtype(node.dtype)

    weights = as_operand(_softmax_of_scores(query, key, bias, node.attribute))
    if node.op is Op.ATTENTION:
        return product(as_operand(kept(weights)), value)
    gradient, _ = backward
    if node.op is Op.ATTENTION_VALUE_GRADIENT:
        return product(build.transpose_matrices(as_operand(kept(weights))), gradient)

    of_weights = kept(build.matmul(gradient, build.transpose_matrices(value)))
    row_sums = _over_keys(Op.SUM, _map(Op.MULTIPLY, of_weights, weights))
    of_scores = _map(Op.MULTIPLY, weights, _map(Op.SUBTRACT, of_weights, row_sums))
    if node.attribute.is_causal:
        of_scores = _hiding_later_keys(of_scores, of_scores.shape, 0)
    of_dots = as_operand(_map(Op.MULTIPLY, of_scores, node.attribute.scale))
    if node.op is Op.ATTENTION_QUERY_GRADIENT:
        return product(of_dots, key)
    return product(build.transpose_matrices(of_dots), query)
