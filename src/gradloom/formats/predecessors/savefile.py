"""The container of Rust's `savefile` crate, version 0.10: a schema, and then the data."""

import struct
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.errors import DataError
from gradloom.formats.untrusted import PastLimitError, require_within, unpack, unpack_limit

MARK = b"savefile\0"
DEEPEST_SCHEMA = 32
LARGEST_SCHEMA = 10_000  # types
MOST_VALUES = 2_000_000  # a list of floats counts as one

_HEADER = struct.Struct("<9sHIB")  # the mark, the crate's version, the user's, the compression
# By their numbers in a schema, as the codes of the `struct` module. 13 is a 32-bit check value.
_PRIMITIVES = dict(enumerate("bBhHiIqQsfd?I", 1))
STRING, FLOAT, SIZE = "s", "f", "Q"


class Struct(NamedTuple):
    """Read as a dict."""

    fields: dict[str, "Schema"]


class Enum(NamedTuple):
    """Read as (the variant's name, its fields)."""

    variants: dict[int, tuple[str, Struct]]


class Sequence(NamedTuple):
    """Read as a list; floats as an array. Its count is in the data, unless the schema fixes it."""

    item: "Schema"
    fixed_count: int | None = None


class Option(NamedTuple):
    item: "Schema"


Schema: TypeAlias = Struct | Enum | Sequence | Option | str


def read(data: bytes, assumed: Schema) -> Any:
    """The value in a file. `assumed` is for a file that was saved without its schema."""
    if len(data) < _HEADER.size:
        raise DataError("it is cut short")
    _, version, _, compression = _HEADER.unpack_from(data)
    if version != 0 or compression > 1:
        raise DataError(
            f"it has container version {version} and compression {compression}, and only version "
            "0, plain or with bzip2, is known"
        )
    body = memoryview(data)[_HEADER.size :]
    cursor = _Cursor(memoryview(unpack(body, "bzip2", unpack_limit(body))) if compression else body)
    value = cursor.value(cursor.schema() if cursor.is_at_schema() else assumed)
    if cursor.rest:
        raise DataError(f"{len(cursor.rest):,} other bytes follow its model")
    return value


class _Cursor:
    def __init__(self, data: memoryview) -> None:
        self.rest = data
        self._types = 0
        # A schema can describe values that take no bytes, so the data's end alone stops nothing.
        self._values_left = min(len(data) + LARGEST_SCHEMA, MOST_VALUES)

    def is_at_schema(self) -> bool:
        """No flag says so. A schema starts with a struct's tag and name; data with a count."""
        return bytes(self.rest[:1]) == b"\1" and 0 < int.from_bytes(self.rest[1:9], "little") < 256

    def _take(self, count: int) -> memoryview:
        if count > len(self.rest):
            raise DataError(f"it is cut short: it declares {count:,} bytes more, and ends before")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def _primitive(self, code: str) -> Any:
        if code == STRING:
            return str(self._take(self._primitive(SIZE)), "utf-8", "replace")
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def schema(self, depth: int = 0) -> Schema:
        self._count_type()
        require_within("the depth of its schema", depth, DEEPEST_SCHEMA)
        match tag := self._primitive("B"):
            case 1:
                self._primitive(STRING)  # the type's name
                return self._fields(depth)
            case 2:
                self._primitive(STRING)
                variants = {}
                for _ in range(self._primitive(SIZE)):
                    self._count_type()
                    name, number = self._primitive(STRING), self._primitive("B")
                    variants[number] = (name, self._fields(depth))
                return Enum(variants)
            case 3 if (number := self._primitive("B")) in _PRIMITIVES:
                return _PRIMITIVES[number]
            case 4:
                return Sequence(self.schema(depth + 1))
            case 5 | 6:  # undefined, and of size zero
                return Struct({})
            case 7:
                return Option(self.schema(depth + 1))
            case 8:
                count = self._primitive(SIZE)
                return Sequence(self.schema(depth + 1), count)
        raise DataError(f"its schema has an unknown type, with the tag {tag}")

    def _count_type(self) -> None:
        self._types += 1
        require_within("the number of types in its schema", self._types, LARGEST_SCHEMA)

    def _fields(self, depth: int) -> Struct:
        count = self._primitive(SIZE)
        return Struct({self._primitive(STRING): self.schema(depth + 1) for _ in range(count)})

    def value(self, schema: Schema) -> Any:
        self._require_room(1)
        self._values_left -= 1
        match schema:
            case Struct(fields):
                return {name: self.value(field) for name, field in fields.items()}
            case Enum(variants):
                if (number := self._primitive("B")) not in variants:
                    raise DataError(f"it has a variant {number} that its schema does not list")
                name, variant = variants[number]
                return name, self.value(variant)
            case Sequence(item, fixed_count):
                count = self._primitive(SIZE) if fixed_count is None else fixed_count
                if item == FLOAT:
                    return np.frombuffer(self._take(4 * count), "<f4")
                self._require_room(count)
                return [self.value(item) for _ in range(count)]
            case Option(item):
                return self.value(item) if self._primitive("?") else None
        return self._primitive(schema)

    def _require_room(self, count: int) -> None:
        if count > self._values_left:
            raise PastLimitError(
                f"it declares more items than it has bytes, or than the limit of {MOST_VALUES:,}"
            )
