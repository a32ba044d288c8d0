"""Small ready-made networks. To reuse a trained one for other classes, give it a new `fc`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from gradloom import nn
from gradloom.dtypes import Shape
from gradloom.errors import ShapeError, UsageError
from gradloom.nn.checks import check_choice, checked_number, checked_size
from gradloom.nn.recurrent import Recurrent
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor

_ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_CELLS: dict[str, type[Recurrent]] = {"rnn": nn.RNN, "lstm": nn.LSTM, "gru": nn.GRU}


def outputs_of(head: nn.Module) -> int | None:
    """Asked of the head itself, so that a model with a new head still describes itself."""
    return head.out_features if isinstance(head, nn.Linear) else None


def _sizes(model: nn.Module, name: str, given: int | Sequence[int]) -> Shape:
    sizes = given if isinstance(given, Sequence) else [given]
    return tuple(checked_size(model, name, size) for size in sizes)


def dense_layers(
    widths: Shape, activation: str = "relu", dropout: float | None = None
) -> list[nn.Module]:
    """A `dropout` of 0 still gets its layers, which saved weights count in their names."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()]
        if dropout is not None:
            layers.append(nn.Dropout(dropout))
    return layers


def _require_examples(model: nn.Module, x: Tensor, shape: Shape) -> Tensor:
    if x.shape[1:] != shape:
        raise ShapeError(
            f"{type(model).__name__} expects a batch of examples of shape {shape}, but got shape "
            f"{x.shape} (channels come last). Reshape them, or build it with another input_shape."
        )
    return x


class MLP(nn.Module):
    """[batch, ...] with `in_features` elements an example, to [batch, out_features]."""

    _argument_names = ("in_features", "out_features", "hidden", "dropout", "activation")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: int | Sequence[int] = (512, 512),
        dropout: float = 0.0,
        activation: str = "relu",
    ) -> None:
        check_choice(self, "activation", activation, *_ACTIVATIONS)
        self.in_features = checked_size(self, "in_features", in_features)
        self.hidden = _sizes(self, "hidden", hidden)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        self.activation = activation
        widths = (self.in_features, *self.hidden)
        self.features = nn.Sequential(
            nn.Flatten(), *dense_layers(widths, activation, dropout or None)
        )
        self.fc = nn.Linear(widths[-1], checked_size(self, "out_features", out_features))

    @property
    def out_features(self) -> int | None:
        return outputs_of(self.fc)

    def forward(self, input: TensorLike) -> Any:
        return self.fc(self.features(input))


class CNN(nn.Module):
    """Images [batch, *input_shape] to logits.

    Each of `channels` is a 3 x 3 convolution, a ReLU and a halving; a hidden layer follows.
    """

    _argument_names = ("input_shape", "num_classes", "channels", "hidden", "dropout", "batch_norm")

    def __init__(
        self,
        input_shape: Sequence[int] = (28, 28, 1),
        num_classes: int = 10,
        channels: Sequence[int] = (32, 64),
        hidden: int = 128,
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        self.input_shape = _sizes(self, "input_shape", input_shape)
        self.channels = _sizes(self, "channels", channels)
        self.hidden = checked_size(self, "hidden", hidden)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        self.batch_norm = bool(batch_norm)
        halvings = len(self.channels)
        if len(self.input_shape) != 3 or min(self.input_shape[:2]) < 2**halvings:
            raise UsageError(
                f"This CNN halves its images {halvings} times, so its input_shape is (height, "
                f"width, channels) with {2**halvings} pixels or more a side, but got "
                f"{self.input_shape}. Put the channels last, or give fewer `channels`."
            )
        height, width, depth = self.input_shape
        layers: list[nn.Module] = []
        for outputs in self.channels:
            layers.append(nn.Conv2d(depth, outputs, 3, padding=1, bias=not batch_norm))
            if batch_norm:
                layers.append(nn.BatchNorm2d(outputs))
            layers += [nn.ReLU(), nn.MaxPool2d(2)]
            height, width, depth = height // 2, width // 2, outputs
        dense = dense_layers((height * width * depth, self.hidden), dropout=dropout or None)
        self.features = nn.Sequential(*layers, nn.Flatten(), *dense)
        self.fc = nn.Linear(self.hidden, checked_size(self, "num_classes", num_classes))

    @property
    def num_classes(self) -> int | None:
        return outputs_of(self.fc)

    def forward(self, input: TensorLike) -> Any:
        return self.fc(self.features(_require_examples(self, as_tensor(input), self.input_shape)))


class RNNClassifier(nn.Module):
    """Token ids [batch, time] to logits. Padding at the end of a sequence is not read.

    With `vocab_size=None` it has no embedding, and takes [batch, time, input_size].
    """

    _argument_names = (
        "vocab_size",
        "num_classes",
        "input_size",
        "hidden_size",
        "num_layers",
        "cell",
        "bidirectional",
        "dropout",
        "padding_idx",
    )

    def __init__(
        self,
        vocab_size: int | None,
        num_classes: int,
        input_size: int = 64,
        hidden_size: int = 128,
        num_layers: int = 1,
        cell: str = "lstm",
        bidirectional: bool = False,
        dropout: float = 0.0,
        padding_idx: int | None = 0,
    ) -> None:
        check_choice(self, "cell", cell, *_CELLS)
        self.embedding = self.vocab_size = self.padding_idx = None
        if vocab_size is not None:
            self.embedding = nn.Embedding(vocab_size, input_size, padding_idx)
            self.vocab_size = self.embedding.num_embeddings
            self.padding_idx = self.embedding.padding_idx
        self.rnn = rnn = _CELLS[cell](
            input_size, hidden_size, num_layers, dropout=dropout, bidirectional=bidirectional
        )
        self.input_size, self.hidden_size = rnn.input_size, rnn.hidden_size
        self.num_layers, self.bidirectional = rnn.num_layers, rnn.bidirectional
        self.cell, self.dropout = cell, rnn.dropout
        self.last_step = nn.LastStep()
        self.drop = nn.Dropout(dropout)
        width = rnn.hidden_size * (1 + rnn.bidirectional)
        self.fc = nn.Linear(width, checked_size(self, "num_classes", num_classes))

    @property
    def num_classes(self) -> int | None:
        return outputs_of(self.fc)

    def features(self, input: TensorLike) -> Any:
        x, lengths = as_tensor(input), None
        if self.embedding is not None:
            ids, x = x, self.embedding(x)
            if self.padding_idx is not None and ids.ndim:
                lengths = where(ids == self.padding_idx, 0, arange(1, ids.shape[-1] + 1)).max(-1)
        return self.drop(self.last_step(self.rnn(x, lengths=lengths)))

    def forward(self, input: TensorLike) -> Any:
        return self.fc(self.features(input))


class Autoencoder(nn.Module):
    """`encoder` takes [batch, *input_shape] to [batch, latent_size], and `decoder` takes it back.

    With `sigmoid=True` the outputs lie between 0 and 1, as scaled pixels do.
    """

    _argument_names = ("input_shape", "latent_size", "hidden", "sigmoid")

    def __init__(
        self,
        input_shape: int | Sequence[int],
        latent_size: int = 32,
        hidden: int | Sequence[int] = (256,),
        sigmoid: bool = False,
    ) -> None:
        self.input_shape = _sizes(self, "input_shape", input_shape)
        self.latent_size = checked_size(self, "latent_size", latent_size)
        self.hidden = _sizes(self, "hidden", hidden)
        self.sigmoid = bool(sigmoid)
        widths = (math.prod(self.input_shape), *self.hidden, self.latent_size)
        # Neither half ends in a ReLU.
        self.encoder = nn.Sequential(nn.Flatten(), *dense_layers(widths)[:-1])
        self.decoder = nn.Sequential(*dense_layers(widths[::-1])[:-1])
        if sigmoid:
            self.decoder.append(nn.Sigmoid())
        self.decoder.append(nn.Reshape(self.input_shape))

    def forward(self, input: TensorLike) -> Any:
        x = _require_examples(self, as_tensor(input), self.input_shape)
        return self.decoder(self.encoder(x))
