"""A report on disk. Its last line is a checksum, by which a later run knows it to be unedited."""

import hashlib
from pathlib import Path

from gradloom.formats.web import first_release
from gradloom.outputs import Kind, writing
from gradloom.outputs.kinds import begins_with


def write_report(path: Path, page: bytes, *, force: bool = False) -> None:
    with writing(path, REPORT, force=force, role="the report") as temporary:
        temporary.write_bytes(page + _last_line(page))


def _last_line(page: bytes) -> bytes:
    return f"<!-- gradloom report, SHA-256 {hashlib.sha256(page).hexdigest()} -->\n".encode()


def _is_unchanged(path: Path) -> bool:
    if not begins_with(path, b"<!doctype html>"):
        return False
    contents, length = path.read_bytes(), len(_last_line(b""))
    return contents[-length:] == _last_line(contents[:-length]) or first_release.is_report(path)


REPORT = Kind(name="report", is_intact=_is_unchanged)
