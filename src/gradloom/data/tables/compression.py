"""Unpacks a compressed table, up to a limit, so that a small file cannot fill the memory."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from gradloom.errors import DataError

_ALWAYS_ALLOWED = 256 * 10**6  # bytes
_MOST_GROWTH = 100
_BYTES_AT_ONCE = 1 << 20
_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")


def inner_suffix(path: Path) -> str:
    """`.csv` for both `Sales.CSV` and `sales.csv.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path).suffix.lower()


def unpacked_limit(packed_bytes: int) -> int:
    """How many bytes a file of this size may become."""
    return max(_ALWAYS_ALLOWED, _MOST_GROWTH * packed_bytes)


def unpacked(path: Path, content: bytes) -> bytes:
    """What a gzip, bzip2, xz or zip file holds. Any other content comes back as it is."""
    opener: Callable[[io.BytesIO], Any]
    if content.startswith(b"\x1f\x8b"):
        opener = gzip.open
    elif content.startswith(b"BZh") and content[4:10] == b"1AY&SY":  # the first block's mark
        opener = bz2.open
    elif content.startswith(b"\xfd7zXZ\0"):
        opener = lzma.open
    elif content.startswith(b"PK") and path.suffix.lower() == ".zip":  # A workbook is a zip too.
        opener = _open_only_member
    else:
        return content
    limit, result = unpacked_limit(len(content)), io.BytesIO()
    try:
        with opener(io.BytesIO(content)) as stream:
            while result.tell() <= limit and (block := stream.read(_BYTES_AT_ONCE)):
                result.write(block)
    # zipfile raises RuntimeError for a password, and for a method that it does not have.
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as why:
        raise DataError(
            f"Cannot unpack {path}: {why}. Copy it again if it is damaged, or else unpack it "
            "yourself and give the table inside."
        ) from None
    if result.tell() > limit:
        raise DataError(
            f"{path} unpacks to more than {limit / 1e6:,.0f} MB, the limit for a file of its "
            "size. If the table really is so large, unpack it yourself and give the result."
        )
    return result.getvalue()


def _open_only_member(file: io.BytesIO) -> Any:
    archive = zipfile.ZipFile(file)
    # macOS adds hidden files of its own to each archive.
    members = [
        member
        for member in archive.infolist()
        if not (member.is_dir() or PurePosixPath(member.filename).name.startswith("."))
    ]
    if len(members) != 1:
        raise zipfile.BadZipFile(f"it holds {len(members)} files, and not one table")
    return archive.open(members[0])
