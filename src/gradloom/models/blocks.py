"""The parts of a decoder's block: attention, an MLP, and the norms around them."""

from collections.abc import Callable
from typing import NamedTuple

from gradloom import nn
from gradloom.models.kv_cache import Past
from gradloom.models.rotary import Rotation
from gradloom.nn import functional as F
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.tensor import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: F.relu(x) ** 2,
}


class Surroundings(NamedTuple):
    """What a block knows of its tokens, besides their features."""

    rotation: Rotation | None = None
    together: Tensor | None = None  # [batch, 1, time, time]: whether two tokens share a text
    past: Past | None = None  # while generating

    def as_arguments(self) -> tuple["Surroundings", ...]:
        """Nothing if there is nothing to tell, so that any layer can stand in a GPT's block."""
        return () if all(field is None for field in self) else (self,)


class Attention(nn.Module):
    """Each position gathers from itself and those before it: all, or the last `window`.

    With fewer `key_heads` than `heads`, it is grouped-query attention.
    """

    _argument_names = ("heads", "key_heads", "scale", "window", "dropout")

    def __init__(
        self,
        qkv: nn.Module,
        output: nn.Module,
        *,
        heads: int,
        key_heads: int,
        scale: float,
        window: int | None,
        dropout: float,
        head_norms: tuple[nn.Module, nn.Module] | None,
    ) -> None:
        self.heads, self.key_heads, self.scale = heads, key_heads, scale
        self.window, self.dropout = window, dropout
        self.qkv, self.output = qkv, output
        self.query_norm = head_norms[0] if head_norms else None
        self.key_norm = head_norms[1] if head_norms else None

    def forward(self, x: Tensor, around: Surroundings = Surroundings()) -> Tensor:  # noqa: B008
        batch, time, _ = x.shape
        first_key, first_value = self.heads, self.heads + self.key_heads
        every_head = self.qkv(x).reshape(batch, time, first_value + self.key_heads, -1)
        query, key = every_head[:, :, :first_key], every_head[:, :, first_key:first_value]
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key, value = (  # each [batch, its heads, time, size]
            part.swapaxes(1, 2) for part in (query, key, every_head[:, :, first_value:])
        )
        if around.rotation is not None:
            query, key = around.rotation(query), around.rotation(key)
        if around.past is not None and around.past.has_earlier_tokens:
            mixed = around.past.attend(query, key, value, self.scale, self.window)
        else:
            if around.past is not None:
                around.past.keep(key, value)
            mixed = self._attend_within(query, key, value, around)
        output: Tensor = self.output(mixed.swapaxes(1, 2).reshape(batch, time, -1))
        return output

    def _attend_within(
        self, query: Tensor, key: Tensor, value: Tensor, around: Surroundings
    ) -> Tensor:
        time, mask = query.shape[2], around.together
        if self.window is not None and self.window < time:
            is_near = arange(time) > arange(time)[:, None] - self.window
            mask = is_near if mask is None else mask & is_near
        drops = self.dropout and around.past is None and self.training
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            self.dropout if drops else 0.0,
            is_causal=True,
            scale=self.scale,
            enable_gqa=self.key_heads < self.heads,
        )


class MLP(nn.Module):
    """Each position on its own, through a wider layer. With a gate it is a GLU, such as SwiGLU."""

    _argument_names = ("activation",)

    def __init__(
        self, gate: nn.Module | None, hidden: nn.Module, output: nn.Module, activation: str
    ) -> None:
        self.gate, self.hidden, self.output = gate, hidden, output
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        activate = ACTIVATIONS[self.activation]
        if self.gate is None:
            wide = activate(self.hidden(x))
        else:
            wide = activate(self.gate(x)) * self.hidden(x)
        output: Tensor = self.output(wide)
        return output


class Block(nn.Module):
    """Attention and an MLP, each of which adds its result to the residual stream."""

    def __init__(
        self,
        attention: Attention,
        mlp: MLP,
        make_norm: Callable[[], nn.Module],
        *,
        output_norms: bool,
        dropout: float,
    ) -> None:
        self.attention_norm = make_norm()
        self.attention = attention
        self.attention_output_norm = make_norm() if output_norms else None
        self.mlp_norm = make_norm()
        self.mlp = mlp
        self.mlp_output_norm = make_norm() if output_norms else None
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, around: Surroundings = Surroundings()) -> Tensor:  # noqa: B008
        def finished(result: Tensor, norm: nn.Module | None) -> Tensor:
            result = result if norm is None else norm(result)
            return self.drop(result) if around.past is None else result  # generating drops nothing

        mixed = self.attention(self.attention_norm(x), *around.as_arguments())
        x = x + finished(mixed, self.attention_output_norm)
        return x + finished(self.mlp(self.mlp_norm(x)), self.mlp_output_norm)
