"""A group of parameters that share a learning rate and settings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gradloom.checks import checked_number
from gradloom.errors import ShapeError, UsageError
from gradloom.optim.schedules import Schedule
from gradloom.tensors.context import Flag, context, no_grad
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import fused
from gradloom.tensors.state import Buffer, Parameter
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.attributes import follow


def _as_number(rate: Tensor) -> float:
    """Through the shortest digits, so that 0.001 does not come back as 0.0010000000474974513."""
    return float(str(rate.numpy()[()]))


class Revision:
    """Makes compiled steps trace again after a Python value that they hold has changed."""

    def __init__(self) -> None:
        self._is_current = Flag(True)

    def follow(self) -> None:
        """The function being traced, if any, holds only until the next `advance`."""
        self._is_current.get()

    def advance(self) -> None:
        if context.trace is not None:
            raise UsageError(
                "Inside a compiled function only an optimizer's lr can change, and only if it has "
                "no schedule. Make this change outside the function."
            )
        self._is_current.value = False
        self._is_current = Flag(True)


class ParameterGroup(Mapping[str, Any]):
    """Reads like PyTorch's dict of "params", "lr" and settings. Compiled steps see each change."""

    def __init__(
        self,
        parameters: list[Parameter],
        lr: float | Schedule,
        settings: dict[str, Any],
        check_settings: Callable[[Mapping[str, Any]], None],
        steps_taken: Buffer,
    ) -> None:
        check_settings(settings)
        self.parameters = tuple(parameters)
        self.settings, self._values = settings, tuple(settings.values())
        self.revision = Revision()
        self.schedule = lr if callable(lr) else None
        # The host keeps the rate too: reading it then waits for nothing, and a scheduler that
        # multiplies it again and again piles up no float32 rounding.
        self._written_rate = 0.0 if callable(lr) else checked_number("lr", lr)
        self._constant_rate = Buffer(np.float32(self._written_rate))
        self._is_set_on_device = False  # by a compiled function, whose replays the host misses
        self.initial_lr: float | None = None  # the rate that the first scheduler found
        # A momentum that changes on every step lives on the device, as the rate does.
        self._momentum: Buffer | Schedule | None = None
        self._check_settings = check_settings
        self._steps_taken = steps_taken

    @fused
    def rate(self) -> Tensor:
        """The learning rate of the next step."""
        self.revision.follow()
        # The revision tells of a new schedule or setting, but not of one that changes in place.
        follow(self, "schedule")
        follow(self, "_values")
        if self.schedule is None:
            return self._constant_rate.detach()
        with no_grad():
            rate = as_float(self.schedule(self._steps_taken.detach()))
        if rate.shape != ():
            raise ShapeError(f"A schedule returns one number, but got shape {rate.shape}.")
        return rate

    def _set_rate(self, lr: float | Tensor | Schedule) -> None:
        schedule = lr if callable(lr) else None
        if not callable(lr) and not isinstance(lr, Tensor):
            lr = checked_number("lr", lr)
        if isinstance(lr, Tensor) and lr.shape != ():
            raise ShapeError(f"lr is one number, but got shape {lr.shape}.")
        if schedule is not self.schedule:
            self.revision.advance()
            self.schedule = schedule
        if callable(lr):
            return
        self._constant_rate.assign(lr)
        if context.trace is not None:
            self._is_set_on_device = True
        else:
            self._written_rate = _as_number(self.rate()) if isinstance(lr, Tensor) else lr

    def _with_momentum(self, momentum: Tensor | float) -> dict[str, Any]:
        if "betas" in self.settings:
            return {**self.settings, "betas": (momentum, self.settings["betas"][1])}
        return {**self.settings, "momentum": momentum}

    def _written_momentum(self) -> Any:
        return self.settings["betas"][0] if "betas" in self.settings else self.settings["momentum"]

    def set_momentum(self, momentum: float | Schedule) -> None:
        """Set "momentum", or the first of "betas", so that a compiled step need not trace again."""
        if callable(momentum):
            self.revision.advance()
            self._momentum = momentum
        elif isinstance(self._momentum, Buffer) and momentum and self._written_momentum():
            self._momentum.assign(momentum)
            self.settings = self._with_momentum(momentum)
        else:  # a momentum of 0 keeps no state, so a change to or from it needs a new trace
            self.replace_settings(self._with_momentum(momentum))
            self.revision.advance()
            self._momentum = Buffer(np.float32(momentum))

    def settings_now(self) -> dict[str, Any]:
        """The settings of the next step. A momentum from `set_momentum` is a tensor."""
        if self._momentum is None:
            return self.settings
        if isinstance(self._momentum, Buffer):
            return self._with_momentum(self._momentum.detach())
        return self._with_momentum(self._momentum(self._steps_taken.detach()))

    def __getitem__(self, name: str) -> Any:
        if name == "params":
            return self.parameters
        if name != "lr":
            return self.settings[name]
        if context.trace is not None:
            return self.rate()
        if self.schedule is None and not self._is_set_on_device:
            return self._written_rate
        return _as_number(self.rate())

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr":
            self._set_rate(value)
            return
        if name not in self.settings:
            raise UsageError(
                f"A parameter group's settings are {', '.join(['lr', *self.settings])}, but got "
                f"{name!r}. To add parameters, call add_param_group."
            )
        self.replace_settings({**self.settings, name: value})

    def replace_settings(self, settings: dict[str, Any]) -> None:
        self._check_settings(settings)
        if settings != self.settings:
            self.revision.advance()
            self.settings, self._values = settings, tuple(settings.values())
            if isinstance(self._momentum, Buffer):
                self._momentum.assign(self._written_momentum())

    def __iter__(self) -> Iterator[str]:
        return iter(["params", "lr", *self.settings])

    def __len__(self) -> int:
        return 2 + len(self.settings)

    def __repr__(self) -> str:
        values = {"lr": self["lr"], **self.settings}
        return f"<{len(self.parameters)} parameters with {values}>"
