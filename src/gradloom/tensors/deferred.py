"""Values that are made on whichever device first needs them: zeros, and large initial weights.

Until then they take no memory, and they never cross the bus. A draw has the same bits on every
device, since it takes only integer arithmetic and multiplications, which all devices round alike.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from gradloom.backends.choice import current_device
from gradloom.backends.device import Deferred, Device, Executable, Storage
from gradloom.backends.reference import ReferenceDevice
from gradloom.dtypes import Array, DType, Shape
from gradloom.graph import build
from gradloom.graph.attributes import RANDOM_BITS
from gradloom.graph.node import Node, capture
from gradloom.graph.ops import Op
from gradloom.tensors.eager import Data, require_addressable

# A normal draw is the Box-Muller transform, radius * cos(angle), with both factors from tables,
# because devices round a logarithm and a cosine differently. The random bits are divided between
# the two. The largest radius is 4.7.
_ANGLES = 2**9
_RADII = 2**RANDOM_BITS // _ANGLES


class _Nowhere(ReferenceDevice):
    """Where a deferred value lies. Reading it makes a copy, and leaves it deferred."""

    def download(self, storage: Storage) -> Array:
        assert isinstance(storage, Deferred)
        device = current_device()
        return device.download(storage.make(device))


_NOWHERE = _Nowhere()


def _deferred(shape: Shape, dtype: DType, make: Callable[[Device], Storage]) -> Node:
    require_addressable(shape, math.prod(shape))
    return build.leaf(shape, dtype, Data(Deferred(_NOWHERE, make)))


def zeros(shape: Shape, dtype: DType) -> Node:
    return _deferred(shape, dtype, lambda device: device.zeros(dtype, math.prod(shape)))


def _run(executable: Executable, device: Device, *arrays: Array) -> Storage:
    return executable.run([device.upload(array) for array in arrays])[0]


def _draws(size: int) -> Node:
    return build.random(build.leaf((2,), DType.INT32), (size,))


def _with_number(op: Op, x: Node, number: float) -> Node:
    return build.apply(op, x, build.constant(number, x.shape, x.dtype))


@functools.lru_cache(32)
def _uniform_kernel(device: Device, size: int) -> Executable:
    """It takes the key and the interval's width."""
    centred = _with_number(Op.SUBTRACT, _draws(size), 0.5)
    width = build.broadcast(build.leaf((), DType.FLOAT32), (size,))
    graph, _ = capture([build.apply(Op.MULTIPLY, centred, width)])
    return device.prepare(graph, replayed=False)


def uniform(shape: Shape, bound: float, key: Array) -> Node:
    """Spread evenly between -bound and bound. The `key` is two int32s."""
    size, width = math.prod(shape), np.array(2 * bound, np.float32)
    return _deferred(
        shape, DType.FLOAT32, lambda device: _run(_uniform_kernel(device, size), device, key, width)
    )


@functools.lru_cache(32)
def _normal_kernel(device: Device, size: int) -> Executable:
    """It takes the radii, the key and the cosines."""
    bits = build.cast(_with_number(Op.MULTIPLY, _draws(size), 2.0**RANDOM_BITS), DType.INT32)
    radius, cosine = (
        build.gather(build.leaf((count, 1), DType.FLOAT32), _with_number(op, bits, number))
        for count, op, number in [(_RADII, Op.AND, _RADII - 1), (_ANGLES, Op.FLOOR_DIVIDE, _RADII)]
    )
    graph, _ = capture([build.apply(Op.MULTIPLY, radius, cosine)])
    return device.prepare(graph, replayed=False)


@functools.lru_cache(4)
def _tables(deviation: float) -> tuple[Array, Array]:
    """The radii and the cosines, each at the middles of equally likely intervals."""
    radii = deviation * np.sqrt(-2 * np.log((np.arange(_RADII) + 0.5) / _RADII))
    cosines = np.cos(np.pi * (np.arange(_ANGLES) + 0.5) / _ANGLES)
    return radii.astype(np.float32), cosines.astype(np.float32)


def normal(shape: Shape, deviation: float, key: Array) -> Node:
    """Normal draws around zero. The `key` is two int32s."""

    def make(device: Device) -> Storage:
        radii, cosines = _tables(deviation)
        return _run(_normal_kernel(device, math.prod(shape)), device, radii, key, cosines)

    return _deferred(shape, DType.FLOAT32, make)
