"""Builds the graph of a pure function once, and uses it again wherever the function is applied.

An optimizer applies one formula to every parameter in every step. Copying its nodes into a trace
takes a tenth of the time that its Python does, and an eager step needs no nodes at all.
"""

from collections.abc import Callable, Hashable, Sequence

from gradloom.backends.choice import current_device
from gradloom.graph import build
from gradloom.graph.node import Graph, Node, capture
from gradloom.tensors.context import context, deferring, no_grad
from gradloom.tensors.eager import Data, executable_of, stored
from gradloom.tensors.shortcuts import applied
from gradloom.tensors.tensor import Tensor

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_MOST_KEPT = 512
# Each graph, and for each of its inputs the number of the tensor.
_graphs: dict[Hashable, tuple[Graph, list[int]]] = {}


def _graph_of(function: Function, nodes: Sequence[Node]) -> tuple[Graph, list[int]]:
    leaves = [build.leaf(node.shape, node.dtype) for node in nodes]
    with deferring(None), no_grad():
        results = function([Tensor._of(leaf) for leaf in leaves])
    graph, inputs = capture([result._node for result in results])
    return graph, [leaves.index(node) for node in inputs]


def apply_pure(key: Hashable, function: Function, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """`function(tensors)` without history. `key` stands for all else that the function reads."""
    nodes = [tensor._snapshot()._node for tensor in tensors]
    key = key, *((node.dtype, node.shape) for node in nodes)
    if (found := _graphs.get(key)) is None:
        if len(_graphs) >= _MOST_KEPT:
            _graphs.clear()
        found = _graphs[key] = _graph_of(function, nodes)
    graph, sources = found
    if context.deferred:
        return [*map(Tensor._of, applied(graph, (nodes[at] for at in sources)))]
    device = current_device()
    results = executable_of(device, graph).run([stored(nodes[at]).on(device) for at in sources])
    outputs = (graph.flat_nodes[at] for at in graph.outputs)
    pairs = zip(outputs, results, strict=True)
    return [Tensor._of(build.leaf(x.shape, x.dtype, Data(storage))) for x, storage in pairs]
