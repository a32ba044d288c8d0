"""What a saved model takes and gives, and whether that suits the data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gradloom import nn
from gradloom.data.arrays.scaling import ArrayPreprocessing
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.data.tables import TablePreprocessing
from gradloom.data.text.tokenizer import Tokenizer
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, ShapeError, UsageError
from gradloom.formats.huggingface.sources import is_published
from gradloom.formats.inputs import input_form
from gradloom.train.prediction import predict

# What messages call a model: where it was loaded from, or a phrase.
Source: TypeAlias = str | Path

_DATA_OF: dict[type, str] = {
    ImagePreprocessing: "pictures",
    TablePreprocessing: "tables",
    ArrayPreprocessing: "NumPy arrays",
    Tokenizer: "text",
}


def wrong_data(model: nn.Module, path: Source, what_data_is: str) -> UsageError:
    takes = (name for kind, name in _DATA_OF.items() if isinstance(model.preprocessing, kind))
    name = next(takes, "text" if hasattr(model, "context") else "plain numbers")
    return UsageError(
        f"{path} is a model of {name}, but {what_data_is}. Give it data like its own, or train a "
        "new model."
    )


def require_accepted(model: nn.Module, path: Source, x: Array, data: str) -> None:
    """For a model without preprocessing. A layer's own error would advise changing the layer."""
    try:
        predict(model, x[:1])
    except ShapeError:
        form = input_form(model)
        if form is None:
            raise
        raise DataError(
            f"{path} takes examples of shape {form.shape}, but those of {data} have shape "
            f"{x.shape[1:]}. Use data like the model's own."
        ) from None


def text_parts(model: nn.Module, path: Source) -> tuple[Tokenizer, int]:
    """A language model's tokenizer and context."""
    tokenizer, context = model.preprocessing, getattr(model, "context", None)
    if not isinstance(context, int):
        raise UsageError(
            f"{path} is not a model of text. Train one with: gradloom train FILE.txt --out MODEL"
        )
    if tokenizer is None and is_published(path):
        raise UsageError(
            f"{path} has no tokenizer.json (a tokenizer.model is not read). Load its tokenizer "
            "with transformers, and write it into the model's folder with save_pretrained."
        )
    if not isinstance(tokenizer, Tokenizer):
        raise UsageError(
            f"{path} has no tokenizer. Save the model again, with "
            "gl.save(model, path, preprocessing=data.preprocessing)."
        )
    return tokenizer, context


def image_preprocessing(
    model: nn.Module, path: Source, data: str, shape: Shape
) -> ImagePreprocessing:
    """That of a classifier for images of `shape`. If it has none stored, its layers decide."""
    preprocessing = model.preprocessing
    if preprocessing is None:
        return ImagePreprocessing(shape, range(output_count(model, shape)))
    if not isinstance(preprocessing, ImagePreprocessing):
        raise wrong_data(model, path, f"{data} is images")
    if shape != preprocessing.shape:
        raise DataError(
            f"{path} takes images of shape {preprocessing.shape}, but those of {data} have shape "
            f"{shape}. Use data like the model's own, or train a new model."
        )
    return preprocessing


def output_count(model: nn.Module, input_shape: Shape) -> int:
    """How many numbers a model without preprocessing gives for one example."""
    return int(predict(model, np.zeros((1, *input_shape), np.float32)).size)


def class_ids(numbers: Array, labels: Sequence[Any], path: Source) -> Array:
    """The data's class numbers as positions among the model's `labels`."""
    names = [str(label) for label in labels]
    if _are_numbers(labels):
        positions = {int(name): position for position, name in enumerate(names)}
    else:
        positions = {position: position for position in range(len(names))}
    found, rows = np.unique(numbers, return_inverse=True)
    if unknown := [number for number in found.tolist() if number not in positions]:
        raise DataError(
            f"{path} knows {len(names)} classes, but the data has the label {unknown[0]}, which is "
            "none of them. Use data like the model's own, or train a new model."
        )
    ids: Array = np.array([positions[number] for number in found.tolist()], np.int32)[rows.ravel()]
    return ids


def class_order_remarks(labels: Sequence[Any] | None) -> list[str]:
    """What `class_ids` assumes for a model whose labels are names."""
    if labels is None or _are_numbers(labels):
        return []
    return [f"The data's classes are numbers, taken in the model's order: 0 is {labels[0]!r}."]


def _are_numbers(labels: Sequence[Any]) -> bool:
    return all(str(label).removeprefix("-").isdecimal() for label in labels)


def taking_images(model: nn.Module) -> nn.Module:
    """A dense network without preprocessing may expect each image as one row."""
    if model.preprocessing is not None or not isinstance(model, nn.Sequential):
        return model
    return nn.Sequential(nn.Flatten(), *model) if isinstance(model[0], nn.Linear) else model
