"""Split-K for products, reductions and scatters: a long sum becomes partial sums and their total.

A schedule asks for this when a result is too small to keep the device busy. The partial sums are
added in a fixed order, so results repeat bit for bit. Splitting in the graph lets the total fuse
with whatever comes next.
"""

import math
from collections.abc import Sequence

from gradloom.compiler.passes.padded_axes import trims_little, untrimmed_rows
from gradloom.compiler.queries import is_on_matrix_units, matmul_shape, matrix_family_of
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.dtypes import FLOATS, DType, Scalar
from gradloom.graph import build
from gradloom.graph.attributes import MatrixUnits
from gradloom.graph.node import Node, behind_reshapes, behind_views
from gradloom.graph.ops import REDUCTIONS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for
from gradloom.schedules.problems import ceiling_divide

_WIDEST_CONCATENATION = 4


def _cut(x: Node, axis: int, length: int, fill: Scalar) -> Node:
    """`x` with one axis cut into (parts, length), and `fill` after its last element."""
    parts = ceiling_divide(x.shape[axis], length)
    widths = [(0, parts * length - n if at == axis else 0) for at, n in enumerate(x.shape)]
    shape = (*x.shape[:axis], parts, length, *x.shape[axis + 1 :])
    return build.reshape(build.pad(x, widths, fill), shape)


def with_split_k(product: Node, length: int) -> Node:
    """A product on matrix units, as float32 sums over each `length` of K along a new first axis."""
    shape = (ceiling_divide(matmul_shape(product).k, length), *product.shape)
    return Node(Op.MATMUL, product.operands, shape, DType.FLOAT32, MatrixUnits(length))


def split_long_sums(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(
        results, lambda node: build.kept_as(_split(node, target.capabilities), node.dtype)
    )


def _split(node: Node, capabilities: Capabilities) -> Node:
    if node.op is Op.SLICE:
        return _slice_partial_sums(node)
    if node.op in REDUCTIONS:
        return _split_reduction(node, capabilities)
    if node.op is Op.MATMUL:
        return _split_product(node, capabilities)
    if node.op is Op.SCATTER_ADD:
        return _split_scatter(node, capabilities)
    return _split_concatenation(node, capabilities) if node.op is Op.CONCATENATE else node


def _total(op: Op, parts: Node, axis: int, capabilities: Capabilities) -> Node:
    """Reduce partial results, which may themselves be too many for one kernel."""
    before, (count, *after) = parts.shape[:axis], parts.shape[axis:]
    outer, inner = math.prod(before), math.prod(after)
    total = Node(op, (build.reshape(parts, (outer, count, inner)),), (outer, inner), parts.dtype)
    return build.reshape(_split_reduction(total, capabilities), (*before, *after))


def _split_reduction(node: Node, capabilities: Capabilities) -> Node:
    x = untrimmed_rows(node.operands[0])
    outer, length, inner = x.shape
    part = family_for(capabilities).reduction_length(capabilities, outer, length, inner)
    if part >= length or behind_views(x).op is Op.PARTIAL_COLUMN_SUM:  # it is split already
        return node
    count, real = ceiling_divide(length, part), node.shape[1]
    x = _cut(x, 1, part, build.identity_of(node.op, x.dtype))
    x = build.reshape(x, (outer * count, part, inner))
    dtype = DType.FLOAT32 if x.dtype in FLOATS else x.dtype
    parts = build.corner(Node(node.op, (x,), (outer * count, inner), dtype), (outer * count, real))
    return _total(node.op, build.reshape(parts, (outer, count, real)), 1, capabilities)


def _split_product(node: Node, capabilities: Capabilities) -> Node:
    shape, rank = matmul_shape(node), len(node.shape)
    if is_on_matrix_units(node):
        family = matrix_family_of(node, capabilities)
        assert family is not None
        part = family.split_k_length(capabilities, shape)
        if part >= shape.k or node.attribute.split_k is not None:
            return node
        return _total(Op.SUM, with_split_k(node, part), 0, capabilities)
    part = family_for(capabilities).split_k_length(capabilities, shape)
    if part >= shape.k:
        return node
    a, b = node.operands
    a = build.transpose(_cut(a, rank - 1, part, 0), (rank - 1, *range(rank - 1), rank))
    b = build.transpose(_cut(b, rank - 2, part, 0), (rank - 2, *range(rank - 2), rank - 1, rank))
    return _total(Op.SUM, build.matmul(a, b), 0, capabilities)


def _split_scatter(node: Node, capabilities: Capabilities) -> Node:
    values, indices = node.operands
    part = family_for(capabilities).scatter_count(capabilities, indices.size, node.size)
    if part >= indices.size:
        return node
    values = _cut(build.reshape(values, values.shape[1:]), 0, part, 0)
    indices = _cut(build.reshape(indices, indices.shape[1:]), 0, part, -1)
    parts = build.scatter_add(values, indices, node.shape[1])
    return build.reshape(_total(Op.SUM, parts, 0, capabilities), node.shape)


def _slice_partial_sums(node: Node) -> Node:
    """A slice of a total as the total of a slice, so that the maps after it can fuse with it."""
    if not trims_little(node) or (total := behind_reshapes(node.operands[0])).op is not Op.SUM:
        return node
    (parts,) = total.operands
    outer, count, _ = parts.shape
    if outer > 1 or behind_reshapes(parts).op not in (Op.MATMUL, Op.PARTIAL_COLUMN_SUM):
        return node
    parts = build.reshape(parts, (count, *node.operands[0].shape))
    return build.reduce(Op.SUM, build.corner(parts, (count, *node.shape)), [0])


def _split_concatenation(node: Node, capabilities: Capabilities) -> Node:
    """Join many parts as a tree, so that no kernel tests or binds more than a few."""
    parts, width = list(node.operands), _WIDEST_CONCATENATION
    if all(x.op is Op.MATMUL for x in parts) and 2 * len(parts) <= capabilities.bindings:
        return node  # products store their parts in place, which a tree would prevent
    while len(parts) > width:
        starts = range(0, len(parts), width)
        parts = [build.concatenate(parts[at : at + width], node.attribute) for at in starts]
    return build.concatenate(parts, node.attribute)
