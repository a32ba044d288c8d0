"""Knows again the pictures and array rows that a model has learnt, so that none of them validates.

A stored split has a Bloom filter for each run under "trained". "avoided" is the number of those
that the last split was drawn around, which it takes to draw that split again.
"""

import hashlib
import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gradloom.data.tables.row_keys import RowFilter, numbered
from gradloom.dtypes import Array
from gradloom.errors import DataError

UNKNOWN_EXAMPLES = (
    "Warning: The model's file does not say which examples it was trained on. If some are among "
    "these, the score flatters it: give it a validation part that it has never seen."
)

_VALUES_AT_ONCE = 1 << 22


def example_keys(inputs: Array) -> Array:
    """A 64-bit hash of each example's values, whatever their type. Stored filters depend on it.

    Targets have no part in it, so a corrected label does not make an example new.
    """
    step, digests = max(_VALUES_AT_ONCE // inputs[0].size, 1), bytearray()
    for start in range(0, len(inputs), step):
        with np.errstate(over="ignore"):
            piece = np.ascontiguousarray(inputs[start : start + step], "<f4")
        for row in piece.reshape(len(piece), -1):
            digests += hashlib.blake2b(row.data, digest_size=8).digest()
    return np.frombuffer(digests, "<u8")


class TrainedExamples:
    """What a stored `split` says. With `repeats_split`, the data is the same as it was then."""

    def __init__(self, split: Mapping[str, Any] | None, *, repeats_split: bool) -> None:
        self._filters, avoided = _read(split or {})
        self._avoided = avoided if repeats_split else len(self._filters)
        self.are_known = repeats_split or bool(self._filters)

    def to_avoid(self, keys: Array) -> Array:
        """For each example, whether it must not be held out. A filter claims a few too many.

        A few coarse features repeat by chance, and cannot tell new examples from old ones. Equal
        examples are then on both sides of any split.
        """
        is_trained = np.zeros(len(keys), bool)
        if not self._avoided or 2 * len(np.unique(keys)) < len(keys):
            return is_trained
        keys = numbered(keys)
        for one in self._filters[: self._avoided]:
            is_trained |= one.holds_keys(keys)
        return is_trained

    def after_training_on(self, keys: Array) -> dict[str, Any]:
        """The fields of the new split."""
        new = RowFilter.of_keys(numbered(keys), counts_rows=True)
        filters = self._filters if new in self._filters else [*self._filters, new]
        stored = [{"bits": one.bits, "size": one.size} for one in filters]
        return {"trained": stored, "avoided": self._avoided}


def flattery_warnings(split: Mapping[str, Any] | None, inputs: Array, noun: str) -> list[str]:
    """For a score on all of `inputs`, if the filters claim more of them than chance explains."""
    filters, _ = _read(split or {})
    if not filters:
        return []
    claimed = TrainedExamples(split, repeats_split=False).to_avoid(example_keys(inputs)).sum()
    mistaken = 1 - math.prod(1 - one.error_rate for one in filters)
    expected = mistaken * len(inputs)
    if claimed <= expected + 4 * math.sqrt(expected) + 1:
        return []
    count = round((claimed - expected) / (1 - mistaken))
    return [
        f"Warning: The model was trained on about {count:,} of these {noun}, so the scores "
        "flatter it."
    ]


def all_learnt(name: object, examples: str, remedy: str) -> DataError:
    return DataError(
        f"The model has already learnt from the {examples} of {name}, so none is left to validate "
        f"on. Add new {examples}, {remedy}, or train a new model."
    )


def _read(split: Mapping[str, Any]) -> tuple[list[RowFilter], int]:
    match split.get("trained", []), split.get("avoided", 0):
        case list(stored), int(avoided) if _are_filters(stored):
            return [RowFilter(x["bits"], x["size"], counts_rows=True) for x in stored], avoided
    raise DataError(
        f"The model's record of what it has learnt is damaged: {reprlib.repr(split)}. Copy the "
        "file again."
    )


def _are_filters(stored: Iterable[Any]) -> bool:
    return all(
        isinstance(x, dict) and isinstance(x.get("bits"), str) and isinstance(x.get("size"), int)
        for x in stored
    )
