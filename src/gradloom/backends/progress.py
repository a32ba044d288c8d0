"""A line on the terminal while compiling takes more than a second. It is erased afterwards."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

from gradloom import settings

_SECONDS_BEFORE_SHOWING = 1.0
_SECONDS_BETWEEN_DRAWS = 0.1
# Eager operations compile one after another. With less than this between them, they are one wait.
_LONGEST_GAP = 0.2


class _Line:
    """A process has one line, which belongs to the first thread that compiles."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.began = self.ended = -float("inf")
        self.kernels = 0  # that this wait has had to compile so far
        self.done = 0

    def text(self) -> str:
        is_building = self.done < self.kernels
        work = f"{self.done} of {self.kernels} kernels" if is_building else "planning"
        return f"Compiling: {work}, {time.monotonic() - self.began:.0f} s"

    def draw_until(self, is_over: threading.Event, stream: TextIO) -> None:
        pause = max(self.began + _SECONDS_BEFORE_SHOWING - time.monotonic(), 0)
        width = 0
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
            while not is_over.wait(pause):
                # The line is as wide as the terminal, to cover a bar of training's progress.
                width = (os.get_terminal_size(stream.fileno()).columns or 80) - 1
                print(f"\r{self.text():<{width}.{width}}", end="", file=stream, flush=True)
                pause = _SECONDS_BETWEEN_DRAWS
            if width:
                print(f"\r{'':<{width}}\r", end="", file=stream, flush=True)


_line = _Line()


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and os.isatty(stream.fileno())
    except (AttributeError, OSError, ValueError):  # it is closed, or is no file
        return False


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    if not _is_terminal(sys.stderr) or settings.verbosity() or not _line.lock.acquire(False):
        yield
        return
    if (now := time.monotonic()) - _line.ended > _LONGEST_GAP:
        _line.began, _line.kernels, _line.done = now, 0, 0
    is_over = threading.Event()
    drawer = threading.Thread(target=_line.draw_until, args=(is_over, sys.stderr), daemon=True)
    try:
        drawer.start()
        yield
    finally:
        is_over.set()
        _line.ended = time.monotonic()
        _line.lock.release()
        if drawer.is_alive():
            drawer.join()


def expect_kernels(count: int) -> None:
    _line.kernels += count


def count_kernel() -> None:
    """One of the expected kernels has been compiled."""
    _line.done += 1
