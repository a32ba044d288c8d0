"""A Llama style language model: RMSNorm, rotary positions, SwiGLU and grouped queries."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradloom import nn
from gradloom.errors import UsageError
from gradloom.models.kv_cache import LayerCache, Past
from gradloom.models.language_model import LanguageModel
from gradloom.models.matrices import DEVIATION, embedding, linear
from gradloom.nn import functional as F
from gradloom.nn.checks import checked_number, checked_size
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.maths import cos, sin
from gradloom.tensors.ops.shapes import flip
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class Rotation(NamedTuple):
    """Turns feature i and feature i + size / 2 of each head by an angle that grows with time."""

    cosines: Tensor  # [time, 1, size / 2]
    sines: Tensor  # [time, 2, size / 2], negated for the first half

    @classmethod
    def at(cls, positions: Tensor, size: int, base: float) -> "Rotation":
        # Rounded as in transformers, since a late position multiplies any difference.
        exponents = np.arange(0, size, 2, dtype=np.float32) / size
        frequencies = 1 / (base ** exponents.astype(np.float64)).astype(np.float32)
        angles = positions.astype("float32")[:, None, None] * frequencies
        return cls(cos(angles), sin(angles) * (2 * arange(2)[:, None] - 1))

    def __call__(self, x: Tensor) -> Tensor:
        halves = x.reshape(*x.shape[:-1], 2, -1)
        return (halves * self.cosines + flip(halves, -2) * self.sines).reshape(x.shape)


class GroupedAttention(nn.Module):
    """Causal attention in which several query heads share each head of keys and values."""

    _argument_names = ("heads", "key_heads")

    def __init__(self, width: int, heads: int, key_heads: int, size: int, deviation: float) -> None:
        self.heads, self.key_heads = heads, key_heads
        self.qkv = linear(width, (heads + 2 * key_heads) * size, bias=False)
        self.output = linear(heads * size, width, deviation, bias=False)

    def forward(self, x: Tensor, rotate: Rotation, past: Past | None = None) -> Tensor:
        batch, time, _ = x.shape
        first_key, first_value = self.heads, self.heads + self.key_heads
        every_head = self.qkv(x).reshape(batch, time, first_value + self.key_heads, -1)
        query, key, value = (  # each [batch, its heads, time, size]
            rotate(every_head[:, :, :first_key].swapaxes(1, 2)),
            rotate(every_head[:, :, first_key:first_value].swapaxes(1, 2)),
            every_head[:, :, first_value:].swapaxes(1, 2),
        )
        if past is None:
            mixed = F.scaled_dot_product_attention(
                query, key, value, is_causal=True, enable_gqa=True
            )
        else:
            mixed = past.attend(query, key, value)
        output: Tensor = self.output(mixed.swapaxes(1, 2).reshape(batch, time, -1))
        return output


class SwiGLU(nn.Module):
    """Each position on its own, through a wide layer that a second one gates."""

    def __init__(self, width: int, hidden: int, deviation: float) -> None:
        self.gate = linear(width, hidden, bias=False)
        self.hidden = linear(width, hidden, bias=False)
        self.output = linear(hidden, width, deviation, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.output(F.silu(self.gate(x)) * self.hidden(x))
        return output


class LlamaBlock(nn.Module):
    """Attention and an MLP, each of which adds its result to the residual stream."""

    def __init__(self, width: int, eps: float, attention: GroupedAttention, mlp: SwiGLU) -> None:
        self.attention_norm = nn.RMSNorm(width, eps)
        self.attention = attention
        self.mlp_norm = nn.RMSNorm(width, eps)
        self.mlp = mlp

    def forward(self, x: Tensor, rotate: Rotation, past: Past | None = None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotate, past)
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class Llama(LanguageModel):
    """Token ids [batch, time] to the logits of each next token, [batch, time, vocab_size].

    By default each query head has its own keys, the heads share the width, and `hidden`, the
    MLP's width, is 8/3 of it. `weights` is the matrices' format: "f32", "bf16", "f16" or "int8".
    """

    _argument_names = ("vocab_size", "context", "layers", "heads", "width")

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int,
        heads: int,
        width: int,
        *,
        key_heads: int | None = None,
        head_size: int | None = None,
        hidden: int | None = None,
        rotary_base: float = 10_000.0,
        eps: float = 1e-5,
        tied: bool = True,
        weights: str = "f32",
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
    ) -> None:
        def size(name: str, given: int | None, default: int) -> int:
            return checked_size(self, name, default if given is None else given)

        self.vocab_size = checked_size(self, "vocab_size", vocab_size)
        self.context = checked_size(self, "context", context)
        self.layers = checked_size(self, "layers", layers)
        self.heads = heads = checked_size(self, "heads", heads)
        self.width = width = checked_size(self, "width", width)
        self.key_heads = size("key_heads", key_heads, heads)
        self.head_size = size("head_size", head_size, width // heads)
        self.hidden = size("hidden", hidden, 8 * -(-width // 3))
        self.rotary_base = checked_number(self, "rotary_base", rotary_base, lowest=1)
        self.eps = checked_number(self, "eps", eps)
        self.tied = bool(tied)
        if heads % self.key_heads:
            raise UsageError(
                f"The query heads share the key heads equally, but {key_heads} key heads do not "
                f"divide {heads} heads. Make heads a multiple of key_heads."
            )
        if self.head_size % 2 or (head_size is None and width % heads):
            raise UsageError(
                f"Rotary positions turn pairs of features, but each of {heads} heads would have "
                f"{head_size or width / heads:g}. Make the width a multiple of twice the heads, "
                "or give an even head_size."
            )
        # Each block adds to the stream twice. Smaller outputs keep its variance level with depth.
        deviation = DEVIATION / math.sqrt(2 * layers)

        self.token_embedding = embedding(self.vocab_size, width)
        self.blocks = nn.ModuleList(
            LlamaBlock(
                width,
                self.eps,
                GroupedAttention(width, heads, self.key_heads, self.head_size, deviation),
                SwiGLU(width, self.hidden, deviation),
            )
            for _ in range(layers)
        )
        self.final_norm = nn.RMSNorm(width, self.eps)
        self._finish(weights, lora_rank, lora_alpha)

    def forward(self, tokens: TensorLike) -> Tensor:
        ids = self._checked_ids(tokens)
        rotate = Rotation.at(arange(ids.shape[1]), self.head_size, self.rotary_base)
        return self.logits(self._through_blocks(self.token_embedding(ids), rotate))

    def read(self, ids: Tensor, caches: Sequence[LayerCache], start: Tensor) -> Tensor:
        rotate = Rotation.at(start + arange(ids.shape[1]), self.head_size, self.rotary_base)
        x: Tensor = self.token_embedding(ids)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, rotate, Past(cache, start))
        return x
