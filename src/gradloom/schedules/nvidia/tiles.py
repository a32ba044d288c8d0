"""Tiles of bfloat16 in shared memory, and how they get there.

A tile is cut into *panels* 64 columns wide, so that a row of a panel is 128 bytes: all 32 memory
banks. A row is eight *pieces* of 16 bytes, and piece p of row r is stored at place p xor (r % 8).
With this swizzle the same piece of eight rows, which is what tensor cores read, lies in different
banks. It is the layout that Hopper's copy engine writes and its products read.

Shared arrays hold floats, so positions in them count words of two bfloat16.
"""

from typing import NamedTuple

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.index import Index
from gradloom.kernel.language import Address, Buffer, Type
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.problems import Factor

PIECE = 8  # elements
PANEL = 64
_PIECE_WORDS = PIECE // 2
_ROW_WORDS = PANEL // 2


class Tile(NamedTuple):
    """Part of a factor. Its columns run along the axis that is contiguous in device memory."""

    builder: Builder
    memory: Buffer
    origin: Index
    outer: int
    depth: int
    is_transposed: bool = False  # columns run along the outer axis, rather than along the depth

    @property
    def rows(self) -> int:
        return self.depth if self.is_transposed else self.outer

    @property
    def columns(self) -> int:
        return self.outer if self.is_transposed else self.depth

    @property
    def panel_words(self) -> int:
        return self.rows * _ROW_WORDS

    def transposed(self) -> "Tile":
        """The same memory, for a product that sums over its other axis."""
        return self._replace(
            outer=self.depth, depth=self.outer, is_transposed=not self.is_transposed
        )

    def corner(self, outer: Index, depth: Index) -> Address:
        """The address of an element before swizzling, as the hardware takes it."""
        row, column = (depth, outer) if self.is_transposed else (outer, depth)
        panel, within = divmod(column, PANEL)
        place = self.origin + panel * self.panel_words + row * _ROW_WORDS + within // 2
        return self.builder.address(self.memory, place)

    def place_of_piece(self, row: Index, column: Index) -> Index:
        builder = self.builder
        panel, piece = divmod(column // PIECE, PANEL // PIECE)
        swizzled = builder.index(builder.integer(piece) ^ builder.integer(row % 8), 0, 7)
        return self.origin + panel * self.panel_words + row * _ROW_WORDS + swizzled * _PIECE_WORDS

    def piece(self, row: Index, column: Index) -> Address:
        return self.builder.address(self.memory, self.place_of_piece(row, column))


def tile_words(outer: int, depth: int) -> int:
    return outer * depth // 2


class Source(NamedTuple):
    """One matrix of a factor. Beyond its extent it is zeros."""

    factor: Factor
    batch: Index
    outer: int
    depth: int


def start_copy(tile: Tile, thread: Index, source: Source, outer: Index, depth: Index) -> None:
    """Every thread starts its share of copying the tile whose corner is at (outer, depth)."""
    builder, across = tile.builder, tile.columns // PIECE
    threads = builder.routine.threads
    assert tile.rows * across % threads == 0
    for start in range(0, tile.rows * across, threads):
        row, piece = divmod(thread + start, across)
        column = piece * PIECE
        at = (outer + column, depth + row) if tile.is_transposed else (outer + row, depth + column)
        buffer, position, conditions = source.factor.locate(source.batch, *at)
        conditions = [*conditions, below(at[0], source.outer), below(at[1], source.depth)]
        size = builder.constant(16, Type.INT)
        if any(condition.low < 0 for condition in conditions):
            # With a size of 0 nothing is read, so the address may be anything.
            size = builder.holds(*conditions).select(16, 0)
        ptx.start_copy(tile.piece(row, column), builder.address(buffer, position), size)


def finish_copies(builder: Builder, groups_left: int) -> None:
    """Wait until all but the latest groups of copies, by any thread, can be multiplied."""
    ptx.wait_for_copies(builder, groups_left)
    if ptx.has_wgmma(builder.capabilities):
        ptx.publish_to_warpgroups(builder)
    builder.barrier()
