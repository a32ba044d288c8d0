"""Winograd's convolution as one fused kernel, for filters that fit a CPU's cache.

compiler/passes/winograd.py has the formula. As separate kernels, its transforms write and read
tensors more than twice as large as the images. Here a task takes a *block* of the images' tiles
through transform, products and inverse transform in its scratch. To keep that small, the second
operand of the products comes one *panel* of channels at a time. A *point* is one of the 6x6
products.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.index import ZERO, Coordinates, Index
from gradloom.kernel.language import Type
from gradloom.kernel.values import Value
from gradloom.schedules.cpu.maps import CACHE_LINE
from gradloom.schedules.cpu.packing import Sheet
from gradloom.schedules.cpu.tiles import (
    UNROLLED_STEPS,
    Tile,
    TileShape,
    choose_tile,
    even_size,
    steps,
)
from gradloom.schedules.problems import ceiling_divide, round_up
from gradloom.schedules.transforms import Constants, transformed

_SIDE = 6
_POINTS = _SIDE * _SIDE
_BLOCK_FLOATS = 64 * 1024  # of transformed tiles, which is half of a small L2 cache
# The tiles in a block. With fewer, loading the filters takes too long.
_FEWEST_TILES, _MOST_TILES = 24, 48
_MOST_PAIRS = 128 * 128  # of a channel in and a channel out
_MOST_CHANNELS = 256
_MOST_PARTS = 16


class Squares(NamedTuple):
    """What each tile reads, and the matrix that takes it to the points."""

    load: Callable[[Index, Index, Index, Index], Value]  # (y, x, tile, channel)
    channels: int
    matrix: Constants


class Convolution(NamedTuple):
    tiles: int
    images: Squares
    outputs: int  # channels
    filters: Callable[[Index, Index, Index, Index], Value]  # (panel, point, channel in, column)
    inverse: Constants
    store: Callable[[Index, Index, Index, Index, Value], None]  # (y, x, tile, channel out, value)


class FilterGradient(NamedTuple):
    """Each of `parts` tasks sums over its own share of the tiles."""

    parts: int
    tiles: int
    gradients: Squares
    images: Squares
    inverse: Constants
    store: Callable[[Coordinates, Value], object]  # at (part, channel out, y, x, channel in)


def can_convolve(capabilities: Capabilities, inputs: int, outputs: int) -> bool:
    if capabilities.has_workgroups or not 0 < inputs * outputs <= _MOST_PAIRS:
        return False
    # The filters' gradient takes the most scratch: its totals, and a block of each operand.
    height, width = choose_tile(capabilities, outputs, inputs)
    rows, panels = round_up(outputs, height) + CACHE_LINE, ceiling_divide(inputs, width)
    floats = _POINTS * (panels * rows * Sheet.stride(width) + _FEWEST_TILES * (rows + width))
    return max(inputs, outputs) <= _MOST_CHANNELS and 4 * floats <= capabilities.group_memory


def register_tile(capabilities: Capabilities, channels: int) -> TileShape:
    """The microkernel's tile for so many channels. Its columns are the width of a panel."""
    return choose_tile(capabilities, _MOST_TILES, channels)


def parts_of_gradient(tiles: int) -> int:
    return min(_MOST_PARTS, ceiling_divide(tiles, 2 * _MOST_TILES))


def _block_size(channels: int, multiple: int) -> int:
    fitting = _BLOCK_FLOATS // (_POINTS * channels)
    return round_up(min(max(fitting, _FEWEST_TILES), _MOST_TILES), multiple)


class _AtPoints:
    """A matrix for each point. They lie side by side, so that a square's elements are close."""

    def __init__(self, builder: Builder, rows: int, columns: int) -> None:
        self._builder = builder
        self._columns = round_up(columns, builder.capabilities.lanes)
        self.sheet = Sheet(builder, rows, _POINTS * self._columns)

    def left(self, point: Index) -> Index:
        return point * self._columns

    def fill(
        self, row: Index, column: Index, squares: Squares, tile: Index, channel: Index
    ) -> None:
        for y, x, value in transformed(
            squares.matrix, lambda y, x: squares.load(y, x, tile, channel)
        ):
            self.sheet.store(row, self.left(y * _SIDE + x) + column, value)

    def inverted(
        self, row: Index, column: Index, inverse: Constants
    ) -> Iterator[tuple[Index, Index, Value]]:
        return transformed(
            inverse, lambda y, x: self.sheet.load(row, self.left(y * _SIDE + x) + column)
        )


def schedule_convolution(builder: Builder, problem: Convolution) -> None:
    """At each point, [tiles, channels in] by [channels in, a panel of channels out]."""
    inputs = problem.images.channels
    shape = height, width = register_tile(builder.capabilities, problem.outputs)
    block = _block_size(inputs, height)
    task, _ = builder.launch(ceiling_divide(problem.tiles, block))
    first = task * block
    images, products = _AtPoints(builder, block, inputs), _AtPoints(builder, block, width)

    for tile in builder.loop(block, first, problem.tiles):
        for channel in builder.vectors(inputs):
            images.fill(tile - first, channel, problem.images, tile, channel)
    strips, share = ceiling_divide(problem.tiles, height), ceiling_divide(block, _POINTS)
    for panel in builder.loop(ceiling_divide(problem.outputs, width)):
        for point in builder.loop(_POINTS):
            with builder.prefetching():
                _prefetch_stores(
                    builder, problem, first + point * share, share, panel * width, width
                )
            for strip in builder.loop(block // height, first // height, strips):
                top, accumulators = strip * height - first, Tile(builder, shape)
                for channel in steps(builder, ZERO, Index(inputs), inputs):
                    accumulators.add_step(
                        images.sheet.down(top, images.left(point) + channel),
                        partial(problem.filters, panel, point, channel),
                    )
                products.sheet.store_tile(top, products.left(point), accumulators)
        for tile in builder.loop(block, first, problem.tiles):
            for channel in builder.vectors(width, panel * width, problem.outputs):
                column = channel - panel * width
                for y, x, value in products.inverted(tile - first, column, problem.inverse):
                    problem.store(y, x, tile, channel, value)


def _prefetch_stores(
    builder: Builder, problem: Convolution, first: Index, count: int, left: Index, width: int
) -> None:
    """The products leave the memory bus idle, so each point prefetches some tiles' results."""
    side, zero = len(problem.inverse), builder.constant(0, Type.FLOAT)
    for tile in builder.loop(count, first, problem.tiles):
        for y, x, offset in itertools.product(
            range(side), range(side), range(0, width, CACHE_LINE)
        ):
            channel = builder.clamp(left + offset, problem.outputs)
            problem.store(Index(y), Index(x), tile, channel, zero)


def schedule_filter_gradient(builder: Builder, problem: FilterGradient) -> None:
    """At each point, [tiles, channels out]ᵀ by [tiles, a panel of channels in]."""
    inputs, outputs = problem.images.channels, problem.gradients.channels
    shape = height, width = choose_tile(builder.capabilities, outputs, inputs)
    panels, rows = ceiling_divide(inputs, width), round_up(outputs, height)
    share = ceiling_divide(problem.tiles, problem.parts)
    blocks = ceiling_divide(share, _block_size(outputs, UNROLLED_STEPS))
    block = even_size(share, blocks, UNROLLED_STEPS)
    part, _ = builder.launch(problem.parts)
    gradients, images = _AtPoints(builder, block, rows), _AtPoints(builder, block, width)
    totals = Sheet(builder, panels * _POINTS * rows, width)  # in the order in which they are used
    totals.clear()

    for number in builder.loop(blocks, part * blocks, ceiling_divide(problem.tiles, block)):
        first = number * block
        for tile in builder.loop(block, first, problem.tiles):
            for channel in builder.vectors(outputs):
                gradients.fill(tile - first, channel, problem.gradients, tile, channel)
        for panel in builder.loop(panels):
            for tile in builder.loop(block, first, problem.tiles):
                for channel in builder.vectors(width, panel * width, inputs):
                    column = channel - panel * width
                    images.fill(tile - first, column, problem.images, tile, channel)
            for point in builder.loop(_POINTS):
                for strip in builder.loop(rows // height):
                    top = (panel * _POINTS + point) * rows + strip * height
                    accumulators = totals.load_tile(top, ZERO, shape)
                    for tile in steps(builder, first, first + block, problem.tiles):
                        row = tile - first
                        accumulators.add_step(
                            gradients.sheet.along(row, gradients.left(point) + strip * height),
                            images.sheet.along(row, images.left(point)),
                        )
                    totals.store_tile(top, ZERO, accumulators)

    def total(panel: Index, output: Index, column: Index, y: Index, x: Index) -> Value:
        return totals.load((panel * _POINTS + y * _SIDE + x) * rows + output, column)

    for panel in builder.loop(panels):
        for output in builder.loop(outputs):
            for channel in builder.vectors(width, panel * width, inputs):
                load = partial(total, panel, output, channel - panel * width)
                for y, x, value in transformed(problem.inverse, load):
                    problem.store((part, output, y, x, channel), value)
