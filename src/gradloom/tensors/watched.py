"""Objects whose attributes a trace follows: modules and optimizers."""

import sys
from typing import TYPE_CHECKING, Any, ClassVar, Self

from gradloom.tensors.context import context
from gradloom.tensors.views import refuse_views, with_history

PLAIN = (type(None), int, float, complex, str, bytes)

MISSING = type("Missing", (), {})  # the value of an attribute that does not exist


class Changes:
    """Lets a replay see from one number that no attribute has changed."""

    count: ClassVar[int] = 0
    # The names that any trace has read. Setting a number under another name is not counted.
    followed: ClassVar[set[str]] = set()
    # Names under which a trace found a container or array too large to compare on every call.
    # Fetching such an attribute is counted, because a change in place may follow.
    large: ClassVar[set[str]] = set()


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
            if name == "__dict__" or name in Changes.large:
                Changes.count += 1
            if context.stored_reads is not None and (tensors := with_history(value)):
                context.stored_reads.setdefault((id(self), name), (self, name, tensors))
            return value

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = attributes_of(self)
        before = attributes.get(name, MISSING)
        if not isinstance(value, PLAIN):
            frame = sys._getframe(1)
            while frame.f_code.co_name == "__setattr__" and frame.f_back is not None:
                frame = frame.f_back
            if frame.f_code.co_name == "__init__":
                refuse_views(self, name, value)
        super().__setattr__(name, value)
        if context.attributes is not None and name in attributes:
            context.attributes.note_write(self, name, before)
        if attributes.get(name, MISSING) is not before:
            are_plain = isinstance(before, PLAIN) and isinstance(value, PLAIN)
            Changes.count += name in Changes.followed or not are_plain

    def __delattr__(self, name: str) -> None:
        before = attributes_of(self).get(name, MISSING)
        super().__delattr__(name)
        if context.attributes is not None:
            context.attributes.note_write(self, name, before)
        Changes.count += 1


def attributes_of(owner: object) -> dict[str, Any]:
    """`vars(owner)`, which counts neither as reading every attribute nor as changing one."""
    attributes: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return attributes
