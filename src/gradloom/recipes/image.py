"""The network and the settings that suit a folder of pictures."""

import dataclasses
import math
from dataclasses import dataclass, field

import numpy as np

from gradloom import models, nn, optim
from gradloom.data.images.examples import Pictures
from gradloom.data.images.folder import MEAN, STD, PictureDataset
from gradloom.errors import UsageError
from gradloom.nn.functional import cross_entropy, mse_loss
from gradloom.recipes.baselines import commonest_class, training_mean
from gradloom.recipes.job import Job
from gradloom.recipes.networks import mlp
from gradloom.recipes.overrides import Overrides
from gradloom.recipes.recipe import Recipe
from gradloom.train.callbacks import EarlyStopping
from gradloom.train.feeds import Batching
from gradloom.train.fitting import has_batch_norm

# ResNet-18 shrinks a picture 32 times, which leaves nothing of a smaller one than this.
_SMALLEST_PHOTOGRAPH = 64
_LAST_MAP_SIDE = 7  # a new CNN halves the picture until it is about this small
_WARMUP_STEPS = 20
# At a new layer's rate, pretrained layers learn a small folder by heart within three epochs.
_PRETRAINED_RATE = 0.1


@dataclass(frozen=True)
class _Pace:
    lr: float
    steps: int  # enough to learn; a small folder gets them in many epochs, a large one in few
    fewest_epochs: int
    most_epochs: int


_FINE_TUNING = _Pace(lr=2e-3, steps=150, fewest_epochs=3, most_epochs=8)
_TRAINING_FURTHER = _Pace(lr=2e-4, steps=150, fewest_epochs=3, most_epochs=8)
_FROM_SCRATCH = _Pace(lr=2e-3, steps=1500, fewest_epochs=6, most_epochs=40)


@dataclass(eq=False)
class ImageRecipe(Recipe):
    """Train on this `dataset`, which is in the model's colours."""

    dataset: PictureDataset
    batch_size: int
    epochs: int
    patience: int
    lr: float
    _pretrained: tuple[nn.Parameter, ...] = field(default=(), repr=False)
    _starts_trained: bool = field(default=False, repr=False)

    def optimizer(self, steps: int, lr: float | None = None) -> optim.Optimizer:
        """AdamW for a run of `steps`: a short warm-up, then a cosine down to zero."""
        peak = self.lr if lr is None else lr
        warmup = min(_WARMUP_STEPS, steps // 10)
        pretrained = set(map(id, self._pretrained))
        new = [
            parameter for parameter in self.model.parameters() if id(parameter) not in pretrained
        ]
        return optim.AdamW(
            [
                {"params": group, "lr": optim.warmup_cosine(rate, steps, warmup)}
                for group, rate in [(new, peak), (self._pretrained, peak * _PRETRAINED_RATE)]
                if group
            ]
        )

    def job(self, overrides: Overrides) -> Job:
        train, batch_size = self.dataset.train, overrides.batch_size or self.batch_size
        steps_in_epoch = -(-len(train) // batch_size)
        steps = overrides.length(steps_in_epoch, self.epochs * steps_in_epoch)
        labels, answers = self.dataset.preprocessing.labels, self.dataset.validation.labels
        return Job(
            self.description,
            self.model,
            self.dataset,
            self.optimizer(steps, overrides.lr),
            batch_size,
            steps,
            commonest_class(train.labels, answers, labels)
            if labels
            else training_mean(train.labels, answers),
            loss=cross_entropy if labels else mse_loss,
            metric="accuracy" if labels else "r2",
            # A length that was asked for is kept to, and only the best epoch is chosen.
            callbacks=[EarlyStopping(patience=steps if overrides.has_length else self.patience)],
            starts_trained=self._starts_trained,
        )

    def _job_for_fit(self, overrides: Overrides) -> Job:
        """`fit(epochs=...)` is a limit: `patience`, which the caller can see, still applies."""
        job = self.job(overrides)
        if overrides.epochs is None:
            return job
        batching = Batching(job.batch_size, joins_single_row=has_batch_norm(self.model))
        steps = overrides.epochs * (batching.steps_in_epoch(self.dataset.train) or 1)
        callbacks = [EarlyStopping(patience=self.patience)]
        return dataclasses.replace(job, steps=steps, callbacks=callbacks)


def image_recipe(dataset: PictureDataset, network: nn.Module | str | None = None) -> ImageRecipe:
    """By default, a pretrained ResNet-18 for photographs, and a new CNN for other pictures.

    `network` may insist on "resnet18", "cnn" or "mlp", or be a model of your own. The model gets
    the dataset's preprocessing.
    """
    if not isinstance(dataset, PictureDataset):
        raise UsageError(
            f"image_recipe takes what gl.data.images returns, but got {type(dataset).__name__}."
        )
    if isinstance(network, nn.Module):
        is_trained = network.preprocessing is not None
        pace = _TRAINING_FURTHER if is_trained else _FROM_SCRATCH
        recipe = _recipe(network, dataset, f"the given {type(network).__name__}", pace)
        return dataclasses.replace(recipe, _starts_trained=is_trained)
    if network == "mlp":
        model = mlp(dataset.preprocessing.shape, dataset.preprocessing._outputs)
        return _recipe(model, dataset, "mlp", _FROM_SCRATCH)
    if network == "resnet18":
        return _fine_tuning(dataset)
    if network == "cnn":
        return _from_scratch(dataset, "")
    if network is not None:
        raise UsageError(f"The network is resnet18, cnn, mlp or an nn.Module, but got {network!r}.")

    height, width, channels = dataset.preprocessing.shape
    if channels == 1 or min(height, width) < _SMALLEST_PHOTOGRAPH:
        kind = "grey" if channels == 1 else "small"
        return _from_scratch(dataset, f", since the pictures are {kind}")
    from gradloom.formats.pretrained import DownloadError

    try:
        return _fine_tuning(dataset)
    except DownloadError as error:
        return _from_scratch(dataset, f", which needs far more pictures than fine-tuning. {error}")


def _fine_tuning(dataset: PictureDataset) -> ImageRecipe:
    from gradloom.formats.pretrained import REPOSITORY, pretrained_resnet18

    model = pretrained_resnet18(dataset.preprocessing._outputs)
    # Edges and textures are the same in all photographs, and their gradients cost the most.
    for layer in model.conv1, model.layer1, model.layer2:
        layer.freeze()
    # ImageNet's statistics are better than those of a few small batches.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.freeze()
    description = f"a ResNet-18 pretrained on ImageNet ({REPOSITORY})"
    recipe = _recipe(model, _in_colour(dataset), description, _FINE_TUNING)
    pretrained = (*model.layer3.parameters(), *model.layer4.parameters())
    return dataclasses.replace(recipe, _pretrained=pretrained)


def _from_scratch(dataset: PictureDataset, reason: str) -> ImageRecipe:
    shape, classes = dataset.preprocessing.shape, dataset.preprocessing._outputs
    height, width, _ = shape
    wanted = max(round(math.log2(math.sqrt(height * width) / _LAST_MAP_SIDE)), 2)
    halvings = min(wanted, int(math.log2(min(height, width))))
    if halvings == 0:
        model: nn.Module = models.MLP(math.prod(shape), classes, hidden=(128,))
        return _recipe(model, dataset, f"an MLP from scratch{reason}", _FROM_SCRATCH)
    # The first layers cost the most, so large pictures start with fewer channels.
    first = 32 if halvings <= 3 else 16
    channels = [min(first << level, 128) for level in range(halvings)]
    model = models.CNN(shape, classes, channels, dropout=0.25, batch_norm=True)
    description = f"a CNN of {halvings} convolutions from scratch{reason}"
    return _recipe(model, dataset, description, _FROM_SCRATCH)


def _recipe(
    model: nn.Module, dataset: PictureDataset, description: str, pace: _Pace
) -> ImageRecipe:
    count = len(dataset.train)
    batch_size = 16 if count < 500 else 32 if count < 4000 else 64
    epochs = round(pace.steps / math.ceil(count / batch_size))
    epochs = min(max(epochs, pace.fewest_epochs), pace.most_epochs)
    model.preprocessing = dataset.preprocessing
    # The score wanders while the rate is high, so patience must outlast much of that.
    patience = max(epochs // 2, 3)
    return ImageRecipe(
        model, dataset, description.rstrip("."), batch_size, epochs, patience, pace.lr
    )


def _in_colour(dataset: PictureDataset) -> PictureDataset:
    height, width, channels = dataset.preprocessing.shape
    preprocessing = dataset.preprocessing._replace(
        shape=(height, width, 3), mean=MEAN[3], std=STD[3]
    )

    def coloured(part: Pictures) -> Pictures:
        pixels = np.repeat(part.pixels, 3, axis=-1) if channels == 1 else part.pixels
        return Pictures(
            pixels, part.labels, part.files, preprocessing, flip=part.flip, shift=part.shift
        )

    return dataclasses.replace(
        dataset,
        train=coloured(dataset.train),
        validation=coloured(dataset.validation),
        preprocessing=preprocessing,
    )
