"""Puts a finished file or folder in its place, so that a crash leaves the old one or the new."""

import ctypes
import os
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_PAUSES_WHILE_IN_USE = (0.05, 0.2, 0.5, 1.0, 2.0) if sys.platform == "win32" else ()
# Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP have the same value.
_RENAME_EXCHANGE = 2
_AT_FDCWD = -100


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """A temporary file to write, which takes the place of `path` if the block ends well.

    It does not wait for the disk, so a reader must check the file, and make it again if need be.
    The temporary file lies in the folder `scratch`, or else beside `path`.
    """
    # A process id would not do as the name, since containers that share a cache may share one.
    temporary = (scratch or path.parent) / f".{secrets.token_hex(16)}.partial"
    try:
        yield temporary
        rename(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def install_file(new: Path, target: Path) -> None:
    """Move `new` to `target`, with the permissions of the file that it replaces."""
    _sync_file(new)
    if target.exists():
        with _replaceable(target):
            shutil.copymode(target, new)
            rename(new, target)
    else:
        rename(new, target)
    _sync_folder(target.parent)


def install_folder(new: Path, target: Path, replaced: Sequence[str], index: str) -> None:
    """Make the files of `new` those of `target`, and move the `replaced` ones beside `new`.

    One rename does that where it can. It cannot if `target` has other files, which must stay, or
    is a mount point or the working directory. Files then move one by one. The `index` file, without
    which no reader opens the folder, leaves first and arrives last, so a mixture never runs.
    """
    names = os.listdir(new)
    for name in names:
        _sync_file(new / name)
    _sync_folder(new)
    if not target.exists():
        rename(new, target)
    elif not (_may_swap(target, replaced) and _swap(new, target)):
        old = new.with_name(f"{new.name}.old")
        old.mkdir()
        moves = [(target / index, old / index)] if index in replaced else []
        for name in sorted({*names, *replaced} - {index}):
            moves += [(target / name, old / name)] if name in replaced else []
            moves += [(new / name, target / name)] if name in names else []
        _move_all([*moves, (new / index, target / index)])
        _sync_folder(target)
    _sync_folder(target.parent)


def _may_swap(target: Path, replaced: Sequence[str]) -> bool:
    return set(os.listdir(target)) == set(replaced) and not target.samefile(os.curdir)


def _swap(new: Path, target: Path) -> bool:
    """Exchange two folders in one step. False where the system or the file system cannot."""
    if sys.platform == "win32":
        return False
    shutil.copymode(target, new)
    libc, first, second = ctypes.CDLL(None), os.fsencode(new), os.fsencode(target)
    if hasattr(libc, "renameat2"):
        return not libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
    return hasattr(libc, "renamex_np") and not libc.renamex_np(first, second, _RENAME_EXCHANGE)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Make every move, or after an error or Ctrl-C undo those that were made."""
    begun: list[tuple[Path, Path]] = []
    try:
        for move in moves:
            begun.append(move)
            rename(*move)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                rename(target, source)
        raise


def rename(source: Path, target: Path) -> None:
    _patiently(lambda: source.replace(target))


def remove(path: Path) -> None:
    _patiently(lambda: path.unlink(missing_ok=True))


def _patiently(change: Callable[[], object]) -> None:
    """Windows refuses while a program has the file open, as virus scanners do for a moment."""
    for seconds in _PAUSES_WHILE_IN_USE:
        try:
            change()
            return
        except PermissionError:
            time.sleep(seconds)
    change()


@contextmanager
def _replaceable(target: Path) -> Iterator[None]:
    """Windows does not rename over a read-only file. Whichever file is there afterwards is one."""
    if sys.platform != "win32" or os.access(target, os.W_OK):
        yield
        return
    target.chmod(stat.S_IWRITE)
    try:
        yield
    finally:
        target.chmod(stat.S_IREAD)


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
        if sys.platform == "darwin":  # Its fsync leaves the data in the drive's own cache.
            import fcntl

            with suppress(OSError):  # Not every file system has this call.
                fcntl.fcntl(file.fileno(), fcntl.F_FULLFSYNC)


def _sync_folder(folder: Path) -> None:
    """Put the renaming itself on the disk. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
