"""What all tokenizers share."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from gradloom.data.preprocessing import Preprocessing, softmax
from gradloom.dtypes import Array, as_array
from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError


class Tokenizer(Preprocessing):
    """Turns text into token ids, and back."""

    unit: ClassVar[str] = "tokens"  # what messages call them
    placeholder_ids: ClassVar[tuple[int, ...]] = ()  # they stand for no text, so none is generated

    @property
    @abstractmethod
    def vocab_size(self) -> int:
        """Ids run from 0 up to this."""

    @property
    def first_ids(self) -> tuple[int, ...]:
        """What the model expects before every text, in training and in use. `encode` omits it."""
        return ()

    @abstractmethod
    def _encode(self, text: str) -> Array: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def encode(self, text: str) -> Array:
        """The int32 id of each token."""
        require_string("encode", text)
        return self._encode(text)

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
        return self._decode(flat.tolist())

    def inputs(self, raw: Any) -> Array:
        """One string or several as ids [texts, length]. Ids stay as they are."""
        texts = [raw] if isinstance(raw, str) else raw
        if not (len(texts) and isinstance(texts[0], str)):
            return as_array(raw)
        first = np.array(self.first_ids, np.int32)
        return self._stacked([np.concatenate([first, self.encode(text)]) for text in texts])

    def _stacked(self, rows: list[Array]) -> Array:
        if len(lengths := {len(row) for row in rows}) > 1:
            raise ShapeError(
                f"Texts in one batch must be equally long, but these have {min(lengths)} to "
                f"{max(lengths)} {self.unit}. Pass them one at a time."
            )
        return np.stack(rows)

    def answers(self, outputs: Array) -> Array:
        """The text of the likeliest next token at each position."""
        if outputs.shape[-1:] != (self.vocab_size,):
            raise ShapeError(
                f"The tokenizer has {self.vocab_size} labels, but the model's output has shape "
                f"{outputs.shape}. Give the model one output for each token."
            )
        ids, places = np.unique(outputs.argmax(-1), return_inverse=True)
        texts = np.array([self._decode([token]) for token in ids.tolist()], str)
        return texts[places].reshape(outputs.shape[:-1])

    def probabilities(self, outputs: Array) -> Array:
        return softmax(outputs)


def require_string(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise DTypeError(f"{name} takes a string, but got {type(text).__name__}.")


def require_vocab_size(vocab_size: object, least: int, reason: str) -> None:
    most = 1 << 20
    if type(vocab_size) is not int or not least <= vocab_size <= most:
        raise UsageError(
            f"The vocabulary size is a whole number from {least} ({reason}) to {most:,}, but got "
            f"{vocab_size!r}."
        )
