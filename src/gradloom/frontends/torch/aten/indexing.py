"""Operators that pick or place elements by tensors of indices."""

import math
from collections.abc import Callable, Sequence

from gradloom.frontends.torch.aten.table import axis_of, operator, operators, unsupported
from gradloom.nn import functional as F
from gradloom.tensors.ops.arithmetic import common_shape, sum_to_shape, where
from gradloom.tensors.ops.creation import arange, zeros
from gradloom.tensors.ops.indexing import take, take_along_axis
from gradloom.tensors.ops.promotion import same_gradient
from gradloom.tensors.ops.scattering import scatter, scatter_add
from gradloom.tensors.ops.shapes import broadcast_to, strided_slice
from gradloom.tensors.record import with_gradient
from gradloom.tensors.tensor import Tensor


@operator("index.Tensor _unsafe_index.Tensor")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[tuple(slice(None) if index is None else index for index in indices)]


@operator("gather")
def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool) -> Tensor:
    if not index.size:
        return zeros(index.shape)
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


def overwritten(result: Tensor, values: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """The `result` of a scatter of detached `values`, with PyTorch's gradient for those.

    That is the result's gradient at their places, which `pick` takes, even for a value that another
    with the same place has replaced.
    """
    return with_gradient(
        result,
        (result, same_gradient),
        (values, lambda gradient, _: sum_to_shape(pick(gradient), values.shape)),
    )


def put(x: Tensor, places: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    """`x` with `values` at `places`, which count its elements in row-major order."""
    flat, values = places.flatten(), broadcast_to(values, places.shape).flatten()
    values = values.astype(x.dtype)
    if accumulate:
        return scatter_add(x.flatten(), flat, values).reshape(x.shape)
    result = scatter(x.flatten(), flat, values.detach())
    return overwritten(result, values, lambda gradient: take(gradient, flat)).reshape(x.shape)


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
    shape = common_shape("masked_scatter", [x.shape, mask.shape])
    mask = broadcast_to(mask, shape)
    order = where(mask, mask.flatten().cumsum().reshape(shape) - 1, 0)
    return where(mask, take(source, order), x)


operators(
    {
        "index_select": lambda x, dim, index: take(x, index.flatten(), dim) if x.ndim else x,
        "take": take,
        "one_hot": F.one_hot,
    }
)
