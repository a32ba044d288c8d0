"""The tokenizer that makes a token of each word."""

import functools
import itertools
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from gradloom.data.decoding import normalized
from gradloom.data.preprocessing import holds_only
from gradloom.data.text.tokenizer import Tokenizer, require_string, require_vocab_size
from gradloom.dtypes import Array
from gradloom.errors import DataError, UsageError

PADDING, UNKNOWN = 0, 1
_PLACEHOLDERS = ("<pad>", "<unk>")
# Chinese and Japanese put no spaces between words, so each of these is a token.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_NO_SPACE_BEFORE = re.compile(f"[\n.,;:!?%)\\]}}\u3001\u3002{_IDEOGRAPHS}]")
_NO_SPACE_AFTER = re.compile("[\n([{$]")


class WordTokenizer(Tokenizer):
    """One token for each lower-cased word, run of digits, sign, <tag> and line end.

    Id 0 is padding and id 1 any unknown word. `words` have the ids from 2.
    """

    kind = "words"
    fields = ("words",)
    unit = "words"
    placeholder_ids = (PADDING, UNKNOWN)

    def __init__(self, words: Sequence[str]) -> None:
        tokens = (*_PLACEHOLDERS, *words) if holds_only(words, str) else ()
        if not len(_PLACEHOLDERS) < len(tokens) == len(set(tokens)):
            raise DataError(
                f"A WordTokenizer takes a list of distinct words, but got {reprlib.repr(words)}. "
                "WordTokenizer.from_text(text) collects them."
            )
        self.words = tuple(words)
        self._tokens = tokens
        self._ids = {token: number for number, token in enumerate(tokens) if number != PADDING}

    @classmethod
    def from_text(cls, text: str | Iterable[str], vocab_size: int = 10_000) -> Self:
        """A tokenizer for the commonest words of one text or several, the commonest first."""
        require_vocab_size(vocab_size, 3, "padding, unknown and one word")
        texts = [text] if isinstance(text, str) else text
        counts = Counter(itertools.chain.from_iterable(map(_split, texts)))
        for placeholder in _PLACEHOLDERS:
            del counts[placeholder]
        return cls([word for word, _ in counts.most_common(vocab_size - len(_PLACEHOLDERS))])

    @property
    def vocab_size(self) -> int:
        return len(self._tokens)

    def encode_padded(self, texts: Iterable[str], length: int | None = None) -> Array:
        """Ids [texts, length], cut or padded on the right. By default the longest text fits."""
        if length is not None and (type(length) is not int or length < 1):
            raise UsageError(f"length is a number of words from 1 up, but got {length!r}.")
        rows = [self.encode(text) for text in ([texts] if isinstance(texts, str) else texts)]
        return self._stacked(rows, length)

    def _stacked(self, rows: list[Array], length: int | None = None) -> Array:
        length = length or max([1, *map(len, rows)])
        ids = np.full((len(rows), length), PADDING, np.int32)
        for padded, row in zip(ids, rows, strict=True):
            padded[: len(row)] = row[:length]
        return ids

    def _encode(self, text: str) -> Array:
        return np.array([self._ids.get(word, UNKNOWN) for word in _split(text)], np.int32)

    def _decode(self, ids: list[int]) -> str:
        """Letter case and the original spaces are lost."""
        words = [self._tokens[token] for token in ids if token != PADDING]
        return "".join(
            word if _NO_SPACE_AFTER.match(last) or _NO_SPACE_BEFORE.match(word) else f" {word}"
            for last, word in itertools.pairwise(["\n", *words])
        )

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind, "words": list(self.words)}

    def __repr__(self) -> str:
        return f"WordTokenizer({reprlib.repr(self.words)})"


def _split(text: str) -> list[str]:
    """Saved vocabularies depend on these rules, so they may never change."""
    require_string("A WordTokenizer", text)
    return _token_pattern().findall(normalized(text.lower()).replace("\u2019", "'"))


@functools.cache
def _token_pattern() -> re.Pattern[str]:
    # `re` takes combining marks for signs, which would cut Hindi or Thai at each vowel.
    marks = "".join(c for c in map(chr, range(0x20000)) if unicodedata.category(c)[0] == "M")
    letter = f"[^\\W\\d_{_IDEOGRAPHS}]"
    word = f"{letter}(?:'?{letter}|[{marks}])*"
    return re.compile(f"</?[a-z_]+>|{word}|\\d+|\\S[{marks}]*|\n")
