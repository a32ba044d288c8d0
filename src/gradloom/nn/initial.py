"""New parameters. They are drawn on the host, so building a model launches no kernel."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from gradloom.dtypes import Array, DType, Shape
from gradloom.graph import build
from gradloom.tensors.eager import require_addressable
from gradloom.tensors.randomness import host_generator
from gradloom.tensors.state import Parameter


class _Mode(threading.local):
    shapes_only = False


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


def _parameter(shape: Shape, make_values: Callable[[], Array]) -> Parameter:
    require_addressable(shape, math.prod(shape))
    if not _mode.shapes_only:
        return Parameter(make_values())
    placeholder = Parameter(0.0)
    placeholder._node = build.leaf(shape, DType.FLOAT32)
    return placeholder


def constant(shape: Shape, value: float) -> Parameter:
    return _parameter(shape, lambda: np.full(shape, value, np.float32))


def uniform(shape: Shape, bound: float) -> Parameter:
    """Spread evenly between -bound and bound."""
    return _parameter(
        shape, lambda: (host_generator().random(shape, np.float32) - 0.5) * (2 * bound)
    )


def normal(shape: Shape, deviation: float) -> Parameter:
    return _parameter(
        shape, lambda: host_generator().standard_normal(shape, np.float32) * deviation
    )
