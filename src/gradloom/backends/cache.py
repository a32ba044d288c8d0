"""Compiled kernels on disk. A damaged entry is rebuilt, and a read-only folder is no error."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from gradloom import settings

_CHECKSUM_BYTES = 32


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()


def read_entry(kind: str, key: str) -> bytes | None:
    try:
        entry = (settings.cache_folder() / kind / key).read_bytes()
    except OSError:
        return None
    checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return contents if hashlib.sha256(contents).digest() == checksum else None


def write_entry(kind: str, key: str, contents: bytes) -> None:
    """Other processes see the whole entry or none of it."""
    folder = settings.cache_folder() / kind
    partial = Path(folder, f"{key}.{os.getpid()}.{threading.get_ident()}")
    try:
        # Entries are machine code that we will run, so nobody else may write here.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(hashlib.sha256(contents).digest() + contents)
        partial.replace(folder / key)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def cached_kernel(source: str, target: str, build: Callable[[], bytes]) -> bytes:
    """What `build` makes of `source`. `target` names everything else that the result depends on."""
    key = digest(target, source)
    binary = read_entry("kernels", key)
    if binary is None:
        binary = build()
        write_entry("kernels", key, binary)
    return binary
