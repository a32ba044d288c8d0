"""Describes what decides a run's numbers, so that a difference between two runs can be named.

Names are stored in checkpoints, and one that only one side has is not compared: a later release
may add settings, but must not rename one or change how its value is written.
"""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradloom.data.examples import Examples
from gradloom.errors import printable
from gradloom.nn.module import Module
from gradloom.optim import Optimizer
from gradloom.optim.options import Options
from gradloom.optim.schedules import Schedule
from gradloom.tensors.ops.creation import tensor
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import fused
from gradloom.tensors.state import Parameter
from gradloom.train.forms import Source, arrays_at_hand, in_pieces
from gradloom.train.metrics.measures import name_of
from gradloom.train.run import Callback, Run
from gradloom.train.weights import states_of

# From a name for people to a value that JSON can hold.
Settings: TypeAlias = dict[str, Any]

LENGTH = "the length of the run"
SCHEDULE = "the learning-rate schedule"
_DIFFERENCES_SHOWN = 3
# Built-in layers as the first release's checkpoints name them, and as they are named now.
_RENAMED_LAYERS = {
    "CausalSelfAttention": "Attention",
    "GroupedAttention": "Attention",
    "LlamaBlock": "Block",
    "SwiGLU": "MLP",
}


def fixed_settings(run: Run, shuffle: bool) -> Settings:
    """Those that training leaves as they are."""
    settings = _of_data("data", run.data) | _of_data("validation data", run.validation)
    settings |= {"the batch size": run.batch_size, "shuffle": shuffle}
    settings |= {"the precision": run.precision, "the list of results": run.result_names}
    settings |= _of_function("the loss", run.loss) | _of_function("the model", run.model)
    states = states_of(run)
    settings["the number of weight tensors"] = len(states)
    settings |= {f"the shape of {name}": list(state.shape) for name, state in states.items()}
    settings[LENGTH] = (
        f"{run.total_steps} steps" if run.total_steps else f"{run.total_epochs} epochs"
    )
    settings[SCHEDULE] = [
        _sample(group.schedule, (run.total_steps or 1) // run.optimizer.accumulation_steps)
        for group in run.optimizer.param_groups
        if group.schedule is not None
    ]
    return settings


def changing_settings(run: Run, optimizer: Optimizer, callbacks: Sequence[Callback]) -> Settings:
    """Those that a callback may change on the way."""
    settings: Settings = {
        "the optimizer": name_of(optimizer),
        "the list of frozen weights": frozen(run),
    }
    groups = optimizer.param_groups
    settings["the size of the optimizer's groups"] = [len(group.parameters) for group in groups]
    for number, group in enumerate(groups):
        owner = "the optimizer" if len(groups) == 1 else f"the optimizer's group {number}"
        values = {"lr": "a schedule" if group.schedule else group["lr"], **group.settings}
        settings |= _owned(owner, values)
    options = {name: getattr(optimizer, name) for name in Options.__annotations__}
    settings |= _owned("the optimizer", options)
    kept = with_state(callbacks)
    settings["the list of callbacks that keep a state"] = list(kept)
    for name, callback in kept.items():
        settings |= _owned(name, callback._settings())
    return settings


def frozen(run: Run) -> list[str]:
    states = states_of(run).items()
    return [name for name, x in states if isinstance(x, Parameter) and not x.requires_grad]


def with_state(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """By class, with a number for the second of a class and those after it."""
    named: dict[str, Callback] = {}
    for callback in callbacks:
        if type(callback).state_dict is not Callback.state_dict:
            name = type(callback).__name__
            named[f"{name} {len(named) + 1}" if name in named else name] = callback
    return named


def is_same_data(stored: Settings, data: Source) -> bool:
    """Whether a checkpoint with these settings was trained on `data`."""
    return not differences(stored, _of_data("data", data))


def _of_data(role: str, source: Source | None) -> Settings:
    arrays = [] if source is None else list(arrays_at_hand(source).values())
    checksum = 0
    for array in arrays:
        for _, piece in in_pieces(array):
            checksum = zlib.crc32(np.ascontiguousarray(piece).tobytes(), checksum)
    shapes = ", ".join(f"{array.dtype} {list(array.shape)}" for array in arrays[:4])
    fields = vars(source) if isinstance(source, Examples) else {}
    options = {
        name: x for name, x in fields.items() if isinstance(x, int | float) and name[0] != "_"
    }
    return _owned(f"the {role}", options) | {
        f"the shape of the {role}": shapes or ("none" if source is None else "an iterable"),
        f"the checksum of the {role}": f"{checksum:08x}",
    }


def _of_function(role: str, function: Any) -> Settings:
    if isinstance(function, functools.partial):
        return _of_function(role, function.func) | _owned(role, function.keywords)
    settings = {role: name_of(function)}
    for path, module in function.named_modules() if isinstance(function, Module) else ():
        owner = f"layer {path} of {role}" if path else role
        settings |= {owner: name_of(module)} | _owned(owner, module._arguments())
    return settings


def _owned(owner: str, values: Mapping[str, Any]) -> Settings:
    return {f"{name} of {owner}": plain(value) for name, value in values.items()}


def _sample(schedule: Schedule, steps: int) -> list[float]:
    """A schedule is code, so it is known by its rates."""
    rate = fused(lambda step: as_float(schedule(step)))
    return [float(f"{rate(tensor(steps * eighths // 8)).item():.6g}") for eighths in (0, 2, 4, 7)]


def plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return plain(value.item())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if hasattr(value, "__array__"):
        return f"an array with checksum {zlib.crc32(np.asarray(value).tobytes()):08x}"
    return str(value) if hasattr(value, "__fspath__") else name_of(value)


def differences(first: Settings, second: Settings) -> list[str]:
    return [
        name for name in first if name in second and not _is_same(name, first[name], second[name])
    ]


def _is_same(name: str, first: Any, second: Any) -> bool:
    if name == SCHEDULE and np.shape(first) == np.shape(second):
        rounding = 1e-4 * np.max(first, initial=0)  # which differs between devices
        return bool(np.allclose(first, second, rtol=0, atol=rounding))
    if name.startswith("layer ") and _RENAMED_LAYERS.get(str(first)) == second:
        return True
    return bool(first == second) or (first != first and second != second)  # NaN


def describe(names: list[str], first: Settings, second: Settings, wording: str) -> str:
    """`wording` has places for a name and its two values."""

    def short(value: Any) -> str:
        text = printable(value)
        return text if len(text) <= 80 else f"{text[:77]}..."

    shown = [
        wording.format(*map(short, (x, first[x], second[x]))) for x in names[:_DIFFERENCES_SHOWN]
    ]
    more = len(names) - len(shown)
    return "; ".join([*shown, f"and {more} more"] if more else shown)
