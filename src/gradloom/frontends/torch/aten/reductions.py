"""Reductions, running sums and softmax."""

import math
from collections.abc import Callable
from typing import Any

from gradloom.frontends.torch.aten.table import Ints, Number, axes_of, axis_of, operator, operators
from gradloom.nn import functional as F
from gradloom.tensors.ops import cumulative, reductions
from gradloom.tensors.ops.algebra import vector_norm
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.indexing import take_along_axis
from gradloom.tensors.ops.maths import as_float, sqrt
from gradloom.tensors.tensor import Tensor


def _typed(x: Tensor, dtype: str | None) -> Tensor:
    return x if dtype is None else x.astype(dtype)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
        return function(_typed(x, dtype), axes_of(x, dim), keepdims=keepdim)

    return reduce


def _along(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    """A function along one axis that keeps the shape."""

    def apply(x: Tensor, dim: int, dtype: str | None = None) -> Tensor:
        if not x.size:
            return x
        return function(_typed(x, dtype).reshape(x.shape or 1), dim).reshape(x.shape)

    return apply


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, dim, keepdim: function(x, dim if x.ndim else None, keepdims=keepdim)


def _extreme(position: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    """The values and their places. Of equal values, only the first gets a gradient."""

    def find(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
        rows, axis = x.reshape(x.shape or 1), axis_of(x, dim)
        places = position(rows, axis, keepdims=True)
        values = take_along_axis(rows, places, axis)
        return (
            (values, places) if keepdim and x.ndim else (values.squeeze(axis), places.squeeze(axis))
        )

    return find


@operator("var.correction")
def _variance(x: Tensor, dim: Ints | None, correction: Number | None, keepdim: bool) -> Tensor:
    axes = axes_of(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = max(count - (1 if correction is None else correction), 0)
    variance = reductions.var(x, axes, keepdims=keepdim)
    return variance if freedom == count else variance * (count / freedom if freedom else math.inf)


def _root(x: Tensor) -> Tensor:
    """The square root, with a gradient of 0 at 0."""
    return where(x == 0, 0, sqrt(where(x == 0, 1, x)))


@operator("var_mean.correction")
def _variance_and_mean(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> list[Tensor]:
    return [_variance(x, dim, correction, keepdim), x.mean(axes_of(x, dim), keepdims=keepdim)]


@operator("std_mean.correction")
def _deviation_and_mean(*arguments: Any) -> list[Tensor]:
    variance, mean = _variance_and_mean(*arguments)
    return [_root(variance), mean]


@operator("linalg_vector_norm")
def _norm(x: Tensor, order: Number, dim: Ints | None, keepdim: bool, dtype: str | None) -> Tensor:
    x, axes = as_float(_typed(x, dtype)), axes_of(x, dim)
    return vector_norm(x, order, axes, keepdims=keepdim)


@operator("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: str | None) -> Tensor:
    """A row of nothing but -inf gives zeros."""
    is_masked = (x == -math.inf).all(axes_of(x, dim), keepdims=True)
    return where(is_masked, 0, _along(F.softmax)(where(is_masked, 0, x), dim, dtype))


@operator("sum_to_size")
def _sum_to_size(x: Tensor, size: Ints) -> Tensor:
    padded = [1] * (x.ndim - len(size)) + list(size)
    axes = [axis for axis, length in enumerate(padded) if length != x.shape[axis]]
    return (x.sum(axes) if axes else x).reshape(tuple(size))


operators(
    {
        "sum": lambda x, dtype: _typed(x, dtype).sum(),
        "mean": lambda x, dtype: _typed(x, dtype).mean(),
        "prod": lambda x, dtype: _typed(x, dtype).prod(),
        "sum.dim_IntList": _reduction(reductions.sum),
        "mean.dim": _reduction(reductions.mean),
        "logsumexp": _reduction(reductions.logsumexp),
        "prod.dim_int": _reduction(cumulative.prod),
        "amax max": _reduction(reductions.max),
        "amin min": _reduction(reductions.min),
        "any any.dim": _reduction(reductions.any),
        "all all.dim": _reduction(reductions.all),
        "any.dims": lambda x, dim, keep: (
            x != 0 if dim == [] else x.any(axes_of(x, dim), keepdims=keep)
        ),
        "all.dims": lambda x, dim, keep: (
            x != 0 if dim == [] else x.all(axes_of(x, dim), keepdims=keep)
        ),
        "argmax": _position(reductions.argmax),
        "argmin": _position(reductions.argmin),
        "max.dim": _extreme(reductions.argmax),
        "min.dim": _extreme(reductions.argmin),
        "std.correction": lambda *arguments: _root(_variance(*arguments)),
        "cumsum": _along(cumulative.cumsum),
        "cumprod": _along(cumulative.cumprod),
        "softmax.int": _along(F.softmax),
        "log_softmax.int": _along(F.log_softmax),
        "_softmax": lambda x, dim, _: _along(F.softmax)(x, dim),
        "_log_softmax": lambda x, dim, _: _along(F.log_softmax)(x, dim),
    }
)
