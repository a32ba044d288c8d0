"""Tells whose file a path is, and words what its reader found wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradloom.errors import DataError, GradloomError, UsageError
from gradloom.formats.predecessors import intricate, neurex, tensorloop
from gradloom.formats.predecessors.tensorloop_folder import NeedsHintError
from gradloom.formats.untrusted import PastLimitError, read_whole
from gradloom.nn import Module

_FILE_READERS = {"neurex": neurex, "intricate": intricate}


def library_of(path: Path) -> str | None:
    """The predecessor that wrote `path`, judged by content and not by name."""
    if path.is_dir():
        return "tensorloop"
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(16)
    return next((name for name, reader in _FILE_READERS.items() if reader.is_mark(start)), None)


def import_model(path: Path, library: str, hints: tensorloop.Hints) -> Module:
    with _explained(path, library):
        if library == "tensorloop":
            return tensorloop.read(path, hints)
        model: Module = _FILE_READERS[library].read(read_whole(path))
        return model


@contextmanager
def _explained(path: Path, library: str) -> Iterator[None]:
    start = f"Cannot import {path} from {library}"
    try:
        yield
    except NeedsHintError as error:
        raise UsageError(f"{start}: {error}") from None
    except PastLimitError as error:
        raise DataError(f"{start}: {error}. It is damaged, or too large to import.") from None
    except GradloomError as error:
        raise DataError(
            f"{start}: {str(error).rstrip('.')}. Copy it again, or save it again with {library}."
        ) from None
