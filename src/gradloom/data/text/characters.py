"""The tokenizer that makes a token of each character."""

import reprlib
from typing import Any, Self

import numpy as np

from gradloom.data.text.tokenizer import Tokenizer
from gradloom.dtypes import Array
from gradloom.errors import DataError


class CharacterTokenizer(Tokenizer):
    """One token for each character. A character's id is its position in `characters`."""

    kind = "characters"
    fields = ("characters",)
    unit = "characters"

    def __init__(self, characters: str) -> None:
        if not isinstance(characters, str) or not 0 < len(characters) == len(set(characters)):
            raise DataError(
                "A CharacterTokenizer takes a string of distinct characters, but got "
                f"{reprlib.repr(characters)}. CharacterTokenizer.from_text(text) collects them."
            )
        self.characters = characters
        code_points = _code_points(characters)
        # By code point. The last entry stands for every higher one, and -1 for no token.
        self._ids = np.full(int(code_points.max()) + 2, -1, np.int32)
        self._ids[code_points] = np.arange(len(characters))

    @classmethod
    def from_text(cls, text: str) -> Self:
        """A tokenizer for the characters of `text`, in the order of their code points."""
        return cls("".join(sorted(set(text))))

    @property
    def vocab_size(self) -> int:
        return len(self.characters)

    def _encode(self, text: str) -> Array:
        ids = self._ids.take(_code_points(text), mode="clip")
        if ids.size and ids.min() < 0:
            position = int(ids.argmin())
            character, line = text[position], text.count("\n", 0, position) + 1
            raise DataError(
                f"The character {character!r} (U+{ord(character):04X}, on line {line}) is not "
                f"among the {self.vocab_size} that the model was trained on. Remove it, or train "
                "a model on text that has it."
            )
        return ids

    def _decode(self, ids: list[int]) -> str:
        return "".join([self.characters[token] for token in ids])

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind, "characters": self.characters}

    def __repr__(self) -> str:
        return f"CharacterTokenizer({self.characters!r})"


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
