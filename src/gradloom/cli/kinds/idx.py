"""Data sets that are known by name, and folders of IDX files."""

import os
import re
from pathlib import Path

import numpy as np

from gradloom.backends.device import DeviceKind
from gradloom.cli import recipes
from gradloom.cli.answers import Answers, answer
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Job, Kind
from gradloom.cli.output import tell
from gradloom.cli.saved import class_ids, image_preprocessing, taking_images
from gradloom.cli.scoring import Evaluation, commonest_class, score_classifier
from gradloom.data.arrays.idx import LabelledImages, find_parts, idx, read_part
from gradloom.data.arrays.named import SOURCES, named_part
from gradloom.data.dataset import Dataset
from gradloom.data.examples import Rows
from gradloom.data.images.files import has_pictures
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.formats.loading import load
from gradloom.nn import Module

_IDX_NAME = re.compile(r"(idx\d?|ubyte)(\.gz)?$", re.IGNORECASE)


class Idx(Kind):
    name = "a set of IDX images"

    def recognises(self, flags: DataFlags, model: Module | None) -> bool:
        """A name wins over a path of the same spelling, which is reached as ./mnist."""
        data = flags.data
        if data in SOURCES:
            return True
        if os.path.isdir(data):
            names = [x.name.lower() for x in Path(data).glob("[!.]*") if _IDX_NAME.search(x.name)]
            has_images = any("image" in name for name in names)
            return has_images or (bool(names) and not has_pictures(Path(data)))
        if data.lower().endswith(("ubyte", "ubyte.gz")):
            raise DataError(f"{data} is one IDX file. Name the folder of the images and labels.")
        return False

    def job(self, flags: TrainFlags, device_kind: DeviceKind) -> Job:
        file = self.model_file(flags, list(recipes.IMAGE_NETWORKS))
        train, test = _train_and_test(flags.data)
        model: Module
        if file is None:
            classes = max(int(train[1].max()), int(test[1].max())) + 1
            if classes == 1:
                raise DataError(f"Every label in {flags.data} is 0, so there is nothing to learn.")
            names = _class_names(flags.data) or range(classes)
            preprocessing = ImagePreprocessing(train[0].shape[1:], names)
            # Pixels that evaluate and predict would refuse are refused before the training.
            train, test = (
                (preprocessing.inputs(images), labels) for images, labels in (train, test)
            )
            model = recipes.IMAGE_NETWORKS[flags.model or "cnn"](preprocessing.shape, classes)
        else:
            model = taking_images(load(file))
            preprocessing = image_preprocessing(model, file, flags.data, train[0].shape[1:])
            train, test = (
                _encoded(part, preprocessing, file, flags.data) for part in (train, test)
            )
        batch_size = flags.batch_size or recipes.IMAGE_BATCH_SIZE
        steps_in_epoch = -(-len(train[0]) // batch_size)
        steps = flags.length(steps_in_epoch, recipes.IMAGE_EPOCHS * steps_in_epoch)
        description = (
            f"{len(train[0]):,} images of shape {preprocessing.shape} to train on, and "
            f"{len(test[0]):,} for validation, in {len(preprocessing.labels):,} classes."
        )
        validation = Rows([test[0]], test[1])
        validation.row_numbers = _held_out_rows(flags.data, len(train[0]), len(test[0]))
        return Job(
            flags.model or "cnn",
            model,
            Dataset(train, validation, preprocessing, description),
            recipes.image_optimizer(model, flags.lr or recipes.LEARNING_RATE, steps),
            batch_size,
            steps,
            commonest_class(train[1], test[1], preprocessing.labels),
        )

    def evaluation(self, flags: EvaluateFlags, model: Module) -> Evaluation:
        model = taking_images(model)
        part = _everything(flags.data) if flags.all else _held_out(flags.data)
        preprocessing = image_preprocessing(model, flags.model, flags.data, part[0].shape[1:])
        subject = flags.describe_part(f"{len(part[0]):,} images", is_held_out=not flags.all)
        examples = _encoded(part, preprocessing, flags.model, flags.data)
        return score_classifier(subject, model, examples, preprocessing.labels, flags)

    def answers(self, flags: PredictFlags, model: Module) -> Answers:
        if flags.data in SOURCES:
            name, (images, _) = "test", named_part(flags.data, "test")
        else:
            files = find_parts(Path(flags.data))
            name = "test" if "test" in files else "train"
            images, _ = read_part(*files[name])
        if model.preprocessing is not None:
            image_preprocessing(model, flags.model, flags.data, images.shape[1:])
        tell(f"Predicting for the {len(images):,} images of the {name} part of {flags.data}.")
        return answer(taking_images(model), images, flags, {"row": np.arange(len(images))})


def _train_and_test(data: str) -> tuple[LabelledImages, LabelledImages]:
    """Without a test part, a tenth is held out."""
    if data in SOURCES:
        return named_part(data, "train"), named_part(data, "test")
    train, test = idx(data)
    return _hold_out_tenth(train, data) if test is None else (train, test)


def _held_out(data: str) -> LabelledImages:
    """The second part of `_train_and_test`, without reading more than it must."""
    if data in SOURCES:
        return named_part(data, "test")
    files = find_parts(Path(data))
    if "test" in files:
        return read_part(*files["test"])
    return _hold_out_tenth(read_part(*files["train"]), data)[1]


def _everything(data: str) -> LabelledImages:
    if data in SOURCES:
        parts = list(_train_and_test(data))
    else:
        parts = [read_part(*pair) for pair in find_parts(Path(data)).values()]
    images, labels = zip(*parts, strict=True)
    if len({part.shape[1:] for part in images}) > 1:
        raise DataError(
            f"The two parts of {data} have images of different shapes. Leave out --all."
        )
    return np.concatenate(images), np.concatenate(labels)


def _hold_out_tenth(part: LabelledImages, data: str) -> tuple[LabelledImages, LabelledImages]:
    images, labels = part
    if len(images) < 2:
        raise DataError(f"{data} has one image, which leaves none to validate on. Add more.")
    held_out, kept = np.split(_drawn_order(len(images)), [max(len(images) // 10, 1)])
    return (images[kept], labels[kept]), (images[held_out], labels[held_out])


def _drawn_order(count: int) -> Array:
    """Files are often sorted by class. The draw ignores --seed, so `evaluate` can repeat it."""
    return np.random.RandomState(0).permutation(count)


def _held_out_rows(data: str, trained: int, held_out: int) -> Array:
    """The number of each validation image in its file, as `predict` counts them."""
    if data in SOURCES or "test" in find_parts(Path(data)):
        return np.arange(held_out)
    return _drawn_order(trained + held_out)[:held_out]


def _class_names(data: str) -> tuple[str, ...] | None:
    return SOURCES[data].class_names if data in SOURCES else None


def _encoded(
    part: LabelledImages, preprocessing: ImagePreprocessing, file: Path, data: str
) -> LabelledImages:
    """`part` as the saved model takes it, which may have been trained on other kinds of data."""
    (images, numbers), labels, names = part, preprocessing.labels, _class_names(data)
    if names is not None and set(names) <= set(labels):
        ids = np.array([labels.index(name) for name in names], np.int32)[numbers]
    else:
        ids = class_ids(numbers, labels, file)
    return preprocessing.inputs(images), ids
