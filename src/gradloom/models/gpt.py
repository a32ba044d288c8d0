"""A GPT-2 style language model."""

import math

from gradloom import nn
from gradloom.errors import ShapeError, UsageError
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import checked_number, checked_size
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.shapes import split
from gradloom.tensors.tensor import Tensor

# GPT-2's start: weights from a normal distribution with this deviation, and biases of zero.
_DEVIATION = 0.02


def _linear(inputs: int, outputs: int, deviation: float = _DEVIATION) -> nn.Linear:
    with initial.shapes_only():
        layer = nn.Linear(inputs, outputs)
    layer.weight = initial.normal((outputs, inputs), deviation)
    layer.bias = initial.constant((outputs,), 0)
    return layer


def _embedding(rows: int, width: int) -> nn.Embedding:
    with initial.shapes_only():
        layer = nn.Embedding(rows, width)
    layer.weight = initial.normal((rows, width), _DEVIATION)
    return layer


class CausalSelfAttention(nn.Module):
    """Each position gathers from itself and the positions before it."""

    _argument_names = ("heads", "dropout")

    def __init__(self, width: int, heads: int, dropout: float, output_deviation: float) -> None:
        self.heads, self.dropout = heads, dropout
        self.qkv = _linear(width, 3 * width)
        self.output = _linear(width, width, output_deviation)

    def forward(self, x: Tensor) -> Tensor:
        batch, time, width = x.shape
        query, key, value = (  # each [batch, heads, time, width / heads]
            part.reshape(batch, time, self.heads, width // self.heads).swapaxes(1, 2)
            for part in split(self.qkv(x), 3, axis=-1)
        )
        dropout = self.dropout if self.dropout and self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        output: Tensor = self.output(mixed.swapaxes(1, 2).reshape(batch, time, width))
        return output


class MLP(nn.Module):
    """Each position on its own, through a layer four times as wide."""

    def __init__(self, width: int, output_deviation: float) -> None:
        self.hidden = _linear(width, 4 * width)
        self.output = _linear(4 * width, width, output_deviation)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.output(F.gelu(self.hidden(x), approximate="tanh"))
        return output


class Block(nn.Module):
    """Attention and an MLP, each of which adds its result to the residual stream."""

    def __init__(self, width: int, heads: int, dropout: float, output_deviation: float) -> None:
        self.attention_norm = nn.LayerNorm(width)
        self.attention = CausalSelfAttention(width, heads, dropout, output_deviation)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = MLP(width, output_deviation)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attention(self.attention_norm(x)))
        output: Tensor = x + self.drop(self.mlp(self.mlp_norm(x)))
        return output


class GPT(nn.Module):
    """Token ids [batch, time] to the logits of each next token, [batch, time, vocab_size]."""

    _argument_names = ("vocab_size", "context", "layers", "heads", "width", "dropout")

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int,
        heads: int,
        width: int,
        dropout: float = 0.0,
    ) -> None:
        self.vocab_size = checked_size(self, "vocab_size", vocab_size)
        self.context = checked_size(self, "context", context)
        self.layers = checked_size(self, "layers", layers)
        self.heads = checked_size(self, "heads", heads)
        self.width = checked_size(self, "width", width)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        if width % heads:
            raise UsageError(
                f"The heads share the width equally, but {heads} heads do not divide width "
                f"{width}. Make the width a multiple of the number of heads."
            )
        # Each block adds to the stream twice. Smaller outputs keep its variance level with depth.
        output_deviation = _DEVIATION / math.sqrt(2 * layers)

        self.token_embedding = _embedding(self.vocab_size, self.width)
        self.position_embedding = _embedding(self.context, self.width)
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            Block(self.width, self.heads, self.dropout, output_deviation) for _ in range(layers)
        )
        self.final_norm = nn.LayerNorm(width)
        with initial.shapes_only():
            self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.token_embedding.weight

    def forward(self, tokens: TensorLike) -> Tensor:
        ids = as_tensor(tokens)
        if ids.ndim != 2 or not 1 <= ids.shape[1] <= self.context:
            raise ShapeError(
                f"{type(self).__name__} expects token ids [batch, time] with a time from 1 to its "
                f"context, {self.context}, but got shape {ids.shape}. Add a batch axis with "
                f"ids[None], or keep the last tokens with ids[:, -{self.context}:]."
            )
        positions = self.position_embedding.weight[: ids.shape[1]]  # [time, width]
        x = self.drop(self.token_embedding(ids) + positions)  # [batch, time, width]
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.final_norm(x))
        return logits
