"""The classic small networks for pictures that come as arrays, and their usual settings."""

import math

from gradloom import nn
from gradloom.dtypes import Shape
from gradloom.errors import UsageError
from gradloom.models.small import dense_layers

LEARNING_RATE = 1e-3
IMAGE_EPOCHS = 5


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
