"""One trace of a function: how it is compiled, and how it is run again."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.backends.device import Device, Executable, Storage
from gradloom.dtypes import FLOATS, DType, Precision, Shape, as_array, as_dtype
from gradloom.errors import UsageError
from gradloom.graph import build
from gradloom.tensors.autograd.gradients import Unreached, history_of
from gradloom.tensors.eager import Data, require_addressable, stored
from gradloom.tensors.ops.promotion import WeakFloat
from gradloom.tensors.record import as_tensor
from gradloom.tensors.state import Parameter, State
from gradloom.tensors.tensor import Link, Tensor
from gradloom.tensors.tracing.nesting import Structure, put_together
from gradloom.tensors.tracing.recording import Recording, record_function


class Input(NamedTuple):
    """What a trace depends on in an argument that is data."""

    shape: Shape
    dtype: DType
    is_unreached: bool = False
    is_weak: bool = False

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def describe_argument(value: Any) -> Input | None:
    """None for an argument that is a constant of the trace."""
    if isinstance(value, Tensor):
        if isinstance(value, State):
            return None  # it stays itself, so that the function can assign to it
        return Input(value._node.shape, value._node.dtype, isinstance(value, Unreached))
    if isinstance(value, float | np.floating):
        return Input((), DType.FLOAT32, is_weak=type(value) is float)
    if hasattr(value, "__array__") and not isinstance(value, np.generic | type):
        array = value if isinstance(value, np.ndarray) else as_array(value)
        return Input(array.shape, as_dtype(array.dtype))
    return None


def as_argument(leaf: Any) -> Tensor:
    """What the function gets for `leaf` when it is called without a trace of its own."""
    return WeakFloat.like(as_tensor(leaf)) if type(leaf) is float else as_tensor(leaf)


def _placeholder(leaf: Any) -> Tensor:
    described = describe_argument(leaf)
    assert described is not None
    node = build.leaf(described.shape, described.dtype)
    require_addressable(node.shape, node.size)
    if described.is_weak:
        return WeakFloat._of(node)
    return (Unreached if described.is_unreached else Tensor)._of(node)


def _refuse_gradient(gradient: Tensor, result: Tensor) -> Tensor:
    raise UsageError(
        "Gradients do not flow out of a compiled function. Move gl.grad or optimizer.minimize "
        "inside it, or compile the function that calls it."
    )


class _GradientBarrier:
    """Gives results a history that refuses a gradient, which would otherwise silently be zero."""

    def __init__(self, results: list[Tensor], arguments: list[Tensor]) -> None:
        # Tensors are keyed by identity, because == compares their elements.
        history = {id(tensor): tensor for tensor in history_of(results)}
        given = {id(argument) for argument in arguments}
        self._results = [
            number
            for number, result in enumerate(results)
            if result._node.dtype in FLOATS and (result._links or id(result) in given)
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


def record_call(
    function: Callable[..., Any], structure: Structure, leaves: Sequence[Any], precision: Precision
) -> Recording:
    """`structure` is that of (the positional arguments, the keywords)."""

    def call(arguments: list[Tensor]) -> Any:
        positional, keywords = put_together(structure, iter(arguments))
        return function(*positional, **keywords)

    return record_function(call, [_placeholder(leaf) for leaf in leaves], precision)


def resized(leaf: Any, shape: Shape) -> Any:
    """A leaf of the same kind with another shape. It is good only for tracing."""
    described = describe_argument(leaf)
    assert described is not None
    return leaf if shape == described.shape else Tensor._of(build.leaf(shape, described.dtype))


class Replay:
    """One trace of a function, compiled for one device."""

    def __init__(self, recording: Recording, device: Device, executable: Executable) -> None:
        trace, results, sources = recording.trace, recording.results, recording.sources
        self.executable, self.guards = executable, recording.guards
        self._device = device
        self._returned = recording.structure
        self._flags_set = trace.flags_set
        self._overwritten = list(trace.assigned)
        # The graph's inputs: arguments, as (place among the inputs, which leaf), and the tensors
        # and state that the function holds.
        self._arguments = [(place, x) for place, x in enumerate(sources) if isinstance(x, int)]
        self._held = [source for source in sources if isinstance(source, Tensor)]
        self._outputs = [
            (Tensor if type(x) is WeakFloat else type(x), x.shape, x._node.dtype) for x in results
        ]
        # A training step's results have no history, so that keeping its losses keeps no batches.
        trains = any(isinstance(state, Parameter) for state in trace.assigned)
        self._barrier = None if trains else _GradientBarrier(results, recording.arguments)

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
        storages = self.executable.run(self._storages(leaves))
        for flag, value in self._flags_set.items():
            flag.set(value)
        results = [
            kind._of(build.leaf(shape, dtype, Data(storage)))
            for (kind, shape, dtype), storage in zip(self._outputs, storages, strict=True)
        ]
        if self._barrier is not None:
            self._barrier.attach(results, leaves)
        return put_together(self._returned, iter(results))
