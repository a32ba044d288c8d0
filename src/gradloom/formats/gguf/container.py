"""The header of a stranger's GGUF file: its settings, and where its tensors lie.

The `gguf` package's reader trusts every count in the file, and makes several NumPy arrays for each
token of the vocabulary. This one checks each count against the bytes that remain.
"""

import math
import mmap
import re
import reprlib
import struct
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError
from gradloom.formats.huggingface.configs import UnsupportedError
from gradloom.formats.untrusted import require_within
from gradloom.outputs.kinds import begins_with

# A value is a number, a bool, a string, a list of strings, or an array of numbers.
Settings: TypeAlias = dict[str, Any]

MOST_HEADER_BYTES = 200_000_000
MOST_STRINGS = 4_000_000
MOST_ENTRIES = 100_000  # settings, and tensors

_MAGIC = b"GGUF"
# By the number of a value's type, its code in the `struct` module. "s" is a string, "a" an array.
_VALUE_CODES = dict(enumerate("BbHhIif?saQqd"))
_USUAL_ALIGNMENT = 32
_MOST_AXES = 4
_FIRST_SHARD = re.compile(r"(.*)-00001-of-(\d{5})\.gguf", re.DOTALL)


class Stored(NamedTuple):
    path: Path
    offset: int
    type: str  # as ggml names it, such as "Q4_K"
    shape: Shape
    row_bytes: int

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def read(self) -> Array:
        """The bytes of each row, [rows, row_bytes]. A vector is one row."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        if data.size != self.size:
            raise DataError("it became shorter while it was read")
        return data.reshape(-1, self.row_bytes)


def is_gguf(path: Path) -> bool:
    """By its content, since Ollama keeps its files under their digests."""
    return path.is_file() and begins_with(path, _MAGIC)


def read_header(path: Path) -> tuple[Settings, dict[str, Stored]]:
    """Of one file, or of the first shard of a split model together with the rest."""
    if not is_gguf(path):
        raise DataError("it does not begin as a GGUF file does")
    settings, tensors = _read_one(path)
    count = settings.get("split.count")
    if type(count) is not int or count < 2:
        return settings, tensors
    named = _FIRST_SHARD.fullmatch(path.name)
    if named is None or int(named[2]) != count:
        raise DataError(
            f"it is one of {count} shards, and only the first can be opened, under a name that "
            f"ends in -00001-of-{count:05}.gguf"
        )
    for number in range(2, count + 1):
        shard = path.with_name(f"{named[1]}-{number:05}-of-{count:05}.gguf")
        if not is_gguf(shard):
            raise DataError(f"its shard {shard.name} is missing")
        tensors |= _read_one(shard)[1]
        require_within("its number of tensors", len(tensors), MOST_ENTRIES)
    return settings, tensors


def _read_one(path: Path) -> tuple[Settings, dict[str, Stored]]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        cursor = _Cursor(data)
        cursor.take(len(_MAGIC))
        if (version := cursor.number("I")) not in (2, 3):
            is_swapped = version % 2**16 == 0
            raise UnsupportedError("it is big-endian" if is_swapped else f"it is GGUF {version}")
        tensor_count, setting_count = cursor.number("Q"), cursor.number("Q")
        require_within("its number of tensors", tensor_count, MOST_ENTRIES)
        require_within("its number of settings", setting_count, MOST_ENTRIES)
        settings = {cursor.string(): cursor.value() for _ in range(setting_count)}
        tensors = dict(_tensor(cursor, path) for _ in range(tensor_count))
        if (len(settings), len(tensors)) != (setting_count, tensor_count):
            raise DataError("two of its settings or tensors have one name")
        alignment = settings.get("general.alignment", _USUAL_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise DataError(f"its alignment is {reprlib.repr(alignment)}")
        start = end = -(-cursor.position // alignment) * alignment
        # Tensors that shared their bytes would let a small file ask for any amount of memory.
        for name, stored in sorted(tensors.items(), key=lambda item: item[1].offset):
            if start + stored.offset < end:
                raise DataError(f"its tensor {reprlib.repr(name)} overlaps another")
            tensors[name] = stored._replace(offset=start + stored.offset)
            end = start + stored.offset + stored.size
        if tensors and end > len(data):
            raise DataError("it is cut short")
    return settings, tensors


def _tensor(cursor: "_Cursor", path: Path) -> tuple[str, Stored]:
    from gguf import GGML_QUANT_SIZES

    name, axes = cursor.string(), cursor.number("I")
    if not 1 <= axes <= _MOST_AXES:
        raise DataError(f"its tensor {reprlib.repr(name)} has {axes} axes")
    shape = tuple(cursor.number("Q") for _ in range(axes))[::-1]  # ggml lists the last axis first
    number, offset = cursor.number("I"), cursor.number("Q")
    kind = next((kind for kind in GGML_QUANT_SIZES if kind == number), None)
    if kind is None:
        raise UnsupportedError(f"its tensor {reprlib.repr(name)} has the type number {number}")
    weights_in_block, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % weights_in_block:
        raise DataError(f"its {kind.name} tensor {reprlib.repr(name)} has the shape {shape}")
    return name, Stored(path, offset, kind.name, shape, shape[-1] // weights_in_block * block_bytes)


class _Cursor:
    """Reads little-endian values one after another."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.position, self._strings = data, 0, 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self._data):
            raise DataError("it is cut short")
        require_within("the size of its header", self.position, MOST_HEADER_BYTES)
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode("utf-8", "replace")

    def value(self) -> Any:
        code = self._code()
        if code != "a":
            return self.string() if code == "s" else self.number(code)
        code, count = self._code(), self.number("Q")
        if code == "a":
            raise UnsupportedError("it has an array of arrays")
        if code != "s":
            dtype = np.dtype(f"<{code}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        self._strings += count
        require_within("the number of strings in its header", self._strings, MOST_STRINGS)
        return [self.string() for _ in range(count)]

    def _code(self) -> str:
        if (number := self.number("I")) not in _VALUE_CODES:
            raise DataError(f"it has a value of the unknown type {number}")
        return _VALUE_CODES[number]


def setting(settings: Settings, key: str, kind: type, default: Any = ...) -> Any:
    """The value of `key`, which must have this type. Without a default, it must be there."""
    if key not in settings:
        if default is ...:
            raise DataError(f"it lacks the setting {key}")
        return default
    value = settings[key]
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise DataError(f"its {key} is {reprlib.repr(value)}, which is no {kind.__name__}")
    if kind is not float:
        return value
    if not abs(value) <= np.finfo(np.float32).max.item():
        raise DataError(f"its {key} is {value}")
    return float(str(np.float32(value)))  # the shortest decimal, so that 1e-5 comes back as 1e-5
