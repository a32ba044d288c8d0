"""Checks where a command will write before it starts, rather than when the work is over."""

import os
from pathlib import Path

from gradloom.errors import UsageError
from gradloom.formats import atomic
from gradloom.formats.model_file import begins_as_model_file


def require_writable(path: Path, flag: str, *inputs: str | Path | None) -> None:
    """Refuse the value of `flag` if it is no file to write, or is one of `inputs`."""
    if os.path.isdir(path):
        raise UsageError(f"{flag} {path} is a folder. Name a file.")
    for source in inputs:
        if source is not None and is_same_file(path, source):
            raise UsageError(f"{flag} {path} would overwrite {source}. Name another file.")
    atomic.require_writable(path, flag)
    # Replacing it would work, but whoever made the file read-only wants to keep it.
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise UsageError(f"Cannot write {flag} {path}: it is read-only. Name another file.")


def require_no_data_lost(path: Path, flag: str) -> None:
    """A model may replace a model file of ours, but no other file, such as published weights."""
    if path.is_file() and path.stat().st_size and not begins_as_model_file(path):
        raise UsageError(
            f"{flag} would overwrite {path}, which is no model file of gradloom's. Name another "
            "file, or delete that one."
        )


def is_same_file(first: str | Path, second: str | Path) -> bool:
    """Whether two paths lead to one file, which need not exist yet."""
    try:
        return os.path.samefile(first, second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)
