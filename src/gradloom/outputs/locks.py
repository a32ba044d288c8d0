"""Keeps two processes from one output, and clears away what a killed one has left.

While NAME is claimed, `.NAME.gradloom-lock` lies beside it, and while it is being written, a
folder `.NAME.gradloom-XXXX.partial`. The lock is the operating system's, so it ends with its
process, however that dies. A lock file that can be locked is therefore litter, and so are the
folders that are named after it.
"""

import errno
import os
import secrets
import shutil
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = ".gradloom-lock"
_LONGEST_NAME = 200  # In bytes. File systems allow 255, and the endings need some of those.
_NO_LOCKS_HERE = (errno.ENOLCK, errno.EOPNOTSUPP)


class BusyError(Exception):
    """Another process holds the lock."""


def lock_path(target: Path) -> Path:
    name = target.name
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = f"{zlib.crc32(os.fsencode(name)):08x}"
    # Temporary files must be on the file system of the target, where they can be renamed to it.
    if target.is_dir() and (os.path.ismount(target) or not os.access(target.parent, os.W_OK)):
        return target / _LOCK
    return target.with_name(f".{name}{_LOCK}")


@contextmanager
def locked(lock: Path, seconds: float) -> Iterator[None]:
    """Hold `lock`, or raise BusyError once it has been waited for this long."""
    import filelock  # It is imported late, since a program that writes nothing need not wait.

    os.stat(lock.parent)  # The library would create a folder that the user has mistyped.
    held = filelock.FileLock(lock, thread_local=False)
    try:
        held.acquire(seconds)
    except filelock.Timeout:
        raise BusyError from None
    except OSError as error:
        # Some network file systems have no locks, which is no reason to lose a model.
        if error.errno not in _NO_LOCKS_HERE:
            raise
    try:
        if held.is_locked:
            for name in _names_in(lock.parent):
                if name.startswith(_scratch_prefix(lock)) and name.endswith(".partial"):
                    _remove_scratch(lock.with_name(name))
        yield
    finally:
        # The file goes while it is still locked, and the library rejects a lock on a deleted file.
        # Windows cannot delete it yet, and there the library does so on release.
        with suppress(OSError):
            lock.unlink()
        held.release()


@contextmanager
def scratch_folder(lock: Path) -> Iterator[Path]:
    """A folder, because a library may make temporary files beside the one that it writes."""
    folder = lock.with_name(f"{_scratch_prefix(lock)}{secrets.token_hex(8)}.partial")
    try:
        folder.mkdir()
        yield folder
    finally:
        _remove_scratch(folder)


def _remove_scratch(folder: Path) -> None:
    def unlink_read_only(failed: object, path: str, error: object) -> None:
        """Windows deletes no read-only file, such as one that --force has replaced."""
        if sys.platform == "win32" and failed is os.unlink:
            with suppress(OSError):
                os.chmod(path, stat.S_IWRITE)
                os.unlink(path)

    shutil.rmtree(folder, onerror=unlink_read_only)


def remove_abandoned(folder: Path, own_locks: set[Path]) -> None:
    """A process that is killed while it saves leaves a file as large as the model."""
    for name in _names_in(folder):
        if name.endswith(_LOCK) and name.startswith(".") and folder / name not in own_locks:
            with suppress(OSError, BusyError), locked(folder / name, 0):
                pass


def _scratch_prefix(lock: Path) -> str:
    return lock.name.removesuffix("lock")


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
