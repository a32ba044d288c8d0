"""Operators that write values, or combine them, at tensors of indices."""

import math
from collections.abc import Callable

import numpy as np

from gradloom.dtypes import is_float
from gradloom.frontends.torch.aten.indexing import overwritten, positions, put
from gradloom.frontends.torch.aten.table import (
    Ints,
    Number,
    Operand,
    axis_of,
    operator,
    operators,
    unsupported,
)
from gradloom.nn import functional as F
from gradloom.tensors.ops import algebra
from gradloom.tensors.ops.arithmetic import floor_divide, maximum, where
from gradloom.tensors.ops.creation import arange, full, ones, zeros
from gradloom.tensors.ops.indexing import take_along_axis
from gradloom.tensors.ops.scattering import put_along_axis, scatter
from gradloom.tensors.ops.shapes import moveaxis, pad, strided_slice
from gradloom.tensors.ops.sorting import searchsorted
from gradloom.tensors.tensor import Tensor

_REDUCTIONS = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def _typed_like(x: Tensor, value: Operand) -> Tensor:
    return (value if isinstance(value, Tensor) else full((), value)).astype(x.dtype)


def _identity(reduce: str, x: Tensor) -> Number:
    if reduce in ("sum", "prod") or x.dtype == bool:
        return reduce in ("prod", "min")
    if is_float(x.dtype):
        return -math.inf if reduce == "max" else math.inf
    return int(np.iinfo(x.dtype).min if reduce == "max" else np.iinfo(x.dtype).max)


def _reduced(
    place: Callable[..., Tensor], x: Tensor, values: Tensor, kind: str | None, includes_self: bool
) -> Tensor:
    """`place(x, values, reduce=...)` is the scatter, and `kind` is PyTorch's name for `reduce`."""
    reduce = _REDUCTIONS.get(kind or "", kind)
    if reduce is None or (includes_self and kind != "mean"):
        return place(x, values, reduce=reduce)
    counts = place(zeros(x.shape), ones(values.shape), reduce="sum")
    start = x if includes_self else where(counts > 0, _identity(reduce, x), x)
    result = place(start, values, reduce=reduce)
    if kind != "mean":
        return result
    counts = maximum(counts + includes_self, 1)
    return result / counts if is_float(x.dtype) else floor_divide(result, counts.astype("int32"))


@operator("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    kind: str | None = None,
    includes_self: bool = True,
) -> Tensor:
    """`index` may be shorter than `x` and `source` along any axis, and then takes their corners."""
    if not index.size:
        return x
    rows, picks, axis = x.reshape(x.shape or 1), index.reshape(index.shape or 1), axis_of(x, dim)
    values = _typed_like(x, source)
    if values.ndim:
        values = strided_slice(values, [range(length) for length in picks.shape])
    lengths = [rows.shape[at] if at == axis else n for at, n in enumerate(picks.shape)]
    corner = [range(length) for length in lengths]

    def place(target: Tensor, values: Tensor, reduce: str | None) -> Tensor:
        if reduce is not None:
            return put_along_axis(target, picks, values, axis, reduce=reduce)
        result = put_along_axis(target, picks, values.detach(), axis)
        return overwritten(result, values, lambda gradient: take_along_axis(gradient, picks, axis))

    written = _reduced(place, strided_slice(rows, corner), values, kind, includes_self)
    if written.shape != rows.shape:
        beyond = [(0, whole - length) for whole, length in zip(rows.shape, lengths, strict=True)]
        written = where(pad(full(lengths, True), beyond), pad(written, beyond), rows)
    return written.reshape(x.shape)


@operator("index_copy index_fill.int_Scalar index_fill.int_Tensor index_reduce")
def _scatter_slices(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    kind: str | None = None,
    includes_self: bool = True,
) -> Tensor:
    def place(target: Tensor, values: Tensor, reduce: str | None) -> Tensor:
        return scatter(target, index.flatten(), values, dim, reduce=reduce)

    rows = x.reshape(x.shape or 1)
    return _reduced(place, rows, _typed_like(x, source), kind, includes_self).reshape(x.shape)


@operator("embedding_bag embedding_bag.padding_idx")
def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    includes_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Tensor]:
    """Only the first result is for users. The others serve PyTorch's own backward pass."""
    if scale_grad_by_freq:
        raise unsupported("an embedding with scale_grad_by_freq")
    count, rows = len(offsets) - includes_last_offset, F.embedding(ids, weight)
    # What is padding, or in no bag, goes to one more bag, which is then cut off.
    bags = searchsorted(offsets, arange(len(ids)), "right") - 1
    if padding_idx is not None:
        bags = where(ids == padding_idx % len(weight), count, bags)
    rows = rows if factors is None else rows * factors[:, None]
    kind = ("sum", "mean", "amax")[mode]
    sums = _scatter_slices(zeros((count + 1, weight.shape[1])), 0, bags, rows, kind, False)
    return [sums[:count], bags, bags, bags]


def _unpool(x: Tensor, places: Tensor, size: Ints, *_: Ints) -> Tensor:
    leading = x.shape[: -len(size)]
    flat = (*leading, math.prod(x.shape[len(leading) :]))
    empty = zeros((*leading, math.prod(size)), x.dtype)
    return _scatter(empty, -1, places.reshape(flat), x.reshape(flat)).reshape(*leading, *size)


operators(
    {
        "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, "sum"),
        "index_add": lambda x, dim, index, source, alpha: _scatter_slices(
            x, dim, index, source if alpha == 1 else source * alpha, "sum"
        ),
        "put": lambda x, index, source, accumulate: put(
            x, index.flatten(), source.flatten(), accumulate
        ),
        "diag_embed": lambda x, offset, dim1, dim2: moveaxis(
            algebra.on_diagonal(x, offset), (-2, -1), (dim1, dim2)
        ),
        "diagonal_scatter": lambda x, source, offset, dim1, dim2: put(
            x, algebra.diagonal(positions(x), offset, dim1, dim2), source
        ),
        "max_unpool2d max_unpool3d": _unpool,
    }
)
