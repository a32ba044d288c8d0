"""Recognises the pages and web exports of the first release, which left no receipts.

Such a page is a fixed text, with a title and data filled in. If taking those out leaves exactly
that text, nobody has edited the page.
"""

import hashlib
import re
from pathlib import Path

_DATA = re.compile(rb'<script type="text/plain" id="\w+">[^<]*</script>\n')
_TITLE = re.compile(rb"<title>([^<]*)</title>")
# The first 16 digits of SHA-256.
_REPORT = "be0ed09e46b18942"
_EXPORTED_PAGES = ("a2cf3267b5a02d0f", "304330a3591c2a7a")  # With the weights inside, and without.
_MODULE = "02f72a7cf54c8344"


def is_report(path: Path) -> bool:
    return _fixed_text_digest(path.read_bytes()) == _REPORT


def is_of_export(path: Path) -> bool:
    """The page holds a copy of model.json, and so vouches for that and for its weights."""
    if path.name == "gradloom.js":
        return _digest(path.read_bytes()) == _MODULE
    index = path.with_name("index.html")
    page = index.read_bytes() if index.is_file() else b""
    if _fixed_text_digest(page) not in _EXPORTED_PAGES:
        return False
    return path.name != "model.json" or b">%b</script>" % path.read_bytes() in page


def _fixed_text_digest(page: bytes) -> str:
    if title := _TITLE.search(page):
        for closing in b"</title>", b"</h1>":
            page = page.replace(b">" + title[1] + closing, b">" + closing, 1)
    return _digest(_DATA.sub(b"", page))


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]
