"""Shares the compiling of many kernels with child processes, as LLVM takes one thread at a time."""

import contextlib
import json
import os
import queue
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gradloom.backends import llvm, optimiser, progress
from gradloom.backends.host import python_executable
from gradloom.backends.optimiser import Machine

# Characters of source that take about as long to compile as a child takes to start.
_START = 60_000
_MOST_PROCESSES = 12  # each takes about 100 MB


def _compile_here(source: str, machine: Machine) -> bytes:
    with llvm.lock:
        return optimiser.machine_code(source, machine)


class _Child:
    """A process that answers each line of source with a line of code."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", optimiser.__file__],  # -P keeps its folder out of the path
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
        )

    def compile(self, source: str, machine: Machine) -> bytes:
        """If the child fails in any way, this process does the work and reports any error."""
        questions, answers = self._process.stdin, self._process.stdout
        assert questions is not None and answers is not None
        try:
            questions.write(f"{json.dumps([source, machine])}\n".encode())
            questions.flush()
            return bytes.fromhex(json.loads(answers.readline()))
        except (OSError, ValueError):
            self._process.kill()  # or its next answer could be taken for another source's
            return _compile_here(source, machine)

    def end(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:
            pass  # leaving the block closes the pipes and waits


def compile_all(
    sources: Sequence[str],
    machine: Machine,
    cores: int,
    finish: Callable[[str, bytes], bytes] = lambda _, code: code,
) -> dict[str, bytes]:
    """Each source's code. `finish` takes the two on from there, while LLVM does the next source."""
    progress.expect_kernels(len(sources))
    idle: queue.SimpleQueue[Callable[[str, Machine], bytes]] = queue.SimpleQueue()
    idle.put(_compile_here)

    def build(source: str) -> bytes:
        compiler = idle.get()
        try:
            code = compiler(source, machine)
        finally:
            idle.put(compiler)
        code = finish(source, code)
        progress.count_kernel()
        return code

    if len(sources) < 2 or cores < 2:
        return {source: build(source) for source in sources}
    processes = min(cores, _MOST_PROCESSES, len(sources), sum(map(len, sources)) // (2 * _START))
    with contextlib.ExitStack() as children, ThreadPoolExecutor(cores) as threads:
        longest_first = sorted(sources, key=len, reverse=True)
        codes = threads.map(build, longest_first)
        with contextlib.suppress(OSError):  # the system may allow no more processes
            for _ in range(processes - 1 if python_executable() else 0):
                children.callback((child := _Child()).end)
                idle.put(child.compile)
        return dict(zip(longest_first, codes, strict=True))
