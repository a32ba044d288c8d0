"""What a user may say about how a table is written, and how messages ask for it."""

import codecs
import shlex
from dataclasses import dataclass

from gradloom.errors import UsageError

DATE_ORDERS = ("dmy", "mdy", "ymd")
_MARKS = {"point": ".", ".": ".", "comma": ",", ",": ","}
_DELIMITERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
_LONGEST_SHOWN = 40


@dataclass(frozen=True)
class Form:
    """Whatever is None is worked out from the file."""

    sheet: str | int | None = None
    header_row: int | None = None  # from 1; 0 if there is no header
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        row = self.header_row
        if row is not None and (type(row) is not int or row < 0):
            _refuse("header_row", "a row's number from 1 up, or 0 for no header", row)
        if self.decimal not in (None, *_MARKS):
            _refuse("decimal", "point or comma", self.decimal)
        if self.date_order not in (None, *DATE_ORDERS):
            _refuse("date_order", "dmy, mdy or ymd", self.date_order)
        if (separator := self.separator) is not None and not (
            isinstance(separator, str)
            and len(separator) == 1
            and separator.isascii()
            and separator not in '"\r\n\0'
        ):
            _refuse("delimiter", "one ASCII character, or tab", self.delimiter)
        if self.encoding is not None:
            try:
                b"a".decode(codecs.lookup(self.encoding).name, "ignore")
            except (LookupError, TypeError, UnicodeError):
                _refuse("encoding", "the name of a text encoding, such as cp1251", self.encoding)

    @property
    def mark(self) -> str | None:
        """The character before a number's fraction."""
        return None if self.decimal is None else _MARKS[self.decimal]

    @property
    def separator(self) -> str | None:
        """The character between cells."""
        return None if self.delimiter is None else _DELIMITERS.get(self.delimiter, self.delimiter)


def option(name: str, value: object) -> str:
    """An option as the command line and Python each spell it."""
    flag, typed = name.replace("_", "-"), value
    if isinstance(value, dict):
        flag, typed = flag.removesuffix("s"), "=".join(*value.items())
    elif isinstance(value, list):
        (typed,) = value
    argument = "" if value is True else f" {shlex.quote(escaped(str(typed)))}"
    return f"--{flag}{argument} (in Python, {name}={value!r})"


def shown(word: object) -> str:
    """A user's word in a message: quoted, short, and with no control characters."""
    if isinstance(word, str) and len(word) > _LONGEST_SHOWN:
        return repr(word[: _LONGEST_SHOWN - 3] + "...")
    return repr(word)


def escaped(word: str) -> str:
    """With control characters spelt out, since they may be all that tells two names apart."""
    return word if word.isprintable() else repr(word)[1:-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: list[str], most: int = 8) -> str:
    rest = f" and {len(words) - most:,} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def _refuse(name: str, expected: str, value: object) -> None:
    flag = name.replace("_", "-")
    raise UsageError(f"--{flag} (in Python, {name}=) is {expected}, but got {value!r}.")
