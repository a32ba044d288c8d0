"""Initialisers, under PyTorch's names. Each assigns to a parameter or buffer, and returns it.

A weight is [out, *kernel, in], so its fans are in * kernel and out * kernel.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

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
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

Assigned = TypeVar("Assigned", bound=State)

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123"))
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


def _standard_normal_between(low: float, high: float, count: int) -> Array:
    """Rejection sampling, from a proposal that suits the range, however narrow or far it is."""
    if high <= 0:
        return -_standard_normal_between(-high, -low, count)
    generator, nearest = host_generator(), max(low, 0)
    if (high - low) * max(nearest, 1) <= 2:
        draws = generator.uniform(low, high, count)
        is_kept = generator.exponential(2, count) >= draws**2 - nearest**2
    elif low > 0.5:  # a tail, which falls almost like an exponential
        draws = low + generator.exponential(1 / low, count)
        is_kept = (draws <= high) & (generator.exponential(2, count) >= (draws - low) ** 2)
    else:
        draws = generator.standard_normal(count)
        is_kept = (low <= draws) & (draws <= high)
    if not is_kept.all():
        draws[~is_kept] = _standard_normal_between(low, high, count - int(is_kept.sum()))
    return draws


def trunc_normal_(
    tensor: Assigned, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Assigned:
    """Draws of a normal distribution that lie from `a` to `b`, which are values, not deviations."""
    if not (0 < std < math.inf and a < b and math.isfinite(mean)):
        raise UsageError(
            f"trunc_normal_ needs a std above 0 and a below b, but got std={std}, a={a} and b={b}."
        )

    def draw(shape: Shape) -> Array:
        standard = _standard_normal_between((a - mean) / std, (b - mean) / std, math.prod(shape))
        return np.reshape(np.clip(standard * std + mean, a, b), shape)

    return _drawn(tensor, draw)


def orthogonal_(tensor: Assigned, gain: float = 1.0) -> Assigned:
    """As a matrix [out, the rest], it gets orthonormal rows or columns, times `gain`."""
    if len(_shape_of(tensor)) < 2:
        raise ShapeError(f"orthogonal_ needs two or more axes, but got shape {tensor.shape}.")

    def draw(shape: Shape) -> Array:
        rows, columns = shape[0], math.prod(shape[1:])
        q, r = np.linalg.qr(host_generator().standard_normal(sorted((rows, columns))[::-1]))
        # The factorisation has a convention for signs, which would favour some matrices.
        q = q * np.where(np.diag(r) < 0, -gain, gain)
        return np.reshape(q if rows >= columns else q.T, shape)

    return _drawn(tensor, draw)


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
