"""Copies from the host that neither wait for the GPU nor hold it up."""

import ctypes
from collections import deque
from typing import NamedTuple

import numpy as np

from gradloom.backends.cuda.driver import NON_BLOCKING_STREAM, UNTIMED_EVENT, Driver
from gradloom.dtypes import Array

_STATIONS = 8
_STATION_BYTES = 2 * 2**20
# Below this, a copy is over sooner than two streams could agree on it.
_SMALLEST_OVERLAPPED = 64 * 1024


class _Station(NamedTuple):
    pinned: Array  # host memory that the GPU reads by itself
    pinned_address: int
    landing: int  # device memory
    arrived: int  # events
    emptied: int


class Uploader:
    """Bytes pass through a ring of stations.

    The target may still be in use by a running step. So a second stream brings the bytes to a
    landing place on the device meanwhile, and the main one moves them on when their turn comes.
    """

    def __init__(self, driver: Driver, stream: int) -> None:
        self._driver, self._stream = driver, stream
        self._side_stream = driver.get("cuStreamCreate", NON_BLOCKING_STREAM)
        pinned = driver.get("cuMemAllocHost_v2", _STATIONS * _STATION_BYTES)
        landing = driver.get("cuMemAlloc_v2", _STATIONS * _STATION_BYTES)
        self._stations = deque(
            _Station(
                np.ctypeslib.as_array((ctypes.c_uint8 * _STATION_BYTES).from_address(pinned + at)),
                pinned + at,
                landing + at,
                driver.get("cuEventCreate", UNTIMED_EVENT),
                driver.get("cuEventCreate", UNTIMED_EVENT),
            )
            for at in range(0, _STATIONS * _STATION_BYTES, _STATION_BYTES)
        )

    def send(self, address: int, values: Array) -> None:
        data = values.view(np.uint8)
        for start in range(0, data.size, _STATION_BYTES):
            self._stations.rotate()
            self._pass(self._stations[0], address + start, data[start : start + _STATION_BYTES])

    def _pass(self, station: _Station, address: int, data: Array) -> None:
        call, stream, side, size = self._driver.call, self._stream, self._side_stream, data.size
        call("cuEventSynchronize", station.emptied)
        station.pinned[:size] = data
        if size < _SMALLEST_OVERLAPPED:
            call("cuMemcpyHtoDAsync_v2", address, station.pinned_address, size, stream)
        else:
            call("cuMemcpyHtoDAsync_v2", station.landing, station.pinned_address, size, side)
            call("cuEventRecord", station.arrived, side)
            call("cuStreamWaitEvent", stream, station.arrived, 0)
            call("cuMemcpyDtoDAsync_v2", address, station.landing, size, stream)
        call("cuEventRecord", station.emptied, stream)
