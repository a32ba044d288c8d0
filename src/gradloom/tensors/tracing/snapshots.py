"""What a Python value holds at one moment, in a form that can be compared with a later moment."""

import argparse
import hashlib
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.tensors.eager import Data
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.stored_views import is_stale, states_read_by
from gradloom.tensors.tracing.watched import PLAIN, Watched

# So many items of one value can be compared before every replay. An array compares faster.
_MOST_ITEMS = 512
_BYTES_AN_ITEM = 128
# Objects that hold objects are followed this far, so that one reference does not lead everywhere.
_DEEPEST_OBJECT = 3

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)


class _Same:
    """Compares by identity, because == compares the elements of tensors and arrays."""

    __slots__ = ("_get",)

    def __init__(self, value: object) -> None:
        # A trace must not keep alive a model under which it is cached.
        is_watched = issubclass(type(value), Watched)
        self._get: Callable[[], object] = weakref.ref(value) if is_watched else lambda: value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._get() is other._get()


class Snapshot:
    """Two snapshots have equal keys if a trace would do the same with either value.

    It also lists the parts of the value that can change with no call of `setattr`.
    """

    def __init__(self, value: object) -> None:
        self.containers: list[tuple[Any, Any]] = []  # lists, dicts and so on, each with a copy
        self.arrays: list[tuple[Array, Array]] = []  # each with a copy
        self.state_reads: list[tuple[State, Tensor]] = []  # what its tensors were computed from
        self.is_large = False  # some parts are too large for those lists
        self.is_traced = False  # it holds a tensor that a trace made, which has no value
        self._seen: dict[int, object] = {}  # holding each keeps its id from being used again
        self._room = _MOST_ITEMS
        self.key = self._key(value, depth=0)

    def restore(self) -> None:
        """Undo what has been done in place to the listed containers and arrays."""
        for container, saved in self.containers:
            container.clear()
            is_ordered = isinstance(container, list | deque)
            (container.extend if is_ordered else container.update)(saved)
        for array, saved in self.arrays:
            if array.flags.writeable:
                array[...] = saved

    def _key(self, value: Any, depth: int) -> object:
        kind = type(value)
        if issubclass(kind, float):
            return float, value.hex()  # NaN is then equal to itself
        if issubclass(kind, np.generic):
            return kind, value.tobytes()
        if issubclass(kind, PLAIN):
            return kind, value
        if issubclass(kind, Watched | State):
            return _Same(value)  # a trace follows what it reads of these by itself
        if issubclass(kind, Tensor):
            return self._tensor_key(value)
        if issubclass(kind, np.ndarray):
            return self._array_key(value, depth)
        if id(value) in self._seen:
            return _Same(value)
        if issubclass(kind, _CONTAINERS):
            return self._container_key(value, depth)
        if kind is types.MethodType:
            return _Same(value.__func__), self._key(value.__self__, depth)
        if depth < _DEEPEST_OBJECT and is_users_object(value):
            self._seen[id(value)] = value
            return kind, self._container_key(fields_of(value), depth + 1)
        return _Same(value)

    def _tensor_key(self, tensor: Tensor) -> object:
        if not isinstance(tensor._node.attribute, Data):
            self.is_traced = True
            return Tensor  # what one trace stashes must not make the function's others stale
        reads = states_read_by(tensor)
        is_current = not any(is_stale(*read) for read in reads)
        if is_current:
            self.state_reads += reads
        return _Same(tensor), is_current

    def _array_key(self, array: Array, depth: int) -> object:
        if self._has_room_for(array.nbytes // _BYTES_AN_ITEM):
            self.arrays.append((array, array.copy()))
        elif depth or isinstance(array, np.memmap):  # such as a whole data set
            return _Same(array)
        else:
            self.is_large = True
        return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()

    def _container_key(self, container: Collection[Any], depth: int) -> object:
        if not isinstance(container, tuple | frozenset):
            self._seen[id(container)] = container
            if self._has_room_for(len(container)):
                self.containers.append((container, _shallow_copy(container)))
            elif depth:
                return _Same(container)
            else:
                self.is_large = True
        items = [*container, *(container.values() if isinstance(container, Mapping) else ())]
        return type(container), [self._key(item, depth) for item in items]

    def _has_room_for(self, items: int) -> bool:
        if items > self._room:
            return False
        self._room -= items
        return True


def _shallow_copy(container: Collection[Any]) -> Collection[Any]:
    return dict(container) if isinstance(container, Mapping) else list(container)


def package_of(value: Any) -> str:
    """The top-level package that defines this class or function."""
    return str(value.__module__).partition(".")[0]


def is_users(definition: Any) -> bool:
    """Whether a class or function belongs neither to gradloom nor to Python's own library."""
    package = package_of(definition)
    return package != "gradloom" and package not in sys.stdlib_module_names


def is_users_object(value: object) -> bool:
    """Whether it keeps attributes that may be settings, as a dataclass does."""
    kind = type(value)
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    if not is_users(kind) or issubclass(kind, type | types.ModuleType):
        return False
    return hasattr(kind, "__slots__") or type(getattr(value, "__dict__", None)) is dict


def fields_of(value: object) -> MutableMapping[str, Any]:
    """The attributes of a user's object, as a mapping that follows it."""
    return vars(value) if hasattr(value, "__dict__") else _Slots(value)


class _Slots(MutableMapping[str, Any]):
    """What `vars` would give for an object with `__slots__`."""

    def __init__(self, holder: object) -> None:
        self._holder = holder
        self._names = [
            name
            for kind in type(holder).__mro__
            for name, member in vars(kind).items()
            if isinstance(member, types.MemberDescriptorType)
        ]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if hasattr(self._holder, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._holder, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._holder, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._holder, name)
