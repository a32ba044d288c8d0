"""Tells an earlier output, unchanged since it was written, from a file that someone would miss.

A name or a mark is no proof, because editors and converters copy those. These are:

- The file proves it by itself, with a checksum that still fits. This proof travels with the file.
- The cache folder has a receipt: an empty file named by the digest of what was written. This
  serves formats with no room for a checksum, such as CSV.
- The new output has the same contents, so that nothing is lost.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gradloom import settings


def file_digest(path: Path) -> str:
    import xxhash  # It is imported late, since a program that writes nothing need not wait.

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def begins_with(path: Path, opening: bytes, offset: int = 0) -> bool:
    with path.open("rb") as file:
        return file.read(offset + len(opening))[offset:] == opening


@dataclass(frozen=True, kw_only=True)
class Kind:
    """One kind of output file."""

    name: str  # As in "it is no ... of gradloom's". Receipts depend on it, so it must not change.
    # Whether the file proves by itself that it is an unchanged output of this kind.
    is_intact: Callable[[Path], bool] = lambda path: False
    # A quick look at whether the file may be one. Only kinds that have this get receipts.
    resembles: Callable[[Path], bool] | None = None
    digest: Callable[[Path], str] = file_digest

    def may_replace(self, old: Path, new: Path | None) -> bool:
        """`new` is None before the work is done, when it may yet turn out equal to `old`."""
        if not old.is_file():
            return False
        if not old.stat().st_size or self.is_intact(old):
            return True
        if self.resembles is None or not self.resembles(old):
            return False
        if new is None or self.has_receipt(old):
            return True
        return new.exists() and self.digest(new) == self.digest(old)

    def has_receipt(self, path: Path) -> bool:
        return os.path.exists(self._receipt(self.digest(path)))

    def leave_receipt(self, path: Path) -> None:
        with suppress(OSError):  # Without a cache, the next run may need --force.
            receipt = self._receipt(self.digest(path))
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()

    def _receipt(self, digest: str) -> Path:
        return settings.cache_folder() / "receipts" / f"{self.name.replace(' ', '-')}-{digest}"


@dataclass(frozen=True, kw_only=True)
class FolderKind(Kind):
    """One kind of output folder. What it inherits applies to each of its files."""

    # A regular expression for the files that a reader of the folder may use. All of those are
    # replaced or removed together. Any others are the user's, and stay even with --force.
    members: str
    index: str  # The file without which no reader opens the folder.
    # Whether a first export may go into a folder that already has files of the user's.
    shares_folder: bool = False
