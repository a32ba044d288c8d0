"""neurex's containers, NRX1 to NRX4: JSON that lists the layers, and their weights."""

import re
import reprlib
from typing import Any, NamedTuple

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.formats.predecessors.chain import MOST_LAYERS
from gradloom.formats.untrusted import parse_json, require_within, unpack, unpack_limit

MOST_JSON_BYTES = 2**28
# "NRX4", then the 4 again as a byte. A file cut off before that byte counts too.
MARK = re.compile(rb"NRX([0-9])(?:[\x00-\x09]|\Z)")


class Contents(NamedTuple):
    version: int
    fields: dict[str, Any]
    weights: list[Array]  # one for each layer that has parameters; flat, or nested as in the file
    biases: list[Array]


def unpack_file(data: bytes) -> Contents:
    mark = MARK.match(data)
    if mark is None or not 1 <= (version := int(mark[1])) <= 4:
        raise DataError(f"it begins with {data[:4]!r}, and only NRX1 to NRX4 are known")
    if len(data) < 9:
        raise DataError("it is cut short")
    if data[4] != version:
        raise DataError(f"it is marked both as version {version} and as version {data[4]}")
    body = memoryview(data)[5:]
    if version < 4:
        fields = _fields(body)
        return Contents(version, fields, _listed(fields, "weights"), _listed(fields, "biases"))
    end = 4 + int.from_bytes(body[:4], "little")
    if end > len(body):
        raise DataError(f"it is cut short: its description alone needs {end + 5:,} bytes")
    fields = _fields(body[4:end])
    return Contents(version, fields, *_packed(fields, body[end:]))


def list_field(fields: dict[str, Any], name: str) -> list[Any]:
    value = fields.get(name)
    if not isinstance(value, list):
        raise DataError(f"its field {name!r} is {reprlib.repr(value)}, not a list")
    require_within(f"the length of its field {name!r}", len(value), MOST_LAYERS)
    return value


def _fields(packed: memoryview) -> dict[str, Any]:
    text = unpack(packed, "zlib", unpack_limit(packed, MOST_JSON_BYTES))
    fields = parse_json(text, "its description")
    if not isinstance(fields, dict):
        raise DataError(f"its description is {reprlib.repr(fields)}, not an object")
    return fields


def _listed(fields: dict[str, Any], name: str) -> list[Array]:
    entries = list_field(fields, name)
    try:
        with np.errstate(over="ignore"):
            arrays = [np.array(entry, np.float32) for entry in entries]
    except (TypeError, ValueError, OverflowError):
        raise DataError(
            f"its {name} are not lists of numbers, or have rows of different lengths"
        ) from None
    # JavaScript writes NaN and infinity as null, which NumPy reads as NaN.
    if not all(np.isfinite(array).all() for array in arrays):
        raise DataError(f"some of its {name} are null or infinite, so its training had diverged")
    return [array for array in arrays if array.size]


def _packed(fields: dict[str, Any], packed: memoryview) -> tuple[list[Array], list[Array]]:
    """One block of float32 holds every weight tensor, and then every bias."""
    of_weights, of_biases = list_field(fields, "weightLengths"), list_field(fields, "biasLengths")
    lengths = of_weights + of_biases
    if not all(type(length) is int and length >= 0 for length in lengths):
        raise DataError(f"the lengths of its tensors are {reprlib.repr(lengths)}")
    declared = 4 * sum(lengths)
    require_within("the declared size of its tensors in bytes", declared, unpack_limit(packed))
    block = unpack(packed, "zlib", declared)
    if len(block) != declared:
        raise DataError(f"its tensors have {len(block):,} bytes, but it declares {declared:,}")
    arrays = np.split(np.frombuffer(block, "<f4"), np.cumsum(lengths, dtype=np.int64))
    count = len(of_weights)
    return [x for x in arrays[:count] if x.size], [x for x in arrays[count:] if x.size]
