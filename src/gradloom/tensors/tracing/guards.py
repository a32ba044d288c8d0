"""Guards: the conditions under which a trace still computes what its function would.

A trace holds while every attribute that it read has an equal value. Comparing them all would cost
more than a small step, so that waits for a sign of change: `Changes.count` has grown, or one of the
plain lists, dicts and arrays among them, which report to nobody, differs from its copy.
"""

import operator
import weakref
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

from gradloom.dtypes import Array
from gradloom.tensors.context import Flag
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.attributes import Read, look_up
from gradloom.tensors.tracing.snapshots import Snapshot, is_users
from gradloom.tensors.tracing.stored_views import is_stale
from gradloom.tensors.tracing.watched import PARTS, Changes, followed


class _Guard(NamedTuple):
    owner: weakref.ref[Any]  # weak, since a trace may be cached under its model
    name: str
    key: object


class _Copies:
    """Compares, at C speed, the things that can change with no call of `setattr`."""

    def __init__(self) -> None:
        self._views: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._items: list[Any] = []
        self._arrays: list[tuple[Array, bytes]] = []
        self._state_reads: list[tuple[State, Tensor]] = []
        self._seen: set[int] = set()
        self.is_empty = True

    def add(self, owner: Any, name: str) -> object:
        """Watch this attribute, and return the key of its snapshot."""
        value, kind = look_up(owner, name)
        if kind is not None and is_users(kind) and not hasattr(type(value), "__get__"):
            self._add_views(kind, vars(kind).values())  # a setting that the class holds
        snapshot = Snapshot(value)
        for container, _ in snapshot.containers:
            if isinstance(container, Mapping):
                self._add_views(container, container, container.values())
            else:
                self._add_views(container, container)
        self._arrays += [(array, array.tobytes()) for array, _ in snapshot.arrays]
        self._state_reads += snapshot.state_reads
        self.is_empty = not (self._views or self._arrays or self._state_reads)
        if snapshot.is_large:
            followed(owner).large.add(name)
        return snapshot.key

    def _add_views(self, source: object, *views: Collection[Any]) -> None:
        if id(source) not in self._seen:
            self._seen.add(id(source))
            self._views += views
            self._lengths += map(len, views)
            self._items += chain(*views)

    def match(self) -> bool:
        for array, saved in self._arrays:
            if array.tobytes() != saved:
                return False
        for read in self._state_reads:
            if is_stale(*read):
                return False
        return [*map(len, self._views)] == self._lengths and all(
            map(operator.is_, chain(*self._views), self._items)
        )


class Guards:
    """The flags and attributes that one trace read. The attributes are taken as they are now."""

    def __init__(self, flags: dict[Flag, bool], reads: Iterable[Read]) -> None:
        self._flags = flags
        self._flags_held_at = -1
        self._held_at = Changes.count
        self._copies = _Copies()
        self._guards = [
            _Guard(weakref.ref(read.owner), read.name, self._copies.add(read.owner, read.name))
            for read in reads
        ]
        self._failed_at = 0  # the guard that failed last, which is the likeliest to fail again
        self.changed: str | None = None  # its attribute, if it failed in the latest check

    def hold(self) -> bool:
        if self._flags_held_at != (changes := Flag.changes):
            if any(flag.get() != value for flag, value in self._flags.items()):
                return False
            self._flags_held_at = changes
        if self._held_at == Changes.count and (self._copies.is_empty or self._copies.match()):
            return True
        return self._compare_attributes()

    def _compare_attributes(self) -> bool:
        count, copies = Changes.count, _Copies()
        self._held_at = -1
        for place in chain(range(self._failed_at, len(self._guards)), range(self._failed_at)):
            reference, name, key = self._guards[place]
            # An owner that is gone was made by the function, or its holder's guard fails.
            if (owner := reference()) is not None and copies.add(owner, name) != key:
                kind = type(owner).__name__
                self.changed = f"a part of {kind}" if name == PARTS else f"{kind}.{name}"
                self._failed_at = place
                return False
        self._held_at, self._copies, self.changed = count, copies, None
        return True
