"""The threads that run a step's tasks. A whole step is one call into workers.ll.

Threads meet at a *board* of three counters that only grow: tasks published, claimed and done.
Tasks are claimed in order, and one that depends on the first n waits until n are done. No thread
has to take part, so a sleeping or descheduled one holds nobody up.
"""

import atexit
import ctypes
import sys
import threading
from pathlib import Path

import numpy as np

from gradloom.backends.cpu.jit import Jit, Processor
from gradloom.dtypes import Array
from gradloom.render.llvm import BUFFER_ALIGNMENT

SCRATCH_BYTES = 4 * 2**20  # for each thread; only what kernels touch becomes resident
_BOARD_WORDS = 48  # the counters stand in separate cache lines
_YIELD_WORD = 35
# About half a millisecond: long enough to last from one step to the next.
_SPINS_BEFORE_SLEEP = 20_000

_Work = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
)


def aligned_bytes(size: int) -> Array:
    memory = np.empty(size + BUFFER_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % BUFFER_ALIGNMENT
    return memory[start : start + size]


def runtime_source(processor: Processor) -> str:
    names = ["workers.ll", "workers_x86.ll" if processor.is_x86 else "workers_other.ll"]
    return "".join(Path(__file__).with_name(name).read_text() for name in names)


def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Workers:
    def __init__(self, jit: Jit, processor: Processor, threads: int) -> None:
        self._runtime = jit.load(runtime_source(processor), "work")
        self._work = _Work(self._runtime.address)
        self._board = aligned_bytes(8 * _BOARD_WORDS).view(np.int64)
        self._board[:] = 0
        self._board[_YIELD_WORD] = _yield_function()
        self._scratch = aligned_bytes(SCRATCH_BYTES)
        self._own_arguments = (self._board.ctypes.data, self._scratch.ctypes.data, 0)
        self._is_ending = False
        # A helper sleeps on its own lock, and is woken by releasing it.
        self._alarms = [threading.Lock() for _ in range(threads - 1)]
        self._helpers = [
            threading.Thread(target=self._help, args=(alarm,), name="gradloom", daemon=True)
            for alarm in self._alarms
        ]
        for alarm, helper in zip(self._alarms, self._helpers, strict=True):
            alarm.acquire()
            helper.start()
        atexit.register(self._end)

    def _help(self, alarm: threading.Lock) -> None:
        scratch = aligned_bytes(SCRATCH_BYTES)
        arguments = (self._board.ctypes.data, scratch.ctypes.data, _SPINS_BEFORE_SLEEP, None, 0)
        while alarm.acquire() and not self._is_ending:
            self._work(*arguments)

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
