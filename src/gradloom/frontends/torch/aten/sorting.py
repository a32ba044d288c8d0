"""Operators that order elements, or count and search among them."""

import functools
import math
from collections.abc import Callable

from gradloom.frontends.torch.aten.table import (
    Number,
    Operand,
    axis_of,
    operator,
    operators,
)
from gradloom.tensors.ops.arithmetic import clip, maximum, minimum, where
from gradloom.tensors.ops.creation import arange, full, zeros
from gradloom.tensors.ops.indexing import take, take_along_axis
from gradloom.tensors.ops.maths import as_float, ceil, floor, isnan, round
from gradloom.tensors.ops.scattering import bincount, scatter_add
from gradloom.tensors.ops.shapes import moveaxis
from gradloom.tensors.ops.sorting import argsort, searchsorted, sort, topk
from gradloom.tensors.record import as_tensor, with_gradient
from gradloom.tensors.tensor import Tensor

Pair = tuple[Tensor, Tensor]


def rows_of(x: Tensor, dim: int) -> Tensor:
    """`x` with the axis `dim` last. A tensor without axes becomes a row of one element."""
    return moveaxis(x.reshape(x.shape or 1), dim, -1)


def from_rows(rows: Tensor, x: Tensor, dim: int) -> Tensor:
    """The inverse of `rows_of(x, dim)`."""
    return moveaxis(rows, -1, dim) if x.ndim else rows.reshape(())


@operator("topk")
def _topk(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool = True) -> list[Tensor]:
    found = topk(rows_of(x, dim), k if x.ndim else 1, largest=largest)
    return [from_rows(part, x, dim) for part in found]


@operator("sort")
def _sort(x: Tensor, dim: int, descending: bool) -> list[Tensor]:
    return _topk(x, x.shape[dim] if x.ndim else 1, dim, descending)


def _element(find: Callable[[Tensor], Tensor], x: Tensor, dim: int, keepdim: bool) -> Pair:
    """One element of each row, and its place. `find` takes the sorted rows to that one's rank."""
    rows = rows_of(x, dim)
    order = argsort(rows)
    ranks = find(take_along_axis(rows, order))
    places = take_along_axis(order, ranks)
    values = take_along_axis(rows, places)
    if keepdim:
        return from_rows(values, x, dim), from_rows(places, x, dim)
    return values[..., 0], places[..., 0]


def _count_of_numbers(rows: Tensor) -> Tensor:
    return (~isnan(rows)).sum(-1, keepdims=True)


def _lower_median(ordered: Tensor) -> Tensor:
    """Of a row with NaN, the first NaN."""
    count, length = _count_of_numbers(ordered), ordered.shape[-1]
    return where(count < length, count, (length - 1) // 2)


def _lower_median_of_numbers(ordered: Tensor) -> Tensor:
    return maximum(_count_of_numbers(ordered) - 1, 0) // 2


def _last_of_commonest(ordered: Tensor) -> Tensor:
    """Of several values that are equally common, the smallest."""
    earlier_equals = arange(ordered.shape[-1]) - searchsorted(ordered, ordered)
    return earlier_equals.argmax(-1, keepdims=True)


def _median_of_all(find: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Elements that tie for it share the gradient."""
    if not x.size:
        return full((), math.nan)
    x = as_tensor(x)
    value = _element(find, x.detach().flatten(), 0, False)[0]
    ties = (x == value) | (isnan(x) & isnan(value))
    return with_gradient(value, (x, lambda gradient, _: where(ties, gradient / ties.sum(), 0)))


def _quantile(
    skips_nan: bool, x: Tensor, q: Operand, dim: int | None, keepdim: bool, interpolation: str
) -> Tensor:
    shares = as_float(q)
    ordered = sort(x.flatten() if dim is None else rows_of(x, dim))
    count, length = _count_of_numbers(ordered), ordered.shape[-1]
    if skips_nan:
        ranks = shares.flatten() * maximum(count - 1, 0)
    else:
        ranks = where(count < length, length - 1, shares.flatten() * (length - 1))
    rounding = {"lower": floor, "higher": ceil, "nearest": round}.get(interpolation)
    below = (rounding or floor)(ranks)
    result = take_along_axis(ordered, below.astype("int32"))
    if rounding is None:
        above = take_along_axis(ordered, ceil(ranks).astype("int32"))
        result = result + (above - result) * (0.5 if interpolation == "midpoint" else ranks - below)
    axes = range(x.ndim) if dim is None else [axis_of(x, dim)]
    others = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdim or at not in axes]
    return moveaxis(result, -1, 0).reshape((*shares.shape, *others))


@operator("searchsorted.Tensor searchsorted.Scalar")
def _search(
    ordered: Tensor,
    x: Operand,
    as_int32: bool,
    right: bool,
    side: str | None,
    sorter: Tensor | None,
) -> Tensor:
    ordered = ordered if sorter is None else take_along_axis(ordered, sorter)
    return searchsorted(ordered, x, side or ("right" if right else "left"))


@operator("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def _is_in(x: Operand, members: Operand, assume_unique: bool, invert: bool) -> Tensor:
    x, ordered = as_tensor(x), sort(members, None)
    if not ordered.size:
        return full(x.shape, invert)
    is_found = take(ordered, minimum(searchsorted(ordered, x), ordered.size - 1)) == x
    return is_found ^ invert


@operator("histc")
def _histogram(x: Tensor, bins: int, low: Number, high: Number) -> Tensor:
    """Equal limits stand for those of the data. The last bin includes its upper edge."""
    values = as_float(x).detach().flatten()
    first, last = (
        (values.min(), values.max()) if low == high and x.size else map(as_float, (low, high))
    )
    first, last = first - (first == last), last + (first == last)
    numbers = clip(((values - first) * bins / (last - first)).astype("int32"), 0, bins - 1)
    return scatter_add(zeros(bins), numbers, (values >= first) & (values <= last))


@operator("bincount")
def _bincount(x: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    """The trace takes `minlength` for the length, so a larger number is an error when it comes."""
    return bincount(x, weights, length=minlength)


@operator("repeat_interleave.Tensor")
def _repeated_numbers(counts: Tensor, output_size: int) -> Tensor:
    return searchsorted(counts.cumsum(), arange(output_size), "right")


@operator("nonzero_static")
def _first_nonzero(x: Tensor, size: int, fill: int) -> Tensor:
    places = searchsorted((x != 0).cumsum(), arange(1, size + 1))[:, None]
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    coordinates = places // as_tensor(strides).astype("int32") % as_tensor(x.shape).astype("int32")
    return where(places < x.size, coordinates, fill)


operators(
    {
        "sort.stable": lambda x, stable, dim, descending: _sort(x, dim, descending),
        "argsort": lambda x, dim, descending: _sort(x, dim, descending)[1],
        "argsort.stable": lambda x, stable, dim, descending: _sort(x, dim, descending)[1],
        "kthvalue": lambda x, k, dim, keepdim: _element(
            lambda rows: full((*rows.shape[:-1], 1), k - 1), x, dim, keepdim
        ),
        "median": functools.partial(_median_of_all, _lower_median),
        "nanmedian": functools.partial(_median_of_all, _lower_median_of_numbers),
        "median.dim": functools.partial(_element, _lower_median),
        "nanmedian.dim": functools.partial(_element, _lower_median_of_numbers),
        "mode": functools.partial(_element, _last_of_commonest),
        "quantile quantile.scalar": functools.partial(_quantile, False),
        "nanquantile nanquantile.scalar": functools.partial(_quantile, True),
        "bucketize.Tensor bucketize.Scalar": lambda x, edges, as_int32, right: _search(
            edges, x, as_int32, right, None, None
        ),
    }
)
