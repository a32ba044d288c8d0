"""What every optimizer shares: parameters, state, and taking a step."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.optim.accumulation import Accumulator
from gradloom.optim.clipping import Limit, clip_all
from gradloom.optim.groups import ParameterGroup, Revision
from gradloom.optim.options import Options
from gradloom.optim.overflow import are_finite, keep_buffers_unless
from gradloom.optim.saving import checked_state_dict, group_dicts
from gradloom.optim.schedules import Schedule
from gradloom.optim.state import STEP, StateTable
from gradloom.settings import finds_nan
from gradloom.tensors.autograd.gradients import Unreached, grad
from gradloom.tensors.autograd.loss_scaling import LossScale
from gradloom.tensors.autograd.weighting import gradients_with_weight, weight_of
from gradloom.tensors.context import no_grad
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.shapes import stack
from gradloom.tensors.pytorch_hints import ForeignHabit
from gradloom.tensors.record import TensorLike, fused, holds_tensors
from gradloom.tensors.state import Buffer, Parameter
from gradloom.tensors.subgraphs import apply_pure
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.watched import Watched

Parameters: TypeAlias = Iterable[Parameter] | Iterable[Mapping[str, Any]]
Settings: TypeAlias = Mapping[str, Any]

_OURS = "gradloom.optim."
_WHOLE_STEP = "optimizer.minimize(loss) computes the gradients and takes the step."


class Optimizer(Watched):
    """Moves parameters against their gradients. A subclass writes `update`."""

    max_grad_value = Limit()  # on each element of each gradient
    max_grad_norm_per_tensor = Limit()  # on the norm of each gradient
    max_grad_norm = Limit()  # on the joint norm of the gradients of all groups

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule,
        *,
        max_grad_value: float | None = None,
        max_grad_norm_per_tensor: float | None = None,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        **settings: Any,
    ) -> None:
        self._defaults = {"lr": lr, **settings}
        self._groups: tuple[ParameterGroup, ...] = ()
        self._state = StateTable()
        self._steps_taken = Buffer(np.int32(0))
        self._accumulator = Accumulator(accumulation_steps, self._state, self._steps_taken)
        self._loss_scale = LossScale()
        self._revision = Revision()
        self.max_grad_value = max_grad_value
        self.max_grad_norm_per_tensor = max_grad_norm_per_tensor
        self.max_grad_norm = max_grad_norm
        given = _as_list(params)
        are_groups = bool(given) and all(isinstance(item, Mapping) for item in given)
        for group in given if are_groups else [{"params": given}]:
            self.add_param_group(group)
        if not any(group.parameters for group in self.param_groups):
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
            f"{type(self).__name__} has no update method. Use one such as optim.AdamW, or define "
            "update(self, value, gradient, state, lr, settings)."
        )

    # Parameters and settings.

    @property
    def param_groups(self) -> tuple[ParameterGroup, ...]:
        return self._groups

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
        self._groups += (group,)
        self._loss_scale.serve(parameters)

    def _positions(self) -> list[tuple[Parameter, ParameterGroup]]:
        """Each parameter with its group, in the order given."""
        return [(parameter, group) for group in self._groups for parameter in group.parameters]

    def parameters(self) -> list[Parameter]:
        """Every group's parameters, frozen ones too, in the order that `step` expects."""
        return [parameter for parameter, _ in self._positions()]

    @property
    def lr(self) -> Any:
        """The first group's rate for the next step. Setting it sets every group's."""
        return self._groups[0]["lr"]

    @lr.setter
    def lr(self, lr: float | Tensor | Schedule) -> None:
        for group in self._groups:
            group["lr"] = lr

    @property
    def accumulation_steps(self) -> int:
        """How many calls of `minimize` or `step` make one update."""
        return self._accumulator.length

    # Taking a step.

    def minimize(self, loss: Tensor) -> None:
        """Take one step that lowers `loss`."""
        parameters = self.parameters()
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        gradients = self._gradients(loss, trained)
        if trained and all(isinstance(gradient, Unreached) for gradient in gradients):
            warnings.warn(
                f"The loss depends on none of {type(self).__name__}'s parameters, so the step "
                "changes nothing. Build the optimizer from the model that computes the loss.",
                stacklevel=2,
            )
        remaining = iter(gradients)
        aligned = [next(remaining) if x.requires_grad else None for x in parameters]
        self.step(gradients_with_weight(aligned, weight_of(loss)))

    def _gradients(self, loss: Tensor, trained: Sequence[Parameter]) -> list[Tensor]:
        """`gl.grad`, with this optimizer's loss scale even if a later one has the parameters."""
        self._loss_scale.serve(trained)
        self._loss_scale.is_in_use.set(False)  # gl.grad sets it again if it scales
        with no_grad():
            return grad(loss, trained) if trained else []

    def step(self, gradients: Iterable[TensorLike] | None = None) -> None:
        """Take one step with one gradient a parameter, in the order given. None skips one."""
        if gradients is None or callable(gradients):
            raise UsageError(
                f"step takes the gradients, as in step(gl.grad(loss, parameters)). {_WHOLE_STEP}"
            )
        self._revision.follow()
        with no_grad():
            trained = self._trained()
            reached = _reached_gradients(self.parameters(), gradients)
            moving = {position: x for position, x in reached.items() if position in trained}
            weight = weight_of(gradients)
            is_finite = self._check_for_overflow(list(moving.values()))
            if is_finite is not None:
                self._loss_scale.adjust(is_finite)
            if self.accumulation_steps > 1:
                share = self._accumulator.count_call(weight, is_finite)
                is_due = self._accumulator.calls == self.accumulation_steps
                self._accumulate(moving, share, is_due, is_finite)
                return
            counts = is_finite
            if weight is not None and weight.may_be_zero:
                # Momentum and weight decay would move the parameters in a batch without labels.
                has_labels = as_float(weight.value) != 0
                counts = has_labels if counts is None else has_labels & counts
            self._move(moving, {} if counts is None else dict.fromkeys(moving, counts))
            self._steps_taken += 1 if counts is None else counts

    def _check_for_overflow(self, gradients: Sequence[Tensor]) -> Tensor | None:
        """Whether gradients that were computed in f16 are finite. None for any others."""
        if not self._loss_scale.is_in_use.get():
            return None
        is_finite = are_finite(gradients)
        keep_buffers_unless(is_finite, Optimizer)
        return is_finite

    def finish_accumulation(self) -> None:
        """Make an update now of the gradients that have accumulated, if there are any."""
        self._revision.follow()
        if self.accumulation_steps > 1:
            with no_grad():
                self._accumulate({}, None, self._accumulator.calls > 0)

    def _trained(self) -> dict[int, Parameter]:
        """By position, the parameters that are not frozen. One that was given twice moves once."""
        first: dict[int, tuple[int, Parameter]] = {}
        for position, parameter in enumerate(self.parameters()):
            first.setdefault(id(parameter), (position, parameter))
        return {position: x for position, x in first.values() if x.requires_grad}

    def _accumulate(
        self,
        gradients: dict[int, Tensor],
        share: Tensor | None,
        is_due: Tensor,
        is_finite: Tensor | None = None,
    ) -> None:
        self._move(*self._accumulator.add(self._trained(), gradients, share, is_due, is_finite))
        self._accumulator.restart(is_due)

    def _move(self, gradients: dict[int, Tensor], conditions: dict[int, Tensor]) -> None:
        """Update the parameter at each position; one with a condition, only if that holds."""
        clipped = clip_all(
            list(gradients.values()),
            self.max_grad_value,
            self.max_grad_norm_per_tensor,
            self.max_grad_norm,
        )
        positions = self._positions()
        rates = {id(group): group.rate() for group in self._groups}
        keys = {id(group): self._key_of_update(group) for group in self._groups}
        together: dict[object, list[tuple[int, Tensor]]] = {}
        for position, gradient in zip(gradients, clipped, strict=True):
            parameter, group = positions[position]
            kind = id(group), parameter.shape, parameter.dtype, id(conditions.get(position))
            label = kind if self._updates_stacks(group.settings) else position
            together.setdefault(label, []).append((position, gradient))
        for members in together.values():
            first = members[0][0]
            group = positions[first][1]
            names = self.state_names(group.settings)
            rows: list[list[Any]] = []  # for each member: its parameter, its gradient and its state
            for position, gradient in members:
                parameter = positions[position][0]
                state = [self._state.buffer(position, parameter, name) for name in names]
                rows.append([parameter, gradient, *state])
            tensors = rows[0] if len(rows) == 1 else [stack(x) for x in zip(*rows, strict=True)]
            tensors = [*tensors[:2], rates[id(group)], *tensors[2:]]
            tensors += [conditions[first]] if first in conditions else []
            update = functools.partial(self._next_values, group, names)
            key = keys[id(group)]
            values = update(tensors) if key is None else apply_pure(key, update, tensors)
            for at, (parameter, _, *state) in enumerate(rows):
                for target, value in zip([parameter, *state], values, strict=True):
                    target.assign(value if len(rows) == 1 else value[at])

    def _updates_stacks(self, settings: Settings) -> bool:
        """Whether `update` also takes parameters of one shape stacked along a new first axis."""
        return False

    def _key_of_update(self, group: ParameterGroup) -> tuple[object, ...] | None:
        """All that `update` reads besides its tensors. Of a user's own, that is not known."""
        formula, given = getattr(self.update, "__func__", None), group.settings_now()
        is_ours = all(getattr(x, "__module__", "").startswith(_OURS) for x in (formula, type(self)))
        if not is_ours or finds_nan() or holds_tensors([*given.values()]):
            return None
        return type(self), formula, repr(given)

    @fused
    def _next_values(
        self, group: ParameterGroup, names: Sequence[str], tensors: Sequence[Tensor]
    ) -> list[Tensor]:
        """`tensors` are a parameter, its gradient, the rate, its state, and perhaps a condition."""
        parameter, gradient, lr, *rest = tensors
        buffers = dict(zip(names, rest, strict=False))
        condition = rest[-1] if len(rest) > len(names) else None
        state = {name: buffer.detach() for name, buffer in buffers.items()}
        before = [parameter.detach(), *state.values()]
        if STEP in state:
            state[STEP] = state[STEP] + 1
        value = self.update(before[0], gradient, state, lr, group.settings_now())
        if not isinstance(value, Tensor) or state.keys() != buffers.keys():
            raise UsageError(
                f"{type(self).__name__}.update must return the parameter's next value, and keep "
                f"only the state that state_names lists, {list(buffers)}. It returned a "
                f"{type(value).__name__} and kept {list(state)}."
            )
        after = [value, *(state[name] for name in buffers)]
        if condition is None:
            return after
        return [where(condition, new, old) for new, old in zip(after, before, strict=True)]

    # Saving and restoring.

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, laid out as PyTorch's. A schedule is code, so only its place is kept."""
        return {
            "state": self._state.snapshot(),
            "param_groups": group_dicts(self._groups),
            "options": {name: getattr(self, name) for name in Options.__annotations__},
            "steps": self._steps_taken.item(),
            "accumulated": self._accumulator.calls.item(),
            "accumulated_divisor": self._accumulator.divisor.item(),
            "accumulated_unit": self._accumulator.unit.item(),
            "loss_scale": self._loss_scale.target.item(),
            "loss_scale_steps": self._loss_scale.good_steps.item(),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the state, the settings and the rates; or nothing, if one does not fit."""
        saved, accumulator = checked_state_dict(self, state_dict), self._accumulator
        for group, settings, lr in zip(self._groups, saved.settings, saved.rates, strict=True):
            group.replace_settings(settings)
            if lr is not None:
                group["lr"] = lr
        for name, limit in saved.limits.items():
            setattr(self, name, limit)
        if saved.accumulation_steps != accumulator.length:
            self._revision.advance()
            accumulator.length = saved.accumulation_steps
        accumulator.calls.assign(saved.calls)
        accumulator.divisor.assign(saved.divisor)
        accumulator.unit.assign(saved.unit)
        self._steps_taken.assign(saved.steps)
        self._loss_scale.target.assign(saved.loss_scale)
        self._loss_scale.good_steps.assign(saved.loss_scale_steps)
        self._state.restore(self.parameters(), saved.state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's loss scale serves the copy's parameters."""
        self.__dict__.update(state)
        self._loss_scale.serve(self.parameters())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._groups))})"

    if not TYPE_CHECKING:  # or the type checker would accept any attribute

        def __getattr__(self, name: str) -> NoReturn:
            if name == "zero_grad":
                raise ForeignHabit(f"An optimizer has no `zero_grad`. Leave it out: {_WHOLE_STEP}")
            return object.__getattribute__(self, name)


def descent_gradient(value: Tensor, gradient: Tensor, settings: Settings) -> Tensor:
    """The gradient to step against, given the settings `maximize` and `weight_decay`."""
    if settings["maximize"]:
        gradient = -gradient
    return gradient + settings["weight_decay"] * value if settings["weight_decay"] else gradient


def _as_list(params: Any) -> list[Any]:
    # A set has no order to align gradients and saved state with.
    if isinstance(params, Tensor | Mapping | set) or not isinstance(params, Iterable):
        raise DTypeError(
            f"An optimizer takes a list of parameters or of groups, but got a "
            f"{type(params).__name__}. Pass model.parameters(), or [parameter]."
        )
    return list(params)


def _reached_gradients(
    parameters: list[Parameter], gradients: Iterable[TensorLike]
) -> dict[int, Tensor]:
    """By position, the gradients of the parameters that the loss depends on."""
    is_one_array = hasattr(gradients, "shape")
    given = [] if is_one_array else list(gradients)
    if len(given) != len(parameters):
        raise UsageError(
            f"step takes a list of {len(parameters)} gradients, one a parameter, but got "
            f"{'one array' if is_one_array else len(given)}. {_WHOLE_STEP}"
        )
    reached: dict[int, Tensor] = {}
    for position, (parameter, gradient) in enumerate(zip(parameters, given, strict=True)):
        if gradient is None or isinstance(gradient, Unreached):
            continue
        tensor = as_float(gradient)
        if tensor.shape != parameter.shape:
            raise ShapeError(
                f"Parameter {position} has shape {parameter.shape}, but its gradient has "
                f"{tensor.shape}. Give the gradients in the order of the optimizer's parameters."
            )
        reached[position] = tensor
    return reached
