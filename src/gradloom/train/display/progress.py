"""Shows training: a bar on a terminal or in a notebook, and plain lines anywhere else.

An epoch on a GPU can be over in 20 ms, so drawing must cost next to nothing.
"""

import contextlib
import html
import os
import sys
import time
from collections.abc import Mapping
from typing import Any, TextIO

from gradloom.train.display.curves import BLOCKS, Curve, chart_svg

_BAR_WIDTH = 32
_CURVE_POINTS = 200
_SECONDS_BETWEEN_BARS = 0.1
_SECONDS_BETWEEN_NOTEBOOK_BARS = 0.5
_SECONDS_BETWEEN_PLAIN_LINES = 10.0
_EPOCHS_ALL_SHOWN = 50  # of more, one a second is shown
_NOTEBOOK_LINES = 12
_SMOOTHING = 0.3  # the weight of the newest reading in the speed


class Pace:
    """How far a run has come, and how fast it goes."""

    def __init__(self, steps: int | None, first_step: int = 0) -> None:
        self.steps, self.step = steps, first_step
        self.speed: float | None = None  # steps a second
        self._is_warm = False

    def advance(self, steps: int, seconds: float) -> None:
        if self._is_warm:  # the first step's time is mostly compilation
            speed = steps / seconds
            self.speed = _SMOOTHING * speed + (1 - _SMOOTHING) * (self.speed or speed)
        self._is_warm = True
        self.step += steps

    @property
    def share(self) -> float | None:
        return min(self.step / self.steps, 1) if self.steps else None

    @property
    def seconds_left(self) -> float | None:
        return max(self.steps - self.step, 0) / self.speed if self.steps and self.speed else None


class Progress:
    def __init__(
        self,
        epochs: int | None,
        steps: int | None,
        *,
        is_shown: bool,
        first_epoch: int = 1,
        first_step: int = 0,
    ) -> None:
        """`epochs` and `steps` are those of the whole run, where they are known.

        A resumed run is in `first_epoch`, and has `first_step` steps behind it.
        """
        self._epochs, self._epoch = epochs, first_epoch
        self._pace, self._curve = Pace(steps, first_step), Curve(_CURVE_POINTS)
        self._display = _display_here() if is_shown else _Log(None)
        self._began = self._last_status = self._last_summary = time.perf_counter()

    def advance(self, steps: int, loss: float, seconds: float) -> None:
        pace = self._pace
        pace.advance(steps, seconds)
        if self._display.has_curve:
            self._curve.extend([pace.step], [loss])
        now = time.perf_counter()
        if now - self._last_status < self._display.pause:
            return
        self._last_status = now
        parts = [self._position(), f"loss {loss:.4f}"]
        if pace.speed:
            parts.append(f"{pace.speed:,.{0 if pace.speed >= 100 else 1}f} steps/s")
        if pace.seconds_left is not None:
            parts.append(f"{_clock(pace.seconds_left)} left")
        self._display.status("  ".join(parts), pace.share, self._curve)

    def end_epoch(self, results: Mapping[str, float], *, is_last: bool) -> None:
        now = time.perf_counter()
        are_few = (self._epochs or self._epoch) <= _EPOCHS_ALL_SHOWN
        if are_few or is_last or now - self._last_summary >= 1:
            self._last_summary = now
            values = [f"{name} {value:.4f}" for name, value in results.items()]
            self.say("  ".join([self._position(), *values, _clock(now - self._began)]))
        if is_last:
            self._display.finish(self._pace.share, self._curve)
        self._epoch += 1

    def say(self, text: str) -> None:
        """A line that stays."""
        if not self._display.has_curve:
            self._last_status = time.perf_counter()  # a log has just heard from the run
        self._display.line(text)

    def clear(self) -> None:
        """Take the bar away, so that whatever is printed next has a clean line."""
        self._display.clear()

    def _position(self) -> str:
        pace = self._pace
        return (
            f"epoch {_part_of(self._epoch, self._epochs)}  step {_part_of(pace.step, pace.steps)}"
        )


class _Log:
    """Whole lines, now and then. The other displays add to this."""

    has_curve = False

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self.pause = _SECONDS_BETWEEN_PLAIN_LINES

    def status(self, text: str, share: float | None, curve: Curve) -> None:
        self.line(text)

    def line(self, text: str) -> None:
        self.clear()
        self._write(text + "\n")

    def finish(self, share: float | None, curve: Curve) -> None:
        """The last epoch has ended."""

    def clear(self) -> None:
        """Nothing here is ever redrawn."""

    def _write(self, text: str) -> None:
        if self._stream is None:
            return
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            self._stream = None  # nobody is reading any more, which is no reason to lose the run


class _Terminal(_Log):
    """One line that is redrawn. The filled part of its bar is the loss curve so far."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self.pause = _SECONDS_BETWEEN_BARS
        self.has_curve = BLOCKS.encode(stream.encoding or "ascii", "replace").count(b"?") == 0
        self._bar_length = 0

    def status(self, text: str, share: float | None, curve: Curve) -> None:
        # A line that wraps cannot be redrawn, so the bar yields to the text on a narrow terminal.
        room = self._columns() - 1
        width = min(_BAR_WIDTH, room - len(text) - 3)
        if width > 0 and share is not None:
            filled = int(width * share)
            text = f"[{curve.blocks(filled) if self.has_curve else '#' * filled:<{width}}] {text}"
        elif width > 0 and self.has_curve:
            text = f"{curve.blocks(width)} {text}"
        line = text.ljust(self._bar_length)[:room]
        self._write("\r" + line)
        self._bar_length = len(line)

    def finish(self, share: float | None, curve: Curve) -> None:
        if len(losses := curve.values) > 2:
            self.line(f"loss {losses[0]:.4f} {curve.blocks(_BAR_WIDTH)} {losses[-1]:.4f}")

    def clear(self) -> None:
        if self._bar_length:
            self._write("\r" + " " * self._bar_length + "\r")
            self._bar_length = 0

    def _columns(self) -> int:
        with contextlib.suppress(OSError):
            if self._stream is not None:
                return os.get_terminal_size(self._stream.fileno()).columns or 80
        return 80


class _Notebook(_Log):
    """One output that is replaced. It is plain HTML, so it needs no widgets and is saved."""

    has_curve = True

    def __init__(self, ipython: Any) -> None:
        super().__init__(None)
        self.pause = _SECONDS_BETWEEN_NOTEBOOK_BARS
        self._handle = ipython.display.display({"text/plain": ""}, raw=True, display_id=True)
        self._lines: list[str] = []
        self._status = self._picture = ""

    def status(self, text: str, share: float | None, curve: Curve) -> None:
        value = "" if share is None else f' value="{share:.4f}"'
        points = list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
        chart = chart_svg("step", {"loss": points})
        self._status = text
        self._picture = f'<progress{value} style="width: 340px"></progress><br>{chart}'
        self._update()

    def line(self, text: str) -> None:
        self._lines = [*self._lines, text][-_NOTEBOOK_LINES:]
        self.clear()

    def finish(self, share: float | None, curve: Curve) -> None:
        self.status("", 1, curve)

    def clear(self) -> None:
        self._status = ""
        self._update()

    def _update(self) -> None:
        text = "\n".join([*self._lines, self._status]).strip()
        page = f"{self._picture}<pre>{html.escape(text)}</pre>"
        self._handle.update({"text/plain": text, "text/html": page}, raw=True)


def _display_here() -> _Log:
    ipython = sys.modules.get("IPython")  # a notebook has imported it, and nobody else need wait
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _Notebook(ipython)
    stream = sys.stderr
    return _Terminal(stream) if stream is not None and stream.isatty() else _Log(stream)


def _part_of(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
