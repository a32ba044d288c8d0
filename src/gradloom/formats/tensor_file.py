"""Reads and writes safetensors files one tensor at a time.

The library maps the whole file, which then counts as memory of the process beside the tensors that
were read from it.
"""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from gradloom.dtypes import Array, DType, Shape

# By the names that safetensors gives them.
TYPES = {
    "F32": DType.FLOAT32,
    "BF16": DType.BFLOAT16,
    "F16": DType.FLOAT16,
    "I32": DType.INT32,
    "I8": DType.INT8,
    "U8": DType.UINT8,
    "BOOL": DType.BOOL,
}
_LENGTH_BYTES = 8


class Stored(NamedTuple):
    path: Path
    offset: int
    type: str  # as safetensors names it
    shape: Shape

    def read(self) -> Array:
        count = math.prod(self.shape)
        elements = np.fromfile(self.path, TYPES[self.type].numpy, count, offset=self.offset)
        if elements.size != count:
            raise safetensors.SafetensorError("it became shorter while it was read")
        return elements.reshape(self.shape)


def tensors_in(path: Path) -> dict[str, Stored]:
    """Raises the library's error unless the header is sound and fits the file's size."""
    with safetensors.safe_open(path, framework="numpy"), path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    start = _LENGTH_BYTES + length
    return {
        name: Stored(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
    }


def write_arrays(path: Path, arrays: dict[str, Array], metadata: dict[str, str]) -> None:
    """The library's writer, which reports a full disk as an error of its own, not an OSError."""
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None


class Promised(NamedTuple):
    """A tensor that is made only when its turn comes."""

    type: str
    shape: Shape
    make: Callable[[], Array]


def write_tensors(path: Path, tensors: Mapping[str, Promised], metadata: dict[str, str]) -> None:
    sizes = {name: TYPES[x.type].size for name, x in tensors.items()}
    names = sorted(tensors, key=lambda name: -sizes[name])  # which keeps each one aligned
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        type, shape, _ = tensors[name]
        start, end = end, end + math.prod(shape) * sizes[name]
        header[name] = {"dtype": type, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in names:
            elements = np.ascontiguousarray(tensors[name].make())
            assert (elements.shape, elements.itemsize) == (tensors[name].shape, sizes[name])
            file.write(elements.reshape(-1).view(np.uint8).data)
