"""The attributes of modules and optimizers that one trace read and wrote."""

import dis
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any, NamedTuple

from gradloom.tensors.context import Flag, context
from gradloom.tensors.state import State
from gradloom.tensors.tracing.host_randomness import HostGenerators
from gradloom.tensors.tracing.snapshots import Snapshot, is_users, package_of
from gradloom.tensors.tracing.watched import (
    MISSING,
    PARTS,
    PLAIN,
    Changes,
    Watched,
    attributes_of,
    calling_frame,
    followed,
)


def look_up(owner: Any, name: str) -> tuple[Any, type | None]:
    """What is stored under `name`, and the class that stores it, if one does. No property runs."""
    if name == PARTS:
        return type(owner)._parts(owner), None
    if (value := attributes_of(owner).get(name, MISSING)) is not MISSING:
        return value, None
    for kind in type(owner).__mro__:
        if name in vars(kind):
            return vars(kind)[name], kind
    return MISSING, None


class _Site(NamedTuple):
    """A place in the code that read an attribute."""

    code: CodeType
    line: int
    offset: int

    def following(self) -> Iterator[dis.Instruction]:
        """What the code goes on to do, with the attribute's value on its stack."""
        return (x for x in dis.get_instructions(self.code) if x.offset > self.offset)

    def only_adds(self) -> bool:
        return next(self.following()).argval in ("append", "appendleft", "extend", "add")

    def only_stores(self) -> bool:
        """Whether the statement gives nothing to a variable, a branch or the caller."""
        names = (instruction.opname for instruction in self.following())
        end = next((name for name in names if re.search("STORE|POP_TOP|JUMP|RETURN", name)), None)
        return end in ("STORE_ATTR", "STORE_SUBSCR", "POP_TOP")


class Read:
    """An attribute that the trace read before it wrote it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.value = look_up(owner, name)[0]
        self.before = Snapshot(self.value)
        self.sites: set[_Site] = set()
        self.written_at: set[tuple[CodeType, int]] = set()

    def __str__(self) -> str:
        owner = type(self.owner).__name__
        return f"the layers of {owner}" if self.name == PARTS else f"{owner}.{self.name}"

    def is_replaced(self) -> bool:
        return self.name != PARTS and look_up(self.owner, self.name)[0] is not self.value

    def has_changed(self) -> bool:
        if not self.is_replaced():
            if isinstance(self.value, (*PLAIN, State, Watched, FunctionType)):
                return False
            if isinstance(self.value, GeneratorType) or package_of(type(self.value)) == "itertools":
                return True  # an iterator hides its place, and is there to be advanced
        elif self.before.is_traced:
            return True  # a snapshot takes all traced tensors for equal
        return Snapshot(look_up(self.owner, self.name)[0]).key != self.before.key

    def is_log(self) -> bool:
        """Whether the code only adds to it, as in `self.shapes.append(x.shape)`."""
        is_container = bool(self.before.containers) or self.before.is_large
        return is_container and not self.written_at and all(x.only_adds() for x in self.sites)

    def is_tally(self) -> bool:
        """Whether it is read only in order to be changed, as in `self.calls += 1`."""
        lines = {(site.code, site.line) for site in self.sites} | self.written_at
        only_stores = all(site.only_stores() for site in self.sites)
        return len(lines) == 1 and only_stores and not self.before.is_traced


class AttributeLog:
    """`Watched` reports to this while a function is traced."""

    def __init__(self, generators: HostGenerators) -> None:
        self._generators = generators
        # Owners are keyed by id, because a module may define == and have no hash.
        self.reads: dict[tuple[int, str], Read] = {}
        self._overwritten: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._created: dict[int, Watched] = {}

    def note_creation(self, owner: Any) -> None:
        self._created[id(owner)] = owner

    def note_read(self, owner: Any, name: str, frame: FrameType) -> None:
        if name == "__dict__":
            Changes.count += 1  # the function may write to it directly
            for each in PARTS, *attributes_of(owner):
                self.note_read(owner, each, frame)
            return
        key = id(owner), name
        if (read := self.reads.get(key)) is None:
            if key in self._overwritten or name == "__class__":
                return
            if isinstance(attributes_of(owner).get(name), Flag):
                return  # the trace follows a flag's value
            read = self.reads[key] = Read(owner, name)
            followed(owner).names.add(name)
            if not isinstance(read.value, FunctionType) or is_users(read.value):
                self._generators.search(read.value)
        read.sites.add(_Site(frame.f_code, frame.f_lineno, frame.f_lasti))

    def note_write(self, owner: Any, name: str, before: Any) -> None:
        key = id(owner), name
        self._overwritten.setdefault(key, (owner, before))
        if read := self.reads.get(key):
            frame = calling_frame()
            read.written_at.add((frame.f_code, frame.f_lineno))

    def changed(self) -> list[Read]:
        """What the function has read and then changed, so that a second call would differ."""
        existing = (read for read in self.reads.values() if id(read.owner) not in self._created)
        return [read for read in existing if read.has_changed()]

    def undo(self, *, only_traced: bool = False) -> None:
        """Put back what the function changed, or only where it left a tensor with no value."""

        def is_undone(owner: Any, name: str) -> bool:
            return not only_traced or Snapshot(look_up(owner, name)[0]).is_traced

        for read in self.changed():
            if read.name != PARTS and is_undone(read.owner, read.name):
                read.before.restore()
        for (_, name), (owner, before) in self._overwritten.items():
            if id(owner) in self._created or not is_undone(owner, name):
                continue
            if before is MISSING:
                attributes_of(owner).pop(name, None)
            else:
                attributes_of(owner)[name] = before
        Changes.count += 1


def follow(owner: Any, name: str) -> None:
    """The running trace, if there is one, depends on this attribute."""
    if context.attributes is not None:
        context.attributes.note_read(owner, name, sys._getframe(1))
