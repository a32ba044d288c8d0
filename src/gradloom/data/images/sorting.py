"""Copies pictures into a folder for each predicted class."""

import filecmp
import hashlib
import itertools
import os
import re
import shutil
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from gradloom.errors import DataError, UsageError
from gradloom.outputs import FolderKind, claiming, replacing

# What some system refuses in a name or reads as a path, and dots and spaces at either end.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|\A[. ]|[. ]\Z')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|\Z)", re.IGNORECASE)
_LONGEST_NAME = 240  # bytes; file systems allow 255, and a copy may need a number
# Sorting only adds files, so the folder has no members that it would replace.
SORTED_PICTURES = FolderKind(name="place for pictures", members="", index="", shares_folder=True)


def sort_images(
    files: Sequence[str | os.PathLike[str]],
    labels: Sequence[object],
    folder: str | os.PathLike[str],
) -> list[Path | None]:
    """Copy each file to `folder`/label, and return the copies. The label None skips its file.

    Nothing is overwritten: a name that is taken gets a number, unless it holds the same picture
    from an earlier run.
    """
    if len(files) != len(labels):
        raise UsageError(
            f"Each file needs one label, but got {len(files)} files and {len(labels)} labels."
        )
    with claiming(Path(folder), SORTED_PICTURES) as claim, claim.scratch(str(folder)) as scratch:
        return _sort(files, labels, Path(folder), scratch)


def _sort(
    files: Sequence[str | os.PathLike[str]], labels: Sequence[object], folder: Path, scratch: Path
) -> list[Path | None]:
    taken: set[Path] = set()
    targets: dict[str, Path] = {}
    copies: list[Path | None] = []
    for file, label in zip(files, labels, strict=True):
        if label is None:
            copies.append(None)
            continue
        name = _folder_name(str(label))
        target = folder / name
        try:
            if name not in targets:
                targets[name] = _own_folder(folder, name)
            target = targets[name]
            if target.is_symlink():
                raise DataError(f"{target} is a link to somewhere else. Sort into another folder.")
            target.mkdir(parents=True, exist_ok=True)
            copies.append(_copy(Path(file), target, taken, scratch))
        except OSError as error:
            raise DataError(
                f"Cannot copy {file} into {target}: {error.strerror}. Sort into a folder that can "
                "be written and has room. The originals are unchanged."
            ) from None
    return copies


def require_outside(source: Path, folder: Path) -> None:
    """Copies inside the folder that was read would later pass for pictures with known classes."""
    if folder.resolve().is_relative_to(source.resolve()):
        raise UsageError(
            f"Cannot sort into {folder}: it is inside {source}, so the copies would be read again "
            "next time. Name a folder outside it."
        )


def _folder_name(label: str) -> str:
    """The label, with what is unsafe spelt as in a URL, so that two labels stay two folders."""
    name = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", label)
    if not name or _WINDOWS_DEVICE.match(name):
        name = f"_{name}"
    if len(name.encode()) > _LONGEST_NAME:
        name = _with_digest(name)
    try:
        os.fsencode(name)
    except UnicodeEncodeError:  # The locale lacks these letters, so the name is stored as UTF-8.
        return os.fsdecode(name.encode())
    return name


def _with_digest(name: str) -> str:
    return f"{name[:50]}-{hashlib.sha256(name.encode(errors='surrogateescape')).hexdigest()[:8]}"


def _own_folder(folder: Path, name: str) -> Path:
    """On Windows and macOS, the name "a" leads to the folder of the label "A", if that is there."""
    if os.path.lexists(folder / name):
        spellings = {unicodedata.normalize("NFC", other) for other in os.listdir(folder)}
        if unicodedata.normalize("NFC", name) not in spellings:
            return folder / _with_digest(name)
    return folder / name


def _copy(file: Path, folder: Path, taken: set[Path], scratch: Path) -> Path:
    stem = file.stem if len(os.fsencode(file.name)) <= _LONGEST_NAME else file.stem[:50]
    numbered = (f"{stem} ({number}){file.suffix}" for number in itertools.count(2))
    for name in itertools.chain([file.name], numbered):
        copy = folder / name
        if copy not in taken and (_create(file, copy, scratch) or _are_equal(file, copy)):
            break
    taken.add(copy)
    return copy


def _create(file: Path, copy: Path, scratch: Path) -> bool:
    """False if the name is taken. A copy gets its name only once it is whole."""
    if os.path.lexists(copy):
        return False
    with replacing(copy, scratch) as temporary:
        shutil.copyfile(file, temporary)
    return True


def _are_equal(file: Path, copy: Path) -> bool:
    return copy.is_file() and filecmp.cmp(file, copy, shallow=False)
