"""Initialisers, under PyTorch's names. Each assigns to a parameter or buffer, and returns it.

A weight is [out, *kernel, in], so its fans are in * kernel and out * kernel.
"""

import math
from collections.abc import Callable
from typing import TypeVar

from gradloom.dtypes import Array, Shape
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.tensors.context import context
from gradloom.tensors.ops.randomness import host_generator
from gradloom.tensors.state import State

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

Assigned = TypeVar("Assigned", bound=State)

_LINEAR = ("linear", "conv1d", "conv2d", "conv_transpose2d", "sigmoid")
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def _shape_of(tensor: State) -> Shape:
    if not isinstance(tensor, State):
        raise DTypeError(
            f"nn.init assigns to a Parameter or Buffer, but got {type(tensor).__name__}. Pass "
            "layer.weight itself; to change a part of it, assign() the whole."
        )
    return tensor.shape


def _drawn(tensor: Assigned, draw: Callable[[Shape], Array]) -> Assigned:
    if context.trace is not None:
        raise UsageError(
            "nn.init draws on the host, so a compiled function would repeat one draw. Call it "
            "outside gl.compile, or assign() a draw of gl.random."
        )
    values = draw(_shape_of(tensor))
    return tensor.assign(values)


def constant_(tensor: Assigned, val: float) -> Assigned:
    """Fill with `val`."""
    _shape_of(tensor)
    return tensor.assign(val if isinstance(val, int) else float(val))


def zeros_(tensor: Assigned) -> Assigned:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Assigned) -> Assigned:
    """Fill with ones."""
    return constant_(tensor, 1)


def uniform_(tensor: Assigned, a: float = 0.0, b: float = 1.0) -> Assigned:
    """Spread evenly from `a` up to `b`."""
    if not a <= b:
        raise UsageError(f"uniform_ draws from a up to b, but got a={a} and b={b}. Swap them.")
    return _drawn(tensor, lambda shape: host_generator().random(shape, "float32") * (b - a) + a)


def normal_(tensor: Assigned, mean: float = 0.0, std: float = 1.0) -> Assigned:
    """Fill with draws from a normal distribution."""
    if not std >= 0:
        raise UsageError(f"normal_'s std is a number from 0 up, but got {std}.")
    return _drawn(
        tensor, lambda shape: host_generator().standard_normal(shape, "float32") * std + mean
    )


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """How much wider weights must be to make up for an activation. `param` is a leaky slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise UsageError(f"nonlinearity is one of {known}, but got {nonlinearity!r}.")
    return _GAINS[nonlinearity]


def _fans(tensor: State) -> dict[str, int]:
    shape = _shape_of(tensor)
    if len(shape) < 2 or 0 in shape:
        raise ShapeError(
            f"Glorot and He initialisation need a weight [out, ..., in], but got shape {shape}. "
            "For a bias, use zeros_."
        )
    return {"fan_in": math.prod(shape[1:]), "fan_out": math.prod(shape[:-1])}


def _glorot_deviation(tensor: State, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(tensor).values()))


def _he_deviation(tensor: State, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    if mode not in fans:
        raise UsageError(f"mode is 'fan_in' or 'fan_out', but got {mode!r}.")
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode])


def _uniform_with(tensor: Assigned, deviation: float) -> Assigned:
    bound = math.sqrt(3) * deviation
    return uniform_(tensor, -bound, bound)


def xavier_uniform_(tensor: Assigned, gain: float = 1.0) -> Assigned:
    """Glorot's: between ±gain * sqrt(6 / (fan_in + fan_out))."""
    return _uniform_with(tensor, _glorot_deviation(tensor, gain))


def xavier_normal_(tensor: Assigned, gain: float = 1.0) -> Assigned:
    """Glorot's: with the deviation gain * sqrt(2 / (fan_in + fan_out))."""
    return normal_(tensor, std=_glorot_deviation(tensor, gain))


def kaiming_uniform_(
    tensor: Assigned, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Assigned:
    """He's: between ±gain * sqrt(3 / fan). `a` is the leaky slope."""
    return _uniform_with(tensor, _he_deviation(tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: Assigned, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Assigned:
    """He's: with the deviation gain / sqrt(fan). `a` is the leaky slope."""
    return normal_(tensor, std=_he_deviation(tensor, a, mode, nonlinearity))
