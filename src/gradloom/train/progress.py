"""Shows training on standard error: a bar on a terminal, and plain lines anywhere else.

An epoch on a GPU can be over in 20 ms, so drawing must cost next to nothing.
"""

import os
import sys
import time
from collections.abc import Mapping

_BAR_WIDTH = 20
_SECONDS_BETWEEN_BARS = 0.1
_SECONDS_BETWEEN_PLAIN_LINES = 10.0
_EPOCHS_ALL_SHOWN = 50  # of more, one a second is shown
_SMOOTHING = 0.3  # the weight of the newest reading in the speed


class Progress:
    def __init__(self, epochs: int | None, steps: int | None, *, is_shown: bool) -> None:
        """`epochs` and `steps` are those of the whole run, where they are known."""
        self._epochs, self._steps = epochs, steps
        self._stream = sys.stderr if is_shown else None
        self._is_terminal = self._stream is not None and self._stream.isatty()
        self._epoch, self._step = 1, 0
        self._speed: float | None = None  # steps a second
        self._began = self._last_status = self._last_summary = time.perf_counter()
        self._bar_length = 0

    def advance(self, steps: int, loss: float, seconds: float) -> None:
        if self._step:  # the first step's time is mostly compilation
            speed = steps / seconds
            self._speed = _SMOOTHING * speed + (1 - _SMOOTHING) * (self._speed or speed)
        self._step += steps
        now = time.perf_counter()
        pause = _SECONDS_BETWEEN_BARS if self._is_terminal else _SECONDS_BETWEEN_PLAIN_LINES
        if self._stream is None or now - self._last_status < pause:
            return
        self._last_status = now
        parts = [self._position(), f"loss {loss:.4f}"]
        if self._speed:
            parts.append(f"{self._speed:,.{0 if self._speed >= 100 else 1}f} steps/s")
            if self._steps:
                parts.append(f"{_clock(max(self._steps - self._step, 0) / self._speed)} left")
        if self._is_terminal:
            self._draw_bar("  ".join(parts))
        else:
            self._write("  ".join(parts) + "\n")

    def end_epoch(self, results: Mapping[str, float], *, is_last: bool) -> None:
        now = time.perf_counter()
        are_few = (self._epochs or self._epoch) <= _EPOCHS_ALL_SHOWN
        if are_few or is_last or now - self._last_summary >= 1:
            self._last_status = self._last_summary = now
            values = [f"{name} {value:.4f}" for name, value in results.items()]
            self.clear()
            self._write("  ".join([self._position(), *values, _clock(now - self._began)]) + "\n")
        self._epoch += 1

    def clear(self) -> None:
        """Take the bar away, so that whatever is printed next has a clean line."""
        if self._bar_length:
            self._write("\r" + " " * self._bar_length + "\r")
            self._bar_length = 0

    def _position(self) -> str:
        return (
            f"epoch {_part_of(self._epoch, self._epochs)}  step {_part_of(self._step, self._steps)}"
        )

    def _draw_bar(self, status: str) -> None:
        # A line that wraps cannot be redrawn, so the bar yields to the text on a narrow terminal.
        room = self._columns() - 1
        width = min(_BAR_WIDTH, room - len(status) - 3)
        if self._steps and width > 0:
            filled = min(width * self._step // self._steps, width)
            status = f"[{'#' * filled:<{width}}] {status}"
        line = status.ljust(self._bar_length)[:room]
        self._write("\r" + line)
        self._bar_length = len(line)

    def _columns(self) -> int:
        assert self._stream is not None
        try:
            return os.get_terminal_size(self._stream.fileno()).columns or 80
        except OSError:
            return 80

    def _write(self, text: str) -> None:
        if self._stream is None:
            return
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            self._stream = None  # nobody is reading any more, which is no reason to lose the run


def _part_of(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
