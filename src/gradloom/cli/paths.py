"""The paths that a command is given: what they stand for, and a claim on those that it writes."""

import functools
import glob
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from gradloom.errors import UsageError
from gradloom.outputs import FolderKind, Kind, claiming


def expanding_paths(command: Callable[..., None]) -> Callable[..., None]:
    """Windows' shells pass on `~` and `*.txt` as typed, so the command expands them.

    Typer would do so in every argument, and change a prompt or a column's name such as `$$` or `*`.
    """

    @functools.wraps(command)
    def expanding(**values: Any) -> None:
        for name, value in values.items():
            if isinstance(value, Path) or (name == "model" and value):
                values[name] = type(value)(_from_home(str(value)))
        if "data" in values:
            patterns = [values["data"], *(values["more_data"] or ())]
            first, *more = (path for x in patterns for path in _matches(_from_home(x)))
            values |= {"data": first, "more_data": more or None}
        command(**values)

    return expanding


def _from_home(path: str) -> str:
    """A name that only begins with a tilde, such as `~old.csv`, stays as it is."""
    return os.path.expanduser(path) if Path(path).parts[:1] == ("~",) else path


def _matches(pattern: str) -> list[str]:
    """A file's own name wins, so that `sales [1].csv` never stands for `sales 1.csv`."""
    if os.path.lexists(pattern) or not {"*", "?"} & set(pattern):
        return [pattern]
    return sorted(glob.glob(pattern, recursive=True)) or [pattern]


def claim_output(
    path: Path, kind: Kind, flag: str, *inputs: str | Path | None, force: bool
) -> AbstractContextManager[object]:
    """Hold the value of `flag` from the start, rather than find it taken when the work is over.

    Not even `force` lets it replace one of the command's `inputs`.
    """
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
