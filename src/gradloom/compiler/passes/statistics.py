"""Fused statistics: a long sum down columns joins the epilogue of the kernel that makes its terms.

The gradient of a norm needs two such sums over the result of a convolution's gradient. This pass
cuts them into sums over the blocks of rows that the kernel can make, which fusion puts into it, and
a small row program that adds those up. See schedules/statistics.py.
"""

import functools
from collections.abc import Sequence

from gradloom.compiler.queries import (
    Blocks,
    direct_shape,
    is_on_matrix_units,
    matmul_shape,
    matrix_family_of,
)
from gradloom.compiler.rewriting import Rule, Target, rewrite_chosen
from gradloom.dtypes import FLOATS, DType
from gradloom.graph import build
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for

_MAKERS = (Op.MATMUL, Op.DIRECT_CONVOLUTION, Op.DIRECT_INPUT_GRADIENT)
_FEWEST_TERMS = 2**18  # a smaller sum takes no longer than the launch that adds up its blocks
_SHORTEST_COLUMN = 256


class Epilogues:
    """Finds the product or convolution in whose epilogue a node can be computed."""

    def __init__(self, order: Sequence[Node], capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        positions = {node: position for position, node in enumerate(order)}
        # For each node, the last maker that it depends on, and whether only element by element.
        self._last: dict[Node, tuple[Node, bool]] = {}
        for node in order:
            found = [self._last[x] for x in node.operands if x in self._last]
            if node.op in _MAKERS:
                self._last[node] = node, True
            elif found:
                last = max((maker for maker, _ in found), key=positions.__getitem__)
                keeps_places = node.op in MAPS or node.op in ORDER_KEEPING_VIEWS
                is_direct = all(own for maker, own in found if maker is last)
                self._last[node] = last, keeps_places and is_direct and not node.is_copy

    def blocks(self, terms: Node, length: int, inner: int) -> Blocks | None:
        """The blocks for statistics of `terms` as [outer, length, inner], if they fuse."""
        maker, is_direct = self._last.get(terms, (terms, False))
        is_large = terms.size >= _FEWEST_TERMS and length >= _SHORTEST_COLUMN
        if not (is_direct and is_large and maker.shape[-1] == inner):
            return None
        rows = self._rows(maker, length)
        return Blocks.made_by(maker, rows) if rows else None

    def _rows(self, maker: Node, length: int) -> int | None:
        capabilities = self._capabilities
        if maker.op is not Op.MATMUL:
            return family_for(capabilities).direct.statistic_rows(
                capabilities, direct_shape(maker), length
            )
        family = matrix_family_of(maker, capabilities) if is_on_matrix_units(maker) else None
        shape = matmul_shape(maker)
        if family is None or family.statistic_rows is None or len(maker.shape) > 2:
            return None
        rows = family.statistic_rows(capabilities, shape)
        is_whole = family.split_k_length(capabilities, shape) >= shape.k
        return rows if is_whole and rows and length % rows == 0 else None


def _from_block_sums(total: Node, *, blocks: Blocks) -> Node:
    (terms,) = total.operands
    outer, length, inner = terms.shape
    shape = (1, outer, inner, length // blocks.rows)
    sums = Node(Op.BLOCK_SUMS, (terms,), shape, DType.FLOAT32, blocks)
    return build.reshape(build.reduce(Op.SUM, sums, [3]), total.shape)


def fuse_sums_into_epilogues(results: Sequence[Node], target: Target) -> list[Node]:
    order = topological_order(results)
    epilogues, rules = Epilogues(order, target.capabilities), dict[Node, Rule]()
    for total in (x for x in order if x.op is Op.SUM and x.dtype in FLOATS):
        (terms,) = total.operands
        _, length, inner = terms.shape
        if inner > 1 and (blocks := epilogues.blocks(terms, length, inner)):
            rules[total] = functools.partial(_from_block_sums, blocks=blocks)
    return rewrite_chosen(results, rules)
