"""Checks the axes and shapes that users give."""

import operator
from typing import Any

from gradloom.dtypes import Shape
from gradloom.errors import DTypeError, ShapeError


def whole_numbers(what: str, given: Any) -> tuple[int, ...]:
    """One integer, or a sequence of them, as a tuple."""
    is_sequence = isinstance(given, tuple | list | range) or getattr(given, "ndim", 0) == 1
    try:
        return tuple(map(operator.index, given if is_sequence else [given]))
    except TypeError:
        if getattr(given, "ndim", 0):  # too long to quote, and likely meant as an operand
            raise DTypeError(
                f"{what} must be Python integers, but got {given.dtype} values of shape "
                f"{given.shape}. Tensors to join go in one list, and gl.maximum and gl.minimum "
                "compare two."
            ) from None
        raise DTypeError(f"{what} must be Python integers, but got {given!r}.") from None


def as_shape(given: Any) -> Shape:
    shape = whole_numbers("The lengths of a shape", given)
    if any(extent < 0 for extent in shape):
        raise ShapeError(f"The lengths of a shape cannot be negative, but got {shape}.")
    return shape


def resolve_axes(name: str, given: Any, shape: Shape, added: int = 0) -> tuple[int, ...]:
    """Axes counted from the start; None is all. `added` axes are about to join `shape`."""
    rank = len(shape) + added
    if given is None:
        return tuple(range(rank))
    axes = whole_numbers(f"The axes of {name}", given)
    for axis in axes:
        if not -rank <= axis < rank:
            remedy = f"Use an axis from {-rank} to {rank - 1}." if rank else "It has no axes."
            raise ShapeError(f"{name} got axis {axis} for a tensor of shape {shape}. {remedy}")
    resolved = tuple(axis % rank for axis in axes)
    if len(set(resolved)) != len(resolved):
        raise ShapeError(f"{name} got the axes {axes}, which repeat. Name each axis once.")
    return resolved


def resolve_axis(name: str, given: Any, shape: Shape, added: int = 0) -> int:
    if given is None or isinstance(given, tuple | list):
        raise DTypeError(f"{name} takes one integer axis, but got {given!r}.")
    return resolve_axes(name, given, shape, added)[0]
