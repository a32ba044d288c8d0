"""Turns a file's bytes into text. charset-normalizer finds the encoding if none is given."""

import math
import re
import unicodedata
from pathlib import Path

from gradloom.errors import DataError

# Only the wide encodings put zero bytes in text. They must not compete for other files, because
# nearly any even number of bytes is valid UTF-16. `utf_16` and `utf_32` need a byte order mark.
_NARROW_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_WIDE_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
# Western text has neither four accented letters or signs in a row nor UTF-8's sequences.
_NOT_WESTERN = re.compile(rb"[^\0-\x7f\xa0]{4,}|[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\x82][\x80-\xbf]")
_CHARACTERS_CHECKED = 1 << 16
_CONTROL_CHARACTER = re.compile("[\x00-\x07\x0e-\x1a\x1c-\x1f]")  # not tabs, line ends or escapes
_DOS_END_OF_FILE = "\x1a"
_CHANGED_OR_REFUSED = f"\r\0{_DOS_END_OF_FILE}".encode()


def read_text(path: Path) -> str:
    """The file's text, normalized."""
    return decode(path, read_bytes(path))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def decode(path: Path, raw: bytes, encoding: str | None = None, other_remedy: str = "") -> str:
    """`raw` as normalized text. `other_remedy` ends the message about an unknown encoding."""
    encoding = encoding or _detect_encoding(raw)
    if encoding is None:
        raise DataError(
            f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252: it is binary, damaged "
            f"or in another encoding. If it is text, save it as UTF-8 in an editor{other_remedy}."
        )
    try:
        text = raw.decode(encoding).lstrip("\ufeff").rstrip(_DOS_END_OF_FILE)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"Line {line} of {path} has bytes that are not {encoding.upper()} "
            f"({raw[error.start : error.end].hex(' ')}). Open it in an editor and save it as UTF-8."
        ) from None
    _require_text(path, text)
    return normalized(text)


def as_utf8(path: Path, raw: bytes, encoding: str | None = None, other_remedy: str = "") -> bytes:
    """What `decode` gives, in UTF-8. Plain ASCII is that already, which saves two large copies."""
    start = raw[:_CHARACTERS_CHECKED].decode("ascii", "replace")
    is_plain = raw.isascii() and not any(byte in raw for byte in _CHANGED_OR_REFUSED)
    if encoding is None and is_plain and start.strip():
        _require_text(path, start)
        return raw
    return decode(path, raw, encoding, other_remedy).encode("utf-8", "replace")


def normalized(text: str) -> str:
    """One spelling for line ends, and for accents, which macOS may store apart from the letter."""
    if "\r" in text:  # \r\r\n is Windows' line end, translated twice.
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def _detect_encoding(raw: bytes) -> str | None:
    if raw.isascii() and 0 not in raw:
        return "ascii"  # There is nothing to detect, and the library would copy a large file twice.
    from charset_normalizer import from_bytes

    candidates = _WIDE_ENCODINGS if 0 in raw else _NARROW_ENCODINGS
    # The threshold is off because it asks for prose: a column of prices in euros fails it.
    matches = from_bytes(
        raw, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )
    if 0 in raw:
        best = max(matches, key=lambda match: _plausibility(str(match)), default=None)
    else:
        best = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if best is None or (best.encoding == "cp1252" and _is_garbled_as_cp1252(raw)):
        return None
    return best.encoding


def _plausibility(text: str) -> int:
    """In the wrong byte order, line ends and separators turn into signs that nobody writes."""
    return sum(map(text.count, "\n\r\t ,;")) - text.count("\0")


def _is_garbled_as_cp1252(raw: bytes) -> bool:
    """Nearly any bytes are valid Windows-1252, and another script must not pass as nonsense."""
    non_ascii = len(raw.translate(None, bytes(range(128))))
    return 2 * sum(map(len, _NOT_WESTERN.findall(raw))) > non_ascii


def _require_text(path: Path, text: str) -> None:
    if not text or text.isspace():
        raise DataError(f"{path} is empty. Give a file with text in it.")
    sample = text[:_CHARACTERS_CHECKED]
    if len(_CONTROL_CHARACTER.findall(sample)) > len(sample) // 50 + 1:
        raise DataError(
            f"{path} holds binary data, not text. If it is a document or an archive, export or "
            "unpack it to a plain text file first."
        )
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise DataError(
            f"{path} has a zero byte on line {line}, so it is binary or damaged. If it is text, "
            "remove that byte in an editor."
        )
