"""NumPy's .npy and .npz files as data. They are mapped into memory, and never unpickled."""

import math
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from gradloom.backends.host import free_host_memory
from gradloom.data.classes import strata_of
from gradloom.data.dataset import Dataset
from gradloom.data.examples import Batch, Rows
from gradloom.data.splitting import PART_OF_WORD, held_out_fraction, stratified_split
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError, printable

# Inputs, and targets or None.
Pair: TypeAlias = tuple[Array, Array | None]

_ROLES = {
    **dict.fromkeys(("x", "input", "feature", "image", "data"), "inputs"),
    **dict.fromkeys(("y", "target", "label", "output"), "targets"),
}
_UNNAMED = {"arr_0": "x", "arr_1": "y"}  # np.savez(path, x, y)
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # ends with the lengths of two fields that follow it


class SomeRows(Rows):
    """Chosen rows of arrays that may be larger than memory, and so cannot be copied apart."""

    def __init__(self, pair: Pair, rows: Array) -> None:
        self.rows = rows.astype(np.int32)
        super().__init__([pair[0]], pair[1])
        self.arrays = (*self.arrays, self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def pick(self, arrays: Sequence[Any], positions: Any) -> Batch:
        *whole, rows = arrays
        return super().pick(whole, rows[positions])


def arrays(
    path: str | os.PathLike[str], targets: str | os.PathLike[str] | None = None, *, seed: int = 0
) -> Dataset:
    """The arrays of an .npz file, or of an .npy file of inputs and one of `targets`, as they are.

    The file's validation or test arrays validate. Without any, some rows are held out.
    """
    parts = read_arrays(Path(path), None if targets is None else Path(targets))
    if "train" not in parts:
        raise DataError(f"{path} has nothing to train on. Add arrays named x_train and y_train.")
    x, y = parts["train"]
    train: Rows
    validation: Rows
    if held_out := parts.get("validation") or parts.get("test"):
        train, validation = Rows([x], y), Rows([held_out[0]], held_out[1])
    else:
        kept, left_out = stratified_split(strata_of(y, len(x)), held_out_fraction(len(x)), seed)
        if len(left_out) == 0:
            raise DataError(f"{path} has one row, which leaves none to validate on. Add more.")
        train, validation = SomeRows((x, y), kept), SomeRows((x, y), left_out)
    description = (
        f"{len(train):,} rows of shape {x.shape[1:]} to train on, and {len(validation):,} for "
        "validation."
    )
    return Dataset(train, validation, None, description)


def read_arrays(path: Path, targets: Path | None = None) -> dict[str, Pair]:
    """Whichever of the parts "train", "validation" and "test" the files have."""
    found = _read(path)
    if targets is not None:
        in_targets = _read(targets)
        if len(found) != 1 or len(in_targets) != 1:
            raise UsageError(
                f"With a file of targets, each file holds one array, but {path} has {len(found)} "
                f"and {targets} has {len(in_targets)}. Give the one file that has both."
            )
        found = {"x": found.popitem()[1], "y": in_targets.popitem()[1]}
    parts: dict[str, Pair] = {}
    for part, names in _sorted_names(path, list(found)).items():
        if "inputs" not in names:
            raise DataError(f"{path} has {names['targets']} but no inputs for it. Add them.")
        x, y = found[names["inputs"]], found.get(names.get("targets", ""))
        if x.ndim == 0 or x.size == 0 or (y is not None and y.shape[:1] != x.shape[:1]):
            shapes = " and ".join(f"{name} {found[name].shape}" for name in names.values())
            raise DataError(
                f"The arrays of {path} need one row for each example along their first axis, but "
                f"their shapes are {shapes}."
            )
        for name in names.values():
            if found[name].dtype.kind not in "biuf":
                raise DataError(
                    f"The array {name} of {path} holds {found[name].dtype}, not numbers. Number "
                    "the classes, as np.unique(y, return_inverse=True) does, or save a table."
                )
        parts[part] = (x, y)
    return parts


def read_named(path: Path, names: Sequence[str]) -> tuple[Array, ...]:
    """The arrays of these names in an .npz file. They have equally many rows."""
    found = _read(path)
    rows = {found[name].shape[:1] if name in found else () for name in names}
    if len(rows) > 1 or () in rows:
        held = ", ".join(f"{name} {array.shape}" for name, array in found.items())
        raise DataError(
            f"The model takes {printable(', '.join(names))}, but {path} has {printable(held)}. "
            "With np.savez, save an array under each name, with one row for each example."
        )
    return tuple(found[name] for name in names)


def _sorted_names(path: Path, names: list[str]) -> dict[str, dict[str, str]]:
    """For each part, the names of its inputs and its targets. Other arrays are ignored."""
    parts: dict[str, dict[str, str]] = {}
    for name in names:
        spelling = _UNNAMED.get(name, name) if len(names) <= 2 else name
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", spelling)
        words = [word.lower().removesuffix("s") for word in words]
        roles = [_ROLES[word] for word in words if word in _ROLES]
        if roles and all(word in _ROLES or word in PART_OF_WORD for word in words):
            part = next((PART_OF_WORD[word] for word in words if word in PART_OF_WORD), "train")
            role = "targets" if "targets" in roles else "inputs"
            if (other := parts.setdefault(part, {}).setdefault(role, name)) != name:
                raise DataError(
                    f"In {path}, both {other} and {name} may be the {role}. Save only one of them."
                )
    if not parts and len(names) == 1:
        return {"train": {"inputs": names[0]}}
    if not parts:
        raise DataError(
            f"{path} has the arrays {names}, which does not say what is what. Name them, as in "
            "np.savez(path, x=inputs, y=targets), or x_train, y_train, x_test and y_test."
        )
    return parts


def _read(path: Path) -> dict[str, Array]:
    import zipfile
    import zlib

    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(b"PK"):
                with zipfile.ZipFile(file) as archive:
                    return {
                        entry.filename.removesuffix(".npy"): _entry(path, file, archive, entry)
                        for entry in archive.infolist()
                        if entry.filename.endswith(".npy")
                    }
            return {"x": _array(path, file, os.fstat(file.fileno()).st_size, start=0)}
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except DataError:
        raise
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"{path} is damaged or not a NumPy file ({error}). Write it with np.save or np.savez."
        ) from None


def _entry(path: Path, file: IO[bytes], archive: Any, entry: Any) -> Array:
    """np.savez stores its arrays as they are, so they can be mapped where they lie."""
    with archive.open(entry) as stream:
        start = None
        if not entry.compress_type:
            file.seek(entry.header_offset)
            lengths = _ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size))
            start = file.tell() + sum(lengths)
        return _array(path, stream, entry.file_size, start)


def _array(path: Path, stream: IO[bytes], size: int, start: int | None) -> Array:
    """The .npy data of `size` bytes in `stream`. `start` is its place in the file, if unpacked."""
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    if is_first_version:
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    byte_count = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or byte_count == 0:
        # Pickled objects stay unread. This stands in, for the message if the array is needed.
        return np.broadcast_to(np.zeros((), dtype), shape)
    if stream.tell() + byte_count > size:
        raise EOFError(f"it is too short for the shape {shape}")
    if start is not None:
        return np.memmap(path, dtype, "r", start + stream.tell(), shape, "F" if is_fortran else "C")
    if byte_count > free_host_memory():
        raise DataError(
            f"{path} unpacks to {byte_count / 1e9:,.1f} GB, more than the free memory. Write it "
            "with np.savez or np.save, whose files need not fit."
        )
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)
