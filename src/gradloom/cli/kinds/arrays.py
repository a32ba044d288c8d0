"""NumPy's .npy and .npz files."""

import math
from pathlib import Path

import numpy as np

from gradloom import nn
from gradloom.backends.device import DeviceKind
from gradloom.cli import recipes
from gradloom.cli.answers import Answers, answer
from gradloom.cli.flags import DataFlags, EvaluateFlags, PredictFlags, TrainFlags
from gradloom.cli.kinds.kind import Job, Kind
from gradloom.cli.kinds.plain import plain_job
from gradloom.cli.output import tell
from gradloom.cli.saved import before_softmax, class_ids, require_accepted, wrong_data
from gradloom.cli.scoring import (
    Evaluation,
    commonest_class,
    score_classifier,
    score_numbers,
    score_raw,
    training_mean,
)
from gradloom.data.arrays.examples import (
    Known,
    Part,
    divide,
    encoded,
    is_picture,
    joined,
    learn_preprocessing,
    not_trained_on,
    read_parts,
    require_finite,
    with_split,
)
from gradloom.data.arrays.files import read_arrays
from gradloom.data.arrays.scaling import Scaling
from gradloom.data.dataset import Dataset
from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError, UsageError
from gradloom.formats.loading import load
from gradloom.recipes.table.settings import TableRecipe
from gradloom.train.metrics.reports import targets_and_outputs

_PICTURES_SEEN = 100_000  # in all epochs of a default run together
_MOST_PICTURE_EPOCHS = 40


class Arrays(Kind):
    name = "a NumPy file"
    own_flags = ("target", "task")

    def recognises(self, flags: DataFlags, model: nn.Module | None) -> bool:
        return flags.data.lower().endswith((".npy", ".npz"))

    def job(self, flags: TrainFlags, device_kind: DeviceKind) -> Job:
        file = self.model_file(flags, ["mlp", "cnn"])
        saved = None if file is None else load(file)
        parts = read_parts(Path(flags.data), flags.target)
        if saved is not None and saved.preprocessing is None:
            require_accepted(saved, Path(str(file)), next(iter(parts.values())).x, flags.data)
            return plain_job(flags, saved, parts)
        if saved is None:
            train, held_out, split = divide(parts, flags.data, flags.seed, None)
            preprocessing = learn_preprocessing(train, held_out, flags.task, split, flags.data)
        else:
            flags.refuse(["task"], f"is for a new model, but {file} has its task already")
            known = _preprocessing(saved, flags)
            train, held_out, split = divide(parts, flags.data, flags.seed, known.split)
            preprocessing = with_split(known, split)
        targets, held_out_targets = (_targets(x, preprocessing, flags) for x in (train, held_out))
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
        recipe = _recipe(flags, len(train.rows), shape, outputs, task)
        name, model = _network(flags, recipe, shape) if saved is None else (str(file), saved)
        return Job.of_recipe(recipe, name, model, dataset, baseline)

    def evaluation(self, flags: EvaluateFlags, model: nn.Module) -> Evaluation:
        parts = read_parts(Path(flags.data), flags.target)
        preprocessing = None if model.preprocessing is None else _preprocessing(model, flags)
        if flags.all:
            part, is_held_out = joined(list(parts.values())), False
        else:
            part, is_held_out = not_trained_on(
                parts, flags.data, None if preprocessing is None else preprocessing.split
            )
        subject = flags.describe_part(f"{len(part.rows):,} examples", is_held_out=is_held_out)
        if preprocessing is None:
            require_accepted(model, flags.model, part.x, flags.data)
            return score_raw(subject, model, part.x, part.y, flags)
        examples = encoded(part, _targets(part, preprocessing, flags), preprocessing)
        if preprocessing.labels is not None:
            return score_classifier(subject, model, examples, preprocessing.labels, flags)
        targets, outputs = targets_and_outputs(before_softmax(model), examples, **flags.running)
        answers = preprocessing.answers(outputs)
        return score_numbers(subject, part.y[part.rows], answers, targets, outputs)

    def answers(self, flags: PredictFlags, model: nn.Module) -> Answers:
        if model.preprocessing is not None:
            _preprocessing(model, flags)
        parts = read_arrays(Path(flags.data))
        name = next(name for name in ("test", "validation", "train") if name in parts)
        x = parts[name][0]
        require_finite(x, f"The inputs of {flags.data}")
        if len(parts) > 1:
            tell(f"Predicting for the {len(x):,} examples of the {name} part of {flags.data}.")
        x = x[:, None] if x.ndim == 1 else x
        if model.preprocessing is None:
            require_accepted(model, flags.model, x, flags.data)
        return answer(model, x, flags, {"row": np.arange(len(x))})


def _preprocessing(model: nn.Module, flags: TrainFlags | EvaluateFlags | PredictFlags) -> Known:
    if not isinstance(model.preprocessing, Known):
        raise wrong_data(model, Path(str(flags.model)), f"{flags.data} is NumPy arrays")
    return model.preprocessing


def _targets(part: Part, preprocessing: Known, flags: TrainFlags | EvaluateFlags) -> Array:
    """As the model learns them: class ids, or scaled numbers."""
    scaling = getattr(preprocessing, "target_scaling", None)
    width = 1 if scaling is None else len(scaling.mean)
    if part.y.shape[1] != width:
        raise DataError(
            f"The targets of {flags.data} have {part.y.shape[1]} values a row, but those of "
            f"{flags.model} have {width}. Use data like the model's own."
        )
    if isinstance(scaling, Scaling):
        return scaling.apply(part.y)
    return class_ids(part.y[:, 0], preprocessing.labels or (), Path(str(flags.model)))


def _recipe(flags: TrainFlags, rows: int, shape: Shape, outputs: int, task: str) -> TableRecipe:
    """A table's. A step costs far more on pictures, which also need fewer of them."""
    settings = flags.given(["epochs", "steps", "batch_size", "lr"])
    if is_picture(shape):
        settings.setdefault("lr", recipes.LEARNING_RATE)
        if flags.steps is None:
            fewest, most = recipes.IMAGE_EPOCHS, _MOST_PICTURE_EPOCHS
            settings.setdefault("epochs", min(max(_PICTURES_SEEN // rows, fewest), most))
    return TableRecipe.for_rows(rows, math.prod(shape), outputs, task, **settings)


def _network(flags: TrainFlags, recipe: TableRecipe, shape: Shape) -> tuple[str, nn.Module]:
    if is_picture(shape) and flags.model != "mlp":
        return "cnn", recipes.cnn(shape, recipe.outputs)
    if flags.model == "cnn":
        raise UsageError(
            f"The cnn takes pictures of 8 by 8 pixels or more, with the channels last, but the "
            f"examples have shape {shape}. Use --model mlp."
        )
    model = recipe.model()
    return recipe.name, model if len(shape) == 1 else nn.Sequential(nn.Flatten(), model)
