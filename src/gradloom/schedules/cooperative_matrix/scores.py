"""A subgroup's block of attention scores, on its way from one product to the next.

    accumulators ── shared memory ──> threads ── shared memory, 16-bit ──> operand

In between, each thread has a run of keys for one query, or all the keys for a few. So it knows
their coordinates for masks and dropout, and most of a row's maximum or sum needs no other thread.
"""

import functools
from collections.abc import Callable, Sequence

from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Buffer
from gradloom.kernel.matrices import VECTOR_WORDS, MatrixUnit
from gradloom.kernel.values import Value
from gradloom.schedules.cooperative_matrix.accumulators import Accumulators
from gradloom.schedules.cooperative_matrix.tiles import CHUNK, Tile, tile_words

_FACTOR_STRIDE = 16 + VECTOR_WORDS  # a row of the widest fragment, and its padding


def scores_words(queries: int, keys: int) -> int:
    """Room for the floats, for two 16-bit tiles, or for one tile and a factor for each row."""
    half = tile_words(queries, keys)
    return half + max(half, queries * _FACTOR_STRIDE)


class Scores:
    """[queries, keys] at `origin`. A thread has `count` keys from `first_key` in each of `rows`."""

    def __init__(
        self, unit: MatrixUnit, memory: Buffer, origin: Index, member: Index, extent: Sequence[int]
    ) -> None:
        self._unit, self._builder, self._memory, self._origin = unit, unit.builder, memory, origin
        self._queries, self._keys = extent
        size = unit.builder.capabilities.subgroup
        # Neighbouring threads take neighbouring rows, which the padding puts in different banks.
        self.sharer, row = divmod(member, self._queries)
        self.rows = [row + first for first in range(0, self._queries, size)]
        self._sharers = max(1, size // self._queries)
        self.count = self._keys // self._sharers
        self.first_key = self.sharer * self.count

    def read(self, block: Accumulators) -> list[Value]:
        """The thread's part of a [keys, queries] block, as a vector for each of its queries."""
        builder, stride = self._builder, self._keys + VECTOR_WORDS
        builder.subgroup_barrier()
        block.store(self._memory, self._origin, stride, is_transposed=True)
        builder.subgroup_barrier()

        def run_of(row: Index) -> Value:
            first = self._origin + row * stride + self.first_key + lane(VECTOR_WORDS)
            offsets = range(0, self.count, VECTOR_WORDS)
            vectors = [builder.load(self._memory, first + offset) for offset in offsets]
            return builder.pack([x[n] for x in vectors for n in range(VECTOR_WORDS)])

        return [run_of(row) for row in self.rows]

    def as_operands(self, *matrices: Sequence[Value]) -> list[Tile]:
        """One or two tiles, whose K axis is the keys, from a vector for each row of each."""
        builder, origin, tiles = self._builder, self._origin, []
        builder.subgroup_barrier()
        for matrix in matrices:
            tile = Tile(self._unit, self._memory, origin, self._queries, self._keys)
            for row, run in zip(self.rows, matrix, strict=True):
                for first in range(0, self.count, CHUNK):
                    words = self._unit.as_words(builder.pick([run], range(first, first + CHUNK)))
                    tile.store_chunk(row, self.first_key + first, words)
            tiles.append(tile)
            origin = tile.end
        builder.subgroup_barrier()
        return tiles

    def scale_rows(self, block: Accumulators, factors: Sequence[Value]) -> None:
        """Multiply each query's row of `block` by its factor. The first operand tile survives."""
        builder, vectors = self._builder, self._unit.shape.n // VECTOR_WORDS
        origin = self._origin + tile_words(self._queries, self._keys)
        builder.subgroup_barrier()
        for row, factor in zip(self.rows, factors, strict=True):
            for first in range(0, vectors, self._sharers):
                column = (self.sharer + first) % vectors * VECTOR_WORDS + lane(VECTOR_WORDS)
                builder.store(self._memory, origin + row * _FACTOR_STRIDE + column, factor)
        builder.subgroup_barrier()
        block.scale_rows(self._memory, origin, _FACTOR_STRIDE)

    def across_sharers(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine a scalar of all the threads that have the same row."""
        for bit in range(self._sharers.bit_length() - 1):
            value = combine(value, self._builder.exchange(value, self._queries << bit))
        return value


def folded(run: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes in four chains, which the hardware can overlap."""
    firsts = range(0, run.lanes, VECTOR_WORDS)
    vectors = (run.builder.pick([run], range(first, first + VECTOR_WORDS)) for first in firsts)
    total = functools.reduce(combine, vectors)
    return combine(combine(total[0], total[1]), combine(total[2], total[3]))
