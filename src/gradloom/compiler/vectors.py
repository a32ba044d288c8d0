"""Products of one row with a matrix, which is what generating a token consists of."""

from gradloom.compiler.updates import copy_of
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes
from gradloom.graph.ops import MAPS, VIEWS, Op

_SHORTEST_DEPTH = 64


def as_row_sums(node: Node) -> Node:
    """x Wᵀ as a sum along each row of W, if x is one row. Else `node`.

    Each weight is used once, so tiles gain nothing. A row program streams the weights, and takes
    in whatever follows for each row.
    """
    if node.op is not Op.MATMUL:
        return node
    vector, transposed = node.operands
    rows, depth = vector.shape[-2:]
    if rows > 1 or depth < _SHORTEST_DEPTH or not build.is_matrix_transpose(transposed):
        return node
    if (source := behind_reshapes(vector)).op in MAPS | VIEWS:
        vector = build.reshape(copy_of(source), vector.shape)  # or each row would compute it again
    (matrix,) = transposed.operands
    products = build.apply(Op.MULTIPLY, matrix, build.broadcast(vector, matrix.shape))
    return build.reshape(build.reduce(Op.SUM, products, [len(matrix.shape) - 1]), node.shape)
