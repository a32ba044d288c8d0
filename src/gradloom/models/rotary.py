"""Rotary position embeddings (RoPE), and the ways of scaling them to a longer context."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.maths import cos, sin
from gradloom.tensors.ops.shapes import concatenate, flip
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor

_LARGEST_SIZE = 4096  # a model file could otherwise ask for a huge table of frequencies
_ORIGINAL = "original_max_position_embeddings"


class Rotation(NamedTuple):
    """Turns feature i and feature i + size / 2 of each head by an angle that grows with time.

    Features past `size`, if a head has any, stay as they are.
    """

    cosines: Tensor  # [batch or 1, 1, time, 1, size / 2]
    sines: Tensor  # [batch or 1, 1, time, 2, size / 2], negated for the first half

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is [batch, heads, time, head size]."""
        size = 2 * self.cosines.shape[-1]
        if size < x.shape[-1]:
            return concatenate([self(x[..., :size]), x[..., size:]], axis=-1)
        halves = x.reshape(*x.shape[:-1], 2, -1)
        return (halves * self.cosines + flip(halves, -2) * self.sines).reshape(x.shape)


@dataclass(frozen=True)
class Rotary:
    """The angle that each pair of features turns from one position to the next."""

    frequencies: tuple[float, ...]
    gain: float = 1.0  # multiplies the queries and the keys
    # LongRoPE: every position of a text longer than `short_length` turns by these instead.
    long_frequencies: tuple[float, ...] | None = None
    short_length: int | None = None

    def at(self, positions: Tensor, length: TensorLike) -> Rotation:
        """For positions [batch or 1, time] in a text of `length` tokens."""
        frequencies: TensorLike = np.array(self.frequencies, np.float32)
        if self.short_length is not None:
            longer = np.array(self.long_frequencies, np.float32)
            frequencies = where(length > self.short_length, longer, frequencies)
        angles = positions.astype("float32")[:, None, :, None, None] * frequencies
        signs = 2 * arange(2)[:, None] - 1
        return Rotation(cos(angles) * self.gain, sin(angles) * (signs * self.gain))


def rotary(size: int, base: float, scaling: Mapping[str, Any] | None, context: int) -> Rotary:
    """`scaling` has the keys of transformers' `rope_parameters`."""
    if size > _LARGEST_SIZE:
        raise UsageError(
            f"Rotary positions turn at most {_LARGEST_SIZE:,} features of a head, but got "
            f"{size:,}. Use more heads, or give a smaller rotary_size."
        )
    # Rounded as in transformers, since a late position multiplies any difference.
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    periods = (base ** exponents.astype(np.float64)).astype(np.float32)  # divided by 2 pi
    if scaling is None:
        return Rotary(_listed(1 / periods))
    name = scaling.get("rope_type") if isinstance(scaling, Mapping) else None
    if not isinstance(name, str) or name not in SCALINGS:
        raise UsageError(
            f"rotary_scaling is a dict whose rope_type is one of {', '.join(SCALINGS)}, but got "
            f"{scaling!r}."
        )
    scale, required, optional = SCALINGS[name]
    if not required <= scaling.keys() - {"rope_type"} <= required | optional:
        raise UsageError(
            f"A rotary scaling of type {name} needs {sorted(required)} and may have "
            f"{sorted(optional)}, but got {sorted(scaling.keys() - {'rope_type'})}."
        )
    for key, value in scaling.items():
        is_list = key in ("short_factor", "long_factor")
        numbers = value if is_list and isinstance(value, list | tuple) else [value]
        fits = all(isinstance(x, int | float) and 0 < x < math.inf for x in numbers)
        if key not in ("rope_type", "truncate") and not (
            fits and len(numbers) == (size // 2 if is_list else 1)
        ):
            wanted = f"{size // 2} positive numbers" if is_list else "a positive number"
            raise UsageError(f"The rotary scaling's {key} is {wanted}, but got {value!r}.")
    return scale(periods, base, {"factor": context / scaling.get(_ORIGINAL, context), **scaling})


def _listed(frequencies: Array) -> tuple[float, ...]:
    return tuple(frequencies.tolist())


def _linear(periods: Array, base: float, scaling: Mapping[str, Any]) -> Rotary:
    """Position interpolation: every pair turns more slowly by one factor."""
    return Rotary(_listed(1 / periods / scaling["factor"]))


def _llama3(periods: Array, base: float, scaling: Mapping[str, Any]) -> Rotary:
    """Pairs that turn often within the original context keep their speed, and slow ones slow."""
    frequencies, low, high = 1 / periods, scaling["low_freq_factor"], scaling["high_freq_factor"]
    turns = scaling[_ORIGINAL] / (2 * math.pi / frequencies)
    kept = ((turns - low) / (high - low)).clip(0, 1) if high > low else turns >= low
    return Rotary(_listed((1 - kept) * frequencies / scaling["factor"] + kept * frequencies))


def _yarn(periods: Array, base: float, scaling: Mapping[str, Any]) -> Rotary:
    """YaRN blends as Llama 3 does, but evenly in a pair's number, and sharpens the attention."""
    factor, pairs = scaling["factor"], len(periods)

    def pair_that_turns(turns: float) -> float:
        return pairs * math.log(scaling[_ORIGINAL] / (turns * 2 * math.pi)) / math.log(base)

    def sharpening(strength: float) -> float:
        return 0.1 * strength * math.log(max(factor, 1)) + 1

    low = pair_that_turns(scaling.get("beta_fast", 32))
    high = pair_that_turns(scaling.get("beta_slow", 1))
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    slowed = ((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001)).clip(0, 1)
    frequencies = 1 / (factor * periods) * slowed + 1 / periods * (1 - slowed)
    gain = sharpening(1)
    if "mscale" in scaling and "mscale_all_dim" in scaling:
        gain = sharpening(scaling["mscale"]) / sharpening(scaling["mscale_all_dim"])
    return Rotary(_listed(frequencies), scaling.get("attention_factor", gain))


def _longrope(periods: Array, base: float, scaling: Mapping[str, Any]) -> Rotary:
    """Each pair has a factor of its own for short texts, and another for long ones."""
    short, long = (
        _listed(1 / (np.array(scaling[key], np.float32) * periods))
        for key in ("short_factor", "long_factor")
    )
    original = scaling[_ORIGINAL]
    gain = math.sqrt(1 + math.log(max(scaling["factor"], 1)) / math.log(max(original, 2)))
    gain = scaling.get("attention_factor", gain)
    return Rotary(short, gain) if short == long else Rotary(short, gain, long, int(original))


class Scaling(NamedTuple):
    scale: Callable[[Array, float, Mapping[str, Any]], Rotary]
    required: set[str]
    optional: set[str]


_YARN_OPTIONS = {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
SCALINGS = {
    "linear": Scaling(_linear, {"factor"}, set()),
    "llama3": Scaling(_llama3, {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL}, set()),
    "yarn": Scaling(_yarn, {_ORIGINAL}, {"factor", "attention_factor", *_YARN_OPTIONS}),
    "longrope": Scaling(
        _longrope, {"short_factor", "long_factor", _ORIGINAL}, {"factor", "attention_factor"}
    ),
}
