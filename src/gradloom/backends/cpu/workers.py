"""The work-stealing thread pool that runs a step's tasks. A whole step is one call into workers.ll.

A step is a sequence of *stages*, and the tasks within a stage are independent. Threads meet at a
*board*, where each has a share of the current stage. A thread gets the same share in every step, so
the weights that it updates and the rows that it computes stay in its own cache. One that has
finished steals tasks from the end of another's share. So no thread has to take part, and a sleeping
or descheduled one holds nobody up.
"""

import atexit
import ctypes
import sys
import threading
from pathlib import Path

import numpy as np

from gradloom.backends.cpu.jit import Jit, Processor
from gradloom.backends.cpu.memory import separate_memory
from gradloom.dtypes import Array

SCRATCH_BYTES = 4 * 2**20  # for each thread; only what kernels touch becomes resident
_LINE_WORDS = 16
# About half a millisecond: long enough to last from one step to the next.
_SPINS_BEFORE_SLEEP = 20_000

_POINTER, _NUMBER = ctypes.c_void_p, ctypes.c_int64
_Work = ctypes.CFUNCTYPE(None, _POINTER, _NUMBER, _POINTER, _NUMBER, _POINTER, _NUMBER)


def runtime_source(processor: Processor) -> str:
    names = ["workers.ll", "workers_x86.ll" if processor.is_x86 else "workers_other.ll"]
    return "".join(Path(__file__).with_name(name).read_text() for name in names)


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def task_table(launches: Array, threads: int) -> Array:
    """workers.ll's Tasks, for launches given as rows of (kernel, buffers, groups, stage)."""
    kernels, buffers, counts, stages = launches.repeat(launches[:, 2], 0).T
    groups = np.arange(len(counts)) - (launches[:, 2].cumsum() - launches[:, 2]).repeat(
        launches[:, 2]
    )
    tasks = np.stack([kernels, buffers, groups, stages.searchsorted(stages, "right")], 1)
    # A thread's share is a contiguous range of the table. In this order, that range holds some
    # tasks of each launch in the stage.
    return tasks[np.lexsort([groups * threads // counts, stages])]


class Workers:
    def __init__(self, jit: Jit, processor: Processor, threads: int) -> None:
        self._runtime = jit.load(runtime_source(processor), "work")
        self._work = _Work(self._runtime.address)
        self._board = separate_memory(8 * _LINE_WORDS * (2 + threads)).bytes.view(np.int64)
        self._board[:] = 0
        self._board[:2] = threads, _yield_function()
        self._scratch = separate_memory(SCRATCH_BYTES)
        self._own_arguments = (self._board.ctypes.data, 0, self._scratch.address, 0)
        self._is_ending = False
        # A helper sleeps on its own lock, and is woken by releasing it.
        self._alarms = [threading.Lock() for _ in range(threads - 1)]
        self._helpers = [
            threading.Thread(target=self._help, args=(number, alarm), name="gradloom", daemon=True)
            for number, alarm in enumerate(self._alarms, 1)
        ]
        for alarm, helper in zip(self._alarms, self._helpers, strict=True):
            alarm.acquire()
            helper.start()
        atexit.register(self._end)

    def _help(self, number: int, alarm: threading.Lock) -> None:
        scratch = separate_memory(SCRATCH_BYTES)
        arguments = (self._board.ctypes.data, number, scratch.address, _SPINS_BEFORE_SLEEP)
        while alarm.acquire() and not self._is_ending:
            self._work(*arguments, None, 0)

    def _wake(self, count: int) -> None:
        for alarm in self._alarms[:count]:
            if alarm.locked():
                alarm.release()

    def run(self, tasks: int, count: int, helpers: int) -> None:
        """Run `count` tasks at address `tasks`, with up to so many helpers, and wait for them."""
        self._wake(helpers)
        self._work(*self._own_arguments, tasks, count)

    def _end(self) -> None:
        """No thread may still be spinning when the interpreter unloads its code."""
        self._is_ending = True
        self._wake(len(self._alarms))
        for helper in self._helpers:
            helper.join(1)
