"""The sections of a run's page, which the training thread posts and the server's threads read."""

import math
import threading
from collections.abc import Generator
from typing import Any

import numpy as np

from gradloom.formats.web.pages import as_json

_SECONDS_BETWEEN_HEARTBEATS = 5.0


class Board:
    """A posted section is never changed, only replaced. Whoever reads it turns it into JSON."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sections: dict[str, tuple[int, Any]] = {}  # with the version that posted each
        self._version = 0
        self._readers: dict[object, int] = {}  # the version that each has been sent
        self._is_closed = False

    def post(self, **sections: Any) -> None:
        with self._changed:
            self._version += 1
            self._sections.update({name: (self._version, x) for name, x in sections.items()})
            self._changed.notify_all()

    def as_json(self, since: int = 0) -> str:
        with self._changed:
            sections = {name: x for name, (at, x) in self._sections.items() if at > since}
        return as_json(_plain(sections))

    def follow(self) -> Generator[str | None, None, None]:
        """All sections, and then those that change. None says that nothing has for a while.

        A reader that is slow skips versions, and never holds up the training.
        """
        reader, sent = object(), 0
        try:
            while not self._is_closed:
                version = self._version_after(sent, reader)
                yield self.as_json(since=sent) if version > sent else None
                sent = version
        finally:
            with self._changed:
                self._readers.pop(reader, None)
                self._changed.notify_all()

    def _version_after(self, sent: int, reader: object) -> int:
        with self._changed:
            self._readers[reader] = sent
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: self._version > sent or self._is_closed, _SECONDS_BETWEEN_HEARTBEATS
            )
            return self._version

    @property
    def has_readers(self) -> bool:
        return bool(self._readers)

    def wait_for_reader(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._readers, seconds)

    def wait_until_sent(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: all(sent == self._version for sent in self._readers.values()), seconds
            )

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()


def _plain(value: Any) -> Any:
    """`value` in JSON's types. It has no NaN or infinity, so those become null."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value
