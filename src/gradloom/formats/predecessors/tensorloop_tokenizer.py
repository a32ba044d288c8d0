"""tensorloop's word tokenizer."""

import re
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.data.preprocessing import holds_only
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.dtypes import Array
from gradloom.errors import DataError

# A word that is not in the vocabulary is spelled in pieces between these two.
_START, _END = "$12", "$130"
_UNKNOWN = "<unk>"

# JavaScript's white space, which is not quite Python's.
_SPACE = "\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_MARKS = ",.;'{}!`~|\":><?"
_WORD = re.compile(f"[{_MARKS}]|[^{_MARKS}{_SPACE}]+")
_BLANK = re.compile(f"[{_SPACE}]*")
_SPACE_BEFORE_MARK = re.compile(f"(?<![{_SPACE}])[{_SPACE}]+(?=[,.;'{{}}`!~\"?])")


class TensorloopTokenizer(Tokenizer):
    """Lower-case words, or else equally long pieces of them. `version` is tensorloop's, 1 or 2."""

    kind = "tensorloop-words"
    fields = ("vocabulary", "version")

    def __init__(self, vocabulary: Sequence[str], version: int) -> None:
        if not (holds_only(vocabulary, str) and vocabulary):
            raise DataError(
                f"A vocabulary is a list of strings, but got {reprlib.repr(vocabulary)}."
            )
        if type(version) is not int or version not in (1, 2):
            raise DataError(f"tensorloop's version is 1 or 2, but got {reprlib.repr(version)}.")
        self.vocabulary, self.version = tuple(vocabulary), version
        # Keyed by UTF-16, in whose units JavaScript cuts a word. Of duplicates, the last counts.
        self._ids = {_units(token): number for number, token in enumerate(vocabulary)}
        self._longest = max(map(len, self._ids))

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary)

    def _encode(self, text: str) -> Array:
        """What the vocabulary cannot spell is lost, as in tensorloop."""
        ids: list[int] = []
        for word in _WORD.findall(text.lower()):
            if (number := self._id_of(_units(word))) is not None:
                ids.append(number)
            else:
                ids += [self._marker(_START), *self._spelled(_units(word)), self._marker(_END)]
        return np.array(ids, np.int32)

    def _id_of(self, units: bytes) -> int | None:
        number = self._ids.get(units)
        return None if number == 0 and self.version == 1 else number  # 1.x takes 0 for "absent"

    def _spelled(self, units: bytes) -> list[int]:
        for length in range(min(len(units), self._longest), 0, -2):
            ids = [self._id_of(units[at : at + length]) for at in range(0, len(units), length)]
            if None not in ids:
                return [number for number in ids if number is not None]
        return [] if self.version == 1 else [self._marker(_UNKNOWN)]

    def _marker(self, token: str) -> int:
        if _units(token) not in self._ids:
            raise DataError(
                f"The text has a word that is not in the vocabulary, which lacks {token!r} to mark "
                "it. Remove the word, or import the model with tensorloop's own vocabulary."
            )
        return self._ids[_units(token)]

    def _decode(self, ids: list[int]) -> str:
        """Version 1 also capitalises the start of each sentence."""
        words = [word for word in self._words(ids) if not _BLANK.fullmatch(word)]
        if self.version == 1:
            words = [
                _capitalised(word) if before in (".", ":") else word
                for before, word in zip([".", *words], words, strict=False)
            ]
        text = _SPACE_BEFORE_MARK.sub("", " ".join(words))
        return _units(text).decode("utf-16-le", "replace")  # joins the halves of a character

    def _words(self, ids: list[int]) -> list[str]:
        words: list[str] = []
        is_spelling = False
        for token in map(self.vocabulary.__getitem__, ids):
            if token in (_START, _END):
                is_spelling = token == _START
                words.append("")
            elif is_spelling:
                words[-1] += token
            else:
                words.append(token)
        return words

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind, "vocabulary": list(self.vocabulary), "version": self.version}

    def answers(self, outputs: Array) -> Array:
        """The likeliest next token at each position. The model's vocabulary may be larger."""
        chosen = outputs[..., : self.vocab_size].argmax(-1)
        return np.array([self.vocabulary[number] for number in chosen.flat]).reshape(chosen.shape)

    def __repr__(self) -> str:
        return f"TensorloopTokenizer({self.vocab_size:,} tokens, version={self.version})"


def _units(text: str) -> bytes:
    return text.encode("utf-16-le", "surrogatepass")


def _capitalised(word: str) -> str:
    """JavaScript changes the first UTF-16 unit, so not a letter that takes two."""
    return word[0].upper() + word[1:] if ord(word[0]) <= 0xFFFF else word
