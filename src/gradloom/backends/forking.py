"""Locks across a fork. Only the forking thread goes on in the child, so no other may hold one."""

import os
import threading
import weakref
from contextlib import AbstractContextManager
from typing import Any


def hold_while_forking(lock: AbstractContextManager[Any]) -> None:
    """A fork waits for this reentrant lock. Those that were named later are taken first."""

    def take() -> None:
        lock.__enter__()

    def release() -> None:
        lock.__exit__(None, None, None)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=take, after_in_parent=release, after_in_child=release)


class TakingTurns:
    """Has a lock that a fork cannot wait for, since a user's code runs under it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _taking_turns.add(self)


_taking_turns: weakref.WeakSet[TakingTurns] = weakref.WeakSet()


def _renew_locks() -> None:
    for owner in _taking_turns:
        owner._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
