"""Rewrites that make a graph smaller and leave its values as they are."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from gradloom.graph import build
from gradloom.graph.meaning import evaluate
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import MAPS, REDUCTIONS, VIEWS, Op

# (operation, the operand's position, its value): the result is the other operand.
_NEUTRAL_OPERANDS = {
    (Op.ADD, 0, 0),
    (Op.ADD, 1, 0),
    (Op.SUBTRACT, 1, 0),
    (Op.MULTIPLY, 0, 1),
    (Op.MULTIPLY, 1, 1),
    (Op.DIVIDE, 1, 1),
}


def rewrite(results: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Replace every node, operands first, with what `rule` makes of it."""
    replacements: dict[Node, Node] = {}
    for node in topological_order(results):
        operands = tuple(map(replacements.__getitem__, node.operands))
        replacements[node] = rule(
            node if operands == node.operands else node.with_operands(operands)
        )
    return [replacements[node] for node in results]


def simplify(results: Sequence[Node]) -> list[Node]:
    results = merge_twins(rewrite(results, _fold))
    return merge_twins(rewrite(_transpose_products(results), _merge_views))


def merge_twins(results: Sequence[Node]) -> list[Node]:
    """Compute equal nodes once. This is how a gradient rule shares the forward pass's values."""
    first: dict[Hashable, Node] = {}

    def rule(node: Node) -> Node:
        if node.op is Op.INPUT:
            return node
        key = (node.op, node.operands, node.shape, node.dtype, node.attribute)
        return first.setdefault(key, node)

    return rewrite(results, rule)


def _filled(node: Node, data: bytes) -> Node:
    return Node(Op.CONSTANT, (), node.shape, node.dtype, data)


def _fold(node: Node) -> Node:
    """Work out constants, and take every empty tensor out of the graph."""
    op, operands = node.op, node.operands
    if op in (Op.INPUT, Op.CONSTANT, Op.SCAN):
        return node
    if node.size == 0:
        return build.constant(0, node.shape, node.dtype)
    if op is Op.CONCATENATE:
        return build.concatenate([part for part in operands if part.size], node.attribute)
    if any(operand.size == 0 for operand in operands):
        if op in (Op.PAD, Op.REINDEX):
            return _filled(node, node.attribute[1] if op is Op.PAD else node.attribute.fill)
        nothing = build.identity_of(op, node.dtype) if op in REDUCTIONS else 0
        return build.constant(nothing, node.shape, node.dtype)

    known = {at: x for at, x in enumerate(operands) if x.op is Op.CONSTANT}
    if known and op in VIEWS - {Op.PAD, Op.REINDEX}:
        return _filled(node, known[0].attribute)
    if op not in MAPS or op is Op.CHECK_INDEX:
        return node
    if len(known) == len(operands):
        scalars = [np.frombuffer(x.attribute, x.dtype.numpy) for x in operands]
        return _filled(node, evaluate(node, *scalars).tobytes())
    for at, constant in known.items():
        value = build.decode(constant.attribute, constant.dtype)
        if (op, at, value) in _NEUTRAL_OPERANDS:
            return operands[1 - at]
        if op is Op.WHERE and at == 0:
            return operands[1 if value else 2]
    return node


def _transpose_products(results: Sequence[Node]) -> list[Node]:
    """(A B)ᵀ = Bᵀ Aᵀ. A weight's gradient then comes out in the order that its update needs."""
    order = topological_order(results)
    users = Counter([*results, *(operand for node in order for operand in node.operands)])
    # `rewrite` visits the nodes in this order, which pairs each copy with its original.
    originals = iter(order)

    def rule(node: Node) -> Node:
        original = next(originals)
        if not build.is_matrix_transpose(node):
            return node
        if node.operands[0].op is not Op.MATMUL or users[original.operands[0]] > 1:
            return node
        a, b = node.operands[0].operands
        return build.matmul(build.transpose_matrices(b), build.transpose_matrices(a))

    return rewrite(results, rule)


def _merge_views(node: Node) -> Node:
    if node.op is Op.RESHAPE:
        return build.reshape(node.operands[0], node.shape)
    if node.op is Op.TRANSPOSE and (inner := node.operands[0]).op is Op.TRANSPOSE:
        return build.transpose(inner.operands[0], [inner.attribute[a] for a in node.attribute])
    return node
