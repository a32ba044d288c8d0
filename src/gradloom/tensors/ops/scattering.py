"""Scatters, the inverses of `take` and `take_along_axis`. Each returns a new tensor.

All of them come down to one case: rows of values go to rows of a table. Sums of floats are one
graph operation. Everything else first sorts the rows by their index, so that equal indices form
segments. No result depends on the order in which threads run.
"""

import math
from collections.abc import Callable

import numpy as np

from gradloom.checks import checked_choice, checked_count
from gradloom.dtypes import FLOATS, HALVES, DType, Shape, is_assignable
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph.attributes import IndexKind
from gradloom.tensors.context import context
from gradloom.tensors.ops.arithmetic import add, clip, maximum, minimum, multiply, where
from gradloom.tensors.ops.axes import resolve_axis
from gradloom.tensors.ops.creation import arange, ones, zeros
from gradloom.tensors.ops.indexing import checked_indices, gather_rows, scatter_rows
from gradloom.tensors.ops.maths import as_float, isnan
from gradloom.tensors.ops.overflow import checked_8_bits, checked_int32
from gradloom.tensors.ops.promotion import PYTHON_TYPES, cast, promote, widened
from gradloom.tensors.ops.shapes import broadcast_to, moveaxis, pad
from gradloom.tensors.ops.sorting import argsort
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.tensor import Tensor

Combiner = Callable[[Tensor, Tensor], Tensor]

_EXACT_IN_FLOAT = 2**24  # float32 holds every whole number up to here
_BEYOND_INT32 = 2.0**60  # and a product of two such numbers is still finite


def _segment_ends(sorted_rows: Tensor, count: int) -> Tensor:
    """For each of `count` rows, the last place at which `sorted_rows` names it, or -1."""
    is_last = sorted_rows != pad(sorted_rows[1:], (0, 1), constant_values=-1)
    places = where(is_last, arange(1, sorted_rows.size + 1), 0)

    def spread(numbers: Tensor) -> Tensor:
        """Each row gets at most one term that is not 0, so the sum of floats is exact."""
        return scatter_rows(as_float(numbers), sorted_rows, (count,)).astype("int32")

    if sorted_rows.size <= _EXACT_IN_FLOAT:
        return spread(places) - 1
    return (
        spread(places // _EXACT_IN_FLOAT) * _EXACT_IN_FLOAT + spread(places % _EXACT_IN_FLOAT) - 1
    )


def _replaced(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    order = argsort(rows)
    ends = _segment_ends(gather_rows(rows, order), len(table))
    is_hit, sources = (ends >= 0)[:, None], gather_rows(order, maximum(ends, 0))

    def values_rule(gradient: Tensor, _: Tensor) -> Tensor:
        is_last = gather_rows(sources, rows) == arange(rows.size)
        return where(is_last[:, None], gather_rows(gradient, rows), 0)

    return with_gradient(
        where(is_hit, gather_rows(values, sources), table),
        (table, lambda gradient, _: where(is_hit, 0, gradient)),
        (values, values_rule),
    )


def _combined(combine: Combiner, table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """A segmented scan: each pass doubles how much of its segment every place has combined."""
    order = argsort(rows)
    rows, values, covered = gather_rows(rows, order), gather_rows(values, order), 1
    while covered < rows.size:
        continues = rows == pad(rows[:-covered], (covered, 0), constant_values=-1)
        earlier = pad(values[:-covered], [(covered, 0), (0, 0)])
        values = where(continues[:, None], combine(earlier, values), values)
        covered *= 2
    ends = _segment_ends(rows, len(table))
    totals = gather_rows(values, maximum(ends, 0))
    return where((ends >= 0)[:, None], combine(table, totals), table)


def _extreme(combine: Combiner, table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """As in `max`, all the elements that tie for a place share its gradient evenly."""
    result = _combined(combine, table.detach(), rows, values.detach())
    if table._node.dtype not in FLOATS:
        return result
    table_wins = (table == result) | isnan(table)
    value_wins = (values == gather_rows(result, rows)) | isnan(values)
    ties = scatter_rows(as_float(value_wins), rows, table.shape) + table_wins
    return with_gradient(
        result,
        (table, lambda gradient, _: where(table_wins, gradient / ties, 0)),
        (values, lambda gradient, _: where(value_wins, gather_rows(gradient / ties, rows), 0)),
    )


def _accumulated(combine: Combiner, table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Sums or products. Of integers they are exact, or an error."""
    dtype = table._node.dtype
    if dtype is DType.FLOAT32 and combine is add:
        return table + scatter_rows(values, rows, table.shape)
    if dtype in (DType.FLOAT32, DType.BOOL):
        return _combined(combine, table, rows, values)

    def bounded(a: Tensor, b: Tensor) -> Tensor:
        return clip(combine(a, b), -_BEYOND_INT32, _BEYOND_INT32)

    estimate = _accumulated(
        add if combine is add else bounded, as_float(table), rows, as_float(values)
    )
    wrapped = _combined(combine, cast(table, DType.INT32), rows, cast(values, DType.INT32))
    result = checked_int32(wrapped, estimate)
    return result if dtype is DType.INT32 else checked_8_bits(result, dtype)


def _scattered(table: Tensor, rows: Tensor, values: Tensor, reduce: str | None) -> Tensor:
    """`table` [rows, width] after `values` [count, width] have gone to their `rows` [count]."""
    if table._node.dtype in HALVES:
        return cast(_scattered(widened(table), rows, widened(values), reduce), table._node.dtype)
    if rows.size == 0:
        return as_tensor(table)
    if reduce is None:
        return _replaced(table, rows, values)
    if reduce in ("max", "min"):
        return _extreme(maximum if reduce == "max" else minimum, table, rows, values)
    return _accumulated(add if reduce == "sum" else multiply, table, rows, values)


def _fitted(name: str, x: Tensor, values: TensorLike, shape: Shape) -> Tensor:
    """`values` with the type of `x`, and broadcast to `shape`."""
    values = promote(x, values)[1] if type(values) in PYTHON_TYPES else as_tensor(values)
    if not is_assignable(values._node.dtype, x._node.dtype):
        raise DTypeError(
            f"{name} cannot put {values.dtype} values into a tensor of {x.dtype}. "
            "Convert one of them with astype()."
        )
    try:
        return broadcast_to(cast(values, x._node.dtype), shape)
    except ShapeError:
        inverse = "take_along_axis" if name == "put_along_axis" else "take"
        raise ShapeError(
            f"{name} needs values of the shape that {inverse} would give, {shape}, or that "
            f"broadcast to it, but got {values.shape}."
        ) from None


def _scatter_slices(
    name: str, x: TensorLike, indices: TensorLike, values: TensorLike, axis: int, reduce: str | None
) -> Tensor:
    x = as_tensor(x)
    axis = resolve_axis(name, axis, x.shape)
    rows = checked_indices(indices, IndexKind.POSITION, x.shape[axis])
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if rows.ndim == x.ndim > 1 and np.shape(values) == rows.shape:
        # They might broadcast, and would then silently mean something else than in PyTorch.
        raise ShapeError(
            f"{name} moves slices, so it needs values of shape {before + rows.shape + after}, "
            f"but got the shape of the indices, {rows.shape}. gl.put_along_axis moves single "
            "elements, as PyTorch's scatter does, and adds them with reduce='sum'."
        )
    values = _fitted(name, x, values, before + rows.shape + after)
    width = math.prod(before + after)
    table = moveaxis(x, axis, 0).reshape(x.shape[axis], width)
    values = moveaxis(values.reshape(*before, rows.size, *after), axis, 0).reshape(rows.size, width)
    result = _scattered(table, rows.flatten(), values, reduce)
    return moveaxis(result.reshape(x.shape[axis], *before, *after), 0, axis)


def _check_reduce(reduce: str | None) -> None:
    checked_choice("reduce", reduce, None, "sum", "prod", "max", "min")


@numpy_keywords
@fused
def scatter(
    x: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    axis: int = 0,
    *,
    reduce: str | None = None,
) -> Tensor:
    """`x` with `values` in the slices that `take(x, indices, axis)` picks. The last of equals wins.

    With `reduce`, which is "sum", "prod", "max" or "min", they all combine with the old slice.
    """
    _check_reduce(reduce)
    return _scatter_slices("scatter", x, indices, values, axis, reduce)


@numpy_keywords
@fused
def scatter_add(x: TensorLike, indices: TensorLike, values: TensorLike, axis: int = 0) -> Tensor:
    """`x` with `values` added to the slices that `take(x, indices, axis)` picks."""
    return _scatter_slices("scatter_add", x, indices, values, axis, "sum")


@numpy_keywords
@fused
def put_along_axis(
    x: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    axis: int = -1,
    *,
    reduce: str | None = None,
) -> Tensor:
    """`x` with `values` in the elements that `take_along_axis` picks. `reduce` is `scatter`'s."""
    _check_reduce(reduce)
    x = as_tensor(x)
    axis = resolve_axis("put_along_axis", axis, x.shape)
    picks = checked_indices(indices, IndexKind.POSITION, x.shape[axis])
    pairs = enumerate(zip(picks.shape, x.shape, strict=False))
    if picks.ndim != x.ndim or any(own not in (1, n) for at, (own, n) in pairs if at != axis):
        raise ShapeError(
            f"put_along_axis needs indices whose shape differs from {x.shape} only along axis "
            f"{axis}, or by lengths of 1, but got {picks.shape}."
        )
    places = picks * math.prod(x.shape[axis + 1 :])
    for at, extent in enumerate(x.shape):
        if at != axis:
            along = arange(extent).reshape(extent, *(1,) * (x.ndim - at - 1))
            places = places + along * math.prod(x.shape[at + 1 :])
    values = _fitted("put_along_axis", x, values, places.shape).reshape(places.size, 1)
    return _scattered(x.reshape(x.size, 1), places.flatten(), values, reduce).reshape(x.shape)


@fused
def segment_sum(values: TensorLike, segment_ids: TensorLike, num_segments: int) -> Tensor:
    """For each id below `num_segments`, the sum of the rows of `values` that have it."""
    (values,), ids = promote(values, at_least=DType.INT32), as_tensor(segment_ids)
    if values.shape[: ids.ndim] != ids.shape:
        raise ShapeError(
            f"segment_sum needs one id for each row of {values.shape}, but got shape {ids.shape}."
        )
    count = checked_count("num_segments", num_segments, lowest=0)
    sums = zeros((count, *values.shape[ids.ndim :]), values.dtype)
    return scatter_add(sums, checked_indices(ids, IndexKind.BIN, count), values)


def bincount(
    x: TensorLike, weights: TensorLike = None, minlength: int = 0, *, length: int | None = None
) -> Tensor:
    """How often each whole number occurs in `x`, or the sum of its `weights`.

    The result reaches to the largest number. A compiled function must give its `length` instead.
    """
    x = as_tensor(x)
    if x.ndim != 1:
        raise ShapeError(f"bincount takes one axis, but got shape {x.shape}. Flatten it first.")
    if x._node.dtype is DType.BOOL:
        x = x.astype("int32")
    if length is None:
        if context.trace is not None or context.is_scanning:
            raise UsageError(
                "The length of bincount's result depends on the data, which gl.compile cannot "
                "trace. Pass length=, the number of bins."
            )
        length = max(int(x.max()) + 1 if x.size else 0, checked_count("minlength", minlength, 0))
    if weights is not None:
        return segment_sum(promote(weights, at_least=DType.FLOAT32)[0], x, length)
    counted_as = "float32" if x.size <= _EXACT_IN_FLOAT else "int32"  # floats need no sort
    return segment_sum(ones(x.shape, counted_as), x, length).astype("int32")
