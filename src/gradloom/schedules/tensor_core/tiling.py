"""Chooses the tile of a tensor-core product, and how far to split its depth."""

import functools
from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.problems import MatmulShape, ceiling_divide, round_up
from gradloom.schedules.tensor_core.engines import words_to_store
from gradloom.schedules.tensor_core.tiles import PANEL, tile_words

THREADS = 256
DEPTH = PANEL  # of one step
_THINNEST = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int  # steps whose tiles are in shared memory, or on their way there
    residency: int
    warp_columns: int | None  # warps side by side; None for warpgroups, which are stacked

    @property
    def stage_words(self) -> int:
        return tile_words(self.rows + self.columns, DEPTH)

    @property
    def words(self) -> int:
        return max(self.stages * self.stage_words, words_to_store(self.rows, self.columns))


WARP_TILINGS = (
    Tiling(128, 128, 3, 2, warp_columns=4),
    Tiling(128, 64, 3, 2, warp_columns=2),
    Tiling(64, 64, 4, 2, warp_columns=2),
)
WARPGROUP_TILINGS = (
    Tiling(128, 256, 4, 1, None),
    Tiling(128, 128, 3, 2, None),
    Tiling(128, 64, 4, 2, None),
    WARP_TILINGS[-1],
)


def is_worthwhile(shape: MatmulShape) -> bool:
    """A thinner product would leave most of each instruction empty."""
    return min(shape.rows, shape.columns, shape.depth) >= _THINNEST


def _cycles(capabilities: Capabilities, shape: MatmulShape, tiling: Tiling) -> float:
    rows, columns = tiling.rows, tiling.columns
    groups = shape.batch * ceiling_divide(shape.rows, rows) * ceiling_divide(shape.columns, columns)
    groups = ceiling_divide(groups, capabilities.processors)
    steps = ceiling_divide(shape.depth, DEPTH)
    rate = 4096 if tiling.warp_columns is None else 2048
    step = rows * columns * DEPTH / rate + 0.5 * (rows + columns)
    ends = 1500 + rows * columns * 0.2
    waves = ceiling_divide(groups, tiling.residency)
    return max(groups * steps * step + waves * ends * (0.5 if groups > waves else 1), steps * 300)


def choose_tiling(capabilities: Capabilities, shape: MatmulShape) -> Tiling:
    tilings = WARPGROUP_TILINGS if capabilities.has_warpgroups else WARP_TILINGS
    usable = [tiling for tiling in tilings if 4 * tiling.words < capabilities.group_memory]
    return min(usable, key=lambda tiling: _cycles(capabilities, shape, tiling))


def part_shape(shape: MatmulShape, depth: int) -> MatmulShape:
    return shape._replace(batch=shape.batch * ceiling_divide(shape.depth, depth), depth=depth)


@functools.lru_cache(256)
def depth_of_one_kernel(capabilities: Capabilities, shape: MatmulShape) -> int:
    def cycles(depth: int) -> float:
        part = part_shape(shape, depth)
        own = _cycles(capabilities, part, choose_tiling(capabilities, part))
        sums = part.batch * part.rows * part.columns / capabilities.processors
        return own if depth == shape.depth else own + 3500 + sums * 0.4

    depths = {round_up(ceiling_divide(shape.depth, count), DEPTH) for count in range(2, 133)}
    return min([shape.depth, *sorted(x for x in depths if x < shape.depth)], key=cycles)
