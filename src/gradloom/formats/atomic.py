"""Writes a file so that a crash or a full disk leaves the earlier one whole."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file to write, which takes the place of `path` if the block ends well."""
    target = Path(os.path.realpath(path))  # write through a link, as open() would
    temporary = target.with_name(f".gradloom-{secrets.token_hex(8)}.partial")
    temporary.touch(exist_ok=False)
    try:
        # Those of the earlier file, or else what the umask gave the new one.
        permissions = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(permissions)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
