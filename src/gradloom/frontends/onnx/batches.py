"""Runs a graph that was exported for one batch size on batches of another.

Such a graph may have that size among its constants, as in a Reshape to [1, 197, 768]. With
another batch it could then mix the examples without any error.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import ShapeError
from gradloom.frontends.onnx.graph import Graph
from gradloom.frontends.onnx.operators.control import Tensors, over_steps
from gradloom.frontends.onnx.operators.maps import ELEMENTWISE
from gradloom.tensors.tensor import Tensor

# With the elementwise ones, these are the operators that neither hold a size nor move an axis.
_SIZELESS = ELEMENTWISE | {
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Flatten", "Concat", "Identity", "Cast", "Pad"),
    *("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "ReduceMean", "LRN"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    *("Softmax", "LogSoftmax"),
}
_DRAWING = {"Dropout", "RandomNormal", "RandomNormalLike"}


def exported_batch(graph: Graph) -> int | None:
    """The length of every input's first axis, if the file fixes one."""
    firsts = {(graph.declared[name].shape or ("",))[0] for name in graph.body.inputs}
    first = firsts.pop() if len(firsts) == 1 else None
    return first if isinstance(first, int) else None


def constants_for_any_batch(graph: Graph) -> dict[str, Array] | None:
    """The constants with which the graph takes any batch whole, if there are such."""
    constants, batch = dict(graph.constants), exported_batch(graph)
    others = {x for node in graph.body.nodes if node.operator != "Reshape" for x in node.inputs}
    for node in graph.body.nodes:
        if node.operator in _SIZELESS:
            continue
        if node.operator != "Reshape" or node.inputs[1] in others:
            return None
        # A flattening to [batch, features], as ends a convolutional network.
        shape = graph.constants.get(node.inputs[1], np.empty(0))
        if shape.shape != (2,) or shape[0] not in (batch, -1) or shape[1] < 1:
            return None
        constants[node.inputs[1]] = np.array([-1, shape[1]])
    return constants


def one_by_one(
    graph: Graph, run: Callable[[Tensors], Tensors], inputs: Sequence[Tensor], training: bool
) -> Tensors:
    """For a graph that takes one example."""

    def step(carry: Tensors, items: Tensors) -> tuple[Tensors, Tensors]:
        outputs = run([x[None] for x in items])
        if wrong := [x.shape for x in outputs if x.shape[:1] != (1,)]:
            raise ShapeError(
                f"The file takes one example, and its output of shape {wrong[0]} has no batch axis "
                "to join several along. Pass one example, or export it with a free batch size."
            )
        return carry, [x[0] for x in outputs]

    used = {node.operator for node in graph.body.walk()} - (set() if training else {"Dropout"})
    # A step of gl.scan cannot draw random numbers.
    return over_steps(step, [], list(inputs), unroll=not used.isdisjoint(_DRAWING))[1]
