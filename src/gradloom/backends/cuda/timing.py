"""Times launches by the GPU's own clock, with an event between each and the next."""

import ctypes
import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from gradloom.backends.cuda.driver import TIMED_EVENT, Driver, KernelNode

# With their events, these fit in the driver's queue, which blocks the host when it is full.
_LAUNCHES_QUEUED = 128
# Should the host be blocked all the same, the stream goes on after this long.
_LONGEST_HOLD_SECONDS = 0.25

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def time_launches(driver: Driver, stream: int, nodes: Sequence[KernelNode]) -> list[float]:
    """Launch each node once, in order, and return the seconds that each took."""
    seconds: list[float] = []
    with ExitStack() as cleanup:
        events = []
        for _ in range(min(len(nodes), _LAUNCHES_QUEUED) + 1):
            events.append(driver.get("cuEventCreate", TIMED_EVENT))
            cleanup.callback(driver.call, "cuEventDestroy_v2", events[-1])
        for first in range(0, len(nodes), _LAUNCHES_QUEUED):
            queued = nodes[first : first + _LAUNCHES_QUEUED]
            with _held_back(driver, stream):
                driver.call("cuEventRecord", events[0], stream)
                for node, end in zip(queued, events[1:], strict=False):
                    driver.launch(node, stream)
                    driver.call("cuEventRecord", end, stream)
            pairs = itertools.pairwise(events[: len(queued) + 1])
            seconds += [_seconds_between(driver, *pair) for pair in pairs]
    return seconds


@contextmanager
def _held_back(driver: Driver, stream: int) -> Iterator[None]:
    """What the block queues starts when the block ends, and is waited for.

    A short kernel takes less time to run than to launch, so its events would time the host.
    """
    gate = threading.Lock()
    gate.acquire()
    wait_at_gate = _HostFunction(lambda _: gate.acquire(timeout=_LONGEST_HOLD_SECONDS))
    try:
        driver.call("cuLaunchHostFunc", stream, wait_at_gate, None)
        yield
    finally:
        gate.release()
        driver.call("cuStreamSynchronize", stream)  # which also keeps the callback alive


def _seconds_between(driver: Driver, start: int, end: int) -> float:
    milliseconds = ctypes.c_float()
    driver.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
    return milliseconds.value / 1e3
