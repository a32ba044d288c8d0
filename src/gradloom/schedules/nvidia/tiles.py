"""Swizzled tiles of 16-bit floats in shared memory, and the cp.async copies that fill them.

A tile is cut into *panels* 64 columns wide, so that a row of a panel is 128 bytes: all 32 memory
banks. A row is eight *chunks* of 16 bytes, and chunk c of row r is stored at place c xor (r % 8).
With this swizzle the same chunk of eight rows, which is what tensor cores read, lies in different
banks. It is the layout that Hopper's TMA writes and wgmma reads.

Shared arrays hold float32, so positions in them count words of two elements.
"""

from typing import NamedTuple

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import Index
from gradloom.kernel.language import Address, Buffer, Type
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.tile_grid import Source

CHUNK = 8  # elements
PANEL = 64
_CHUNK_WORDS = CHUNK // 2
_ROW_WORDS = PANEL // 2


class Tile(NamedTuple):
    """A tile of an operand. Its columns run along the axis that is contiguous in device memory."""

    builder: Builder
    memory: Buffer
    origin: Index
    outer: int
    k: int
    is_transposed: bool = False  # MN-major: the columns run along the outer axis, not along K

    @property
    def rows(self) -> int:
        return self.k if self.is_transposed else self.outer

    @property
    def columns(self) -> int:
        return self.outer if self.is_transposed else self.k

    @property
    def panel_words(self) -> int:
        return self.rows * _ROW_WORDS

    def transposed(self) -> "Tile":
        """The same memory, for a product that sums over its other axis."""
        return self._replace(outer=self.k, k=self.outer, is_transposed=not self.is_transposed)

    def corner(self, outer: Index, k: Index) -> Address:
        """The address of an element before swizzling, as the hardware takes it."""
        row, column = (k, outer) if self.is_transposed else (outer, k)
        panel, within = divmod(column, PANEL)
        place = self.origin + panel * self.panel_words + row * _ROW_WORDS + within // 2
        return self.builder.address(self.memory, place)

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


def start_copy(tile: Tile, thread: Index, source: Source, outer: Index, k: Index) -> None:
    """Every thread starts its share of copying the tile whose corner is at (outer, k)."""
    builder, across = tile.builder, tile.columns // CHUNK
    threads = builder.routine.threads
    assert tile.rows * across % threads == 0
    for start in range(0, tile.rows * across, threads):
        row, chunk = divmod(thread + start, across)
        column = chunk * CHUNK
        at = (outer + column, k + row) if tile.is_transposed else (outer + row, k + column)
        buffer, position, conditions = source.operand.locate(source.batch, *at)
        conditions = [*conditions, below(at[0], source.outer), below(at[1], source.k)]
        size = builder.constant(16, Type.INT)
        if any(condition.low < 0 for condition in conditions):
            # With a size of 0 nothing is read, so the address may be anything.
            size = builder.holds(*conditions).select(16, 0)
        ptx.cp_async(tile.chunk(row, column), builder.address(buffer, position), size)


def finish_copies(builder: Builder, pending: int) -> None:
    """Wait until every thread's copies can be multiplied, except its last `pending` batches."""
    ptx.cp_async_wait(builder, pending)
    if ptx.has_wgmma(builder.capabilities):
        ptx.fence_async_proxy(builder)
    builder.barrier()
