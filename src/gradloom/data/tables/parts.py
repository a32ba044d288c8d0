"""Work on a long table, in parts that fit the cache and on several cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gradloom import settings

_Result = TypeVar("_Result")
_MOST_THREADS = 2  # NumPy lets go of Python's lock only inside each call, so more would queue


def in_parts(work: Callable[[slice], _Result], length: int, size: int) -> list[_Result]:
    """The results for each `size` of `length` items, in order."""
    parts = [slice(start, min(start + size, length)) for start in range(0, length, size)]
    threads = min(_MOST_THREADS, settings.thread_count() or os.cpu_count() or 1, len(parts) // 4)
    if threads < 2:
        return [work(part) for part in parts]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, parts))
