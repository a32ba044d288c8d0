"""A caching allocator: keeps freed blocks for the next request, since drivers allocate slowly."""

import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

_SMALLEST_BLOCK = 256
_LARGEST_STEP = 2**20
_MOST_IDLE_BYTES = 256 * 2**20


class Block:
    __slots__ = ("handle", "size")

    def __init__(self, handle: Any, size: int) -> None:
        self.handle = handle  # the driver's own
        self.size = size


class Scratch:
    """A block for temporaries. They are dead between runs, so plans share these."""

    __slots__ = ("__weakref__", "_pool", "block")

    def __init__(self, pool: "Pool", block: Block) -> None:
        self._pool, self.block = pool, block

    def __del__(self) -> None:
        self._pool.returned.append(self.block)


@functools.lru_cache(1024)
def block_size(size: int) -> int:
    """There are eight size classes for each power of two, so similar tensors can share blocks."""
    step = max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - 4, 0))
    step = min(step, _LARGEST_STEP)
    return -(-size // step) * step


class Pool:
    """A device runs its work in order, so a block can be given out again before that work ends."""

    def __init__(self, allocate: Callable[[int], Any], release: Callable[[Any], None]) -> None:
        """`allocate` returns None when memory has run out."""
        self._allocate, self._release = allocate, release
        # Destructors run at any time and on any thread, so they only append here.
        self.returned: deque[Block] = deque()
        self._idle: dict[int, list[Block]] = defaultdict(list)
        # The pool refers to every block. Otherwise the garbage collector could finalise a block's
        # handle together with the storage that has it.
        self._held: set[Block] = set()
        self._scratch: weakref.WeakSet[Scratch] = weakref.WeakSet()
        self.idle_bytes = 0
        self.held_bytes = 0  # idle ones included
        self.peak_bytes = 0  # the most that were ever held

    def take(self, size: int) -> Block | None:
        size = block_size(size)
        self.collect()
        if idle := self._idle.get(size):
            self.idle_bytes -= size
            return idle.pop()
        if self.idle_bytes > _MOST_IDLE_BYTES:
            self.release_idle()
        handle = self._allocate(size)
        if handle is None:
            self.release_idle()
            handle = self._allocate(size)
        if handle is None:
            return None
        self.held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        self._held.add(block := Block(handle, size))
        return block

    def collect(self) -> None:
        while self.returned:
            block = self.returned.popleft()
            self._idle[block.size].append(block)
            self.idle_bytes += block.size

    def release_idle(self) -> None:
        self.collect()
        for blocks in self._idle.values():
            for block in blocks:
                self._release(block.handle)
                self._held.remove(block)
                block.handle = None
        self._idle.clear()
        self.held_bytes -= self.idle_bytes
        self.idle_bytes = 0

    def find_scratch(self, sizes: Sequence[int]) -> list[Scratch | None]:
        """For each size, a distinct scratch block that another plan already holds, if one fits."""
        spare = sorted(self._scratch, key=lambda scratch: scratch.block.size)
        found: list[Scratch | None] = []
        for size in sizes:
            fitting = (at for at, scratch in enumerate(spare) if scratch.block.size >= size)
            at = next(fitting, None)
            is_close = at is not None and spare[at].block.size <= 16 * block_size(size)
            found.append(spare.pop(at) if at is not None and is_close else None)
        return found

    def as_scratch(self, block: Block) -> Scratch:
        scratch = Scratch(self, block)
        self._scratch.add(scratch)
        return scratch
