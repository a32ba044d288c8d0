"""Resize. Along each axis, the host works out which old elements a new one mixes, and how."""

import math
from typing import Literal, TypeAlias

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import ShapeError
from gradloom.frontends.onnx.operators.table import Call, Static, operator
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.promotion import widened
from gradloom.tensors.ops.repeating import repeat
from gradloom.tensors.tensor import Tensor

Mode: TypeAlias = Literal["nearest", "linear", "cubic"]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Mapping: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_LONGEST = 2**22  # of an axis, before and after


@operator("Resize")
def resize(
    x: Tensor,
    roi: Static = None,
    scales: Static = None,
    sizes: Static = None,
    *,
    mode: Mode = "nearest",
    coordinate_transformation_mode: Mapping = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    call: Call,
) -> Tensor:
    mapping, rounding = coordinate_transformation_mode, nearest_mode
    if call.node.opset < 11:  # It had the scales as its second input, and no choices.
        scales, mapping = roi, "asymmetric"
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    olds = [x.shape[axis] for axis in axes]
    if sizes:
        scales = [new / old for new, old in zip(sizes, olds, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(
                axes
            )
            sizes = [math.floor(old * scales[0] + 0.5) for old in olds]
    else:  # Runtimes multiply in float32, where 10 * 0.7 is 7.
        sizes = [
            int(np.float32(old) * np.float32(by)) for old, by in zip(olds, scales, strict=True)
        ]
    if not all(0 < length <= _LONGEST for length in (*olds, *sizes)):
        raise ShapeError(f"It resizes {olds} to {sizes}, but takes lengths from 1 to {_LONGEST:,}.")

    result = x if mode == "nearest" else widened(x)
    for at, (axis, old, new, scale) in enumerate(zip(axes, olds, sizes, scales, strict=True)):
        region = (roi[at], roi[len(axes) + at]) if mapping == "tf_crop_and_resize" else (0, 1)
        if scale == 1 and region == (0, 1):
            continue
        places = _places(mapping, old, new, scale, region)
        column = (new, *[1] * (x.ndim - axis - 1))
        if mode == "nearest":
            if call.node.opset < 11:
                rounding = "floor" if scale > 1 else "ceil"
            result = _picked(result, _nearest(places, rounding).clip(0, old - 1), axis)
        else:
            stretch = max(1 / scale, 1) if antialias else 1
            sources, weights = _taps(places, mode, stretch, cubic_coeff_a)
            if exclude_outside:
                weights = weights * ((sources >= 0) & (sources < old))
            weights = weights / weights.sum(1, keepdims=True)
            taps = take(result, sources.clip(0, old - 1), axis)
            result = (taps * weights.reshape(new, -1, *column[1:])).sum(axis + 1)
        if mapping == "tf_crop_and_resize":
            is_outside = (places < 0) | (places > old - 1)
            result = where(is_outside.reshape(column), extrapolation_value, result)
    return result.astype(x.dtype)


@operator("Upsample")
def upsample(
    x: Tensor, scales: Static, *, mode: Literal["nearest", "linear"] = "nearest", call: Call
) -> Tensor:
    """Resize took its place in opset 10, with the same meaning."""
    return resize(x, scales, mode=mode, call=call)


def _places(mapping: str, old: int, new: int, scale: float, region: tuple[float, float]) -> Array:
    """Where each new element lies among the old ones."""
    steps, unrounded = np.arange(new, dtype=np.float64), old * scale
    places: Array = (steps + 0.5) / scale - 0.5
    if mapping == "half_pixel_symmetric":
        places += old / 2 * (1 - new / unrounded)
    elif mapping == "pytorch_half_pixel" and new == 1:
        places[:] = 0
    elif mapping == "asymmetric":
        places = steps / scale
    elif mapping == "tf_half_pixel_for_nn":
        places += 0.5
    elif mapping == "align_corners":
        places = steps * (old - 1) / max(new - 1, 1)
    elif mapping == "tf_crop_and_resize":
        start, end = region
        shares = steps / (new - 1) if new > 1 else steps + 0.5
        places = (start + shares * (end - start)) * (old - 1)
    # A place that should be whole, or half way, must not fall on the wrong side by a rounding.
    return places.round(6)


def _nearest(places: Array, rounding: str) -> Array:
    shifted = places + {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    rounds_up = rounding in ("ceil", "round_prefer_floor")
    sources: Array = (np.ceil(shifted) if rounds_up else np.floor(shifted)).astype(np.int32)
    return sources


def _picked(x: Tensor, sources: Array, axis: int) -> Tensor:
    times, rest = divmod(len(sources), x.shape[axis])
    if not rest and np.array_equal(sources, np.arange(len(sources)) // times):
        return repeat(x, times, axis)  # a view, whose gradient needs no scatter
    return take(x, sources, axis)


def _taps(places: Array, mode: str, stretch: float, a: float) -> tuple[Array, Array]:
    """The old elements around each place and their weights, both [new, taps]."""
    reach = math.ceil((1 if mode == "linear" else 2) * stretch)
    sources = np.floor(places).astype(np.int32)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(sources - places[:, None]) / stretch
    if mode == "linear":
        return sources, np.maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1  # Keys's cubic kernel
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return sources, np.where(distance <= 1, near, np.where(distance < 2, far, 0))
