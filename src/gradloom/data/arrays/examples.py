"""Makes training examples of NumPy files: finds the task, holds rows out, and scales the rest."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.data.arrays.files import SomeRows, read_arrays
from gradloom.data.arrays.scaling import ArrayPreprocessing, Scaling
from gradloom.data.classes import are_class_ids, are_whole, strata_of
from gradloom.data.examples import Batch, Rows
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.data.preprocessing import preprocessing_from_config
from gradloom.data.splitting import held_out_fraction, stratified_split
from gradloom.data.trained_examples import TrainedExamples, all_learnt, example_keys
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, UsageError

# What a model of arrays may have stored. Bytes of pictures get the second, to read files as well.
Known: TypeAlias = ArrayPreprocessing | ImagePreprocessing
Split: TypeAlias = dict[str, Any] | None

_VALUES_IN_MEMORY = 1 << 25  # more are scaled a batch at a time, and so may exceed the memory
_VALUES_SAMPLED = 1 << 22
_SMALLEST_PICTURE = 8


class Subset(NamedTuple):
    """Some `rows` of inputs and targets."""

    x: Array
    y: Array
    rows: Array

    def sample(self) -> Array:
        stride = -(-len(self.rows) * self.x[0].size // _VALUES_SAMPLED)
        return np.asarray(self.x[self.rows[::stride]])


def read_parts(path: Path, targets: str | None) -> dict[str, Subset]:
    """Whichever of "train", "validation" and "test" have targets. One-hot rows become classes."""
    if targets is not None and not os.path.isfile(targets):
        raise UsageError(
            f"For a NumPy file, --target is the .npy file of the targets, but {targets} is no file."
        )
    parts = {}
    for name, (x, y) in read_arrays(path, None if targets is None else Path(targets)).items():
        if y is None:
            continue
        require_finite(x, f"The inputs of {path}")
        require_finite(y, f"The targets of {targets or path}")
        y = np.asarray(y).reshape(len(y), -1)
        is_one_hot = y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()
        y = y.argmax(1)[:, None] if is_one_hot else y
        parts[name] = Subset(x[:, None] if x.ndim == 1 else x, y, np.arange(len(x)))
    if not parts:
        raise DataError(
            f"{path} has inputs but no targets. Add --target Y.npy, or save both in one file with "
            "np.savez(path, x=inputs, y=targets)."
        )
    if len({(part.x.shape[1:], part.y.shape[1:]) for part in parts.values()}) > 1:
        shapes = [f"{name} {part.x.shape} and {part.y.shape}" for name, part in parts.items()]
        raise DataError(
            f"The parts of {path} differ in shape: {'; '.join(shapes)}. Save them alike."
        )
    return parts


def require_finite(values: Array, name: str) -> None:
    if values.dtype.kind != "f":
        return
    rows_at_once = max(_VALUES_SAMPLED * len(values) // values.size, 1)
    for start in range(0, len(values), rows_at_once):
        piece = values[start : start + rows_at_once]
        are_finite = np.isfinite(piece).reshape(len(piece), -1).all(1)
        if not are_finite.all():
            raise DataError(
                f"{name} hold NaN or infinity, first in row {start + are_finite.argmin()}. Fill "
                "such values in, as np.nan_to_num does, or leave their rows out."
            )


def divide(
    parts: dict[str, Subset], name: str, seed: int, earlier: Split
) -> tuple[Subset, Subset, Split]:
    """The parts to train and to validate on, and what it takes to find them again."""
    if "train" not in parts:
        raise DataError(f"{name} has nothing to train on. Add arrays named x_train and y_train.")
    whole = parts["train"]
    keys = example_keys(whole.x)
    if held_out := parts.get("validation") or parts.get("test"):
        # No file has the empty fingerprint, so this split is never drawn again.
        learnt = TrainedExamples(earlier, repeats_split=False).after_training_on(keys)
        return whole, held_out, {"files": "", "seed": seed, "limit": None, **learnt}
    fingerprint = _fingerprint(whole)
    repeats = earlier is not None and earlier["files"] == fingerprint
    if earlier and repeats:
        seed = earlier["seed"]  # the same file holds out the same rows again
    trained = TrainedExamples(earlier, repeats_split=repeats)
    strata, is_trained = strata_of(whole.y, len(whole.y)), trained.to_avoid(keys)
    kept, left_out = stratified_split(strata, held_out_fraction(len(strata)), seed, is_trained)
    if len(left_out) == 0 and is_trained.any():
        raise all_learnt(name, "rows", "add arrays named x_val and y_val")
    if len(left_out) == 0:
        raise DataError(f"{name} has too few rows to hold any out for validation. Add more.")
    learnt = trained.after_training_on(keys[kept])
    split = {"files": fingerprint, "seed": seed, "limit": None, **learnt}
    return whole._replace(rows=kept), whole._replace(rows=left_out), split


def may_validate_on_learnt_rows(earlier: Split, split: Split) -> bool:
    """Whether `divide` drew `split` from a new file, without knowing what the model had learnt."""
    if not (split and split["files"]):
        return False
    repeats = earlier is not None and earlier["files"] == split["files"]
    return not TrainedExamples(earlier, repeats_split=repeats).are_known


def not_trained_on(parts: dict[str, Subset], name: str, split: Split) -> tuple[Subset, bool]:
    """What to evaluate a model on, and whether that is less than all of `parts`."""
    if part := parts.get("test") or parts.get("validation"):
        return part, len(parts) > 1
    if split and split["files"] == _fingerprint(parts["train"]):
        return divide(parts, name, split["seed"], split)[1], True
    return parts["train"], False


def joined(parts: list[Subset]) -> Subset:
    if len(parts) == 1:
        return parts[0]
    x, y = np.concatenate([p.x for p in parts]), np.concatenate([p.y for p in parts])
    return Subset(x, y, np.arange(len(x)))


def _fingerprint(part: Subset) -> str:
    digest = hashlib.sha256(part.y.tobytes())
    digest.update(part.sample().tobytes())
    return digest.hexdigest()[:16]


def is_picture(shape: Shape) -> bool:
    return len(shape) == 3 and min(shape[:2]) >= _SMALLEST_PICTURE and shape[2] <= 4


def learn_preprocessing(
    train: Subset, held_out: Subset, task: str | None, split: Split, name: str
) -> Known:
    """Scales come from the training rows alone."""
    if task not in (None, "classification", "regression"):
        raise UsageError(f"--task is classification or regression, but got {task!r}.")
    if (train.y == train.y[0]).all():
        raise DataError(
            f"Every target of {name} is {train.y[0, 0]}, so there is nothing to learn. Add rows "
            "with other targets."
        )
    shape = train.x.shape[1:]
    if is_picture((*shape, 1)):
        shape = (*shape, 1)
    scaling = Scaling.measured(train.sample(), shape[-1])
    if task == "regression" or (task is None and not are_class_ids(train.y)):
        targets = Scaling.measured(train.y[train.rows], train.y.shape[1])
        return ArrayPreprocessing(shape, scaling, None, targets, split)
    if train.y.shape[1] > 1 or not (are_whole(train.y) and are_whole(held_out.y)):
        raise DataError(
            f"Classes are one whole number a row, or one-hot rows, but the targets of {name} are "
            "not. Number them from 0, or use --task regression."
        )
    labels = [int(label) for label in np.union1d(train.y, held_out.y)]
    if is_picture(shape) and train.x.dtype == np.uint8:
        return ImagePreprocessing(shape, labels, split=split)
    return ArrayPreprocessing(shape, scaling, labels, None, split)


def with_split(preprocessing: Known, split: Split) -> Known:
    renewed = preprocessing_from_config(preprocessing.to_config() | {"split": split})
    assert isinstance(renewed, Known)
    return renewed


def encoded(part: Subset, targets: Array, preprocessing: Known) -> Rows:
    """`targets` are as the model learns them, for all rows of `part.x`."""
    if len(part.rows) * math.prod(part.x.shape[1:]) <= _VALUES_IN_MEMORY:
        examples = Rows([preprocessing.inputs(part.x[part.rows])], targets[part.rows])
        examples.row_numbers = part.rows
        return examples
    return _ScaledLate(part, targets, preprocessing)


class _ScaledLate(SomeRows):
    stays_on_host = True

    def __init__(self, part: Subset, targets: Array, preprocessing: Known) -> None:
        super().__init__((part.x, targets), part.rows)
        self._preprocessing = preprocessing

    def pick(self, arrays: Sequence[Any], positions: Any) -> Batch:
        (inputs,), targets = super().pick(arrays, positions)
        return (self._preprocessing.inputs(inputs),), targets
