"""Gives each temporary a block of memory, which it shares with those that live at other times.

This is memory planning by liveness, greedy by size. The largest tensors choose first, so that a
small activation that lives until the backward pass never occupies a block that each layer's large,
short-lived scores could have shared. The blocks are separate buffers rather than one arena, because
WebGPU cannot bind one buffer both for reading and for writing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gradloom.compiler.memory.storage import StoragePlan
from gradloom.graph.node import Node
from gradloom.kernel.capabilities import Capabilities

# Sharing a much larger block would save little, and make unrelated kernels wait for each other.
_MOST_WASTE = 8


class StageMemory(NamedTuple):
    """The tensors of kernels that may run at the same time."""

    created: list[Node]  # the tensors that need new memory
    used: list[Node]  # all tensors that the kernels read or write


def assign_blocks(
    stages: Sequence[StageMemory],
    storage: StoragePlan,
    capabilities: Capabilities,
) -> tuple[dict[Node, list[int]], list[int]]:
    """The block for each page of each temporary, and the bytes of each block."""
    lifetimes = _lifetimes(stages, storage)
    requests = []
    for node in lifetimes:
        dtype, _, padded_rows = storage[node]
        size = padded_rows.span(node.size) if padded_rows else node.size
        requests += [
            (n * capabilities.item_size(dtype), node) for n in capabilities.pages(dtype, size)
        ]

    blocks: dict[Node, list[int]] = {node: [] for node in lifetimes}
    sizes: list[int] = []  # in descending order
    busy: list[int] = []  # for each block, the stages in which it is taken, as a bit set
    first_fitting = 0
    # A tensor's pages descend in size too, so this stable sort keeps them in their order.
    for size, node in sorted(requests, key=lambda request: -request[0]):
        while first_fitting < len(sizes) and sizes[first_fitting] > size * _MOST_WASTE:
            first_fitting += 1
        free = (n for n in range(first_fitting, len(sizes)) if not busy[n] & lifetimes[node])
        if (block := min(free, key=sizes.__getitem__, default=len(sizes))) == len(sizes):
            sizes.append(size)
            busy.append(0)
        busy[block] |= lifetimes[node]
        blocks[node].append(block)
    return blocks | {node: blocks[_first_holder(node, storage)] for node in storage.reuses}, sizes


def _first_holder(node: Node, storage: StoragePlan) -> Node:
    """The temporary whose memory this one takes over in place, or else itself."""
    while node in storage.reuses:
        node = storage.reuses[node]
    return node


def _lifetimes(stages: Sequence[StageMemory], storage: StoragePlan) -> dict[Node, int]:
    """For each temporary that needs a block, the stages in which it holds it, as a bit set."""
    first: dict[Node, int] = {}
    last: dict[Node, int] = {}
    for number, stage in enumerate(stages):
        for node in filter(storage.temporaries.__contains__, [*stage.created, *stage.used]):
            holder = _first_holder(node, storage)
            first.setdefault(holder, number)
            last[holder] = number
    return {node: (2 << last[node]) - (1 << first[node]) for node in first}
