"""A checkpoint on disk: a safetensors file. Reading one runs no code from it.

The state is a tree of dicts, lists, tuples, arrays and plain values. Its arrays are the file's
tensors, and the rest is one JSON text, in which every object is one of {"tensor": name},
{"tuple": items} and {"dict": pairs}. docs/reliability.md lists the state's fields.
"""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradloom.dtypes import Array, is_number
from gradloom.errors import DataError, DTypeError, printable
from gradloom.outputs import Kind, writing
from gradloom.outputs.kinds import begins_with
from gradloom.tensors.tensor import Tensor

METADATA_KEY = "gradloom.checkpoint"
FORMAT_VERSION = 1
ROLE = "the checkpoint"  # what messages call it
# The library writes the metadata first, after eight bytes of length.
_OPENING = f'{{"__metadata__":{{"{METADATA_KEY}":'.encode()
CHECKPOINT = Kind(name="checkpoint", is_intact=lambda path: begins_with(path, _OPENING, offset=8))


class Snapshot(NamedTuple):
    """A copy of a state on the host, which shares nothing with it."""

    tree: Any
    arrays: dict[str, Array]

    def state(self) -> Any:
        return _decode(self.tree, self.arrays)

    def checksum(self) -> int:
        checksum = zlib.crc32(json.dumps(self.tree).encode())
        for _, array in sorted(self.arrays.items()):
            checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
        return checksum


def take_snapshot(state: Any) -> Snapshot:
    arrays: dict[str, Array] = {}
    return Snapshot(_encode(state, "", arrays), arrays)


def _encode(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and is_number(value.dtype)):
        name = path[1:] if path[1:] not in arrays else f"{path[1:]}#{len(arrays)}"
        arrays[name] = value.numpy() if isinstance(value, Tensor) else np.array(value, order="C")
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [_encode_pair(key, item, path, arrays) for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{path}/{at}", arrays) for at, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    raise DTypeError(
        "A checkpoint keeps tensors, arrays, numbers and strings, in lists and dicts, but "
        f"{path[1:]} is a {type(value).__name__}. Convert it in state_dict()."
    )


def _encode_pair(key: Any, item: Any, path: str, arrays: dict[str, Array]) -> list[Any]:
    return [_encode(part, f"{path}/{key}", arrays) for part in (key, item)]


def _decode(tree: Any, arrays: Mapping[str, Array]) -> Any:
    match tree:
        case list(items):
            return [_decode(item, arrays) for item in items]
        case {"tuple": list(items)}:
            return tuple(_decode(items, arrays))
        case {"dict": list(pairs)}:
            return dict(_decode(pairs, arrays))
        case dict():
            return arrays[tree["tensor"]]
    return tree


def write(path: Path, snapshot: Snapshot) -> None:
    # It imports safetensors, which a program that keeps no checkpoints need not wait for.
    from gradloom.formats.tensor_file import write_arrays

    fields = {
        "format_version": FORMAT_VERSION,
        "crc32": snapshot.checksum(),
        "state": snapshot.tree,
    }
    with writing(path, CHECKPOINT, role=ROLE) as temporary:
        write_arrays(temporary, snapshot.arrays, {METADATA_KEY: json.dumps(fields)})


def read(path: Path) -> Any:
    import ml_dtypes  # noqa: F401 (safetensors asks NumPy for bfloat16 by name)
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
            if text is None:
                raise DataError(f"{path} is not a checkpoint. Name another file for it.")
            fields = json.loads(text)
            if fields["format_version"] > FORMAT_VERSION:
                raise DataError(
                    f"{path} has a format newer than version {FORMAT_VERSION}, which this "
                    "gradloom reads. Upgrade gradloom."
                )
            snapshot = Snapshot(fields["state"], {x: file.get_tensor(x) for x in file.keys()})  # noqa: SIM118
        if snapshot.checksum() != fields["crc32"]:
            raise ValueError("its checksum is wrong")
        return snapshot.state()
    except DataError:
        raise
    except OSError as error:
        raise DataError(f"Cannot read the checkpoint {path}: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, *MALFORMED) as error:
        raise damaged(path, error) from None


def read_outline(path: Path) -> Any:
    """A run's step and settings, from the header alone. None if the file is unsound."""
    import safetensors

    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            tree = json.loads(file.metadata()[METADATA_KEY])["state"]
            state = _decode(tree, dict.fromkeys(file.keys()))  # type: ignore[arg-type]
        fields = {name: state[name] for name in ("settings", "own_settings")}
        return fields | {"step": int(state["step"])}
    except (OSError, safetensors.SafetensorError, *MALFORMED):
        return None


# What code raises when a state lacks a field, or has one of another kind.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def damaged(path: Path, error: Exception) -> DataError:
    cause = printable(error)
    return DataError(
        f"{path} is damaged, or is not a checkpoint ({cause}). Delete it or name another file, to "
        "start afresh."
    )
