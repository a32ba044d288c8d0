"""Fused column sums: a product also sums its operand A over K, from its tiles in shared memory.

A weight's gradient is dYᵀ X, so A is dYᵀ, and its sums over K are the column sums of dY: the
gradient of the bias. The threads add them up while they would otherwise wait for the tensor cores.
"""

from gradloom.kernel.builder import below
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Type
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.grid import Grid
from gradloom.schedules.nvidia.tiles import CHUNK, Tile
from gradloom.schedules.tile_grid import Place


class ColumnSumsOfA:
    """The sums for one tile's rows of A.

    A few neighbouring threads share each chunk of eight rows, and divide K among themselves.
    """

    def __init__(self, grid: Grid, place: Place, thread: Index) -> None:
        builder, tiling = grid.builder, grid.tiling
        self._grid, self._place = grid, place
        self._sharers = tiling.threads * CHUNK // tiling.rows
        self._chunk, self._sharer = divmod(thread, self._sharers)
        self._sums = builder.local(builder.constant(0, Type.FLOAT, CHUNK))
        # All groups in one row of tiles load these same rows of A, so they divide the chunks among
        # themselves. The two conditions together say that this chunk is this group's.
        chunks, group = tiling.rows // CHUNK, place.first_column // tiling.columns
        summing_group = self._chunk * min(grid.across, chunks) // chunks
        self._is_own = [group - summing_group, summing_group - group]

    def add(self, tile: Tile) -> None:
        assert tile.is_mn_major
        builder = tile.builder
        with builder.when(builder.holds(*self._is_own)):
            sums = self._sums.get()
            for first in range(0, tile.k, self._sharers):
                place = tile.place_of_chunk(self._sharer + first, self._chunk * CHUNK)
                words = builder.load(tile.memory, place + lane(CHUNK // 2))
                sums += ptx.unpaired(words, tile.dtype)
            self._sums.set(sums)

    def store(self) -> None:
        """Add up the shares of the threads that have one chunk, and store each row's sum."""
        builder, problem, place = self._grid.builder, self._grid.problem, self._place
        assert problem.store_column_sum is not None
        sums = self._sums.get()
        for number in range(CHUNK):
            row_sum = sums[number]
            for bit in range(self._sharers.bit_length() - 1):
                row_sum += builder.exchange(row_sum, 1 << bit)
            row = place.first_row + self._chunk * CHUNK + number
            is_stored = [*self._is_own, below(self._sharer, 1), below(row, problem.shape.rows)]
            with builder.when(builder.holds(*is_stored)):
                problem.store_column_sum(place.result, row, row_sum)
