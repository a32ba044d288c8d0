"""Direct convolution on a GPU. See schedules/direct_convolution.py for the work on one tile.

Neighbouring threads take adjacent channels, and then adjacent tiles. The cache supplies what those
tiles have in common, so nothing passes through shared memory.
"""

import math
from typing import NamedTuple

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import lane, unflatten
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.direct_convolution import (
    FilterSlices,
    SliceGradient,
    Tiles,
    convolve_tile,
    input_chunk,
    slices_of,
    tiles_of,
)
from gradloom.schedules.gpu.maps import lanes_for
from gradloom.schedules.gpu.teams import Team
from gradloom.schedules.problems import (
    DirectConvolution,
    DirectShape,
    DirectWeightGradient,
    Reduction,
    ceiling_divide,
    power_of_two_above,
)

_TILE = (2, 4)
_WIDE_TILE = (1, 8)  # for a window whose rows are taken in a loop
_GRADIENT_TILE = (1, 8)
_EMULATED_TILE = (1, 2)
_MOST_UNROLLED = 160
_MOST_TOTALS = 12  # vectors of a weight's gradient in one thread
_ADJACENT_VECTORS = 8
_THREADS_A_PROCESSOR = 512
_FEWEST_TILES = 4  # for one thread of a weight's gradient, which must then pass its totals on
_THREADS = 256


def _tiles(capabilities: Capabilities, shape: DirectShape, largest: tuple[int, int]) -> Tiles:
    return tiles_of(shape, *(_EMULATED_TILE if capabilities.is_emulated else largest))


def schedule_convolution(builder: Builder, problem: DirectConvolution) -> None:
    shape, capabilities = problem.shape, builder.capabilities
    is_small = shape.taps * input_chunk(capabilities, shape) <= 9
    tiles = _tiles(capabilities, shape, _TILE if is_small else _WIDE_TILE)
    threads, lanes = min(capabilities.threads, _THREADS), lanes_for(capabilities, shape.channels)
    vectors = shape.channels // lanes
    adjacent = math.gcd(vectors, 32) if vectors % _ADJACENT_VECTORS == 0 else vectors
    # A group covers few channels and many tiles, since only tiles have loads in common.
    together = math.gcd(tiles.grid[1] * tiles.grid[2], 28 * 7) if adjacent < vectors else 1
    grid = (tiles.total // together, vectors // adjacent, together, adjacent)
    group, thread = builder.launch(ceiling_divide(math.prod(grid), threads), threads)
    own = group * threads + thread
    with builder.when(builder.holds(below(own, math.prod(grid)))):
        run, block, tile, vector = unflatten(builder.assuming(own, math.prod(grid)), grid)
        channel = (block * adjacent + vector) * lanes + lane(lanes)
        convolve_tile(builder, problem, tiles, run * together + tile, channel, _MOST_UNROLLED)


class _GradientLayout(NamedTuple):
    """A group takes `width` pairs of a slice and a vector, and has a team for each of them."""

    tiles: Tiles
    slices: FilterSlices
    lanes: int
    width: int
    team_size: int

    @property
    def vectors(self) -> int:
        return self.tiles.shape.channels // self.lanes


def _gradient_layout(capabilities: Capabilities, shape: DirectShape) -> _GradientLayout:
    slices = slices_of(shape, input_chunk(capabilities, shape), _MOST_TOTALS)
    threads = min(capabilities.threads, _THREADS)
    # The slices of one vector load the same values, so they belong in one group.
    width = min(_ADJACENT_VECTORS * power_of_two_above(slices.total), threads // 4)
    tiles, lanes = (
        _tiles(capabilities, shape, _GRADIENT_TILE),
        lanes_for(capabilities, shape.channels),
    )
    return _GradientLayout(tiles, slices, lanes, width, threads // width)


def gradient_parts(capabilities: Capabilities, shape: DirectShape) -> int:
    layout = _gradient_layout(capabilities, shape)
    a_part = layout.vectors * layout.slices.total * layout.team_size  # threads
    parts = capabilities.processors * _THREADS_A_PROCESSOR // a_part
    # Short sums round less, and keep within a software driver's limit on loops.
    parts = max(parts, ceiling_divide(layout.tiles.total, layout.team_size * 256))
    turns = max(ceiling_divide(layout.tiles.total, layout.team_size * parts), _FEWEST_TILES)
    return ceiling_divide(layout.tiles.total, layout.team_size * turns)


def schedule_weight_gradient(builder: Builder, problem: DirectWeightGradient) -> None:
    layout = _gradient_layout(builder.capabilities, problem.shape)
    tiles, slices, lanes, width, team_size = layout
    adjacent = math.gcd(layout.vectors, _ADJACENT_VECTORS)
    adjacent = adjacent if adjacent >= 4 else layout.vectors
    grid = (problem.parts, layout.vectors // adjacent, slices.total, adjacent)
    results = math.prod(grid)
    group, thread = builder.launch(ceiling_divide(results, width), width * team_size)
    member, own = thread // width, group * width + thread % width
    part, block, number, vector = unflatten(builder.clamp(own, results), grid)
    channel = (block * adjacent + vector) * lanes + lane(lanes)

    gradient = SliceGradient(builder, problem, slices, number, channel)
    turns = ceiling_divide(tiles.total, problem.parts * team_size)
    for turn in builder.loop(turns):
        tile = (part * turns + turn) * team_size + member
        with builder.when(builder.holds(below(tile, tiles.total))):
            gradient.add(tiles, builder.assuming(tile, tiles.total))
    adding = Reduction(builder.constant(0, Type.FLOAT), Value.__add__)
    totals = [total.get() for total in gradient.totals.values()]
    totals = Team(builder, thread, team_size, width).reduce_all([adding] * len(totals), totals)
    with builder.when(builder.holds(below(own, results), below(member, 1))):
        gradient.store(part, totals)
