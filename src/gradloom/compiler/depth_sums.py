"""Lets a sum down columns share the kernel of a tensor-core product that sums down the same rows.

A linear layer's gradients are the usual case: that of the weight is dYᵀ X, and that of the bias is
the sum of dY's rows. Both are cut into the same parts here, and `fuse` then joins them.
"""

from collections.abc import Iterable, Sequence

from gradloom.compiler.bands import in_bands
from gradloom.compiler.factors import StoredRows, is_in_pieces, rows_in_memory
from gradloom.compiler.simplify import rewrite
from gradloom.compiler.split import in_parts, matmul_shape
from gradloom.graph import build
from gradloom.graph.node import Node, topological_order
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import tensor_core

# A shorter sum is small enough to share a launch, and its product is better left in one piece.
_LEAST_DEPTH = 2048


def _layout(x: Node, axis: int) -> StoredRows | None:
    """What is equal for two views of the same stored matrix."""
    return None if x.op is Op.PAD else rows_in_memory(x, axis)


def _layout_of_terms(total: Node) -> StoredRows | None:
    (terms,) = total.operands
    if total.op is Op.BAND_SUM:
        terms = build.reshape(terms, terms.shape[:2])
    return _layout(terms, -1)


def _products_by_layout(nodes: Iterable[Node]) -> dict[StoredRows | None, Node]:
    """The deep products whose left factor is the transpose of a stored matrix."""
    products: dict[StoredRows | None, Node] = {}
    for node in nodes:
        if node.op is Op.MATMUL and node.attribute and matmul_shape(node).depth >= _LEAST_DEPTH:
            left = node.operands[0]
            if not is_in_pieces(left, -1) and (layout := _layout(left, -2)):
                products[layout] = node
    return products


def products_of_sums(roots: Sequence[Node]) -> dict[Node, Node]:
    """For each sum in bands that has one, the product whose parts are those bands."""
    products = _products_by_layout(roots)
    pairs = {}
    for total in (x for x in roots if products and x.op is Op.BAND_SUM):
        product = products.pop(_layout_of_terms(total), None)
        if product is not None and product.attribute.part_depth == total.attribute:
            pairs[total] = product
    return pairs


def sum_in_products(results: Sequence[Node], capabilities: Capabilities) -> list[Node]:
    order = topological_order(results)
    positions = {node: position for position, node in enumerate(order)}

    def needs(product: Node, total: Node) -> bool:
        return total in topological_order([product], lambda x: positions[x] <= positions[total])

    products = _products_by_layout(order)
    lengths: dict[Node, int] = {}
    for total in (x for x in order if products and x.op is Op.SUM):
        product = products.pop(_layout_of_terms(total), None)
        if product is not None and not needs(product, total):
            length = tensor_core.depth_of_one_kernel(capabilities, matmul_shape(product))
            lengths[product] = lengths[total] = length
    originals = iter(order)  # `rewrite` visits the nodes in this order

    def rule(node: Node) -> Node:
        length = lengths.get(next(originals))
        if length is None:
            return node
        if node.op is Op.MATMUL:
            return build.reshape(build.reduce(Op.SUM, in_parts(node, length), [0]), node.shape)
        return in_bands(node, node.operands[0], length)

    return rewrite(results, rule) if lengths else list(results)
