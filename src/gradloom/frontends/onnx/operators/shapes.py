"""Operators that rearrange elements."""

import itertools
import math
from typing import Any, Literal

import numpy as np

from gradloom.errors import ShapeError
from gradloom.frontends.onnx.operators.table import Call, Static, one, operator
from gradloom.tensors.ops import shapes
from gradloom.tensors.ops.axes import resolve_axes
from gradloom.tensors.ops.creation import tril, triu
from gradloom.tensors.ops.repeating import tile
from gradloom.tensors.tensor import Tensor

# The first five also take arrays, for shape arithmetic.


@operator("Reshape")
def reshape(x: Any, shape: Static, *, allowzero: int = 0) -> Any:
    return x.reshape([n if n or allowzero else x.shape[at] for at, n in enumerate(shape)])


@operator("Flatten")
def flatten(x: Any, *, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Any, axes: Static = None) -> Any:
    return x.squeeze(None if axes in (None, []) else tuple(np.ravel(axes).tolist()))


@operator("Unsqueeze")
def unsqueeze(x: Any, axes: Static) -> Any:
    added = np.ravel(axes).tolist()
    places = resolve_axes("Unsqueeze", added, (1,) * (x.ndim + len(added)))
    lengths = iter(x.shape)
    return x.reshape([1 if at in places else next(lengths) for at in range(x.ndim + len(added))])


@operator("Slice")
def slice_(x: Any, starts: Static, ends: Static, axes: Static = None, steps: Static = None) -> Any:
    key = [slice(None)] * x.ndim
    for at, axis in enumerate(axes or range(len(starts))):
        # Going backwards from before the first element, Python takes nothing and ONNX takes it.
        start = max(starts[at], -x.shape[axis])
        key[axis] = slice(start, ends[at], steps[at] if steps else 1)
    return x[tuple(key)]


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x if perm == list(range(x.ndim)) else shapes.transpose(x, perm)


@operator("Expand")
def expand(x: Tensor, shape: Static) -> Tensor:
    return shapes.broadcast_to(x, np.broadcast_shapes(x.shape, shape))


@operator("Tile")
def tile_(x: Tensor, repeats: Static) -> Tensor:
    return tile(x, repeats)


@operator("Concat")
def concatenate(*parts: Tensor, axis: int) -> Tensor:
    # Exporters start an accumulation with an empty vector, whatever the rank of the rest.
    return shapes.concatenate([x for x in parts if x.shape != (0,)] or parts, axis)


def split_into(x: Tensor, lengths: list[int], axis: int) -> list[Tensor]:
    return shapes.split(x, list(itertools.accumulate(lengths[:-1])), axis)


@operator("Split")
def split_(
    x: Tensor, split: Static = None, *, axis: int = 0, num_outputs: int = 0, call: Call
) -> tuple[Tensor, ...]:
    count = len(call.node.outputs)
    if split and sum(split) != x.shape[axis]:
        raise ShapeError(f"The lengths {split} do not add up to axis {axis} of {x.shape}.")
    return tuple(split_into(x, split or [math.ceil(x.shape[axis] / count)] * count, axis))


def padded_or_cropped(
    x: Tensor, widths: list[tuple[int, int]], mode: str = "constant", value: float = 0
) -> Tensor:
    """A negative width cuts elements off."""
    added, cut = np.maximum(widths, 0), np.maximum(np.negative(widths), 0).tolist()

    def cropped(y: Tensor) -> Tensor:
        pairs = zip(cut, y.shape, strict=True)
        return y[tuple(slice(before, max(n - after, 0)) for (before, after), n in pairs)]

    def padded(y: Tensor) -> Tensor:
        return shapes.pad(y, added, mode, constant_values=value) if added.any() else y

    if not np.any(cut):
        return padded(x)
    # A cut may reach into a constant border. The other borders repeat what the cuts leave.
    return cropped(padded(x)) if mode == "constant" else padded(cropped(x))


@operator("Pad")
def pad(
    x: Tensor,
    pads: Static,
    value: Static = None,
    axes: Static = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    widths, count = [(0, 0)] * x.ndim, len(pads) // 2
    for at, axis in enumerate(axes or range(count)):
        widths[axis] = pads[at], pads[count + at]
    return padded_or_cropped(x, widths, mode, one(value or 0) if mode == "constant" else 0)


@operator("Trilu")
def triangle(x: Tensor, k: Static = None, *, upper: int = 1) -> Tensor:
    return (triu if upper else tril)(x, one(k or 0))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, -1, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, -1, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = *x.shape[:2], *(n // blocksize for n in x.shape[2:])
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, -1, height, width)
