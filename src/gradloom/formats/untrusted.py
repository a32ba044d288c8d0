"""Reads bytes, compressed streams and JSON from a stranger's file, within limits.

Errors here give the cause alone, such as "it is cut short"; the caller knows the file and the
remedy. docs/model-files.md and docs/importing.md state the limits.
"""

import bz2
import json
import reprlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from gradloom.errors import DataError

MOST_BYTES = 2**31  # of a file that is read whole, and of what it unpacks to
# Weights hardly compress, so beyond a small size only a bomb or a file of zeros unpacks this far.
BEST_RATIO = 100
BYTES_AT_ANY_RATIO = 2**25
# Each costs Python some 60 bytes, and its text may be three characters.
MOST_JSON_OBJECTS = 4_000_000  # lists, objects and strings
MOST_JSON_VALUES = 30_000_000
DEEPEST_METADATA = 32

_CHUNK_BYTES = 2**20


class PastLimitError(DataError):
    """The file may be sound, but asks for more than a stated limit."""


def require_within(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        shown = f"{amount:,}" if amount < 2**64 else "past counting"
        raise PastLimitError(f"{what} is {shown}, and the limit is {limit:,}")


def read_whole(path: Path) -> bytes:
    require_within("its size in bytes", path.stat().st_size, MOST_BYTES)
    return path.read_bytes()


def unpack_limit(packed: memoryview, most_bytes: int = MOST_BYTES) -> int:
    return min(max(BYTES_AT_ANY_RATIO, BEST_RATIO * len(packed)), most_bytes)


def unpack(packed: memoryview, method: Literal["zlib", "bzip2"], limit: int) -> bytearray:
    """What one whole stream holds. It is measured first, and takes no memory if past `limit`."""
    size = 0
    for chunk in _chunks(packed, method):
        size += len(chunk)
        if size > limit:
            raise PastLimitError(f"it unpacks to more than its limit of {limit:,} bytes")
    unpacked = bytearray()
    for chunk in _chunks(packed, method):
        unpacked += chunk
    return unpacked


def _chunks(packed: memoryview, method: Literal["zlib", "bzip2"]) -> Iterator[bytes]:
    stream = zlib.decompressobj() if method == "zlib" else bz2.BZ2Decompressor()
    position, is_drained = 0, True
    while not stream.eof:
        # zlib hands back the input that it has not used, and bz2 keeps it.
        data: bytes | memoryview = getattr(stream, "unconsumed_tail", b"")
        if is_drained:
            data = packed[position : position + _CHUNK_BYTES]
            position += len(data)
            if not data:
                raise DataError("it is cut short")
        try:
            chunk = stream.decompress(data, _CHUNK_BYTES)
        except (zlib.error, OSError):
            raise DataError(f"its {method} data is corrupt") from None
        is_drained = len(chunk) < _CHUNK_BYTES
        yield chunk
    if stream.unused_data or position < len(packed):
        raise DataError(f"other bytes follow its {method} data")


def parse_json(text: str | bytes | bytearray, what: str) -> Any:
    """Bytes may be in any of Unicode's encodings, with or without a mark."""
    try:
        if not isinstance(text, str):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        require_json_within_limits(text, what)
        return json.loads(text)
    except PastLimitError:
        raise
    except (ValueError, RecursionError):
        raise DataError(f"{what} is not JSON, or is nested too deeply") from None


def require_json_within_limits(text: str, what: str) -> None:
    """Judged by its punctuation, which takes no memory."""
    objects = text.count("[") + text.count("{") + text.count('"') // 2
    require_within(f"the number of lists and strings in {what}", objects, MOST_JSON_OBJECTS)
    require_within(f"the number of values in {what}", text.count(","), MOST_JSON_VALUES)


def require_shallow(metadata: object) -> None:
    """Models are walked and copied by recursion, which JSON alone would let go 1,000 deep."""
    level = [metadata]
    for _ in range(DEEPEST_METADATA + 1):
        level = [
            item
            for value in level
            if isinstance(value, dict | list)
            for item in (value.values() if isinstance(value, dict) else value)
        ]
    if level:
        raise PastLimitError(f"its metadata is nested past the limit of {DEEPEST_METADATA} levels")


def whole_number(what: str, value: object) -> int:
    """A size or a count, from 1 up."""
    if type(value) is not int or value < 1:
        raise DataError(f"{what} is {reprlib.repr(value)}, not a whole number from 1 up")
    require_within(what, value, MOST_BYTES // 4)
    return value
