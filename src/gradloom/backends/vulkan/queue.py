"""Submits command buffers, and knows when the GPU has finished with them.

A fence costs about as much as a submission. So submissions are counted in numbered batches, and
only the last submission of a batch signals a fence, which also covers all earlier ones.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_uint32, c_uint64
from typing import Any, NamedTuple

from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.gpu import Gpu
from gradloom.backends.vulkan.loader import TIMEOUT

_COMPUTE_SHADER, TRANSFER, _HOST = 0x800, 0x1000, 0x4000  # stages
_SHADER_WRITE, _TRANSFER_WRITE = 0x40, 0x1000
_SHADER_ACCESS, _TRANSFER_ACCESS, _HOST_READ = 0x68, 0x1800, 0x2000
_RESET_EACH_BUFFER = 0x2
_ONE_TIME, _SIMULTANEOUS = (vk.CommandBufferBeginInfo(flags=flags) for flags in (0x1, 0x4))

_SUBMISSIONS_A_BATCH = 8
_BATCHES_AHEAD = 8  # how far the host may run ahead of the GPU
_MOST_PENDING = 32  # command buffers in one submission
_POLLING_SECONDS = 0.002
_WAIT_NANOSECONDS = 10**8  # between two chances for Python to notice Ctrl-C


class Barrier(NamedTuple):
    earlier_stages: int
    later_stages: int
    memory: Any


def _barrier(earlier_stages: int, writes: int, later_stages: int, accesses: int) -> Barrier:
    memory = vk.MemoryBarrier(earlier_access=writes, later_access=accesses)
    return Barrier(earlier_stages, later_stages, memory)


_ALL_WORK = (_COMPUTE_SHADER | TRANSFER, _SHADER_WRITE | _TRANSFER_WRITE)
BETWEEN_KERNELS = _barrier(_COMPUTE_SHADER, _SHADER_WRITE, _COMPUTE_SHADER, _SHADER_ACCESS)
BEFORE_KERNELS = _barrier(*_ALL_WORK, _COMPUTE_SHADER, _SHADER_ACCESS)
BEFORE_COPY = _barrier(*_ALL_WORK, TRANSFER, _TRANSFER_ACCESS)
BEFORE_HOST = _barrier(*_ALL_WORK, _HOST, _HOST_READ)


class _Batch(NamedTuple):
    fence: Any  # an array of one
    clean_ups: list[Callable[[], None]]


class Queue:
    def __init__(self, gpu: Gpu, family: int) -> None:
        self.gpu = gpu
        handle = c_uint64()
        gpu.run("vkGetDeviceQueue", gpu.handle, family, 0, byref(handle))
        self._handle = handle.value
        description = vk.CommandPoolCreateInfo(flags=_RESET_EACH_BUFFER, family=family)
        self._pool = gpu.create("CommandPool", description)
        self._spare_buffers: list[int] = []
        self._spare_fences: list[Any] = []
        self._pending = (c_uint64 * _MOST_PENDING)()
        self._submission = vk.SubmitInfo(command_buffers=self._pending)
        self._submission_address = addressof(self._submission)
        # A software driver needs the core itself.
        self._polling_seconds = 0 if gpu.adapter.kind == "software" else _POLLING_SECONDS
        self._submitted = 0  # in the open batch
        self._running: deque[_Batch] = deque()
        self.batch = 0  # the number of the open one
        # What to call once the work that has been queued so far has ended. Destructors run at any
        # time and on any thread, so they only append here.
        self.clean_ups: deque[Callable[[], None]] = deque()

    # Recording.

    def begin(self, *, is_reused: bool = False) -> int:
        """A command buffer that is ready for commands. `recycle` takes it back."""
        gpu = self.gpu
        if self._spare_buffers:
            commands = self._spare_buffers.pop()
        else:
            request = vk.CommandBufferAllocateInfo(pool=self._pool, count=1)
            commands = gpu.get("vkAllocateCommandBuffers", gpu.handle, request)
        gpu.call("vkBeginCommandBuffer", commands, _SIMULTANEOUS if is_reused else _ONE_TIME)
        return commands

    def barrier(self, commands: int, barrier: Barrier) -> None:
        earlier, later, memory = barrier
        self.gpu.run("vkCmdPipelineBarrier", commands, earlier, later, 0, 1, memory, 0, 0, 0, 0)

    def end(self, commands: int) -> None:
        self.gpu.call("vkEndCommandBuffer", commands)

    def recycle(self, commands: int) -> None:
        """Take back a command buffer once the work that has been queued so far has ended."""
        self.clean_ups.append(lambda: self.reuse(commands))

    def reuse(self, commands: int) -> None:
        """Take back a command buffer that is known to have run."""
        self._spare_buffers.append(commands)

    # Submitting.

    def add(self, commands: int) -> None:
        """Queue a command buffer, which starts with the next submission."""
        if self._submission.count == _MOST_PENDING:
            self.submit()
        self._pending[self._submission.count] = commands
        self._submission.count += 1

    def add_once(self, commands: int) -> None:
        """End a command buffer, queue it, and recycle it when it has run."""
        self.end(commands)
        self.add(commands)
        self.recycle(commands)

    def submit(self, *, closes_batch: bool = False) -> None:
        self._submitted += 1
        if not closes_batch and self._submitted < _SUBMISSIONS_A_BATCH:
            self._send(None)
            return
        if self._spare_fences:
            fence = self._spare_fences.pop()
        else:
            fence = vk.array(c_uint64, [self.gpu.create("Fence", vk.FenceCreateInfo())])
        self._send(fence[0])
        clean_ups = [self.clean_ups.popleft() for _ in range(len(self.clean_ups))]
        self._running.append(_Batch(fence, clean_ups))
        self.batch, self._submitted = self.batch + 1, 0
        self.wait_for(self.batch - 1 - _BATCHES_AHEAD)

    def _send(self, fence: int | None) -> None:
        try:
            self.gpu.call("vkQueueSubmit", self._handle, 1, self._submission_address, fence)
        finally:
            self._submission.count = 0

    def submit_alone(self, commands: int, waits: Sequence[int], signals: Sequence[int]) -> None:
        """End and submit the command buffer of a copy that waits for or signals semaphores."""
        if self._submission.count:
            self.submit()
        self.end(commands)
        submission = vk.SubmitInfo(
            wait_count=len(waits),
            waits=vk.array(c_uint64, waits),
            wait_stages=vk.array(c_uint32, [TRANSFER] * len(waits)),
            count=1,
            command_buffers=vk.array(c_uint64, [commands]),
            signal_count=len(signals),
            signals=vk.array(c_uint64, signals),
        )
        self.gpu.call("vkQueueSubmit", self._handle, 1, submission, None)
        self._submitted += 1

    # Waiting.

    @property
    def is_idle(self) -> bool:
        """Whether all work is known to have ended."""
        return not (self._running or self._submitted or self._submission.count)

    def wait_for(self, batch: int) -> None:
        """Wait until the batch with this number has ended."""
        gpu = self.gpu
        if batch == self.batch:
            self.submit(closes_batch=True)
        while self.batch - len(self._running) <= batch:
            fence, clean_ups = self._running[0]
            self._wait_for_fence(fence)
            self._running.popleft()
            gpu.call("vkResetFences", gpu.handle, 1, fence)
            self._spare_fences.append(fence)
            for clean_up in clean_ups:
                clean_up()

    def _wait_for_fence(self, fence: Any) -> None:
        """Poll at first, since a thread that sleeps wakes later than a small step ends."""
        gpu, polls_until = self.gpu, time.perf_counter() + self._polling_seconds
        timeout = 0
        while gpu.call("vkWaitForFences", gpu.handle, 1, fence, True, timeout) == TIMEOUT:
            timeout = 0 if time.perf_counter() < polls_until else _WAIT_NANOSECONDS

    def wait(self) -> None:
        if not self.is_idle:
            self.wait_for(self.batch)
