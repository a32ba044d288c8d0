"""What turns raw input into tensors, and a model's outputs into answers.

A model file stores `to_config()`, so each kind's name and fields must stay readable for ever.
"""

import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from gradloom.dtypes import Array, as_array
from gradloom.errors import DataError, DTypeError, RangeError, ShapeError

# Floats this large are pixels from 0 to 255 that nobody scaled, not noise on pixels from 0 to 1.
_UNSCALED_PIXEL = 16


class Preprocessing(ABC):
    """The steps on both sides of a model that `gl.predict` applies."""

    kind: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]  # the keys of the config beside "kind"

    @abstractmethod
    def to_config(self) -> dict[str, Any]:
        """JSON values, from which `preprocessing_from_config` makes an equal object."""

    @abstractmethod
    def inputs(self, raw: Any) -> Array:
        """A batch of raw input as the model takes it."""

    @abstractmethod
    def answers(self, outputs: Array) -> Array:
        """A batch of the model's outputs in the data's own terms."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preprocessing) and other.to_config() == self.to_config()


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
        return _likeliest(outputs, list(self.characters))

    def __repr__(self) -> str:
        return f"CharacterTokenizer({self.characters!r})"


class ImagePreprocessing(Preprocessing):
    """Pictures of one shape (height, width, channels) in, and one of `labels` out."""

    kind = "images"
    fields = ("shape", "labels")

    def __init__(self, shape: Sequence[int], labels: Sequence[int] | Sequence[str]) -> None:
        if not (_holds_only(shape, int) and len(shape) == 3 and min(shape) > 0):
            raise DataError(
                "An image shape is (height, width, channels), each from 1 up, but got "
                f"{reprlib.repr(shape)}."
            )
        is_uniform = _holds_only(labels, int) or _holds_only(labels, str)
        if not (is_uniform and 0 < len(labels) == len(set(labels))):
            raise DataError(
                "Labels are a list with a distinct name for each class, all strings or all "
                f"integers, but got {reprlib.repr(labels)}."
            )
        self.shape = tuple(shape)
        self.labels = tuple(labels)

    def to_config(self) -> dict[str, Any]:
        return {"kind": self.kind, "shape": list(self.shape), "labels": list(self.labels)}

    def inputs(self, raw: Any) -> Array:
        """Integer pixels from 0 to 255, or float ones from 0 to 1, as float32 from 0 to 1."""
        images = as_array(raw)
        accepted = [self.shape, (math.prod(self.shape),)]
        if self.shape[-1] == 1:
            accepted.append(self.shape[:-1])
        if images.shape[1:] not in accepted:
            raise ShapeError(
                f"The model takes images [count, {', '.join(map(str, self.shape))}], but got shape "
                f"{images.shape}. Resize them and put the channels last; for one image, pass "
                "image[None]."
            )
        images = images.reshape(len(images), *self.shape)
        is_integer = images.dtype.kind in "iu"
        largest = images.max(initial=0)
        if largest > (255 if is_integer else _UNSCALED_PIXEL):
            raise DataError(
                f"Pixels are integers from 0 to 255 or floats from 0 to 1, but these are "
                f"{images.dtype} and reach {largest:g}. Divide them by the value of white."
            )
        return scaled_pixels(images) if is_integer else images.astype(np.float32, copy=False)

    def answers(self, outputs: Array) -> Array:
        """The likeliest label of each image."""
        return _likeliest(outputs, self.labels)

    def __repr__(self) -> str:
        return f"ImagePreprocessing(shape={self.shape}, labels={self.labels})"


_KINDS: dict[str, type[Preprocessing]] = {
    CharacterTokenizer.kind: CharacterTokenizer,
    ImagePreprocessing.kind: ImagePreprocessing,
}


def preprocessing_from_config(config: object) -> Preprocessing:
    """The inverse of `to_config`. `config` comes from a file, so none of it is trusted."""
    kind = config.get("kind") if isinstance(config, dict) else None
    if not (isinstance(config, dict) and isinstance(kind, str)):
        raise DataError(
            f"Stored preprocessing must name its kind, but is {reprlib.repr(config)}. "
            "The file is damaged: save the model again."
        )
    if kind not in _KINDS:
        raise DataError(
            f"This version of gradloom knows the kinds of preprocessing {', '.join(_KINDS)}, but "
            f"got {reprlib.repr(kind)}. Upgrade gradloom."
        )
    arguments = {name: value for name, value in config.items() if name != "kind"}
    # A field from a later version would change the answers, so it is never ignored.
    if set(arguments) != set(_KINDS[kind].fields):
        raise DataError(
            f"Preprocessing of the kind {kind!r} has the fields {', '.join(_KINDS[kind].fields)}, "
            f"but got {reprlib.repr(list(arguments))}. Upgrade gradloom, or save the model again."
        )
    return _KINDS[kind](**arguments)


def scaled_pixels(pixels: Array) -> Array:
    """Pixels from 0 to 255 as float32 from 0 to 1."""
    scaled: Array = np.divide(pixels, 255, dtype=np.float32)
    return scaled


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def _holds_only(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple | range) and all(type(item) is kind for item in values)


def _likeliest(logits: Array, labels: Sequence[Any]) -> Array:
    if logits.shape[-1:] != (len(labels),):
        raise ShapeError(
            f"The preprocessing has {len(labels)} labels, but the model's output has shape "
            f"{logits.shape}. Give the model one output for each label."
        )
    chosen: Array = np.asarray(labels)[logits.argmax(-1)]
    return chosen
