"""Poses a direct convolution, or one of its gradients, as a problem."""

from collections.abc import Callable

from gradloom.compiler.lowering.evaluate import Evaluator
from gradloom.compiler.queries import direct_shape
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.kernel.builder import Builder
from gradloom.kernel.index import Coordinates
from gradloom.kernel.values import Value
from gradloom.schedules import family_for
from gradloom.schedules.problems import DirectConvolution, DirectWeightGradient
from gradloom.schedules.statistics import Statistics


def lower_direct_convolution(
    builder: Builder,
    node: Node,
    loads: Evaluator,
    finish: Callable[[Coordinates, Value], list[Value]],
    statistics: Statistics | None,
) -> None:
    """`finish` is the epilogue. It takes coordinates of `node`, and the value there."""
    schedules, shape = family_for(builder.capabilities).direct, direct_shape(node)

    def loader(x: Node) -> Callable[..., Value]:
        return lambda *at: loads.value(x, at)

    first, second = map(loader, node.operands)
    if node.op is Op.DIRECT_WEIGHT_GRADIENT:
        gradient = DirectWeightGradient(shape, node.shape[0], first, second, finish)
        schedules.weight_gradient(builder, gradient)
    else:
        schedules.convolution(builder, DirectConvolution(shape, first, second, finish, statistics))
