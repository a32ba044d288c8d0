"""The paths that loading, saving and exporting take."""

import os
from pathlib import Path
from typing import TypeAlias

from gradloom.errors import DTypeError

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"A model file's path is a string or a Path, not {type(path).__name__}.")
    return Path(path)
