"""New parameters and buffers. They are made on the host, so building a model launches no kernel."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from gradloom.dtypes import Array, DType, Shape
from gradloom.graph import build
from gradloom.tensors.eager import require_addressable
from gradloom.tensors.ops.randomness import host_generator
from gradloom.tensors.state import Buffer, Parameter, State

Made = TypeVar("Made", bound=State)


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


def _state(kind: type[Made], shape: Shape, dtype: DType, make_values: Callable[[], Array]) -> Made:
    announce_part()
    require_addressable(shape, math.prod(shape))
    if not _mode.shapes_only:
        return holding(kind, make_values())
    placeholder = kind(0.0)
    placeholder._node = build.leaf(shape, dtype)
    return placeholder


def _parameter(shape: Shape, make_values: Callable[[], Array]) -> Parameter:
    return _state(Parameter, shape, DType.FLOAT32, make_values)


def buffer(shape: Shape, value: float, dtype: DType = DType.FLOAT32) -> Buffer:
    return _state(Buffer, shape, dtype, lambda: np.full(shape, value, dtype.numpy))


def constant(shape: Shape, value: float) -> Parameter:
    return _parameter(shape, lambda: np.full(shape, value, np.float32))


def uniform(shape: Shape, bound: float) -> Parameter:
    """Spread evenly between -bound and bound."""
    return _parameter(
        shape, lambda: (host_generator().random(shape, np.float32) - 0.5) * (2 * bound)
    )


def normal(shape: Shape, deviation: float, zero_row: int | None = None) -> Parameter:
    def make_values() -> Array:
        values = host_generator().standard_normal(shape, np.float32) * deviation
        if zero_row is not None:
            values[zero_row] = 0
        return values

    return _parameter(shape, make_values)
