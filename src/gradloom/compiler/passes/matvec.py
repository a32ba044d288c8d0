"""Matvec: the product of one row with a matrix, which is what generating a token consists of."""

from collections.abc import Sequence

from gradloom.compiler.rewriting import Target, rewrite
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes
from gradloom.graph.ops import MAPS, VIEWS, Op
from gradloom.kernel.capabilities import Capabilities

_SHORTEST_K = 64
# Each addition to a row's total waits for the one before, so a CPU first adds up so many vectors.
_VECTORS_AN_ITERATION = 4


def matvec_as_row_sums(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(results, lambda node: _as_row_sums(node, target.capabilities))


def _as_row_sums(node: Node, capabilities: Capabilities) -> Node:
    """x Wᵀ as a sum along each row of W, if x is one row. Else `node`.

    Each weight is used once, so tiles gain nothing. A row program streams the weights, and takes
    in whatever follows for each row.
    """
    if node.op is not Op.MATMUL:
        return node
    vector, transposed = node.operands
    rows, k = vector.shape[-2:]
    if rows > 1 or k < _SHORTEST_K or not build.is_matrix_transpose(transposed):
        return node
    if (source := behind_reshapes(vector)).op in MAPS | VIEWS:
        # The vector is stored, since every row would otherwise compute it again.
        vector = build.reshape(build.copy_of(source), vector.shape)
    (matrix,) = transposed.operands
    products = build.apply(Op.MULTIPLY, matrix, build.broadcast(vector, matrix.shape))
    if not capabilities.has_workgroups and k % (_VECTORS_AN_ITERATION * capabilities.lanes) == 0:
        iterations = products.size // (_VECTORS_AN_ITERATION * capabilities.lanes)
        vectors = build.reshape(products, (iterations, _VECTORS_AN_ITERATION, capabilities.lanes))
        products = build.reduce(Op.SUM, vectors, [1])
    terms = build.reshape(products, (node.size, products.size // node.size))
    return build.kept_as(build.reshape(build.reduce(Op.SUM, terms, [1]), node.shape), node.dtype)
