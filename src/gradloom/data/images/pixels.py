"""Pictures, as files or as arrays of pixels, as a model's input, and its outputs as labels."""

import math
import os
import reprlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from gradloom.data.arrays.scaling import Scaling
from gradloom.data.images.decoding import Picture, describe_unreadable, read_pictures
from gradloom.data.images.depth import Extremes, Ranges, as_bytes, checked_ranges, range_for
from gradloom.data.images.files import find_pictures
from gradloom.data.preprocessing import Preprocessing, holds_only, likeliest, softmax
from gradloom.dtypes import INT32_MAX, Array, as_array
from gradloom.errors import DataError, ShapeError

# Floats this large are pixels from 0 to 255 that nobody scaled, not noise on pixels from 0 to 1.
_UNSCALED_PIXEL = 16


class ImagePreprocessing(Preprocessing):
    """Pictures of one shape (height, width, channels) in, and one of `labels` out.

    The model gets (pixel - mean) / std for each channel, with pixels from 0 to 1. `value_ranges`
    gives black and white for pictures of more than 8 bits, as in {"integer": (0, 4095)}. `split` is
    what `gl.data.images` needs to hold out the same pictures again, and none that the model has
    learnt. A model that predicts a number has no labels, and a `target_scaling` instead.
    """

    kind = "images"
    fields = ("shape", "labels")
    optional_fields = ("mean", "std", "value_ranges", "split", "target_scaling")

    def __init__(
        self,
        shape: Sequence[int],
        labels: Sequence[int] | Sequence[str],
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        *,
        value_ranges: Ranges | None = None,
        split: dict[str, Any] | None = None,
        target_scaling: dict[str, list[float]] | None = None,
    ) -> None:
        is_shape = holds_only(shape, int) and len(shape) == 3 and min(shape) > 0
        if not is_shape or math.prod(shape) > INT32_MAX:
            raise DataError(
                "An image shape is (height, width, channels), each from 1 up, but got "
                f"{reprlib.repr(shape)}."
            )
        is_uniform = holds_only(labels, int) or holds_only(labels, str)
        is_numeric = target_scaling is not None
        if not (is_uniform and len(labels) == len(set(labels)) and is_numeric != bool(len(labels))):
            raise DataError(
                "Labels are a list with a distinct name for each class, all strings or all "
                f"integers, but got {reprlib.repr(labels)}."
            )
        self.shape = tuple(shape)
        self.labels = tuple(labels)
        self.mean = _for_each_channel("mean", mean, shape[2], above=-math.inf)
        self.std = _for_each_channel("std", std, shape[2], above=0)
        self.value_ranges = checked_ranges(value_ranges)
        self.split = _checked_split(split)
        self.target_scaling = None if target_scaling is None else Scaling(target_scaling).config

    @property
    def _outputs(self) -> int:
        return len(self.labels) or 1

    def to_config(self) -> dict[str, Any]:
        config = {
            "kind": self.kind,
            "shape": list(self.shape),
            "labels": list(self.labels),
            "mean": self.mean and list(self.mean),
            "std": self.std and list(self.std),
            "value_ranges": {kind: list(x) for kind, x in self.value_ranges.items()} or None,
            "split": self.split,
            "target_scaling": self.target_scaling,
        }
        return {name: value for name, value in config.items() if value is not None}

    def _replace(self, **changes: Any) -> Self:
        names = (*self.fields, *self.optional_fields)
        return type(self)(**{name: getattr(self, name) for name in names} | changes)

    def reads(self, raw: Any) -> bool:
        """A file, a folder or a Pillow image, or a list of those."""
        return _is_picture(raw) or (
            isinstance(raw, list | tuple | np.ndarray) and len(raw) > 0 and _is_picture(raw[0])
        )

    def inputs(self, raw: Any) -> Array:
        """What it `reads`, or an array of pixels, as float32.

        Integers run from 0 to 255 and floats from 0 to 1, unless `value_ranges` has their kind.
        uint8 always runs to 255.
        """
        if self.reads(raw):
            pictures = list_pictures(raw)
            raw, reasons = read_pictures(pictures, self.shape, self.value_ranges)
            if reasons:
                named = [(pictures[row], reason) for row, reason in reasons.items()]
                raise DataError(describe_unreadable(named))
        standardized: Array = self._standardized(self._from_0_to_1(as_array(raw)))
        return standardized

    def _from_0_to_1(self, images: Array) -> Array:
        accepted = [self.shape, (math.prod(self.shape),)]
        if self.shape[-1] == 1:
            accepted.append(self.shape[:-1])
        if images.shape[1:] not in accepted:
            raise ShapeError(
                f"The model takes images [count, {', '.join(map(str, self.shape))}], but got shape "
                f"{images.shape}. Resize them and put the channels last; for one image, pass "
                "image[None]."
            )
        images = images.reshape(len(images), *self.shape)
        is_integer = images.dtype.kind in "iu"
        largest = images.max(initial=0)
        if self.value_ranges and images.size and images.dtype not in (np.uint8, np.bool_):
            are_fractions = not is_integer and largest <= _UNSCALED_PIXEL
            if "float" in self.value_ranges or not are_fractions:
                return scaled_pixels(self._as_bytes(images))
        if largest > (255 if is_integer else _UNSCALED_PIXEL):
            raise DataError(
                f"Pixels are integers from 0 to 255 or floats from 0 to 1, but these are "
                f"{images.dtype} and reach {largest:g}. Divide them by the value of white."
            )
        return scaled_pixels(images) if is_integer else images.astype(np.float32, copy=False)

    def _as_bytes(self, images: Array) -> Array:
        """Deep pixels get the very bytes that their files would."""
        try:
            extremes = Extremes.of(images)
            black, white = range_for(extremes, self.value_ranges, has_16_bits=images.itemsize == 2)
        except DataError as error:
            raise DataError(f"Cannot use the array of pixels: {error}.") from None
        return as_bytes(images, black, white)

    def _standardized(self, images: Any) -> Any:
        """For an array or a tensor, so that training and prediction share it."""
        if self.mean is not None:
            images = images - np.array(self.mean, np.float32)
        if self.std is not None:
            images = images / np.array(self.std, np.float32)
        return images

    def answers(self, outputs: Array) -> Array:
        """The likeliest label of each image, or its number."""
        if self.target_scaling:
            return Scaling(self.target_scaling).undo(outputs)[:, 0]
        return likeliest(outputs, self.labels)

    def probabilities(self, outputs: Array) -> Array | None:
        return softmax(outputs) if self.labels else None

    def __repr__(self) -> str:
        given = {name: getattr(self, name) for name in ("shape", "labels", "mean", "std")}
        arguments = [f"{name}={value}" for name, value in given.items() if value is not None]
        if self.value_ranges:
            arguments.append(f"value_ranges={self.value_ranges}")
        return f"ImagePreprocessing({', '.join(arguments)})"


def scaled_pixels(pixels: Array) -> Array:
    """Pixels from 0 to 255 as float32 from 0 to 1."""
    scaled: Array = np.divide(pixels, 255, dtype=np.float32)
    return scaled


def list_pictures(raw: Any) -> list[Picture]:
    """The pictures in what `ImagePreprocessing.reads`, with each folder's in its place."""
    is_single = _is_picture(raw)
    pictures: list[Picture] = []
    for item in [raw] if is_single else raw:
        if not _is_picture(item):
            raise DataError(
                f"A list of pictures holds paths or Pillow images, but has {reprlib.repr(item)}."
            )
        if not isinstance(item, str | os.PathLike):
            pictures.append(item)
        elif os.path.isdir(item):
            pictures += find_pictures(Path(item))
        elif is_single and not os.path.lexists(item):
            raise DataError(f"There is no picture or folder called {item}. Check the path.")
        else:
            pictures.append(Path(item))
    return pictures


def _is_picture(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # whoever holds an image has imported it
    return isinstance(value, str | os.PathLike) or bool(pillow and isinstance(value, pillow.Image))


def _for_each_channel(
    name: str, values: Sequence[float] | None, channels: int, above: float
) -> tuple[float, ...] | None:
    if values is None:
        return None
    if not (
        isinstance(values, list | tuple | np.ndarray)
        and len(values) == channels
        and all(isinstance(x, int | float | np.floating) and above < x < 1e30 for x in values)
    ):
        raise DataError(
            f"{name} is a list with a {'positive ' if above == 0 else ''}number for each of the "
            f"{channels} channels, but got {reprlib.repr(values)}."
        )
    return tuple(map(float, values))


def _checked_split(split: dict[str, Any] | None) -> dict[str, Any] | None:
    match split:
        case None | {"files": str(), "seed": int(), "limit": int() | None}:
            return split
    raise DataError(
        f"A stored split has the fields files, seed and limit, but is {reprlib.repr(split)}. "
        "Save the model again."
    )
