"""Writes a file so that a crash, a power cut or a full disk leaves the earlier one whole."""

import os
import platform
import re
import secrets
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gradloom.errors import DataError

# A temporary folder's name says which machine and which process writes it.
_PREFIX = f".gradloom-{zlib.crc32(os.fsencode(platform.node())):08x}-"
_TEMPORARY = re.compile(re.escape(_PREFIX) + r"(?P<process>[0-9]{1,9})-[0-9a-f]{16}\.partial")
_PAUSES_WHILE_IN_USE = (0.05, 0.2, 0.5, 1.0, 2.0) if sys.platform == "win32" else ()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write, which takes the place of `path` if the block ends well."""
    target = Path(os.path.realpath(path))  # write through a link, as open() would
    with _folder_beside(target) as folder:
        temporary = folder / "partial"
        temporary.touch()
        # Those of the earlier file, or else what the umask gave the new one.
        permissions = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("r+b") as file:
            _sync(file.fileno())
        temporary.chmod(permissions)
        _rename(temporary, target)
        _sync_folder(target.parent)


@contextmanager
def writing(path: Path, role: str = "") -> Iterator[Path]:
    """`replacing`, with an error that a user can act on. `role` says what the file is."""
    import safetensors  # late, as a program that writes nothing need not wait for it

    with _explained(path, role, safetensors.SafetensorError), replacing(path) as temporary:
        yield temporary


def require_writable(path: Path, role: str = "") -> None:
    """Find out now what `writing` would find after hours of training. It changes nothing."""
    with _explained(path, role), _folder_beside(Path(os.path.realpath(path))) as folder:
        (folder / path.name).write_bytes(b"\0")  # under its own name, which may be too long


@contextmanager
def _explained(path: Path, role: str, *other_errors: type[Exception]) -> Iterator[None]:
    start = f"Cannot write {role} {path}" if role else f"Cannot write {path}"
    if os.path.exists(path) and not os.path.isfile(path):
        raise DataError(f"{start}: it is a folder or a device. Name a file.")
    failures: tuple[type[Exception], ...] = (OSError, *other_errors)
    try:
        yield
    except failures as error:
        raise DataError(
            f"{start}: {getattr(error, 'strerror', None) or error}. Check that its folder exists, "
            "can be written and has room, and that no other program has the file open. An earlier "
            "file there is unchanged."
        ) from None


@contextmanager
def _folder_beside(target: Path) -> Iterator[Path]:
    """A folder, because a writer may make temporary files of its own beside the one it is given."""
    _remove_abandoned(target.parent)
    folder = target.with_name(f"{_PREFIX}{os.getpid()}-{secrets.token_hex(8)}.partial")
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # not every file system has it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while a program has either open, as virus scanners do for a moment."""
    for seconds in _PAUSES_WHILE_IN_USE:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(seconds)
    source.replace(target)


def _sync_folder(folder: Path) -> None:
    """Put the renaming itself on the disk. Windows and some network file systems cannot."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove_abandoned(folder: Path) -> None:
    """A process that is killed while it saves leaves a file as large as the model."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if (match := _TEMPORARY.fullmatch(name)) and not psutil.pid_exists(
                int(match["process"])
            ):
                shutil.rmtree(folder / name)
