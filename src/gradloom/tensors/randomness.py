"""Random numbers. A draw is a hash of the seed, a counter and the position: the same everywhere."""

import math
import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gradloom.dtypes import DType, Shape
from gradloom.errors import ShapeError, UsageError
from gradloom.graph import build
from gradloom.tensors.arithmetic import common_shape, promote
from gradloom.tensors.axes import as_shape
from gradloom.tensors.creation import arange
from gradloom.tensors.maths import cos, log, sqrt
from gradloom.tensors.record import TensorLike, as_tensor, fused, record
from gradloom.tensors.state import Buffer
from gradloom.tensors.tensor import Tensor

Size: TypeAlias = int | Sequence[int] | None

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


def _draw(shape: Shape) -> Tensor:
    """Uniform in [0, 1)."""
    key = as_tensor(_key)
    _key.assign(key + arange(2))  # the seed stays and the counter advances
    return record(build.random(key._node, shape))


def _shape_of_draw(name: str, size: Size, *parameters: Tensor) -> Shape:
    """Every element gets a draw of its own, so the parameters may not stretch `size`."""
    shapes = [parameter.shape for parameter in parameters]
    if size is None:
        return common_shape(name, shapes)
    shape = as_shape(size)
    if common_shape(name, [shape, *shapes]) != shape:
        raise ShapeError(
            f"{name} got size {shape}, which is too small for parameters of shapes "
            f"{shapes[0]} and {shapes[1]}. Leave out the size."
        )
    return shape


@fused
def uniform(low: TensorLike = 0.0, high: TensorLike = 1.0, size: Size = None) -> Tensor:
    """Draws spread evenly from `low` up to `high`."""
    start, stop = promote(low, high, at_least=DType.FLOAT32)
    draws = _draw(_shape_of_draw("uniform", size, start, stop))
    if isinstance(low, int | float) and isinstance(high, int | float) and (low, high) == (0, 1):
        return draws
    return draws * (stop - start) + start


@fused
def normal(loc: TensorLike = 0.0, scale: TensorLike = 1.0, size: Size = None) -> Tensor:
    """Normal draws, by the Box-Muller transform. They are always finite."""
    mean, deviation = promote(loc, scale, at_least=DType.FLOAT32)
    shape = _shape_of_draw("normal", size, mean, deviation)
    radius = sqrt(-2 * log(1 - _draw(shape)))
    return radius * cos(2 * math.pi * _draw(shape)) * deviation + mean
