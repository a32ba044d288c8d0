"""Folders of IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import os
import re
import struct
import zlib
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gradloom.data.images.pixels import scaled_pixels
from gradloom.dtypes import INT32_MAX, Array
from gradloom.errors import DataError

# float32 images [count, height, width, channels], and int32 labels [count].
LabelledImages: TypeAlias = tuple[Array, Array]

_ELEMENT_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MARK = b"\x1f\x8b"
_BEST_GZIP_RATIO = 1032  # the deflate format cannot compress further
# Real pictures shrink far less, so a larger archive that unpacks further is a bomb.
_LIKELY_GZIP_RATIO = 100
_BYTES_AT_ANY_RATIO = 1 << 28
_MOST_AXES = 4
_MOST_CLASSES = 1 << 16
_CHUNK_BYTES = 1 << 22


def idx(folder: str | os.PathLike[str]) -> tuple[LabelledImages, LabelledImages | None]:
    """The training and test parts of a folder of IDX files. The test part is None if absent."""
    parts = find_parts(Path(folder))
    if "train" not in parts:
        raise DataError(
            f"{folder} has a test part but nothing to train on. Add files named like "
            "train-images-idx3-ubyte and train-labels-idx1-ubyte."
        )
    train = read_part(*parts["train"])
    if "test" not in parts:
        return train, None
    test = read_part(*parts["test"])
    if test[0].shape[1:] != train[0].shape[1:]:
        raise DataError(
            f"The training images in {folder} have shape {train[0].shape[1:]}, but the test images "
            f"have {test[0].shape[1:]}. Keep each data set in a folder of its own."
        )
    return train, test


def find_parts(folder: Path) -> dict[str, tuple[Path, Path]]:
    """The files of images and of labels, for "train", "test" or both."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}. Name a folder.") from None
    found: dict[str, dict[str, Path]] = {}
    for path in paths:
        name = _plain_name(path)
        role = "labels" if "label" in name else "images" if "image" in name else None
        if role and re.search(r"(idx\d?|ubyte)$", name) and not path.name.startswith("."):
            part = "test" if re.search(r"(?<![a-z])(t10k|test)", name) else "train"
            first = found.setdefault(part, {}).setdefault(role, path)
            if _plain_name(first) != name:  # a file beside its own archive is no conflict
                raise DataError(
                    f"{folder} has two files of {part} {role}, {first.name} and {path.name}. "
                    "Keep each data set in a folder of its own."
                )
    if not found:
        raise DataError(
            f"{folder} has no IDX files. It needs files named like train-images-idx3-ubyte and "
            "train-labels-idx1-ubyte, gzipped or not."
        )
    for files in found.values():
        for missing in {"images", "labels"} - set(files):
            (present,) = files.values()
            raise DataError(f"{present} has no file of {missing} beside it. Add that file.")
    return {part: (files["images"], files["labels"]) for part, files in found.items()}


def _plain_name(path: Path) -> str:
    return re.sub(r"[._ ]", "-", path.name.lower().removesuffix(".gz"))


def read_part(images_path: Path, labels_path: Path) -> LabelledImages:
    images, labels = read_array(images_path), read_array(labels_path)
    are_bytes = images.dtype == np.uint8
    if images.ndim < 3 or images.size == 0 or not (are_bytes or images.dtype.kind == "f"):
        raise DataError(
            f"{images_path} should hold bytes or floats of shape [count, height, width], with or "
            f"without channels last, but holds {images.dtype.name} of shape {images.shape}."
        )
    if labels.shape != images.shape[:1] or labels.dtype.kind == "f":
        raise DataError(
            f"{labels_path} should hold one integer for each of the {len(images)} images in "
            f"{images_path.name}, but holds {labels.dtype.name} of shape {labels.shape}."
        )
    if labels.min() < 0 or int(labels.max()) >= _MOST_CLASSES:
        raise DataError(
            f"Labels run from 0 to at most {_MOST_CLASSES - 1}, but those in {labels_path} run "
            f"from {labels.min()} to {labels.max()}. Number the classes from 0."
        )
    images = scaled_pixels(images) if are_bytes else images.astype(np.float32)
    return images if images.ndim == 4 else images[..., None], labels.astype(np.int32)


def read_array(path: Path) -> Array:
    """The array in an IDX file. Browsers unpack archives but keep the name, so content decides."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if not file.peek(2).startswith(_GZIP_MARK):
                return _parse(path, file, size, size)
            with gzip.GzipFile(fileobj=file) as unpacked:
                return _parse(path, unpacked, size, size * _BEST_GZIP_RATIO)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise DataError(f"{path} is cut short or damaged. Fetch it again.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(path: Path, stream: io.BufferedIOBase, size: int, most_bytes: int) -> Array:
    # Two zeros, the element type, the number of axes; then each axis's length, big-endian.
    mark = stream.read(4)
    is_idx = len(mark) == 4 and mark[:2] == b"\0\0" and mark[2] in _ELEMENT_TYPES
    if not (is_idx and 1 <= mark[3] <= _MOST_AXES):
        raise DataError(f"{path} is not an IDX file: it begins with {mark!r}. Fetch it again.")
    dtype = np.dtype(_ELEMENT_TYPES[mark[2]])
    shape = struct.unpack(f">{mark[3]}I", _read_exactly(stream, 4 * mark[3]))
    if math.prod(max(length, 1) for length in shape) > INT32_MAX:
        raise DataError(
            f"{path} declares the shape {shape}, past the limit of {INT32_MAX:,} values. "
            "It is damaged, or must be split."
        )
    declared = math.prod(shape) * dtype.itemsize
    if declared > most_bytes:
        raise EOFError
    if declared > (limit := max(size * _LIKELY_GZIP_RATIO, _BYTES_AT_ANY_RATIO)):
        raise DataError(
            f"{path} would unpack to {declared:,} bytes, past the limit of {limit:,} for an "
            "archive of its size. If you trust it, unpack it with gunzip first."
        )
    values = _read_exactly(stream, declared)
    if stream.read(1):  # reading to the end also checks an archive's checksum
        raise DataError(f"{path} holds more than its declared shape {shape}. Fetch it again.")
    return np.frombuffer(values, dtype).reshape(shape)


def _read_exactly(stream: io.BufferedIOBase, count: int) -> bytearray:
    """Memory grows with what the file really holds, not with what it declares."""
    received = bytearray()
    while len(received) < count:
        chunk = stream.read(min(count - len(received), _CHUNK_BYTES))
        if not chunk:
            raise EOFError
        received += chunk
    return received
