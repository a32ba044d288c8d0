"""Turns a column of quantities into features near zero."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradloom.data.tables.stored import damaged
from gradloom.dtypes import Array

_MOST_FOR_QUANTILES = 50_000
# A column has a tail if its far end is this many times further from its middle than a quartile.
# For a normal distribution it is about five.
_LONG_TAIL = 10


@dataclass(frozen=True)
class Tail:
    """A second view of a skewed column: linear near the middle, logarithmic far from it.

    A few huge values squeeze all the others together in the plain view. That one stays, because
    the target is often linear in it.
    """

    centre: float
    width: float
    mean: float
    deviation: float

    def __post_init__(self) -> None:
        if min(self.width, self.deviation) <= 0:
            raise damaged(self)


@dataclass(frozen=True)
class Scale:
    fill: float
    low: float
    high: float
    mean: float
    deviation: float
    flags_missing: bool
    tail: Tail | None

    def __post_init__(self) -> None:
        if self.deviation <= 0 or self.low > self.high:
            raise damaged(self)

    @classmethod
    def of(cls, values: Array) -> Self:
        """Overwrites `values`, because another array of their size costs more than all the sums."""
        is_missing = np.isnan(values)
        present = values[~is_missing] if is_missing.any() else values
        present = present if len(present) else np.zeros(1)
        some = present[:: len(present) // _MOST_FOR_QUANTILES + 1]
        lower, median, upper = np.quantile(some, [0.25, 0.5, 0.75]).tolist()
        least, most = float(present.min()), float(present.max())
        # Where most values are equal, often zero, the others give the width.
        distances = np.abs(some[some != median] - median)
        width = (upper - lower) / 2 or (float(np.median(distances)) if len(distances) else 0.0)
        tail = None
        if 0 < _LONG_TAIL * width < max(most - median, median - least):
            squeezed = np.arcsinh((some - median) / width)
            tail = Tail(median, width, float(squeezed.mean()), float(squeezed.std()) or 1.0)
        # A new value may lie a whole range outside the known ones. Further out, it is held there.
        reach = most - least
        mean, flags_missing = float(present.mean()), bool(is_missing.any())
        offsets = np.subtract(present, mean, out=present)
        deviation = float(np.square(offsets, out=offsets).mean()) ** 0.5 if reach else 1.0
        return cls(median, least - reach, most + reach, mean, deviation or 1.0, flags_missing, tail)

    @property
    def width(self) -> int:
        return 1 + (self.tail is not None) + self.flags_missing

    def write(self, out: Array, values: Array) -> None:
        is_missing = np.isnan(values)
        filled = values.clip(self.low, self.high)
        filled[is_missing] = self.fill
        if tail := self.tail:
            squeezed = np.arcsinh((filled - tail.centre) / tail.width)
            out[:, 1] = (squeezed - tail.mean) / tail.deviation
        filled -= self.mean
        filled /= self.deviation
        out[:, 0] = filled
        if self.flags_missing:
            out[:, self.width - 1] = is_missing
