"""`gl.predict`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gradloom.data.dataset import Dataset
from gradloom.data.examples import Examples, Rows
from gradloom.data.preprocessing import Preprocessing
from gradloom.dtypes import Array
from gradloom.errors import DataError, ShapeError, UsageError
from gradloom.tensors.compile import compile
from gradloom.tensors.context import no_grad
from gradloom.tensors.tensor import Tensor
from gradloom.train.arguments import accepts, in_mode, require_count, require_model
from gradloom.train.forms import as_source, as_values, is_array, is_batch, is_pair, split_pair


def predict(
    model: Callable[..., Any], data: Any, *, batch_size: int = 128, precision: str = "f32"
) -> Array:
    """The model's output for each row of `data`, in order, computed in eval mode.

    `data` is the input alone, or any form that `fit` takes, whose targets are ignored. A model
    with stored preprocessing takes raw input and gives answers, such as labels.
    """
    require_model(model)
    batch_size = require_count("batch_size", batch_size)
    preprocessing: Preprocessing | None = getattr(model, "preprocessing", None)
    forward = compile(lambda *inputs: model(*inputs), precision=precision)
    results = []
    with in_mode(model, training=False), no_grad():
        for inputs in _batches(model, data, batch_size, preprocessing):
            outputs = _read(forward(*inputs))
            results.append(outputs if preprocessing is None else preprocessing.answers(outputs))
    if not results:
        raise DataError("The data gave no batches, so there is nothing to predict.")
    if len(shapes := {result.shape[1:] for result in results}) > 1:
        raise ShapeError(
            f"The batches give rows of different shapes, {sorted(shapes)}, which do not make one "
            "array. Call gl.predict on each batch."
        )
    return np.concatenate(results)


def _read(output: object) -> Array:
    if not isinstance(output, Tensor) or output.ndim == 0:
        found = "a single number" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise UsageError(
            f"gl.predict needs one tensor with a row for each example, but the model returns "
            f"{found}. Pass a function that picks the output, such as lambda x: model(x)[0]."
        )
    return output.numpy()


def _batches(
    model: Callable[..., Any], data: Any, batch_size: int, preprocessing: Preprocessing | None
) -> Iterator[tuple[Any, ...]]:
    if isinstance(data, Examples):
        yield from (inputs for inputs, _ in data.batches(batch_size))
        return
    for part in [data] if _is_one_part(data) else _parts(data):
        inputs = _arguments(model, part)
        if preprocessing is not None:
            inputs = (preprocessing.inputs(inputs[0]), *inputs[1:])
        rows = Rows([as_values(values) for values in inputs], None)
        yield from (batch for batch, _ in rows.batches(batch_size))


def _is_one_part(data: Any) -> bool:
    """A list is rows, unless its items are (inputs, targets)."""
    if isinstance(data, list):
        return not (data and is_batch(data[0]) and is_batch(data[-1]))
    if isinstance(data, tuple):
        return not (data and is_batch(data[-1]))
    return is_array(data) or isinstance(data, str)


def _parts(data: Any) -> Iterable[Any]:
    if isinstance(data, Dataset | dict) or not isinstance(data, Iterable):
        as_source(data)  # says which forms there are
    # PyTorch's DataLoader gives each batch as a list.
    return (_collated(part) if isinstance(part, list) else part for part in data)


def _collated(part: list[Any]) -> Any:
    if is_batch(part):
        return split_pair(part)
    return tuple(part) if all(map(is_array, part)) else part


def _arguments(model: Callable[..., Any], part: Any) -> tuple[Any, ...]:
    if not isinstance(part, tuple):
        return (part,)
    # (a, b) is inputs and targets, unless the model cannot do with one input.
    if is_pair(part) and (isinstance(part[0], tuple) or part[1] is None or accepts(model, 1)):
        return split_pair(part)[0]
    return part
