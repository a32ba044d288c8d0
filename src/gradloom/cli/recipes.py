"""The networks and the settings that `train` and `demo` use where no flag says otherwise."""

import math
from dataclasses import dataclass

from gradloom import nn, optim
from gradloom.backends.device import DeviceKind
from gradloom.dtypes import Shape
from gradloom.errors import UsageError
from gradloom.models.small import dense_layers

LEARNING_RATE = 1e-3
IMAGE_EPOCHS = 5
IMAGE_BATCH_SIZE = 128

# A model that reads its text more often than this starts to learn it by heart.
_PASSES_WITHOUT_DROPOUT = 10
_MOST_PASSES = 30
_FEWEST_STEPS = 200
_WARMUP_STEPS = 100


@dataclass(frozen=True)
class TextRecipe:
    layers: int
    heads: int
    width: int
    context: int
    batch_size: int
    steps: int


# Each takes a few minutes at most on its kind of device.
_SMALL = TextRecipe(layers=4, heads=4, width=128, context=64, batch_size=12, steps=2000)
TEXT_RECIPES: dict[DeviceKind, TextRecipe] = {
    "discrete": TextRecipe(layers=6, heads=6, width=384, context=256, batch_size=64, steps=5000),
    "integrated": TextRecipe(layers=4, heads=4, width=256, context=128, batch_size=32, steps=3000),
    "cpu": _SMALL,
    "software": _SMALL,
}


def default_steps(recipe_steps: int, steps_in_epoch: int) -> int:
    """Fewer steps for a short text."""
    return min(recipe_steps, max(_MOST_PASSES * steps_in_epoch, _FEWEST_STEPS))


def default_dropout(steps: int, steps_in_epoch: int) -> float:
    return 0.2 if steps > _PASSES_WITHOUT_DROPOUT * steps_in_epoch else 0.0


def default_heads(width: int, most: int) -> int:
    return max(heads for heads in range(1, most + 1) if width % heads == 0)


def image_optimizer(model: nn.Module, peak: float, steps: int) -> optim.AdamW:
    """The rate falls to zero at the end, or accuracy would swing by a point from run to run."""
    falling_steps = max(steps // 4, 1)
    return optim.AdamW(
        model.parameters(), lr=lambda step: peak * ((steps - step) / falling_steps).clip(0, 1)
    )


def text_optimizer(model: nn.Module, peak: float, steps: int) -> optim.AdamW:
    """Warm-up, then a cosine down to a tenth. Only matrices decay, not biases and norms."""
    parameters = model.parameters()
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    schedule = optim.warmup_cosine(peak, steps, min(_WARMUP_STEPS, steps // 10), final=peak / 10)
    return optim.AdamW(groups, lr=schedule, betas=(0.9, 0.99), max_grad_norm=1.0)


def mlp(shape: Shape, classes: int) -> nn.Sequential:
    hidden = dense_layers((math.prod(shape), 512, 512))
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, classes))


def cnn(shape: Shape, classes: int) -> nn.Sequential:
    height, width, channels = shape
    if min(height, width) < 4:
        raise UsageError(
            f"The cnn halves its images twice, so it needs 4 by 4 pixels or more, but these are "
            f"{height} by {width}. Use --model mlp."
        )
    return nn.Sequential(
        nn.Conv2d(channels, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear((height // 4) * (width // 4) * 64, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


IMAGE_NETWORKS = {"mlp": mlp, "cnn": cnn}
