"""Runs nodes now. An eager operation is a small graph that is compiled once and looked up after."""

import functools
from collections.abc import Callable, Sequence

from gradloom import settings
from gradloom.backends.choice import current_device
from gradloom.backends.device import Device, Executable, Storage
from gradloom.backends.reference import HOST, move
from gradloom.dtypes import INT32_MAX, Array, Shape, dtype_of
from gradloom.errors import ShapeError, UsageError
from gradloom.graph import build
from gradloom.graph.node import Graph, Node, behind_reshapes, capture
from gradloom.tensors.context import context
from gradloom.tensors.finding_nan import check_results

# Bounded, so that memory levels off when shapes keep changing.
_EXECUTABLES_KEPT = 512


class Data:
    """The origin of an input node whose value is known. It follows the device in use."""

    __slots__ = ("storage",)

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def on(self, device: Device) -> Storage:
        if self.storage.device is not device:
            self.storage = move(self.storage, device)
        return self.storage


def require_addressable(shape: Shape, size: int) -> None:
    if size > INT32_MAX:
        raise ShapeError(
            f"A tensor holds at most {INT32_MAX:,} elements, but shape {shape} has {size:,}. "
            "Work on it in parts, for example with a smaller batch."
        )


def data_node(array: Array) -> Node:
    """A node that holds a copy of `array`, whose type is one of ours."""
    require_addressable(array.shape, array.size)
    return build.leaf(array.shape, dtype_of(array), Data(HOST.upload(array)))


@functools.lru_cache(_EXECUTABLES_KEPT)
def executable_of(device: Device, graph: Graph, shares_plans: bool = False) -> Executable:
    if device is HOST:
        return device.prepare(graph, replayed=False)
    # It imports the compiler, which `import gradloom` need not wait for.
    from gradloom.backends.operations import prepare_operation

    return prepare_operation(device, graph, shares_plans=shares_plans)


def _data_of(node: Node) -> Data | None:
    """The node's elements, if they are already stored in the right order."""
    node = behind_reshapes(node)
    return node.attribute if isinstance(node.attribute, Data) else None


def compute(
    nodes: Sequence[Node],
    name: str | None = None,
    on_run: Callable[[Sequence[Node], Executable, Sequence[Node]], None] | None = None,
    *,
    shares_plans: bool = False,
) -> list[Node]:
    """For each node, an input node that holds its value.

    `name` is for the debug mode. If anything has to run, `on_run` is told of the graph's
    inputs, its executable and its outputs.
    """
    context.effects += 1
    if len(nodes) == 1 and type(nodes[0].attribute) is Data:  # as most assignments are
        return [build.leaf(nodes[0].shape, nodes[0].dtype, nodes[0].attribute)]
    data = {node: _data_of(node) for node in nodes}
    pending = [node for node, known in data.items() if known is None]
    if pending:
        graph, inputs = capture(pending)
        if not all(isinstance(node.attribute, Data) for node in inputs):
            raise UsageError(
                "This tensor has no value: it was made while gl.compile traced a function, or "
                "gl.scan a step, and a trace only records operations. Choose between values with "
                "gl.where(condition, a, b) instead of `if`, return the tensor from the function to "
                "read it, assign it to an nn.Buffer to keep it, or set GRADLOOM_EAGER=1 to debug a "
                "compiled function with real values."
            )
        device = current_device()
        storages = [node.attribute.on(device) for node in inputs]
        results = (executable := executable_of(device, graph, shares_plans)).run(storages)
        if settings.finds_nan():
            check_results(graph, storages, results, name)
        if on_run is not None:
            on_run(inputs, executable, pending)
        data.update(zip(pending, map(Data, results), strict=True))
    return [build.leaf(node.shape, node.dtype, data[node]) for node in nodes]


def stored(node: Node) -> Data:
    """The node's elements, computed now if need be."""
    if isinstance(node.attribute, Data):
        return node.attribute
    data: Data = _data_of(node) or compute([node])[0].attribute
    return data


def download(node: Node) -> Array:
    """A copy of the node's value on the host."""
    context.effects += 1
    storage = stored(node).storage
    return storage.device.download(storage).reshape(node.shape)
