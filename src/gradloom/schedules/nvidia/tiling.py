"""Chooses the tile size and the split-K of a tensor-core product, from a cost model."""

import functools
from typing import NamedTuple

from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.nvidia.epilogue import epilogue_buffer_words
from gradloom.schedules.nvidia.mma import WARPGROUP, WARPGROUP_ROWS
from gradloom.schedules.nvidia.ptx import has_wgmma, is_turing
from gradloom.schedules.nvidia.tiles import CHUNK, PANEL, tile_words
from gradloom.schedules.problems import MatmulShape, ceiling_divide, round_up
from gradloom.schedules.tile_grid import split_shape

TILE_K = PANEL  # the length of K in one step of the main loop
_THINNEST = 16
_MMA_SYNC_THREADS = 256
_WORD_BYTES = 4
_MOST_PARTS = 132  # of split-K: one for each SM of an H100


class Tiling(NamedTuple):
    """A group computes [rows, columns] of the result: so much of M, and of N."""

    rows: int
    columns: int
    stages: int  # of the pipeline: the steps whose tiles shared memory can hold at once
    blocks_per_sm: int
    # With mma.sync, the number of warps across the tile. None means wgmma, whose warpgroups each
    # take the whole width.
    warp_columns: int | None = None
    is_warp_specialised: bool = False

    @property
    def uses_wgmma(self) -> bool:
        return self.warp_columns is None

    @property
    def threads(self) -> int:
        """The threads that multiply. Warp specialisation adds others."""
        return self.rows // WARPGROUP_ROWS * WARPGROUP if self.uses_wgmma else _MMA_SYNC_THREADS

    @property
    def stage_words(self) -> int:
        return tile_words(self.rows + self.columns, TILE_K)

    @property
    def ring_words(self) -> int:
        return self.stages * self.stage_words

    @property
    def words(self) -> int:
        """The shared memory that a group needs, in 32-bit words.

        Without warp specialisation a group has one tile, so the epilogue buffer reuses the ring.
        """
        buffer = epilogue_buffer_words(self.rows, self.columns, is_half=self.is_warp_specialised)
        return (
            self.ring_words + buffer if self.is_warp_specialised else max(self.ring_words, buffer)
        )


AMPERE_TILINGS = (
    Tiling(128, 128, stages=3, blocks_per_sm=2, warp_columns=4),
    Tiling(128, 64, stages=3, blocks_per_sm=2, warp_columns=2),
    Tiling(64, 64, stages=4, blocks_per_sm=2, warp_columns=2),
)
# Turing has 64 KiB of shared memory, and its loads run only one step ahead, in registers.
TURING_TILINGS = (
    Tiling(128, 64, stages=2, blocks_per_sm=1, warp_columns=2),
    Tiling(64, 64, stages=2, blocks_per_sm=2, warp_columns=2),
)
HOPPER_TILINGS = (
    Tiling(128, 256, stages=4, blocks_per_sm=1),
    Tiling(192, 192, stages=4, blocks_per_sm=1),
    Tiling(128, 192, stages=5, blocks_per_sm=1),
    Tiling(128, 128, stages=3, blocks_per_sm=2),
    Tiling(128, 64, stages=4, blocks_per_sm=2),
    # wgmma's tiles have at least 128 rows here, so a small product fills more SMs with mma.sync.
    Tiling(64, 64, stages=4, blocks_per_sm=2, warp_columns=2),
)
# A thin product with one or two steps is all loads and epilogue, which more groups at once overlap.
SHALLOW_TILING = Tiling(128, 64, stages=2, blocks_per_sm=3)
WARP_SPECIALISED_TILINGS = (
    Tiling(128, 192, stages=4, blocks_per_sm=1, is_warp_specialised=True),
    Tiling(128, 128, stages=4, blocks_per_sm=1, is_warp_specialised=True),
)
_LONGEST_LIGHT_SIDE = 1024  # with N and K up to this, memory and not arithmetic limits a product

# The cost model of one SM. Costs are in cycles, and were fitted on an H100.
_WGMMA_FMAS_A_CYCLE = 1600
_MMA_SYNC_FMAS_A_CYCLE = 900
_LOADED_ELEMENT = 0.051  # from the L2 cache, while all SMs are loading
_STEP_LATENCY = 300
_GROUP_LATENCY = 2500
_STORED_ELEMENT = 0.21
# Groups that share an SM hide some of each other's prologue and epilogue. This much is left.
_EXPOSED_SHARE = 0.65
_EPILOGUE_HAND_OVER = 1300
_SECOND_KERNEL = 3500
_PARTIAL_SUM = 0.4  # one element of a split-K part, written and read again


def is_worthwhile(shape: MatmulShape) -> bool:
    """A thinner product would leave most of each instruction empty."""
    return min(shape.rows, shape.columns, shape.k) >= _THINNEST


def last_width(shape: MatmulShape, tiling: Tiling) -> int:
    """The columns that the warp-specialised kernel multiplies in the last tile of a row."""
    return round_up((shape.columns - 1) % tiling.columns + 1, CHUNK)


def _cycles(capabilities: Capabilities, shape: MatmulShape, tiling: Tiling) -> float:
    """How long the busiest SM takes."""
    rows, columns = tiling.rows, tiling.columns
    down, across = ceiling_divide(shape.rows, rows), ceiling_divide(shape.columns, columns)
    tiles = ceiling_divide(shape.batch * down * across, capabilities.processors)
    steps = ceiling_divide(shape.k, TILE_K)
    rate = _WGMMA_FMAS_A_CYCLE if tiling.uses_wgmma else _MMA_SYNC_FMAS_A_CYCLE
    # `width` is the average number of B's columns that a tile really loads.
    width = shape.columns / across if tiles > 1 else min(columns, shape.columns)
    multiplied = rows * (width if tiling.is_warp_specialised else columns)
    step = TILE_K * max(multiplied / rate, (min(rows, shape.rows) + width) * _LOADED_ELEMENT)
    ends = _GROUP_LATENCY + rows * columns * _STORED_ELEMENT
    if tiling.is_warp_specialised:
        return tiles * (steps * step + _EPILOGUE_HAND_OVER) + ends
    exposed = tiles if min(tiles, tiling.blocks_per_sm) == 1 else _EXPOSED_SHARE * tiles
    return max(tiles * steps * step, steps * _STEP_LATENCY) + exposed * ends


def _specialised_tiling(shape: MatmulShape) -> Tiling:
    """The wider tile loads least for each product.

    But TMA takes as long over the zeros past an edge as over real columns, and epilogue warps whose
    columns are past it have nothing to do. A light product cannot hide either.
    """
    wide, narrow = WARP_SPECIALISED_TILINGS
    is_light = max(shape.columns, shape.k) <= _LONGEST_LIGHT_SIDE
    fits_better = round_up(shape.columns, narrow.columns) < round_up(shape.columns, wide.columns)
    return narrow if is_light and fits_better and shape.rows > 8 * _LONGEST_LIGHT_SIDE else wide


def _fitted(capabilities: Capabilities, tiling: Tiling) -> list[Tiling]:
    """The tiling, or its nearest forms on an SM with too little shared memory for its groups.

    Such an SM holds either fewer groups, or as many with a shorter pipeline.
    """

    def resident(own: Tiling) -> int:
        return capabilities.resident_groups(own.blocks_per_sm, _WORD_BYTES * own.words)

    if resident(tiling) == tiling.blocks_per_sm:
        return [tiling]
    shorter = [tiling._replace(stages=n) for n in range(tiling.stages - 1, 1, -1)]
    fitting = [x for x in shorter if resident(x) == x.blocks_per_sm]
    return [*fitting[:1], tiling._replace(blocks_per_sm=resident(tiling))]


def ranked_tilings(
    capabilities: Capabilities, shape: MatmulShape, *, may_specialise: bool = False
) -> list[Tiling]:
    """The tilings that fit the card's shared memory, in order of their estimated time."""
    tilings: tuple[Tiling, ...] = TURING_TILINGS if is_turing(capabilities) else AMPERE_TILINGS
    if has_wgmma(capabilities):
        tilings = HOPPER_TILINGS + ((_specialised_tiling(shape),) if may_specialise else ())
    fitted = (x for tiling in tilings for x in _fitted(capabilities, tiling))
    usable = [x for x in fitted if _WORD_BYTES * x.words < capabilities.most_group_memory]
    return sorted(usable, key=lambda tiling: _cycles(capabilities, shape, tiling))


@functools.lru_cache(256)
def split_k_length(capabilities: Capabilities, shape: MatmulShape) -> int:
    """The length of K that each group should sum: the whole of K, unless split-K is faster."""

    def cycles(k: int) -> float:
        split, is_whole = split_shape(shape, k), k == shape.k
        may_specialise = is_whole and shape.batch == 1
        tiling = ranked_tilings(capabilities, split, may_specialise=may_specialise)[0]
        own = _cycles(capabilities, split, tiling)
        sums = split.batch * split.rows * split.columns / capabilities.processors
        return own if is_whole else own + _SECOND_KERNEL + sums * _PARTIAL_SUM

    counts = range(2, _MOST_PARTS + 1)
    lengths = {round_up(ceiling_divide(shape.k, count), TILE_K) for count in counts}
    return min([shape.k, *sorted(x for x in lengths if x < shape.k)], key=cycles)
