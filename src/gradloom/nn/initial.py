"""New parameters and buffers. Building a model opens no device and launches no kernel.

A small one is made on the host at once. A large one is drawn on the device that first uses it.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from gradloom.dtypes import Array, DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.tensors import deferred
from gradloom.tensors.eager import data_node, require_addressable
from gradloom.tensors.ops.randomness import host_generator
from gradloom.tensors.state import Buffer, Parameter, State

Made = TypeVar("Made", bound=State)

# The host draws fewer numbers than this in 5 ms, which is sooner than a kernel would be compiled.
_FEWEST_ON_THE_DEVICE = 2**19


class _Mode(threading.local):
    shapes_only = False
    count_part: Callable[[], None] | None = None


_mode = _Mode()


@contextmanager
def shapes_only() -> Iterator[None]:
    """Layers built inside get parameters with a shape but no value, and so take no memory.

    The caller replaces every one of them.
    """
    before, _mode.shapes_only = _mode.shapes_only, True
    try:
        yield
    finally:
        _mode.shapes_only = before


@contextmanager
def counting_parts(count_part: Callable[[], None]) -> Iterator[None]:
    """Call `count_part` before each module, parameter or buffer is made. It may raise."""
    before, _mode.count_part = _mode.count_part, count_part
    try:
        yield
    finally:
        _mode.count_part = before


def announce_part() -> None:
    if _mode.count_part is not None:
        _mode.count_part()


def holding(kind: type[Made], values: Array) -> Made:
    """A parameter or a buffer with these values. A buffer keeps their type, however narrow."""
    return kind(values, values.dtype) if kind is Buffer else kind(values)


def _state(kind: type[Made], shape: Shape, dtype: DType, make: Callable[[], Node]) -> Made:
    announce_part()
    require_addressable(shape, math.prod(shape))
    return kind.starting_as(build.leaf(shape, dtype) if _mode.shapes_only else make())


def buffer(shape: Shape, value: float, dtype: DType = DType.FLOAT32) -> Buffer:
    return _state(Buffer, shape, dtype, lambda: data_node(np.full(shape, value, dtype.numpy)))


def _parameter(shape: Shape, make: Callable[[], Node]) -> Parameter:
    return _state(Parameter, shape, DType.FLOAT32, make)


def constant(shape: Shape, value: float) -> Parameter:
    return _parameter(shape, lambda: data_node(np.full(shape, value, np.float32)))


def _new_key() -> Array:
    return np.frombuffer(host_generator().bytes(8), "<i4").astype(np.int32)


def uniform(shape: Shape, bound: float) -> Parameter:
    """Spread evenly between -bound and bound."""

    def make() -> Node:
        if math.prod(shape) >= _FEWEST_ON_THE_DEVICE:
            return deferred.uniform(shape, bound, _new_key())
        values = (host_generator().random(shape, np.float32) - 0.5) * (2 * bound)
        return data_node(np.asarray(values, np.float32))

    return _parameter(shape, make)


def signs(shape: Shape) -> Parameter:
    """-1 or 1, at random."""
    return _parameter(
        shape, lambda: data_node(host_generator().choice([-1, 1], shape).astype("f4"))
    )


def normal(shape: Shape, deviation: float, zero_row: int | None = None) -> Parameter:
    def make() -> Node:
        if math.prod(shape) >= _FEWEST_ON_THE_DEVICE and zero_row is None:
            return deferred.normal(shape, deviation, _new_key())
        values = host_generator().standard_normal(shape, np.float32) * deviation
        if zero_row is not None:
            values[zero_row] = 0
        return data_node(np.asarray(values, np.float32))

    return _parameter(shape, make)
