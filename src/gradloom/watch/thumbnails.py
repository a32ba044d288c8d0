"""A model's inputs as small pictures again."""

import numpy as np

from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.dtypes import Array, Shape

_SMALLEST_SIDE = 5  # below this, three axes are more likely to be something else
_LONGEST_SIDE = 112


def picture_shape(batch: Array, preprocessing: object) -> Shape | None:
    """(height, width, channels), if the rows of `batch` are pictures."""
    if isinstance(preprocessing, ImagePreprocessing):
        return preprocessing.shape
    shape = batch.shape[1:]
    is_picture = len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) >= _SMALLEST_SIDE
    return shape if is_picture else None


def thumbnails(batch: Array, preprocessing: object) -> Array:
    """Bytes [count, height, width, channels]."""
    pictures = batch.astype(np.float32)
    if isinstance(preprocessing, ImagePreprocessing):
        pictures = pictures * (preprocessing.std or 1) + (preprocessing.mean or 0)
    elif pictures.min() < 0 or pictures.max() > 1:  # on a scale of the user's own
        pictures = (pictures - pictures.min()) / (np.ptp(pictures) or 1)
    count, height, width, channels = pictures.shape
    factor = min(-(-max(height, width) // _LONGEST_SIDE), height, width)
    rows, columns = height // factor, width // factor
    blocks = pictures[:, : rows * factor, : columns * factor]
    means = blocks.reshape(count, rows, factor, columns, factor, channels).mean((2, 4))
    as_bytes: Array = np.rint(255 * means.clip(0, 1)).astype(np.uint8)
    return as_bytes
