"""Multiplies by a large frozen matrix a slab of rows at a time, if that needs a converted copy.

Matrix units read only stored 16-bit floats, so a quantised matrix is first written out as those. A
language model's head would then take more memory than all the activations of a training step.
"""

import functools
from collections.abc import Sequence

from gradloom.compiler.queries import matrix_family_of
from gradloom.compiler.rewriting import Target, rewrite
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes
from gradloom.graph.ops import Op
from gradloom.schedules.problems import ceiling_divide, round_up

_LARGEST_COPY = 2**26  # elements
_MOST_SLABS = 8
_SLAB_ALIGNMENT = 256  # rows, so that no tile is cut


def convert_in_slabs(results: Sequence[Node], target: Target) -> list[Node]:
    def rule(node: Node) -> Node:
        is_plain = node.op is Op.MATMUL and len(node.shape) == 2
        return _in_slabs(node) if is_plain and matrix_family_of(node, target.capabilities) else node

    return rewrite(results, rule)


def is_converted_in_slabs(copy: Node) -> bool:
    return copy.op is Op.CAST and copy.size > _LARGEST_COPY and _is_frozen(copy.operands[0])


def _in_slabs(product: Node) -> Node:
    x, right = product.operands
    is_transposed = build.is_matrix_transpose(right)
    copy = right.operands[0] if is_transposed else right
    if not is_converted_in_slabs(copy):
        return product
    rows, columns = copy.shape
    count = min(ceiling_divide(copy.size, _LARGEST_COPY), _MOST_SLABS)
    length = round_up(ceiling_divide(rows, count), _SLAB_ALIGNMENT)
    parts = []
    for first in range(0, rows, length):
        own = range(first, min(first + length, rows))
        slab = build.cast(build.strided_slice(copy.operands[0], [own, range(columns)]), copy.dtype)
        if is_transposed:  # each slab gives some columns of the result
            parts.append(build.matmul(x, build.transpose_matrices(slab)).with_dtype(product.dtype))
        else:  # each slab gives a partial sum
            parts.append(build.matmul(build.strided_slice(x, [range(x.shape[0]), own]), slab))
    if is_transposed:
        return build.concatenate(parts, 1)
    return functools.reduce(functools.partial(build.apply, Op.ADD), parts).with_dtype(product.dtype)


def _is_frozen(matrix: Node) -> bool:
    """A trained matrix is float32, and its one copy serves the gradient's product too."""
    source = behind_reshapes(matrix)
    if source.op is Op.CAST:
        source = behind_reshapes(source.operands[0])
    return source.op is Op.DEQUANTISE or (
        source.op is Op.INPUT and source.dtype is not DType.FLOAT32
    )
