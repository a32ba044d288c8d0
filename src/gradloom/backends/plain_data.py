"""Turns plans and graphs into JSON, and plans back. Reading runs no code that the JSON chooses.

The form follows the classes by itself: a new field of a named tuple or a dataclass is stored with
no change here. A tuple is a JSON array, and any other container is an object with one key.
"""

import dataclasses
import enum
import functools
import importlib
import json
from typing import Any

from gradloom.graph.node import Graph

_SCALARS = frozenset({type(None), bool, int, float, str})
_MODULES = ("gradloom.dtypes", "gradloom.graph.", "gradloom.kernel.", "gradloom.schedules.")


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@functools.cache
def _stored_fields(kind: type) -> list[str]:
    return [x.name for x in dataclasses.fields(kind) if x.metadata.get("is_stored", True)]


def encode(value: Any) -> Any:
    """`value` as lists, dicts and scalars. Unequal values never give equal results."""
    numbers: dict[int, int] = {}  # of the dataclass instances so far, by their identities

    def one(value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is tuple:
            return [x if type(x) is int else one(x) for x in value]
        if isinstance(value, enum.Enum):
            return {_name_of(kind): value.name}
        if isinstance(value, tuple):
            return {_name_of(kind): [*map(one, value)]}
        if dataclasses.is_dataclass(kind):
            if id(value) in numbers:
                return {"same": numbers[id(value)]}
            fields = [one(getattr(value, name)) for name in _stored_fields(kind)]
            numbers[id(value)] = len(numbers)
            return {_name_of(kind): fields}
        if kind is list:
            return {"list": [*map(one, value)]}
        if kind is dict:
            return {"dict": [*map(one, [*value.items()])]}
        if kind is frozenset:
            return {"frozenset": sorted(map(one, value), key=repr)}
        if kind is range:
            return {"range": [value.start, value.stop, value.step]}
        if kind is bytes:
            return {"bytes": value.hex()}
        if hasattr(value, "dtype") and value.shape == ():  # a NumPy number
            return value.item()
        raise TypeError(f"A {kind.__name__} has no form as plain data.")

    return one(value)


@functools.cache
def _class_named(name: str) -> Any:
    module, _, own = name.partition(":")
    if not module.startswith(_MODULES):
        raise ValueError(f"{name} is no part of a plan.")
    return getattr(importlib.import_module(module), own)


def decode(data: Any) -> Any:
    """The value that `encode` was given. A field that is not stored is absent, not empty."""
    instances: list[Any] = []

    def one(data: Any) -> Any:
        if type(data) is list:
            return tuple([x if type(x) is int else one(x) for x in data])
        if type(data) is not dict:
            return data
        ((tag, contents),) = data.items()
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](one(contents))
        if tag == "same":
            return instances[contents]
        kind = _class_named(tag)
        if issubclass(kind, enum.Enum):
            return kind[contents]
        if issubclass(kind, tuple):
            return tuple.__new__(kind, one(contents))
        instance = object.__new__(kind)
        for name, field in zip(_stored_fields(kind), one(contents), strict=True):
            object.__setattr__(instance, name, field)
        instances.append(instance)
        return instance

    return one(data)


_CONTAINERS: dict[str, Any] = {
    "list": list,
    "dict": dict,
    "frozenset": frozenset,
    "range": lambda ends: range(*ends),
    "bytes": bytes.fromhex,
}


def graph_text(graph: Graph) -> str:
    """A text that differs for any two graphs, even where Python takes 0.0 for -0.0 or 1 for True.

    A constant is in it by its bytes. This is `encode` with the loop over nodes written out, which
    makes it five times as fast.
    """
    flat_nodes, *rest = graph
    rows = [
        (op._name_, operands, shape, dtype._name_, x.hex() if type(x) is bytes else x)
        if x is None or type(x) is bytes
        else (op._name_, operands, shape, dtype._name_, [encode(x)])
        for op, operands, shape, dtype, x in flat_nodes
    ]
    return json.dumps([rows, encode(rest)], default=encode, check_circular=False)
