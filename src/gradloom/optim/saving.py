"""An optimizer's state dict: its groups' layout, and a check of all of it before any is loaded."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gradloom.checks import checked_count, checked_number
from gradloom.dtypes import Array, as_array
from gradloom.errors import ShapeError, UsageError
from gradloom.optim.clipping import checked_limit
from gradloom.optim.groups import ParameterGroup
from gradloom.optim.options import Options
from gradloom.optim.state import GRADIENT_SUM, STEP, SUMMED_FOR, state_dtype, state_shape
from gradloom.tensors.autograd.loss_scaling import FIRST_TARGET
from gradloom.tensors.record import TensorLike


class Recipient(Protocol):
    """What the checks ask of the optimizer that is to load a state dict."""

    @property
    def param_groups(self) -> Sequence[ParameterGroup]: ...

    def check_settings(self, settings: Mapping[str, Any]) -> None: ...

    def state_names(self, settings: Mapping[str, Any]) -> Sequence[str]: ...


class Saved(NamedTuple):
    """A state dict that fits its optimizer, with defaults in place of what it lacks."""

    settings: list[dict[str, Any]]  # of each group
    rates: list[float | None]  # of each group; None where a schedule gives the rate
    limits: dict[str, float | None]
    state: dict[int, dict[str, Array]]
    steps: int
    # The accumulation under way, as `Accumulator` describes it.
    accumulation_steps: int
    calls: int
    divisor: float
    unit: float
    # As `LossScale` describes them.
    loss_scale: float
    loss_scale_steps: int


def group_dicts(groups: Sequence[ParameterGroup]) -> list[dict[str, Any]]:
    """As in PyTorch, "params" holds the positions of a group's parameters."""
    dicts, first = [], 0
    for group in groups:
        positions = list(range(first, first + len(group.parameters)))
        first += len(positions)
        dicts.append({**group, "params": positions, "scheduled": group.schedule is not None})
    return dicts


def checked_state_dict(optimizer: Recipient, state_dict: Mapping[str, Any]) -> Saved:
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
    # In the first layout of a state dict, the accumulated calls all have the same weight.
    divisor = checked_number("accumulated_divisor", state_dict.get("accumulated_divisor", calls))
    unit = checked_number("accumulated_unit", state_dict.get("accumulated_unit", 0))
    scale = checked_number("loss_scale", state_dict.get("loss_scale", FIRST_TARGET))
    good_steps = checked_count("loss_scale_steps", state_dict.get("loss_scale_steps", 0), lowest=0)
    rates = [
        None if saved.get("scheduled", group.schedule is not None) else saved["lr"]
        for group, saved in zip(optimizer.param_groups, saved_groups, strict=True)
    ]
    return Saved(
        settings, rates, limits, state, steps, length, calls, divisor, unit, scale, good_steps
    )


def _checked_settings(
    optimizer: Recipient, saved_groups: Sequence[Mapping[str, Any]]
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
    optimizer: Recipient,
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
