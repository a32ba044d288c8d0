"""What a model file says beside its tensors: one JSON text under one safetensors metadata key.

One key, because safetensors writes several in a random order, and equal models should give equal
bytes. docs/model-files.md describes the fields.
"""

import json
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from gradloom.data.preprocessing import holds_only
from gradloom.errors import DataError
from gradloom.formats.untrusted import (
    parse_json,
    require_json_within_limits,
    require_shallow,
    require_within,
)

METADATA_KEY = "gradloom"
FORMAT_VERSION = 1
# Room for a tokenizer of 300,000 tokens and their merges. Escaped once more by safetensors, the
# text can double, and must stay under that format's 100 MB.
LONGEST_HEADER = 45_000_000  # characters


class NewerFormatError(DataError):
    """The file is sound, but this version cannot read it."""


class Header(NamedTuple):
    architecture: dict[str, Any]
    ties: dict[str, str]  # from each further name of a tensor to the name it is stored under
    frozen: list[str]
    preprocessing: dict[str, Any] | None
    frozen_statistics: Sequence[str] = ()  # the BatchNorm layers that keep theirs in train mode
    metadata: Any = None
    inputs: Any = None  # See trained_inputs.py.
    checksum: str | None = None  # It must stay the last field; see checksum.py.

    def to_text(self) -> str:
        # Fields with a default are notes, which are written only if they say something.
        fields = {
            name: value
            for name, value in self._asdict().items()
            if name not in self._field_defaults or value != self._field_defaults[name]
        }
        text = json.dumps({"format_version": FORMAT_VERSION, **fields})
        try:
            _require_short(text)
            require_json_within_limits(text, "its description")
        except DataError as error:
            raise DataError(
                f"This model does not fit a model file: {error}. Use smaller preprocessing or "
                "metadata, or store it elsewhere."
            ) from None
        return text


def _require_short(text: str) -> None:
    require_within("the length of its description", len(text), LONGEST_HEADER)


def parse_header(text: str, stored_names: Collection[str]) -> Header:
    """Raises DataError with the cause alone; the caller knows the file and the remedy."""
    _require_short(text)
    fields = parse_json(text, "its description")
    version = fields.get("format_version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise DataError(f"its format version is {reprlib.repr(version)}")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"has format version {reprlib.repr(version)}, and this gradloom reads up to version "
            f"{FORMAT_VERSION}"
        )
    # Other fields are notes, which later versions may add without a new format version.
    match fields:
        case {
            "architecture": dict(architecture),
            "ties": dict(ties),
            "frozen": list(frozen),
            "preprocessing": dict() | None as preprocessing,
        }:
            header = Header(architecture, ties, frozen, preprocessing)
        case _:
            raise DataError(f"its description needs the fields {', '.join(Header._fields[:4])}")
    header = header._replace(
        **{name: fields[name] for name in Header._field_defaults if name in fields}
    )
    require_shallow(header.metadata)
    if not holds_only(header.frozen_statistics, str):
        raise DataError(f"its frozen statistics are {reprlib.repr(header.frozen_statistics)}")
    if not (header.checksum is None or (isinstance(header.checksum, str) and header.checksum)):
        raise DataError(f"its checksum is {reprlib.repr(header.checksum)}")
    for name in [*header.ties.values(), *header.frozen]:
        if not isinstance(name, str) or name not in stored_names:
            raise DataError(f"it refers to a tensor {reprlib.repr(name)} that it does not hold")
    if twice := [name for name in header.ties if name in stored_names]:
        raise DataError(f"the tensor {reprlib.repr(twice[0])} is both stored and tied")
    return header
