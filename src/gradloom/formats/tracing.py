"""Traces a model into a graph that no device has shaped, and runs nothing."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from gradloom.dtypes import DType, Shape
from gradloom.errors import UsageError
from gradloom.graph import build
from gradloom.graph.node import Graph, capture
from gradloom.graph.scan import without_unused_results
from gradloom.models.tracing import tensors_in
from gradloom.nn.module import Module, evaluating
from gradloom.tensors.context import Trace, deferring
from gradloom.tensors.eager import Data
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor


class Traced(NamedTuple):
    graph: Graph
    sources: list[int | Tensor]  # of the graph's inputs: an argument's number, or what holds it
    returned: Any  # the model's result, in its own nesting, without values
    assigned: list[State]


def trace(model: Callable[..., Any], arguments: Sequence[tuple[Shape, DType]]) -> Traced:
    """The model in eval mode, on arguments of these shapes and types."""
    leaves = [build.leaf(shape, dtype) for shape, dtype in arguments]
    watcher = Trace("f32", is_portable=True)
    with evaluating(model) if isinstance(model, Module) else nullcontext(), deferring(watcher):
        returned = model(*map(Tensor._of, leaves))
        nodes = [result._node for result in tensors_in(returned)]
    graph, inputs = capture(without_unused_results(nodes))
    sources: list[int | Tensor] = []
    for node in inputs:
        if node in leaves:
            sources.append(leaves.index(node))
        elif isinstance(node.attribute, State):
            sources.append(node.attribute)
        elif isinstance(node.attribute, Data):
            sources.append(Tensor._of(node))
        else:
            raise UsageError(
                "The model keeps a tensor from one call to the next, which has no value in a "
                "trace. Make it anew in each call, or keep it in an nn.Buffer."
            )
    return Traced(graph, sources, returned, list(watcher.assigned))
