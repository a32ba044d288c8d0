"""Adagrad."""

from collections.abc import Sequence
from typing import Unpack

from gradloom.checks import checked_number
from gradloom.optim.optimizer import Optimizer, Parameters, Settings, descent_gradient
from gradloom.optim.options import Options, checked_options
from gradloom.optim.schedules import Schedule
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.maths import sqrt
from gradloom.tensors.tensor import Tensor


class Adagrad(Optimizer):
    """Divides each gradient by the root of the sum of its squares so far."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            **checked_options(self, options),
        )

    def check_settings(self, settings: Settings) -> None:
        for name in "lr_decay", "weight_decay", "initial_accumulator_value", "eps":
            checked_number(name, settings[name])

    def state_names(self, settings: Settings) -> Sequence[str]:
        return ("step", "sum")

    def update(
        self,
        value: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        settings: Settings,
    ) -> Tensor:
        gradient = descent_gradient(value, gradient, settings)
        step, total = state["step"], state["sum"]
        if settings["initial_accumulator_value"]:
            total = where(step == 1, settings["initial_accumulator_value"], total)
        total = state["sum"] = total + gradient**2
        if settings["lr_decay"]:
            lr = lr / (1 + (step - 1) * settings["lr_decay"])
        change: Tensor = lr * gradient / (sqrt(total) + settings["eps"])
        return value - change
