"""Facts about a node that passes, fusion and lowering all ask for."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gradloom.dtypes import FLOATS
from gradloom.graph.attributes import MatrixUnits
from gradloom.graph.node import Node
from gradloom.graph.ops import ATTENTIONS, CONVOLUTIONS, FLASH_ATTENTIONS, REDUCTIONS, Op
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules import matrix_family_for
from gradloom.schedules.problems import (
    AttentionShape,
    DirectShape,
    MatmulShape,
    MatrixFamily,
    WindowAxis,
)


class Blocks(NamedTuple):
    """The attribute of block statistics."""

    rows: int
    maker: Hashable = None  # describes the kernel whose epilogue can make blocks of that size

    @staticmethod
    def made_by(maker: Node, rows: int) -> "Blocks":
        operands = tuple((x.shape, x.dtype) for x in maker.operands)
        return Blocks(rows, (maker.op, maker.attribute, operands))


def matmul_shape(node: Node) -> MatmulShape:
    *batch, rows, k = node.operands[0].shape
    return MatmulShape(math.prod(batch), rows, node.shape[-1], k)


def attention_shape(node: Node) -> AttentionShape:
    query, key = node.operands[:2]
    batch, heads, queries, size = query.shape
    return AttentionShape(batch * heads, queries, key.shape[2], size)


def direct_shape(node: Node) -> DirectShape:
    """The sizes of a direct convolution. Its weight's gradient has those of the convolution."""
    (source, filters), result, window = node.operands, node, node.attribute
    if node.op is Op.DIRECT_WEIGHT_GRADIENT:
        (result, source), filters = node.operands, node
    is_transposed = node.op is Op.DIRECT_INPUT_GRADIENT
    rows, columns = (
        WindowAxis(source.shape[1 + n], result.shape[1 + n], size, step, pad, gap, is_transposed)
        for n, (size, step, (pad, _), gap) in enumerate(zip(*window, strict=True))
    )
    inputs, channels = filters.shape[-2:]
    outputs = channels * inputs // source.shape[-1]
    return DirectShape(result.shape[0], (rows, columns), channels, inputs, outputs)


def matvec_operands(node: Node) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The matrix with its scales, if it has any, and the nodes that the vector is made from."""
    count = 1 if node.operands[0].dtype in FLOATS else 2
    return node.operands[:count], node.operands[count:]


def is_row_reduction(node: Node) -> bool:
    return node.op in REDUCTIONS and node.operands[0].shape[2] == 1


def bindings_needed(tensors: Iterable[Node], capabilities: Capabilities) -> int:
    """A tensor that is larger than a binding takes one for each of its pages."""
    return sum(-(-node.size // capabilities.page_size(node.dtype)) for node in tensors)


def makes_delta(node: Node) -> bool:
    """Whether it is a flash gradient whose last operand is the attention's result, not delta."""
    is_by_query = node.op in (Op.FLASH_QUERY_GRADIENT, Op.FLASH_DELTA)
    return is_by_query and len(node.operands[-1].shape) == len(node.operands[0].shape)


def matrix_positions(node: Node) -> list[int]:
    """Which of the node's operands are multiplied as matrices."""
    if node.op is Op.MATMUL or node.op in CONVOLUTIONS:
        return [0, 1]
    if node.op in ATTENTIONS or node.op in FLASH_ATTENTIONS:
        # Query, key and value, and in a gradient also the gradient of the result.
        gradient = 5 if node.op in ATTENTIONS else 7
        positions = [at for at in (0, 1, 2, gradient) if at < len(node.operands)]
        return [*positions, len(node.operands) - 1] if makes_delta(node) else positions
    return []


def is_on_matrix_units(node: Node) -> bool:
    """Whether it is a product that passes/matrix_units.py has marked."""
    return isinstance(node.attribute, MatrixUnits)


def matrix_family_of(node: Node, capabilities: Capabilities) -> MatrixFamily | None:
    """The schedules for matrix units that suit a product, a convolution or an attention."""
    types = {node.operands[at].dtype for at in matrix_positions(node)}
    family = matrix_family_for(capabilities, *types) if len(types) == 1 else None
    if family is None or node.op in CONVOLUTIONS:
        return family
    if node.op is Op.MATMUL:
        return family if family.is_worthwhile(matmul_shape(node)) else None
    return family if family.can_attend(capabilities, attention_shape(node)) else None
