"""The run for a data set that is known by name, or a folder of IDX files."""

import numpy as np

from gradloom import nn, optim
from gradloom.data.arrays.idx import LabelledImages
from gradloom.data.arrays.idx_split import class_names, held_out_rows, train_and_test
from gradloom.data.dataset import Dataset
from gradloom.data.examples import Rows
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.errors import DataError
from gradloom.recipes.baselines import commonest_class
from gradloom.recipes.job import Job
from gradloom.recipes.networks import IMAGE_EPOCHS, IMAGE_NETWORKS, LEARNING_RATE
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.saved import (
    Source,
    class_ids,
    class_order_remarks,
    image_preprocessing,
    taking_images,
)

_BATCH_SIZE = 128


def idx_job(data: str, name: str | None, saved: nn.Module | None, overrides: Overrides) -> Job:
    """`name` is that of the `saved` model, or else of a new network."""
    name = name or "cnn"
    train, test = train_and_test(data)
    if saved is None:
        classes = max(int(train[1].max()), int(test[1].max())) + 1
        if classes == 1:
            raise DataError(f"Every label in {data} is 0, so there is nothing to learn.")
        preprocessing = ImagePreprocessing(train[0].shape[1:], class_names(data) or range(classes))
        # Pixels that evaluate and predict would refuse are refused before the training.
        train, test = ((preprocessing.inputs(images), labels) for images, labels in (train, test))
        model: nn.Module = IMAGE_NETWORKS[name](preprocessing.shape, classes)
    else:
        model = taking_images(saved)
        preprocessing = image_preprocessing(model, name, data, train[0].shape[1:])
        train, test = (encoded(part, preprocessing, name, data) for part in (train, test))
    model.preprocessing = preprocessing

    batch_size = overrides.batch_size or _BATCH_SIZE
    steps_in_epoch = -(-len(train[0]) // batch_size)
    steps = overrides.length(steps_in_epoch, IMAGE_EPOCHS * steps_in_epoch)
    description = (
        f"{len(train[0]):,} images of shape {preprocessing.shape} to train on, and "
        f"{len(test[0]):,} for validation, in {len(preprocessing.labels):,} classes."
    )
    validation = Rows([test[0]], test[1])
    validation.row_numbers = held_out_rows(data, len(train[0]), len(test[0]))
    return Job(
        name,
        model,
        Dataset(train, validation, preprocessing, description),
        _optimizer(model, overrides.lr or LEARNING_RATE, steps),
        batch_size,
        steps,
        commonest_class(train[1], test[1], preprocessing.labels),
        starts_trained=saved is not None,
        remarks=label_remarks(preprocessing, data),
    )


def encoded(
    part: LabelledImages, preprocessing: ImagePreprocessing, source: Source, data: str
) -> LabelledImages:
    """`part` as a saved model takes it, which may have been trained on other kinds of data."""
    (images, numbers), labels = part, preprocessing.labels
    if names := _shared_names(preprocessing, data):
        ids = np.array([labels.index(name) for name in names], np.int32)[numbers]
    else:
        ids = class_ids(numbers, labels, source)
    return preprocessing.inputs(images), ids


def label_remarks(preprocessing: ImagePreprocessing, data: str) -> list[str]:
    """What `encoded` had to assume."""
    return [] if _shared_names(preprocessing, data) else class_order_remarks(preprocessing.labels)


def _shared_names(preprocessing: ImagePreprocessing, data: str) -> tuple[str, ...]:
    """The names of the data's classes, if it has any and the model knows them all."""
    names = class_names(data) or ()
    return names if set(names) <= set(preprocessing.labels) else ()


def _optimizer(model: nn.Module, peak: float, steps: int) -> optim.AdamW:
    """The rate falls to zero at the end, or accuracy would swing by a point from run to run."""
    falling_steps = max(steps // 4, 1)
    return optim.AdamW(
        model.parameters(), lr=lambda step: peak * ((steps - step) / falling_steps).clip(0, 1)
    )
