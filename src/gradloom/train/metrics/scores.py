"""Scores from counts and sums, with scikit-learn's conventions where a quotient is 0/0."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError


class Means(NamedTuple):
    precision: float
    recall: float
    f1: float


@dataclass(frozen=True, eq=False, repr=False)
class ClassScores:
    """Each array has one value a class."""

    _hits: Array
    _chosen: Array
    support: Array  # the rows that truly have the class

    @property
    def precision(self) -> Array:
        return self._hits / np.maximum(self._chosen, 1)

    @property
    def recall(self) -> Array:
        return self._hits / np.maximum(self.support, 1)

    @property
    def f1(self) -> Array:
        return np.asarray(2 * self._hits / np.maximum(self._chosen + self.support, 1))

    @property
    def macro(self) -> Means:
        """The plain means over the classes that some row has or was given."""
        return self._means(self._chosen + self.support > 0)

    @property
    def weighted(self) -> Means:
        """The means with each class weighted by its support."""
        return self._means(self.support)

    def _means(self, weights: Array) -> Means:
        total = float(weights.sum()) or float("nan")
        return Means(*(float(x @ weights) / total for x in (self.precision, self.recall, self.f1)))


def require_one_class_a_row(has_several: Array) -> None:
    if has_several.any():
        raise DataError(
            "A metric of classes takes one class a row, but some targets mark several. For such "
            "labels, measure with a function of (output, target), such as "
            "((output > 0) == target).mean()."
        )


def have_equal_shapes(first: Shape, second: Shape) -> bool:
    """Shapes never broadcast, but a last axis of length 1 may be left out."""
    return first == second or first == (*second, 1) or second == (*first, 1)


def r2(squared_errors: Array, spread: Array) -> float:
    """The mean over the outputs. One whose target is constant scores 1 if exact, and else 0."""
    is_constant = spread == 0
    unexplained = squared_errors / np.where(is_constant, 1, spread)
    return float(np.mean(1 - np.where(is_constant, np.sign(unexplained), unexplained)))
