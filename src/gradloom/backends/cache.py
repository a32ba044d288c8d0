"""Compiled kernels on disk. A damaged entry is rebuilt, and a read-only folder is no error."""

import contextlib
import hashlib
import os
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from gradloom import settings
from gradloom.outputs import replacing

Loaded = TypeVar("Loaded")

MOST_BYTES = 512 * 2**20
_CHECKSUM_BYTES = 32
_DISK_BLOCK = 4096
# Listing a full folder takes a while, so it happens about this often.
_BYTES_BETWEEN_TRIMS = MOST_BYTES // 64
_chance = random.Random()  # of its own, to leave a program's seeded draws alone


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def _own_folder(kind: str) -> Path | None:
    """Entries are machine code that we will run, so a folder that others can write is not used."""
    folder = settings.cache_folder() / kind
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    if sys.platform != "win32" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return folder


def read_entry(kind: str, key: str) -> bytes | None:
    if (folder := _own_folder(kind)) is None:
        return None
    try:
        entry = (folder / key).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(folder / key)  # what is in use is the last to be trimmed
    checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return contents if hashlib.sha256(contents).digest() == checksum else None


def write_entry(kind: str, key: str, contents: bytes) -> None:
    """Other processes see the whole entry or none of it."""
    if (folder := _own_folder(kind)) is None:
        return
    with contextlib.suppress(OSError), replacing(folder / key) as temporary:
        temporary.write_bytes(hashlib.sha256(contents).digest() + contents)
    # By chance rather than by count, so that it also happens among many short processes.
    if _chance.random() * _BYTES_BETWEEN_TRIMS < max(len(contents), _DISK_BLOCK):
        _trim(folder)


def _trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, until the rest are within the limit."""
    entries = []
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):  # another process may be trimming too
                status = path.stat()
                entries.append((status.st_mtime, max(status.st_size, _DISK_BLOCK), path))
    room = MOST_BYTES
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def cached_kernels(
    sources: Sequence[str],
    target: str,
    build: Callable[[list[str]], dict[str, bytes]],
    load: Callable[[list[bytes]], Loaded],
    rejections: tuple[type[Exception], ...] = (),
) -> Loaded:
    """`build` gets the sources that are new, and `load` a binary for each of the sources.

    `target` names all else that a binary depends on. An updated driver may still reject one that
    was kept, so if `load` raises one of the `rejections`, all are built again.
    """

    def completed(binaries: dict[str, bytes]) -> list[bytes]:
        if missing := [source for source in dict.fromkeys(sources) if source not in binaries]:
            for source, binary in build(missing).items():
                write_entry("kernels", digest(target, source), binary)
                binaries[source] = binary
        return [binaries[source] for source in sources]

    kept = {x: entry for x in sources if (entry := read_entry("kernels", digest(target, x)))}
    try:
        return load(completed(kept))
    except rejections:
        return load(completed({}))
