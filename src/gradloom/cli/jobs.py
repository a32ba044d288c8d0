"""Turns the data and the flags of `gradloom train` into a model and a way to train it."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from gradloom import optim
from gradloom.backends.device import DeviceKind
from gradloom.cli import files, recipes
from gradloom.data import CharacterTokenizer, ImagePreprocessing
from gradloom.data.dataset import Dataset
from gradloom.data.decoding import read_text
from gradloom.data.text_file import text_dataset
from gradloom.errors import DataError, UsageError
from gradloom.models import GPT
from gradloom.nn import Module


@dataclass(frozen=True)
class Architecture:
    """The flags that shape a new GPT. None leaves the choice to us."""

    layers: int | None
    heads: int | None
    width: int | None
    context: int | None
    dropout: float | None

    def refuse_any(self, reason: str) -> None:
        for name, value in dataclasses.asdict(self).items():
            if value is not None:
                raise UsageError(f"--{name} shapes a new GPT, but {reason}. Leave it out.")


@dataclass(frozen=True)
class Request:
    data: str
    model: str | None
    epochs: int | None
    steps: int | None
    batch_size: int | None
    lr: float
    architecture: Architecture


@dataclass(frozen=True)
class Job:
    name: str
    model: Module
    dataset: Dataset
    optimizer: optim.Optimizer
    batch_size: int
    steps: int


def prepare_job(request: Request, device_kind: DeviceKind) -> Job:
    is_text = files.data_kind(request.data) is files.DataKind.TEXT
    suitable = ["gpt"] if is_text else list(recipes.IMAGE_NETWORKS)
    name = request.model or suitable[-1]
    is_file = name not in ("gpt", *recipes.IMAGE_NETWORKS) and os.path.exists(name)
    if name not in suitable and not is_file:
        raise UsageError(
            f"For {'text' if is_text else 'images'}, --model is {', '.join(suitable)} or the path "
            f"of a model file, but got {name}."
        )
    if is_file:
        request.architecture.refuse_any(f"{name} has its shape already")
    if not is_text:
        request.architecture.refuse_any(f"{request.data} is images")
        return _image_job(request, name)
    return _text_job(request, name, recipes.TEXT_RECIPES[device_kind])


def _steps(request: Request, steps_in_epoch: int, default: int) -> int:
    return request.epochs * steps_in_epoch if request.epochs else request.steps or default


def _image_job(request: Request, name: str) -> Job:
    train, test = files.images_to_train(request.data)
    model: Module
    if name in recipes.IMAGE_NETWORKS:
        classes = max(int(train[1].max()), int(test[1].max())) + 1
        if classes == 1:
            raise DataError(f"Every label in {request.data} is 0, so there is nothing to learn.")
        preprocessing = ImagePreprocessing(train[0].shape[1:], range(classes))
        model = recipes.IMAGE_NETWORKS[name](preprocessing.shape, classes)
    else:
        model, preprocessing = files.open_image_model(Path(name), train, test)
    batch_size = request.batch_size or recipes.IMAGE_BATCH_SIZE
    steps_in_epoch = -(-len(train[0]) // batch_size)
    steps = _steps(request, steps_in_epoch, recipes.IMAGE_EPOCHS * steps_in_epoch)
    optimizer = recipes.image_optimizer(model, request.lr, steps)
    return Job(name, model, Dataset(train, test, preprocessing), optimizer, batch_size, steps)


def _text_job(request: Request, name: str, recipe: recipes.TextRecipe) -> Job:
    content = read_text(Path(request.data))
    flags = request.architecture
    saved: Module | None = None
    if name == "gpt":
        tokenizer = CharacterTokenizer.from_text(content)
        context = flags.context or min(recipe.context, max(len(content) // 10, 1))
    else:
        saved, tokenizer, context = files.open_text_model(Path(name))
        context = min(context, max(len(content) // 2, 1))
    dataset = text_dataset(content, request.data, context, tokenizer)

    batch_size = request.batch_size or recipe.batch_size
    steps_in_epoch = -(-len(dataset.train) // batch_size)
    steps = _steps(request, steps_in_epoch, recipes.default_steps(recipe.steps, steps_in_epoch))
    if saved is None:
        width = flags.width or recipe.width
        heads = flags.heads or recipes.default_heads(width, recipe.heads)
        layers = flags.layers or recipe.layers
        dropout = flags.dropout
        if dropout is None:
            dropout = recipes.default_dropout(steps, steps_in_epoch)
        model: Module = GPT(tokenizer.vocab_size, context, layers, heads, width, dropout)
        name = (
            f"a GPT of {layers} layers, {heads} heads, width {width}, context {context} and "
            f"dropout {dropout:g}"
        )
    else:
        model = saved
    optimizer = recipes.text_optimizer(model, request.lr, steps)
    return Job(name, model, dataset, optimizer, batch_size, steps)
