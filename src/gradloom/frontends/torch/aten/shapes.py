"""Views, and other operators that move elements without computing on them."""

import itertools
import math
from collections.abc import Sequence

from gradloom.dtypes import is_float
from gradloom.frontends.torch.aten.table import Ints, Number, axis_of, operator, operators
from gradloom.tensors.ops import algebra, creation, repeating, shapes
from gradloom.tensors.ops.frames import frames
from gradloom.tensors.ops.shapes import broadcast_to, concatenate, flip, pad, slice_axis
from gradloom.tensors.tensor import Tensor


@operator("slice.Tensor")
def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return slice_axis(x, axis_of(x, dim), range(x.shape[dim])[start:end:step])


@operator("select.int")
def _select(x: Tensor, dim: int, index: int) -> Tensor:
    at = range(x.shape[dim])[index]
    return _slice(x, dim, at, at + 1, 1).squeeze(dim)


@operator("split_with_sizes unsafe_split_with_sizes")
def _split(x: Tensor, sizes: Ints, dim: int) -> list[Tensor]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_slice(x, dim, start, end, 1) for start, end in ends]


@operator("split.Tensor unsafe_split.Tensor")
def _split_evenly(x: Tensor, size: int, dim: int) -> list[Tensor]:
    starts = range(0, max(x.shape[dim], 1), max(size, 1))
    return [_slice(x, dim, start, start + size, 1) for start in starts]


@operator("chunk unsafe_chunk")
def _chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    return _split_evenly(x, -(-x.shape[dim] // chunks), dim) if x.shape[dim] else [x] * chunks


@operator("expand")
def _expand(x: Tensor, size: Ints, implicit: bool = False) -> Tensor:
    return broadcast_to(x, [x.shape[at - len(size)] if n == -1 else n for at, n in enumerate(size)])


@operator("squeeze squeeze.dim squeeze.dims")
def _squeeze(x: Tensor, dims: int | Ints | None = None) -> Tensor:
    asked = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis_of(x, dim) for dim in asked}
    return x.reshape([n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@operator("flatten.using_ints")
def _flatten(x: Tensor, start: int, end: int) -> Tensor:
    first, last = axis_of(x, start), axis_of(x, end) + 1
    return x.reshape(*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:])


@operator("cat")
def _concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    # PyTorch skips a tensor of shape (0,), whatever the others' shapes are.
    return concatenate(
        [x for x in tensors if x.shape != (0,)] or tensors[:1],
        dim if any(x.shape != (0,) for x in tensors) else 0,
    )


def _pairs(x: Tensor, widths: Ints) -> list[tuple[int, int]]:
    """PyTorch's widths are pairs, from the last axis back. A negative one cuts."""
    given = list(zip(widths[::2], widths[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(given)) + given[::-1]


def _cut(x: Tensor, pairs: Sequence[tuple[int, int]]) -> Tensor:
    for axis, (before, after) in enumerate(pairs):
        x = _slice(x, axis, max(-before, 0), x.shape[axis] + min(after, 0), 1)
    return x


@operator("constant_pad_nd")
def _pad_with_constant(x: Tensor, widths: Ints, value: Number | None) -> Tensor:
    pairs = _pairs(x, widths)
    fill = (
        (value or 0) if is_float(x.dtype) else bool(value) if x.dtype == bool else int(value or 0)
    )
    x = pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], constant_values=fill)
    return _cut(x, pairs)


@operator("pad")
def _pad(x: Tensor, widths: Ints, mode: str, value: Number | None) -> Tensor:
    if mode == "constant":
        return _pad_with_constant(x, widths, value)
    pairs = _pairs(x, widths)
    grown = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode == "circular":  # It cuts first, and the other modes cut last.
        return pad(_cut(x, pairs), grown, "wrap")
    return _cut(pad(x, grown, "edge" if mode == "replicate" else mode), pairs)


@operator("unfold")
def _unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.reshape(1)[:size]
    axis = axis_of(x, dim)
    return shapes.moveaxis(frames(x, axis, size, step), axis + 1, -1)


@operator("roll")
def _roll(x: Tensor, shifts: Ints, dims: Ints) -> Tensor:
    if not dims:
        return repeating.roll(x, shifts[0])
    for shift, dim in zip(shifts, dims, strict=True):
        x = repeating.roll(x, shift, dim)
    return x


operators(
    {
        "alias": lambda x: x,
        "detach": lambda x: x.detach(),
        "view reshape _unsafe_view": shapes.reshape,
        "unsqueeze": shapes.expand_dims,
        "permute": shapes.transpose,
        "transpose.int": lambda x, dim0, dim1: shapes.swapaxes(x, dim0, dim1) if x.ndim else x,
        "t": shapes.transpose,
        "unbind.int": lambda x, dim: [_select(x, dim, at) for at in range(x.shape[dim])],
        "stack": shapes.stack,
        "flip": lambda x, dims: flip(x, dims) if x.ndim else x,
        "repeat": repeating.tile,
        "repeat_interleave.self_int": lambda x, count, dim, _: repeating.repeat(x, count, dim),
        "diagonal": algebra.diagonal,
        "tril": creation.tril,
        "triu": creation.triu,
    }
)
