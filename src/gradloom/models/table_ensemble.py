"""An ensemble of small MLPs for a table's rows, which trains and runs as one network.

This is TabM-mini (Gorishniy and others, "TabM", 2025). The members share their hidden layers'
weights, so a layer of all of them is one product. Each has its own scales for the features, which
start as random signs, and its own biases and last layer. Sharing also keeps them from overfitting.
"""

import itertools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from gradloom import nn
from gradloom.dtypes import Array, DType
from gradloom.errors import ShapeError, UsageError
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import checked_number, checked_size
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.maths import cos, log, sqrt
from gradloom.tensors.ops.shapes import concatenate
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor

BINS = 16  # of each number's range
NUMBER_WIDTH = 4  # of each number's embedding
_SOFT_LIMIT = 4  # in standard deviations. A feature approaches it, so an outlier cannot run away.


class PiecewiseLinearEmbeddings(nn.Module):
    """[numbers, rows, 1] to [numbers, rows, NUMBER_WIDTH], linearly between each one's quantiles.

    It lets the network respond to a threshold as sharply as a tree does.
    """

    def __init__(self, numbers: int) -> None:
        self.starts = initial.buffer((numbers, 1, BINS), 0)
        self.slopes = initial.buffer((numbers, 1, BINS), 0)  # 1 / width, and 0 for an unused bin
        self.weight = initial.constant((numbers, BINS, NUMBER_WIDTH), 0)

    def fit_bins(self, values: Array) -> None:
        """Cut each column of `values` at its quantiles."""
        starts, slopes = np.zeros((2, *self.starts.shape), np.float32)
        for at, column in enumerate(values.T):
            edges = np.unique(np.quantile(column, np.linspace(0, 1, BINS + 1)))
            starts[at, 0, : len(edges) - 1] = edges[:-1]
            slopes[at, 0, : len(edges) - 1] = 1 / np.maximum(np.diff(edges), 1e-4)
        self.starts.assign(starts)
        self.slopes.assign(slopes)

    def forward(self, x: Tensor) -> Tensor:
        filled = ((x - self.starts) * self.slopes).clip(0, 1)
        embedded: Tensor = ((filled - 0.5) * (self.slopes > 0)) @ self.weight
        return embedded


class PeriodicEmbeddings(nn.Module):
    """The same shapes, through cosines of learnt frequencies and phases, as in RealMLP."""

    def __init__(self, numbers: int, waves: int) -> None:
        self.frequency = initial.normal((numbers, 1, waves), 0.3)
        self.phase = initial.uniform((numbers, 1, waves), math.pi)
        self.weight = initial.normal((numbers, waves, NUMBER_WIDTH), 0.6 / math.sqrt(waves))

    def forward(self, x: Tensor) -> Tensor:
        embedded: Tensor = cos(2 * math.pi * x * self.frequency + self.phase) @ self.weight
        return embedded


class SharedLinear(nn.Module):
    """[rows, members, inputs] to [rows, members, outputs], with a bias for each member."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        self.weight = initial.normal((outputs, inputs), 1 / math.sqrt(inputs))
        self.bias = initial.normal((members, outputs), 0.3)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight) + self.bias


class PackedLinear(nn.Module):
    """The same, with a weight for each member too. It starts at zero."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        self.weight = initial.constant((members, inputs, outputs), 0)
        self.bias = initial.constant((members, outputs), 0)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = (x.swapaxes(0, 1) @ self.weight).swapaxes(0, 1) + self.bias
        return output


class TableEnsemble(nn.Module):
    """A table's features [rows, in_features] to the members' joint answer [rows, out_features].

    Of the features, `numbers` also get an embedding each, with `waves` cosines in it. Another
    `sparse` ones, which stand for the values of large categories and the terms of texts, are
    replaced by the sum of their embeddings. `arrange` says which features those are.

    A classifier gives the logarithm of the members' mean probabilities, over its `temperature`.
    """

    _argument_names = (
        *("in_features", "out_features", "hidden", "members", "dropout", "is_classifier"),
        *("numbers", "waves", "sparse", "sparse_width", "has_refit"),
    )

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: Sequence[int] = (160, 160, 160),
        members: int = 4,
        dropout: float = 0.0,
        is_classifier: bool = False,
        numbers: int = 0,
        waves: int = 0,
        sparse: int = 0,
        sparse_width: int = 8,
        has_refit: bool = False,
    ) -> None:
        self.in_features = checked_size(self, "in_features", in_features)
        self.out_features = checked_size(self, "out_features", out_features)
        self.hidden = tuple(checked_size(self, "hidden", width) for width in hidden)
        self.members = checked_size(self, "members", members)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        self.is_classifier = bool(is_classifier)
        self.numbers = numbers and checked_size(self, "numbers", numbers)
        self.waves = waves and checked_size(self, "waves", waves)
        self.sparse = sparse and checked_size(self, "sparse", sparse)
        self.sparse_width = checked_size(self, "sparse_width", sparse_width)
        if numbers + sparse > in_features:
            raise UsageError(
                f"TableEnsemble has {in_features} features, too few for {numbers} numbers and "
                f"{sparse} sparse ones. Lower those."
            )

        # The network takes the numbers first and the sparse features last. Its feature i is the
        # input's feature i + offsets[i].
        self.offsets = initial.buffer((in_features,), 0, DType.INT32)
        self.piecewise = PiecewiseLinearEmbeddings(numbers) if numbers else None
        self.periodic = PeriodicEmbeddings(numbers, waves) if numbers and waves else None
        self.sparse_embeddings = initial.normal((sparse, sparse_width), 0.1) if sparse else None
        width = in_features + numbers * NUMBER_WIDTH + (sparse and sparse_width - sparse)
        self.scale = initial.signs((members, width))
        widths = (width, *self.hidden)
        self.layers = [SharedLinear(members, *pair) for pair in itertools.pairwise(widths)]
        self.head = PackedLinear(members, widths[-1], out_features)
        self.temperature = initial.buffer((), 1)
        self.before_refit: nn.Buffer | None = None  # all parameters, flat
        self.refit_checksum: nn.Buffer | None = None  # of the parameters that the refit left
        if has_refit:
            self.before_refit = initial.buffer((sum(x.size for x in self.parameters()),), 0)
            self.refit_checksum = initial.buffer((), 0, DType.INT32)

    def arrange(self, numbers: Sequence[int], sparse: Sequence[int], rows: Array) -> None:
        """Say where the numbers and the sparse features are. `rows` show the numbers' ranges."""
        others = np.setdiff1d(np.arange(self.in_features), [*numbers, *sparse])
        order = np.array([*numbers, *others, *sparse])
        self.offsets.assign((order - np.arange(self.in_features)).astype(np.int32))
        if self.piecewise is not None:
            self.piecewise.fit_bins(rows[:, list(numbers)])

    def member_outputs(self, input: TensorLike) -> Tensor:
        """[rows, members, out_features]. `gl.fit` trains each member on its own loss with these."""
        x = self._embedded(as_tensor(input))[:, None] * self.scale
        for layer in self.layers:
            x = F.dropout(F.relu(layer(x)), self.dropout, self.training)
        outputs: Tensor = self.head(x)
        return outputs

    def forward(self, input: TensorLike) -> Tensor:
        outputs = self.member_outputs(input)
        if not self.is_classifier:
            return outputs.mean(1)
        return log(F.softmax(outputs, -1).mean(1) + 1e-12) / self.temperature

    def _embedded(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self.in_features,):
            raise ShapeError(
                f"TableEnsemble expects rows of {self.in_features} features, but got shape "
                f"{x.shape}. Encode a table with model.preprocessing.inputs(table)."
            )
        x = take(x, arange(self.in_features) + self.offsets, axis=1)
        dense = self.in_features - self.sparse
        parts = [x[:, :dense] / sqrt(1 + (x[:, :dense] / _SOFT_LIMIT) ** 2)]
        if self.piecewise is not None:
            numbers = x[:, : self.numbers].T[..., None]
            embedded = self.piecewise(numbers)
            if self.periodic is not None:
                embedded = embedded + self.periodic(numbers)
            parts.append(embedded.swapaxes(0, 1).reshape(len(x), -1))
        if self.sparse_embeddings is not None:
            parts.append(x[:, dense:] @ self.sparse_embeddings)
        return concatenate(parts, axis=1)

    # After a refit on all rows, only the weights from before it can still be validated.

    @property
    def has_refit(self) -> bool:
        return self.before_refit is not None

    def flat_weights(self) -> Array:
        return np.concatenate([x.numpy().ravel() for x in self.parameters()])

    def remember_refit(self, before: Array) -> None:
        """`before` is what `flat_weights` gave before the refit that has just ended."""
        self.before_refit, self.refit_checksum = nn.Buffer(before), nn.Buffer(self._checksum())

    def forget_refit(self) -> None:
        self.before_refit = self.refit_checksum = None

    def undo_refit(self) -> bool:
        """Go back to the weights from before the refit, unless any training has followed it."""
        before, checksum = self.before_refit, self.refit_checksum
        if before is None or checksum is None or checksum.item() != self._checksum():
            return False
        self.load_flat_weights(before.numpy())
        self.forget_refit()
        return True

    def load_flat_weights(self, weights: Array) -> None:
        ends = np.cumsum([x.size for x in self.parameters()])
        for parameter, values in zip(self.parameters(), np.split(weights, ends[:-1]), strict=True):
            parameter.assign(values.reshape(parameter.shape))

    def _checksum(self) -> Array:
        return np.array(zlib.crc32(self.flat_weights().tobytes()) >> 1, np.int32)
