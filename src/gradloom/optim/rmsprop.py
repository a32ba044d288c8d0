"""RMSprop."""

from collections.abc import Sequence
from typing import Unpack

from gradloom.checks import checked_number
from gradloom.optim.optimizer import Optimizer, Parameters, Settings, descent_gradient
from gradloom.optim.options import Options, checked_options
from gradloom.optim.schedules import Schedule
from gradloom.tensors.ops.maths import sqrt
from gradloom.tensors.tensor import Tensor


class RMSprop(Optimizer):
    """Divides each gradient by its running root mean square, or if `centered`, its deviation."""

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
            **checked_options(self, options),
        )

    def check_settings(self, settings: Settings) -> None:
        checked_number("alpha", settings["alpha"], below=1)
        for name in "eps", "weight_decay", "momentum":
            checked_number(name, settings[name])

    def state_names(self, settings: Settings) -> Sequence[str]:
        names = ["step", "square_avg"]
        if settings["momentum"]:
            names.append("momentum_buffer")
        if settings["centered"]:
            names.append("grad_avg")
        return names

    def update(
        self,
        value: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        settings: Settings,
    ) -> Tensor:
        gradient = descent_gradient(value, gradient, settings)
        alpha, momentum = settings["alpha"], settings["momentum"]
        square = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * gradient**2
        if settings["centered"]:
            mean = state["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * gradient
            # Under a steady gradient the two are equal, and rounding may leave less than 0.
            square = (square - mean**2).clip(min=0)
        direction: Tensor = gradient / (sqrt(square) + settings["eps"])
        if "momentum_buffer" in state:
            direction = state["momentum_buffer"] = momentum * state["momentum_buffer"] + direction
        return value - lr * direction
