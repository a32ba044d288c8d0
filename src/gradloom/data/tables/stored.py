"""Dataclasses to JSON values and back. What comes back is from a file, so all of it is checked."""

import dataclasses
import math
import reprlib
import types
import typing
from typing import Any

from gradloom.errors import DataError


def to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    stored = {"type": value.type} if hasattr(value, "type") else {}
    # A field with a default was added later, so older files lack it. Such a value is left out.
    given = [f.name for f in dataclasses.fields(value) if getattr(value, f.name) != f.default]
    return stored | {name: to_json(getattr(value, name)) for name in given}


def from_json(kind: Any, value: Any) -> Any:
    """`value` as the annotation `kind` describes it. In a union, a dataclass goes by its `type`."""
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(from_json(typing.get_args(kind)[0], item) for item in value)
    for option in typing.get_args(kind) if isinstance(kind, types.UnionType) else [kind]:
        if type(value) is option and (option is not float or math.isfinite(value)):
            return value
        if option is float and type(value) is int and abs(value) < 2**1000:
            return float(value)
        if isinstance(value, dict) and dataclasses.is_dataclass(option):
            fields = {field.name: field.type for field in dataclasses.fields(option)}
            is_this_type = value.get("type") == getattr(option, "type", None)
            given = set(value) - {"type"}
            needed = {
                f.name for f in dataclasses.fields(option) if f.default is dataclasses.MISSING
            }
            if is_this_type and needed <= given <= set(fields):
                build = typing.cast(type, option)
                return build(**{name: from_json(fields[name], value[name]) for name in given})
    raise damaged(value)


def damaged(value: Any) -> DataError:
    return DataError(
        f"The stored preprocessing of a table has a part that makes no sense: "
        f"{reprlib.repr(value)}. Upgrade gradloom, or save the model again."
    )
