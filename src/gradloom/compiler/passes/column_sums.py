"""Fused column sums: a sum down columns joins a kernel that reads its terms anyway.

The gradient of a bias, or of a norm's weight, is the sum of a matrix's rows. By itself it would
read that whole matrix from memory again. Two kinds of kernel can make it on the side:

- A product on matrix units that sums down the same rows, as a weight's gradient dYᵀ X does.
- A row program over the same matrix, as a norm's gradient is.

Either kernel works on blocks of rows. So this pass cuts the sum into partial sums over those same
blocks, which fusion puts into that kernel, and a small sum of the partial ones.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradloom.compiler.passes.padded_axes import untrimmed_rows
from gradloom.compiler.passes.split import with_split_k
from gradloom.compiler.queries import (
    is_on_matrix_units,
    is_row_reduction,
    matmul_shape,
    matrix_family_of,
)
from gradloom.compiler.rewriting import Connections, Rule, Target, rewrite_chosen
from gradloom.compiler.views import StridedMatrix, summed_matrix, transposed_left_operand
from gradloom.dtypes import FLOATS, DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes, topological_order
from gradloom.graph.ops import MAPS, ORDER_KEEPING_VIEWS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for
from gradloom.schedules.problems import ceiling_divide

# A shorter sum is small enough to share a launch, and its product is better left unsplit.
_SHORTEST_K = 2048


def _from_partial_sums(total: Node, *, rows: int, untrims: bool = False) -> Node:
    """A column sum, as the sum of its partial sums over blocks of so many rows."""
    terms = untrimmed_rows(total.operands[0]) if untrims else total.operands[0]
    _, length, columns = terms.shape
    blocks, terms = ceiling_divide(length, rows), build.reshape(terms, (length, columns, 1))
    sums = Node(Op.PARTIAL_COLUMN_SUM, (terms,), (blocks, columns), DType.FLOAT32, rows)
    sums = build.corner(sums, (blocks, total.size))
    return total.with_operands([build.reshape(sums, (1, *sums.shape))])


def _from_split_k(product: Node, *, length: int) -> Node:
    total = build.reduce(Op.SUM, with_split_k(product, length), [0])
    return build.kept_as(build.reshape(total, product.shape), product.dtype)


def _in_products(order: list[Node], capabilities: Capabilities) -> Iterator[tuple[Node, Rule]]:
    """Rules for each sum that a product can make, and for that product."""
    products: dict[StridedMatrix | None, tuple[Node, int]] = {}
    for node in filter(is_on_matrix_units, order):
        family, shape = matrix_family_of(node, capabilities), matmul_shape(node)
        is_long = family is not None and family.sums_columns and shape.k >= _SHORTEST_K
        if family and is_long and (matrix := transposed_left_operand(node)):
            products[matrix] = node, family.split_k_length(capabilities, shape)
    positions = {node: position for position, node in enumerate(order)}

    def needs(product: Node, total: Node) -> bool:
        return total in topological_order([product], lambda x: positions[x] <= positions[total])

    for total in (x for x in order if products and x.op is Op.SUM):
        product, length = products.pop(summed_matrix(total), (None, 0))
        if product is not None and not needs(product, total):
            yield product, functools.partial(_from_split_k, length=length)
            yield total, functools.partial(_from_partial_sums, rows=length)


def _in_row_programs(order: list[Node], capabilities: Capabilities) -> Iterator[tuple[Node, Rule]]:
    """Rules for the sums whose terms are tied by maps to a row program of their own shape."""
    block_rows = family_for(capabilities).column_sum_rows
    programs: dict[Shape, list[Node]] = defaultdict(list)
    for node in filter(is_row_reduction, order):
        programs[node.operands[0].shape[:2]].append(node.operands[0])
    if block_rows is None or not programs:
        return
    maps = (x for x in order if x.op in MAPS or x.op in ORDER_KEEPING_VIEWS)
    # Unrelated tensors may well share a constant, or a scalar that is broadcast.
    links = Connections(
        (node, x) for node in maps for x in node.operands if x.op not in (Op.CONSTANT, Op.BROADCAST)
    )
    tied = functools.cache(lambda shape: links.reached_from(programs[shape]))
    for total in (x for x in order if x.op is Op.SUM and x.dtype in FLOATS):
        terms = untrimmed_rows(total.operands[0])
        is_tied = terms.shape[0] == 1 and behind_reshapes(terms) in tied(terms.shape[1:])
        if is_tied and (rows := block_rows(capabilities, *terms.shape[1:])):
            yield total, functools.partial(_from_partial_sums, rows=rows, untrims=True)


def fuse_column_sums(results: Sequence[Node], target: Target) -> list[Node]:
    order = topological_order(results)
    # Where both kinds could make a sum, the product does: its threads have time to spare.
    rules = dict(_in_row_programs(order, target.capabilities))
    return rewrite_chosen(results, rules | dict(_in_products(order, target.capabilities)))
