"""Trains a model that has no preprocessing, such as an imported one, on numbers as they are."""

import dataclasses

import numpy as np

from gradloom import nn
from gradloom.data.arrays.examples import Subset, divide
from gradloom.data.arrays.files import SomeRows
from gradloom.data.dataset import Dataset
from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.nn.containers import last_layer
from gradloom.nn.functional import binary_cross_entropy
from gradloom.recipes.baselines import commonest_class, training_mean
from gradloom.recipes.evaluation import is_binary, require_classes
from gradloom.recipes.job import Job
from gradloom.recipes.networks import LEARNING_RATE
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.table.settings import TableSettings
from gradloom.train.prediction import predict


def plain_job(
    model: nn.Module,
    source: str,
    parts: dict[str, Subset],
    data: str,
    seed: int,
    overrides: Overrides,
) -> Job:
    """The task follows from the model's outputs, as it does in `score_raw`."""
    both = divide(parts, data, seed, None)[:2]
    output = predict(model, both[0].x[:1])[0]
    width = both[0].y.shape[1]
    has_two_classes = all(is_binary(model, output.size, part.y) for part in both)
    targets: list[Array]
    if width == output.size and not has_two_classes:
        if isinstance(last_layer(model), nn.Softmax):
            raise DataError(
                f"{source} ends in a softmax, but the targets of {data} are no classes. "
                "Give one class number, or one one-hot row, for each example."
            )
        task = "regression"
        targets = [part.y.astype(np.float32).reshape(-1, *output.shape) for part in both]
        baseline = training_mean(*(part.y[part.rows] for part in both))
    else:
        task, classes = "classification", 2 if has_two_classes else output.size
        for part in both:
            require_classes(part.y, classes, data)
        targets = [part.y[:, 0].astype(np.int32) for part in both]
        train, held_out = (ids[part.rows] for ids, part in zip(targets, both, strict=True))
        baseline = commonest_class(train, held_out, range(classes))

    examples = [SomeRows((part.x, y), part.rows) for part, y in zip(both, targets, strict=True)]
    description = (
        f"{len(examples[0]):,} examples to train on, and {len(examples[1]):,} for validation. "
        f"{source} has no preprocessing, so their numbers are taken as they are.\n"
        f"Task: {task} (outputs: {output.size:,})."
    )
    # The rate of a new table model would undo this model's training.
    overrides = dataclasses.replace(overrides, lr=overrides.lr or LEARNING_RATE)
    settings = TableSettings.for_rows(
        len(examples[0]), both[0].x[0].size, output.size, task, overrides
    )
    dataset = Dataset(examples[0], examples[1], None, description)
    job = settings.job(source, model, dataset, baseline, starts_trained=True)
    return dataclasses.replace(job, loss=binary_cross_entropy) if has_two_classes else job
