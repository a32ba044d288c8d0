"""Rounds the 16-bit values that are compared with themselves, wherever they are computed.

Any other 16-bit value may keep its float32 digits until it is stored. See compiler/comparisons.py.
"""

from collections.abc import Sequence

from gradloom.compiler.comparisons import compared_with_themselves
from gradloom.compiler.rewriting import Target, rewrite_chosen
from gradloom.dtypes import HALVES, DType
from gradloom.graph import build
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import MAPS, Op

_ROUNDED_ALREADY = (Op.INPUT, Op.CONSTANT, Op.CAST)


def _rounded(node: Node) -> Node:
    """A map can stay inlined behind a cast. For anything else, the cast is an epilogue."""
    if node.op in MAPS:
        return build.cast(node.with_dtype(DType.FLOAT32), node.dtype)
    return build.copy_of(node)


def round_compared_values(results: Sequence[Node], target: Target) -> list[Node]:
    order = topological_order(results)
    if not any(node.dtype in HALVES for node in order):
        return list(results)
    compared = compared_with_themselves(order)
    chosen = (x for x in compared if x.dtype in HALVES and x.op not in _ROUNDED_ALREADY)
    return rewrite_chosen(results, dict.fromkeys(chosen, _rounded))
