"""What a user may say about how a table is written."""

import codecs
from dataclasses import dataclass

from gradloom.errors import UsageError

DATE_ORDERS = ("dmy", "mdy", "ymd")
_MARKS = {"point": ".", ".": ".", "comma": ",", ",": ","}
_DELIMITERS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


@dataclass(frozen=True)
class ReadOptions:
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


def _refuse(name: str, expected: str, value: object) -> None:
    flag = name.replace("_", "-")
    raise UsageError(f"--{flag} (in Python, {name}=) is {expected}, but got {value!r}.")
