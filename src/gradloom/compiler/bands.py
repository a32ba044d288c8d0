"""Lets sums down columns share the kernel of a row program that has their terms in registers.

A norm's gradient is the usual case. It is computed row by row, and the gradients of the norm's
weight and bias, and of the bias before it, are sums down the same tensors. Each group of the row
program takes a *band* of rows and stores that band's sums, which a small kernel then adds up.
"""

from collections.abc import Sequence

from gradloom.compiler.inline import is_row_reduction
from gradloom.compiler.simplify import rewrite
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for
from gradloom.schedules.problems import ceiling_divide


def _unsliced(terms: Node) -> Node:
    """The whole rows, if `terms` are only their first columns as `widening` leaves them."""
    x = behind_reshapes(terms)
    if x.op is not Op.SLICE or set(x.attribute) != {(0, 1)} or x.shape[-1] != terms.shape[-1]:
        return terms
    return x.operands[0] if x.shape[:-1] == x.operands[0].shape[:-1] else terms


def sum_in_bands(results: Sequence[Node], capabilities: Capabilities) -> list[Node]:
    band_length = family_for(capabilities).band_length
    programs = {x.operands[0].shape for x in topological_order(results) if is_row_reduction(x)}
    if band_length is None or not programs:
        return list(results)

    def rule(node: Node) -> Node:
        if node.op is not Op.SUM or node.dtype is not DType.FLOAT32:
            return node
        outer, rows, columns = node.operands[0].shape
        x = _unsliced(node.operands[0])
        width = x.size // (outer * rows)
        if outer > 1 or (rows, width, 1) not in programs:
            return node
        length = band_length(capabilities, rows, width)
        if length is None:
            return node
        bands, terms = ceiling_divide(rows, length), build.reshape(x, (rows, width, 1))
        sums = Node(Op.BAND_SUM, (terms,), (bands, width), node.dtype, length)
        sums = build.strided_slice(sums, [range(bands), range(columns)])
        return node.with_operands([build.reshape(sums, (1, bands, columns))])

    return rewrite(results, rule)
