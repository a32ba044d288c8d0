"""Sorting, and what is built on it. Every sort is stable, and NaN counts as the largest value."""

import math
from typing import NamedTuple

from gradloom.checks import checked_choice, checked_count
from gradloom.dtypes import FLOATS, DType
from gradloom.errors import ShapeError
from gradloom.graph import build
from gradloom.tensors.ops.arithmetic import minimum, where
from gradloom.tensors.ops.axes import resolve_axes, resolve_axis
from gradloom.tensors.ops.creation import arange, zeros
from gradloom.tensors.ops.indexing import gather_rows
from gradloom.tensors.ops.maths import as_float, isnan
from gradloom.tensors.ops.promotion import in_float32, promote
from gradloom.tensors.ops.shapes import moveaxis
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, as_tensor, fused, record
from gradloom.tensors.tensor import Axes, Tensor


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _picked(rows: Tensor, columns: Tensor) -> Tensor:
    """take_along_axis of a matrix, for columns that are known to be in range."""
    return gather_rows(rows.flatten(), arange(len(rows))[:, None] * rows.shape[1] + columns)


def _first_in_order(
    name: str, x: TensorLike, axis: int | None, count: int | None, *, descending: bool
) -> TopK:
    """The first `count` elements in order along `axis`, or all of them, and their positions."""
    x = as_tensor(x)
    x, axis = (x.flatten(), 0) if axis is None else (x, resolve_axis(name, axis, x.shape))
    *others, length = (moved := moveaxis(x, axis, -1)).shape
    if count is not None and count > length:
        raise ShapeError(
            f"{name} cannot take {count} elements along axis {axis} of {x.shape}. "
            f"Use a k up to {length}."
        )
    count = length if count is None else count
    rows = moved.reshape(math.prod(others), length)
    (keys,) = promote(rows, at_least=DType.INT32)
    positions = record(build.argsort(keys._node, count, is_descending=bool(descending)))
    results = _picked(rows, positions), positions
    return TopK(*(moveaxis(result.reshape(*others, count), -1, axis) for result in results))


@numpy_keywords
@fused
def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The elements in order along `axis`; with None, of the flattened `x`."""
    return _first_in_order("sort", x, axis, None, descending=descending).values


@numpy_keywords
@fused
def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The positions that would sort `x` along `axis`. Equal elements keep their order."""
    return _first_in_order("argsort", x, axis, None, descending=descending).indices


@numpy_keywords
@fused
def topk(x: TensorLike, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """(values, indices) of the `k` largest elements along `axis`, the largest first."""
    return _first_in_order("topk", x, axis, checked_count("k", k, lowest=0), descending=largest)


@numpy_keywords
@in_float32("x")
@fused
def median(x: TensorLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle element along `axis`, or the mean of the middle two. Any NaN makes it NaN."""
    x = as_float(x)
    axes = resolve_axes("median", axis, x.shape)
    others = [extent for at, extent in enumerate(x.shape) if at not in axes]
    length = math.prod(x.shape[at] for at in axes)
    if length == 0:
        raise ShapeError(f"median needs at least one element along its axes, but got {x.shape}.")
    rows = sort(moveaxis(x, axes, range(-len(axes), 0)).reshape(*others, length))
    middle = rows[..., length // 2]
    if length % 2 == 0:
        middle = rows[..., length // 2 - 1] * 0.5 + middle * 0.5
    result = where(isnan(rows[..., -1]), rows[..., -1], middle)
    kept = [1 if at in axes else extent for at, extent in enumerate(x.shape)]
    return result.reshape(kept) if keepdims else result


def _sorts_before(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (isnan(b) & ~isnan(a)) if a._node.dtype in FLOATS else a < b


@fused
def searchsorted(a: TensorLike, v: TensorLike, side: str = "left") -> Tensor:
    """Where each of `v` would go in the sorted `a`: before its equals, or "right" after them.

    If `a` has several axes, each of its rows is searched for the same row of `v`.
    """
    checked_choice("The side of searchsorted", side, "left", "right")
    a, v = (x.detach() for x in promote(a, v))
    if a.ndim == 0 or (a.ndim > 1 and a.shape[:-1] != v.shape[:-1]):
        raise ShapeError(
            "searchsorted needs one sorted row, or one for each row of the values, but got shapes "
            f"{a.shape} and {v.shape}."
        )
    count, length = math.prod(a.shape[:-1]), a.shape[-1]
    rows, values = a.reshape(count, length), v.reshape(count, v.shape[-1] if a.ndim > 1 else v.size)
    # A binary search, which finds one bit of the answer at a time.
    found = zeros(values.shape, "int32")
    for bit in reversed(range(length.bit_length())):
        further = minimum(found + (1 << bit), length)
        probe = _picked(rows, further - 1)
        passes = _sorts_before(probe, values) if side == "left" else ~_sorts_before(values, probe)
        found = where(passes, further, found)
    return found.reshape(v.shape)
