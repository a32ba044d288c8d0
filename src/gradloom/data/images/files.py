"""Finds the pictures in a folder, and reads their classes and parts from where they lie."""

import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from gradloom.data.splitting import PART_OF_WORD
from gradloom.errors import DataError

# The files of each class, by the class's name.
Classes: TypeAlias = dict[str, list[Path]]

# The last cannot be decoded, but must be named as skipped rather than passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif"),
    *(".heic", ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm"),
    ".jxl",
}
# How JPEG, PNG, GIF and WebP begin. Browsers save these without a suffix at times.
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def is_picture_file(path: Path) -> bool:
    if path.suffix:
        return path.suffix.lower().rstrip() in _SUFFIXES
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return _SIGNATURE.match(file.read(12)) is not None
    except OSError:
        return False


def has_pictures(folder: Path) -> bool:
    return any(_walk(folder, ()))


def find_pictures(folder: Path) -> list[Path]:
    """Every picture in `folder` and below it, in the order of their names."""
    files = list(_walk(folder, ()))
    if not files:
        raise DataError(
            f"{folder} has no pictures. It needs files such as JPEG, PNG, HEIC, WebP or TIFF."
        )
    return files


def _walk(folder: Path, ancestors: tuple[str, ...]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in ancestors:  # a link that leads back up
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(
            f"Cannot read the folder {folder}: {error.strerror}. Check its path and permissions."
        ) from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            continue
        path = folder / entry.name
        if os.path.isdir(path):
            yield from _walk(path, (*ancestors, real))
        elif is_picture_file(path):
            yield path


@dataclass(frozen=True)
class ClassFolders:
    """A folder's pictures by class. If they have `numbers` instead, all are of one class."""

    folder: Path
    classes: Classes
    numbers: dict[Path, float] | None = None

    @property
    def files(self) -> list[Path]:
        return [file for inside in self.classes.values() for file in inside]


def find_parts(folder: Path, files: list[Path]) -> dict[str, ClassFolders]:
    """The part "train", and "validation" and "test" where they exist. Files may be left over."""
    folder = _unwrapped(folder, files)
    subfolders = _by_subfolder(folder, files)
    parts: dict[str, ClassFolders] = {}
    for name, inside in subfolders.items():
        role = _role(name)
        if role is None:
            continue
        part = _part(_unwrapped(folder / name, inside), inside)
        # Where the pictures lie right in it, "train" is a class, as beside "bus" and "car".
        if 2 * len(part.files) <= len(inside):
            continue
        if parts.setdefault(role, part) is not part:
            raise DataError(
                f"Both {parts[role].folder} and {part.folder} look like the {role} part. Move one "
                "of them away."
            )
    others = [name for name in subfolders if _role(name) is None]
    if "train" in parts:
        if len(parts) == 1 and others:
            raise DataError(
                f"{parts['train'].folder} may be the training part, or a class beside "
                f"{others[0]}. If it is the training part, name it instead of {folder}; if it is "
                "a class, rename it."
            )
        return parts
    if parts and not others:  # nothing but a held-out part, which can still be evaluated
        return {"train": parts.get("test") or parts["validation"]}
    if all(name.lower() in PART_OF_WORD for name in subfolders):
        place = folder / next(iter(subfolders), "")
        raise DataError(
            f"The pictures in {place} have no classes. Put them in a subfolder for each class, "
            f"such as {place / 'cats'} and {place / 'dogs'}, name the folder above, or "
            "give a table of their names with --labels FILE (in Python, labels=)."
        )
    return {"train": _part(folder, files)}


def _role(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    return next((PART_OF_WORD[word] for word in words if word in PART_OF_WORD), None)


def _unwrapped(folder: Path, files: list[Path]) -> Path:
    """Unpacking an archive often leaves a folder that holds one folder, with the classes in it."""
    depth = len(folder.parts)
    names = {file.parts[depth] for file in files}
    if len(names) == 1 and all(len(file.parts) >= depth + 3 for file in files):
        return _unwrapped(folder / names.pop(), files)
    return folder


def _by_subfolder(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    depth = len(folder.parts)
    groups: dict[str, list[Path]] = {}
    for file in files:
        if len(file.parts) > depth + 1:
            groups.setdefault(file.parts[depth], []).append(file)
    return groups


def _part(folder: Path, files: list[Path]) -> ClassFolders:
    classes: Classes = {}
    for name, inside in _by_subfolder(folder, files).items():
        # macOS stores an accent apart from its letter.
        classes.setdefault(unicodedata.normalize("NFC", name).strip() or name, []).extend(inside)
    return ClassFolders(folder, dict(sorted(classes.items())))
