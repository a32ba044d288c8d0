"""The `reference` device: every operation in plain NumPy, one after another. It is the oracle."""

from collections.abc import Sequence

import numpy as np

from gradloom.backends.device import Deferred, Device, DeviceInfo, Executable, Storage
from gradloom.backends.host import free_host_memory, total_host_memory
from gradloom.dtypes import Array, Precision
from gradloom.graph.meaning import evaluate
from gradloom.graph.node import Graph, Node
from gradloom.graph.ops import Op


class HostStorage(Storage):
    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        super().__init__(HOST)
        self.array = array.reshape(-1)


def _array_of(storage: Storage) -> Array:
    assert isinstance(storage, HostStorage)
    return storage.array


class _Interpreter(Executable):
    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes()
        self._outputs = [self._nodes[at] for at in graph.outputs]
        self._updates = [(number, self._nodes[at]) for number, at in graph.updates]
        results = {*self._outputs, *(node for _, node in self._updates)}
        self._last_user = {
            operand: node
            for node in self._nodes
            for operand in node.operands
            if operand not in results
        }

    def run(self, inputs: Sequence[Storage]) -> list[Storage]:
        remaining_inputs = iter(inputs)
        values: dict[Node, Array] = {}
        for node in self._nodes:
            if node.op is Op.INPUT:
                values[node] = _array_of(next(remaining_inputs)).reshape(node.shape)
                continue
            values[node] = evaluate(node, *(values[operand] for operand in node.operands))
            for operand in set(node.operands):
                if self._last_user.get(operand) is node:
                    del values[operand]
        # Arrays are replaced and never written to, so results may share memory with inputs.
        for number, node in self._updates:
            target = inputs[number]
            assert isinstance(target, HostStorage)
            target.array = values[node].reshape(-1)
        return [HostStorage(values[node]) for node in self._outputs]


class ReferenceDevice(Device):
    def __init__(self) -> None:
        description = f"NumPy {np.__version__}; slow, for checking results"
        self.info = DeviceInfo("reference", description, "cpu", total_host_memory())

    def upload(self, array: Array) -> Storage:
        return HostStorage(np.array(array, order="C"))

    def download(self, storage: Storage) -> Array:
        return _array_of(storage).copy()

    def copy(self, storage: Storage) -> Storage:
        return HostStorage(_array_of(storage))

    def prepare(self, graph: Graph, *, replayed: bool, precision: Precision = "f32") -> Executable:
        return _Interpreter(graph)

    def synchronize(self) -> None:
        """Every operation has ended by the time it returns."""

    def free_memory(self) -> int:
        return free_host_memory()


# New tensors wait here until an operation needs them, so building a model starts no device.
HOST = ReferenceDevice()


def move(storage: Storage, device: Device) -> Storage:
    """A copy of `storage` on `device`."""
    if storage.device is device:
        return device.copy(storage)
    if isinstance(storage, Deferred):
        return storage.make(device)
    if isinstance(storage, HostStorage):
        return device.upload(storage.array)
    return device.upload(storage.device.download(storage))
