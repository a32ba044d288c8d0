"""NumPy's indexing: integers, slices, None, Ellipsis, integer arrays and masks."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.dtypes import INTEGERS, DType
from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError
from gradloom.graph import build
from gradloom.graph.attributes import IndexCheck, IndexKind
from gradloom.tensors.context import context
from gradloom.tensors.ops.arithmetic import common_shape
from gradloom.tensors.ops.axes import resolve_axis
from gradloom.tensors.ops.shapes import moveaxis, strided_slice, whole_slice
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, as_tensor, fused, record, with_gradient
from gradloom.tensors.tensor import Tensor


def checked_indices(indices: TensorLike, kind: IndexKind, limit: int) -> Tensor:
    """`indices` as int32 from 0 to `limit`. One out of range is reported, never followed."""
    indices = as_tensor(indices)
    if indices._node.dtype not in INTEGERS and indices.size:
        raise DTypeError(
            f"{kind.name.capitalize()}s must be integers, but got {indices.dtype}. "
            "Convert them with .astype('int32')."
        )
    if limit == 0 and indices.size:
        raise RangeError("An axis of length 0 has no element to pick. Check the tensor's shape.")
    node = build.cast(indices._node, DType.INT32)
    return record(build.check_index(node, IndexCheck(kind, limit)))


def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """table[rows], for rows that are known to be in range."""
    count, width = table.shape[0], math.prod(table.shape[1:])
    node = build.gather(
        build.reshape(table._node, (count, width)), build.reshape(rows._node, (rows.size,))
    )
    return record(
        build.reshape(node, rows.shape + table.shape[1:]),
        (table, lambda gradient, _: scatter_rows(gradient, rows, table.shape)),
    )


def scatter_rows(values: Tensor, rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zeros of `shape`, with each of `values` added to its row."""
    node = build.scatter_add(
        build.reshape(values._node, (1, rows.size, math.prod(shape[1:]))),
        build.reshape(rows._node, (1, rows.size)),
        shape[0],
    )
    return record(build.reshape(node, shape), (values, lambda grad, _: gather_rows(grad, rows)))


def _as_entries(item: Any) -> list[Any]:
    """One item of a key as None, Ellipsis, slices, integers or tensors. A mask stays an array."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return [item]
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return [operator.index(item)]
    indices = as_tensor(item)
    if indices._node.dtype is not DType.BOOL:
        return [indices]
    try:
        mask = indices.numpy()
    except UsageError:
        raise UsageError(
            "Indexing with a mask gives a shape that depends on the data, which gl.compile "
            "cannot trace. Use gl.where(mask, x, 0), which keeps the shape."
        ) from None
    if mask.ndim == 0:
        raise DTypeError("A single bool is no index. Use None to add an axis.")
    return [_MaskAxis(*axis) for axis in zip(mask.nonzero(), mask.shape, strict=True)]


class _MaskAxis:
    """Where a mask is true along one of its axes."""

    def __init__(self, positions: Any, extent: int) -> None:
        self.positions, self.extent = as_tensor(positions), extent


def _expanded(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """The key with an entry for each axis. The Ellipsis stays: it separates index arrays."""
    items = key if isinstance(key, tuple) else (key,)
    entries = [entry for item in items for entry in _as_entries(item)]
    ellipses = [at for at, entry in enumerate(entries) if entry is Ellipsis]
    used = sum(entry is not None and entry is not Ellipsis for entry in entries)
    if used > len(shape) or len(ellipses) > 1:
        raise RangeError(
            f"A tensor of shape {shape} takes at most {len(shape)} indices and one '...', "
            f"but got {used} and {len(ellipses)}."
        )
    at = ellipses[0] if ellipses else len(entries)
    return [*entries[:at], *[slice(None)] * (len(shape) - used), *entries[at:]]


def _range_of(entry: slice, extent: int) -> range:
    try:
        return range(extent)[entry]
    except (TypeError, ValueError):
        raise DTypeError(
            f"A slice takes Python integers and a step other than 0, but got {entry}. "
            "To start at a tensor, index with start + gl.arange(length)."
        ) from None


def _slice(x: Tensor, ranges: Sequence[range]) -> Tensor:
    sliced = strided_slice(x, ranges)
    if context.trace is not None or not ranges or not 0 < 2 * len(ranges[0]) < x.shape[0]:
        return sliced
    # An offset is part of a kernel, so an eager loop over rows or batches would compile one for
    # each. Here the rows are data instead.
    rows = gather_rows(x, as_tensor(np.arange(ranges[0].start, ranges[0].stop, ranges[0].step)))
    value = strided_slice(rows, [range(len(rows)), *ranges[1:]])
    return with_gradient(value, (sliced, lambda gradient, _: gradient))


@fused
def index(x: Tensor, key: Any) -> Tensor:
    x = as_tensor(x)
    entries = _expanded(key, x.shape)
    has_arrays = any(isinstance(entry, Tensor | _MaskAxis) for entry in entries)
    ranges: list[range] = []
    shape: list[int] = []
    picks: dict[int, Tensor] = {}  # by axis of `shape`
    places: list[int] = []  # where the picks stand in the key
    for place, entry in enumerate(entries):
        if entry is Ellipsis:
            continue
        if entry is None:
            shape.append(1)
            continue
        extent = x.shape[len(ranges)]
        if isinstance(entry, int) and not -extent <= entry < extent:
            raise IndexCheck(IndexKind.POSITION, extent).error(entry)
        if isinstance(entry, slice):
            ranges.append(_range_of(entry, extent))
            shape.append(len(ranges[-1]))
        elif not has_arrays:
            ranges.append(range(entry % extent, entry % extent + 1))
        else:
            picks[len(shape)] = _pick(entry, extent)
            places.append(place)
            ranges.append(range(extent))
            shape.append(extent)
    stops = sum(isinstance(entry, slice) and entry.stop is not None for entry in entries)
    is_traced_for_training = context.trace is not None and context.grad_enabled
    if stops and is_traced_for_training and ranges == [*map(range, x.shape)]:
        x = whole_slice(x, stops).reshape(shape)
    else:
        x = _slice(x, ranges).reshape(shape)
    if not picks:
        return x
    # NumPy leaves the picked axes in place if they stand together, and otherwise puts them first.
    are_adjacent = places[-1] - places[0] == len(places) - 1
    return _gather_axes(x, list(picks), list(picks.values()), min(picks) if are_adjacent else 0)


def _pick(entry: Any, extent: int) -> Tensor:
    if not isinstance(entry, _MaskAxis):
        return checked_indices(entry, IndexKind.POSITION, extent)
    if entry.extent != extent:
        raise ShapeError(
            f"A mask must be as long as the axis it picks from, {extent}, but has {entry.extent}."
        )
    return entry.positions


def _gather_axes(x: Tensor, axes: Sequence[int], picks: Sequence[Tensor], place: int) -> Tensor:
    """Pick along several axes at once; the picks' common shape stands at axis `place`."""
    rank = len(common_shape("Indexing", [pick.shape for pick in picks]))
    rows = picks[0]
    for axis, pick in zip(axes[1:], picks[1:], strict=True):
        rows = rows * x.shape[axis] + pick
    x = moveaxis(x, axes, range(len(axes)))
    table = x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])
    return moveaxis(gather_rows(table, rows), range(rank), range(place, place + rank))


@fused
def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The entries at `indices` along `axis`; without an axis, of the flattened `x`."""
    x = as_tensor(x)
    if axis is None:
        x, axis = x.flatten(), 0
    axis = resolve_axis("take", axis, x.shape)
    return _gather_axes(x, [axis], [_pick(indices, x.shape[axis])], axis)


@numpy_keywords
@fused
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """For each element of `indices`, the element of `x` that it picks along `axis`."""
    x, indices = as_tensor(x), as_tensor(indices)
    axis = resolve_axis("take_along_axis", axis, x.shape)
    if indices.ndim != x.ndim:
        raise ShapeError(
            f"take_along_axis needs indices with as many axes as {x.shape}, but got "
            f"{indices.shape}. Add the missing axis with None."
        )
    picks = [
        Tensor._of(build.iota((extent,) + (1,) * (x.ndim - at - 1)))
        for at, extent in enumerate(x.shape)
    ]
    picks[axis] = _pick(indices, x.shape[axis])
    return _gather_axes(x, range(x.ndim), picks, 0)
