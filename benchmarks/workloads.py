"""The workloads, as data. A step is forward, cross-entropy, backward and AdamW."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

LEARNING_RATE = 3e-4
BETAS = (0.9, 0.999)
WEIGHT_DECAY = 0.01


def _layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _labelled_noise(seed, shape, classes):
    generator = np.random.default_rng(seed)
    inputs = generator.standard_normal(shape, np.float32)
    return inputs, generator.integers(0, classes, shape[0], np.int32)


def _by_fan_in(noise):
    return noise * (1 / math.sqrt(3 * math.prod(noise.shape[1:])) if noise.ndim > 1 else 0.02)


@dataclass(frozen=True)
class Classifier:
    """Stages of 3x3 convolution, ReLU and 2x2 max pooling, then linear layers with ReLU between."""

    input_shape: tuple[int, ...]
    channels: tuple[int, ...]  # after each convolution
    widths: tuple[int, ...]  # after each linear layer; the last is the number of classes
    batch: int = 128
    cpu_batch: int = 128
    seed: int = 0
    skipped: tuple[int, ...] = ()  # the places of examples to leave out: see `margins`

    @property
    def convolutions(self):
        """(channels in, channels out) of each."""
        return list(itertools.pairwise((self.input_shape[-1], *self.channels)))

    @property
    def linears(self):
        """(features in, features out) of each."""
        features = math.prod(self.input_shape)
        if self.channels:
            pooled = [extent // 2 ** len(self.channels) for extent in self.input_shape[:-1]]
            features = math.prod(pooled) * self.channels[-1]
        return list(itertools.pairwise((features, *self.widths)))

    def parameter_shapes(self):
        shapes = {}
        for number, (inputs, outputs) in enumerate(self.convolutions):
            shapes |= _layer(f"convolutions.{number}", outputs, 3, 3, inputs)
        for number, (inputs, outputs) in enumerate(self.linears):
            shapes |= _layer(f"linears.{number}", outputs, inputs)
        return shapes

    def sizes(self):
        extents = "x".join(map(str, self.input_shape)), *self.channels, *self.widths
        return ", ".join(map(str, extents))

    def data(self, batch):
        shape = batch + len(self.skipped), *self.input_shape
        arrays = _labelled_noise(self.seed, shape, self.widths[-1])
        return tuple(np.delete(array, list(self.skipped), axis=0) for array in arrays)

    def weight(self, name, noise):
        return _by_fan_in(noise)


@dataclass(frozen=True)
class LanguageModel:
    """A GPT with biases, learned positions, pre-LayerNorm, tanh GELU and tied embeddings."""

    layers: int
    heads: int
    width: int
    context: int
    vocab_size: int
    batch: int
    cpu_batch: int
    seed: int = 0

    def parameter_shapes(self):
        width = self.width
        shapes = {
            "token_embedding.weight": (self.vocab_size, width),
            "position_embedding.weight": (self.context, width),
        }
        for number in range(self.layers):
            block = f"blocks.{number}"
            shapes |= _layer(f"{block}.attention_norm", width)
            shapes |= _layer(f"{block}.attention.qkv", 3 * width, width)
            shapes |= _layer(f"{block}.attention.output", width, width)
            shapes |= _layer(f"{block}.mlp_norm", width)
            shapes |= _layer(f"{block}.mlp.hidden", 4 * width, width)
            shapes |= _layer(f"{block}.mlp.output", width, 4 * width)
        return shapes | _layer("final_norm", width)

    def sizes(self):
        return (
            f"{self.heads} heads, width {self.width}, context {self.context}, "
            f"vocabulary {self.vocab_size}"
        )

    def data(self, batch):
        generator = np.random.default_rng(self.seed)
        tokens, targets = generator.integers(0, self.vocab_size, (2, batch, self.context), np.int32)
        return tokens, targets

    def weight(self, name, noise):
        return noise * 0.02 + (1 if name.endswith("norm.weight") else 0)


@dataclass(frozen=True)
class ResidualNetwork:
    """ResNet-18 for small images: a 3x3 stem, and no pooling after it."""

    input_shape: tuple[int, ...]
    batch: int
    cpu_batch: int
    classes: int = 10
    seed: int = 0
    stages = (64, 128, 256, 512)

    @property
    def blocks(self):
        """(name, channels in, channels out) of each. Where those differ, the stride is 2."""
        return [
            (f"layer{stage}.{place}", outputs if place else inputs, outputs)
            for stage, (inputs, outputs) in enumerate(itertools.pairwise((64, *self.stages)), 1)
            for place in range(2)
        ]

    def parameter_shapes(self):
        def normed(convolution, norm, outputs, size, inputs):
            return {f"{convolution}.weight": (outputs, size, size, inputs)} | _layer(norm, outputs)

        shapes = normed("conv1", "bn1", self.stages[0], 3, self.input_shape[-1])
        for name, inputs, outputs in self.blocks:
            shapes |= normed(f"{name}.conv1", f"{name}.bn1", outputs, 3, inputs)
            shapes |= normed(f"{name}.conv2", f"{name}.bn2", outputs, 3, outputs)
            if inputs != outputs:
                shapes |= normed(f"{name}.downsample.0", f"{name}.downsample.1", outputs, 1, inputs)
        return shapes | _layer("fc", self.classes, self.stages[-1])

    def sizes(self):
        return f"{self.classes} classes"

    def data(self, batch):
        return _labelled_noise(self.seed, (batch, *self.input_shape), self.classes)

    def weight(self, name, noise):
        is_gain = noise.ndim == 1 and name.endswith("weight")
        return _by_fan_in(noise) + is_gain

    def with_margins(self, weights):
        """Weights for the check of gradients. Among millions of ReLUs, rounding would decide some.

        So the norms put every other channel well above zero, and the rest well below.
        """
        changed = dict(weights)
        for name, array in weights.items():
            if array.ndim == 1 and name != "fc.bias":
                signs = np.resize(np.float32([1, -1]), array.shape)
                changed[name] = array / 10 if name.endswith("weight") else array + signs
        return changed


@dataclass(frozen=True)
class RecurrentNetwork:
    """LSTM layers over sequences as wide as themselves, and a linear layer on the last step."""

    layers: int
    width: int
    steps: int
    batch: int
    cpu_batch: int
    classes: int = 10
    seed: int = 0

    def parameter_shapes(self):
        shapes, gates = {}, 4 * self.width
        for layer in range(self.layers):
            shapes |= {f"lstm.weight_{kind}_l{layer}": (gates, self.width) for kind in ("ih", "hh")}
            shapes |= {f"lstm.bias_{kind}_l{layer}": (gates,) for kind in ("ih", "hh")}
        return shapes | _layer("head", self.classes, self.width)

    def sizes(self):
        return f"width {self.width}, {self.steps} steps, {self.classes} classes"

    def data(self, batch):
        return _labelled_noise(self.seed, (batch, self.steps, self.width), self.classes)

    def weight(self, name, noise):
        return _by_fan_in(noise)


WORKLOADS = {
    "mlp": Classifier(input_shape=(784,), channels=(), widths=(512, 512, 10)),
    "cnn": Classifier(input_shape=(28, 28, 1), channels=(32, 64), widths=(128, 10)),
    "gpt-10m": LanguageModel(
        layers=6, heads=6, width=384, context=256, vocab_size=65, batch=64, cpu_batch=4
    ),
    "gpt-124m": LanguageModel(
        layers=12, heads=12, width=768, context=1024, vocab_size=50_304, batch=16, cpu_batch=1
    ),
    "resnet-18": ResidualNetwork(input_shape=(32, 32, 3), batch=256, cpu_batch=32),
    "lstm": RecurrentNetwork(layers=2, width=256, steps=100, batch=64, cpu_batch=64),
}


def shared_weights(workload):
    """The weights that every side is checked from, in gradloom's order and layouts."""
    generator = np.random.default_rng(1)
    return {
        name: workload.weight(name, generator.standard_normal(shape, np.float32))
        for name, shape in workload.parameter_shapes().items()
    }
