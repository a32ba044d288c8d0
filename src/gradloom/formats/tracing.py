"""Traces a model into a graph of plain operations, for export. It runs nothing."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from gradloom.compiler.passes.attention import decompose_attention
from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Graph, capture
from gradloom.graph.scan import without_unused_results
from gradloom.nn.module import Module, evaluating
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.recording import record_function


class Traced(NamedTuple):
    graph: Graph
    sources: list[int | Tensor]  # of the graph's inputs: an argument's number, or what holds it
    returned: Any  # the model's result, in its own nesting, without values
    assigned: list[State]


def trace(
    model: Callable[..., Any], arguments: Sequence[tuple[Shape, DType]], names: Sequence[str] = ()
) -> Traced:
    """The model in eval mode, on arguments of these shapes and types, by `names` if it has any."""
    placeholders = [Tensor._of(build.leaf(shape, dtype)) for shape, dtype in arguments]

    def call(inputs: Sequence[Tensor]) -> Any:
        return model(**dict(zip(names, inputs, strict=True))) if names else model(*inputs)

    with evaluating(model) if isinstance(model, Module) else nullcontext():
        recording = record_function(call, placeholders, "f32")
    recording.attributes.undo(only_traced=True)
    results = without_unused_results([x._node for x in recording.results])
    graph, inputs = capture(decompose_attention(results))
    sources = [recording.source_of(node) for node in inputs]
    return Traced(graph, sources, recording.returned, list(recording.trace.assigned))
