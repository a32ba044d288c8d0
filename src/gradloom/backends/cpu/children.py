"""Shares the compiling of many kernels with child processes, as LLVM takes one thread at a time."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gradloom.backends import optimiser

# Characters of source that take about as long to compile as a child takes to start.
_START = 60_000
_MOST_PROCESSES = 8


def _shares(sources: Sequence[str], cores: int) -> list[list[str]]:
    """Divide the sources evenly among processes. The first share is for this process."""
    count = min(cores, _MOST_PROCESSES, sum(map(len, sources)) // (2 * _START))
    shares: list[list[str]] = [[] for _ in range(max(count, 1))]
    loads = [0] + [_START] * (count - 1)
    for source in sorted(sources, key=len, reverse=True):
        idlest = loads.index(min(loads))
        shares[idlest].append(source)
        loads[idlest] += len(source)
    return [shares[0], *filter(None, shares[1:])]


def _in_child(processor: Sequence[str], sources: list[str]) -> dict[str, bytes]:
    """The object code that a child process compiles, or nothing if it fails in any way."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", optimiser.__file__],  # -P keeps its folder out of the path
            input=json.dumps([processor, sources]).encode(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            capture_output=True,
            check=True,
        )
        return dict(zip(sources, map(bytes.fromhex, json.loads(child.stdout)), strict=True))
    except (OSError, ValueError, subprocess.CalledProcessError):
        return {}


def compile_all(
    sources: Sequence[str], processor: Sequence[str], cores: int, here: Callable[[str], bytes]
) -> dict[str, bytes]:
    """Each source's object code. `here` makes the same in this process, and reports any error."""
    # A frozen program's executable is the program itself, not Python.
    has_python = bool(sys.executable) and not getattr(sys, "frozen", False)
    own, *others = _shares(sources, cores if has_python else 1)
    with ThreadPoolExecutor(_MOST_PROCESSES) as threads:
        answers = [threads.submit(_in_child, processor, share) for share in others]
        compiled = {source: here(source) for source in own}
    for answer in answers:
        compiled |= answer.result()
    return {source: compiled.get(source) or here(source) for source in sources}
