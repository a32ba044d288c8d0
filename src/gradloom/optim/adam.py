"""Adam and AdamW."""

import math
from collections.abc import Sequence
from typing import Unpack

from gradloom.checks import checked_number
from gradloom.errors import UsageError
from gradloom.optim.optimizer import Optimizer, Parameters, Settings, descent_gradient
from gradloom.optim.options import Options, checked_options
from gradloom.optim.schedules import Schedule
from gradloom.tensors.ops.arithmetic import maximum
from gradloom.tensors.ops.maths import expm1, log, sqrt
from gradloom.tensors.tensor import Tensor


def _bias_correction(beta: Tensor | float, step: Tensor) -> Tensor | float:
    """1 - beta ** step, without the cancellation that float32 suffers in the first steps."""
    if isinstance(beta, Tensor):
        return -expm1(step * log(beta))
    return -expm1(step * math.log(beta)) if beta else 1.0


class Adam(Optimizer):
    """Steps along the gradient's running mean, divided by its running root mean square."""

    _decays_weights_directly = False  # rather than through the gradient

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            **checked_options(self, options),
        )

    def check_settings(self, settings: Settings) -> None:
        betas = settings["betas"]
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise UsageError(f"betas is a pair such as (0.9, 0.999), but got {betas!r}.")
        for beta in betas:
            checked_number("Each of betas", beta, below=1)
        for name in "eps", "weight_decay":
            checked_number(name, settings[name])

    def state_names(self, settings: Settings) -> Sequence[str]:
        names = ("step", "exp_avg", "exp_avg_sq")
        return (*names, "max_exp_avg_sq") if settings["amsgrad"] else names

    def update(
        self,
        value: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        settings: Settings,
    ) -> Tensor:
        (beta1, beta2), decay = settings["betas"], settings["weight_decay"]
        if decay and self._decays_weights_directly:
            value, settings = value * (1 - lr * decay), {**settings, "weight_decay": 0}
        gradient = descent_gradient(value, gradient, settings)
        mean = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * gradient
        square = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * gradient**2
        if settings["amsgrad"]:
            square = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
        # Single numbers first, which leaves one square root and one division an element.
        step_size = lr / _bias_correction(beta1, state["step"])
        root_scale = 1 / sqrt(_bias_correction(beta2, state["step"]))
        change: Tensor = step_size * mean / (sqrt(square) * root_scale + settings["eps"])
        return value - change


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    _decays_weights_directly = True

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, **options
        )
