"""Sums a product's left factor over the depth, from the tiles that are in shared memory anyway.

In a weight's gradient, dYᵀ X, those sums are the gradient of the bias. The threads make them while
they would otherwise wait for the tensor cores.
"""

from gradloom.kernel.builder import below
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Type
from gradloom.schedules.nvidia import ptx
from gradloom.schedules.nvidia.product import Place, Product
from gradloom.schedules.nvidia.tiles import PIECE, Tile


class DepthSums:
    """A few neighbouring threads share a piece of eight rows, and take turns along the depth."""

    def __init__(self, product: Product, place: Place, thread: Index) -> None:
        builder, tiling = product.builder, product.tiling
        self._product, self._place = product, place
        self._sharers = tiling.threads * PIECE // tiling.rows
        self._piece, self._sharer = divmod(thread, self._sharers)
        self._sums = builder.local(builder.constant(0, Type.FLOAT, PIECE))
        # The groups side by side all have these rows, so each takes some of the pieces.
        pieces, group = tiling.rows // PIECE, place.first_column // tiling.columns
        summing_group = self._piece * min(product.across, pieces) // pieces
        self._is_own = [group - summing_group, summing_group - group]

    def add(self, tile: Tile) -> None:
        assert tile.is_transposed
        builder = tile.builder
        with builder.when(builder.holds(*self._is_own)):
            sums = self._sums.get()
            for first in range(0, tile.depth, self._sharers):
                place = tile.place_of_piece(self._sharer + first, self._piece * PIECE)
                sums += ptx.unpaired(builder.load(tile.memory, place + lane(PIECE // 2)))
            self._sums.set(sums)

    def store(self) -> None:
        builder, problem, place = self._product.builder, self._product.problem, self._place
        assert problem.store_depth_sum is not None
        sums = self._sums.get()
        for number in range(PIECE):
            total = sums[number]
            for bit in range(self._sharers.bit_length() - 1):
                total += builder.exchange(total, 1 << bit)
            row = place.first_row + self._piece * PIECE + number
            is_stored = [*self._is_own, below(self._sharer, 1), below(row, problem.shape.rows)]
            with builder.when(builder.holds(*is_stored)):
                problem.store_depth_sum(place.result, row, total)
