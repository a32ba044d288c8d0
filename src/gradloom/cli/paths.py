"""Claims where a command will write before it starts, rather than when the work is over."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from gradloom.errors import UsageError
from gradloom.outputs import FolderKind, Kind, claiming


def claim_output(
    path: Path, kind: Kind, flag: str, *inputs: str | Path | None, force: bool
) -> AbstractContextManager[object]:
    """Hold the value of `flag`. Not even `force` lets it replace one of the command's `inputs`."""
    if os.path.isdir(path) and not isinstance(kind, FolderKind):
        raise UsageError(f"{flag} {path} is a folder. Name a file.")
    for source in inputs:
        if source is not None and is_same_file(path, source):
            raise UsageError(f"{flag} {path} would overwrite {source}. Name another file.")
    return claiming(path, kind, force=force, role=flag)


def is_same_file(first: str | Path, second: str | Path) -> bool:
    """Whether two paths lead to one file, which need not exist yet."""
    try:
        return os.path.samefile(first, second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)
