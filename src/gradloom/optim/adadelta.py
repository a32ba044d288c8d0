"""Adadelta."""

from collections.abc import Sequence
from typing import Unpack

from gradloom.checks import checked_number
from gradloom.optim.optimizer import Optimizer, Parameters, Settings, descent_gradient
from gradloom.optim.options import Options, checked_options
from gradloom.optim.schedules import Schedule
from gradloom.tensors.ops.maths import sqrt
from gradloom.tensors.tensor import Tensor


class Adadelta(Optimizer):
    """Scales each gradient by the running size of the steps over that of the gradients."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            **checked_options(self, options),
        )

    def check_settings(self, settings: Settings) -> None:
        checked_number("rho", settings["rho"], below=1)
        for name in "eps", "weight_decay":
            checked_number(name, settings[name])

    def state_names(self, settings: Settings) -> Sequence[str]:
        return ("step", "square_avg", "acc_delta")

    def update(
        self,
        value: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        settings: Settings,
    ) -> Tensor:
        gradient = descent_gradient(value, gradient, settings)
        rho, eps = settings["rho"], settings["eps"]
        square = state["square_avg"] = rho * state["square_avg"] + (1 - rho) * gradient**2
        delta = gradient * sqrt((state["acc_delta"] + eps) / (square + eps))
        state["acc_delta"] = rho * state["acc_delta"] + (1 - rho) * delta**2
        return value - lr * delta
