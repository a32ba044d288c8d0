"""In-place concatenation: each part is stored straight into its place, so no kernel copies it.

The gradients of an attention's queries, keys and values are the usual case: one product made all
three, so its gradient is the three side by side.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradloom.compiler.fusion.groups import FusionGroup
from gradloom.compiler.fusion.kinds import Kind, kind_of
from gradloom.compiler.lowering.layouts import Slice
from gradloom.graph.node import Node, behind_reshapes
from gradloom.graph.ops import Op
from gradloom.kernel.capabilities import Capabilities

# In place, the parts' kernels cannot share a launch. That costs more than a small copy does.
_SMALLEST_IN_PLACE = 2**18  # elements


class Place(NamedTuple):
    """Where a part is stored."""

    whole: Node
    slice: Slice
    is_first: bool  # this part is written first, so the whole's memory is needed from here on


def concatenate_in_place(
    groups: Sequence[FusionGroup], temporaries: set[Node], capabilities: Capabilities
) -> tuple[list[FusionGroup], dict[Node, Place]]:
    """The groups that are still needed, and the place of each root that lies inside another."""
    makers = {root: group for group in groups for root in group.roots}
    readers = Counter(source for group in groups for source in group.reads)
    places: dict[Node, Place] = {}
    dropped: set[FusionGroup] = set()
    for group in groups:
        whole = group.roots[-1]
        if len(group.roots) > 1 or whole.op is not Op.CONCATENATE or whole not in temporaries:
            continue
        parts, slices = zip(*_parts(whole), strict=True)
        if (
            _SMALLEST_IN_PLACE <= whole.size <= capabilities.page_size(whole.dtype)
            and len(set(parts)) == len(parts)
            and all(x in temporaries and readers[x] == 1 for x in parts)
            and all(x in group.reads and makers[x] not in dropped for x in parts)
            and all(kind_of(makers[x].leader) is not Kind.LOOP for x in parts)
        ):
            first = _hand_over(group, list(dict.fromkeys(makers[x] for x in parts)))
            dropped.add(group)
            for part, own in zip(parts, slices, strict=True):
                places[part] = Place(whole, own, makers[part] is first)
    return [group for group in groups if group not in dropped], places


def _parts(whole: Node) -> Iterator[tuple[Node, Slice]]:
    """The node behind each operand, and where its elements belong."""
    offset, stride = 0, math.prod(whole.shape[whole.attribute :])
    for operand in whole.operands:
        part, run = behind_reshapes(operand), math.prod(operand.shape[whole.attribute :])
        # While the last axis stays last, vectors are still stored whole.
        if part.op is Op.TRANSPOSE and part.attribute[-1] == len(part.shape) - 1:
            (source,) = part.operands
            yield behind_reshapes(source), Slice(offset, run, stride, source.shape, part.attribute)
        else:
            yield part, Slice(offset, run, stride)
        offset += run


def _hand_over(copying: FusionGroup, writers: Sequence[FusionGroup]) -> FusionGroup:
    """Put the writers in the copying kernel's place, and return the one that will run first.

    They run one after another, because WebGPU cannot bind a buffer twice for writing.
    """
    writers = sorted(writers, key=lambda writer: writer.ancestors.bit_count())
    for earlier, later in itertools.pairwise(writers):
        later.run_after(earlier)
    for earlier in copying.needs:
        earlier.needed_by.remove(copying)
    for later in copying.needed_by:
        later.needs.remove(copying)
        later.run_after(writers[-1])
    return writers[0]
