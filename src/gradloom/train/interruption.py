"""Holds back Ctrl-C and SIGTERM until the run is between two steps, where it can be saved."""

import signal
import threading
from typing import Any, NoReturn, Self


class Interruption:
    """Inside it, the first signal is only noted. A second has its usual effect at once."""

    def __init__(self) -> None:
        self.number = 0  # of the signal, once one has come
        self._usual: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            for number in signal.SIGINT, signal.SIGTERM:
                if (usual := signal.getsignal(number)) is not None:  # None could not be put back
                    self._usual[number] = usual
                    signal.signal(number, self._note)
        return self

    def _note(self, number: int, frame: object) -> None:
        self.number = number
        signal.signal(number, self._usual[number])

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, usual in self._usual.items():
            signal.signal(number, usual)
        if self.number and error_type is None:
            leave(self.number)


def leave(number: int) -> NoReturn:
    """Unwind as the signal asks, with the exit code that a shell would report for it."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
