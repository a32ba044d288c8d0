"""Turns a picture, however it was saved, into 8-bit pixels of one shape.

Trained models and the web export depend on every step here, so none may change. That rules out
Pillow's shortcuts for shrinking (`draft`, `reducing_gap`), which a browser cannot repeat.
"""

import functools
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gradloom.data.images.depth import Extremes, Ranges, as_bytes, measured_ranges, range_for
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError

if TYPE_CHECKING:
    from PIL.Image import Image

Picture: TypeAlias = "Path | Image"

MOST_PIXELS = 128_000_000  # a file of a few kilobytes can declare billions
# Content decides the format. Pillow knows many more, and runs other programs for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM")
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
# Pillow's names for how 16-bit colour lies in a file. The last letter is the byte order.
_DEEP_COLOUR = re.compile(r"(RGB|RGBA|RGBX|LA);16([BLN])")


def read_pictures(
    pictures: Sequence[Picture], shape: Shape, ranges: Ranges
) -> tuple[Array, dict[int, str]]:
    """uint8 pixels [count, *shape], and why each row that was left black could not be read."""
    pixels, reasons, _ = _read(pictures, shape, ranges)
    return pixels, reasons


def read_and_measure(
    pictures: Sequence[Picture], shape: Shape
) -> tuple[Array, dict[int, str], Ranges]:
    """As `read_pictures`, with the ranges that suit these pictures. Deep ones are decoded twice."""
    pixels, reasons, deep = _read(pictures, shape, None)
    if not deep:
        return pixels, reasons, {}
    rows, ranges = sorted(deep), measured_ranges(list(deep.values()))
    pixels[rows], failures = read_pictures([pictures[row] for row in rows], shape, ranges)
    reasons |= {rows[at]: reason for at, reason in failures.items()}
    return pixels, dict(sorted(reasons.items())), ranges


def _read(
    pictures: Sequence[Picture], shape: Shape, ranges: Ranges | None
) -> tuple[Array, dict[int, str], dict[int, Extremes]]:
    """Without `ranges`, a deep picture is only measured, and its row is left black."""
    from concurrent.futures import ThreadPoolExecutor

    if shape[2] not in _MODES:
        raise DataError(
            f"Picture files give 1, 3 or 4 channels, but the model takes {shape[2]}. Pass arrays."
        )
    pixels = np.zeros((len(pictures), *shape), np.uint8)
    deep: dict[int, Extremes] = {}

    def read(row: int) -> str | None:
        try:
            with _opened(pictures[row]) as image:
                values = _deep_values(image, is_from_user=image is pictures[row])
                if values is None:
                    pixels[row] = _pixels(image, _orientation(image), shape)
                elif ranges is None:
                    deep[row] = Extremes.of(values)
                else:
                    narrowed = _eight_bit(image, values, ranges)
                    pixels[row] = _pixels(narrowed, _orientation(image), shape)
        except DataError as error:
            return str(error)
        return None

    # Pillow decodes and resizes without the interpreter's lock.
    with _quietly(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        reasons = list(pool.map(read, range(len(pictures))))
    return pixels, {row: reason for row, reason in enumerate(reasons) if reason is not None}, deep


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
    import pillow_heif
    from PIL import Image

    Image.init()
    pillow_heif.register_heif_opener()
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
        raise DataError("it is damaged, or in a format such as JPEG XL; save it as JPEG") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds for a damaged file
        raise DataError(getattr(error, "strerror", None) or f"it is damaged ({error})") from None


def _pixels(image: "Image", orientation: int, shape: Shape) -> Array:
    from PIL.Image import Resampling, Transpose

    height, width, channels = shape
    turn = _TURNS.get(orientation)
    image = _in_mode(_on_white(image), _MODES[channels])
    if turn is not None:
        image = image.transpose(Transpose[turn])
    return np.asarray(image.resize((width, height), Resampling.BILINEAR)).reshape(shape)


def _orientation(image: "Image") -> int:
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:  # viewers show a picture whose EXIF is damaged, as it is stored
        return 1


def _deep_values(image: "Image", *, is_from_user: bool) -> Array | None:
    """Loads the image. A deep one gives [height, width] or [height, width, 3], without alpha."""
    # Loading forgets a file's layout, and the user may have loaded theirs already.
    may_be_deep = is_from_user or _colour_layout(image) is not None
    image.load()
    if image.mode.startswith(("I", "F")):
        return np.asarray(image)
    file = Path(os.fsdecode(getattr(image, "filename", "")))
    if not (may_be_deep and image.format in ("PNG", "TIFF") and file.is_file()):
        return None
    if (low := _low_bytes(file)) is None:
        return None
    if is_from_user:
        with _opened(file) as stored:
            if not np.array_equal(np.asarray(stored), np.asarray(image)):
                return None  # the user has changed it, in 8 bits
    values: Array = np.asarray(image)[..., :3].astype(np.uint16) << 8 | low
    return values


def _colour_layout(image: Any) -> re.Match[str] | None:
    """Which kind of 16-bit colour an unloaded PNG or TIFF file holds, if any."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return None
    arguments = image.tile[0].args
    return _DEEP_COLOUR.fullmatch(arguments if isinstance(arguments, str) else arguments[0])


def _low_bytes(file: Path) -> Array | None:
    """Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low."""
    image: Any
    with _opened(file) as image:
        if (layout := _colour_layout(image)) is None:
            return None
        channels, order = layout.groups()
        is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
        # Grey with alpha has no other order, but its four bytes can be read as they lie.
        mode = "RGBA" if channels == "LA" else f"{channels};16{'L' if is_big_endian else 'B'}"
        image.tile = [
            tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
            for tile in image.tile
        ]
        return np.asarray(image)[..., [1, 1, 1] if channels == "LA" else [0, 1, 2]]


def _eight_bit(image: "Image", values: Array, ranges: Ranges) -> "Image":
    from PIL.Image import fromarray

    # Pillow holds a 16-bit PGM in 32 bits.
    has_16_bits = values.itemsize == 2 or (image.format, image.mode) == ("PPM", "I")
    pixels = as_bytes(values, *range_for(Extremes.of(values), ranges, has_16_bits=has_16_bits))
    if values.ndim == 2 and "transparency" in image.info:
        pixels[values == image.info["transparency"]] = 255
    narrowed = fromarray(pixels)
    if values.ndim == 3 and image.has_transparency_data:
        narrowed.putalpha(_in_mode(image, "RGBA").getchannel("A"))
    return narrowed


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
