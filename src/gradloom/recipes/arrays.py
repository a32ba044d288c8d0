"""The run for NumPy arrays: a table's, with a CNN where the examples are pictures."""

import dataclasses
import math

from gradloom import nn
from gradloom.data.arrays.examples import (
    Known,
    Subset,
    divide,
    encoded,
    is_picture,
    learn_preprocessing,
    may_validate_on_learnt_rows,
    with_split,
)
from gradloom.data.arrays.scaling import Scaling
from gradloom.data.dataset import Dataset
from gradloom.data.trained_examples import UNKNOWN_EXAMPLES
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, UsageError
from gradloom.recipes.baselines import commonest_class, training_mean
from gradloom.recipes.job import Job
from gradloom.recipes.networks import IMAGE_EPOCHS, LEARNING_RATE, cnn
from gradloom.recipes.overrides import Overrides, refuse
from gradloom.recipes.saved import Source, class_ids, class_order_remarks, wrong_data
from gradloom.recipes.table.settings import TableSettings

_PICTURES_SEEN = 100_000  # in all epochs of a default run together
_MOST_PICTURE_EPOCHS = 40


def array_job(
    parts: dict[str, Subset],
    data: str,
    name: str | None,
    saved: nn.Module | None,
    overrides: Overrides,
    *,
    task: str | None,
    seed: int,
) -> Job:
    """`parts` come from the file `data`. `name` is that of the `saved` model, or of a new one."""
    warnings = []
    if saved is None:
        train, held_out, split = divide(parts, data, seed, None)
        preprocessing = learn_preprocessing(train, held_out, task, split, data)
    else:
        refuse({"task": task}, f"is for a new model, but {name} has its task already")
        known = array_preprocessing(saved, str(name), data)
        train, held_out, split = divide(parts, data, seed, known.split)
        preprocessing = with_split(known, split)
        if may_validate_on_learnt_rows(known.split, split):
            warnings.append(UNKNOWN_EXAMPLES)
    targets, held_out_targets = (
        learnt_targets(part, preprocessing, str(name), data) for part in (train, held_out)
    )
    both = targets[train.rows], held_out_targets[held_out.rows]
    labels, shape = preprocessing.labels, preprocessing.shape
    if labels is None:
        task, outputs, baseline = "regression", targets.shape[1], training_mean(*both)
    else:
        task, outputs, baseline = "classification", len(labels), commonest_class(*both, labels)
    dataset = Dataset(
        encoded(train, targets, preprocessing),
        encoded(held_out, held_out_targets, preprocessing),
        preprocessing,
        f"{len(train.rows):,} examples of shape {shape} to train on, and "
        f"{len(held_out.rows):,} for validation.\nTask: {task} (outputs: {outputs:,}).",
    )
    if is_picture(shape):
        overrides = _for_pictures(overrides, len(train.rows))
    settings = TableSettings.for_rows(len(train.rows), math.prod(shape), outputs, task, overrides)
    name, model = _network(name, settings, shape) if saved is None else (str(name), saved)
    model.preprocessing = preprocessing
    job = settings.job(name, model, dataset, baseline, starts_trained=saved is not None)
    return dataclasses.replace(
        job, remarks=[*class_order_remarks(labels), *warnings], notes=warnings
    )


def array_preprocessing(model: nn.Module, source: Source, data: str) -> Known:
    if not isinstance(model.preprocessing, Known):
        raise wrong_data(model, source, f"{data} is NumPy arrays")
    return model.preprocessing


def learnt_targets(part: Subset, preprocessing: Known, source: Source, data: str) -> Array:
    """As the model learns them: class ids, or scaled numbers."""
    scaling = getattr(preprocessing, "target_scaling", None)
    width = 1 if scaling is None else len(scaling.mean)
    if part.y.shape[1] != width:
        raise DataError(
            f"The targets of {data} have {part.y.shape[1]} values a row, but those of "
            f"{source} have {width}. Use data like the model's own."
        )
    if isinstance(scaling, Scaling):
        return scaling.apply(part.y)
    return class_ids(part.y[:, 0], preprocessing.labels or (), source)


def _for_pictures(overrides: Overrides, rows: int) -> Overrides:
    """A step costs far more on pictures than on a table, and they need fewer of them."""
    overrides = dataclasses.replace(overrides, lr=overrides.lr or LEARNING_RATE)
    if overrides.has_length:
        return overrides
    epochs = min(max(_PICTURES_SEEN // rows, IMAGE_EPOCHS), _MOST_PICTURE_EPOCHS)
    return dataclasses.replace(overrides, epochs=epochs)


def _network(name: str | None, settings: TableSettings, shape: Shape) -> tuple[str, nn.Module]:
    if is_picture(shape) and name != "mlp":
        return "cnn", cnn(shape, settings.outputs)
    if name == "cnn":
        raise UsageError(
            f"The cnn takes pictures of 8 by 8 pixels or more, with the channels last, but the "
            f"examples have shape {shape}. Use --model mlp."
        )
    model = settings.model()
    return settings.name, model if len(shape) == 1 else nn.Sequential(nn.Flatten(), model)
