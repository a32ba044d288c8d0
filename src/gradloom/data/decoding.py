"""Reads a text file in whichever way an editor saved it."""

import codecs
import re
import unicodedata
from pathlib import Path

from gradloom.errors import DataError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_SAMPLE = 1 << 16  # bytes or characters that a guess looks at
_CONTROL_CHARACTER = re.compile("[\x00-\x07\x0e-\x1a\x1c-\x1f]")  # not tabs, line ends or escapes
_LINE_END = re.compile("\r\r\n|\r\n?")  # the first is Windows' line end, translated twice
_WORD = re.compile(r"[A-Za-z\x80-\uffff]+")
_FOREIGN_RUN = re.compile(r"(?!(.)\1)[^\x00-\x7f]{4}")
_DOS_END_OF_FILE = "\x1a"


def read_text(path: Path) -> str:
    """The file's text, normalized."""
    return _text(path, read_bytes(path), None, "")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def utf8_lines(path: Path, raw: bytes, encoding: str | None) -> bytes:
    """The same text as UTF-8, for a reader that offers the option `encoding`."""
    plain = raw.removeprefix(codecs.BOM_UTF8)
    is_plain = encoding is None and plain.isascii() and 0 not in plain
    if is_plain and plain[:_SAMPLE].strip() and not plain.endswith(_DOS_END_OF_FILE.encode()):
        # A large table usually is, and decoding it would only make copies.
        _require_text(path, plain[:_SAMPLE].decode())
        if b"\r" in plain:
            plain = plain.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        return plain
    remedy = ", or name its encoding with --encoding (in Python, encoding=)"
    return _text(path, raw, encoding, remedy).encode("utf-8", "replace")


def _text(path: Path, raw: bytes, encoding: str | None, remedy: str) -> str:
    encoding = encoding or _marked_encoding(raw) or _unmarked_utf16(raw)
    text = _decode(path, raw, encoding) if encoding else _decode_single_bytes(path, raw, remedy)
    text = text.lstrip("\ufeff").rstrip(_DOS_END_OF_FILE)
    _require_text(path, text)
    if not text or text.isspace():
        raise DataError(f"{path} is empty. Give a file with text in it.")
    return normalized(text)


def normalized(text: str) -> str:
    """One spelling for line ends, and for accents, which macOS may store apart from the letter."""
    return unicodedata.normalize("NFC", _LINE_END.sub("\n", text))


def _marked_encoding(raw: bytes) -> str | None:
    return next((encoding for mark, encoding in _MARKS.items() if raw.startswith(mark)), None)


def _unmarked_utf16(raw: bytes) -> str | None:
    """In UTF-16 each space, line end and Latin letter has a zero byte, always on the same side."""
    even, odd = raw[:_SAMPLE:2].count(0), raw[1:_SAMPLE:2].count(0)
    if max(even, odd) <= max(10 * min(even, odd), min(len(raw), _SAMPLE) // 50):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"


def _decode(path: Path, raw: bytes, encoding: str) -> str:
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(
            f"{path} looks like {encoding.upper()} text, but line {line} has bytes that are not "
            f"({raw[error.start : error.end].hex(' ')}). Open it in an editor and save it as UTF-8."
        ) from None


def _decode_single_bytes(path: Path, raw: bytes, remedy: str) -> str:
    """UTF-8, or else Windows-1252. Nearly any bytes pass as that, so it must be plausible."""
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        lenient = raw.decode("utf-8", "replace")
    _require_text(path, lenient.rstrip(_DOS_END_OF_FILE))
    broken = lenient.count("\ufffd")
    well_formed = len(lenient) - len(lenient.encode("ascii", "ignore")) - broken
    if well_formed >= broken:
        return _decode(path, raw, "utf-8")  # damaged UTF-8: this names the line
    text = raw.decode("cp1252", "replace")
    # Western languages accent a few of their letters. Other scripts come out as nothing else.
    words = [word for word in _WORD.findall(text[:_SAMPLE]) if not word.isascii()]
    letters = "".join(words)
    foreign = len(letters) - len(letters.encode("ascii", "ignore"))
    if "\ufffd" in text or (2 * foreign > len(letters) and _FOREIGN_RUN.search(text[:_SAMPLE])):
        raise DataError(
            f"{path} is not in UTF-8, UTF-16 or Windows-1252{_likely_encoding(raw)}. "
            f"Open it in an editor and save it as UTF-8{remedy}."
        )
    return text


def _likely_encoding(raw: bytes) -> str:
    """Only a hint: a guess from a few words is too often wrong to act on."""
    from charset_normalizer import from_bytes

    guess = from_bytes(raw[: raw.find(b"\n", _SAMPLE) + 1 or len(raw)]).best()
    return f" (it may be {guess.encoding})" if guess else ""


def _require_text(path: Path, text: str) -> None:
    sample = text[:_SAMPLE]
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
