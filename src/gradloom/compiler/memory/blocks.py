"""Gives each temporary a block of memory, and hands the block on when its last reader has run.

This is memory planning by liveness. The blocks are separate buffers rather than one arena, because
WebGPU cannot bind one buffer both for reading and for writing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradloom.compiler.memory.storage import Storage
from gradloom.graph.node import Node
from gradloom.kernel.capabilities import Capabilities

# A block much larger than asked for is better kept for a tensor that needs it.
_MOST_WASTE = 8


class StageMemory(NamedTuple):
    """The tensors of kernels that may run at the same time."""

    created: list[Node]  # the tensors that need new memory
    used: list[Node]  # all tensors that the kernels read or write


def assign_blocks(
    stages: Sequence[StageMemory],
    storage: Storage,
    capabilities: Capabilities,
) -> tuple[dict[Node, list[int]], list[int]]:
    """The block for each page of each temporary, and the bytes of each block."""
    last_stage = {node: number for number, stage in enumerate(stages) for node in stage.used}
    blocks: dict[Node, list[int]] = {}
    sizes: list[int] = []
    reused = set(storage.reuses.values())
    free: set[int] = set()

    def take(size: int) -> int:
        fitting = [block for block in free if size / 2 <= sizes[block] <= size * _MOST_WASTE]
        if not fitting:
            sizes.append(size)
            return len(sizes) - 1
        # Take the tightest fit, or failing that, the block that has to grow least.
        block = min(fitting, key=lambda n: (sizes[n] < size, abs(sizes[n] - size), n))
        free.remove(block)
        sizes[block] = max(sizes[block], size)
        return block

    for number, stage in enumerate(stages):
        for node in (node for node in stage.created if node in storage.temporaries):
            if node in storage.reuses:
                blocks[node] = blocks[storage.reuses[node]]
                continue
            dtype, _, padded_rows = storage[node]
            item_size = capabilities.item_size(dtype)
            size = padded_rows.span(node.size) if padded_rows else node.size
            blocks[node] = [take(n * item_size) for n in capabilities.pages(dtype, size)]
        for node in stage.used:
            if last_stage[node] == number and node not in reused:
                free.update(blocks.get(node, ()))
    return blocks, sizes
