"""Muon: momentum that is orthogonalised by a Newton-Schulz iteration."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from gradloom.checks import checked_choice, checked_count, checked_number
from gradloom.errors import ShapeError, UsageError
from gradloom.optim.adam import AdamW
from gradloom.optim.optimizer import Optimizer, Parameters, Settings
from gradloom.optim.options import Options, checked_options
from gradloom.optim.schedules import Schedule
from gradloom.tensors.ops.arithmetic import maximum
from gradloom.tensors.ops.maths import sqrt
from gradloom.tensors.tensor import Tensor

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def orthogonalised(matrix: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """`matrix` with the same singular vectors, and all its singular values near 1.

    It may also be a stack of matrices, whose products then take one launch for all of them.
    """
    if matrix.shape[-2] > matrix.shape[-1]:  # the Gram matrix of the shorter side is smaller
        return orthogonalised(matrix.swapaxes(-2, -1), coefficients, steps, eps).swapaxes(-2, -1)
    a, b, c = coefficients
    norm = sqrt((matrix * matrix).sum((-2, -1), keepdims=True))
    x = matrix / maximum(norm, eps)  # no singular value is now above 1
    for _ in range(steps):
        gram = x @ x.swapaxes(-2, -1)
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x


class Muon(Optimizer):
    """Moves each weight matrix along its orthogonalised momentum. It takes only matrices.

    The iteration's products have the step's precision, whereas PyTorch's are always bfloat16.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = _COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            **checked_options(self, options),
        )

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        given = param_group.get("params")
        if isinstance(given, Tensor | Iterable) and not isinstance(given, Mapping | set):
            parameters = [given] if isinstance(given, Tensor) else list(given)
            param_group = {**param_group, "params": parameters}
            for parameter in parameters:
                if isinstance(parameter, Tensor) and parameter.ndim != 2:
                    raise ShapeError(
                        f"Muon moves only matrices, but got shape {parameter.shape}. "
                        "Give the other parameters to an optimizer such as AdamW."
                    )
        super().add_param_group(param_group)

    def check_settings(self, settings: Settings) -> None:
        for name in "weight_decay", "momentum", "eps":
            checked_number(name, settings[name])
        checked_number("ns_steps", checked_count("ns_steps", settings["ns_steps"], 0), below=100)
        checked_choice(
            "adjust_lr_fn", settings["adjust_lr_fn"], None, "original", "match_rms_adamw"
        )
        coefficients = settings["ns_coefficients"]
        if not isinstance(coefficients, Sequence) or len(coefficients) != 3:
            raise UsageError(f"ns_coefficients are three numbers, but got {coefficients!r}.")

    def state_names(self, settings: Settings) -> Sequence[str]:
        return ("momentum_buffer",)

    def _updates_stacks(self, settings: Settings) -> bool:
        return type(self).update is Muon.update  # a subclass's own may expect one matrix

    def update(
        self,
        value: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        settings: Settings,
    ) -> Tensor:
        return _moved(value, gradient, state, lr, settings)


class MuonWithAdamW(AdamW):
    """One optimizer for a whole model: Muon for the groups that have "muon": True, else AdamW.

    Muon's steps are scaled to the size of AdamW's, so one rate suits both.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float | Schedule,
        betas: tuple[float, float],
        ns_steps: int,
        **options: Unpack[Options],
    ) -> None:
        of_adam = {"betas": betas, "eps": 1e-8, "amsgrad": False, "maximize": False}
        of_muon = {"momentum": 0.95, "nesterov": True, "adjust_lr_fn": "match_rms_adamw"}
        of_muon |= {"ns_coefficients": _COEFFICIENTS, "ns_steps": ns_steps}
        settings: dict[str, Any] = {**of_adam, **of_muon, **checked_options(self, options)}
        Optimizer.__init__(self, params, lr, muon=False, weight_decay=0.0, **settings)

    def state_names(self, settings: Settings) -> Sequence[str]:
        return ("momentum_buffer",) if settings["muon"] else super().state_names(settings)

    def _updates_stacks(self, settings: Settings) -> bool:
        return bool(settings["muon"])

    def update(
        self,
        value: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        settings: Settings,
    ) -> Tensor:
        rule = _moved if settings["muon"] else super().update
        return rule(value, gradient, state, lr, settings)


def _moved(
    value: Tensor, gradient: Tensor, state: dict[str, Tensor], lr: Tensor, settings: Settings
) -> Tensor:
    momentum, (rows, columns) = settings["momentum"], value.shape[-2:]
    mean = momentum * state["momentum_buffer"] + (1 - momentum) * gradient
    state["momentum_buffer"] = mean
    ahead = momentum * mean + (1 - momentum) * gradient if settings["nesterov"] else mean
    direction = orthogonalised(
        ahead, settings["ns_coefficients"], settings["ns_steps"], settings["eps"]
    )
    # Either factor makes an element's step the same size whatever the matrix's shape.
    if settings["adjust_lr_fn"] == "match_rms_adamw":
        factor = 0.2 * math.sqrt(max(rows, columns))
    else:
        factor = math.sqrt(max(1, rows / columns))
    moved: Tensor = value * (1 - lr * settings["weight_decay"]) - lr * factor * direction
    return moved
