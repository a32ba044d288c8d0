"""What every optimizer shares: parameters, state, and taking a step."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from gradloom.dtypes import Array, Shape, as_array
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.optim.checks import checked_count, checked_number
from gradloom.optim.clipping import clip_grad_norm
from gradloom.optim.groups import ParameterGroup, Revision
from gradloom.optim.schedules import Schedule
from gradloom.tensors.context import no_grad
from gradloom.tensors.gradients import Unreached, grad
from gradloom.tensors.maths import as_float
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.state import Buffer, Parameter
from gradloom.tensors.tensor import Tensor, _ForeignHabit

Parameters: TypeAlias = Iterable[Parameter] | Iterable[Mapping[str, Any]]
Settings: TypeAlias = Mapping[str, Any]

# The one piece of state that is not shaped like its parameter: the count of its updates.
_STEP = "step"
_WHOLE_STEP = "optimizer.minimize(loss) computes the gradients and takes the step."


class Optimizer:
    """Moves parameters against their gradients. A subclass writes `update`."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule,
        *,
        max_grad_norm: float | None = None,
        **settings: Any,
    ) -> None:
        self._defaults = {"lr": lr, **settings}
        self._groups: list[ParameterGroup] = []
        # Made at a parameter's first update, so a frozen one takes no memory. Keyed by position.
        self._state: dict[int, dict[str, Buffer]] = {}
        self._steps_taken = Buffer(np.int32(0))
        self._revision = Revision()
        self.max_grad_norm = max_grad_norm
        given = _as_list(params)
        are_groups = bool(given) and all(isinstance(item, Mapping) for item in given)
        for group in given if are_groups else [{"params": given}]:
            self.add_param_group(group)
        if not any(group.parameters for group in self._groups):
            raise UsageError(
                f"{type(self).__name__} got no parameters. Pass model.parameters(), of a model "
                "that holds layers or nn.Parameter attributes."
            )

    # What a subclass writes.

    def check_settings(self, settings: Settings) -> None:
        """Raise if a group's settings make no sense."""

    def state_names(self, settings: Settings) -> Sequence[str]:
        """What each parameter keeps between steps. It starts as zeros of the parameter's shape.

        The name "step" is special: one number, which counts this parameter's updates from 1.
        """
        return ()

    def update(
        self,
        value: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        settings: Settings,
    ) -> Tensor:
        """Return a parameter's next value, and put its next state into `state`."""
        raise UsageError(
            f"{type(self).__name__} has no update method. Use optim.AdamW or optim.SGD, or define "
            "update(self, value, gradient, state, lr, settings)."
        )

    # Parameters and settings.

    @property
    def param_groups(self) -> tuple[ParameterGroup, ...]:
        return tuple(self._groups)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add {"params": parameters}, with any settings that differ from the optimizer's own."""
        if "params" not in param_group or set(param_group) - {"params", *self._defaults}:
            raise UsageError(
                f"A parameter group of {type(self).__name__} has 'params' and any of "
                f"{', '.join(self._defaults)}, but got {', '.join(map(repr, param_group))}."
            )
        settings = {**self._defaults, **param_group}
        given, lr = settings.pop("params"), settings.pop("lr")
        parameters = _as_list([given] if isinstance(given, Tensor) else given)
        taken = {id(parameter) for group in self._groups for parameter in group.parameters}
        for parameter in parameters:
            if not isinstance(parameter, Parameter):
                raise DTypeError(
                    f"An optimizer moves nn.Parameter objects, but got a "
                    f"{type(parameter).__name__}. Pass model.parameters(), or wrap an array in "
                    "nn.Parameter."
                )
            if id(parameter) in taken:
                raise UsageError(
                    f"A parameter of shape {parameter.shape} is in two groups. Keep it in one; "
                    "tied layers share their parameter."
                )
        group = ParameterGroup(parameters, lr, settings, self.check_settings, self._steps_taken)
        if self._groups:
            self._revision.advance()
        self._groups.append(group)

    def _positions(self) -> list[tuple[Parameter, ParameterGroup]]:
        """Each parameter with its group, in the order given."""
        return [(parameter, group) for group in self._groups for parameter in group.parameters]

    @property
    def lr(self) -> Any:
        """The first group's rate for the next step. Setting it sets every group's."""
        return self._groups[0]["lr"]

    @lr.setter
    def lr(self, lr: float | Tensor | Schedule) -> None:
        for group in self._groups:
            group["lr"] = lr

    @property
    def max_grad_norm(self) -> float | None:
        """The limit on the joint norm of the gradients of all groups."""
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        if limit is not None and checked_number("max_grad_norm", limit) == 0:
            raise UsageError("A max_grad_norm of 0 would stop all training. Use None for no limit.")
        self._revision.advance()
        self._max_grad_norm = limit

    # Taking a step.

    def minimize(self, loss: Tensor) -> None:
        """Take one step that lowers `loss`."""
        parameters = [parameter for parameter, _ in self._positions()]
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        with no_grad():
            gradients = grad(loss, trained) if trained else []
        if trained and all(isinstance(gradient, Unreached) for gradient in gradients):
            warnings.warn(
                f"The loss depends on none of {type(self).__name__}'s parameters, so the step "
                "changes nothing. Build the optimizer from the model that computes the loss.",
                stacklevel=2,
            )
        remaining = iter(gradients)
        self.step([next(remaining) if x.requires_grad else None for x in parameters])

    def step(self, gradients: Iterable[TensorLike] | None = None) -> None:
        """Take one step with one gradient a parameter, in the order given. None skips one."""
        if gradients is None or callable(gradients):
            raise UsageError(
                f"step takes the gradients, as in step(gl.grad(loss, parameters)). {_WHOLE_STEP}"
            )
        self._revision.follow()
        positions = self._positions()
        with no_grad():
            moving = _gradients_that_move([parameter for parameter, _ in positions], gradients)
            if self._max_grad_norm is not None:
                clipped = clip_grad_norm(moving.values(), self._max_grad_norm)
                moving = dict(zip(moving, clipped, strict=True))
            rates = {id(group): group.rate() for group in self._groups}
            for position, gradient in moving.items():
                parameter, group = positions[position]
                names = self.state_names(group.settings)
                state = {name: self._buffer(position, parameter, name) for name in names}
                values = self._next_values(parameter, gradient, state, rates[id(group)], group)
                for target, value in zip([parameter, *state.values()], values, strict=True):
                    target.assign(value)
            self._steps_taken += 1

    def _buffer(self, position: int, parameter: Parameter, name: str) -> Buffer:
        state = self._state.setdefault(position, {})
        if name not in state:
            state[name] = Buffer(np.zeros(_state_shape(parameter, name), np.float32))
        return state[name]

    @fused
    def _next_values(
        self,
        parameter: Parameter,
        gradient: Tensor,
        buffers: dict[str, Buffer],
        lr: Tensor,
        group: ParameterGroup,
    ) -> list[Tensor]:
        state = {name: buffer.detach() for name, buffer in buffers.items()}
        if _STEP in state:
            state[_STEP] = state[_STEP] + 1
        value = self.update(parameter.detach(), gradient, state, lr, group.settings)
        return [value, *(state[name] for name in buffers)]

    # Saving and restoring.

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, laid out as PyTorch's. A schedule is code, so only its place is kept."""
        groups, first = [], 0
        for group in self._groups:
            positions = list(range(first, first + len(group.parameters)))
            first += len(positions)
            groups.append({**group, "params": positions, "scheduled": group.schedule is not None})
        state = {
            position: {name: buffer.detach() for name, buffer in buffers.items()}
            for position, buffers in sorted(self._state.items())
        }
        return {"state": state, "param_groups": groups, "steps": self._steps_taken.item()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the state, the settings and the rates; or nothing, if one does not fit."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise UsageError(
                "An optimizer's state dict has 'state' and 'param_groups', and this one does not. "
                "Pass what optimizer.state_dict() returned."
            )
        saved_groups = state_dict["param_groups"]
        settings = self._checked_settings(saved_groups)
        state = self._checked_state(state_dict["state"], settings)
        # PyTorch's has neither "steps" nor "scheduled": a schedule goes on from its updates.
        updates = max((int(values.get(_STEP, 0)) for values in state.values()), default=0)
        steps = checked_count("steps", state_dict.get("steps", updates), lowest=0)

        for group, saved, group_settings in zip(self._groups, saved_groups, settings, strict=True):
            group.replace_settings(group_settings)
            if not saved.get("scheduled", group.schedule is not None):
                group["lr"] = saved["lr"]
        self._steps_taken.assign(steps)
        # Buffers are assigned and never replaced, because compiled steps hold them.
        for position, (parameter, _) in enumerate(self._positions()):
            values = state.get(position, {})
            for name in [*self._state.get(position, {}), *values]:
                self._buffer(position, parameter, name).assign(values.get(name, 0))

    def _checked_settings(self, saved_groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        sizes = [len(group.parameters) for group in self._groups]
        saved_sizes = [len(saved.get("params", ())) for saved in saved_groups]
        if sizes != saved_sizes:
            raise UsageError(
                f"This optimizer has groups of {sizes} parameters, but the state dict has "
                f"{saved_sizes}. Build it with the same parameters, in the same order."
            )
        settings = []
        for group, saved in zip(self._groups, saved_groups, strict=True):
            if missing := [name for name in group if name not in saved]:
                raise UsageError(
                    f"The state dict has no {', '.join(missing)}, so it is not from "
                    f"{type(self).__name__}. Load it into the kind of optimizer that made it."
                )
            if saved.get("scheduled") and group.schedule is None:
                raise UsageError(
                    "The state dict is from an optimizer with a schedule, which it cannot hold. "
                    "Build this optimizer with the same lr=schedule, then load it."
                )
            checked_number("lr", saved["lr"])
            settings.append({name: saved[name] for name in group.settings})
            self.check_settings(settings[-1])
        return settings

    def _checked_state(
        self, saved: Mapping[int, Mapping[str, TensorLike]], settings: list[dict[str, Any]]
    ) -> dict[int, dict[str, Array]]:
        needs = [
            (parameter, self.state_names(group_settings))
            for group, group_settings in zip(self._groups, settings, strict=True)
            for parameter in group.parameters
        ]
        state: dict[int, dict[str, Array]] = {}
        for position, values in saved.items():
            if position not in range(len(needs)):
                raise UsageError(
                    f"The state is keyed by integers below {len(needs)}, but got {position!r}."
                )
            parameter, names = needs[position]
            # PyTorch's SGD counts no steps, but it has state only once it has taken one.
            complete = {_STEP: 1.0, **values}
            if missing := [name for name in names if complete.get(name) is None]:
                raise UsageError(
                    f"The state of parameter {position} has no {', '.join(missing)}, which "
                    f"{type(self).__name__} needs. Pass all that state_dict() returned."
                )
            state[position] = {name: as_array(complete[name]) for name in names}
            for name, array in state[position].items():
                if array.shape != _state_shape(parameter, name):
                    raise ShapeError(
                        f"Parameter {position} needs {name} of shape "
                        f"{_state_shape(parameter, name)}, but the state dict has {array.shape}. "
                        "Build the optimizer with the same parameters, in the same order."
                    )
        return state

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._groups))})"

    if not TYPE_CHECKING:  # or the type checker would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            if name == "zero_grad":
                raise _ForeignHabit(f"An optimizer has no `zero_grad`. Leave it out: {_WHOLE_STEP}")
            return object.__getattribute__(self, name)


def _state_shape(parameter: Parameter, name: str) -> Shape:
    return () if name == _STEP else parameter.shape


def _as_list(params: Any) -> list[Any]:
    # A set has no order to align gradients and saved state with.
    if isinstance(params, Tensor | Mapping | set) or not isinstance(params, Iterable):
        raise DTypeError(
            f"An optimizer takes a list of parameters or of groups, but got a "
            f"{type(params).__name__}. Pass model.parameters(), or [parameter]."
        )
    return list(params)


def _gradients_that_move(
    parameters: list[Parameter], gradients: Iterable[TensorLike]
) -> dict[int, Tensor]:
    """By position, the gradients of the parameters that are reached and not frozen."""
    is_one_array = hasattr(gradients, "shape")
    given = [] if is_one_array else list(gradients)
    if len(given) != len(parameters):
        raise UsageError(
            f"step takes a list of {len(parameters)} gradients, one a parameter, but got "
            f"{'one array' if is_one_array else len(given)}. {_WHOLE_STEP}"
        )
    moving: dict[int, Tensor] = {}
    seen: set[int] = set()  # a tied parameter that was given twice moves once
    for position, (parameter, gradient) in enumerate(zip(parameters, given, strict=True)):
        is_first = id(parameter) not in seen
        seen.add(id(parameter))
        if gradient is None or isinstance(gradient, Unreached):
            continue
        tensor = as_float(gradient)
        if tensor.shape != parameter.shape:
            raise ShapeError(
                f"Parameter {position} has shape {parameter.shape}, but its gradient has "
                f"{tensor.shape}. Give the gradients in the order of the optimizer's parameters."
            )
        if is_first and parameter.requires_grad:
            moving[position] = tensor
    return moving
