"""Lets sums down columns share the kernel of a row program that has their terms in registers.

A norm's gradient is the usual case. It is computed row by row, and the gradients of the norm's
weight and bias, and of the bias before it, are sums down the same tensors. Each group of the row
program takes a *band* of rows and stores that band's sums, which a small kernel then adds up.
"""

from collections.abc import Sequence

from gradloom.compiler.inline import is_row_reduction
from gradloom.compiler.simplify import rewrite
from gradloom.compiler.widening import corner, whole_rows
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for
from gradloom.schedules.problems import ceiling_divide


def sum_in_bands(results: Sequence[Node], capabilities: Capabilities) -> list[Node]:
    band_length = family_for(capabilities).band_length
    programs = {x.operands[0].shape for x in topological_order(results) if is_row_reduction(x)}
    if band_length is None or not programs:
        return list(results)

    def rule(node: Node) -> Node:
        if node.op is not Op.SUM or node.dtype is not DType.FLOAT32:
            return node
        x = whole_rows(node.operands[0])
        outer, rows, columns = x.shape
        if outer > 1 or (rows, columns, 1) not in programs:
            return node
        length = band_length(capabilities, rows, columns)
        if length is None:
            return node
        bands, terms = ceiling_divide(rows, length), build.reshape(x, (rows, columns, 1))
        sums = Node(Op.BAND_SUM, (terms,), (bands, columns), node.dtype, length)
        sums = corner(sums, (bands, node.size))
        return node.with_operands([build.reshape(sums, (1, *sums.shape))])

    return rewrite(results, rule)
