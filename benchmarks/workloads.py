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


@dataclass(frozen=True)
class Classifier:
    """Stages of 3x3 convolution, ReLU and 2x2 max pooling, then linear layers with ReLU between."""

    input_shape: tuple[int, ...]
    channels: tuple[int, ...]  # after each convolution
    widths: tuple[int, ...]  # after each linear layer; the last is the number of classes
    # Where rounding decides a ReLU or a pooling, two correct gradients differ by 1e-3. This seed
    # gives a first step in which every such decision has a clear margin.
    seed: int
    batch: int = 128
    cpu_batch: int = 128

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

    def data(self, batch):
        generator = np.random.default_rng(self.seed)
        inputs = generator.standard_normal((batch, *self.input_shape), np.float32)
        return inputs, generator.integers(0, self.widths[-1], batch, np.int32)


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

    def data(self, batch):
        generator = np.random.default_rng(self.seed)
        tokens, targets = generator.integers(0, self.vocab_size, (2, batch, self.context), np.int32)
        return tokens, targets


WORKLOADS = {
    "mlp": Classifier(input_shape=(784,), channels=(), widths=(512, 512, 10), seed=35),
    "cnn": Classifier(input_shape=(28, 28, 1), channels=(32, 64), widths=(128, 10), seed=56),
    "gpt-10m": LanguageModel(
        layers=6, heads=6, width=384, context=256, vocab_size=65, batch=64, cpu_batch=4
    ),
    "gpt-124m": LanguageModel(
        layers=12, heads=12, width=768, context=1024, vocab_size=50_304, batch=16, cpu_batch=1
    ),
}


def shared_weights(workload):
    """The weights that every side is checked from, in gradloom's order and layouts."""
    generator = np.random.default_rng(1)
    weights = {}
    for name, shape in workload.parameter_shapes().items():
        is_classifier_weight = isinstance(workload, Classifier) and len(shape) > 1
        deviation = 1 / math.sqrt(3 * math.prod(shape[1:])) if is_classifier_weight else 0.02
        mean = 1 if name.endswith("norm.weight") else 0
        weights[name] = generator.standard_normal(shape, np.float32) * deviation + mean
    return weights
