"""Copies between the host and the device, and within the device."""

import functools
from collections import deque
from ctypes import c_uint64

import numpy as np

from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.loader import DEVICE_LOST, VulkanError
from gradloom.backends.vulkan.memory import (
    DEVICE_LOCAL,
    HOST_CACHED,
    MAPPABLE,
    Chunk,
    Region,
    memory_types,
)
from gradloom.backends.vulkan.queue import BEFORE_COPY, BEFORE_HOST, Queue
from gradloom.dtypes import Array

_STAGES = 8
_STAGE_BYTES = 2 * 2**20
_READBACK_BYTES = 8 * 2**20
_ALIGNMENT = 256
_MARK_BYTES = 4
# Below this, a copy is over sooner than two queues could agree on it.
_SMALLEST_OVERLAPPED = 2**20
# Reading memory that the host does not cache is so slow that a copy by the GPU pays from here on.
_LARGEST_UNCACHED_READ = 4096

_Place = tuple[Chunk, int]  # a chunk, and a byte in it


class _Stage:
    """A part of the staging buffer, which takes uploads until it is full."""

    def __init__(self, start: int) -> None:
        self.start, self.used = start, 0
        self.batch = -1  # the last one that reads it
        self.arrived: int | None = None  # a semaphore


class Transfers:
    """An upload waits for nothing: the host fills a ring of staging memory while a step runs.

    The target may still be in use by that step. So on a card with a copy engine, a second queue
    takes a large upload across the bus to a landing buffer meanwhile, and the main queue moves it
    on when its turn comes. Unified memory is read in place, and written in place by an idle device.
    """

    def __init__(self, queue: Queue, side_queue: Queue | None, *, is_unified: bool) -> None:
        self._queue, self._side_queue, self._is_unified = queue, side_queue, is_unified
        self._gpu = queue.gpu
        self._stages = deque(_Stage(number * _STAGE_BYTES) for number in range(_STAGES))
        self._mark = Chunk(self._gpu, _MARK_BYTES, memory_types(self._gpu, MAPPABLE, HOST_CACHED))
        if not is_unified:  # so that a card that is full can still be read and written
            _ = self._staging, self._readback, side_queue and self._landing

    @functools.cached_property
    def _staging(self) -> Chunk:
        types = memory_types(self._gpu, MAPPABLE)
        return Chunk(self._gpu, _STAGES * _STAGE_BYTES, types, self._gpu.families)

    @functools.cached_property
    def _landing(self) -> Chunk:
        types = memory_types(self._gpu, DEVICE_LOCAL)
        return Chunk(self._gpu, _STAGES * _STAGE_BYTES, types, self._gpu.families)

    @functools.cached_property
    def _readback(self) -> Chunk:
        return Chunk(self._gpu, _READBACK_BYTES, memory_types(self._gpu, MAPPABLE, HOST_CACHED))

    def _record_copy(self, queue: Queue, source: _Place, target: _Place, size: int) -> int:
        commands = queue.begin()
        if queue is self._queue:
            queue.barrier(commands, BEFORE_COPY)
        extent = (c_uint64 * 3)(source[1], target[1], size)
        self._gpu.run("vkCmdCopyBuffer", commands, source[0].buffer, target[0].buffer, 1, extent)
        return commands

    def copy(self, source: Region, target: Region, size: int) -> None:
        places = (source.chunk, source.start), (target.chunk, target.start)
        self._queue.add_once(self._record_copy(self._queue, *places, size))

    def write(self, target: Region, values: Array) -> None:
        data = values.view(np.uint8)
        if self._is_unified and data.size > _STAGES * _STAGE_BYTES:
            self._queue.wait()  # as the ring would have to
        if self._is_unified and self._queue.is_idle:
            target.bytes[: data.size] = data
            return
        for start in range(0, data.size, _STAGE_BYTES):
            self._send(data[start : start + _STAGE_BYTES], (target.chunk, target.start + start))

    def _send(self, data: Array, target: _Place) -> None:
        queue, side_queue, stage = self._queue, self._side_queue, self._stages[0]
        is_overlapped = side_queue is not None and data.size >= _SMALLEST_OVERLAPPED
        # A stage has one semaphore, so an upload that needs it starts a new stage.
        if is_overlapped or stage.used + data.size > _STAGE_BYTES:
            if stage.batch == queue.batch:
                queue.submit(closes_batch=True)
            self._stages.rotate()
            stage = self._stages[0]
            queue.wait_for(stage.batch)
            stage.used = 0
        start = stage.start + stage.used
        stage.used += data.size + -data.size % _ALIGNMENT
        self._staging.bytes[start : start + data.size] = data
        staged = self._staging, start
        if side_queue is None or not is_overlapped:
            queue.add_once(self._record_copy(queue, staged, target, data.size))
        else:
            stage.arrived = stage.arrived or self._gpu.create("Semaphore", vk.SemaphoreCreateInfo())
            landed = self._landing, start
            across = self._record_copy(side_queue, staged, landed, data.size)
            side_queue.submit_alone(across, [], [stage.arrived])
            onward = self._record_copy(queue, landed, target, data.size)
            queue.submit_alone(onward, [stage.arrived], [])
            queue.recycle(onward)
            queue.clean_ups.append(lambda: side_queue.reuse(across))
        stage.batch = queue.batch

    def read(self, source: Region, values: Array) -> None:
        data, queue = values.view(np.uint8), self._queue
        is_quick = source.chunk.flags & HOST_CACHED or data.size <= _LARGEST_UNCACHED_READ
        if self._is_unified and is_quick:
            queue.barrier(commands := queue.begin(), BEFORE_COPY)
            self._finish_for_host(commands)
            data[:] = source.bytes[: data.size]
            return
        for start in range(0, data.size, _READBACK_BYTES):
            part, place = (
                data[start : start + _READBACK_BYTES],
                (source.chunk, source.start + start),
            )
            self._finish_for_host(self._record_copy(queue, place, (self._readback, 0), part.size))
            part[:] = self._readback.bytes[: part.size]

    def _finish_for_host(self, commands: int) -> None:
        """A wait on a lost device may report success, so the GPU shows by a mark that it ran."""
        mark = self._mark
        mark.bytes[0] = 0
        self._gpu.run("vkCmdFillBuffer", commands, mark.buffer, 0, _MARK_BYTES, 0x01010101)
        self._queue.barrier(commands, BEFORE_HOST)
        self._queue.add_once(commands)
        self._queue.wait()
        if not mark.bytes[0]:
            raise VulkanError("a check of the GPU's work", DEVICE_LOST)
