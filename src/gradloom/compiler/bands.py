"""Lets sums down columns share the kernel of a row program that has their terms in registers.

A norm's gradient is the usual case. It is computed row by row, and the gradients of the norm's
weight and bias, and of the bias before it, are sums down the same tensors. Each group of the row
program takes a *band* of rows and stores that band's sums, which a small kernel then adds up.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradloom.compiler.connected import Connections
from gradloom.compiler.inline import is_row_reduction
from gradloom.compiler.simplify import rewrite
from gradloom.compiler.widening import corner, whole_rows
from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for
from gradloom.schedules.problems import ceiling_divide


def sum_in_bands(results: Sequence[Node], capabilities: Capabilities) -> list[Node]:
    band_length = family_for(capabilities).band_length
    if band_length is None:
        return list(results)
    order = topological_order(results)
    lengths = {
        total: length
        for total, (rows, columns) in _beside_row_programs(order)
        if (length := band_length(capabilities, rows, columns))
    }
    originals = iter(order)  # `rewrite` visits the nodes in this order

    def rule(node: Node) -> Node:
        length = lengths.get(next(originals))
        return node if length is None else in_bands(node, whole_rows(node.operands[0]), length)

    return rewrite(results, rule) if lengths else list(results)


def in_bands(total: Node, terms: Node, length: int) -> Node:
    """A sum down columns, from its sums over each `length` rows. `terms` may have more columns."""
    _, rows, columns = terms.shape
    bands, terms = ceiling_divide(rows, length), build.reshape(terms, (rows, columns, 1))
    sums = Node(Op.BAND_SUM, (terms,), (bands, columns), total.dtype, length)
    sums = corner(sums, (bands, total.size))
    return total.with_operands([build.reshape(sums, (1, *sums.shape))])


def _beside_row_programs(order: list[Node]) -> Iterator[tuple[Node, Shape]]:
    """The sums whose terms are tied by maps to a row program of their shape, and that shape."""
    programs: dict[Shape, list[Node]] = defaultdict(list)
    for node in filter(is_row_reduction, order):
        programs[node.operands[0].shape[:2]].append(node.operands[0])
    maps = (x for x in order if x.op in MAPS or x.op in ORDER_KEEPING_VIEWS)
    # Unrelated tensors may well share a constant, or a scalar that is stretched.
    links = Connections(
        (node, x) for node in maps for x in node.operands if x.op not in (Op.CONSTANT, Op.BROADCAST)
    )
    tied = functools.cache(lambda shape: links.reached_from(programs[shape]))
    for total in (x for x in order if x.op is Op.SUM and x.dtype is DType.FLOAT32):
        terms = whole_rows(total.operands[0])
        if terms.shape[0] == 1 and behind_reshapes(terms) in tied(terms.shape[1:]):
            yield total, terms.shape[1:]
