"""Direct convolution on a CPU. See schedules/direct_convolution.py for the work on one tile."""

from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import Capabilities
from gradloom.schedules.cpu.maps import TASK_ELEMENTS
from gradloom.schedules.direct_convolution import (
    SliceGradient,
    convolve_tile,
    slices_of,
    tiles_of,
)
from gradloom.schedules.problems import (
    DirectConvolution,
    DirectShape,
    DirectWeightGradient,
    ceiling_divide,
)

_TILE = (1, 8)  # eight independent sums hide the latency of a multiply-add
_MOST_UNROLLED = 80
# A part of a weight's gradient is read once for each slice and vector, so it must fit the cache.
_PART_ELEMENTS = 2**16
_FEWEST_TILES = 16


def schedule_convolution(builder: Builder, problem: DirectConvolution) -> None:
    tiles, channels = tiles_of(problem.shape, *_TILE), problem.shape.channels
    a_task = ceiling_divide(TASK_ELEMENTS, tiles.height * tiles.width * channels)
    task, _ = builder.launch(ceiling_divide(tiles.total, a_task))
    for tile in builder.loop(a_task, task * a_task, tiles.total):
        for channel in builder.vectors(channels):
            convolve_tile(builder, problem, tiles, tile, channel, _MOST_UNROLLED)


def gradient_parts(capabilities: Capabilities, shape: DirectShape) -> int:
    tiles = tiles_of(shape, *_TILE)
    a_part = _PART_ELEMENTS // (tiles.height * tiles.width * shape.channels)
    return ceiling_divide(tiles.total, max(a_part, _FEWEST_TILES))


def schedule_weight_gradient(builder: Builder, problem: DirectWeightGradient) -> None:
    shape, capabilities = problem.shape, builder.capabilities
    # Small groups share a vector of the source, so one load then serves several of their channels.
    members = shape.group_inputs if shape.group_outputs < capabilities.lanes else 1
    slices = slices_of(shape, members, capabilities.vector_registers * 3 // 8)
    tiles = tiles_of(shape, *_TILE)
    a_part = ceiling_divide(tiles.total, problem.parts)
    part, _ = builder.launch(problem.parts)
    for channel in builder.vectors(shape.channels):
        for number in builder.loop(slices.total):
            gradient = SliceGradient(builder, problem, slices, number, channel)
            for tile in builder.loop(a_part, part * a_part, tiles.total):
                gradient.add(tiles, tile)
            gradient.store(part, [total.get() for total in gradient.totals.values()])
