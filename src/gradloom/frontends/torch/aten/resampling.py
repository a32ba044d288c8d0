"""Resizing, sampling at computed points, and patches, between PyTorch's layout and ours."""

import functools
from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.frontends.torch.aten.layers import each_axis, in_our_layout
from gradloom.frontends.torch.aten.table import (
    Ints,
    channels_first,
    channels_last,
    operator,
    operators,
)
from gradloom.nn import functional as F
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.maths import as_float, round
from gradloom.tensors.tensor import Tensor


def _triangle(distances: Array) -> Array:
    return np.maximum(1 - abs(distances), 0)


def _cubic(sharpness: float, distances: Array) -> Array:
    """Keys's cubic convolution kernel."""
    t = abs(distances)
    near, far = (
        ((sharpness + 2) * t - (sharpness + 3)) * t * t + 1,
        sharpness * (t - 1) * (t - 2) ** 2,
    )
    return np.where(t < 1, near, np.where(t < 2, far, 0))


def _taps(kind: str, old: int, new: int, step: float, align_corners: bool) -> tuple[Array, Array]:
    """For each new element, the old ones that it mixes and their weights, both [new, taps].

    `step` is the distance between two new elements, counted in old ones.
    """
    if kind.startswith("nearest"):
        # In float32, whose rounding decides PyTorch's choice between two neighbours.
        starts = np.arange(new, dtype=np.float32) + (0.5 if kind == "nearest exact" else 0)
        return np.minimum((starts * np.float32(step)).astype(int), old - 1)[:, None], np.ones(
            (new, 1)
        )
    if align_corners:
        step = (old - 1) / (new - 1) if new > 1 else 0
    is_cubic, is_antialiased = "cubic" in kind, "antialiased" in kind
    places = np.arange(new)[:, None]
    centres = places * step if align_corners and not is_antialiased else (places + 0.5) * step - 0.5
    # Against aliasing, the kernel is stretched to cover all the elements that are being merged.
    stretch = max(step, 1) if is_antialiased else 1
    reach = int(np.ceil((2 if is_cubic else 1) * stretch))
    sources = np.floor(centres).astype(int) + np.arange(1 - reach, reach + 1)
    distances = (sources - centres) / stretch
    weights = (
        _cubic(-0.5 if is_antialiased else -0.75, distances) if is_cubic else _triangle(distances)
    )
    if is_antialiased:
        weights = weights * ((sources >= 0) & (sources < old))
        weights = weights / weights.sum(1, keepdims=True)
    return sources.clip(0, old - 1), weights


def _resample(kind: str, x: Tensor, size: Ints | None, align_corners: Any, factors: Any) -> Tensor:
    is_bytes = x.dtype == "uint8"
    for axis in reversed(range(2, x.ndim)):
        old = x.shape[axis]
        new = int(old * factors[axis - 2]) if size is None else size[axis - 2]
        step = old / new if size is not None else 1 / factors[axis - 2]
        if old == new and (kind != "cubic" or step == 1):
            continue
        sources, weights = _taps(kind, old, new, step, bool(align_corners))
        if kind.startswith("nearest"):
            x = take(x, sources[:, 0], axis)
        else:
            weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
            x = (take(x, sources, axis) * as_float(weights)).sum(axis + 1)
    return round(x).clip(0, 255) if is_bytes else x


def _nearest(kind: str, x: Tensor, size: Ints | None, factors: Any) -> Tensor:
    return _resample(kind, x, size, None, factors)


@operator("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    options = ("bilinear", "nearest", "bicubic")[mode], ("zeros", "border", "reflection")[padding]
    return channels_first(F.grid_sample(channels_last(x), grid, *options, align_corners))


@operator("affine_grid_generator")
def _affine_grid(theta: Tensor, size: Ints, align_corners: bool) -> Tensor:
    return F.affine_grid(theta, (size[0], *size[2:], size[1]), align_corners)


@operator("im2col")
def _unfold(x: Tensor, *window: Ints) -> Tensor:
    return in_our_layout(2, lambda x: F.unfold(x, *(each_axis(2, own) for own in window)), x)


@operator("col2im")
def _fold(x: Tensor, *lengths: Ints) -> Tensor:
    return in_our_layout(1, lambda x: F.fold(x, *(each_axis(2, own) for own in lengths)), x)


operators(
    {
        "upsample_nearest3d.vec": functools.partial(_nearest, "nearest"),
        " ".join(f"_upsample_nearest_exact{rank}d.vec" for rank in "123"): functools.partial(
            _nearest, "nearest exact"
        ),
        "upsample_trilinear3d.vec": functools.partial(_resample, "linear"),
        "upsample_bicubic2d.vec": functools.partial(_resample, "cubic"),
        "_upsample_bilinear2d_aa.vec": functools.partial(_resample, "antialiased linear"),
        "_upsample_bicubic2d_aa.vec": functools.partial(_resample, "antialiased cubic"),
    }
)
