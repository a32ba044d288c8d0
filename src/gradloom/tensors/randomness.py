"""Random numbers. A draw is a hash of the seed, a counter and the position: the same everywhere."""

import math
import os
from collections.abc import Sequence

import numpy as np

from gradloom.errors import UsageError
from gradloom.graph import build
from gradloom.tensors.axes import as_shape
from gradloom.tensors.creation import arange
from gradloom.tensors.maths import cos, log, sqrt
from gradloom.tensors.record import TensorLike, as_tensor, fused, record
from gradloom.tensors.state import Buffer
from gradloom.tensors.tensor import Tensor

# (seed, counter). It is state, so a compiled function draws afresh on every call.
_key = Buffer(np.frombuffer(os.urandom(8), np.int32))
_host_generator = np.random.default_rng()


def seed(value: int) -> None:
    """Make initial weights, shuffling, dropout and sampling repeat from run to run."""
    if not isinstance(value, int | np.integer) or value < 0:
        raise UsageError(f"A seed is a whole number from 0 up, but got {value!r}.")
    _host_generator.bit_generator.state = np.random.PCG64(value).state
    _key.assign(np.random.SeedSequence(value).generate_state(2).view(np.int32))


def host_generator() -> np.random.Generator:
    """The generator for what is drawn on the host: initial weights, and the order of the data."""
    return _host_generator


def _draw(size: int | Sequence[int]) -> Tensor:
    """Uniform in [0, 1)."""
    key = as_tensor(_key)
    _key.assign(key + arange(2))  # the seed stays and the counter advances
    return record(build.random(key._node, as_shape(size)))


@fused
def uniform(
    low: TensorLike = 0.0, high: TensorLike = 1.0, size: int | Sequence[int] = ()
) -> Tensor:
    """Draws spread evenly from `low` up to `high`."""
    result: Tensor = _draw(size) * (high - low) + low
    return result


@fused
def normal(
    loc: TensorLike = 0.0, scale: TensorLike = 1.0, size: int | Sequence[int] = ()
) -> Tensor:
    """Normal draws, by the Box-Muller transform. They are always finite."""
    radius = sqrt(-2 * log(1 - _draw(size)))
    result: Tensor = radius * cos(2 * math.pi * _draw(size)) * scale + loc
    return result
