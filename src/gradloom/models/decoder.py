"""One decoder-only transformer, whose arguments make it GPT-2, Llama, Qwen, Gemma and the rest."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gradloom import nn
from gradloom.errors import ShapeError, UsageError
from gradloom.models.blocks import ACTIVATIONS, MLP, Attention, Block, Surroundings
from gradloom.models.kv_cache import Past
from gradloom.models.language_model import LanguageModel
from gradloom.models.matrices import DEVIATION, embedding, linear
from gradloom.models.rotary import Rotary, Rotation, rotary
from gradloom.nn.checks import check_choice, checked_number, checked_size
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.maths import tanh
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor

_NORMS: dict[str, type[nn.RMSNorm] | type[nn.LayerNorm]] = {
    "rms": nn.RMSNorm,
    "layer": nn.LayerNorm,
}
_BIASES = ("qkv", "output", "mlp")


class Decoder(LanguageModel):
    """Token ids [batch, time] to the logits of each next token, [batch, time, vocab_size].

    The defaults are Llama's. docs/language-models.md has a table of the keywords.
    """

    _argument_names: ClassVar[tuple[str, ...]] = (
        "vocab_size",
        "context",
        "layers",
        "heads",
        "width",
    )

    def __init__(
        self,
        vocab_size: int,
        context: int,
        layers: int,
        heads: int,
        width: int,
        *,
        # Attention.
        key_heads: int | None = None,
        head_size: int | None = None,
        attention_scale: float | None = None,
        qk_norm: bool = False,
        window: int | None = None,
        global_layers: Sequence[int] = (),
        # Positions.
        positions: str = "rotary",
        rotary_base: float = 10_000.0,
        rotary_size: int | None = None,
        rotary_scaling: Mapping[str, Any] | None = None,
        window_rotary_base: float | None = None,
        unrotated_layers: Sequence[int] = (),
        # The MLP.
        hidden: int | None = None,
        activation: str = "silu",
        gated: bool = True,
        # All blocks.
        norm: str = "rms",
        eps: float = 1e-5,
        output_norms: bool = False,
        biases: Sequence[str] = (),
        dropout: float = 0.0,
        zero_outputs: bool = False,
        # The two ends.
        embedding_scale: float = 1.0,
        logit_cap: float | None = None,
        tied: bool = True,
        # Storage.
        family: str | None = None,
        weights: str = "f32",
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
    ) -> None:
        def size(name: str, given: int | None) -> int | None:
            return None if given is None else checked_size(self, name, given)

        def number(name: str, given: float | None, lowest: float = 1e-30) -> float | None:
            return None if given is None else checked_number(self, name, given, lowest=lowest)

        self.vocab_size = checked_size(self, "vocab_size", vocab_size)
        self.context = checked_size(self, "context", context)
        self.layers = checked_size(self, "layers", layers)
        self.heads = heads = checked_size(self, "heads", heads)
        self.width = width = checked_size(self, "width", width)
        self.key_heads = size("key_heads", key_heads) or heads
        self.head_size = size("head_size", head_size) or width // heads
        self.attention_scale = number("attention_scale", attention_scale)
        self.window = size("window", window)
        self.global_layers = self._among("global_layers", global_layers, range(self.layers))
        self.rotary_base = checked_number(self, "rotary_base", rotary_base, lowest=1)
        self.rotary_size = size("rotary_size", rotary_size)
        self.rotary_scaling = rotary_scaling
        if isinstance(rotary_scaling, Mapping):  # a copy, as a model file will give it back
            self.rotary_scaling = {
                key: list(x) if isinstance(x, list | tuple) else x
                for key, x in rotary_scaling.items()
            }
        self.window_rotary_base = number("window_rotary_base", window_rotary_base, lowest=1)
        self.unrotated_layers = self._among(
            "unrotated_layers", unrotated_layers, range(self.layers)
        )
        self.hidden = size("hidden", hidden) or (8 * -(-width // 3) if gated else 4 * width)
        self.eps = checked_number(self, "eps", eps)
        self.biases = self._among("biases", biases, _BIASES)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        self.embedding_scale = checked_number(self, "embedding_scale", embedding_scale)
        self.logit_cap = number("logit_cap", logit_cap)
        check_choice(self, "positions", positions, "rotary", "learned")
        check_choice(self, "activation", activation, *ACTIVATIONS)
        check_choice(self, "norm", norm, *_NORMS)
        self.positions, self.activation, self.norm = positions, activation, norm
        self.qk_norm, self.gated, self.tied = bool(qk_norm), bool(gated), bool(tied)
        self.output_norms, self.zero_outputs = bool(output_norms), bool(zero_outputs)
        self.family = family
        self._check_heads(is_size_given=head_size is not None)

        self.token_embedding = embedding(self.vocab_size, width)
        self.position_embedding = embedding(self.context, width) if positions == "learned" else None
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(self._block(layer) for layer in range(self.layers))
        self.final_norm = self._norm(width)
        self.rotaries = self._rotary_of_each_layer()
        self._finish(weights, lora_rank, lora_alpha)

    # Building.

    def _among(self, name: str, given: Sequence[Any], allowed: Sequence[Any]) -> tuple[Any, ...]:
        is_list = isinstance(given, Sequence) and not isinstance(given, str)
        if not is_list or any(type(x) not in (int, str) or x not in allowed for x in given):
            raise UsageError(f"{name} is a list of some of {allowed}, but got {given!r}.")
        return tuple(sorted(set(given), key=allowed.index))

    def _check_heads(self, *, is_size_given: bool) -> None:
        heads, turned = self.heads, self.rotary_size or self.head_size
        if heads % self.key_heads:
            raise UsageError(
                f"The query heads share the key heads equally, but {self.key_heads} key heads do "
                f"not divide {heads} heads. Make heads a multiple of key_heads."
            )
        if not is_size_given and self.width % heads:
            raise UsageError(
                f"The heads share the width equally, but {heads} heads do not divide width "
                f"{self.width}. Make the width a multiple of the number of heads."
            )
        if self.positions == "rotary" and (turned % 2 or turned > self.head_size):
            raise UsageError(
                f"Rotary positions turn pairs of features, but would turn {turned} of each head's "
                f"{self.head_size}. Make the width a multiple of twice the heads, or give an even "
                "head_size, and a rotary_size that is even and no larger."
            )

    def _norm(self, size: int) -> nn.Module:
        return _NORMS[self.norm](size, self.eps)

    @property
    def score_scale(self) -> float:
        """What attention multiplies its scores by."""
        return self.attention_scale or 1 / math.sqrt(self.head_size)

    def window_of(self, layer: int) -> int | None:
        """How many tokens a query of this layer sees, or None for all."""
        return None if layer in self.global_layers else self.window

    def _block(self, layer: int) -> Block:
        width, size, hidden = self.width, self.head_size, self.hidden
        # Each block adds to the stream twice. Smaller outputs keep its variance level with depth.
        deviation = 0.0 if self.zero_outputs else DEVIATION / math.sqrt(2 * self.layers)
        attention = Attention(
            linear(width, (self.heads + 2 * self.key_heads) * size, bias="qkv" in self.biases),
            linear(self.heads * size, width, deviation, bias="output" in self.biases),
            heads=self.heads,
            key_heads=self.key_heads,
            scale=self.score_scale,
            window=self.window_of(layer),
            dropout=self.dropout,
            head_norms=(self._norm(size), self._norm(size)) if self.qk_norm else None,
        )
        bias = "mlp" in self.biases
        mlp = MLP(
            linear(width, hidden, bias=bias) if self.gated else None,
            linear(width, hidden, bias=bias),
            linear(hidden, width, deviation, bias=bias),
            self.activation,
        )
        return Block(
            attention,
            mlp,
            lambda: self._norm(width),
            output_norms=self.output_norms,
            dropout=self.dropout,
        )

    def _rotary_of_each_layer(self) -> tuple[Rotary | None, ...]:
        if self.positions != "rotary":
            return (None,) * self.layers
        size = self.rotary_size or self.head_size
        usual = local = rotary(size, self.rotary_base, self.rotary_scaling, self.context)
        if self.window_rotary_base is not None:
            local = rotary(size, self.window_rotary_base, None, self.context)
        return tuple(
            None if layer in self.unrotated_layers else local if self.window_of(layer) else usual
            for layer in range(self.layers)
        )

    # Running.

    def forward(self, tokens: TensorLike, segments: TensorLike = None) -> Tensor:
        """`segments` [batch, time] packs several texts into a row.

        Tokens with different numbers there do not see each other, and each text starts at
        position 0.
        """
        ids = self._checked_ids(tokens)
        time = ids.shape[1]
        positions, together = arange(time)[None], None
        length: TensorLike = time
        if segments is not None:
            together = _in_same_segment(as_tensor(segments), ids)
            positions = (together[:, 0] & (arange(time) < arange(time)[:, None])).sum(-1)
            length = together[:, :, :, None].sum(-1, keepdims=True)  # of each token's own text
        x = self._embedded(ids)
        if self.position_embedding is not None:
            table = self.position_embedding
            x = x + (table.weight[:time] if segments is None else table(positions))
        rotations = self._rotations(positions, length)
        around = [Surroundings(own, together).as_arguments() for own in rotations]
        return self.logits(self._through_blocks(self.drop(x), around))

    def read(self, ids: Tensor, pasts: Sequence[Past], length: Tensor) -> Tensor:
        """The last block's output, in eval mode, for ids that follow the tokens in the caches.

        `length` is that of the whole text, of which the ids may be a part.
        """
        positions = (pasts[0].start + arange(ids.shape[1]))[None]
        x = self._embedded(ids)
        if self.position_embedding is not None:
            # Padding after a prompt may reach past the context.
            x = x + self.position_embedding(positions.clip(max=self.context - 1))
        rotations = self._rotations(positions, length)
        for block, rotation, past in zip(self.blocks, rotations, pasts, strict=True):
            x = block(x, Surroundings(rotation, past=past))
        return x

    def logits(self, x: Tensor) -> Tensor:
        """Of the last block's output."""
        logits: Tensor = self.head(self.final_norm(x))
        return logits if self.logit_cap is None else tanh(logits / self.logit_cap) * self.logit_cap

    @property
    def short_length(self) -> int | None:
        """If not None, a text longer than this has other keys from its first token on."""
        return next((x.short_length for x in self.rotaries if x and x.short_length), None)

    def _embedded(self, ids: Tensor) -> Tensor:
        x: Tensor = self.token_embedding(ids)
        return x if self.embedding_scale == 1 else x * self.embedding_scale

    def _rotations(self, positions: Tensor, length: TensorLike) -> list[Rotation | None]:
        """One for each layer. Most layers share theirs."""
        distinct = {x: x.at(positions, length) for x in dict.fromkeys(self.rotaries) if x}
        return [None if x is None else distinct[x] for x in self.rotaries]


def _in_same_segment(segments: Tensor, ids: Tensor) -> Tensor:
    if segments.shape != ids.shape:
        raise ShapeError(
            f"segments has a number for each token, but its shape is {segments.shape} and the "
            f"ids' is {ids.shape}."
        )
    same: Tensor = segments[:, None, :, None] == segments[:, None, None, :]
    return same


class Llama(Decoder):
    """A `Decoder` as its defaults make it: RMSNorm, rotary positions, SwiGLU and no biases."""


class GPT(Decoder):
    """A `Decoder` in GPT-2's style: LayerNorm, learned positions, GELU and biases.

    `hidden` is the MLP's width, by default four times `width`.
    """

    _argument_names = (*Decoder._argument_names, "dropout")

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
        super().__init__(
            vocab_size,
            context,
            layers,
            heads,
            width,
            positions="learned",
            norm="layer",
            activation="gelu_tanh",
            gated=False,
            biases=_BIASES,
            dropout=dropout,
            hidden=hidden,
            eps=eps,
            tied=tied,
            weights=weights,
            lora_rank=lora_rank,
            lora_alpha=lora_alpha,
        )

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments()
        if self.hidden == 4 * self.width:
            del arguments["hidden"]
        return arguments
