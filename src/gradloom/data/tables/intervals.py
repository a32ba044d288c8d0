"""Prediction intervals by normalised split conformal prediction.

Errors on rows that the model has not learnt are divided by the typical error at a prediction of
that size. Their quantiles then bound a new row's error, whatever its distribution.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradloom.data.tables.stored import damaged
from gradloom.dtypes import Array

COVERAGE = 0.9
_FEWEST_ROWS = 9  # with fewer, even the largest error covers less than COVERAGE
_ROWS_IN_BIN, _MOST_BINS = 100, 10


@dataclass(frozen=True)
class Intervals:
    """How far the interval reaches below and above a prediction, in the target's units.

    Both are linear between the predictions in `points`, and constant outside them.
    """

    name: str  # of the target
    points: tuple[float, ...]
    below: tuple[float, ...]
    above: tuple[float, ...]
    is_never_negative: bool  # like a price or a count

    def __post_init__(self) -> None:
        are_alike = 0 < len(self.points) == len(self.below) == len(self.above)
        if not are_alike or min(self.below + self.above) < 0 or (np.diff(self.points) <= 0).any():
            raise damaged(self)

    @classmethod
    def of(cls, name: str, truth: Array, predicted: Array) -> Self | None:
        """From rows that the model has not learnt. None if they are too few."""
        errors = truth - predicted
        if len(errors) < _FEWEST_ROWS or not np.isfinite(errors).all():
            return None
        bins = min(max(len(errors) // _ROWS_IN_BIN, 1), _MOST_BINS)
        groups = np.array_split(np.argsort(predicted, kind="stable"), bins)
        points, first = np.unique([np.median(predicted[x]) for x in groups], return_index=True)
        sizes = np.array([abs(errors[x]).mean() for x in groups])[first]
        sizes += sizes.mean() / 20 or 1  # so that a bin without errors divides nothing by zero
        scaled = errors / np.interp(predicted, points, sizes)
        # Weibull's plotting position, rank / (rows + 1), is the chance that a new row falls below.
        if bins == 1:  # too few rows to tell the two tails apart
            below = above = np.quantile(abs(scaled), COVERAGE, method="weibull")
        else:
            tails = (1 - COVERAGE) / 2, (1 + COVERAGE) / 2
            below, above = np.quantile(scaled, tails, method="weibull") * (-1, 1)
        reaches = (tuple((max(side, 0) * sizes).tolist()) for side in (below, above))
        # Zero counts as a bound only if enough rows keep to it.
        is_never_negative = bool(bins > 1 and truth.min() >= 0)
        return cls(name, tuple(points.tolist()), next(reaches), next(reaches), is_never_negative)

    def around(self, predicted: Array) -> Array:
        """[rows, 2]: each row's lower and upper end."""
        low = predicted - np.interp(predicted, self.points, self.below)
        high = predicted + np.interp(predicted, self.points, self.above)
        if self.is_never_negative:
            low = np.maximum(low, np.minimum(predicted, 0))
        return np.stack([low, high], 1)
