"""Decoded pictures as training examples, with random flips and shifts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gradloom.data.examples import Batch, Rows
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.dtypes import Array
from gradloom.tensors.ops.arithmetic import clip, where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.randomness import uniform
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor

_SHIFT_SHARE = 1 / 16  # of the height or width, in either direction


class Pictures(Rows):
    """Pixels stay bytes, on the device too. Only a batch becomes float32."""

    def __init__(
        self,
        pixels: Array,
        labels: Array,
        files: Sequence[Path],
        preprocessing: ImagePreprocessing,
        *,
        flip: bool = False,
        shift: bool = False,
    ) -> None:
        super().__init__([pixels], labels)
        self.pixels = pixels  # uint8 [count, height, width, channels]
        self.labels = (
            labels  # int32 positions in preprocessing.labels, or scaled numbers [count, 1]
        )
        self.files = list(files)
        self.preprocessing = preprocessing
        self.flip = flip
        self.shift = shift

    def pick(self, arrays: Sequence[Any], positions: Any) -> Batch:
        (pixels,), labels = super().pick(arrays, positions)
        return (self.preprocessing._standardized(pixels.astype("float32") / 255),), labels

    def augment(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (self.flip or self.shift):
            return inputs
        images = as_tensor(inputs[0])
        count, height, width, _ = images.shape
        rows, columns = self._sources(count, height), self._sources(count, width)
        if self.flip:
            columns = where(uniform(size=(count, 1)) < 0.5, width - 1 - columns, columns)
        changed = images[arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
        return (changed,)

    def _sources(self, count: int, length: int) -> Tensor:
        """Where each row or column comes from, [count, length]. The edge fills what is bared."""
        if not self.shift:
            return arange(length)[None]
        most = int(length * _SHIFT_SHARE)
        offsets = (uniform(size=(count, 1)) * (2 * most + 1)).astype("int32") - most
        return clip(arange(length) + offsets, 0, length - 1)
