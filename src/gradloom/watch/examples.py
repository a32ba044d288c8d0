"""Examples of a run's data, taken without disturbing it."""

import copy
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from gradloom.data.arrays.files import SomeRows
from gradloom.data.examples import Batch, Examples, Rows
from gradloom.data.images.examples import Pictures
from gradloom.dtypes import Array
from gradloom.errors import UsageError
from gradloom.train.forms import as_rows
from gradloom.train.run import Run

_MOST_LISTED_BATCHES = 64


class ExampleSource:
    def __init__(self, data: Any, name: str) -> None:
        self._data = data
        self.name = name

    @classmethod
    def for_checking(cls, run: Run) -> Self:
        """The validation data if there is any, and otherwise the training data."""
        if run.validation is None:
            return cls(run.data, "training")
        return cls(run.validation, "validation")

    def __len__(self) -> int:
        return len(self._positions)

    @cached_property
    def total(self) -> int:
        """How many examples the data has. Of a long list of batches, not all can be picked."""
        if isinstance(self._data, Sequence):
            return sum(len(as_rows(batch)) for batch in self._data)
        return len(self)

    def spread(self, most: int) -> Array:
        """The numbers of up to `most` examples from all over the data, which may be sorted."""
        count = len(self)
        if count <= most:
            return np.arange(count)
        # Not evenly spaced, which could fall in step with classes that take turns.
        return np.sort(np.random.default_rng(0).choice(count, most, replace=False))

    def pick(self, numbers: Array) -> Batch:
        """These examples, as arrays."""
        return self._examples.pick(self._arrays, self._positions[numbers])

    def targets(self) -> Array | None:
        """Those of all examples, if they are at hand without making the inputs."""
        examples = self._examples
        if isinstance(examples, SomeRows):
            return np.asarray(examples.arrays[1])[examples.rows]
        targets = examples.split(examples.arrays)[1] if isinstance(examples, Rows) else None
        return None if targets is None else np.asarray(targets)

    def origins(self, numbers: Array) -> tuple[str, list[str]]:
        """Where the user finds these examples: the word for such a place, and each one's."""
        examples, positions = self._examples, self._positions[numbers]
        if isinstance(examples, Pictures):
            # A report gets passed on, so it names no folder above those of the classes.
            folder = os.path.commonpath({file.absolute().parent for file in examples.files})
            files = (examples.files[at].absolute().relative_to(folder) for at in positions)
            return "File", [file.as_posix() for file in files]
        rows = examples.rows if isinstance(examples, SomeRows) else examples.row_numbers
        if rows is None:
            return "Example", [str(number) for number in numbers]
        return "Row", [str(row) for row in rows[positions]]

    @cached_property
    def _examples(self) -> Examples:
        if isinstance(self._data, Examples):
            return self._data
        if not isinstance(self._data, Sequence):
            raise UsageError(
                f"The {self.name} data is a {type(self._data).__name__}, and reading from it might "
                "change the run. Give it as arrays, or as a list of batches."
            )
        return _joined([as_rows(batch) for batch in self._data[:_MOST_LISTED_BATCHES]])

    @cached_property
    def _arrays(self) -> list[Array]:
        return [np.asarray(array) for array in self._examples.arrays]

    @cached_property
    def _positions(self) -> Array:
        return self._examples.order(1, shuffle=False)


def _joined(batches: list[Rows]) -> Rows:
    """The batches whose rows have the shapes of the first one's, as one."""
    shapes = [[array.shape[1:] for array in batch.arrays] for batch in batches]
    alike = [batch.arrays for batch, own in zip(batches, shapes, strict=True) if own == shapes[0]]
    joined = [np.concatenate([np.asarray(x) for x in parts]) for parts in zip(*alike, strict=True)]
    whole = copy.copy(batches[0])  # which knows its inputs' names, if they have any
    whole.arrays, whole.row_numbers = tuple(joined), None
    return whole
