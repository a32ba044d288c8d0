"""Operators that pick or place elements by tensors of indices."""

import math
from collections.abc import Sequence

from gradloom.frontends.torch.aten.table import axis_of, operator, operators, unsupported
from gradloom.nn import functional as F
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import take, take_along_axis
from gradloom.tensors.ops.scattering import scatter
from gradloom.tensors.ops.shapes import broadcast_to, strided_slice
from gradloom.tensors.tensor import Tensor


@operator("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[tuple(slice(None) if index is None else index for index in indices)]


@operator("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    axis, rows, picks = axis_of(x, dim), x.reshape(x.shape or 1), index.reshape(index.shape or 1)
    lengths = [rows.shape[at] if at == axis else n for at, n in enumerate(picks.shape)]
    rows = strided_slice(rows, [range(length) for length in lengths])
    return take_along_axis(rows, picks, axis).reshape(index.shape)


@operator("embedding")
def _embedding(
    weight: Tensor, ids: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Tensor:
    if scale_grad_by_freq:
        raise unsupported("an embedding with scale_grad_by_freq")
    return F.embedding(ids, weight, None if padding_idx < 0 else padding_idx)


def put(x: Tensor, places: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    """`x` with `values` at `places`, which count its elements in row-major order."""
    flat, values = places.flatten(), broadcast_to(values, places.shape).flatten()
    reduce = "sum" if accumulate else None
    return scatter(x.flatten(), flat, values.astype(x.dtype), reduce=reduce).reshape(x.shape)


def positions(x: Tensor) -> Tensor:
    return arange(x.size).reshape(x.shape)


@operator("index_put _unsafe_index_put")
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    given = [index for index in indices if index is not None]
    if not any(index.dtype.name in ("bool", "uint8") for index in given):
        return put(x, _index(positions(x), indices), values, accumulate)
    first = next(at for at, index in enumerate(indices) if index is not None)
    rest = x.shape[first + given[0].ndim :]
    if (
        len(given) > 1
        or values.size > math.prod(rest)
        or math.prod(values.shape[: values.ndim - len(rest)]) > 1
    ):
        raise unsupported("assigning a different value to each element that a mask picks")
    mask = (given[0] != 0).reshape(*given[0].shape, *[1] * len(rest))
    values = values.reshape(values.shape[max(values.ndim - len(rest), 0) :])
    return where(mask, x + values if accumulate else values, x)


@operator("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    if not source.size:
        return x
    mask = broadcast_to(mask, x.shape)
    order = where(mask, mask.flatten().cumsum().reshape(x.shape) - 1, 0)
    return where(mask, take(source, order), x)


operators(
    {
        "index_select": lambda x, dim, index: take(x, index.flatten(), dim) if x.ndim else x,
        "take": take,
        "one_hot": F.one_hot,
    }
)
