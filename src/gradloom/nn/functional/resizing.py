"""Resizes sequences [batch, length, channels] and images [batch, height, width, channels]."""

import math
import numbers
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gradloom.checks import checked_choice
from gradloom.errors import ShapeError, UsageError
from gradloom.nn.functional.windows import Lengths, as_lengths, extent_of
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.repeating import repeat
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor

# One number for all the axes, or one for each.
Factors: TypeAlias = float | Sequence[float]

_RANKS = {"nearest": None, "linear": 1, "bilinear": 2}  # None suits both
_LONGEST = 65_536  # each new element's source is worked out on the host


def check_resizing(
    size: Lengths | None, scale_factor: Factors | None, mode: str, align_corners: bool | None
) -> None:
    checked_choice("mode", mode, *_RANKS)
    if (size is None) == (scale_factor is None):
        raise UsageError("Resizing takes either size or scale_factor. Give exactly one of them.")
    if mode == "nearest" and align_corners is not None:
        raise UsageError("align_corners is for 'linear' and 'bilinear'. Leave it out.")
    if size is not None:
        as_lengths("size", size, 2)
    factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor]
    if size is None and not all(isinstance(x, numbers.Real) and 0 < x < math.inf for x in factors):
        raise UsageError(f"scale_factor is a number above 0, but got {scale_factor!r}.")


@in_float32("input")
@fused
def interpolate(
    input: TensorLike,
    size: Lengths | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize to `size`, or by `scale_factor`. The mode is "nearest", "linear" or "bilinear"."""
    check_resizing(size, scale_factor, mode, align_corners)
    x = as_tensor(input)
    extent = extent_of(f"interpolate's mode {mode!r}", x, _RANKS[mode] or (1 if x.ndim < 4 else 2))
    if size is not None:
        lengths = as_lengths("size", size, len(extent))
        steps = [old / new for old, new in zip(extent, lengths, strict=True)]
    else:
        factors = np.ravel(scale_factor or 1).tolist()
        factors *= len(extent) if len(factors) == 1 else 1
        lengths = tuple(int(old * factor) for old, factor in zip(extent, factors, strict=False))
        steps = [1 / factor for factor in factors]
    if len(steps) != len(extent) or not all(1 <= n <= _LONGEST for n in (*extent, *lengths)):
        raise ShapeError(
            f"interpolate cannot resize shape {x.shape} (channels come last) by "
            f"{size or scale_factor}. Give one number, or one for each of its {len(extent)} axes, "
            f"for lengths from 1 to {_LONGEST:,}."
        )
    for axis, (length, step) in enumerate(zip(lengths, steps, strict=True), start=1):
        if length == x.shape[axis]:
            continue
        if mode == "nearest":
            x = _nearest(x, axis, length, step)
        else:
            x = _linear(x, axis, length, step, bool(align_corners))
    return x


def _nearest(x: Tensor, axis: int, length: int, step: float) -> Tensor:
    """`step` is the distance between two new elements, counted in old ones."""
    old = x.shape[axis]
    # In float32, whose rounding decides PyTorch's choice between two neighbours.
    sources = (np.arange(length, dtype=np.float32) * np.float32(step)).astype(int).clip(max=old - 1)
    is_even = length % old == 0 and (sources == np.arange(length) * old // length).all()
    if is_even or length == 2 * old:
        return repeat(x, length // old, axis)  # a view, whose gradient needs no scatter
    return take(x, sources, axis)


def _linear(x: Tensor, axis: int, length: int, step: float, align_corners: bool) -> Tensor:
    x, last = as_float(x), x.shape[axis] - 1
    if align_corners:
        places = np.linspace(0, last, length)
    else:  # an element stands at the middle of its cell
        places = ((np.arange(length) + 0.5) * step - 0.5).clip(0, last)
    before = places.astype(int)
    share = (places - before).reshape(length, *[1] * (x.ndim - axis - 1))
    after = np.minimum(before + 1, last)
    mixed: Tensor = take(x, before, axis) * (1 - share) + take(x, after, axis) * share
    return mixed
