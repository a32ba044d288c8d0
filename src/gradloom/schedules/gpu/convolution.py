"""Direct convolution on a GPU. See schedules/direct_convolution.py for the work on one tile.

Neighbouring threads take adjacent channels, and then adjacent tiles. The cache supplies what those
tiles have in common, so nothing passes through shared memory.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradloom.kernel.builder import Builder, below
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import Index, lane, unflatten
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

Size = tuple[int, int]

# The largest tiles to try. The rows of a wide window are taken in a loop, so a taller tile
# would share no loads.
_TILES = ((4, 4), (2, 8), (1, 8))
_WIDE_TILES = ((1, 14), (1, 8))
_GRADIENT_TILES = ((2, 8), (1, 8))
_EMULATED_TILE = (1, 2)
_MOST_UNROLLED = 160
_MOST_TOTALS = 12  # vectors of a weight's gradient in one thread
_ADJACENT_VECTORS = 8
_THREADS_A_PROCESSOR = 1024
_FEWEST_TILES = 2  # for one thread of a weight's gradient, which must then pass its totals on
_THREADS = 128  # these kernels take many registers, and small groups leave fewer of them unused
_SMALLEST_TEAM = 4


def _tiles(capabilities: Capabilities, shape: DirectShape, sizes: Sequence[Size]) -> Tiles:
    """The largest tiles that give enough threads, if possible with none past an edge."""
    options = [
        tiles_of(shape, *x) for x in ([_EMULATED_TILE] if capabilities.is_emulated else sizes)
    ]
    options = [tiles for tiles in options if tiles.is_exact] or options
    enough = capabilities.processors * _THREADS_A_PROCESSOR * capabilities.lanes
    filling = [tiles for tiles in options if tiles.total * shape.channels >= enough]
    return max(filling, key=lambda tiles: tiles.height * tiles.width, default=options[-1])


def _is_small(capabilities: Capabilities, shape: DirectShape) -> bool:
    return shape.taps * input_chunk(capabilities, shape) <= 9


def _convolution_tiles(capabilities: Capabilities, shape: DirectShape) -> Tiles:
    return _tiles(capabilities, shape, _TILES if _is_small(capabilities, shape) else _WIDE_TILES)


def statistic_rows(capabilities: Capabilities, shape: DirectShape, length: int) -> int | None:
    """A block is the tiles of one team."""
    tiles, (rows, columns) = _convolution_tiles(capabilities, shape), shape.axes
    if not tiles.is_exact or length % (rows.extent * columns.extent):
        return None
    area = tiles.height * tiles.width
    team_size = math.gcd(length // area, min(capabilities.threads, _THREADS) // _ADJACENT_VECTORS)
    return area * team_size if team_size >= _SMALLEST_TEAM else None


def _convolve_with_statistics(builder: Builder, problem: DirectConvolution, tiles: Tiles) -> None:
    statistics, area = problem.statistics, tiles.height * tiles.width
    assert statistics is not None
    threads = min(builder.capabilities.threads, _THREADS)
    lanes = lanes_for(builder.capabilities, tiles.shape.channels)
    team_size, vectors = statistics.rows // area, tiles.shape.channels // lanes
    width, results = threads // team_size, tiles.total // team_size * vectors
    group, thread = builder.launch(ceiling_divide(results, width), threads)
    member, own = thread // width, group * width + thread % width
    block, vector = divmod(builder.clamp(own, results), vectors)
    channel, zeros = vector * lanes + lane(lanes), builder.constant(0, Type.FLOAT, lanes)
    summary = [builder.local(zeros) for _ in range(statistics.length)]
    with builder.when(builder.holds(below(own, results))):
        tile = block * team_size + member
        terms = convolve_tile(builder, problem, tiles, tile, channel, _MOST_UNROLLED)
        for register, value in zip(summary, statistics.summarise(terms), strict=True):
            register.set(value)

    # Shuffles merge what a subgroup has, and the first member of each team merges the rest.
    near = min(max(builder.capabilities.subgroup // width, 1), team_size)
    values = statistics.merge_across([x.get() for x in summary], area, width, near)
    shared = builder.array(statistics.length * threads // near * lanes)

    def place(number: int, part: Index | int) -> Index:
        return ((part * statistics.length + number) * width + thread % width) * lanes + lane(lanes)

    with builder.when(builder.holds(below(member % near, 1))):
        for number, value in enumerate(values):
            builder.store(shared, place(number, member // near), value)
    builder.barrier()
    with builder.when(builder.holds(below(own, results), below(member, 1))):
        parts = [
            [builder.load(shared, place(number, part)) for number in range(statistics.length)]
            for part in range(team_size // near)
        ]
        statistics.store(block, channel, statistics.merge_all(parts, area * near))


def schedule_convolution(builder: Builder, problem: DirectConvolution) -> None:
    shape, capabilities = problem.shape, builder.capabilities
    tiles = _convolution_tiles(capabilities, shape)
    if problem.statistics:
        _convolve_with_statistics(builder, problem, tiles)
        return
    threads, lanes = min(capabilities.threads, _THREADS), lanes_for(capabilities, shape.channels)
    vectors = shape.channels // lanes
    # A group covers few channels and many tiles of an image, since only tiles share loads.
    is_even = vectors % _ADJACENT_VECTORS == 0
    adjacent = math.gcd(vectors, 4 * _ADJACENT_VECTORS) if is_even else vectors
    together = tiles.total // shape.batch if adjacent < vectors else 1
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
        _tiles(capabilities, shape, _GRADIENT_TILES[slices.total > 1 :]),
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
