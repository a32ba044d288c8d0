"""Expands convolutions and poolings into products and reductions over views of their windows."""

from collections.abc import Sequence

from gradloom.compiler.passes import convolution, pooling
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.graph import build
from gradloom.graph.node import Node, behind_views


def _expanded(node: Node, target: Target) -> Node:
    if node.op in convolution.EXPANSIONS:
        made = convolution.EXPANSIONS[node.op](node, target.capabilities)
    elif node.op in pooling.EXPANSIONS:
        made = pooling.EXPANSIONS[node.op](node)
    else:
        return node
    made = build.reshape(made, node.shape)
    # A pooling by one element, or the gradient of a sum pooling, may be a mere view of its operand.
    if behind_views(made) in map(behind_views, node.operands):
        return build.cast(made, node.dtype)
    return build.kept_as(made, node.dtype)


def expand_windows(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(results, lambda node: _expanded(node, target))
