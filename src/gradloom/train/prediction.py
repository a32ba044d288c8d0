"""`gl.predict`."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np

from gradloom.checks import checked_count
from gradloom.data.dataset import Dataset
from gradloom.data.examples import Examples, Rows
from gradloom.data.images.decoding import Picture, describe_unreadable, read_pictures
from gradloom.data.images.pixels import ImagePreprocessing, list_pictures
from gradloom.data.preprocessing import Preprocessing
from gradloom.data.tables.preprocessing import TablePreprocessing
from gradloom.dtypes import Array
from gradloom.errors import DataError, Float16RangeError, ShapeError, UsageError
from gradloom.nn.activations import Softmax
from gradloom.nn.containers import last_layer
from gradloom.tensors.context import no_grad
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import compile, expect_short_batch
from gradloom.train.arguments import accepts, in_mode, require_model
from gradloom.train.float16_range import find_overflow, is_f16
from gradloom.train.forms import (
    as_rows,
    as_source,
    as_values,
    is_array,
    is_batch,
    is_pair,
    split_pair,
)
from gradloom.train.named import call, main_output

Shares = Literal["none", "largest", "all"]  # Which of each row's probabilities are kept.


@dataclass(frozen=True)
class Predictions:
    """What `gl.predict` finds out. The arrays and `files` have a row for each example."""

    answers: Array
    probabilities: Array | None  # [rows, classes], for a classifier with stored preprocessing
    labels: tuple[Any, ...] | None  # the class of each column of `probabilities`
    files: list[Path] | None  # if the data was picture files
    unreadable: dict[int, str]  # why, by row. There the answer is None and the probabilities NaN
    # For a table's numbers, the ends of each answer's 90% prediction interval: [rows, 2], or
    # [rows, targets, 2] for several targets.
    intervals: Array | None = None


@overload
def predict(
    model: Callable[..., Any],
    data: Any,
    *,
    batch_size: int = ...,
    precision: str = ...,
    details: Literal[False] = ...,
) -> Array: ...
@overload
def predict(
    model: Callable[..., Any],
    data: Any,
    *,
    batch_size: int = ...,
    precision: str = ...,
    details: Literal[True],
) -> Predictions: ...
def predict(
    model: Callable[..., Any],
    data: Any,
    *,
    batch_size: int = 128,
    precision: str = "f32",
    details: bool = False,
) -> Array | Predictions:
    """The model's output for each row of `data`, in order, computed in eval mode.

    `data` is the input alone, or any form that `fit` takes, whose targets are ignored. A model
    with stored preprocessing takes raw input, such as a table or a folder of pictures, and gives
    answers, such as labels. With `details`, they come with their probabilities, intervals
    and files.
    """
    kept: Shares = "all" if details else "none"
    found = find_answers(model, data, kept, batch_size=batch_size, precision=precision)
    return found if details else found.answers


def find_answers(
    model: Callable[..., Any],
    data: Any,
    kept: Shares,
    *,
    batch_size: int = 128,
    precision: str = "f32",
) -> Predictions:
    """`predict`. With "largest", the probabilities are [rows, 1] for any number of classes."""
    require_model(model)
    batch_size = checked_count("batch_size", batch_size)
    preprocessing: Preprocessing | None = getattr(model, "preprocessing", None)
    pictures: list[Picture] = []
    unreadable: dict[int, str] = {}
    if isinstance(preprocessing, ImagePreprocessing) and preprocessing.reads(data):
        pictures = list_pictures(data)
        batches = _picture_batches(pictures, batch_size, preprocessing, unreadable)
    else:
        batches = _batches(model, data, batch_size, preprocessing)

    forward = compile_forward(model, pictures or data, batch_size, precision)
    answers, share, has_shares = [], None, kept != "none"
    # Probabilities may fill much of the memory. This grows in place, where a list of batches
    # would have to be copied whole.
    shares = bytearray()
    with in_mode(model, training=False), no_grad():
        for inputs in batches:
            outputs = _read(forward(inputs))
            is_suspect = is_f16(precision) and not np.isfinite(outputs).all()
            if is_suspect and (finding := find_overflow(model, [inputs])):
                raise Float16RangeError(finding)
            answers.append(outputs if preprocessing is None else preprocessing.answers(outputs))
            share = preprocessing.probabilities(outputs) if preprocessing and has_shares else None
            if share is not None:
                share = outputs if isinstance(last_layer(model), Softmax) else share
                share = share.max(-1, keepdims=True) if kept == "largest" else share
                shares += share.tobytes()
    result, probabilities = _joined(answers), None
    if share is not None:
        probabilities = np.frombuffer(shares, share.dtype).reshape(-1, *share.shape[1:])

    if unreadable:
        message = describe_unreadable((pictures[row], why) for row, why in unreadable.items())
        if len(unreadable) == len(pictures):
            raise DataError(message)
        if kept == "none":  # The caller will not look at the reasons.
            warnings.warn(message, stacklevel=3)
        result = result.astype(object)
        result[list(unreadable)] = None
        if probabilities is not None:
            probabilities[list(unreadable)] = np.nan
    labels = getattr(preprocessing, "labels", None)
    files = [picture for picture in pictures if isinstance(picture, Path)]
    return Predictions(
        result,
        probabilities,
        tuple(labels) if labels else None,
        files if len(files) == len(result) else None,
        unreadable,
        preprocessing.bounds(result) if isinstance(preprocessing, TablePreprocessing) else None,
    )


def compile_forward(
    model: Callable[..., Any], data: Any, batch_size: int, precision: str
) -> Callable[[Any], Any]:
    """The model on a batch of inputs. The last batch of `data` will need no plan of its own."""
    forward = compile(lambda inputs: main_output(call(model, inputs)), precision=precision)
    if (rows := _expected_rows(data, batch_size)) > batch_size:
        expect_short_batch(forward, batch_size, rows % batch_size)
    return forward


def _expected_rows(data: Any, batch_size: int) -> int:
    """0 where they are not known before they are read. A wrong guess only costs a plan."""
    if isinstance(data, Examples):
        return data.count(batch_size, False)
    if isinstance(data, tuple | Mapping) and data:
        first = next(iter(data.values() if isinstance(data, Mapping) else data))
        return _expected_rows(first, batch_size)
    if isinstance(data, list):
        return len(data) if _is_one_part(data) else 0
    return next(iter(getattr(data, "shape", ())), 0)


def _joined(results: list[Array]) -> Array:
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


def _picture_batches(
    pictures: list[Picture],
    batch_size: int,
    preprocessing: ImagePreprocessing,
    unreadable: dict[int, str],
) -> Iterator[tuple[Any, ...]]:
    """Adds to `unreadable`. Such a picture goes through as a black one, so the shapes repeat."""
    for start in range(0, len(pictures), batch_size):
        batch = pictures[start : start + batch_size]
        pixels, reasons = read_pictures(batch, preprocessing.shape, preprocessing.value_ranges)
        unreadable |= {start + row: reason for row, reason in reasons.items()}
        yield (preprocessing.inputs(pixels),)


def _batches(
    model: Callable[..., Any], data: Any, batch_size: int, preprocessing: Preprocessing | None
) -> Iterator[tuple[Any, ...]]:
    if isinstance(data, Examples):
        yield from (inputs for inputs, _ in data.batches(batch_size))
        return
    if preprocessing is not None and preprocessing.reads(data):
        yield from ((inputs,) for inputs in preprocessing.batches(data, batch_size))
        return
    if isinstance(data, os.PathLike) or (isinstance(data, str) and preprocessing is None):
        raise UsageError(
            f"Got {str(data)!r}, but only a model with the preprocessing of a table or of pictures "
            "reads files. Set model.preprocessing = data.preprocessing, or pass arrays."
        )
    for part in [data] if _is_one_part(data) else _parts(data):
        inputs = _arguments(model, part)
        if isinstance(inputs[0], Mapping):
            yield from (batch for batch, _ in as_rows(inputs[0]).batches(batch_size))
            continue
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
    return is_array(data) or isinstance(data, str | Mapping)


def _parts(data: Any) -> Iterable[Any]:
    if isinstance(data, Dataset) or not isinstance(data, Iterable):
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
