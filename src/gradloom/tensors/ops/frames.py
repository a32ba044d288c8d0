"""Sliding windows along one axis as a new axis, and the sum that undoes them."""

from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import gather_rows, scatter_rows
from gradloom.tensors.ops.shapes import moveaxis
from gradloom.tensors.tensor import Tensor


def _positions(count: int, size: int, step: int, dilation: int) -> Tensor:
    return arange(count)[:, None] * step + arange(size) * dilation


def frames(x: Tensor, axis: int, size: int, step: int, dilation: int = 1) -> Tensor:
    """`axis`, counted from the start, as [frames, size]. The caller checks that one frame fits."""
    count = (x.shape[axis] - (size - 1) * dilation - 1) // step + 1
    if step == size and dilation == 1:  # a view, whose gradient needs no scatter
        whole = x[*[slice(None)] * axis, : count * size]
        return whole.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    picked = gather_rows(moveaxis(x, axis, 0), _positions(count, size, step, dilation))
    return moveaxis(picked, (0, 1), (axis, axis + 1))


def overlap_add(x: Tensor, axis: int, length: int, step: int, dilation: int = 1) -> Tensor:
    """The adjoint of `frames`: float32 [frames, size] from `axis` on, added up into `length`."""
    x = moveaxis(x, (axis, axis + 1), (0, 1))
    positions = _positions(x.shape[0], x.shape[1], step, dilation)
    return moveaxis(scatter_rows(x, positions, (length, *x.shape[2:])), 0, axis)
