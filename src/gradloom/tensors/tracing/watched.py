"""Objects whose attributes a trace follows: modules and optimizers."""

import sys
import traceback
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from gradloom.tensors.context import context
from gradloom.tensors.state import State
from gradloom.tensors.tracing.stored_views import refuse_views, with_history

PLAIN = (type(None), int, float, complex, str, bytes)

MISSING = type("Missing", (), {})  # the value of an attribute that does not exist
PARTS = "<parts>"  # stands for `Watched._parts()` where an attribute's name would

_SETTERS = ("__setattr__", "__delattr__", "_note_change", "note_write")


@dataclass
class Followed:
    """What all the traces so far have made of one object's attributes."""

    names: set[str] = field(default_factory=set)  # those that they read
    # Those that hold a container or an array too large to compare before every replay. Fetching
    # one counts as a change, because a change in place may follow.
    large: set[str] = field(default_factory=set)
    # Counters that stand still, because only a traced function's Python advances them.
    tallies: set[str] = field(default_factory=set)


class Changes:
    """Lets a replay see from one number that no attribute which a trace read has changed."""

    count: ClassVar[int] = 0


# By the id of the object, because a module may define == and have no hash.
_followed: dict[int, Followed] = {}


def followed(owner: object) -> Followed:
    if (found := _followed.get(id(owner))) is None:
        found = _followed[id(owner)] = Followed()
        weakref.finalize(owner, _followed.pop, id(owner), None)
    return found


class Watched:
    """Tells the running trace of each attribute that is read or set, and counts other changes."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        created = super().__new__(cls)
        if context.attributes is not None:
            context.attributes.note_creation(created)
        return created

    def _parts(self) -> tuple[Any, ...]:
        """The attributes that decide which modules and state it holds, as (name, value)."""
        return ()

    if not TYPE_CHECKING:  # or the type checker would accept any attribute

        def __getattribute__(self, name: str) -> Any:
            if context.attributes is not None:
                context.attributes.note_read(self, name, sys._getframe(1))
                return object.__getattribute__(self, name)
            value = object.__getattribute__(self, name)
            if (known := _followed.get(id(self))) and (name == "__dict__" or name in known.large):
                Changes.count += 1
            if context.stored_reads is not None and (tensors := with_history(value)):
                context.stored_reads.setdefault((id(self), name), (self, name, tensors))
            return value

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = attributes_of(self)
        before = attributes.get(name, MISSING)
        if with_history(value) and _is_being_built(self):
            refuse_views(self, name, value)
        super().__setattr__(name, value)
        if name in attributes or name == "__class__":  # otherwise a property has taken it
            _note_change(self, name, before, value)

    def __delattr__(self, name: str) -> None:
        before = attributes_of(self).get(name, MISSING)
        super().__delattr__(name)
        _note_change(self, name, before, MISSING)


def _note_change(owner: Watched, name: str, before: object, after: object) -> None:
    if context.attributes is not None:
        context.attributes.note_write(owner, name, before)
    if (known := _followed.get(id(owner))) is None:
        return
    known.tallies.discard(name)
    if before is not after:
        is_part = PARTS in known.names and (_may_be_part(before) or _may_be_part(after))
        Changes.count += is_part or name in known.names or name == "__class__"


def _may_be_part(value: object) -> bool:
    return isinstance(value, Watched | State | list | tuple | deque | Mapping)


def _is_being_built(owner: Watched) -> bool:
    """Whether its constructor is running, and not a forward pass that the constructor tries."""
    for frame, _ in traceback.walk_stack(calling_frame()):
        code = frame.f_code
        if code.co_name == "forward":
            return False
        if code.co_name == "__init__" and code.co_argcount:
            return frame.f_locals.get(code.co_varnames[0]) is owner
    return False


def calling_frame() -> FrameType:
    """The code that is setting or deleting an attribute."""
    frame = sys._getframe(1)
    while frame.f_code.co_name in _SETTERS and frame.f_back is not None:
        frame = frame.f_back
    return frame


def attributes_of(owner: object) -> dict[str, Any]:
    """`vars(owner)`, which counts neither as reading every attribute nor as changing one."""
    attributes: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return attributes
