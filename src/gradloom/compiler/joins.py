"""Concatenations that need no kernel, because each part is stored straight into its place.

The gradients of an attention's queries, keys and values are the usual case: one product made all
three, so its gradient is the three side by side.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradloom.compiler.fuse import Group, Kind, kind_of
from gradloom.compiler.layouts import Slice
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Node, behind_reshapes
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities

# The parts' kernels can no longer share a launch, which costs more than a small copy does.
_SMALLEST_JOIN = 2**18  # elements


def _is_zero(x: Node) -> bool:
    return x.op is Op.CONSTANT and not any(x.attribute)


def _pieces(x: Node) -> tuple[int, list[tuple[int, Node]]] | None:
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


def join_padded_parts(node: Node) -> Node:
    """A sum of parts that are padded and do not overlap, as slices' gradients are, joins them."""
    if node.op is not Op.ADD:
        return node
    first, second = map(_pieces, node.operands)
    if first is None or second is None or first[0] != second[0]:
        return node
    axis, parts, end = first[0], [], 0

    def zeros(length: int) -> Node:
        return build.constant(0, (*node.shape[:axis], length, *node.shape[axis + 1 :]), node.dtype)

    for start, part in sorted(first[1] + second[1], key=lambda piece: piece[0]):
        if start < end:
            return node
        parts += [zeros(start - end), part]
        end = start + part.shape[axis]
    parts.append(zeros(node.shape[axis] - end))
    return build.concatenate([part for part in parts if part.size], axis)


class Place(NamedTuple):
    """Where a part is stored."""

    whole: Node
    slice: Slice
    is_first: bool  # to be written, so that the whole's memory is needed from here on


def place_parts(
    groups: list[Group], temporaries: dict[Node, DType], capabilities: Capabilities
) -> dict[Node, Place]:
    """The place of each root that is stored inside another. The joining kernels leave `groups`."""
    makers = {root: group for group in groups for root in group.roots}
    readers = Counter(source for group in groups for source in group.reads)
    places: dict[Node, Place] = {}
    for group in list(groups):
        whole = group.roots[-1]
        joined = behind_reshapes(whole.operands[0]) if whole.op is Op.NARROW else whole
        if len(group.roots) > 1 or joined.op is not Op.CONCATENATE or whole not in temporaries:
            continue
        parts, slices = zip(*_parts(joined), strict=True)
        if (
            _SMALLEST_JOIN <= whole.size <= capabilities.page_size(whole.dtype)
            and len(set(parts)) == len(parts)
            and all(temporaries.get(x) is temporaries[whole] and readers[x] == 1 for x in parts)
            and all(x in group.reads and makers[x] in groups for x in parts)
            and all(kind_of(makers[x].leader) is not Kind.LOOP for x in parts)
        ):
            first = _hand_over(group, list(dict.fromkeys(makers[x] for x in parts)))
            groups.remove(group)
            for part, own in zip(parts, slices, strict=True):
                places[part] = Place(whole, own, makers[part] is first)
    return places


def _parts(joined: Node) -> Iterator[tuple[Node, Slice]]:
    """The node behind each operand, and where its elements belong."""
    offset, stride = 0, math.prod(joined.shape[joined.attribute :])
    for operand in joined.operands:
        part, run = behind_reshapes(operand), math.prod(operand.shape[joined.attribute :])
        # While the last axis stays last, vectors are still stored whole.
        if part.op is Op.TRANSPOSE and part.attribute[-1] == len(part.shape) - 1:
            (source,) = part.operands
            yield behind_reshapes(source), Slice(offset, run, stride, source.shape, part.attribute)
        else:
            yield part, Slice(offset, run, stride)
        offset += run


def _hand_over(joining: Group, writers: Sequence[Group]) -> Group:
    """Put the writers in the joining kernel's place. Returns the one that will run first.

    They run one after another, because WebGPU cannot bind a buffer twice for writing.
    """
    writers = sorted(writers, key=lambda writer: writer.ancestors.bit_count())
    for earlier, later in itertools.pairwise(writers):
        later.run_after(earlier)
    for earlier in joining.needs:
        earlier.needed_by.remove(joining)
    for later in joining.needed_by:
        later.needs.remove(joining)
        later.run_after(writers[-1])
    return writers[0]
