"""The grid of a product: which tile of the result a group computes, and what it loads for it."""

import functools
from typing import NamedTuple

from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Index
from gradloom.schedules.nvidia.tiles import Tile, tile_words
from gradloom.schedules.nvidia.tiling import TILE_K, Tiling
from gradloom.schedules.problems import Matmul
from gradloom.schedules.tile_grid import Place, Source, TileGrid


class Load(NamedTuple):
    """A tile to fill in shared memory, and the position in `source` of its first element."""

    tile: Tile
    source: Source
    outer: Index
    k: Index


class Grid(TileGrid):
    """The tiles of the result, and the ring of stages in shared memory that feeds each of them."""

    def __init__(self, builder: Builder, problem: Matmul, tiling: Tiling) -> None:
        super().__init__(builder, problem, tiling.rows, tiling.columns, TILE_K)
        self.tiling = tiling
        # This must be the routine's first array, because only that one is aligned for the swizzle.
        self.memory = builder.array(tiling.words)

    def tiles(self, stage: Index) -> tuple[Tile, Tile]:
        """The tiles of A and B in one stage of the ring."""
        tiling, problem = self.tiling, self.problem
        first = stage * tiling.stage_words
        second = first + tile_words(tiling.rows, TILE_K)
        sides = ((problem.a, first, tiling.rows), (problem.b, second, tiling.columns))
        tile = functools.partial(Tile, self.builder, self.memory)
        a, b = (
            tile(x.dtype, origin, outer, TILE_K, is_mn_major=not x.is_k_major)
            for x, origin, outer in sides
        )
        return a, b

    def loads(self, place: Place, step: Index, stage: Index) -> tuple[Load, Load]:
        (a, b), (of_a, of_b), k = self.tiles(stage), self.sources(place), self.first_k(place, step)
        return Load(a, of_a, place.first_row, k), Load(b, of_b, place.first_column, k)
