"""`gl.compile`: trace a function once, then replay it with no Python between kernels."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import numpy as np

from gradloom import settings
from gradloom.backends.choice import current_device
from gradloom.backends.device import Device, Storage
from gradloom.dtypes import DType, Shape, as_array, as_dtype
from gradloom.errors import UsageError
from gradloom.graph import build
from gradloom.graph.node import Node, capture
from gradloom.tensors.context import Trace, context, deferring
from gradloom.tensors.eager import Data, require_addressable, stored
from gradloom.tensors.gradients import Unreached
from gradloom.tensors.nesting import Structure, first_difference, put_together, take_apart
from gradloom.tensors.record import as_tensor
from gradloom.tensors.state import Parameter, State
from gradloom.tensors.tensor import Tensor

_TRACES_KEPT = 32
_TRACES_BEFORE_WARNING = 9


class _Input(NamedTuple):
    """What a trace depends on in an argument that is data."""

    shape: Shape
    dtype: DType
    is_unreached: bool = False

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def _describe_argument(value: Any) -> _Input | None:
    if isinstance(value, Tensor):
        if isinstance(value, State):
            return None  # it stays itself, so that the function can assign to it
        return _Input(value._node.shape, value._node.dtype, isinstance(value, Unreached))
    if isinstance(value, float):
        return _Input((), DType.FLOAT32)
    if hasattr(value, "__array__") and not isinstance(value, np.integer | np.bool_):
        array = value if isinstance(value, np.ndarray) else as_array(value)
        return _Input(array.shape, as_dtype(array.dtype))
    return None


def _describe_result(value: Any) -> bool | None:
    return True if isinstance(value, Tensor) else None


def _no_gradient_through_replay(gradient: Tensor, result: Tensor) -> Tensor:
    raise UsageError(
        "Gradients do not flow out of a compiled function. Move gl.grad or optimizer.minimize "
        "inside it, or compile the function that calls it."
    )


class _Replay:
    """One trace of a function, compiled for one device."""

    def __init__(
        self, function: Callable[..., Any], structure: Structure, leaves: list[Any], device: Device
    ) -> None:
        trace = Trace()
        arguments = [self._placeholder(leaf) for leaf in leaves]
        results: list[Tensor] = []
        with deferring(trace):
            positional, keywords = put_together(structure, iter(arguments))
            returned = function(*positional, **keywords)
            self._returned = take_apart(returned, _describe_result, results)
            outputs = [as_tensor(result)._node for result in results]
        updates = [(trace.initial[state], value) for state, value in trace.assigned.items()]
        graph, inputs = capture(outputs, updates)

        self._device = device
        self._flags = list(trace.flags.items())
        self._flags_left = [(flag, flag.value) for flag, was in self._flags if flag.value != was]
        self._sources = self._find_sources(inputs, arguments, trace)
        self._outputs = [
            (Unreached if isinstance(result, Unreached) else Tensor, node.shape, node.dtype)
            for result, node in zip(results, outputs, strict=True)
        ]
        # A training step's results have no history. Any other function's must refuse a gradient,
        # which would otherwise be zero without a word.
        trains = any(isinstance(state, Parameter) for state in trace.assigned)
        self._guarded_states = None if trains or not context.recording else list(trace.initial)
        self._executable = device.prepare(graph, replayed=True)

    @staticmethod
    def _placeholder(leaf: Any) -> Tensor:
        described = _describe_argument(leaf)
        assert described is not None
        node = build.leaf(described.shape, described.dtype)
        require_addressable(node.shape, node.size)
        return (Unreached if described.is_unreached else Tensor)._of(node)

    def _find_sources(
        self, inputs: list[Node], arguments: list[Tensor], trace: Trace
    ) -> list[tuple[int | State | Data, bool]]:
        """For each input: an argument's number, a state or a constant, and if it is overwritten."""
        numbers = {argument._node: number for number, argument in enumerate(arguments)}
        sources: list[tuple[int | State | Data, bool]] = []
        for node in inputs:
            origin = node.attribute
            if node in numbers:
                sources.append((numbers[node], False))
            elif isinstance(origin, Data):
                sources.append((origin, False))
            elif isinstance(origin, State) and trace.initial.get(origin) is node:
                sources.append((origin, origin in trace.assigned))
            else:
                raise UsageError(
                    "The function uses a tensor left over from an earlier trace, which has no "
                    "value. Keep values between calls in an nn.Buffer, or return them."
                )
        return sources

    def still_holds(self) -> bool:
        return all(flag.value == value for flag, value in self._flags)

    def _argument_storage(self, leaf: Any) -> Storage:
        if not isinstance(leaf, Tensor):
            return self._device.upload(as_array(leaf))
        return stored(leaf._node).on(self._device)

    def run(self, leaves: list[Any]) -> Any:
        device = self._device
        inputs = []
        for source, is_overwritten in self._sources:
            if isinstance(source, State):
                inputs.append(source._storage(device, to_overwrite=is_overwritten))
            elif isinstance(source, int):
                inputs.append(self._argument_storage(leaves[source]))
            else:
                inputs.append(source.on(device))
        storages = self._executable.run(inputs)
        for flag, value in self._flags_left:
            flag.value = value
        results = [
            kind._of(build.leaf(shape, dtype, Data(storage)))
            for (kind, shape, dtype), storage in zip(self._outputs, storages, strict=True)
        ]
        if self._guarded_states is not None:
            operands = [*self._guarded_states, *(x for x in leaves if isinstance(x, Tensor))]
            links = tuple((operand, _no_gradient_through_replay) for operand in operands)
            for result in results:
                result._links = links if result._node.dtype is DType.FLOAT32 else ()
        return put_together(self._returned, iter(results))


class _Traces:
    """The traces of one function, the most recently used last."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._replays: dict[tuple[Structure, Device, bool], list[_Replay]] = {}
        self._count = 0
        self._lock = threading.RLock()

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        leaves: list[Any] = []
        structure = take_apart((arguments, keywords), _describe_argument, leaves)
        key = (structure, current_device(), context.recording)
        with self._lock:
            try:
                replays = self._replays.pop(key, [])
            except TypeError as error:
                raise UsageError(
                    "A compiled function takes tensors, arrays, numbers and hashable values, in "
                    f"tuples, lists and dicts, but got an {error}. Pass its fields instead."
                ) from None
            try:
                replay = next((replay for replay in replays if replay.still_holds()), None)
                if replay is None:
                    self._explain_if_frequent(structure, bool(replays))
                    replay = _Replay(self._function, structure, leaves, key[1])
                    replays = [replay, *replays[: _TRACES_KEPT - 1]]
            finally:
                if replays:
                    self._replays[key] = replays
            if len(self._replays) > _TRACES_KEPT:
                del self._replays[next(iter(self._replays))]
            return replay.run(leaves)

    def _explain_if_frequent(self, structure: Structure, is_known: bool) -> None:
        self._count += 1
        if self._count != _TRACES_BEFORE_WARNING:
            return
        cause = "a train or eval mode, a frozen parameter or the device changed"
        if self._replays and not is_known:
            (old_positional, old_keywords) = next(reversed(self._replays))[0][2]
            positional, keywords = structure[2]
            cause = (
                first_difference(old_positional, positional, "arguments")
                or first_difference(old_keywords, keywords, "keywords")
                or cause
            )
        name = getattr(self._function, "__name__", type(self._function).__name__)
        warnings.warn(
            f"gl.compile has traced {name} {self._count} times, now because {cause}. Each trace "
            "compiles anew: pad inputs to a few shapes, and pass integers that change as tensors.",
            stacklevel=4,
        )


def check_precision(precision: str) -> None:
    if precision == "bf16":
        warnings.warn("No device has bf16 kernels: computing in f32 instead.", stacklevel=1)
    elif precision != "f32":
        raise UsageError(f"precision is 'f32' or 'bf16', but got {precision!r}.")


@overload
def compile(function: Callable[..., Any], *, precision: str = "f32") -> Callable[..., Any]: ...
@overload
def compile(*, precision: str = "f32") -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def compile(function: Callable[..., Any] | None = None, *, precision: str = "f32") -> Any:
    """Fuse everything that `function` does into one plan, and replay that on each call.

    Tensors, arrays and floats among the arguments are inputs; other arguments, and Python values
    that the function captures, are constants. Parameters and buffers are found by themselves.
    """
    check_precision(precision)
    if function is None:
        return functools.partial(compile, precision=precision)
    if not callable(function):
        raise UsageError(f"gl.compile takes a function, but got {type(function).__name__}.")
    traces = _Traces(function)
    is_off = settings.compilation_off()

    @functools.wraps(function, updated=())
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        if not (is_off or context.deferred):
            return traces.call(arguments, keywords)
        leaves: list[Any] = []
        structure = take_apart((arguments, keywords), _describe_argument, leaves)
        positional, named = put_together(structure, map(as_tensor, leaves))
        return function(*positional, **named)

    return compiled
