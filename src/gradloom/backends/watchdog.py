"""Keeps a GPU's work in pieces that are too short for its watchdog.

Windows resets a GPU that spends two seconds on one submission (timeout detection and recovery), and
macOS ends work that holds up the desktop. So a plan goes to the driver in several submissions, and
a long launch in *slices*, each with some of its groups. The results are the same.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import Device, Executable
from gradloom.backends.timing import race
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import Graph, capture
from gradloom.kernel.plan import Plan

Call = TypeVar("Call")

# In the units of `Cost.work`: 0.1 s on a slow GPU, and 50 ms on a slow multiprocessor.
_WORK_FOR_A_GPU = 2 * 10**10
_WORK_FOR_A_PROCESSOR = 5 * 10**9
_SECONDS_A_SLICE = 0.1
_SIDE = 2048  # of the timed product, whose work is a little less than _WORK_FOR_A_GPU
_ROUNDS = 6  # the first of which warms up


def short_work(multiprocessors: int = 0) -> int:
    """The work that is short even for a slow GPU with so many multiprocessors."""
    return max(_WORK_FOR_A_GPU, _WORK_FOR_A_PROCESSOR * multiprocessors)


def work_a_second(
    device: Device, prepare: Callable[[Graph], Executable], wait: Callable[[], None]
) -> int:
    """The device's speed at one float32 product. It is timed once, and then kept in the cache."""
    key = digest("work a second", device.info.description, device.info.driver)
    if (stored := read_entry("checks", key)) is not None:
        return int(stored)
    x = build.leaf((_SIDE, _SIDE), DType.FLOAT32)
    product, inputs = prepare(capture([build.matmul(x, x)])[0]), [device.zeros(x.dtype, x.size)]
    (seconds,) = race([lambda: product.run(inputs)], wait, _ROUNDS)
    speed = int(2 * _SIDE**3 / seconds)
    write_entry("checks", key, b"%d" % speed)
    return speed


def slice_long_launches(plan: Plan, short: int, processors: int, speed: Callable[[], int]) -> None:
    """Give slices to the kernels that would be long on a device for which `short` work is short.

    `speed` gives the work that it does in a second, and is called only if some launch may be long.
    """
    works = {x.kernel: x.cost.work for x in plan.launches if x.cost.work >= 2 * short}
    if not works:
        return
    work_a_slice = max(short, int(_SECONDS_A_SLICE * speed()))
    for number, work in works.items():
        kernel = plan.kernels[number]
        # A slice that left processors idle would take no less time than one that fills them.
        slices = min(work // work_a_slice, kernel.groups // processors, kernel.grid[0])
        plan.kernels[number] = kernel._replace(slices=max(slices, 1))


def submissions(plan: Plan, short: int, calls: Sequence[Sequence[Call]]) -> Iterator[list[Call]]:
    """`calls` has a call for each slice of each launch. A launch's slices go in separate lists."""
    waiting = iter(calls)
    for launches in plan.submissions(short):
        batch = []
        for _ in launches:
            first, *others = next(waiting)
            batch.append(first)
            for call in others:
                yield batch
                batch = [call]
        yield batch


def seconds_by_launch(plan: Plan, seconds: Sequence[float]) -> list[float]:
    """Add up the seconds of each launch's slices."""
    counts = [plan.kernels[launch.kernel].slices for launch in plan.launches]
    totals: list[float] = np.add.reduceat(seconds, np.cumsum([0, *counts[:-1]])).tolist()
    return totals
