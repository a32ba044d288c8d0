"""Tiles of 16-bit operands in shared memory, and how they get there.

A tile keeps the order that its operand has in device memory, so threads copy it in *chunks* of 16
bytes, and a transpose is left to the matrix load. Each row is followed by one unused chunk. With
that padding the same chunk of eight rows, which is what a matrix load reads, lies in different
memory banks.

An operand is found chunk by chunk, so it may be the im2col view of a convolution (implicit GEMM).
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from gradloom.kernel.builder import below
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Buffer, Type
from gradloom.kernel.matrices import VECTOR_WORDS, MatrixUnit
from gradloom.kernel.values import Value
from gradloom.schedules.problems import ceiling_divide
from gradloom.schedules.tile_grid import Source

CHUNK = 2 * VECTOR_WORDS  # elements
_BANK_CHUNKS = 8  # that cover all 32 banks


def tile_words(rows: int, columns: int) -> int:
    return rows * (columns + CHUNK) // 2


class Tile(NamedTuple):
    """Part of an operand: `outer` of A's rows or of B's columns, by `k`."""

    unit: MatrixUnit
    memory: Buffer
    origin: Index  # in words
    outer: int
    k: int
    is_k_major: bool = True  # whether its rows run along K

    @property
    def extent(self) -> tuple[int, int]:
        """(rows, columns), as it lies in memory."""
        return (self.outer, self.k) if self.is_k_major else (self.k, self.outer)

    @property
    def end(self) -> Index:
        return self.origin + tile_words(*self.extent)

    @property
    def _stride(self) -> int:
        return tile_words(1, self.extent[1])

    def transposed(self) -> "Tile":
        """The same memory, for a product that sums over its other axis."""
        return self._replace(outer=self.k, k=self.outer, is_k_major=not self.is_k_major)

    def _word(self, row: Index, column: Index) -> Index:
        return self.origin + row * self._stride + column // 2

    def store_chunk(self, row: Index, column: Index, words: Value) -> None:
        self.unit.builder.store(self.memory, self._word(row, column) + lane(VECTOR_WORDS), words)

    def fragment(self, type: Type, outer: Index, k: int) -> Value:
        """The fragment of A or of B whose corner is at (outer, k)."""
        first = self._word(outer, Index(k)) if self.is_k_major else self._word(Index(k), outer)
        is_column_major = self.is_k_major == (type is Type.MATRIX_B)
        address = self.unit.address(
            self.memory, first, self._stride, is_column_major=is_column_major
        )
        return self.unit.load(type, address)


class Copy:
    """One thread's share of copying tiles like `tile`, by way of its registers.

    A loop fetches the next step's tile before it multiplies this one, and so hides the wait for
    device memory (software pipelining).
    """

    def __init__(self, tile: Tile, thread: Index, source: Source) -> None:
        self._builder, self._source = tile.unit.builder, source
        self._is_k_major = tile.is_k_major
        self._zeros = self._builder.constant(0, Type.INT, VECTOR_WORDS)
        self._chunks = [
            (*chunk, self._builder.local(self._zeros)) for chunk in _chunks(thread, *tile.extent)
        ]

    def fetch(self, outer: Index, k: Index) -> None:
        """Start loading the tile whose corner is at (outer, k). Nothing waits for it yet."""
        for is_needed, row, column, register in self._chunks:
            at = (outer + row, k + column) if self._is_k_major else (outer + column, k + row)
            load = functools.partial(self._load, *at)
            conditions = [is_needed, below(at[1], self._source.k)]
            register.set(self._builder.guarded(conditions, load, self._zeros))

    def _load(self, outer: Index, k: Index) -> Value:
        """Past the outer edge it repeats the last row or chunk, which needs no branch."""
        builder, source = self._builder, self._source
        run = 1 if self._is_k_major else CHUNK
        outer = builder.clamp(outer // run, ceiling_divide(source.outer, run)) * run
        return source.operand.load_chunk(source.batch, outer, k)

    def publish(self, tile: Tile) -> None:
        """Store what was fetched. Other threads see it after the next barrier."""
        builder = self._builder
        for is_needed, row, column, register in self._chunks:
            with builder.when(builder.holds(is_needed)):
                tile.store_chunk(row, column, register.get().bitcast(Type.FLOAT))


def _chunks(thread: Index, rows: int, columns: int) -> Iterator[tuple[Index, Index, Index]]:
    """For each of a thread's copies: the condition that it has a chunk, its row, and its column."""
    across = columns // CHUNK
    for first in range(0, rows * across, thread.high + 1):
        row, chunk = divmod(thread + first, across)
        if across in (2, 4):
            # Eight threads store to several short rows at once. Rows that are `across` apart
            # start in banks that are `across` chunks apart, so those do not conflict.
            block, within = divmod(row, _BANK_CHUNKS)
            later, sooner = divmod(within, _BANK_CHUNKS // across)
            row = block * _BANK_CHUNKS + sooner * across + later
        yield below(thread + first, rows * across), row, chunk * CHUNK
