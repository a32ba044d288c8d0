"""The arguments of a call, taken apart into a nest and its tensors."""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.dtypes import Shape
from gradloom.errors import DTypeError, UsageError
from gradloom.frontends.torch.program import Nest, references
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor


class Call(NamedTuple):
    """All that decides which program serves a call."""

    modes: str
    inputs: Nest
    types: list[tuple[str, int]]
    shapes: list[Shape]


def as_nest(value: Any, leaf: Callable[[Any], Nest]) -> Nest:
    """`leaf` is asked for whatever is no container and no plain scalar."""
    if isinstance(value, Mapping):
        return {"dict": [[as_nest(k, leaf), as_nest(x, leaf)] for k, x in value.items()]}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {
            "fields": [[k, as_nest(x, leaf)] for k, x in zip(value._fields, value, strict=True)]
        }
    if isinstance(value, list | tuple):
        items = [as_nest(item, leaf) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value if isinstance(value, int | float | str | None) else leaf(value)


def from_nest(nest: Nest, leaf: Callable[[str, Any], Any]) -> Any:
    """`leaf` is given the kind and the content of each reference."""
    if isinstance(nest, list):
        return [from_nest(item, leaf) for item in nest]
    if not isinstance(nest, dict):
        return nest
    ((kind, content),) = nest.items()
    if kind == "tuple":
        return tuple(from_nest(content, leaf))
    if kind == "fields":
        return _named_tuple(tuple(name for name, _ in content))(
            *from_nest([x for _, x in content], leaf)
        )
    if kind == "dict":
        return dict(from_nest(content, leaf))
    return float(content) if kind == "float" else leaf(kind, content)


@functools.lru_cache(256)
def _named_tuple(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Fields", names, rename=True)


def by_name(
    names: Sequence[str], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments in one order, however they were passed. "*0" is the first of `*args`."""
    extra = [f"*{number}" for number in range(len(arguments) - len(names))]
    named = dict(zip([*names, *extra], arguments, strict=False))
    if twice := named.keys() & keywords.keys():
        raise UsageError(f"The argument {min(twice)!r} is given twice. Leave one of them out.")
    return dict(sorted({**named, **keywords}.items()))


def take_apart(modes: str, arguments: dict[str, Any]) -> tuple[Call, list[Tensor]]:
    tensors: list[Tensor] = []

    def leaf(value: Any) -> Nest:
        if not hasattr(value, "__array__"):
            raise DTypeError(
                "An imported model takes tensors, arrays, numbers, strings and None, in tuples, "
                f"lists and dicts, but got a {type(value).__name__}. Wrap the PyTorch module in "
                "one that makes this object from tensors, and import that."
            )
        tensors.append(as_tensor(host_value(value)))
        return {"value": len(tensors) - 1}

    inputs = as_nest(arguments, leaf)
    types = [(x.dtype.name, x.ndim) for x in tensors]
    return Call(modes, inputs, types, [x.shape for x in tensors]), tensors


def input_names(inputs: Nest) -> list[str]:
    """For each tensor, the argument that it is, or is in."""
    return [name for name, nest in inputs["dict"] for _ in references(nest, "value")]


def signature(inputs: Nest, types: Sequence[tuple[str, int]]) -> str:
    """For a message, as in "x: float32 with 2 axes, causal=True"."""

    def described(_: str, number: int) -> str:
        return "{} with {} axes".format(*types[number])

    arguments = from_nest(inputs, described).items()
    return ", ".join(f"{name}: {value}" for name, value in arguments) or "no arguments"


def host_value(value: Any) -> Any:
    """A PyTorch tensor, on any device, as an array. Anything else stays as it is."""
    is_from_torch = any(kind.__module__ == "torch" for kind in type(value).__mro__)
    if not is_from_torch or not hasattr(value, "detach"):
        return value
    value = value.detach().cpu()
    return np.asarray((value.float() if value.is_floating_point() else value).numpy())
