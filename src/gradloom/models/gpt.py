"""A GPT-2 style language model."""

import math
from collections.abc import Sequence

from gradloom import nn
from gradloom.errors import UsageError
from gradloom.models.kv_cache import LayerCache, Past
from gradloom.models.language_model import LanguageModel
from gradloom.models.matrices import DEVIATION, embedding, linear
from gradloom.nn import functional as F
from gradloom.nn.checks import checked_number, checked_size
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.shapes import split
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class CausalSelfAttention(nn.Module):
    """Each position gathers from itself and the positions before it."""

    _argument_names = ("heads", "dropout")

    def __init__(self, width: int, heads: int, dropout: float, output_deviation: float) -> None:
        self.heads, self.dropout = heads, dropout
        self.qkv = linear(width, 3 * width)
        self.output = linear(width, width, output_deviation)

    def forward(self, x: Tensor, past: Past | None = None) -> Tensor:
        batch, time, width = x.shape
        query, key, value = (  # each [batch, heads, time, width / heads]
            part.reshape(batch, time, self.heads, width // self.heads).swapaxes(1, 2)
            for part in split(self.qkv(x), 3, axis=-1)
        )
        if past is None:
            dropout = self.dropout if self.dropout and self.training else 0.0
            mixed = F.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True)
        else:
            mixed = past.attend(query, key, value)
        output: Tensor = self.output(mixed.swapaxes(1, 2).reshape(batch, time, width))
        return output


class MLP(nn.Module):
    """Each position on its own, through a wider layer."""

    def __init__(self, width: int, hidden: int, output_deviation: float) -> None:
        self.hidden = linear(width, hidden)
        self.output = linear(hidden, width, output_deviation)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.output(F.gelu(self.hidden(x), approximate="tanh"))
        return output


class Block(nn.Module):
    """Attention and an MLP, each of which adds its result to the residual stream."""

    def __init__(
        self, width: int, heads: int, hidden: int, eps: float, dropout: float, deviation: float
    ) -> None:
        self.attention_norm = nn.LayerNorm(width, eps)
        self.attention = CausalSelfAttention(width, heads, dropout, deviation)
        self.mlp_norm = nn.LayerNorm(width, eps)
        self.mlp = MLP(width, hidden, deviation)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, past: Past | None = None) -> Tensor:
        if past is None:
            x = x + self.drop(self.attention(self.attention_norm(x)))
            output: Tensor = x + self.drop(self.mlp(self.mlp_norm(x)))
        else:  # generating, which drops nothing
            x = x + self.attention(self.attention_norm(x), past)
            output = x + self.mlp(self.mlp_norm(x))
        return output


class GPT(LanguageModel):
    """Token ids [batch, time] to the logits of each next token, [batch, time, vocab_size].

    `hidden` is the MLP's width, by default four times `width`. `weights` is the matrices' format:
    "f32", "bf16", "f16" or "int8".
    """

    _argument_names = ("vocab_size", "context", "layers", "heads", "width", "dropout")

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int,
        heads: int,
        width: int,
        dropout: float = 0.0,
        *,
        hidden: int | None = None,
        eps: float = 1e-5,
        tied: bool = True,
        weights: str = "f32",
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
    ) -> None:
        self.vocab_size = checked_size(self, "vocab_size", vocab_size)
        self.context = checked_size(self, "context", context)
        self.layers = checked_size(self, "layers", layers)
        self.heads = checked_size(self, "heads", heads)
        self.width = checked_size(self, "width", width)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        self.hidden = None if hidden is None else checked_size(self, "hidden", hidden)
        self.eps = checked_number(self, "eps", eps)
        self.tied = bool(tied)
        if width % heads:
            raise UsageError(
                f"The heads share the width equally, but {heads} heads do not divide width "
                f"{width}. Make the width a multiple of the number of heads."
            )
        # Each block adds to the stream twice. Smaller outputs keep its variance level with depth.
        deviation = DEVIATION / math.sqrt(2 * layers)
        hidden = self.hidden or 4 * self.width

        self.token_embedding = embedding(self.vocab_size, self.width)
        self.position_embedding = embedding(self.context, self.width)
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            Block(self.width, self.heads, hidden, self.eps, self.dropout, deviation)
            for _ in range(layers)
        )
        self.final_norm = nn.LayerNorm(width, self.eps)
        self._finish(weights, lora_rank, lora_alpha)

    def forward(self, tokens: TensorLike) -> Tensor:
        ids = self._checked_ids(tokens)
        positions = self.position_embedding.weight[: ids.shape[1]]  # [time, width]
        x = self.drop(self.token_embedding(ids) + positions)  # [batch, time, width]
        return self.logits(self._through_blocks(x))

    def read(self, ids: Tensor, caches: Sequence[LayerCache], start: Tensor) -> Tensor:
        # Padding after a prompt may reach past the context.
        positions = (start + arange(ids.shape[1])).clip(max=self.context - 1)
        x: Tensor = self.token_embedding(ids) + self.position_embedding(positions)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, Past(cache, start))
        return x
