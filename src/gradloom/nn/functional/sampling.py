"""Reads images and volumes at positions that are computed, as a spatial transformer does."""

import itertools
import math
from collections.abc import Sequence

from gradloom.checks import checked_choice
from gradloom.errors import ShapeError
from gradloom.tensors.ops.arithmetic import clip, where
from gradloom.tensors.ops.axes import as_shape
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import gather_rows
from gradloom.tensors.ops.maths import as_float, floor, round
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.shapes import broadcast_to, stack
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.tensor import Tensor

_CUBIC_SHARPNESS = -0.75  # the `a` of Keys's cubic kernel, as PyTorch has it


def cubic_weights(fraction: Tensor) -> list[Tensor]:
    """The weights of the elements at -1, 0, 1 and 2, for a position between 0 and 1."""
    a, rest = _CUBIC_SHARPNESS, 1 - fraction
    near = [((a + 2) * t - (a + 3)) * t * t + 1 for t in (fraction, rest)]
    return [a * fraction * rest * rest, *near, a * rest * fraction * fraction]


def _brought_inside(position: Tensor, extent: int, padding: str, align_corners: bool) -> Tensor:
    if padding == "zeros":
        return position
    if padding == "reflection":
        start, span = (0, extent - 1) if align_corners else (-0.5, extent)
        distance = abs(position - start)
        trips = floor(distance / max(span, 1))
        along = distance - trips * span
        position = where(floor(trips / 2) * 2 == trips, along, span - along) + start
    # A position on the border has no gradient, as in PyTorch.
    return where(position <= 0, 0, where(position >= extent - 1, extent - 1, position))


def _taps(
    coordinate: Tensor, extent: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, TensorLike]]:
    """Along one axis, the position of each element that is read, as a float, and its weight."""
    if align_corners:
        position = (coordinate + 1) / 2 * (extent - 1)
    else:
        position = ((coordinate + 1) * extent - 1) / 2
    if mode == "bicubic":
        before = floor(position.detach())
        places = (_brought_inside(before + n, extent, padding, align_corners) for n in range(-1, 3))
        return list(zip(places, cubic_weights(position - before), strict=True))
    position = _brought_inside(position, extent, padding, align_corners)
    if mode == "nearest":
        return [(round(position.detach()), 1)]
    before = floor(position.detach())
    return [(before, 1 - (position - before)), (before + 1, position - before)]


@in_float32("input", "grid")
@fused
def grid_sample(
    input: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Images [batch, height, width, channels] at the points (x, y) of `grid` [batch, *places, 2].

    -1 and 1 are the edges. Volumes take points (x, y, z). The result is [batch, *places, channels].
    """
    checked_choice("mode", mode, "bilinear", "nearest", "bicubic")
    checked_choice("padding_mode", padding_mode, "zeros", "border", "reflection")
    x, grid = as_float(input), as_float(grid)
    extent = x.shape[1:-1]
    if grid.ndim < 2 or (len(grid), grid.shape[-1]) != (*x.shape[:1], len(extent)) or 0 in extent:
        raise ShapeError(
            "grid_sample takes images [batch, height, width, channels] and a grid [batch, "
            f"*places, 2], or volumes and a grid with 3, but got shapes {x.shape} and {grid.shape}."
        )
    by_axis = [
        _taps(grid[..., -1 - axis], length, mode, padding_mode, bool(align_corners))
        for axis, length in enumerate(extent)
    ]
    rows, weights, are_inside = [], [], []
    for corner in itertools.product(*by_axis):
        row = arange(len(x)).reshape(len(x), *(1,) * (grid.ndim - 2))
        is_inside: TensorLike = True
        for (position, _), length in zip(corner, extent, strict=True):
            row = row * length + clip(position.astype("int32"), 0, length - 1)
            is_inside = is_inside & (position >= 0) & (position < length)
        rows.append(row)
        are_inside.append(is_inside)
        weights.append(broadcast_to(as_float(math.prod(own for _, own in corner)), row.shape))
    # One gather for all the corners, so that the gradient is one scatter.
    values = gather_rows(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), stack(rows))
    is_read = stack(are_inside)
    factors = where(is_read, stack(weights), 0)
    return (where(is_read[..., None], values, 0) * factors[..., None]).sum(0)


@in_float32("theta")
@fused
def affine_grid(
    theta: TensorLike, size: Sequence[int], align_corners: bool | None = None
) -> Tensor:
    """The grid for `grid_sample` of the affine maps `theta` [batch, 2, 3], or [batch, 3, 4].

    `size` is the shape of the result of the sampling, with the channels last.
    """
    theta, shape = as_float(theta), as_shape(size)
    extent = shape[1:-1]
    if not extent or theta.shape != (shape[0], len(extent), len(extent) + 1):
        raise ShapeError(
            "affine_grid takes theta [batch, 2, 3] for a size [batch, height, width, channels], "
            f"or [batch, 3, 4] for volumes, but got shape {theta.shape} and the size {shape}."
        )
    columns = theta.reshape(shape[0], *(1,) * len(extent), *theta.shape[1:])
    grid: Tensor = columns[..., -1]
    for axis, length in enumerate(extent):
        steps = max(length - 1, 1) if align_corners else length
        line = (2 * arange(length) + (1 - length)) / steps
        grid = grid + columns[..., -2 - axis] * line.reshape(length, *(1,) * (len(extent) - axis))
    return grid
