"""Gives each temporary a block of memory, which it shares with those that live at other times.

This is memory planning by liveness, greedy by size. The largest tensors choose first, so that a
small activation that lives until the backward pass never occupies a block that each layer's large,
short-lived scores could have shared. The blocks are separate buffers rather than one arena, because
WebGPU cannot bind one buffer both for reading and for writing.

Kernels that share a block wait for each other, so a tensor takes a whole one if it can. Otherwise a
device that binds at offsets puts it beside another, in a block that is too large for that one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradloom.compiler.memory.storage import StoragePlan
from gradloom.graph.node import Node
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.plan import Part
from gradloom.schedules.problems import round_up

# Sharing a much larger block would save little, and make unrelated kernels wait for each other.
_MOST_WASTE = 8
_SMALLEST_PART = 2**20  # bytes
_PART_ALIGNMENT = 256  # the most that a driver may ask for


class StageMemory(NamedTuple):
    """The tensors of kernels that may run at the same time."""

    created: list[Node]  # the tensors that need new memory
    used: list[Node]  # all tensors that the kernels read or write


class Memory(NamedTuple):
    sizes: list[int]  # the bytes of each block
    parts: list[Part]
    places: dict[Node, list[int]]  # for each page of each temporary: a block, or after those a part


@dataclass
class _Block:
    size: int
    busy: int = 0  # the stages in which it has a tenant, as a bit set
    tenants: list[tuple[int, int, int]] = field(default_factory=list)  # (start, end, stages)

    def gaps(self, stages: int) -> Iterator[range]:
        """The bytes that no tenant has in any of these stages."""
        start = 0
        for first, end, _ in sorted(x for x in self.tenants if x[2] & stages):
            yield range(start, first)
            start = max(start, end)
        yield range(start, self.size)

    def take(self, start: int, size: int, stages: int) -> None:
        self.busy |= stages
        self.tenants.append((start, round_up(start + size, _PART_ALIGNMENT), stages))


def assign_blocks(
    stages: Sequence[StageMemory],
    storage: StoragePlan,
    capabilities: Capabilities,
) -> Memory:
    lifetimes = _lifetimes(stages, storage)
    requests = []
    for node in lifetimes:
        dtype, _, padded_rows = storage[node]
        size = padded_rows.span(node.size) if padded_rows else node.size
        requests += [
            (n * capabilities.item_size(dtype), node) for n in capabilities.pages(dtype, size)
        ]

    taken: dict[Node, list[Part]] = {node: [] for node in lifetimes}
    blocks: list[_Block] = []  # in descending order of size
    first_fitting = 0
    # A tensor's pages descend in size too, so this stable sort keeps them in their order.
    for size, node in sorted(requests, key=lambda request: -request[0]):
        while first_fitting < len(blocks) and blocks[first_fitting].size > size * _MOST_WASTE:
            first_fitting += 1
        lifetime = lifetimes[node]
        free = (n for n in range(first_fitting, len(blocks)) if not blocks[n].busy & lifetime)
        whole = min(free, key=lambda n: blocks[n].size, default=None)
        part = None if whole is None else Part(whole, 0)
        if part is None and capabilities.binds_at_offsets and size >= _SMALLEST_PART:
            part = _smallest_gap(blocks, size, lifetime)
        if part is None:
            part = Part(len(blocks), 0)
            blocks.append(_Block(size))
        blocks[part.block].take(part.start, size, lifetime)
        taken[node].append(part)

    parts = sorted({x for own in taken.values() for x in own if x.start})
    numbers = {part: len(blocks) + number for number, part in enumerate(parts)}
    places = {node: [numbers.get(x, x.block) for x in own] for node, own in taken.items()}
    places |= {node: places[_first_holder(node, storage)] for node in storage.reuses}
    return Memory([block.size for block in blocks], parts, places)


def _smallest_gap(blocks: Sequence[_Block], size: int, stages: int) -> Part | None:
    fitting = [
        (len(gap), Part(number, gap.start))
        for number, block in enumerate(blocks)
        if block.size >= 2 * size  # its tenants are no smaller than this one
        for gap in block.gaps(stages)
        if len(gap) >= size
    ]
    return min(fitting)[1] if fitting else None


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
