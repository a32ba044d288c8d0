"""How far a device's result may lie from the reference's.

Errors are counted in *roundings*: units of the largest relative error of one rounding to the
precision's type. An element's error is relative to its own size plus the root mean square of its
tensor, because a sum that cancels keeps the errors of its larger terms.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom.dtypes import Array, Precision

ROUNDING: dict[Precision, float] = {"f32": 2.0**-24, "bf16": 2.0**-8, "f16": 2.0**-11}


class Tolerance(NamedTuple):
    """The roundings that are allowed. Sums are float32 at every precision, so halves need fewer."""

    in_f32: int
    in_halves: int

    def at(self, precision: Precision) -> int:
        return self.in_f32 if precision == "f32" else self.in_halves


EXACT = Tolerance(0, 0)
# A few functions in a row. Vulkan, WebGPU and OpenCL allow a division or a root several roundings.
MAPS = Tolerance(64, 4)
# One product or reduction. A float32 sum of n terms in any order is off by about √n roundings, and
# Winograd's transforms magnify that. A product in TF32 is off by over 10,000. In 16 bits the inputs
# are exact, so only the result and its partial sums are rounded.
SUMS = Tolerance(1024, 4)
# Several products, each of which takes the rounded result of another.
LAYERS = Tolerance(2048, 24)


class Verdict(NamedTuple):
    roundings: float  # the largest error, which is infinite if no tolerance could excuse it
    fault: str | None


def _errors(got: Array, right: Array) -> Array:
    """Each element's relative error. Integers, infinities and NaN must match exactly."""
    is_float = right.dtype.kind not in "biu"
    got, right = got.astype(np.float64), right.astype(np.float64)
    finite = right[np.isfinite(right)]
    typical = np.sqrt(np.square(finite).mean()) if finite.size else 0
    with np.errstate(all="ignore"):
        errors = np.abs(got - right) / (np.abs(right) + typical)
    errors = np.where(np.isfinite(errors) & is_float, errors, np.inf)
    return np.where((got == right) | (np.isnan(got) & np.isnan(right)), 0, errors)


def compare(
    results: Sequence[Array], expected: Sequence[Array], tolerance: Tolerance, precision: Precision
) -> Verdict:
    """The verdict on the worst of the results."""
    allowed, worst = tolerance.at(precision), Verdict(0.0, None)
    for number, (got, right) in enumerate(zip(results, expected, strict=True)):
        if (got.dtype, got.shape) != (right.dtype, right.shape):
            fault = f"result {number} is {got.dtype}{got.shape}, not {right.dtype}{right.shape}"
            return Verdict(np.inf, fault)
        roundings = _errors(got, right) / ROUNDING[precision]
        if (largest := float(roundings.max(initial=0))) <= worst.roundings:
            continue
        place = [int(x) for x in np.unravel_index(roundings.argmax(), roundings.shape)]
        fault = (
            f"result {number} of shape {right.shape} is wrong in {(roundings > allowed).sum():,} "
            f"places. At {place} it is {got[*place]!s}, not {right[*place]!s}"
        )
        worst = Verdict(largest, fault if largest > allowed else None)
    return worst
