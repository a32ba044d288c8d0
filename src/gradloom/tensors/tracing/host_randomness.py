"""Notices that a traced function drew from `random` or NumPy, which a replay cannot repeat."""

import functools
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np

from gradloom.errors import UsageError
from gradloom.tensors.ops.randomness import host_generator
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.snapshots import is_users, is_users_object, package_of
from gradloom.tensors.tracing.watched import PLAIN, Watched

Result = TypeVar("Result")

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_METHODS = (MethodType, BuiltinMethodType)
# Generators are looked for this many references away from the code, in containers of this size.
_DEEPEST = 7
_MOST_ITEMS = 64

_spying = threading.RLock()  # the modules' functions are wrapped for one thread's trace at a time


def _owner_of(method: Any) -> Any:
    return method.__self__


_GLOBAL_GENERATORS = _owner_of(random.getstate), _owner_of(np.random.get_state)


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _references(value: Any) -> list[Any]:
    """What code can reach through `value`. A trace reports what it reads of a module itself."""
    kind = type(value)
    if kind is FunctionType:
        found = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            try:
                found.append(cell.cell_contents)
            except ValueError:  # the variable has no value yet
                continue
        if is_users(value):
            names = set(_names_in(value.__code__))
            found += [value.__globals__.get(name) for name in names]
        return found
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if issubclass(kind, list | tuple | dict):
        items = value.values() if issubclass(kind, dict) else value
        return list(items) if len(items) <= _MOST_ITEMS else []
    if issubclass(kind, Watched | Tensor | type):
        return []
    if is_users_object(value) or package_of(kind) == "gradloom":
        return [*getattr(value, "__dict__", {}).values(), vars(kind).get("__call__")]
    return []


class HostGenerators:
    """The host's generators that a trace can reach, each with its state when it was found."""

    def __init__(self) -> None:
        # Any thread may draw from the shared ones, so a change of their state proves nothing.
        shared = [*_GLOBAL_GENERATORS, host_generator()]
        self._shared = [(generator, _state_of(generator)) for generator in shared]
        self._own: list[tuple[Any, object]] = []
        self._seen: dict[int, object] = {id(generator): generator for generator in shared}
        self._drew_from_shared = False

    def search(self, value: object) -> None:
        """Watch the generators that `value` holds or, if it is a function, names."""
        level = [value]
        for _ in range(_DEEPEST):
            following = []
            for item in level:
                if issubclass(type(item), PLAIN) or id(item) in self._seen:
                    continue
                self._seen[id(item)] = item
                # A method may be a shared generator's, as after `from random import random`.
                generator = _owner_of(item) if type(item) in _METHODS else item
                if not issubclass(type(generator), _GENERATORS):
                    following += _references(item)
                elif not isinstance(generator, random.SystemRandom):  # which has no state
                    self._own.append((generator, _state_of(generator)))
            if not (level := following):
                return

    def have_moved(self) -> bool:
        """Whether any thread has drawn from one."""
        return _any_moved(self._own) or _any_moved(self._shared)

    def have_moved_here(self) -> bool:
        """Whether the traced function has. For the shared generators, that takes `spying`."""
        return _any_moved(self._own) or (self._drew_from_shared and _any_moved(self._shared))

    @contextmanager
    def spying(self) -> Iterator[None]:
        """Wraps the functions of `random` and `np.random`, to tell which thread calls them."""
        thread = threading.get_ident()

        def spy(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            self._drew_from_shared |= threading.get_ident() == thread
            return function(*arguments, **keywords)

        with _spying:
            functions = [
                (module, name, function)
                for module in (random, np.random)
                for name, function in vars(module).items()
                if type(function) in _METHODS and isinstance(_owner_of(function), _GENERATORS)
            ]
            try:
                for module, name, function in functions:
                    setattr(module, name, functools.partial(spy, function))
                yield
            finally:
                for module, name, function in functions:
                    setattr(module, name, function)


def _any_moved(states: list[tuple[Any, object]]) -> bool:
    return any(_state_of(generator) != state for generator, state in states)


def without_host_draws(function: Callable[[], Result]) -> Result:
    """What `function` returns, unless it draws on the host each time that it is called."""
    first = HostGenerators()
    first.search(function)
    result = function()
    if first.have_moved():
        second = HostGenerators()
        second.search(function)
        with second.spying():
            function()
        if second.have_moved_here():
            raise host_draw()
    return result


def host_draw() -> UsageError:
    return UsageError(
        "The function draws from Python's or NumPy's random numbers, as new weights do too. Its "
        "Python runs only while it is traced, so every call would get the same draw. Draw with "
        "gl.random.uniform or gl.random.normal, and choose with gl.where; or draw outside, and "
        "pass the numbers in."
    )
