"""Reductions, running totals and softmaxes."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from gradloom.dtypes import FLOATS, DType
from gradloom.frontends.onnx.operators.shapes import flatten
from gradloom.frontends.onnx.operators.table import Call, Static, enter_all, one, operator
from gradloom.nn import functional as F
from gradloom.tensors.ops import maths, reductions
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange, full_like
from gradloom.tensors.ops.cumulative import cumprod, cumsum, prod
from gradloom.tensors.ops.promotion import in_float32, widened
from gradloom.tensors.ops.shapes import concatenate, flip, moveaxis
from gradloom.tensors.record import with_gradient
from gradloom.tensors.tensor import Tensor

Function = Callable[..., Tensor]


def _reduction(reduce: Function) -> Function:
    def run(
        x: Tensor, axes: Static = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if axes in (None, []):
            axes = () if noop_with_empty_axes else None
        return reduce(widened(x), axes, keepdims=bool(keepdims)).astype(x.dtype)

    return run


def _extreme(reduce: Function, side: int) -> Function:
    """Of no elements it is the other end of the type's range, where ours is an error."""

    def run(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
        if x.size:
            return reduce(x, axes, keepdims=keepdims)
        ends: tuple[float, float] = (-math.inf, math.inf)
        if x._node.dtype is DType.BOOL:
            ends = False, True
        elif x._node.dtype not in FLOATS:
            ends = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        return full_like(x.sum(axes, keepdims=keepdims), ends[side], x.dtype)

    return _reduction(run)


def _of_sum(before: Function | None, after: Function | None = None) -> Function:
    def run(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
        total = reductions.sum(before(x) if before else x, axes, keepdims=keepdims)
        return after(total) if after else total

    return _reduction(run)


def _root(squares: Tensor) -> Tensor:
    """A vector of zeros gets the gradient 0, where that of the root alone is infinite."""
    return where(squares == 0, 0, maths.sqrt(where(squares == 0, 1, squares)))


def _position(find: Function) -> Function:
    def run(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    return run


def _running(accumulate: Function, identity: int) -> Function:
    def run(x: Tensor, axis: Static, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        x = moveaxis(x, one(axis), 0)
        totals = accumulate(x[::-1] if reverse else x, 0)
        if exclusive:
            totals = concatenate([full_like(totals[:1], identity), totals[:-1]])
        return moveaxis(totals[::-1] if reverse else totals, 0, one(axis))

    return run


def _along_rows(function: Callable[[Tensor, int], Tensor]) -> Function:
    def run(x: Tensor, *, axis: int | None = None, call: Call) -> Tensor:
        if call.node.opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Until then a row was all the axes from `axis` on.
        axis = 1 if axis is None else axis
        if axis in (-1, x.ndim - 1):
            return function(x, -1)
        return function(flatten(x, axis=axis), -1).reshape(x.shape)

    return run


def _hardmax(x: Tensor, axis: int) -> Tensor:
    is_first = x.argmax(axis)[..., None] == arange(x.shape[axis])
    return moveaxis(is_first, -1, axis).astype(x.dtype)


@in_float32("x")
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The largest term is 1. ONNX keeps it out of the sum, so that small losses keep digits."""
    shifted = x.detach() - x.detach().max(axis, keepdims=True)
    others = where(shifted == 0, 0, maths.exp(shifted)).sum(axis, keepdims=True)
    ties = where(shifted == 0, 1.0, 0.0).sum(axis, keepdims=True) - 1
    return with_gradient(
        shifted - maths.log1p(others + ties),
        (F.log_softmax(x, axis), lambda gradient, _: gradient),
    )


enter_all(
    ArgMax=_position(reductions.argmax),
    ArgMin=_position(reductions.argmin),
    CumProd=_running(cumprod, 1),
    CumSum=_running(cumsum, 0),
    Hardmax=_along_rows(_hardmax),
    LogSoftmax=_along_rows(_log_softmax),
    ReduceL1=_of_sum(abs),
    ReduceL2=_of_sum(maths.square, _root),
    ReduceLogSum=_of_sum(None, maths.log),
    ReduceLogSumExp=_reduction(reductions.logsumexp),
    ReduceMax=_extreme(reductions.max, 0),
    ReduceMean=_reduction(reductions.mean),
    ReduceMin=_extreme(reductions.min, 1),
    ReduceProd=_reduction(prod),
    ReduceSum=_of_sum(None),
    ReduceSumSquare=_of_sum(maths.square),
    Softmax=_along_rows(F.softmax),
)


@operator("NegativeLogLikelihoodLoss")
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> Tensor:
    logs = moveaxis(x, 1, -1)
    loss = F.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction)
    return loss.astype(x.dtype)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Literal["none", "sum", "mean"] = "mean",
) -> tuple[Tensor, Tensor]:
    logs = _log_softmax(widened(x), 1)
    loss = nll_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction)
    return loss.astype(x.dtype), logs.astype(x.dtype)
