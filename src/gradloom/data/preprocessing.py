"""What turns raw input into tensors, and a model's outputs into answers.

A model file stores `to_config()`, so each kind's name and fields must stay readable for ever.
"""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DataError, ShapeError

_KINDS: dict[str, type["Preprocessing"]] = {}


class Preprocessing(ABC):
    """The steps on both sides of a model that `gl.predict` applies.

    A subclass in gradloom that names a `kind` can be loaded once its module is imported. Its
    constructor takes the `fields` by name, and trusts none of them.
    """

    kind: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]  # the keys of the config beside "kind"
    optional_fields: ClassVar[tuple[str, ...]] = ()  # added later, so older files lack them
    takes_arrays: ClassVar[bool] = False  # whether the constructor also takes `arrays`

    def __init_subclass__(cls) -> None:
        # Only our own: a file must open in a program that lacks the user's classes.
        if "kind" in vars(cls) and cls.__module__.startswith("gradloom."):
            _KINDS[cls.kind] = cls

    @abstractmethod
    def to_config(self) -> dict[str, Any]:
        """JSON values, from which `preprocessing_from_config` makes an equal object."""

    @property
    def arrays(self) -> Mapping[str, Array]:
        """What is too large for JSON. A model file stores these beside the model's tensors."""
        return {}

    @abstractmethod
    def inputs(self, raw: Any) -> Array:
        """A batch of raw input as the model takes it."""

    @abstractmethod
    def answers(self, outputs: Array) -> Array:
        """A batch of the model's outputs in the data's own terms."""

    def probabilities(self, outputs: Array) -> Array | None:
        """A classifier's outputs as [rows, classes] that add up to 1. None for other models."""
        return None

    def reads(self, raw: Any) -> bool:
        """Whether `raw` is one whole source, such as a path or a data frame, for `batches`."""
        return False

    def batches(self, raw: Any, batch_size: int) -> Iterator[Array]:
        """The model's input for all of a source that it `reads`, a batch at a time, in order."""
        inputs = self.inputs(raw)
        for start in range(0, len(inputs), batch_size):
            yield inputs[start : start + batch_size]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Preprocessing) and other.to_config() == self.to_config()


def preprocessing_from_config(
    config: object, arrays: Mapping[str, Array] | None = None
) -> Preprocessing:
    """The inverse of `to_config` and `arrays`. Both come from a file, so neither is trusted."""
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
    required = set(_KINDS[kind].fields)
    if not required <= set(arguments) <= required | set(_KINDS[kind].optional_fields):
        raise DataError(
            f"Preprocessing of the kind {kind!r} has the fields {', '.join(_KINDS[kind].fields)}, "
            f"but got {reprlib.repr(list(arguments))}. Upgrade gradloom, or save the model again."
        )
    if _KINDS[kind].takes_arrays:
        arguments["arrays"] = arrays
    return _KINDS[kind](**arguments)


def softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    shares: Array = weights / weights.sum(-1, keepdims=True)
    return shares


def holds_only(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple | range) and all(type(item) is kind for item in values)


def likeliest(logits: Array, labels: Sequence[Any]) -> Array:
    if logits.shape[-1:] != (len(labels),):
        raise ShapeError(
            f"The preprocessing has {len(labels)} labels, but the model's output has shape "
            f"{logits.shape}. Give the model one output for each label."
        )
    chosen: Array = np.asarray(labels)[logits.argmax(-1)]
    return chosen
