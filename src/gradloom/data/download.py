"""Fetches a file whose checksum is known. A file is either whole or absent."""

import hashlib
import http.client
import ssl
import sys
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from gradloom.errors import DataError
from gradloom.outputs import replacing

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 20


def fetch(path: Path, mirrors: Sequence[str], size: int, sha256: str) -> None:
    """Make sure that `path` has these contents, from the first mirror that has them."""
    failures = []
    try:
        if path.is_file() and _checksum(path) == sha256:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.touch()
            for url in (f"{mirror}/{path.name}" for mirror in mirrors):
                print(f"Downloading {url} ({size / 1e6:.1f} MB)", file=sys.stderr)
                try:
                    _receive(url, temporary, size)
                    if _checksum(temporary) == sha256:
                        return
                    failures.append(f"{url}: the checksum is wrong")
                except (OSError, http.client.HTTPException) as error:
                    failures.append(f"{url}: {error}")
            raise DataError(
                f"Cannot download {path.name} ({'; '.join(failures)}). Check the connection, or "
                f"fetch the file some other way and put it in {path.parent}."
            )
    except OSError as error:
        raise DataError(
            f"Cannot keep downloads in {path.parent}: {error.strerror}. "
            "Set GRADLOOM_CACHE to a folder that you can write to."
        ) from None


def _receive(url: str, path: Path, size: int) -> None:
    import truststore  # It is imported late, since a data set is downloaded only once.

    # The system's own certificates, since python.org's Python for macOS comes with none.
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with (
        urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS, context=context) as response,
        path.open("wb") as file,
    ):
        # Past the known size the checksum is wrong already, and a server could send for ever.
        while file.tell() <= size and (chunk := response.read(_CHUNK_BYTES)):
            file.write(chunk)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
