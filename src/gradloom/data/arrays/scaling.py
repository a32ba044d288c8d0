"""Arrays of plain numbers as a model's input, and its outputs as classes or as numbers."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.data.preprocessing import Preprocessing, holds_only, likeliest, softmax
from gradloom.dtypes import Array
from gradloom.errors import DataError, ShapeError


class Scaling:
    """A mean and a standard deviation for each position along the last axis."""

    def __init__(self, config: object) -> None:
        match config:
            case {"mean": list() as mean, "std": list() as std} if (
                holds_only(mean + std, float)
                and 0 < len(mean) == len(std)
                and np.isfinite(mean + std).all()
                and min(std) > 0
            ):
                self.config = {"mean": mean, "std": std}
                self.mean, self.std = np.array(mean), np.array(std)
            case _:
                raise DataError(
                    "A scaling has equally many finite means and positive standard deviations, "
                    f"but got {reprlib.repr(config)}. Save the model again."
                )

    @staticmethod
    def measured(values: Array, width: int) -> dict[str, list[float]]:
        """The config that suits `values`, taken as rows of `width`."""
        rows = values.reshape(-1, width).astype(np.float64)
        is_constant = (rows == rows[0]).all(0)
        return {
            "mean": rows.mean(0).tolist(),
            "std": np.where(is_constant, 1, rows.std(0)).tolist(),
        }

    def apply(self, values: Array) -> Array:
        """In float64, since a column such as a time stamp varies only in its last digits."""
        scaled: Array = ((values - self.mean) / self.std).astype(np.float32)
        return scaled

    def undo(self, scaled: Array) -> Array:
        values: Array = scaled * self.std + self.mean
        return values


class ArrayPreprocessing(Preprocessing):
    """Examples of one `shape` in. Out comes one of `labels`, or numbers of `target_scaling`.

    `split` has the training file's fingerprint and seed, to hold out the same rows again, and a
    record of the rows that the model has learnt.
    """

    kind = "arrays"
    fields = ("shape", "scaling", "labels", "target_scaling", "split")

    def __init__(
        self,
        shape: Sequence[int],
        scaling: dict[str, list[float]],
        labels: Sequence[int] | None,
        target_scaling: dict[str, list[float]] | None,
        split: dict[str, Any] | None,
    ) -> None:
        self.scaling = Scaling(scaling)
        self.target_scaling = None if target_scaling is None else Scaling(target_scaling)
        is_shape = holds_only(shape, int) and len(shape) > 0 and min(shape) > 0
        if not (is_shape and shape[-1] == len(self.scaling.mean)):
            raise _damaged("shape", shape)
        if (labels is None) == (target_scaling is None) or not (
            labels is None or (holds_only(labels, int) and 1 < len(labels) == len(set(labels)))
        ):
            raise _damaged("labels", labels)
        match split:
            case None | {"files": str(), "seed": int()}:
                self.split = split
            case _:
                raise _damaged("split", split)
        self.shape = tuple(shape)
        self.labels = None if labels is None else tuple(labels)

    def to_config(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "shape": list(self.shape),
            "scaling": self.scaling.config,
            "labels": self.labels and list(self.labels),
            "target_scaling": self.target_scaling and self.target_scaling.config,
            "split": self.split,
        }

    def reads(self, raw: Any) -> bool:
        return isinstance(raw, np.ndarray)

    def batches(self, raw: Any, batch_size: int) -> Any:
        """One batch at a time, since a mapped array may be larger than memory."""
        return (self.inputs(raw[at : at + batch_size]) for at in range(0, len(raw), batch_size))

    def inputs(self, raw: Any) -> Array:
        values = np.asarray(raw)
        row_shape = tuple(length for length in values.shape[1:] if length != 1)
        accepted = [tuple(length for length in self.shape if length != 1), (math.prod(self.shape),)]
        if values.ndim == 0 or row_shape not in accepted or values.dtype.kind not in "biuf":
            raise ShapeError(
                f"The model takes numbers of shape [count, {', '.join(map(str, self.shape))}], but "
                f"got {values.dtype} of shape {values.shape}. Give it data like its own."
            )
        return self.scaling.apply(values.reshape(len(values), *self.shape))

    def answers(self, outputs: Array) -> Array:
        if self.target_scaling is None:
            return likeliest(outputs, self.labels or ())
        numbers = self.target_scaling.undo(outputs)
        return numbers[:, 0] if numbers.shape[1] == 1 else numbers

    def probabilities(self, outputs: Array) -> Array | None:
        return None if self.labels is None else softmax(outputs)

    def __repr__(self) -> str:
        return f"ArrayPreprocessing(shape={self.shape}, labels={self.labels})"


def _damaged(name: str, value: object) -> DataError:
    return DataError(
        f"The {name} of a preprocessing for arrays cannot be {reprlib.repr(value)}. Save the "
        "model again."
    )
