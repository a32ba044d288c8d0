"""The parts of IDX data to train and to validate on. `data` is a data set's name, or a folder."""

from pathlib import Path

import numpy as np

from gradloom.data.arrays.idx import LabelledImages, find_parts, idx, read_part
from gradloom.data.arrays.named import SOURCES, named_part
from gradloom.dtypes import Array
from gradloom.errors import DataError


def train_and_test(data: str) -> tuple[LabelledImages, LabelledImages]:
    """Without a test part, a tenth is held out."""
    if data in SOURCES:
        return named_part(data, "train"), named_part(data, "test")
    train, test = idx(data)
    return _hold_out_tenth(train, data) if test is None else (train, test)


def held_out_part(data: str) -> LabelledImages:
    """The second part of `train_and_test`, without reading more than it must."""
    if data in SOURCES:
        return named_part(data, "test")
    files = find_parts(Path(data))
    if "test" in files:
        return read_part(*files["test"])
    return _hold_out_tenth(read_part(*files["train"]), data)[1]


def everything(data: str) -> LabelledImages:
    if data in SOURCES:
        parts = list(train_and_test(data))
    else:
        parts = [read_part(*pair) for pair in find_parts(Path(data)).values()]
    images, labels = zip(*parts, strict=True)
    if len({part.shape[1:] for part in images}) > 1:
        raise DataError(
            f"The two parts of {data} have images of different shapes. Leave out --all."
        )
    return np.concatenate(images), np.concatenate(labels)


def _hold_out_tenth(part: LabelledImages, data: str) -> tuple[LabelledImages, LabelledImages]:
    images, labels = part
    if len(images) < 2:
        raise DataError(f"{data} has one image, which leaves none to validate on. Add more.")
    held_out, kept = np.split(_drawn_order(len(images)), [max(len(images) // 10, 1)])
    return (images[kept], labels[kept]), (images[held_out], labels[held_out])


def _drawn_order(count: int) -> Array:
    """Files are often sorted by class. The draw ignores --seed, so `evaluate` can repeat it."""
    return np.random.RandomState(0).permutation(count)


def held_out_rows(data: str, trained: int, held_out: int) -> Array:
    """The number of each validation image in its file, as `predict` counts them."""
    if data in SOURCES or "test" in find_parts(Path(data)):
        return np.arange(held_out)
    return _drawn_order(trained + held_out)[:held_out]


def class_names(data: str) -> tuple[str, ...] | None:
    return SOURCES[data].class_names if data in SOURCES else None
