"""The forms in which data may be given: (x, y), ((a, b), y), (x, None), dicts, or batches."""

import mmap
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from gradloom.data.dataset import Dataset
from gradloom.data.examples import Batch, Examples, Rows
from gradloom.dtypes import Array, as_array, as_dtype
from gradloom.errors import DTypeError, UsageError
from gradloom.tensors.tensor import Tensor
from gradloom.train.named import NamedRows

# Examples that can be picked in any order, or a user's own batches, which are taken as they come.
Source: TypeAlias = Examples | Iterable[Any]

_FORMS = (
    "(x, y), ((a, b), y) for several inputs, or (x, None) for a loss without targets; or a dict of "
    "the model's arguments, alone or in place of x"
)
_PIECE_BYTES = 2**22
_MOST_BYTES_LOOKED_AT = 2**32


def as_source(data: Any) -> Source:
    if isinstance(data, Examples):
        return data
    if isinstance(data, Dataset):
        raise UsageError("A Dataset has two parts. Pass data.train or data.validation.")
    if is_pair(data) or isinstance(data, Mapping):
        return as_rows(data)
    if is_array(data) or isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise UsageError(
            f"Data is {_FORMS}; or an iterable of such batches. But got {_describe(data)}."
        )
    return data


def as_rows(pair: Any) -> Rows:
    inputs, targets = split_pair((pair, None) if isinstance(pair, Mapping) else pair)
    targets = None if targets is None else as_values(targets)
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return NamedRows(_named_values(inputs[0]), targets)
    return Rows([as_values(values) for values in inputs], targets)


def _named_values(batch: Mapping[str, Any]) -> dict[str, Array | Tensor]:
    if not batch or not all(isinstance(name, str) for name in batch):
        raise UsageError(f"A dict's keys name the model's arguments, but got {_describe(batch)}.")
    named = {}
    for name, values in batch.items():
        try:
            named[name] = as_values(values)
        except DTypeError as error:
            raise DTypeError(
                f"The data's {name!r} is no array of numbers. Leave it out if the model does not "
                f"take it. {error}"
            ) from None
    return named


def as_batch(pair: Any) -> Batch:
    rows = as_rows(pair)
    return rows.split(rows.arrays)


def split_pair(pair: Any) -> tuple[tuple[Any, ...], Any]:
    """The model's arguments and the targets, not yet converted."""
    if not is_pair(pair):
        raise UsageError(f"A batch is {_FORMS}, but got {_describe(pair)}.")
    inputs, targets = pair
    # PyTorch's DataLoader turns every tuple into a list. Elsewhere, a list holds rows.
    is_collated = isinstance(pair, list) and isinstance(inputs, list) and all(map(is_array, inputs))
    return tuple(inputs) if isinstance(inputs, tuple) or is_collated else (inputs,), targets


def as_values(values: Any) -> Array | Tensor:
    """Arrays keep their type until they are uploaded, so that none is copied whole for nothing."""
    if isinstance(values, np.ndarray | Tensor):
        as_dtype(values.dtype)  # refuses strings and objects now
        return values
    return as_array(values)


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def is_pair(value: Any) -> bool:
    """Whether `value` is inputs and targets, rather than a sequence of two batches."""
    return _has_two_items(value) and not is_batch(value[1])


def is_batch(value: Any) -> bool:
    """Whether `value` is surely inputs and targets, rather than two rows of numbers."""
    if not _has_two_items(value):
        return isinstance(value, Mapping)
    inputs, targets = value
    if isinstance(inputs, Mapping):
        return not isinstance(targets, Mapping)
    if targets is None or is_array(inputs) or is_array(targets):
        return True
    return isinstance(value, tuple) and isinstance(inputs, tuple | list)


def is_single_use(source: Source | None) -> bool:
    return isinstance(source, Iterator)


def is_memory_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def arrays_at_hand(source: Source) -> dict[str, Array | Tensor]:
    """By name, the arrays that can be looked at without using up or starting an iterable."""
    if isinstance(source, list | tuple):
        return {
            f"{name} of batch {number}": array
            for number, batch in enumerate(source)
            for name, array in arrays_at_hand(as_rows(batch)).items()
        }
    if isinstance(source, NamedRows):
        return dict(zip([*map(repr, source.names), "y"], source.arrays, strict=False))
    if isinstance(source, Rows):
        inputs, targets = source.split(source.arrays)
        names = ["x"] if len(inputs) == 1 else [f"x[{at}]" for at in range(len(inputs))]
        return dict(zip(names + ["y"] * (targets is not None), source.arrays, strict=True))
    arrays = source.arrays if isinstance(source, Examples) else ()
    return {f"array {number}": array for number, array in enumerate(arrays)}


def some_inputs(examples: Examples) -> tuple[Any, ...]:
    """The model's arguments for one or more of the examples."""
    if type(examples) is Rows:  # Its arrays may be tensors, which need not come to the host.
        return examples.split(examples.arrays)[0]
    return examples.pick([np.asarray(array) for array in examples.arrays], np.zeros(1, np.int32))[0]


def in_pieces(values: Array | Tensor) -> Iterator[tuple[int, Array]]:
    """Runs of rows, each with its first row's number. Of a huge array, a sample from all over."""
    array = np.atleast_1d(np.asarray(values))
    rows = max(_PIECE_BYTES * len(array) // max(array.nbytes, 1), 1)
    stride = rows * max(-(-array.nbytes // _MOST_BYTES_LOOKED_AT), 1)
    return ((start, array[start : start + rows]) for start in range(0, len(array), stride))


def _has_two_items(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"one {type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list | dict):
        return f"a {type(value).__name__} of length {len(value)}"
    return reprlib.repr(value)
