"""The process whose start `benchmarks.start` times. It uses only names that every release has."""

import functools
import json
import sys
import time

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.nn import functional as F


def _normed_convolution(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        self.reduce = _normed_convolution(inputs, width, 1)
        self.mix = _normed_convolution(width, width, 3, stride)
        self.expand = _normed_convolution(width, 4 * width, 1)
        is_projected = inputs != 4 * width
        self.shortcut = _normed_convolution(inputs, 4 * width, 1, stride) if is_projected else None

    def forward(self, x):
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return F.relu(self.expand(F.relu(self.mix(F.relu(self.reduce(x))))) + shortcut)


def resnet_50(batch=64):
    layers, inputs = [_normed_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for place in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if place == 0 and width > 64 else 1))
            inputs = 4 * width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    generator = np.random.default_rng(0)
    images = generator.random((batch, 224, 224, 3), np.float32)
    return model, images, generator.integers(0, 1000, batch, np.int32)


def gpt(layers, heads, width, context, vocabulary, batch):
    tokens, targets = np.random.default_rng(0).integers(
        0, vocabulary, (2, batch, context), np.int32
    )
    return gl.models.GPT(vocabulary, context, layers, heads, width), tokens, targets


# Each function returns a new model, a batch of inputs, and its targets.
MODELS = {
    "gpt-124m": functools.partial(gpt, 12, 12, 768, 1024, 50_304, 16),
    "resnet-50": resnet_50,
    **{f"gpt-{n}-layers": functools.partial(gpt, n, 4, 256, 128, 512, 4) for n in (2, 12, 20)},
}


def main():
    """Trains one step, and prints the time at which each part of the start ended."""
    name, device = sys.argv[1:]
    ends = {"imports": time.time()}
    gl.use_device(device)
    ends["device"] = time.time()
    gl.seed(0)
    model, inputs, targets = MODELS[name]()
    optimizer = optim.AdamW(model.parameters())
    ends["model"] = time.time()

    @gl.compile(precision="f32" if device == "cpu" else "bf16")
    def step(inputs, targets):
        loss = F.cross_entropy(model(inputs), targets)
        optimizer.minimize(loss)
        return loss

    losses = []
    for part in "first step", "second step":
        losses.append(step(inputs, targets).item())
        ends[part] = time.time()
    print(json.dumps({"ends": ends, "losses": losses}))


if __name__ == "__main__":
    main()
