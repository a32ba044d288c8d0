"""Splits long sums into partial sums and a sum of those, in a fixed order.

A schedule asks for this when a result is too small to keep the device busy. Doing it in the graph
lets the second sum fuse with whatever comes next.
"""

import math

from gradloom.compiler.inline import behind_views
from gradloom.compiler.widening import corner, is_real_part, whole_rows
from gradloom.dtypes import Scalar
from gradloom.graph import build
from gradloom.graph.attributes import TensorCores
from gradloom.graph.node import Node, behind_reshapes
from gradloom.graph.ops import REDUCTIONS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import family_for, tensor_core
from gradloom.schedules.problems import MatmulShape, ceiling_divide

_WIDEST_CONCATENATION = 4


def matmul_shape(node: Node) -> MatmulShape:
    *batch, rows, depth = node.operands[0].shape
    return MatmulShape(math.prod(batch), rows, node.shape[-1], depth)


def _cut(x: Node, axis: int, length: int, fill: Scalar) -> Node:
    """`x` with one axis as (parts, length), filled up at its end."""
    parts = ceiling_divide(x.shape[axis], length)
    widths = [(0, parts * length - n if at == axis else 0) for at, n in enumerate(x.shape)]
    shape = (*x.shape[:axis], parts, length, *x.shape[axis + 1 :])
    return build.reshape(build.pad(x, widths, fill), shape)


def in_parts(product: Node, depth: int) -> Node:
    """A tensor-core product's sums over each so much of its depth, along a new first axis."""
    shape = (ceiling_divide(matmul_shape(product).depth, depth), *product.shape)
    return Node(Op.MATMUL, product.operands, shape, product.dtype, TensorCores(depth))


def split_sums(node: Node, capabilities: Capabilities) -> Node:
    family = family_for(capabilities)

    def reduced(op: Op, parts: Node, axis: int) -> Node:
        """Reduce the partial results, which may themselves be too many for one kernel."""
        outer, inner = math.prod(parts.shape[:axis]), math.prod(parts.shape[axis + 1 :])
        parts = build.reshape(parts, (outer, parts.shape[axis], inner))
        total = split_sums(Node(op, (parts,), (outer, inner), node.dtype), capabilities)
        return build.reshape(total, node.shape)

    if node.op in REDUCTIONS and behind_views(node.operands[0]).op is not Op.BAND_SUM:
        x = whole_rows(node.operands[0])
        outer, length, inner = x.shape
        part = family.reduction_length(capabilities, outer, length, inner)
        if part < length:
            x = build.reshape(
                _cut(x, 1, part, build.identity_of(node.op, x.dtype)),
                (outer * ceiling_divide(length, part), part, inner),
            )
            partial = Node(node.op, (x,), (x.shape[0], inner), x.dtype)
            partial = corner(partial, (x.shape[0], node.shape[1]))
            return reduced(
                node.op, build.reshape(partial, (outer, x.shape[0] // outer, node.shape[1])), 1
            )
    elif node.op is Op.MATMUL and isinstance(node.attribute, TensorCores):
        shape = matmul_shape(node)
        part = tensor_core.depth_of_one_kernel(capabilities, shape)
        if part < shape.depth and node.attribute.part_depth is None:
            return reduced(Op.SUM, in_parts(node, part), 0)
    elif node.op is Op.MATMUL:
        shape, rank = matmul_shape(node), len(node.shape)
        part = family.matmul_depth(capabilities, shape)
        if part < shape.depth:
            a, b = (
                _cut(node.operands[0], rank - 1, part, 0),
                _cut(node.operands[1], rank - 2, part, 0),
            )
            a = build.transpose(a, (rank - 1, *range(rank - 1), rank))
            b = build.transpose(b, (rank - 2, *range(rank - 2), rank - 1, rank))
            return reduced(Op.SUM, build.matmul(a, b), 0)
    elif node.op is Op.SCATTER_ADD:
        values, indices = node.operands
        part = family.scatter_count(capabilities, indices.size, node.size)
        if part < indices.size:
            values = _cut(build.reshape(values, values.shape[1:]), 0, part, 0)
            indices = _cut(build.reshape(indices, indices.shape[1:]), 0, part, -1)
            return reduced(Op.SUM, build.scatter_add(values, indices, node.shape[1]), 0)
    return node


def slice_partial_sums(node: Node) -> Node:
    """The real part of a widened product from that of its partial sums, so that maps can follow."""
    if not is_real_part(node) or (total := behind_reshapes(node.operands[0])).op is not Op.SUM:
        return node
    (parts,) = total.operands
    outer, count, _ = parts.shape
    if outer > 1 or behind_reshapes(parts).op not in (Op.MATMUL, Op.BAND_SUM):
        return node
    parts = build.reshape(parts, (count, *node.operands[0].shape))
    return build.reduce(Op.SUM, corner(parts, (count, *node.shape)), [0])


def split_concatenation(node: Node) -> Node:
    """Join many parts as a tree, so that no kernel tests or binds more than a few."""
    if node.op is not Op.CONCATENATE:
        return node
    parts, width = list(node.operands), _WIDEST_CONCATENATION
    while len(parts) > width:
        starts = range(0, len(parts), width)
        parts = [build.concatenate(parts[at : at + width], node.attribute) for at in starts]
    return build.concatenate(parts, node.attribute)
