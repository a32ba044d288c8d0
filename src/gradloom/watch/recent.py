"""Where the finished pages of runs without a report are kept: the latest few, in the cache."""

import contextlib
import secrets
import time
from pathlib import Path

from gradloom import settings

_MOST_PAGES = 20


def new_path() -> Path:
    """The random part keeps apart the runs that end in the same second."""
    return _folder() / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.html"


def make_room_for(path: Path) -> None:
    """Make the folder, which only its owner may read as pages hold data, and drop the oldest."""
    _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    others = set(_folder().glob("run-????????-??????-??????.html")) - {path}
    for page in sorted(others, reverse=True)[_MOST_PAGES - 1 :]:
        with contextlib.suppress(OSError):  # another run may be removing it too
            page.unlink()


def _folder() -> Path:
    return settings.cache_folder().absolute() / "runs"
