"""Stochastic gradient descent."""

from collections.abc import Sequence
from typing import Unpack

from gradloom.checks import checked_number
from gradloom.errors import UsageError
from gradloom.optim.optimizer import Optimizer, Parameters, Settings, descent_gradient
from gradloom.optim.options import Options, checked_options
from gradloom.optim.schedules import Schedule
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.tensor import Tensor


class SGD(Optimizer):
    """Gradient descent, with plain or Nesterov momentum if asked."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            **checked_options(self, options),
        )

    def check_settings(self, settings: Settings) -> None:
        for name in "momentum", "dampening", "weight_decay":
            checked_number(name, settings[name])
        if settings["nesterov"] and (settings["dampening"] or not settings["momentum"]):
            raise UsageError(
                "nesterov=True needs a momentum above 0 and no dampening, but got momentum "
                f"{settings['momentum']} and dampening {settings['dampening']}."
            )

    def state_names(self, settings: Settings) -> Sequence[str]:
        return ("step", "momentum_buffer") if settings["momentum"] else ()

    def update(
        self,
        value: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        settings: Settings,
    ) -> Tensor:
        momentum, dampening = settings["momentum"], settings["dampening"]
        gradient = descent_gradient(value, gradient, settings)
        if "momentum_buffer" in state:
            # As in PyTorch, the first gradient enters whole.
            share = where(state["step"] == 1, 1, 1 - dampening) if dampening else 1
            velocity = momentum * state["momentum_buffer"] + share * gradient
            state["momentum_buffer"] = velocity
            gradient = gradient + momentum * velocity if settings["nesterov"] else velocity
        return value - lr * gradient
