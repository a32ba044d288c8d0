"""Runs NumPy's work on a long table on several cores, a slice at a time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gradloom import settings

_Result = TypeVar("_Result")
_MOST_THREADS = 2  # NumPy lets go of Python's lock only inside each call, so more would queue


def map_slices(work: Callable[[slice], _Result], length: int, size: int) -> list[_Result]:
    """Cuts `length` items into slices of `size`, and gives the result of each, in order."""
    slices = [slice(start, min(start + size, length)) for start in range(0, length, size)]
    threads = min(_MOST_THREADS, settings.thread_count() or os.cpu_count() or 1, len(slices) // 4)
    if threads < 2:
        return list(map(work, slices))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, slices))
