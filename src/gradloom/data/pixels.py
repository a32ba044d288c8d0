"""Arrays of pixels as a model's input, and its outputs as labels."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.data.preprocessing import Preprocessing, holds_only, likeliest
from gradloom.dtypes import Array, as_array
from gradloom.errors import DataError, ShapeError

# Floats this large are pixels from 0 to 255 that nobody scaled, not noise on pixels from 0 to 1.
_UNSCALED_PIXEL = 16


class ImagePreprocessing(Preprocessing):
    """Pictures of one shape (height, width, channels) in, and one of `labels` out."""

    kind = "images"
    fields = ("shape", "labels")

    def __init__(self, shape: Sequence[int], labels: Sequence[int] | Sequence[str]) -> None:
        if not (holds_only(shape, int) and len(shape) == 3 and min(shape) > 0):
            raise DataError(
                "An image shape is (height, width, channels), each from 1 up, but got "
                f"{reprlib.repr(shape)}."
            )
        is_uniform = holds_only(labels, int) or holds_only(labels, str)
        if not (is_uniform and 0 < len(labels) == len(set(labels))):
            raise DataError(
                "Labels are a list with a distinct name for each class, all strings or all "
                f"integers, but got {reprlib.repr(labels)}."
            )
        self.shape = tuple(shape)
        self.labels = tuple(labels)

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind, "shape": list(self.shape), "labels": list(self.labels)}

    def inputs(self, raw: Any) -> Array:
        """Integer pixels from 0 to 255, or float ones from 0 to 1, as float32 from 0 to 1."""
        images = as_array(raw)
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
        if largest > (255 if is_integer else _UNSCALED_PIXEL):
            raise DataError(
                f"Pixels are integers from 0 to 255 or floats from 0 to 1, but these are "
                f"{images.dtype} and reach {largest:g}. Divide them by the value of white."
            )
        return scaled_pixels(images) if is_integer else images.astype(np.float32, copy=False)

    def answers(self, outputs: Array) -> Array:
        """The likeliest label of each image."""
        return likeliest(outputs, self.labels)

    def __repr__(self) -> str:
        return f"ImagePreprocessing(shape={self.shape}, labels={self.labels})"


def scaled_pixels(pixels: Array) -> Array:
    """Pixels from 0 to 255 as float32 from 0 to 1."""
    scaled: Array = np.divide(pixels, 255, dtype=np.float32)
    return scaled
