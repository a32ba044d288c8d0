"""Records a plan's launches into command buffers, and replays them.

A command buffer names its memory for good, but a step's arguments and results move from run to
run. The pool hands out the same few blocks in turn, so a recording is kept for each set of blocks
that has been seen lately. A long plan is recorded in segments, so that a new block costs only the
recording of the segments that use it.
"""

import itertools
import operator
import time
import weakref
from collections.abc import Iterable, Sequence
from ctypes import byref, c_uint64
from typing import Any, NamedTuple

import numpy as np

from gradloom.backends.compiled import Function, Program
from gradloom.backends.pool import Block
from gradloom.backends.vulkan import structures as vk
from gradloom.backends.vulkan.dispatches import Dispatch, slices, submissions
from gradloom.backends.vulkan.pipelines import Layout
from gradloom.backends.vulkan.queue import BEFORE_KERNELS, BETWEEN_KERNELS, Queue
from gradloom.kernel.plan import Launch, Plan

_DISPATCHES_A_SEGMENT = 64
_RECORDINGS_KEPT = 16  # of each segment
_COMPUTE = 1  # the bind point
_BOTTOM_OF_PIPE = 0x2000
_TIMESTAMPS = 2  # the type of query
_WAIT_FOR_64_BITS = 0x3


class _Recording(NamedTuple):
    commands: int
    sets: dict[Launch, tuple[Layout, int]]


class _Segment:
    def __init__(self, dispatches: Sequence[Dispatch]) -> None:
        self.dispatches = dispatches
        self.blocks_of = operator.itemgetter(*{x for own in dispatches for x in own.launch.slots})
        self.recordings: dict[Any, _Recording] = {}  # by their blocks, the oldest first


def _recycle(queue: Queue, recording: _Recording) -> None:
    def return_sets() -> None:
        for layout, taken in recording.sets.values():
            layout.spare_sets.append(taken)

    queue.recycle(recording.commands)
    queue.clean_ups.append(return_sets)


def _recycle_all(queue: Queue, segments: Iterable[_Segment]) -> None:
    for segment in segments:
        for recording in segment.recordings.values():
            _recycle(queue, recording)


class VulkanProgram(Program):
    def __init__(
        self, queue: Queue, plan: Plan, functions: list[Function], most_work: int, replayed: bool
    ) -> None:
        """`most_work` is for one submission. Only a `replayed` plan keeps its recordings."""
        super().__init__(plan, functions)
        self._queue, self._most_work, self._replayed = queue, most_work, replayed
        size = _DISPATCHES_A_SEGMENT
        self._submissions = [
            [_Segment(run[first : first + size]) for first in range(0, len(run), size)]
            for run in submissions(plan, most_work)
        ]
        segments = [*itertools.chain(*self._submissions)]
        weakref.finalize(self, _recycle_all, queue, segments).atexit = False

    def run(self, blocks: list[Block]) -> None:
        self._bound = blocks  # so there is nothing to bind: `start` finds recordings by them
        super().run(blocks)

    def bind(self, launch: int, blocks: list[Block]) -> None:
        raise AssertionError("A recording is made with its blocks.")

    def start(self) -> None:
        queue, blocks = self._queue, self._bound
        for segments in self._submissions:
            for segment in segments:
                if not self._replayed:
                    recording = self._record(segment.dispatches, is_reused=False)
                    queue.add(recording.commands)
                    _recycle(queue, recording)
                    continue
                known, key = segment.recordings, segment.blocks_of(blocks)
                if (found := known.get(key)) is None:
                    if len(known) == _RECORDINGS_KEPT:
                        _recycle(queue, known.pop(next(iter(known))))
                    found = known[key] = self._record(segment.dispatches, is_reused=True)
                queue.add(found.commands)
            queue.submit()

    def _record(self, dispatches: Iterable[Dispatch], *, is_reused: bool) -> _Recording:
        recording = _Recording(self._queue.begin(is_reused=is_reused), {})
        self._queue.barrier(recording.commands, BEFORE_KERNELS)
        for number, dispatch in enumerate(dispatches):
            if number and dispatch.waits:
                self._queue.barrier(recording.commands, BETWEEN_KERNELS)
            self._dispatch(recording, dispatch)
        self._queue.end(recording.commands)
        return recording

    def _dispatch(self, recording: _Recording, dispatch: Dispatch) -> None:
        run, (commands, sets) = self._queue.gpu.run, recording
        launch, columns = dispatch.launch, dispatch.columns
        pipeline = self._functions[launch.kernel].handle
        layout = pipeline.layout
        if launch not in sets:
            sets[launch] = layout, layout.set_for([self._bound[slot] for slot in launch.slots])
        bound = byref(c_uint64(sets[launch][1]))
        run("vkCmdBindPipeline", commands, _COMPUTE, pipeline.handle)
        run("vkCmdBindDescriptorSets", commands, _COMPUTE, layout.handle, 0, 1, bound, 0, None)
        run("vkCmdDispatchBase", commands, columns.start, 0, 0, len(columns), dispatch.rows, 1)

    def run_timed(self) -> list[float]:
        """Launches run in the plan's order, each alone, with a timestamp after each."""
        gpu = self._queue.gpu
        if not (bits := gpu.adapter.families[gpu.families[0]].timestamp_bits):
            return [self._time_on_host(launch) for launch in self.plan.launches]
        seconds: list[float] = []
        for launches in self.plan.submissions(self._most_work):
            ticks = np.diff(self._timestamps(launches)) & np.uint64(2**bits - 1)
            seconds += (ticks * (gpu.adapter.limits.timestamp_period / 1e9)).tolist()
        return seconds

    def _timestamps(self, launches: Sequence[Launch]) -> Any:
        """The GPU's clock before the first launch, and after each."""
        queue, gpu, count = self._queue, self._queue.gpu, len(launches) + 1
        pool = gpu.create("QueryPool", vk.QueryPoolCreateInfo(query_type=_TIMESTAMPS, count=count))
        recording = _Recording(queue.begin(), {})
        gpu.run("vkCmdResetQueryPool", recording.commands, pool, 0, count)
        gpu.run("vkCmdWriteTimestamp", recording.commands, _BOTTOM_OF_PIPE, pool, 0)
        for number, launch in enumerate(launches, 1):
            recording = self._record_alone(recording, launch)
            gpu.run("vkCmdWriteTimestamp", recording.commands, _BOTTOM_OF_PIPE, pool, number)
        self._submit_once(recording)
        queue.wait()
        ticks = np.empty(count, np.uint64)
        results = (ticks.nbytes, ticks.ctypes.data, ticks.itemsize, _WAIT_FOR_64_BITS)
        gpu.call("vkGetQueryPoolResults", gpu.handle, pool, 0, count, *results)
        gpu.destroy("QueryPool", pool)
        return ticks

    def _record_alone(self, recording: _Recording, launch: Launch) -> _Recording:
        """Add a launch after a barrier, and return the recording in which its last slice is."""
        for dispatch in slices(self.plan, launch, waits=True):
            if dispatch.columns.start:
                self._submit_once(recording)
                recording = _Recording(self._queue.begin(), {})
            self._queue.barrier(recording.commands, BEFORE_KERNELS)
            self._dispatch(recording, dispatch)
        return recording

    def _submit_once(self, recording: _Recording) -> None:
        self._queue.end(recording.commands)
        self._queue.add(recording.commands)
        _recycle(self._queue, recording)
        self._queue.submit()

    def _time_on_host(self, launch: Launch) -> float:
        """For a queue that has no timestamps."""
        self._queue.wait()
        began = time.perf_counter()
        self._submit_once(self._record_alone(_Recording(self._queue.begin(), {}), launch))
        self._queue.wait()
        return time.perf_counter() - began
