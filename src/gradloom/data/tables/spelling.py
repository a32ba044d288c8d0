"""When two words in a table mean the same, and when a word means nothing."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradloom.data.tables.cells import Words
from gradloom.dtypes import Array

_SPREADSHEET_ERRORS = "#n/a #na #nv #div/0! #value! #ref! #num! #name? #null! #wert! #zahl!"
_PLACEHOLDERS = "na n/a n.a. n.a n/d k.a. nan -nan nat <na> null (null) \\n none nil missing"
_SIGNS = "- -- --- \u2013 \u2014 ? . ... (blank)"
USUAL_MISSING = tuple(f"{_PLACEHOLDERS} {_SIGNS} {_SPREADSHEET_ERRORS}".split())
# These could be a category's name, but never a number or a date.
NO_QUANTITY = frozenset(USUAL_MISSING) | {
    *("", "inf", "-inf", "+inf", "infinity", "-infinity", "\u221e", "unknown", "undefined", "tbd"),
    *("nd", "n.d.", "..", "not available", "not applicable", "no data", "0000-00-00"),
}
TRUTHS = dict.fromkeys(["true", "yes", "y", "t", "wahr", "ja", "vrai", "oui", "verdadero"], "1")
TRUTHS |= dict.fromkeys(["false", "no", "n", "f", "falsch", "nein", "faux", "non", "falso"], "0")
_STRAIGHTENED = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")  # quotes that an editor curled
_DECIMAL = re.compile(r"\+?(-?)0*(\d+)(?:[.,](\d*?)0*)?")


def folded(word: str, *, keep_case: bool = False) -> str:
    """One spelling for full-width letters, accents, spaces and, unless kept, letter case."""
    plain = " ".join(unicodedata.normalize("NFKC", word).split())
    return plain if keep_case else plain.lower()


def name_key(name: str) -> str:
    """The same for `Body mass`, `body_mass` and `bodyMass`."""
    return re.sub(r"[ _.\-\u200b\ufeff]", "", folded(name).translate(_STRAIGHTENED))


def name_words(name: str) -> str:
    """`customerID` as "customer id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_no_quantity(word: str) -> bool:
    return folded(word) in NO_QUANTITY


@dataclass(frozen=True)
class Spelling:
    """The rules for one model's categories and labels. An empty cell is always missing."""

    missing: tuple[str, ...] = USUAL_MISSING
    keep_case: bool = False

    def fold(self, word: str) -> str:
        return folded(word, keep_case=self.keep_case).translate(_STRAIGHTENED)

    def key(self, word: str) -> str:
        """Equal for words that mean the same, and empty for those that mean no value."""
        key = self.fold(word)
        if key.lower() in self.missing:
            return ""
        has_full_stop = key.endswith(".") and key[-2:-1].isalpha()  # as "Yes." and "Ltd." have
        return key[:-1] if has_full_stop and not self.keep_case else key

    def groups(self, words: Words, rows: Array | None = None) -> dict[str, dict[str, int]]:
        """For each key, in order: its spellings in `rows` with their counts, commonest first."""
        groups: dict[str, dict[str, int]] = {}
        counted = zip(words.distinct, words.counts(rows).tolist(), strict=True)
        for word, count in sorted(counted, key=lambda pair: (-pair[1], pair[0])):
            if count:
                groups.setdefault(self.key(word), {})[word] = count
        return dict(sorted(groups.items()))

    def positions(self, words: Sequence[str], known: Sequence[str]) -> Array:
        """Where each word stands among `known`, or -1."""
        exact = {self.key(word): at for at, word in enumerate(known) if self.key(word)}
        exact |= {self.fold(word): at for at, word in enumerate(known)}
        loose: dict[str, int] = {}
        for at, word in enumerate(known):
            meaning = _meaning(word)
            loose[meaning] = -1 if meaning in loose else at
        # Letters stand for truths only where there is nothing else: F is not "no" beside M.
        if not {"", "0", "1"} >= set(loose):
            loose = {key: at for key, at in loose.items() if folded(known[at]) not in TRUTHS}

        def position(word: str) -> int:
            key = self.fold(word)
            if key in exact:
                return exact[key]
            key = self.key(word)
            if not key or key in exact:
                return exact.get(key, -1)
            may_differ = key.lower() in TRUTHS or _DECIMAL.fullmatch(key)
            return loose.get(_meaning(key), -1) if may_differ else -1

        return np.array([position(word) for word in words], np.int32)


def _meaning(word: str) -> str:
    """What survives a trip through a spreadsheet: 007 is 7, 1,50 is 1.5, and WAHR is yes."""
    key = folded(word)
    if number := _DECIMAL.fullmatch(key):
        sign, whole, fraction = number.groups()
        return f"{sign}{whole}.{fraction}" if fraction else f"{sign}{whole}"
    return TRUTHS.get(key, key)
