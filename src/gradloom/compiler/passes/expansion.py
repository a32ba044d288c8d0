"""Expands convolutions and poolings into products and reductions over views of their windows."""

from collections.abc import Sequence

from gradloom.compiler.passes import convolution, pooling
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.graph import build
from gradloom.graph.node import Node, behind_views

_EXPANSIONS = convolution.EXPANSIONS | pooling.EXPANSIONS


def _expanded(node: Node) -> Node:
    if node.op not in _EXPANSIONS:
        return node
    made = build.reshape(_EXPANSIONS[node.op](node), node.shape)
    # A pooling by one element, or the gradient of a sum pooling, may be a mere view of its operand.
    if behind_views(made) in map(behind_views, node.operands):
        return build.cast(made, node.dtype)
    return build.kept_as(made, node.dtype)


def expand_windows(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(results, _expanded)
