"""An optimizer's state dict: making one, and checking all of one before any of it is loaded."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gradloom.checks import checked_count, checked_number
from gradloom.dtypes import Array, as_array
from gradloom.errors import ShapeError, UsageError
from gradloom.optim.clipping import checked_limit
from gradloom.optim.options import Options
from gradloom.optim.state import GRADIENT_SUM, STEP, SUMMED_FOR, state_dtype, state_shape
from gradloom.tensors.record import TensorLike

if TYPE_CHECKING:
    from gradloom.optim.optimizer import Optimizer


def snapshot(optimizer: "Optimizer") -> dict[str, Any]:
    groups, first = [], 0
    for group in optimizer.param_groups:
        positions = list(range(first, first + len(group.parameters)))
        first += len(positions)
        groups.append({**group, "params": positions, "scheduled": group.schedule is not None})
    return {
        "state": optimizer._state.snapshot(),
        "param_groups": groups,
        "options": {name: getattr(optimizer, name) for name in Options.__annotations__},
        "steps": optimizer._steps_taken.item(),
        "accumulated": optimizer._accumulator.calls.item(),
    }


def restore(optimizer: "Optimizer", state_dict: Mapping[str, Any]) -> None:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
        raise UsageError(
            "An optimizer's state dict has 'state' and 'param_groups', and this one does not. "
            "Pass what optimizer.state_dict() returned."
        )
    saved_groups = state_dict["param_groups"]
    settings = _checked_settings(optimizer, saved_groups)
    state = _checked_state(optimizer, state_dict["state"], settings)
    # PyTorch's has only those two keys: the options stay, and a schedule goes on from its updates.
    options = {
        name: state_dict.get("options", {}).get(name, getattr(optimizer, name))
        for name in Options.__annotations__
    }
    length = checked_count("accumulation_steps", options.pop("accumulation_steps"))
    limits = {name: checked_limit(name, limit) for name, limit in options.items()}
    updates = max((int(values.get(STEP, 0)) for values in state.values()), default=0)
    steps = checked_count("steps", state_dict.get("steps", updates), lowest=0)
    calls = checked_count("accumulated", state_dict.get("accumulated", 0), lowest=0)
    checked_number("accumulated", calls, below=length)

    for group, saved, own in zip(optimizer.param_groups, saved_groups, settings, strict=True):
        group.replace_settings(own)
        if not saved.get("scheduled", group.schedule is not None):
            group["lr"] = saved["lr"]
    for name, limit in limits.items():
        setattr(optimizer, name, limit)
    if length != optimizer.accumulation_steps:
        optimizer._revision.advance()
        optimizer._accumulator.length = length
    optimizer._accumulator.calls.assign(calls)
    optimizer._steps_taken.assign(steps)
    optimizer._state.restore(optimizer.parameters(), state)


def _checked_settings(
    optimizer: "Optimizer", saved_groups: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    sizes = [len(group.parameters) for group in optimizer.param_groups]
    saved_sizes = [len(saved.get("params", ())) for saved in saved_groups]
    if sizes != saved_sizes:
        raise UsageError(
            f"This optimizer has groups of {sizes} parameters, but the state dict has "
            f"{saved_sizes}. Build it with the same parameters, in the same order."
        )
    settings = []
    for group, saved in zip(optimizer.param_groups, saved_groups, strict=True):
        if missing := [name for name in group if name not in saved]:
            raise UsageError(
                f"The state dict has no {', '.join(missing)}, so it is not from "
                f"{type(optimizer).__name__}. Load it into the kind of optimizer that made it."
            )
        if saved.get("scheduled") and group.schedule is None:
            raise UsageError(
                "The state dict is from an optimizer with a schedule, which it cannot hold. "
                "Build this optimizer with the same lr=schedule, then load it."
            )
        checked_number("lr", saved["lr"])
        settings.append({name: saved[name] for name in group.settings})
        optimizer.check_settings(settings[-1])
    return settings


def _checked_state(
    optimizer: "Optimizer",
    saved: Mapping[int, Mapping[str, TensorLike]],
    settings: list[dict[str, Any]],
) -> dict[int, dict[str, Array]]:
    needs = [
        (parameter, optimizer.state_names(group_settings))
        for group, group_settings in zip(optimizer.param_groups, settings, strict=True)
        for parameter in group.parameters
    ]
    state: dict[int, dict[str, Array]] = {}
    for position, values in saved.items():
        if position not in range(len(needs)):
            raise UsageError(
                f"The state is keyed by integers below {len(needs)}, but got {position!r}."
            )
        parameter, names = needs[position]
        if GRADIENT_SUM in values:
            names = [*names, GRADIENT_SUM, SUMMED_FOR]
        # PyTorch's SGD counts no steps, but it has state only once it has taken one.
        complete = {STEP: 1.0, **values}
        if missing := [name for name in names if complete.get(name) is None]:
            raise UsageError(
                f"The state of parameter {position} has no {', '.join(missing)}, which "
                f"{type(optimizer).__name__} needs. Pass all that state_dict() returned."
            )
        state[position] = {
            name: as_array(complete[name]).astype(state_dtype(name), copy=False) for name in names
        }
        for name, array in state[position].items():
            if array.shape != state_shape(parameter, name):
                raise ShapeError(
                    f"Parameter {position} needs {name} of shape {state_shape(parameter, name)}, "
                    f"but the state dict has {array.shape}. Build the optimizer with the same "
                    "parameters, in the same order."
                )
    return state
