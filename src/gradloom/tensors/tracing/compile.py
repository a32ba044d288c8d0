"""`gl.compile`: trace a function once, then replay it with no Python between kernels."""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, overload

from gradloom import settings
from gradloom.backends.choice import current_device
from gradloom.backends.device import Device, Executable
from gradloom.backends.forking import TakingTurns
from gradloom.backends.reference import HOST
from gradloom.dtypes import OPERAND_TYPES, Precision, Shape
from gradloom.errors import UsageError
from gradloom.graph.collector import collector_paused
from gradloom.graph.node import Graph
from gradloom.tensors.context import context
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.guards import Guards
from gradloom.tensors.tracing.nesting import Structure, first_difference, put_together, take_apart
from gradloom.tensors.tracing.recording import Recording
from gradloom.tensors.tracing.replay import (
    Replay,
    as_argument,
    describe_argument,
    record_call,
    resized,
)

if TYPE_CHECKING:
    from gradloom.backends.shared_plans import SharedPlans

_PLANS_KEPT = 32
_TRACES_KEPT = 1024  # those that share a padded plan hold little
# Of those, the ones for earlier values of attributes. Each may hold replaced weights.
_OUTDATED_KEPT = 3
_PLANS_BEFORE_WARNING = 9

# The arguments, the device, and whether history is kept.
_Key: TypeAlias = tuple[Structure, Device, bool]
# From the shapes of a call's tensors, to a function and to shapes that the same plan is to serve.
Partner: TypeAlias = Callable[[list[Shape]], tuple[Callable[..., Any], list[Shape]] | None]


class _Entry(NamedTuple):
    """A replay, and the calls that it serves for as long as it holds."""

    key: _Key
    hashed_key: int
    replay: Replay
    guards: Guards
    graph: Graph | None  # if the replay has a plan of its own

    @property
    def plan(self) -> object:
        """Traces that share a padded plan have an executable each."""
        return getattr(self.replay.executable, "plan", self.replay.executable)


class Traces(TakingTurns):
    """The traces of one function, the most recently used first.

    A replay has one working memory, so threads take turns.
    """

    def __init__(self, function: Callable[..., Any], precision: str, *, pads: bool) -> None:
        super().__init__()
        self.function, self._precision = function, precision
        self.pads = (
            pads  # whether later shapes may share a padded plan: see backends/shared_plans.py
        )
        self.partner: Partner | None = None  # for a caller that knows which other shapes will come
        self.paired_calls = 0  # in an epoch of training
        self.shared_plans: dict[Device, SharedPlans] = {}
        # The shapes of the calls that decided how later ones are padded. A run that resumes sets
        # this to what it was, and those calls are then traced again before the first new one.
        self.history: list[list[Shape]] = []
        self._noted = 0
        self._entries: list[_Entry] = []
        self._last_plain_call: object = None
        self._count = self._unshared = 0  # traces, and those of them with a plan of their own

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        device, grad_enabled = current_device(), context.grad_enabled
        # The usual call passes only tensors, like the one before it, and skips the search.
        types = [(x._node.shape, x._node.dtype) for x in arguments if type(x) is Tensor]
        is_plain = len(types) == len(arguments) and not keywords
        plain_call = (types, device, grad_enabled) if is_plain else None
        with self._lock:
            if is_plain and plain_call == self._last_plain_call:
                _, _, replay, guards, _ = self._entries[0]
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
        entries = self._entries
        if entries and entries[0].key == key and entries[0].guards.hold():
            return entries[0].replay
        hashed_key = _hash_of(key)
        for place, entry in enumerate(entries):
            if entry.hashed_key == hashed_key and entry.key == key and entry.guards.hold():
                entries.insert(0, entries.pop(place))
                return entry.replay
        return self._trace(key, hashed_key, leaves)

    @collector_paused()
    def _trace(self, key: _Key, hashed_key: int, leaves: list[Any]) -> Replay:
        structure, device, _ = key
        self._make_room()
        precision = precision_on(device, self._precision)
        if self._precision not in (precision, "mixed"):
            _warn_of_f32(device, self._precision)
        recording, padded = self._record(structure, leaves, device, precision)
        self._count += 1
        self._unshared += padded is None
        if self._count == _TRACES_KEPT or (not padded and self._unshared == _PLANS_BEFORE_WARNING):
            self._explain(*key)
        replay = Replay(
            recording, device, padded or self._own_plan(device, precision, recording.graph)
        )
        if replay.guards is not None:
            graph = None if padded else recording.graph
            self._entries.insert(0, _Entry(key, hashed_key, replay, replay.guards, graph))
        return replay

    def _record(
        self, structure: Structure, leaves: list[Any], device: Device, precision: Precision
    ) -> tuple[Recording, Executable | None]:
        """The call's trace, and the padded plan that it shares, if any."""
        # It imports the compiler, which `import gradloom` need not wait for.
        from gradloom.backends.shared_plans import SharedPlans

        recording = record_call(self.function, structure, leaves, precision)
        if device is HOST or not (self.pads or self.partner):
            return recording, None
        plans = self.shared_plans.setdefault(device, SharedPlans(device, precision))
        shapes = [describe_argument(leaf).shape for leaf in leaves]  # type: ignore[union-attr]

        def trace_at(function: Callable[..., Any], others: list[Shape]) -> Graph | None:
            try:
                stand_ins = [resized(*pair) for pair in zip(leaves, others, strict=True)]
                return record_call(function, structure, stand_ins, precision).graph
            except Exception:
                return None  # the error belongs to the call that has those shapes

        if self.partner and (partner := self.partner(shapes)):
            padded = plans.paired(
                recording.graph, functools.partial(trace_at, *partner), self.paired_calls
            )
            if padded:
                return recording, padded
        if not self.pads:
            return recording, None
        for earlier in self.history[self._noted :]:
            if graph := trace_at(self.function, earlier):
                plans.note(graph)
        remembered, padded = plans.remembered, plans.padded(recording.graph)
        self.history += [shapes] * (plans.remembered - remembered)
        self._noted = len(self.history)
        return recording, padded

    def _make_room(self) -> None:
        """Drop the least recently used traces, which frees their memory for a new one."""
        outdated = [entry for entry in self._entries if entry.guards.changed]
        dropped = {id(entry) for entry in outdated[_OUTDATED_KEPT:]}
        kept = [entry for entry in self._entries if id(entry) not in dropped][: _TRACES_KEPT - 1]
        plans = set([*dict.fromkeys(entry.plan for entry in kept)][: _PLANS_KEPT - 1])
        self._entries = [entry for entry in kept if entry.plan in plans]

    def _own_plan(self, device: Device, precision: Precision, graph: Graph) -> Executable:
        """A replaced weight or layer gives the same graph again, which is not compiled anew."""
        for entry in self._entries:
            if entry.key[1] is device and entry.graph == graph:
                return entry.replay.executable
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
        name = getattr(self.function, "__name__", type(self.function).__name__)
        warnings.warn(
            f"gl.compile has traced {name} {self._count} times, now because {cause}. That is slow, "
            "so pad inputs to a few shapes, pass integers that change as tensors, and "
            "keep a module's numbers that change in an nn.Buffer.",
            stacklevel=7,
        )


def _hash_of(key: _Key) -> int:
    """An unhashable constant may change in place, which no later call would notice."""
    try:
        return hash(key)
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
        stacklevel=7,
    )


@overload
def compile(
    function: Callable[..., Any], *, precision: str = "f32", pad: bool = True
) -> Callable[..., Any]: ...
@overload
def compile(
    *, precision: str = "f32", pad: bool = True
) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def compile(
    function: Callable[..., Any] | None = None, *, precision: str = "f32", pad: bool = True
) -> Any:
    """Fuse everything that `function` does into one plan, and replay that on each call.

    Tensors, arrays and floats among the arguments are inputs; other arguments, and Python values
    that the function captures, are constants. Parameters and buffers are found by themselves,
    and a change to a module or an optimizer that the function uses traces it again.

    `precision` is "f32" (true float32), "bf16" or "f16" (mixed precision: products and activations
    in that type, with float32 sums and state), or "mixed", which takes the one of those three that
    suits the device best.

    The first shapes get a plan of their own. Later ones share padded plans, whose results differ
    only in rounding. With `pad=False`, every shape gets its own.
    """
    if precision not in (*OPERAND_TYPES, "mixed"):
        raise UsageError(f"precision is 'f32', 'bf16', 'f16' or 'mixed', but got {precision!r}.")
    if function is None:
        return functools.partial(compile, precision=precision, pad=pad)
    if not callable(function):
        raise UsageError(f"gl.compile takes a function, but got {type(function).__name__}.")
    traces = Traces(function, precision, pads=pad)
    is_off = settings.compilation_off()

    @functools.wraps(function, updated=())
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        if not (is_off or context.deferred):
            return traces.call(arguments, keywords)
        leaves: list[Any] = []
        structure = take_apart((arguments, keywords), describe_argument, leaves)
        positional, named = put_together(structure, map(as_argument, leaves))
        return function(*positional, **named)

    vars(compiled)["_traces"] = traces
    return compiled


def traces_of(compiled: Callable[..., Any]) -> Traces | None:
    """None for a function that `compile` did not return."""
    return vars(compiled).get("_traces")


def expect_short_batch(
    compiled: Callable[..., Any], whole: int, short: int, calls: int = 0
) -> None:
    """Let one plan serve the calls whose tensors all have `whole` rows, or all have `short`."""
    if (traces := traces_of(compiled)) is None or short in (0, whole):
        return
    function, others = traces.function, {whole: short, short: whole}

    def partner(shapes: list[Shape]) -> tuple[Callable[..., Any], list[Shape]] | None:
        if not all(shape and shape[0] in others for shape in shapes):
            return None
        return function, [(others[shape[0]], *shape[1:]) for shape in shapes]

    traces.partner, traces.paired_calls = partner, calls


def share_plan(first: Callable[[], Any], second: Callable[[], Any], calls: int = 0) -> None:
    """Let one plan serve two compiled functions that do the same at different lengths."""
    if (one := traces_of(first)) and (other := traces_of(second)):
        functions = one.function, other.function
        one.partner, other.partner = (lambda _: (functions[1], [])), (lambda _: (functions[0], []))
        other.shared_plans = one.shared_plans
        one.pads = other.pads = False
        one.paired_calls = other.paired_calls = calls
