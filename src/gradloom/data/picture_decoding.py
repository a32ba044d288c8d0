"""Turns a picture, however it was saved, into 8-bit pixels of one shape.

Trained models and the web export depend on every step here, so none may change. That rules out
Pillow's shortcuts for shrinking (`draft`, `reducing_gap`), which a browser cannot repeat.
"""

import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "Path | Image"

MOST_PIXELS = 128_000_000  # a file of a few kilobytes can declare billions
# Content decides the format. Pillow knows many more, and runs other programs for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_QUARTER_TURNS = (5, 6, 7, 8)
_MOST_THREADS = 8  # each holds a whole photograph
_MOST_NAMED = 10


def read_pictures(pictures: Sequence[Picture], shape: Shape) -> tuple[Array, dict[int, str]]:
    """uint8 pixels [count, *shape], and why each row that was left black could not be read."""
    from concurrent.futures import ThreadPoolExecutor

    if shape[2] not in _MODES:
        raise DataError(
            f"Picture files give 1, 3 or 4 channels, but the model takes {shape[2]}. Pass arrays."
        )
    pixels = np.zeros((len(pictures), *shape), np.uint8)

    def read(row: int) -> str | None:
        try:
            with _opened(pictures[row]) as image:
                pixels[row] = _pixels(image, shape)
        except DataError as error:
            return str(error)
        return None

    # Pillow decodes and resizes without the interpreter's lock.
    with _quietly(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        reasons = list(pool.map(read, range(len(pictures))))
    return pixels, {row: reason for row, reason in enumerate(reasons) if reason is not None}


def upright_sizes(files: Sequence[Path]) -> list[tuple[int, int]]:
    """The (height, width) of each file that opens. Only the headers are read."""
    sizes = []
    with _quietly():
        for file in files:
            try:
                with _opened(file) as image:
                    # Pillow turns a TIFF by itself, and would decode a PNG to look for EXIF.
                    is_turned = "exif" in image.info and _orientation(image) in _QUARTER_TURNS
                    sizes.append(image.size if is_turned else (image.height, image.width))
            except DataError:
                continue  # it is named when it is decoded
    return sizes


def describe_unreadable(reasons: Iterable[tuple[Picture, str]]) -> str:
    lines = [f"  {picture}: {reason}" for picture, reason in reasons]
    count = "1 picture" if len(lines) == 1 else f"{len(lines):,} pictures"
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"  and {len(lines) - _MOST_NAMED:,} more"]
    return "\n".join([f"Could not read {count}:", *lines])


@contextmanager
def _quietly() -> Iterator[None]:
    """Pillow warns of large pictures, for which we have our own limit, and of odd metadata."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


@functools.cache
def _known_formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextmanager
def _opened(picture: Picture) -> Iterator["Image"]:
    """A failure here or in the block becomes a DataError with the cause alone."""
    from PIL import Image, UnidentifiedImageError

    too_large = f"it has more than {MOST_PIXELS:,} pixels; shrink it"
    try:
        if not isinstance(picture, Path):
            yield picture
            return
        if not picture.is_file():  # opening a pipe would wait for ever
            raise DataError("it is missing, or not a plain file")
        with Image.open(picture, formats=_known_formats()) as image:
            if image.width * image.height > MOST_PIXELS:
                raise DataError(too_large)
            yield image
    except (DataError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise DataError(too_large) from None
    except UnidentifiedImageError:
        raise DataError("it is damaged, or in a format such as HEIC; save it as JPEG") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds for a damaged file
        raise DataError(getattr(error, "strerror", None) or f"it is damaged ({error})") from None


def _pixels(image: "Image", shape: Shape) -> Array:
    from PIL.Image import Resampling, Transpose

    height, width, channels = shape
    image.load()
    turn = _TURNS.get(_orientation(image))
    image = _in_mode(_on_white(_eight_bit(image)), _MODES[channels])
    if turn is not None:
        image = image.transpose(Transpose[turn])
    return np.asarray(image.resize((width, height), Resampling.BILINEAR)).reshape(shape)


def _orientation(image: "Image") -> int:
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # viewers show a picture whose EXIF is damaged, as it is stored
        return 1


def _eight_bit(image: "Image") -> "Image":
    """Pillow narrows 16-bit colour by itself, but would clip deep grey to white."""
    from PIL.Image import fromarray

    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    largest = values.max()
    if not (values.min() >= 0 and largest < 1 << 16):
        raise DataError(
            f"its values run from {values.min():g} to {largest:g}; save it with 8 or 16 bits"
        )
    # 32-bit files do not say which value is white. Pillow holds a 16-bit PGM in 32 bits too.
    if image.mode == "F" and largest <= 1:
        grey = np.rint(values * 255)
    elif image.mode in ("I", "F") and image.format != "PPM" and largest <= 255:
        grey = np.rint(values)
    else:
        grey = values.astype(np.uint16) >> 8
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return fromarray(grey.astype(np.uint8))


def _on_white(image: "Image") -> "Image":
    """What is stored beneath a transparent pixel is arbitrary, and nobody sees it."""
    from PIL.Image import new

    if not image.has_transparency_data:
        return image
    image = _in_mode(image, "RGBA")
    paper = new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper


def _in_mode(image: "Image", mode: str) -> "Image":
    if image.mode not in ("L", "RGB") and mode == "L":
        image = image.convert("RGB")  # not every mode has a direct way to grey
    return image if image.mode == mode else image.convert(mode)
