"""The grid of a product: which tile of the result a group computes, and what it loads for it."""

from typing import NamedTuple

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index
from gradloom.kernel.values import Value
from gradloom.schedules.nvidia.epilogue import Destination
from gradloom.schedules.nvidia.tiles import Source, Tile, tile_words
from gradloom.schedules.nvidia.tiling import TILE_K, Tiling, split_shape
from gradloom.schedules.problems import Matmul, ceiling_divide

# Threadblock rasterisation: in a wide result, consecutive tiles go down so many rows of tiles
# before they move one column across. Tiles that run at the same time then share both operands in
# the L2 cache. One pass across the whole result is a *sweep*.
_RASTER_HEIGHT = 16


class Place(NamedTuple):
    """The position of one tile of the result."""

    result: Index  # which matrix of the batch; under split-K, each part has a batch of its own
    first_row: Index
    first_column: Index


class Load(NamedTuple):
    """A tile to fill in shared memory, and the position in `source` of its first element."""

    tile: Tile
    source: Source
    outer: Index
    k: Index


class Grid:
    """A result of `down` by `across` tiles for each matrix, each of which takes `steps` along K."""

    def __init__(self, builder: Builder, problem: Matmul, tiling: Tiling) -> None:
        self.builder, self.problem, self.tiling = builder, problem, tiling
        # This must be the routine's first array, because only that one is aligned for the swizzle.
        self.memory = builder.array(tiling.words)
        self._split_shape = split_shape(problem.shape, problem.split_k or problem.shape.k)
        self.down = ceiling_divide(problem.shape.rows, tiling.rows)
        self.across = ceiling_divide(problem.shape.columns, tiling.columns)
        self.count = self._split_shape.batch * self.down * self.across
        self.steps = ceiling_divide(self._split_shape.k, TILE_K)

    def place(self, number: Index) -> Place:
        """The position of the tile with this number."""
        builder, down, across = self.builder, self.down, self.across
        result, tile = divmod(number, down * across)
        height = min(down, _RASTER_HEIGHT) if across > _RASTER_HEIGHT else 1
        sweep, within = divmod(tile, height * across)
        column, row = divmod(within, height)
        if last_height := down % height:
            is_last = builder.holds(sweep - down // height)

            def either(last: Index, usual: Index) -> Index:
                chosen = is_last.select(builder.integer(last), builder.integer(usual))
                return builder.index(chosen, 0, usual.high)

            column, row = either(within // last_height, column), either(within % last_height, row)
        first_row = (sweep * height + row) * self.tiling.rows
        return Place(result, first_row, column * self.tiling.columns)

    def tiles(self, stage: Index) -> tuple[Tile, Tile]:
        """The tiles of A and B in one stage of the ring."""
        tiling, problem = self.tiling, self.problem
        first = stage * tiling.stage_words
        second = first + tile_words(tiling.rows, TILE_K)
        sides = ((problem.a, first, tiling.rows), (problem.b, second, tiling.columns))
        a, b = (
            Tile(self.builder, self.memory, origin, outer, TILE_K, not x.is_k_major)
            for x, origin, outer in sides
        )
        return a, b

    def loads(self, place: Place, step: Index, stage: Index) -> tuple[Load, Load]:
        problem, shape, (a, b) = self.problem, self.problem.shape, self.tiles(stage)
        part, batch = divmod(place.result, shape.batch)
        k = part * self._split_shape.k + step * TILE_K
        return (
            Load(a, Source(problem.a, batch, shape.rows, shape.k), place.first_row, k),
            Load(b, Source(problem.b, batch, shape.columns, shape.k), place.first_column, k),
        )

    def destination(self, place: Place) -> Destination:
        def store(row: Index, column: Index, value: Value) -> None:
            self.problem.store(place.result, row, column, value)

        shape = self.problem.shape
        return Destination(place.first_row, place.first_column, shape.rows, shape.columns, store)
