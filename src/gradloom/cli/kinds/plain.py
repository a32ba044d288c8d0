"""Trains a model that has no preprocessing, such as an imported one, on numbers as they are."""

import dataclasses

import numpy as np

from gradloom import nn
from gradloom.cli import recipes
from gradloom.cli.flags import TrainFlags
from gradloom.cli.kinds.kind import Job
from gradloom.cli.saved import ends_in
from gradloom.cli.scoring import commonest_class, is_binary, require_classes, training_mean
from gradloom.data.arrays.examples import Part, divide
from gradloom.data.arrays.files import SomeRows
from gradloom.data.dataset import Dataset
from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.nn.functional import binary_cross_entropy
from gradloom.recipes.table.settings import TableRecipe
from gradloom.train.prediction import predict


def plain_job(flags: TrainFlags, model: nn.Module, parts: dict[str, Part]) -> Job:
    """The task follows from the model's outputs, as it does in `score_raw`."""
    flags.refuse(
        ["task", "type", "missing", "keep_case", "validation"],
        f"is for a model with preprocessing, which {flags.model} lacks",
    )
    both = divide(parts, flags.data, flags.seed, None)[:2]
    output = predict(model, both[0].x[:1])[0]
    width = both[0].y.shape[1]
    has_two_classes = all(is_binary(model, output.size, part.y) for part in both)
    targets: list[Array]
    if width == output.size and not has_two_classes:
        if ends_in(model, nn.Softmax):
            raise DataError(
                f"{flags.model} ends in a softmax, but the targets of {flags.data} are no classes. "
                "Give one class number, or one one-hot row, for each example."
            )
        task = "regression"
        targets = [part.y.astype(np.float32).reshape(-1, *output.shape) for part in both]
        baseline = training_mean(*(part.y[part.rows] for part in both))
    else:
        task, classes = "classification", 2 if has_two_classes else output.size
        for part in both:
            require_classes(part.y, classes, flags.data)
        targets = [part.y[:, 0].astype(np.int32) for part in both]
        train, held_out = (ids[part.rows] for ids, part in zip(targets, both, strict=True))
        baseline = commonest_class(train, held_out, range(classes))

    examples = [SomeRows((part.x, y), part.rows) for part, y in zip(both, targets, strict=True)]
    description = (
        f"{len(examples[0]):,} examples to train on, and {len(examples[1]):,} for validation. "
        f"{flags.model} has no preprocessing, so their numbers are taken as they are.\n"
        f"Task: {task} (outputs: {output.size:,})."
    )
    settings = flags.given(["epochs", "steps", "batch_size", "lr"])
    settings.setdefault("lr", recipes.LEARNING_RATE)  # a new table model's would undo its training
    recipe = TableRecipe.for_rows(
        len(examples[0]), both[0].x[0].size, output.size, task, **settings
    )
    dataset = Dataset(examples[0], examples[1], None, description)
    job = Job.of_recipe(recipe, str(flags.model), model, dataset, baseline)
    return dataclasses.replace(job, loss=binary_cross_entropy) if has_two_classes else job
