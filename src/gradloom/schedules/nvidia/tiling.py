"""Chooses the tile of a tensor-core product, and how far to split its depth."""

import functools
from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.nvidia.epilogue import staging_words
from gradloom.schedules.nvidia.mma import WARPGROUP, WARPGROUP_ROWS
from gradloom.schedules.nvidia.ptx import has_wgmma
from gradloom.schedules.nvidia.tiles import CHUNK, PANEL, tile_words
from gradloom.schedules.problems import MatmulShape, ceiling_divide, round_up

TILE_K = PANEL  # of one step
_THINNEST = 16


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int  # steps whose tiles are in shared memory, or on their way there
    blocks_per_sm: int
    warp_columns: int | None = None  # warps side by side; None for warpgroups, which are stacked
    is_warp_specialised: bool = False

    @property
    def threads(self) -> int:
        """Those that multiply."""
        return 256 if self.warp_columns else self.rows // WARPGROUP_ROWS * WARPGROUP

    @property
    def stage_words(self) -> int:
        return tile_words(self.rows + self.columns, TILE_K)

    @property
    def ring_words(self) -> int:
        return self.stages * self.stage_words

    @property
    def words(self) -> int:
        """A group with only one tile stages its sums where its ring was."""
        staging = staging_words(self.rows, self.columns, is_half=self.is_warp_specialised)
        return (
            self.ring_words + staging if self.is_warp_specialised else max(self.ring_words, staging)
        )


WARP_TILINGS = (
    Tiling(128, 128, 3, 2, warp_columns=4),
    Tiling(128, 64, 3, 2, warp_columns=2),
    Tiling(64, 64, 4, 2, warp_columns=2),
)
WARPGROUP_TILINGS = (
    Tiling(128, 256, 4, 1),
    Tiling(192, 192, 4, 1),
    Tiling(128, 192, 5, 1),
    Tiling(128, 128, 3, 2),
    Tiling(128, 64, 4, 2),
    WARP_TILINGS[-1],
)
WARP_SPECIALISED_TILINGS = (Tiling(128, 192, 4, 1, is_warp_specialised=True),)

# A model of one multiprocessor, in cycles, fitted on an H100.
_WARPGROUP_PRODUCTS_A_CYCLE = 1600
_WARP_PRODUCTS_A_CYCLE = 900
_LOADED_ELEMENT = 0.051  # from the cache, while all multiprocessors load
_STEP_LATENCY = 300
_GROUP_LATENCY = 2500
_STORED_ELEMENT = 0.21
_EPILOGUE_HAND_OVER = 1300
_SECOND_KERNEL = 3500
_PARTIAL_SUM = 0.4  # written, and read again


def is_worthwhile(shape: MatmulShape) -> bool:
    """A thinner product would leave most of each instruction empty."""
    return min(shape.rows, shape.columns, shape.k) >= _THINNEST


def last_width(shape: MatmulShape, tiling: Tiling) -> int:
    """The columns that crews multiply in the last tile of a row."""
    return round_up((shape.columns - 1) % tiling.columns + 1, CHUNK)


def _cycles(capabilities: Capabilities, shape: MatmulShape, tiling: Tiling) -> float:
    """How long the busiest multiprocessor takes."""
    rows, columns = tiling.rows, tiling.columns
    down, across = ceiling_divide(shape.rows, rows), ceiling_divide(shape.columns, columns)
    tiles = ceiling_divide(shape.batch * down * across, capabilities.processors)
    steps = ceiling_divide(shape.k, TILE_K)
    rate = _WARP_PRODUCTS_A_CYCLE if tiling.warp_columns else _WARPGROUP_PRODUCTS_A_CYCLE
    width = shape.columns / across if tiles > 1 else min(columns, shape.columns)  # that is loaded
    multiplied = rows * (width if tiling.is_warp_specialised else columns)
    step = TILE_K * max(multiplied / rate, (min(rows, shape.rows) + width) * _LOADED_ELEMENT)
    ends = _GROUP_LATENCY + rows * columns * _STORED_ELEMENT
    if tiling.is_warp_specialised:
        return tiles * (steps * step + _EPILOGUE_HAND_OVER) + ends
    # Groups that share a multiprocessor cover some of each other's start and end.
    exposed = tiles if min(tiles, tiling.blocks_per_sm) == 1 else 0.65 * tiles
    return max(tiles * steps * step, steps * _STEP_LATENCY) + exposed * ends


def ranked_tilings(
    capabilities: Capabilities, shape: MatmulShape, *, may_specialise: bool = False
) -> list[Tiling]:
    """Those that the card has room for, the most promising first."""
    tilings: tuple[Tiling, ...] = WARP_TILINGS
    if has_wgmma(capabilities):
        tilings = WARPGROUP_TILINGS + (WARP_SPECIALISED_TILINGS if may_specialise else ())
    usable = [tiling for tiling in tilings if 4 * tiling.words < capabilities.most_group_memory]
    return sorted(usable, key=lambda tiling: _cycles(capabilities, shape, tiling))


def split_shape(shape: MatmulShape, k: int) -> MatmulShape:
    return shape._replace(batch=shape.batch * ceiling_divide(shape.k, k), k=k)


@functools.lru_cache(256)
def split_k_length(capabilities: Capabilities, shape: MatmulShape) -> int:
    def cycles(k: int) -> float:
        part, is_whole = split_shape(shape, k), k == shape.k
        tiling = ranked_tilings(capabilities, part, may_specialise=is_whole and shape.batch == 1)[0]
        own = _cycles(capabilities, part, tiling)
        sums = part.batch * part.rows * part.columns / capabilities.processors
        return own if is_whole else own + _SECOND_KERNEL + sums * _PARTIAL_SUM

    lengths = {round_up(ceiling_divide(shape.k, count), TILE_K) for count in range(2, 133)}
    return min([shape.k, *sorted(x for x in lengths if x < shape.k)], key=cycles)
