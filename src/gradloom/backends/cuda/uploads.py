"""Asynchronous uploads through pinned memory, which neither wait for the GPU nor hold it up."""

import ctypes
from collections import deque
from typing import NamedTuple

import numpy as np

from gradloom.backends.cuda.driver import NON_BLOCKING_STREAM, UNTIMED_EVENT, Driver
from gradloom.dtypes import Array

_RING_LENGTH = 8
_STAGING_BYTES = 2 * 2**20
# Below this, a copy is over sooner than two streams could agree on it.
_SMALLEST_OVERLAPPED = 64 * 1024


class _Staging(NamedTuple):
    pinned: Array  # host memory that the GPU reads by itself
    pinned_address: int
    landing: int  # device memory
    arrived: int  # an event: the bytes have reached `landing`
    emptied: int  # an event: they have left it


class Uploader:
    """Bytes pass through a ring of staging buffers.

    The target may still be in use by a running step. So a second stream meanwhile copies the bytes
    to a `landing` buffer on the device, and the main stream moves them to the target in its own
    order.
    """

    def __init__(self, driver: Driver, stream: int) -> None:
        self._driver, self._stream = driver, stream
        self._side_stream = driver.get("cuStreamCreate", NON_BLOCKING_STREAM)
        pinned = driver.get("cuMemAllocHost_v2", _RING_LENGTH * _STAGING_BYTES)
        landing = driver.get("cuMemAlloc_v2", _RING_LENGTH * _STAGING_BYTES)
        self._ring = deque(
            _Staging(
                np.ctypeslib.as_array((ctypes.c_uint8 * _STAGING_BYTES).from_address(pinned + at)),
                pinned + at,
                landing + at,
                driver.get("cuEventCreate", UNTIMED_EVENT),
                driver.get("cuEventCreate", UNTIMED_EVENT),
            )
            for at in range(0, _RING_LENGTH * _STAGING_BYTES, _STAGING_BYTES)
        )

    def send(self, address: int, values: Array) -> None:
        data = values.view(np.uint8)
        for start in range(0, data.size, _STAGING_BYTES):
            self._ring.rotate()
            self._pass(self._ring[0], address + start, data[start : start + _STAGING_BYTES])

    def _pass(self, staging: _Staging, address: int, data: Array) -> None:
        call, stream, side, size = self._driver.call, self._stream, self._side_stream, data.size
        call("cuEventSynchronize", staging.emptied)
        staging.pinned[:size] = data
        if size < _SMALLEST_OVERLAPPED:
            call("cuMemcpyHtoDAsync_v2", address, staging.pinned_address, size, stream)
        else:
            call("cuMemcpyHtoDAsync_v2", staging.landing, staging.pinned_address, size, side)
            call("cuEventRecord", staging.arrived, side)
            call("cuStreamWaitEvent", stream, staging.arrived, 0)
            call("cuMemcpyDtoDAsync_v2", address, staging.landing, size, stream)
        call("cuEventRecord", staging.emptied, stream)
