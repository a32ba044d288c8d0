"""One trace of a function: how it is recorded, and how it is run again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.backends.device import Device, Storage
from gradloom.dtypes import DType, Precision, Shape, as_array, as_dtype
from gradloom.errors import UsageError
from gradloom.graph import build
from gradloom.graph.collector import collector_paused
from gradloom.graph.node import Node, capture
from gradloom.tensors.context import Flag, Trace, deferring
from gradloom.tensors.eager import Data, require_addressable, stored
from gradloom.tensors.gradients import Unreached, history_of
from gradloom.tensors.nesting import Structure, put_together, take_apart
from gradloom.tensors.record import as_tensor
from gradloom.tensors.state import Parameter, State
from gradloom.tensors.tensor import Link, Tensor


class Input(NamedTuple):
    """What a trace depends on in an argument that is data."""

    shape: Shape
    dtype: DType
    is_unreached: bool = False

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def describe_argument(value: Any) -> Input | None:
    """None for an argument that is a constant of the trace."""
    if isinstance(value, Tensor):
        if isinstance(value, State):
            return None  # it stays itself, so that the function can assign to it
        return Input(value._node.shape, value._node.dtype, isinstance(value, Unreached))
    if isinstance(value, float | np.floating):
        return Input((), DType.FLOAT32)
    if hasattr(value, "__array__") and not isinstance(value, np.generic | type):
        array = value if isinstance(value, np.ndarray) else as_array(value)
        return Input(array.shape, as_dtype(array.dtype))
    return None


def _describe_result(value: Any) -> bool | None:
    return True if isinstance(value, Tensor) else None


def _placeholder(leaf: Any) -> Tensor:
    described = describe_argument(leaf)
    assert described is not None
    node = build.leaf(described.shape, described.dtype)
    require_addressable(node.shape, node.size)
    return (Unreached if described.is_unreached else Tensor)._of(node)


def _refuse_gradient(gradient: Tensor, result: Tensor) -> Tensor:
    raise UsageError(
        "Gradients do not flow out of a compiled function. Move gl.grad or optimizer.minimize "
        "inside it, or compile the function that calls it."
    )


class _Guard:
    """Gives results a history that refuses a gradient, which would otherwise silently be zero."""

    def __init__(self, results: list[Tensor], arguments: list[Tensor]) -> None:
        # Tensors are keyed by identity, because == compares their elements.
        history = {id(tensor): tensor for tensor in history_of(results)}
        given = {id(argument) for argument in arguments}
        self._results = [
            number
            for number, result in enumerate(results)
            if result._node.dtype is DType.FLOAT32 and (result._links or id(result) in given)
        ]
        self._arguments = [
            number for number, argument in enumerate(arguments) if id(argument) in history
        ]
        # What existed before the trace holds data: parameters, buffers and captured tensors.
        self._captured: tuple[Link, ...] = tuple(
            (tensor, _refuse_gradient)
            for tensor in history.values()
            if isinstance(tensor._node.attribute, Data)
        )

    def attach(self, results: list[Tensor], leaves: Sequence[Any]) -> None:
        links = self._captured
        for number in self._arguments:
            if isinstance(leaves[number], Tensor):
                links += ((leaves[number], _refuse_gradient),)
        for number in self._results:
            results[number]._links = links


class Replay:
    """One trace of a function, compiled for one device."""

    def __init__(
        self,
        function: Callable[..., Any],
        structure: Structure,
        leaves: list[Any],
        device: Device,
        precision: Precision,
    ) -> None:
        trace = Trace(precision)
        arguments = [_placeholder(leaf) for leaf in leaves]
        results: list[Tensor] = []
        with deferring(trace), collector_paused():
            positional, keywords = put_together(structure, iter(arguments))
            returned = function(*positional, **keywords)
            self._returned = take_apart(returned, _describe_result, results)
            results = [as_tensor(result) for result in results]
        updates = [(trace.initial[state], value) for state, value in trace.assigned.items()]
        graph, inputs = capture([result._node for result in results], updates)

        self._device = device
        self._flags_read, self._flags_set = trace.flags_read, trace.flags_set
        self._held_at = -1  # the count of flag changes when the trace was last known to hold
        self._overwritten = list(trace.assigned)
        self._find_sources(inputs, arguments, trace)
        self._outputs = [(type(result), result.shape, result._node.dtype) for result in results]
        # A training step's results have no history, so that keeping its losses keeps no batches.
        trains = any(isinstance(state, Parameter) for state in trace.assigned)
        self._guard = None if trains else _Guard(results, arguments)
        self._executable = device.prepare(graph, replayed=True, precision=precision)

    def _find_sources(self, inputs: list[Node], arguments: list[Tensor], trace: Trace) -> None:
        """Sort the graph's inputs into arguments, and tensors or state that the function holds."""
        numbers = {argument._node: number for number, argument in enumerate(arguments)}
        self._arguments: list[tuple[int, int]] = []  # (place among the inputs, which leaf)
        self._held: list[Tensor] = []
        for place, node in enumerate(inputs):
            origin = node.attribute
            if node in numbers:
                self._arguments.append((place, numbers[node]))
            elif isinstance(origin, Data):
                self._held.append(Tensor._of(node))
            elif isinstance(origin, State) and trace.initial.get(origin) is node:
                self._held.append(origin)
            else:
                raise UsageError(
                    "The function uses a tensor left over from an earlier trace, which has no "
                    "value. Keep values between calls in an nn.Buffer, or return them."
                )

    def still_holds(self) -> bool:
        """Whether every mode that the function looked at is as it was."""
        changes = Flag.changes
        if self._held_at != changes:
            if any(flag.get() != value for flag, value in self._flags_read.items()):
                return False
            self._held_at = changes
        return True

    def _storages(self, leaves: Sequence[Any]) -> list[Storage]:
        # These loops run for each parameter on every step, so their usual path calls nothing.
        device = self._device
        for state in self._overwritten:
            if state._is_shared:
                state._unshare(device)
        storages = [
            storage
            if (storage := tensor._node.attribute.storage).device is device
            else tensor._node.attribute.on(device)
            for tensor in self._held
        ]
        for place, number in self._arguments:
            leaf = leaves[number]
            if isinstance(leaf, Tensor):
                storages.insert(place, stored(leaf._node).on(device))
            else:
                storages.insert(place, device.upload(as_array(leaf)))
        return storages

    def run(self, leaves: Sequence[Any]) -> Any:
        storages = self._executable.run(self._storages(leaves))
        for flag, value in self._flags_set.items():
            flag.set(value)
        results = [
            kind._of(build.leaf(shape, dtype, Data(storage)))
            for (kind, shape, dtype), storage in zip(self._outputs, storages, strict=True)
        ]
        if self._guard is not None:
            self._guard.attach(results, leaves)
        return put_together(self._returned, iter(results))
