"""Turns a sum of padded tensors that do not overlap into a concatenation.

The gradient of a slice is padded with zeros to the size of the whole, and the gradients of several
slices are added. The queries, keys and values that one product made are the usual case.
"""

import itertools
from collections.abc import Sequence

from gradloom.compiler.rewriting import Target, rewrite
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.graph.ops import Op


def _is_zero(x: Node) -> bool:
    return x.op is Op.CONSTANT and not any(x.attribute)


def _parts_among_zeros(x: Node) -> tuple[int, list[tuple[int, Node]]] | None:
    """If `x` is zeros with some parts along one axis: that axis, and each (start, part)."""
    if x.op is Op.PAD and not any(x.attribute[1]):
        (part,) = x.operands
        axes = [axis for axis, extent in enumerate(x.shape) if extent != part.shape[axis]]
        return (axes[0], [(x.attribute[0][axes[0]], part)]) if len(axes) == 1 else None
    if x.op is Op.CONCATENATE:
        starts = itertools.accumulate((part.shape[x.attribute] for part in x.operands), initial=0)
        both = zip(starts, x.operands, strict=False)
        return x.attribute, [(start, part) for start, part in both if not _is_zero(part)]
    return None


def _concatenated(node: Node) -> Node:
    if node.op is not Op.ADD:
        return node
    first, second = map(_parts_among_zeros, node.operands)
    if first is None or second is None or first[0] != second[0]:
        return node
    axis, parts, end = first[0], [], 0

    def zeros(length: int) -> Node:
        return build.constant(0, (*node.shape[:axis], length, *node.shape[axis + 1 :]), node.dtype)

    for start, part in sorted(first[1] + second[1], key=lambda placed: placed[0]):
        if start < end:
            return node
        parts += [zeros(start - end), part]
        end = start + part.shape[axis]
    parts.append(zeros(node.shape[axis] - end))
    return build.concatenate([part for part in parts if part.size], axis)


def concatenate_padded_parts(results: Sequence[Node], target: Target) -> list[Node]:
    return rewrite(results, _concatenated)
