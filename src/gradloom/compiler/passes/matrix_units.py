"""Marks the products that run on matrix units, and copies the operands that those cannot load.

Matrix units, such as tensor cores, are fed from tiles in shared memory. A kernel fills those by
copying aligned chunks of a stored tensor, on NVIDIA's cards with cp.async or TMA. Such a copy moves
bytes, and cannot convert or compute. An operand may be any view, a convolution's windows included,
as long as its chunks are whole.
"""

from collections.abc import Sequence

from gradloom.compiler.queries import matrix_family_of, matrix_positions
from gradloom.compiler.rewriting import Target, eliminate_common_subexpressions, rewrite_chosen
from gradloom.compiler.views import is_in_chunks
from gradloom.dtypes import INT32_MAX
from gradloom.graph import build
from gradloom.graph.attributes import MatrixUnits
from gradloom.graph.node import Node, behind_views, topological_order
from gradloom.graph.ops import FLASH_ATTENTIONS, Op
from gradloom.schedules.problems import round_up


def _aligned_copy(x: Node, alignment: int) -> Node:
    """`x` as a view of a copy whose rows are padded with zeros to whole chunks."""
    padded = build.padded_to(x, (*x.shape[:-1], round_up(x.shape[-1], alignment)))
    return build.corner(build.copy_of(padded), x.shape)


def _loadable(x: Node, alignment: int, k_axis: int, outer_axis: int | None = None) -> Node:
    """`x` with whole chunks along its K axis, or along the other if that may be contiguous."""
    source = behind_views(x)

    def is_whole(axis: int) -> bool:
        # A last chunk that is too long brings along what follows it in memory. Along K that would
        # be summed. Along the other axis it only gives results past the edge, which nobody stores.
        # There it is enough that the source's size keeps the last chunk inside the buffer.
        return (x.shape[axis] if axis == k_axis else source.size) % alignment == 0

    allowed = [k_axis] if outer_axis is None else [k_axis, outer_axis]
    axes = [axis for axis in allowed if is_in_chunks(x, axis, alignment)]
    if axes and all(map(is_whole, axes)):
        return x
    if outer_axis is not None and build.is_matrix_transpose(x):
        # The same copy then serves a product and its gradients.
        return build.transpose_matrices(_aligned_copy(x.operands[0], alignment))
    return _aligned_copy(x, alignment)


def use_matrix_units(results: Sequence[Node], target: Target) -> list[Node]:
    def rule(node: Node) -> Node:
        if (family := matrix_family_of(node, target.capabilities)) is None:
            return node
        if node.op in FLASH_ATTENTIONS:
            positions = matrix_positions(node)
            return node.with_operands(
                _loadable(x, family.alignment, -1) if at in positions else x
                for at, x in enumerate(node.operands)
            )
        a, b = node.operands
        operands = _loadable(a, family.alignment, -1, -2), _loadable(b, family.alignment, -2, -1)
        # A copy of a convolution's windows may be larger than any tensor can be.
        if any(behind_views(x).size > INT32_MAX for x in operands):
            return node
        return Node(Op.MATMUL, operands, node.shape, node.dtype, MatrixUnits())

    has_units = bool(target.capabilities.matrices)
    products = filter(matrix_positions, topological_order(results)) if has_units else ()
    return eliminate_common_subexpressions(rewrite_chosen(results, dict.fromkeys(products, rule)))
