"""Sub-allocates device memory, since a driver may allow only 4,096 allocations, and slow ones."""

import bisect
import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.adapters import MEMORY_BUDGET
from gradloom.backends.vulkan.gpu import Gpu
from gradloom.backends.vulkan.loader import OUT_OF_MEMORY, VulkanError
from gradloom.dtypes import Array

DEVICE_LOCAL, _HOST_VISIBLE, _HOST_COHERENT, HOST_CACHED = 0x1, 0x2, 0x4, 0x8
MAPPABLE = _HOST_VISIBLE | _HOST_COHERENT
_ORDINARY = DEVICE_LOCAL | MAPPABLE | HOST_CACHED  # any other property needs a feature
_USAGE = 0x33  # the source or target of a copy, a uniform buffer, or a storage buffer
_CHUNK_BYTES = 64 * 2**20
_UNIFORM_BYTES = 16
DESCRIPTOR = struct.Struct("=QQQ")  # a VkDescriptorBufferInfo: the buffer, an offset and a size


def memory_types(gpu: Gpu, needed: int, preferred: int = 0) -> list[int]:
    """The types with the `needed` properties: first those with the most that are `preferred`."""
    memory = gpu.adapter.memory_properties()
    flags = [x.flags for x in memory.types[: memory.type_count]]
    usable = [n for n, own in enumerate(flags) if own & needed == needed and not own & ~_ORDINARY]
    return sorted(usable, key=lambda n: (flags[n] ^ (needed | preferred)).bit_count())


class Chunk:
    """One allocation of the driver, with one buffer over all of it."""

    def __init__(self, gpu: Gpu, size: int, types: Sequence[int], families: Sequence[int] = ()):
        """It takes the first of `types` that has room. Queues of several `families` may use it."""
        self._gpu, self.size = gpu, size
        self.gaps = [(0, size)]  # the (start, end) of each free range, in order
        description = vk.BufferCreateInfo(
            size=size,
            usage=_USAGE,
            is_concurrent=len(families) > 1,
            family_count=len(families),
            families=vk.array(ctypes.c_uint32, families),
        )
        self.buffer = gpu.create("Buffer", description)
        try:
            self._memory, memory_type = self._allocate(types)
        except VulkanError:
            gpu.destroy("Buffer", self.buffer)
            raise
        gpu.call("vkBindBufferMemory", gpu.handle, self.buffer, self._memory, 0)
        self.flags: int = memory_type.flags

    def _allocate(self, types: Sequence[int]) -> tuple[int, Any]:
        gpu, needs = self._gpu, vk.MemoryRequirements()
        gpu.run("vkGetBufferMemoryRequirements", gpu.handle, self.buffer, needs)
        properties = gpu.adapter.memory_properties()
        for number in types:
            memory_type = properties.types[number]
            if (
                needs.type_bits >> number & 1
                and needs.size <= properties.heaps[memory_type.heap].size
            ):
                request = vk.MemoryAllocateInfo(size=needs.size, memory_type=number)
                try:
                    memory = gpu.get("vkAllocateMemory", gpu.handle, request, None)
                except VulkanError as error:
                    if error.code not in OUT_OF_MEMORY:
                        raise
                else:
                    return gpu.own("Memory", memory), memory_type
        raise VulkanError("vkAllocateMemory", -2)

    @functools.cached_property
    def bytes(self) -> Array:
        """The chunk as the host sees it, if its type is mappable."""
        address = self._gpu.get("vkMapMemory", self._gpu.handle, self._memory, 0, self.size, 0)
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(address))

    def take(self, size: int) -> int | None:
        """The start of `size` bytes from the first gap that has them."""
        for number, (start, end) in enumerate(self.gaps):
            if start + size <= end:
                self.gaps[number : number + 1] = [(start + size, end)] if start + size < end else []
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        first = last = bisect.bisect(self.gaps, (start, end))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, end)]

    def destroy(self) -> None:
        self._gpu.destroy("Buffer", self.buffer)
        self._gpu.destroy("Memory", self._memory)


class Region:
    """The part of a chunk that holds one block."""

    __slots__ = ("chunk", "descriptors", "size", "start")

    def __init__(self, chunk: Chunk, start: int, size: int) -> None:
        self.chunk, self.start, self.size = chunk, start, size
        # As a storage buffer, and as a uniform one.
        self.descriptors = [DESCRIPTOR.pack(chunk.buffer, start, n) for n in (size, _UNIFORM_BYTES)]

    @property
    def bytes(self) -> Array:
        return self.chunk.bytes[self.start : self.start + self.size]


class Allocator:
    """Sizes are multiples of 256 bytes, which is the most alignment that a driver may ask for."""

    def __init__(self, gpu: Gpu, *, is_unified: bool) -> None:
        """Unified memory is the host's own, so the host can reach all of its blocks."""
        self._gpu, self.is_unified = gpu, is_unified
        self._chunks: list[Chunk] = []
        self._properties = properties = gpu.adapter.memory_properties()
        if is_unified:
            self._types = memory_types(gpu, MAPPABLE, DEVICE_LOCAL | HOST_CACHED)
        else:
            # A card's other local heap is a small window onto the same memory.
            types = memory_types(gpu, DEVICE_LOCAL)
            heap = properties.types[types[0]].heap
            self._types = [number for number in types if properties.types[number].heap == heap]

    def allocate(self, size: int) -> Region | None:
        for chunk in self._chunks:
            if (start := chunk.take(size)) is not None:
                return Region(chunk, start, size)
        # A large block gets a chunk of its own, and so does a small one when memory is short.
        for chunk_size in [_CHUNK_BYTES, size] if size <= _CHUNK_BYTES // 4 else [size]:
            try:
                self._chunks.append(Chunk(self._gpu, chunk_size, self._types))
            except VulkanError as error:
                if error.code not in OUT_OF_MEMORY:
                    raise
            else:
                self._chunks[-1].take(size)
                return Region(self._chunks[-1], 0, size)
        return None

    def release(self, region: Region) -> None:
        """No work that is still running may use the region."""
        chunk = region.chunk
        chunk.give_back(region.start, region.size)
        if chunk.gaps == [(0, chunk.size)]:
            self._chunks.remove(chunk)
            chunk.destroy()

    def spare_bytes(self) -> int:
        """What the driver says is free, or else the heaps less our own chunks; and their gaps."""
        adapter, properties = self._gpu.adapter, self._properties
        heaps = {properties.types[number].heap for number in self._types}
        if MEMORY_BUDGET in adapter.extensions:
            adapter.memory_properties(told := vk.MemoryBudget())
            free = sum(max(0, told.budget[heap] - told.usage[heap]) for heap in heaps)
        else:
            free = sum(properties.heaps[heap].size for heap in heaps)
            free -= sum(chunk.size for chunk in self._chunks)
        return int(free) + sum(end - start for x in self._chunks for start, end in x.gaps)
