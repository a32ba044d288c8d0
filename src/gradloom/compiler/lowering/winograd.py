"""Poses a fused Winograd convolution, or its filters' gradient, as a problem for the CPU."""

from collections.abc import Callable

from gradloom.compiler.lowering.evaluate import Evaluator
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import ZERO, Coordinates, Index
from gradloom.kernel.values import Value
from gradloom.schedules.cpu import winograd as schedule
from gradloom.schedules.transforms import Constants


def lower_winograd(
    builder: Builder, node: Node, loads: Evaluator, finish: Callable[[Coordinates, Value], object]
) -> None:
    """`finish` is the epilogue. It takes coordinates of `node`, and the value there."""
    (first, second), (*matrices, inverse) = node.operands, node.attribute
    tiles = first.shape[2]

    def squares(x: Node, matrix: Constants) -> schedule.Squares:
        return schedule.Squares(lambda *at: loads.value(x, at), x.shape[-1], matrix)

    if node.op is Op.WINOGRAD_FILTER_GRADIENT:
        problem = schedule.FilterGradient(
            node.shape[0],
            tiles,
            squares(first, matrices[0]),
            squares(second, matrices[1]),
            inverse,
            finish,
        )
        schedule.schedule_filter_gradient(builder, problem)
        return
    width = second.shape[-1] // first.shape[-1]

    def load_filters(panel: Index, point: Index, channel: Index, column: Index) -> Value:
        y, x = divmod(point, first.shape[0])
        return loads.value(second, (panel, y, ZERO, x, channel * width + column))

    def store(y: Index, x: Index, tile: Index, channel: Index, value: Value) -> None:
        row, column = divmod(tile, node.shape[2])
        finish((row, y, column, x, channel), value)

    images = squares(first, matrices[0])
    schedule.schedule_convolution(
        builder, schedule.Convolution(tiles, images, node.shape[-1], load_filters, inverse, store)
    )
