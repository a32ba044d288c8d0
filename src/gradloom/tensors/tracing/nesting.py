"""Takes nested tuples, lists and dicts apart, and puts them together again."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

# A structure is (kind, detail, children). It is hashable, so that it can select a trace.
Structure = tuple[Any, Any, tuple[Any, ...]]
_LEAF = "leaf"
_FIXED = "fixed"
_SEQUENCES = (tuple, list)


def take_apart(
    value: Any, describe: Callable[[Any], Hashable | None], leaves: list[Any]
) -> Structure:
    """The structure of `value`. What `describe` knows goes to `leaves`; the rest stays fixed."""
    if isinstance(value, _SEQUENCES):
        return type(value), None, tuple([take_apart(item, describe, leaves) for item in value])
    if isinstance(value, dict):
        children = tuple([take_apart(item, describe, leaves) for item in value.values()])
        return dict, tuple(value), children
    description = describe(value)
    if description is None:
        return _FIXED, _Fixed(value), ()
    leaves.append(value)
    return _LEAF, description, ()


def put_together(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind, detail, children = structure
    if kind is _LEAF:
        return next(leaves)
    if kind is _FIXED:
        return detail.value
    items = [put_together(child, leaves) for child in children]
    if kind is dict:
        return dict(zip(detail, items, strict=True))
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def first_difference(old: Structure, new: Structure, path: str) -> str | None:
    """Where two structures first differ, in words."""
    (old_kind, old_detail, old_children), (kind, detail, children) = old, new
    if (old_kind, old_detail, len(old_children)) != (kind, detail, len(children)):
        if kind in (_LEAF, _FIXED) and old_kind in (_LEAF, _FIXED):
            return f"{path} changed from {old_detail} to {detail}"
        return f"the layout of {path} changed"
    keys = detail if kind is dict else range(len(children))
    for key, old_child, child in zip(keys, old_children, children, strict=True):
        if difference := first_difference(old_child, child, f"{path}[{key!r}]"):
            return difference
    return None


class _Fixed:
    """A value that is part of a structure. Unlike in Python, 1 and True differ."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return hash(self.value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Fixed) or type(other.value) is not type(self.value):
            return False
        # As in a dict, hashes go first. Parameters hash by identity, so == never reads elements.
        mine, theirs = self.value, other.value
        return mine is theirs or (hash(mine) == hash(theirs) and bool(mine == theirs))

    def __str__(self) -> str:
        plain = isinstance(self.value, int | str | np.generic | None)
        return repr(self.value) if plain else f"one {type(self.value).__name__}"
