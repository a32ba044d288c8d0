"""Operations that repeat or rotate elements."""

from collections.abc import Sequence

import numpy as np

from gradloom.errors import ShapeError
from gradloom.tensors.ops.axes import resolve_axis, whole_numbers
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.shapes import broadcast_to, concatenate, expand_dims, split
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor


def _counts(name: str, given: int | Sequence[int]) -> tuple[int, ...]:
    counts = whole_numbers(f"The counts of {name}", given)
    if any(count < 0 for count in counts):
        raise ShapeError(f"{name} takes counts from 0 up, but got {given!r}.")
    return counts


def _stretch(x: Tensor, axis: int, outer: int, inner: int) -> Tensor:
    """Along `axis`, each element `inner` times, and all of that `outer` times."""
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(x, (axis, axis + 2)), (*before, outer, extent, inner, *after))
    return copies.reshape(*before, outer * extent * inner, *after)


@fused
def tile(x: TensorLike, reps: int | Sequence[int]) -> Tensor:
    """Copies of `x`, side by side. The counts in `reps` belong to the last axes."""
    x, counts = as_tensor(x), _counts("tile", reps)
    x = x.reshape((1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts, start=x.ndim - len(counts)):
        x = _stretch(x, axis, count, 1)
    return as_tensor(x)


@numpy_keywords
@fused
def repeat(x: TensorLike, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """Each element along `axis` that many times: one count for all, or one for each."""
    x, counts = as_tensor(x), _counts("repeat", repeats)
    if axis is None:
        x, axis = x.flatten(), 0
    axis = resolve_axis("repeat", axis, x.shape)
    if len(counts) == 1:
        return _stretch(x, axis, 1, counts[0])
    if len(counts) != x.shape[axis]:
        raise ShapeError(
            f"repeat takes one count, or one for each element along axis {axis} of {x.shape}, but "
            f"got {len(counts)}. To repeat the whole tensor, as PyTorch's does, use gl.tile."
        )
    return take(x, np.repeat(np.arange(len(counts)), np.array(counts, int)), axis)


@numpy_keywords
@fused
def roll(
    x: TensorLike, shift: int | Sequence[int], axis: int | Sequence[int] | None = None
) -> Tensor:
    """Move elements `shift` places on along `axis`. Those that fall off the end come first."""
    x = as_tensor(x)
    if axis is None:
        return roll(x.flatten(), shift, 0).reshape(x.shape)
    shifts = whole_numbers("The shifts of roll", shift)
    axes = whole_numbers("The axes of roll", axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ShapeError(f"roll needs one shift an axis, but got {shifts} for the axes {axes}.")
    for places, given in zip(*np.broadcast_arrays(shifts, axes), strict=True):
        along = resolve_axis("roll", given, x.shape)
        head, tail = split(x, [-int(places) % max(x.shape[along], 1)], along)
        x = concatenate([tail, head], along)
    return as_tensor(x)
