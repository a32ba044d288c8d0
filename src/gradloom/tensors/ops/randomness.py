"""Random numbers. A draw is a hash of the seed, a counter and the position: the same everywhere."""

import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from gradloom.checks import checked_count
from gradloom.dtypes import INT32_MAX, Shape
from gradloom.errors import ShapeError
from gradloom.graph import build
from gradloom.tensors.ops.arithmetic import common_shape
from gradloom.tensors.ops.axes import as_shape
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.maths import as_float, cos, log, sqrt
from gradloom.tensors.record import TensorLike, as_tensor, fused, record
from gradloom.tensors.state import Buffer
from gradloom.tensors.tensor import Tensor

Size: TypeAlias = int | Sequence[int] | None

# (seed, counter). It is state, so a compiled function draws afresh on every call.
_key = Buffer(np.frombuffer(os.urandom(8), np.int32))
_host_generator = np.random.default_rng()
_last_seed: int | None = None


class _Shard(threading.local):
    """The rows of a batch that are being worked on, while other processes have the rest."""

    rows: range | None = None
    total = 0


_shard = _Shard()


def seed(value: int) -> None:
    """Make initial weights, shuffling, dropout and sampling repeat from run to run."""
    global _last_seed
    value = checked_count("A seed", value, lowest=0)
    _host_generator.bit_generator.state = np.random.PCG64(value).state
    _key.assign(np.random.SeedSequence(value).generate_state(2).view(np.int32))
    _last_seed = value


def last_seed() -> int | None:
    return _last_seed


def host_generator() -> np.random.Generator:
    """The generator for what is drawn on the host: initial weights, and the order of the data."""
    return _host_generator


def random_state() -> dict[str, Any]:
    """All that decides the draws to come, on the device and on the host."""
    return {"key": _key.numpy(), "host": _host_generator.bit_generator.state}


def set_random_state(state: Mapping[str, Any]) -> None:
    _key.assign(state["key"])
    _host_generator.bit_generator.state = state["host"]


@contextmanager
def preserved() -> Iterator[None]:
    """What is drawn or seeded inside changes no later draw, and no checkpoint."""
    global _last_seed
    before, seed_before = random_state(), _last_seed
    try:
        yield
    finally:
        set_random_state(before)
        _last_seed = seed_before


@contextmanager
def drawing_for(rows: range, total: int) -> Iterator[None]:
    """Inside, a draw for these rows of a batch of `total` is what the whole batch has for them.

    A draw counts as one for the rows if its first axis is a multiple of their number.
    """
    before = _shard.rows, _shard.total
    _shard.rows, _shard.total = rows, total
    try:
        yield
    finally:
        _shard.rows, _shard.total = before


def _draw(shape: Shape) -> Tensor:
    """Uniform in [0, 1)."""
    key = as_tensor(_key)
    _key.assign(key + arange(2))  # the seed stays and the counter advances
    rows = _shard.rows
    if rows is None or not shape or shape[0] % len(rows):
        return record(build.random(key._node, shape))
    each = math.prod(shape) // len(rows)
    if _shard.total * each > INT32_MAX:
        # No one process could have the whole batch, so it is enough that the parts differ.
        return record(build.random((key + (1 - arange(2)) * rows.start)._node, shape))
    # A slice is a view, so a kernel computes only the draws inside it.
    whole = record(build.random(key._node, (_shard.total * each,)))
    return whole[rows.start * each : rows.stop * each].reshape(shape)


def shape_of_draw(name: str, size: Size, *parameters: Tensor) -> Shape:
    """Every element gets a draw of its own, so the parameters may not stretch `size`."""
    shapes = [parameter.shape for parameter in parameters]
    if size is None:
        return common_shape(name, shapes or [()])
    shape = as_shape(size)
    if common_shape(name, [shape, *shapes]) != shape:
        raise ShapeError(
            f"{name} got size {shape}, which is too small for parameters of shapes "
            f"{' and '.join(map(str, shapes))}. Leave out the size."
        )
    return shape


@fused
def uniform(low: TensorLike = 0.0, high: TensorLike = 1.0, size: Size = None) -> Tensor:
    """Draws spread evenly from `low` up to `high`."""
    start, stop = as_float(low), as_float(high)
    draws = _draw(shape_of_draw("uniform", size, start, stop))
    if isinstance(low, int | float) and isinstance(high, int | float) and (low, high) == (0, 1):
        return draws
    return draws * (stop - start) + start


@fused
def normal(loc: TensorLike = 0.0, scale: TensorLike = 1.0, size: Size = None) -> Tensor:
    """Normal draws, by the Box-Muller transform. They are always finite."""
    mean, deviation = as_float(loc), as_float(scale)
    shape = shape_of_draw("normal", size, mean, deviation)
    radius = sqrt(-2 * log(1 - _draw(shape)))
    return radius * cos(2 * math.pi * _draw(shape)) * deviation + mean
