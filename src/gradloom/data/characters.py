"""The tokenizer that makes a token of each character."""

import reprlib
from typing import Any, Self

import numpy as np

from gradloom.data.preprocessing import Preprocessing, likeliest
from gradloom.dtypes import Array, as_array
from gradloom.errors import DataError, DTypeError, RangeError, ShapeError


class CharacterTokenizer(Preprocessing):
    """One token for each character. A character's id is its position in `characters`."""

    kind = "characters"
    fields = ("characters",)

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

    def encode(self, text: str) -> Array:
        """The int32 id of each character."""
        if not isinstance(text, str):
            raise DTypeError(f"encode takes a string, but got {type(text).__name__}.")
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

    def decode(self, ids: Any) -> str:
        """The text that `ids` stand for."""
        flat = as_array(ids).reshape(-1)
        if flat.size and flat.dtype.kind not in "iu":
            raise DTypeError(f"decode takes integer token ids, but got {flat.dtype}.")
        unknown = flat[(flat < 0) | (flat >= self.vocab_size)]
        if unknown.size:
            raise RangeError(
                f"Token ids run from 0 to {self.vocab_size - 1}, but got {unknown[0]}. "
                "Decode with the tokenizer that the model was trained with."
            )
        return "".join([self.characters[token] for token in flat.tolist()])

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind, "characters": self.characters}

    def inputs(self, raw: Any) -> Array:
        """One string or equally long ones as ids [texts, length]. Ids stay as they are."""
        texts = [raw] if isinstance(raw, str) else raw
        if not (len(texts) and isinstance(texts[0], str)):
            return as_array(raw)
        rows = [self.encode(text) for text in texts]
        if len(lengths := {len(row) for row in rows}) > 1:
            raise ShapeError(
                f"Texts in one batch must be equally long, but these have {min(lengths)} to "
                f"{max(lengths)} characters. Pass them one at a time."
            )
        return np.stack(rows)

    def answers(self, outputs: Array) -> Array:
        """The likeliest next character at each position."""
        return likeliest(outputs, list(self.characters))

    def __repr__(self) -> str:
        return f"CharacterTokenizer({self.characters!r})"


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
