"""Gathers, scatters and sorting."""

import math
from typing import Literal, TypeAlias

import numpy as np

from gradloom.frontends.onnx.operators.table import AsIs, Static, on_device, one, operator
from gradloom.graph.attributes import IndexKind
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.axes import resolve_axis
from gradloom.tensors.ops.creation import arange, ones
from gradloom.tensors.ops.indexing import checked_indices, take, take_along_axis
from gradloom.tensors.ops.scattering import put_along_axis, scatter
from gradloom.tensors.ops.selecting import nonzero
from gradloom.tensors.ops.shapes import moveaxis, pad, stack
from gradloom.tensors.ops.sorting import topk
from gradloom.tensors.tensor import Tensor

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


@operator("Gather")
def gather(x: Tensor, indices: AsIs, *, axis: int = 0) -> Tensor:
    if isinstance(indices, np.ndarray) and indices.ndim == 0:  # a view, with a cheaper gradient
        return x[*[slice(None)] * resolve_axis("Gather", axis, x.shape), indices.item()]
    return take(x, on_device(indices), axis)


def _covered(x: Tensor, indices: Tensor, axis: int) -> tuple[slice, ...]:
    """Along the other axes, ONNX's indices may be shorter than `x`."""
    axis = resolve_axis("The operator", axis, x.shape)
    return tuple(slice(None if at == axis else n) for at, n in enumerate(indices.shape))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take_along_axis(x[_covered(x, indices, axis)], indices, axis)


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        arange(n).reshape(n, *[1] * (indices.ndim - 2 - at))
        for at, n in enumerate(x.shape[:batch_dims])
    ]
    return x[*batches, *moveaxis(indices, -1, 0)]


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    part = x[_covered(x, indices, axis)]
    result = put_along_axis(part, indices, updates, axis, reduce=_REDUCTIONS[reduction])
    if part.shape == x.shape:
        return result
    widths = [(0, whole - n) for whole, n in zip(x.shape, part.shape, strict=True)]
    return where(pad(ones(part.shape, bool), widths), pad(result, widths), x)


@operator("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    picked = indices.shape[-1]
    rows = checked_indices(indices[..., 0], IndexKind.POSITION, x.shape[0])
    for axis in range(1, picked):
        length = x.shape[axis]
        rows = rows * length + checked_indices(indices[..., axis], IndexKind.POSITION, length)
    table = x.reshape(math.prod(x.shape[:picked]), *x.shape[picked:])
    return scatter(table, rows, updates, reduce=_REDUCTIONS[reduction]).reshape(x.shape)


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    x = moveaxis(x, (time_axis, batch_axis), (0, 1))
    steps = arange(len(x))[:, None]
    sources = where(steps < lengths, lengths - 1 - steps, steps)
    return moveaxis(x[sources, arange(x.shape[1])], (0, 1), (time_axis, batch_axis))


@operator("TopK")
def top_k(
    x: Tensor, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, ...]:
    return tuple(topk(x, one(k), axis, largest=bool(largest)))


# The shapes of these two results depend on an operand's values, so that operand is static.


@operator("Compress")
def compress(x: Tensor, condition: Static, *, axis: int | None = None) -> Tensor:
    return take(x, np.flatnonzero(condition), axis)


@operator("NonZero", static=(0,))
def non_zero(x: Tensor) -> Tensor:
    return stack(nonzero(x))
