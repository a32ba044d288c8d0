"""Host memory for the `cpu` device, in huge pages where the system gives them on request.

A product walks down the columns of its operands, which in pages of 4 KiB takes a new page at almost
every row. Most tensors are smaller than a huge page, so they are cut from shared *chunks*.
"""

import contextlib
import mmap
from typing import NamedTuple

import numpy as np

from gradloom.dtypes import Array
from gradloom.render.llvm import BUFFER_ALIGNMENT

_HUGE_PAGE = 2 * 2**20
_CHUNK_BYTES = 16 * _HUGE_PAGE  # only what is touched becomes resident
_SMALLEST_SHARED, _LARGEST_SHARED = 2**16, _CHUNK_BYTES // 4
# This gap between tensors puts equal positions in a weight and its optimizer's state into different
# cache sets.
_GAP = 5 * BUFFER_ALIGNMENT
_REQUEST = getattr(mmap, "MADV_HUGEPAGE", None)  # only Linux has it


class Memory(NamedTuple):
    bytes: Array
    address: int
    chunk: mmap.mmap | None = None  # unmapped when the last memory in it has gone
    offset: int = 0  # in the chunk

    def give_back(self) -> None:
        """Free its whole pages now, since other memory may keep the chunk for long."""
        first = self.offset + -self.offset % mmap.PAGESIZE
        length = (self.offset + len(self.bytes) - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if self.chunk is not None and length > 0:
            with contextlib.suppress(OSError):  # the process may have locked its memory
                self.chunk.madvise(mmap.MADV_DONTNEED, first, length)


def _aligned(size: int) -> Memory:
    spare = np.empty(size + BUFFER_ALIGNMENT, np.uint8)
    start = -spare.ctypes.data % BUFFER_ALIGNMENT
    return Memory(spare[start : start + size], spare.ctypes.data + start)


def separate_memory(size: int) -> Memory:
    """Memory that shares no chunk. It raises MemoryError if there is none."""
    if _REQUEST is None or size < _HUGE_PAGE:
        return _aligned(size)
    try:
        chunk = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with contextlib.suppress(OSError):  # a system without huge pages gives ordinary ones
        chunk.madvise(_REQUEST)
    whole = np.frombuffer(chunk, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    return Memory(whole[start : start + size], whole.ctypes.data + start, chunk, start)


class Arena:
    """A bump allocator over chunks. It never uses a place twice, because the pool does that."""

    def __init__(self) -> None:
        self._rest = _aligned(0)

    def take(self, size: int) -> Memory:
        if _REQUEST is None or not _SMALLEST_SHARED <= size <= _LARGEST_SHARED:
            return separate_memory(size)
        if size > len(self._rest.bytes):
            self._rest = separate_memory(_CHUNK_BYTES)
        rest, used = self._rest, size + -size % BUFFER_ALIGNMENT + _GAP
        self._rest = Memory(rest.bytes[used:], rest.address + used, rest.chunk, rest.offset + used)
        return rest._replace(bytes=rest.bytes[:size])
