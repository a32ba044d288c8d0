"""Constant folding and algebraic simplification: a smaller graph with the same values."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gradloom.compiler.rewriting import (
    Target,
    rewrite_and_merge,
    rewrite_chosen,
)
from gradloom.compiler.views import PLAIN_VIEWS
from gradloom.graph import build
from gradloom.graph.meaning import evaluate
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import ATTENTIONS, MAPS, REDUCTIONS, VIEWS, Op

# (operation, the operand's position, its value): the result is the other operand.
_NEUTRAL_OPERANDS = {
    (Op.ADD, 0, 0),
    (Op.ADD, 1, 0),
    (Op.SUBTRACT, 1, 0),
    (Op.MULTIPLY, 0, 1),
    (Op.MULTIPLY, 1, 1),
    (Op.DIVIDE, 1, 1),
}
_WITH_NEUTRAL_OPERANDS = {op for op, _, _ in _NEUTRAL_OPERANDS} | {Op.WHERE}
_NEVER_FOLDED = frozenset({Op.INPUT, Op.CONSTANT, Op.SCAN})


def simplify(results: Sequence[Node], target: Target) -> list[Node]:
    folded = rewrite_and_merge(results, lambda node: _merge_views(_fold(node)))
    # The second walk is for the nodes that folding and transposing have made.
    return rewrite_and_merge(_transpose_products(folded), _merge_views)


def _filled(node: Node, data: bytes) -> Node:
    return Node(Op.CONSTANT, (), node.shape, node.dtype, data)


def _fold(node: Node) -> Node:
    """Work out constants, and take every empty tensor out of the graph."""
    op, operands = node.op, node.operands
    if op in _NEVER_FOLDED:
        return node
    if node.size == 0:
        return build.constant(0, node.shape, node.dtype)
    if op in ATTENTIONS:
        return node  # with heads of size 0, it is still the mean of the values
    if op is Op.CONCATENATE:
        parts = [part for part in operands if part.size]
        return node if 1 < len(parts) == len(operands) else build.concatenate(parts, node.attribute)
    if op in (Op.SLICE, Op.PAD) and node.shape == operands[0].shape:
        is_reversed = op is Op.SLICE and any(step < 0 for _, step in node.attribute)
        if not is_reversed:
            return operands[0]
    known, is_empty = {}, False
    for at, operand in enumerate(operands):
        is_empty |= operand.size == 0
        if operand.op is Op.CONSTANT:
            known[at] = operand
    if is_empty:
        if op in (Op.PAD, Op.REINDEX):
            return _filled(node, node.attribute[1] if op is Op.PAD else node.attribute.fill)
        nothing = build.identity_of(op, node.dtype) if op in REDUCTIONS else 0
        return build.constant(nothing, node.shape, node.dtype)

    if op is Op.MATMUL and operands[0].shape[-1] == 1:
        # An outer product sums nothing, so mixed precision has no reason to round its operands.
        # They are often positions and frequencies, which need all their digits.
        factors = (build.broadcast(x, node.shape) for x in operands)
        return build.apply(Op.MULTIPLY, *factors).with_dtype(node.dtype)

    if not known:
        return node
    if op in PLAIN_VIEWS:
        return _filled(node, known[0].attribute)
    if op not in MAPS or op is Op.CHECK_INDEX:
        return node
    if len(known) == len(operands):
        scalars = [np.frombuffer(x.attribute, x.dtype.numpy) for x in operands]
        return _filled(node, evaluate(node, *scalars).tobytes())
    for at, constant in known.items() if op in _WITH_NEUTRAL_OPERANDS else ():
        value = build.decode(constant.attribute, constant.dtype)
        if (op, at, value) in _NEUTRAL_OPERANDS:
            return build.cast(operands[1 - at], node.dtype)
        if op is Op.WHERE and at == 0:
            return build.cast(operands[1 if value else 2], node.dtype)
    return node


def _transpose_products(results: Sequence[Node]) -> list[Node]:
    """(A B)ᵀ = Bᵀ Aᵀ. A weight's gradient then comes out in the order that its update needs."""
    order = topological_order(results)
    of_products = [x for x in order if x.op in VIEWS and x.operands[0].op is Op.MATMUL]
    transposes = [*filter(build.is_matrix_transpose, of_products)]
    if not transposes:
        return rewrite_chosen(results, {})
    users = Counter([*results, *[operand for node in order for operand in node.operands]])
    chosen = (x for x in transposes if users[x.operands[0]] == 1)
    return rewrite_chosen(results, dict.fromkeys(chosen, _transposed_product))


def _transposed_product(transpose: Node) -> Node:
    b, a = map(build.transpose_matrices, transpose.operands[0].operands)
    return build.matmul(a, b).with_dtype(transpose.dtype)


def _merge_views(node: Node) -> Node:
    """A node that stays is returned itself, since a copy would have all that follows it copied."""
    if node.op not in VIEWS:
        return node
    inner = node.operands[0]
    if node.op is Op.RESHAPE and (inner.op is Op.RESHAPE or inner.shape == node.shape):
        return build.reshape(inner, node.shape)
    if node.op is Op.TRANSPOSE and inner.op is Op.TRANSPOSE:
        return build.transpose(inner.operands[0], [inner.attribute[a] for a in node.attribute])
    return node
