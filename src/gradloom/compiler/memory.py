"""Gives each temporary a block of memory, and hands the block on when its last reader has run.

They are separate blocks rather than one arena, because WebGPU cannot bind one buffer both for
reading and for writing.
"""

from collections import Counter
from collections.abc import Sequence

from gradloom.compiler.fuse import Group
from gradloom.compiler.inline import is_in_rows
from gradloom.compiler.limits import Slice
from gradloom.compiler.order import Job
from gradloom.dtypes import DType
from gradloom.graph.node import Node
from gradloom.kernel.capabilities import Capabilities

# A block much larger than asked for is better kept for a tensor that needs it.
_MOST_WASTE = 8


def reuse_dying_temporaries(
    groups: Sequence[Group],
    temporaries: set[Node],
    types: dict[Node, DType],
    pitches: dict[Node, Slice],
) -> dict[Node, Node]:
    """Temporaries that overwrite another, element by element, in the only kernel that reads it."""
    readers = Counter(source for group in groups for source in group.reads)
    reuses = {}
    for group in groups:
        dying = [
            source
            for source, repeats in group.reads.items()
            if source in temporaries and readers[source] == 1 and repeats == {1}
        ]
        for root in group.roots:
            # A row's or a band's total is written by one thread while others may still read.
            leader = group.leader
            is_reduced = is_in_rows(leader) and root.size < leader.operands[0].size
            alike = [x for x in dying if (x.size, types[x]) == (root.size, types.get(root))]
            alike = [x for x in alike if pitches.get(x) in (None, pitches.get(root))]
            if root in temporaries and alike and not is_reduced:
                reuses[root] = alike[0]
                dying.remove(alike[0])
    return reuses


def assign_blocks(
    stages: Sequence[Sequence[Job]],
    temporaries: dict[Node, DType],
    reuses: dict[Node, Node],
    pitches: dict[Node, Slice],
    capabilities: Capabilities,
) -> tuple[dict[Node, list[int]], list[int]]:
    """The block for each page of each temporary, and the bytes of each block."""
    last_stage = {
        node: number for number, stage in enumerate(stages) for job in stage for node in job.tensors
    }
    blocks: dict[Node, list[int]] = {}
    sizes: list[int] = []
    reused = set(reuses.values())
    free: set[int] = set()

    def take(size: int) -> int:
        fitting = [block for block in free if size / 2 <= sizes[block] <= size * _MOST_WASTE]
        if not fitting:
            sizes.append(size)
            return len(sizes) - 1
        # The tightest fit; failing that, the block that has to grow least.
        block = min(fitting, key=lambda n: (sizes[n] < size, abs(sizes[n] - size), n))
        free.remove(block)
        sizes[block] = max(sizes[block], size)
        return block

    for number, stage in enumerate(stages):
        for node in (node for job in stage for node in job.created if node in temporaries):
            if node in reuses:
                blocks[node] = blocks[reuses[node]]
                continue
            dtype = temporaries[node]
            item_size = capabilities.item_size(dtype)
            size = pitches[node].span(node.size) if node in pitches else node.size
            blocks[node] = [take(n * item_size) for n in capabilities.pages(dtype, size)]
        for node in (node for job in stage for node in job.tensors):
            if last_stage[node] == number and node not in reused:
                free.update(blocks.get(node, ()))
    return blocks, sizes
