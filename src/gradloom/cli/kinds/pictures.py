"""A folder with a subfolder of pictures for each class; to predict, any pictures."""

import dataclasses
import functools
import os
import re
from pathlib import Path

import numpy as np

from gradloom import nn
from gradloom.cli.answers import Answers, predictions, raw_columns, result_columns
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Kind
from gradloom.cli.output import tell
from gradloom.cli.resuming import checkpoint_path
from gradloom.data.images.decoding import describe_unreadable
from gradloom.data.images.files import has_pictures, is_picture_file
from gradloom.data.images.folder import (
    PictureDataset,
    as_first_released,
    first_channel,
    pictures_to_evaluate,
    read_folder,
)
from gradloom.data.images.listing import Listing
from gradloom.data.images.pixels import ImagePreprocessing
from gradloom.data.images.sorting import SORTED_PICTURES, require_outside, sort_images
from gradloom.data.tables.read_options import ReadOptions
from gradloom.data.tables.wording import counted
from gradloom.data.trained_examples import flattery_warnings
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, UsageError
from gradloom.formats.trained_inputs import trained_inputs
from gradloom.outputs import claiming
from gradloom.recipes.evaluation import Evaluation, score_classifier, score_numbers
from gradloom.recipes.image import image_recipe
from gradloom.recipes.job import Job
from gradloom.recipes.saved import output_count, taking_images, wrong_data
from gradloom.train.checkpoints.file import read_outline
from gradloom.train.checkpoints.fingerprint import is_same_data
from gradloom.train.metrics.reports import targets_and_outputs

_READ_OPTIONS = [field.name for field in dataclasses.fields(ReadOptions)]


class Pictures(Kind):
    name = "pictures"
    own_flags = (
        "image_size",
        "channels",
        "no_flip",
        "no_shift",
        "limit",
        "sort_into",
        "labels",
        "task",
        *_READ_OPTIONS,
    )

    def recognises(self, flags: DataFlags, model: nn.Module | None) -> bool:
        path = Path(flags.data)
        if path.is_dir() and not has_pictures(path):
            raise DataError(
                f"{path} has no pictures, IDX files or text files, which a folder is read for. "
                "For a table or arrays, name the file itself."
            )
        return path.is_dir() or is_picture_file(path)

    def job(self, flags: TrainFlags) -> Job:
        saved = self.saved_model(flags, ["resnet18", "cnn", "mlp"])
        saved = None if saved is None else taking_images(saved)
        read = functools.partial(
            read_folder,
            _folder_of_classes(flags.data),
            listing=_listing(flags),
            size=_size(flags.image_size),
            channels=flags.channels,
            flip=not flags.no_flip,
            shift=not flags.no_shift,
            limit=flags.limit,
            seed=flags.seed,
        )
        known = None if saved is None else _picture_preprocessing(saved, flags)
        dataset = read(preprocessing=known, may_add_ranges=True)
        preprocessing = dataset.preprocessing
        if saved is not None:
            saved.preprocessing = preprocessing
        network = flags.model if saved is None else saved
        earlier = as_first_released(preprocessing)
        recipe = image_recipe(dataset, network)
        if earlier != preprocessing and _resumes_other_data(flags, recipe.dataset):
            recipe = image_recipe(read(preprocessing=earlier), network)
        if saved is not None:
            recipe.description = str(flags.model)
        return recipe.job(flags.overrides)

    def evaluation(self, flags: EvaluateFlags, model: nn.Module) -> Evaluation:
        model = taking_images(model)
        preprocessing = _picture_preprocessing(model, flags)
        pictures, part, unreadable = pictures_to_evaluate(
            _folder_of_classes(flags.data), preprocessing, _listing(flags), everything=flags.all
        )
        if unreadable:
            tell(f"Warning: {describe_unreadable(unreadable.items())}")
        if not flags.all:
            tell(
                *flattery_warnings(preprocessing.split, first_channel(pictures.pixels), "pictures")
            )
        subject = f"{counted(len(pictures), 'picture')}: {part}"
        if not preprocessing.labels:
            targets, outputs = targets_and_outputs(model, pictures, **flags.running)
            truth, answers = preprocessing.answers(targets), preprocessing.answers(outputs)
            return score_numbers(subject, truth, answers, targets, outputs)
        return score_classifier(subject, model, pictures, preprocessing.labels, **flags.running)

    def answers(self, flags: PredictFlags, model: nn.Module) -> Answers:
        if flags.sort_into is None:
            return self._answers(flags, model)
        _require_sortable(Path(flags.data), flags.sort_into)
        with claiming(flags.sort_into, SORTED_PICTURES, role="--sort-into"):
            return self._answers(flags, model)

    def _answers(self, flags: PredictFlags, model: nn.Module) -> Answers:
        if model.preprocessing is None:
            model = taking_images(model)
            shape = _given_shape(model, flags)
            if output_count(model, shape) == 1:
                flags.refuse(["sort_into"], f"needs classes, but {flags.model} gives one number")
            model.preprocessing = _RawOutputs(shape, [0])
            found = predictions(model, flags.data, flags)
            results = raw_columns(model, found.answers.astype(np.float32), flags)  # None is NaN
        else:
            if not _picture_preprocessing(model, flags).labels:
                flags.refuse(["sort_into"], f"needs classes, but {flags.model} gives one number")
            found = predictions(model, flags.data, flags)
            results = result_columns(found.answers, found.probabilities, found.labels, flags)
        assert found.files is not None
        for row, reason in found.unreadable.items():
            tell(f"Warning: {found.files[row]} has no prediction: {reason}.")
        if flags.sort_into is not None:
            copies = sort_images(found.files, results["prediction"], flags.sort_into)
            tell(f"Copied {counted(sum(map(bool, copies)), 'picture')} into {flags.sort_into}.")
        return Answers({"file": [str(file) for file in found.files]}, results)


class _RawOutputs(ImagePreprocessing):
    """Reads pictures for a model that has no preprocessing, and leaves its outputs as they are."""

    def answers(self, outputs: Array) -> Array:
        return outputs

    def probabilities(self, outputs: Array) -> None:
        return None


def _listing(flags: TrainFlags | EvaluateFlags) -> Listing | None:
    if flags.labels is None:
        flags.refuse(
            ["task", *_READ_OPTIONS], "is for a table. Name one of file names with --labels"
        )
        return None
    options = ReadOptions(**flags.given(_READ_OPTIONS))
    return Listing(flags.labels, flags.sole_target, getattr(flags, "task", None), options)


def _resumes_other_data(flags: TrainFlags, dataset: PictureDataset) -> bool:
    outline = read_outline(checkpoint_path(flags.out)) if flags.resume and flags.out else None
    match outline:
        case {"settings": dict(settings)}:
            return not is_same_data(settings, dataset.train)
    return False


def _folder_of_classes(data: str) -> Path:
    if not os.path.isdir(data):
        raise DataError(
            f"{data} is one picture, which does not say its class. Name a folder that has a "
            "subfolder of pictures for each class."
        )
    return Path(data)


def _size(text: str | None) -> tuple[int, int] | None:
    """The height and the width. People name the width first."""
    if text is None:
        return None
    match = re.fullmatch(
        r"([1-9]\d{0,5})(?:[x\N{MULTIPLICATION SIGN}]([1-9]\d{0,5}))?", text.lower()
    )
    if match is None:
        raise UsageError(f"--image-size is a side or WIDTHxHEIGHT, as in 128x96, but got {text}.")
    return int(match[2] or match[1]), int(match[1])


def _picture_preprocessing(
    model: nn.Module, flags: TrainFlags | EvaluateFlags | PredictFlags
) -> ImagePreprocessing:
    preprocessing = model.preprocessing
    if preprocessing is None:
        shape = _given_shape(model, flags)
        return ImagePreprocessing(shape, range(output_count(model, shape)))
    if not isinstance(preprocessing, ImagePreprocessing):
        raise wrong_data(model, str(flags.model), f"{flags.data} is pictures")
    flags.refuse(
        ["image_size"], f"is for a model that does not know its size, as {flags.model} does"
    )
    return preprocessing


def _given_shape(model: nn.Module, flags: TrainFlags | EvaluateFlags | PredictFlags) -> Shape:
    """The shape of a picture for a model without preprocessing, from its layers or the flag."""
    size = _size(flags.image_size)
    opening = model[0] if isinstance(model, nn.Sequential) else None
    if size is None and isinstance(opening, nn.Reshape) and len(opening.shape) == 3:
        return tuple(opening.shape)  # an imported model starts by saying its input's shape
    match trained_inputs(model):
        case [((_, _, 1 | 3) as shape, _)] if size is None:
            return tuple(shape)
    if size is None:
        raise UsageError(
            f"{flags.model} does not say what size of picture it takes. Add --image-size N, or "
            "WIDTHxHEIGHT."
        )
    first = next((x for x in model.modules() if isinstance(x, nn.Linear | nn.Conv2d)), None)
    if isinstance(first, nn.Linear):
        return (*size, 3 if first.in_features == 3 * size[0] * size[1] else 1)
    return (*size, first.in_channels if isinstance(first, nn.Conv2d) else 3)


def _require_sortable(source: Path, folder: Path) -> None:
    require_outside(source, folder)
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(
            f"Cannot write --sort-into {folder}: {existing} is not a folder that you can write "
            "to. Name another."
        )
