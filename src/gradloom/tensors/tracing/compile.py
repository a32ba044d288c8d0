"""`gl.compile`: trace a function once, then replay it with no Python between kernels."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, overload

from gradloom import settings
from gradloom.backends.choice import current_device
from gradloom.backends.device import Device, Executable
from gradloom.backends.forking import TakingTurns
from gradloom.dtypes import OPERAND_TYPES, Precision
from gradloom.errors import UsageError
from gradloom.graph.node import Graph
from gradloom.tensors.context import context
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.guards import Guards
from gradloom.tensors.tracing.nesting import Structure, first_difference, put_together, take_apart
from gradloom.tensors.tracing.replay import Replay, as_argument, describe_argument

_TRACES_KEPT = 32
# Of those, the ones for earlier values of attributes. Each may hold replaced weights.
_OUTDATED_KEPT = 3
_TRACES_BEFORE_WARNING = 9

# The arguments, the device, and whether history is kept.
_Key: TypeAlias = tuple[Structure, Device, bool]


class _Entry(NamedTuple):
    """A replay, and the calls that it serves for as long as it holds."""

    key: _Key
    replay: Replay
    guards: Guards


class _Traces(TakingTurns):
    """The traces of one function, the most recently used first.

    A replay has one working memory, so threads take turns.
    """

    def __init__(self, function: Callable[..., Any], precision: str) -> None:
        super().__init__()
        self._function, self._precision = function, precision
        self._entries: list[_Entry] = []
        self._last_plain_call: object = None
        self._count = 0

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        device, grad_enabled = current_device(), context.grad_enabled
        # The usual call passes only tensors, like the one before it, and skips the search.
        types = [(x._node.shape, x._node.dtype) for x in arguments if type(x) is Tensor]
        is_plain = len(types) == len(arguments) and not keywords
        plain_call = (types, device, grad_enabled) if is_plain else None
        with self._lock:
            if is_plain and plain_call == self._last_plain_call:
                _, replay, guards = self._entries[0]
                if guards.hold():
                    return replay.run(arguments)
            self._last_plain_call = None
            leaves: list[Any] = []
            structure = take_apart((arguments, keywords), describe_argument, leaves)
            replay = self._find_or_trace((structure, device, grad_enabled), leaves)
            self._last_plain_call = plain_call if replay.guards else None
            return replay.run(leaves)

    def _find_or_trace(self, key: _Key, leaves: list[Any]) -> Replay:
        """The replay for this call, which becomes the first entry if it can serve again."""
        for place, entry in enumerate(self._entries):
            if entry.key == key and entry.guards.hold():
                self._entries.insert(0, self._entries.pop(place))
                return entry.replay
        structure, device, _ = key
        _require_hashable(structure)
        self._count += 1
        if self._count == _TRACES_BEFORE_WARNING:
            self._explain(*key)
        self._make_room()
        precision = precision_on(device, self._precision)
        if self._precision not in (precision, "mixed"):
            _warn_of_f32(device, self._precision)
        prepare = functools.partial(self._executable_for, device, precision)
        replay = Replay(self._function, structure, leaves, device, precision, prepare)
        if replay.guards is not None:
            self._entries.insert(0, _Entry(key, replay, replay.guards))
        return replay

    def _make_room(self) -> None:
        """Drop the least recently used traces, which frees their memory for a new one."""
        outdated = [entry for entry in self._entries if entry.guards.changed]
        dropped = {id(entry) for entry in outdated[_OUTDATED_KEPT:]}
        kept = [entry for entry in self._entries if id(entry) not in dropped]
        self._entries = kept[: _TRACES_KEPT - 1]

    def _executable_for(self, device: Device, precision: Precision, graph: Graph) -> Executable:
        """A replaced weight or layer gives the same graph again, which is not compiled anew."""
        for (_, old_device, _), replay, _ in self._entries:
            if old_device is device and replay.graph == graph:
                return replay.executable
        return device.prepare(graph, replayed=True, precision=precision)

    def _explain(self, structure: Structure, device: Device, grad_enabled: bool) -> None:
        if not self._entries:
            return  # every trace so far has raised
        old_structure, old_device, was_enabled = self._entries[0].key
        (old_positional, old_keywords), (positional, keywords) = old_structure[2], structure[2]
        cause = (
            first_difference(old_positional, positional, "arguments")
            or first_difference(old_keywords, keywords, "keywords")
            or (device is not old_device and "the device changed")
            or (grad_enabled != was_enabled and "gl.no_grad() was entered or left")
            or ((attribute := self._entries[0].guards.changed) and f"{attribute} changed")
            or "a train or eval mode or a frozen parameter changed"
        )
        name = getattr(self._function, "__name__", type(self._function).__name__)
        warnings.warn(
            f"gl.compile has traced {name} {self._count} times, now because {cause}. Each trace "
            "compiles anew: pad inputs to a few shapes, pass integers that change as tensors, and "
            "keep a module's numbers that change in an nn.Buffer.",
            stacklevel=5,
        )


def _require_hashable(structure: Structure) -> None:
    """An unhashable constant may change in place, which no later call would notice."""
    try:
        hash(structure)
    except TypeError as error:
        raise UsageError(
            "A compiled function takes tensors, arrays, numbers and hashable values, in "
            f"tuples, lists and dicts, but got an {error}. Pass its fields instead."
        ) from None


def precision_on(device: Device, asked: str) -> Precision:
    """The precision in which `device` computes when a program asks for `asked`."""
    if asked == "f32":
        return "f32"  # a device may have to time its matrix units before it can list precisions
    if asked == "mixed":
        return device.precisions[0]
    return next((x for x in device.precisions if x == asked), "f32")


@functools.cache
def _warn_of_f32(device: Device, asked: str) -> None:
    """Cached, so that each device says this once."""
    warnings.warn(
        f"{device.info.name} gains nothing from 16 bits, so it computes in f32 instead of {asked}. "
        "precision='mixed' takes what is fastest on any device.",
        stacklevel=5,
    )


@overload
def compile(function: Callable[..., Any], *, precision: str = "f32") -> Callable[..., Any]: ...
@overload
def compile(*, precision: str = "f32") -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def compile(function: Callable[..., Any] | None = None, *, precision: str = "f32") -> Any:
    """Fuse everything that `function` does into one plan, and replay that on each call.

    Tensors, arrays and floats among the arguments are inputs; other arguments, and Python values
    that the function captures, are constants. Parameters and buffers are found by themselves,
    and a change to a module or an optimizer that the function uses traces it again.

    `precision` is "f32" (true float32), "bf16" or "f16" (mixed precision: products and activations
    in that type, with float32 sums and state), or "mixed", which takes the one of those three that
    suits the device best.
    """
    if precision not in (*OPERAND_TYPES, "mixed"):
        raise UsageError(f"precision is 'f32', 'bf16', 'f16' or 'mixed', but got {precision!r}.")
    if function is None:
        return functools.partial(compile, precision=precision)
    if not callable(function):
        raise UsageError(f"gl.compile takes a function, but got {type(function).__name__}.")
    traces = _Traces(function, precision)
    is_off = settings.compilation_off()

    @functools.wraps(function, updated=())
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        if not (is_off or context.deferred):
            return traces.call(arguments, keywords)
        leaves: list[Any] = []
        structure = take_apart((arguments, keywords), describe_argument, leaves)
        positional, named = put_together(structure, map(as_argument, leaves))
        return function(*positional, **named)

    return compiled
