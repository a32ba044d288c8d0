"""Training examples that are picked by position, on the host or on the device alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DataError, ShapeError
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.randomness import host_generator
from gradloom.tensors.tensor import Tensor

# The model's arguments, and the targets or None. Each is an array or a tensor.
Batch: TypeAlias = tuple[tuple[Any, ...], Any]


class Examples(ABC):
    arrays: tuple[Array | Tensor, ...]
    stays_on_host: ClassVar[bool] = False  # True if `pick` works on arrays alone
    # For each position, the number of the example's row in the user's file, if that is known.
    row_numbers: Array | None = None

    @abstractmethod
    def count(self, batch_size: int, shuffle: bool) -> int:
        """How many examples an epoch has."""

    @abstractmethod
    def order(self, batch_size: int, shuffle: bool) -> Array:
        """The int32 position of each example of a new epoch."""

    @abstractmethod
    def pick(self, arrays: Sequence[Any], positions: Any) -> Batch:
        """The examples at `positions`, from `self.arrays` as all arrays or as all tensors."""

    def augment(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inputs with random changes. Only a training step calls it, on the device."""
        return inputs

    def batches(self, batch_size: int, shuffle: bool = False) -> Iterator[Batch]:
        """One epoch, as NumPy arrays."""
        arrays = [np.asarray(array) for array in self.arrays]
        order = self.order(batch_size, shuffle)
        for start in range(0, len(order), batch_size):
            yield self.pick(arrays, order[start : start + batch_size])


class Rows(Examples):
    """One example in each row of the inputs and the targets."""

    def __init__(self, inputs: Sequence[Array | Tensor], targets: Array | Tensor | None) -> None:
        self.arrays = (*inputs,) if targets is None else (*inputs, targets)
        self._has_targets = targets is not None
        self.row_numbers = getattr(inputs[0], "row_numbers", None) if inputs else None
        shapes = [array.shape for array in self.arrays]
        if () in shapes or len({shape[0] for shape in shapes}) > 1:
            raise ShapeError(
                "Inputs and targets need one row for each example along their first axis, but "
                f"their shapes are {', '.join(map(str, shapes))}."
            )
        if len(self) == 0:
            raise DataError(f"The data has no rows: its shape is {shapes[0]}.")

    def __len__(self) -> int:
        return len(self.arrays[0])

    def count(self, batch_size: int, shuffle: bool) -> int:
        return len(self)

    def order(self, batch_size: int, shuffle: bool) -> Array:
        rows = host_generator().permutation(len(self)) if shuffle else np.arange(len(self))
        return rows.astype(np.int32)

    def pick(self, arrays: Sequence[Any], positions: Any) -> Batch:
        return self.split([array[positions] for array in arrays])

    def split(self, arrays: Sequence[Any]) -> Batch:
        """Values that stand for `self.arrays`, as inputs and targets."""
        return (tuple(arrays[:-1]), arrays[-1]) if self._has_targets else (tuple(arrays), None)


class TokenWindows(Examples):
    """Runs of `context` tokens, each with the same run one token later as its target.

    In order, the windows follow one another. Shuffled, they start anywhere, and an epoch has
    about as many. Only the tokens are stored, never the windows. Each window opens with
    `first_ids`, because a model that gets them before every prompt relies on them.
    """

    def __init__(self, tokens: Array, context: int, first_ids: Sequence[int] = ()) -> None:
        self.arrays = (tokens,)
        self.tokens = tokens
        self.context = context
        self.first_ids = tuple(first_ids)

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.context

    def count(self, batch_size: int, shuffle: bool) -> int:
        # Random windows come in whole batches: a shorter last one would be compiled for nothing.
        return -(-len(self) // batch_size) * batch_size if shuffle else len(self)

    def order(self, batch_size: int, shuffle: bool) -> Array:
        count = self.count(batch_size, shuffle)
        if shuffle:
            return host_generator().integers(
                len(self.tokens) - self.context, size=count, dtype="i4"
            )
        return np.arange(count, dtype=np.int32) * self.context

    def pick(self, arrays: Sequence[Any], positions: Any) -> Batch:
        (tokens,) = arrays
        offsets = arange(self.context) if isinstance(tokens, Tensor) else np.arange(self.context)
        places = positions[:, None] + offsets  # [batch, context]
        if not self.first_ids:
            return (tokens[places],), tokens[places + 1]
        places = places - len(self.first_ids)
        return (self._opened(tokens, places, offsets),), self._opened(
            tokens, places + 1, offsets + 1
        )

    def _opened(self, tokens: Any, places: Any, offsets: Any) -> Any:
        """`tokens[places]`, with `first_ids` at the first `offsets` of each window."""
        choose: Any = where if isinstance(tokens, Tensor) else np.where
        window = tokens[choose(places < 0, 0, places)]
        for offset, token in enumerate(self.first_ids):
            window = choose(offsets == offset, token, window)
        return window
