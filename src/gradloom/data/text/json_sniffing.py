"""Recognises JSON by its start, so that records are never learnt as prose."""

import re
from pathlib import Path

SUFFIXES = (".json", ".jsonl", ".ndjson")

_START_BYTES = 1 << 16
# An object with its first field, perhaps in arrays or a Markdown code fence.
_OPENING = re.compile(r'\s*(?:```\w*\s*)?(?:\[\s*)*\{\s*"[^"\n]*"\s*:\s*[-\d"\[{tfn]')


def is_json(path: Path, start: str) -> bool:
    return path.suffix.lower() in SUFFIXES or _OPENING.match(start) is not None


def ascii_start(path: Path) -> str:
    """The first ASCII characters, in any encoding. Empty for a pipe, which reading would drain."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            return file.read(_START_BYTES).decode("ascii", "ignore").replace("\0", "")
    except OSError:
        return ""  # the file's reader names the cause
