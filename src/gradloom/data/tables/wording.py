"""How messages spell options, users' words, counts and lists."""

import re
import shlex
import sys

_LONGEST_SHOWN = 40


def option(name: str, value: object) -> str:
    """An option as the command line and Python each spell it."""
    flag, typed = name.replace("_", "-"), value
    if isinstance(value, dict):
        flag, typed = flag.removesuffix("s"), "=".join(*value.items())
    elif isinstance(value, list):
        (typed,) = value
    argument = "" if value is True else f" {_quoted(escaped(str(typed)))}"
    return f"--{flag}{argument} (in Python, {name}={value!r})"


def _quoted(word: str) -> str:
    """As this system's shell reads it. To Windows' cmd.exe, a single quote is part of the word."""
    if sys.platform != "win32" or shlex.quote(word) == word:
        return shlex.quote(word)
    # Backslashes are doubled only before a quote, and a quote within the word is doubled too.
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", word).replace('"', '""') + '"'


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
