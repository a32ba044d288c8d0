"""Holds back Ctrl-C, SIGTERM and SIGHUP until the run is between two steps, and can be saved."""

import signal
import threading
from typing import Any, NoReturn, Self

# SIGHUP comes when the terminal is closed or its connection drops. Windows has none.
_HANG_UP = getattr(signal, "SIGHUP", None)
# Windows sends no SIGTERM. Ctrl-Break is how one program there asks another to end.
_ENDINGS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, x)]


def stop_signals() -> list[int]:
    """Those that ask this process to end, and that this thread may handle."""
    if threading.current_thread() is not threading.main_thread():
        return []
    numbers: list[int] = [*_ENDINGS]
    if _HANG_UP is not None and signal.getsignal(_HANG_UP) != signal.SIG_IGN:  # nohup ignores it.
        numbers.append(_HANG_UP)
    # A handler of None was set outside Python, and could not be put back.
    return [number for number in numbers if signal.getsignal(number) is not None]


class Interruption:
    """Inside it, the first signal is only noted. A second has its usual effect at once."""

    def __init__(self) -> None:
        self.number = 0  # of the signal, once one has come
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._usual = {number: signal.signal(number, self._note) for number in stop_signals()}
        return self

    def _note(self, number: int, frame: object) -> None:
        self.number = number
        if number != _HANG_UP:  # One hang-up may come twice: from the shell and from the system.
            signal.signal(number, self._usual[number])

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, usual in self._usual.items():
            signal.signal(number, usual)
        if self.number and error_type is None:
            leave(self.number)


def leave(number: int) -> NoReturn:
    """Unwind as the signal asks, with the exit code that a shell would report for it."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
