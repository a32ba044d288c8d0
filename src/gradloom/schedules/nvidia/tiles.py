"""Swizzled tiles of 16-bit floats in shared memory, and the copies that fill them.

A tile is cut into *panels* 64 columns wide, so that a row of a panel is 128 bytes: all 32 memory
banks. A row is eight *chunks* of 16 bytes, and chunk c of row r is stored at place c xor (r % 8).
With this swizzle the same chunk of eight rows, which is what tensor cores read, lies in different
banks. It is the layout that Hopper's TMA writes and wgmma reads.

The kernel language declares every shared array as float32. A tile only uses that as 32-bit words,
each with the bits of two 16-bit elements, so positions count words. Nothing is widened.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Address, Buffer, Type
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.tile_grid import Source

CHUNK = 8  # elements
PANEL = 64
_CHUNK_WORDS = CHUNK // 2
_ROW_WORDS = PANEL // 2


class Tile(NamedTuple):
    """[outer, k] of an operand, stored in rows along the axis that is contiguous in device memory.

    Those rows run along K in a K-major tile, such as both of `x @ w.T`. They run along the outer
    axis (M or N) in an MN-major one, such as the `w` of `x @ w`.
    """

    builder: Builder
    memory: Buffer
    dtype: DType
    origin: Index
    outer: int
    k: int
    is_mn_major: bool = False

    @property
    def stored_rows(self) -> int:
        return self.k if self.is_mn_major else self.outer

    @property
    def stored_columns(self) -> int:
        return self.outer if self.is_mn_major else self.k

    @property
    def panel_words(self) -> int:
        return self.stored_rows * _ROW_WORDS

    def transposed(self) -> "Tile":
        """The same memory, for a product that sums over its other axis."""
        return self._replace(outer=self.k, k=self.outer, is_mn_major=not self.is_mn_major)

    def corner(self, outer: Index, k: Index) -> Index:
        """The word that has an element before swizzling, as the hardware takes it."""
        row, column = (k, outer) if self.is_mn_major else (outer, k)
        panel, within = divmod(column, PANEL)
        return self.origin + panel * self.panel_words + row * _ROW_WORDS + within // 2

    def place_of_chunk(self, row: Index, column: Index) -> Index:
        """The word of shared memory, after swizzling, where the chunk with this element starts."""
        builder = self.builder
        panel, chunk = divmod(column // CHUNK, PANEL // CHUNK)
        swizzled = builder.index(builder.integer(chunk) ^ builder.integer(row % 8), 0, 7)
        return self.origin + panel * self.panel_words + row * _ROW_WORDS + swizzled * _CHUNK_WORDS

    def chunk(self, row: Index, column: Index) -> Address:
        return self.builder.address(self.memory, self.place_of_chunk(row, column))


def tile_words(outer: int, k: int) -> int:
    return outer * k // 2


# A tile to fill, its source, and the position (outer, k) there of its first element.
_Copy = tuple[Tile, Source, Index, Index]


class _Chunk(NamedTuple):
    """One thread's copy of 16 bytes."""

    tile: Tile
    place: Index  # in shared memory
    source: Source
    at: tuple[Index, Index, Index]  # (batch, outer, k) in the source
    is_inside: list[Index]


def _chunks(thread: Index, copies: Sequence[_Copy]) -> Iterator[_Chunk]:
    for tile, source, outer, k in copies:
        across, threads = tile.stored_columns // CHUNK, tile.builder.routine.threads
        assert tile.stored_rows * across % threads == 0
        for start in range(0, tile.stored_rows * across, threads):
            row, chunk = divmod(thread + start, across)
            column = chunk * CHUNK
            y, x = (outer + column, k + row) if tile.is_mn_major else (outer + row, k + column)
            place, at = tile.place_of_chunk(row, column), (source.batch, y, x)
            yield _Chunk(tile, place, source, at, [below(y, source.outer), below(x, source.k)])


def start_copies(
    builder: Builder, thread: Index, copies: Sequence[_Copy], *conditions: Index
) -> Callable[[], None]:
    """Every thread starts its share of one batch of copies, which is empty unless conditions hold.

    Turing has no cp.async, so there the chunks are loaded into registers, and the function that is
    returned stores them. Call it as late as possible before `finish_copies`. On other cards it does
    nothing.
    """
    if ptx.is_turing(builder.capabilities):
        return _start_through_registers(builder, [*_chunks(thread, copies)], conditions)
    with builder.when(builder.holds(*conditions)):
        for tile, place, source, at, is_inside in _chunks(thread, copies):
            buffer, position, exists = source.operand.locate(*at)
            size = builder.constant(16, Type.INT)
            if any(condition.low < 0 for condition in (*exists, *is_inside)):
                # With a size of 0 nothing is read, so the address may be anything.
                size = builder.holds(*exists, *is_inside).select(16, 0)
            target = builder.address(tile.memory, place)
            ptx.cp_async(target, builder.address(buffer, position), size)
    ptx.cp_async_commit(builder)
    return lambda: None


def _start_through_registers(
    builder: Builder, chunks: Sequence[_Chunk], conditions: Sequence[Index]
) -> Callable[[], None]:
    zeros, loaded = builder.constant(0, Type.INT, _CHUNK_WORDS), []
    for chunk in chunks:
        load = functools.partial(chunk.source.operand.load_chunk, *chunk.at)
        loaded.append(builder.guarded([*conditions, *chunk.is_inside], load, zeros))

    def store() -> None:
        with builder.when(builder.holds(*conditions)):
            for (tile, place, *_), words in zip(chunks, loaded, strict=True):
                builder.store(tile.memory, place + lane(_CHUNK_WORDS), words.bitcast(Type.FLOAT))

    return store


def wait_for_own_copies(builder: Builder, pending: int) -> None:
    if not ptx.is_turing(builder.capabilities):
        ptx.cp_async_wait(builder, pending)


def finish_copies(builder: Builder, pending: int) -> None:
    """Wait until every thread's copies can be multiplied, except its last `pending` batches."""
    wait_for_own_copies(builder, pending)
    if ptx.has_wgmma(builder.capabilities):
        ptx.fence_async_proxy(builder)
    builder.barrier()
