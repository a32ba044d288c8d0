"""A transformer block."""

from collections.abc import Callable
from typing import Any

from gradloom.nn import functional as F
from gradloom.nn.activations import Dropout
from gradloom.nn.attention import MultiheadAttention
from gradloom.nn.checks import check_choice
from gradloom.nn.dense import Linear
from gradloom.nn.module import Module
from gradloom.nn.norms import LayerNorm
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


class TransformerEncoderLayer(Module):
    """Self-attention and an MLP over [batch, time, d_model], each with a residual and a norm.

    `is_causal=True` hides later positions on every call, as a language model needs.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = True,
        norm_first: bool = False,
        bias: bool = True,
        *,
        is_causal: bool = False,
    ) -> None:
        check_choice(self, "batch_first", batch_first, True)
        if not callable(activation):
            check_choice(self, "activation", activation, *_ACTIVATIONS)
        self.self_attn = MultiheadAttention(d_model, nhead, dropout, bias)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        names = (name for name, function in _ACTIVATIONS.items() if function is activation)
        self.activation = next(names, activation)  # a model file can hold a name
        self.norm_first, self.is_causal = bool(norm_first), bool(is_causal)

    def _arguments(self) -> dict[str, Any]:
        return {
            "d_model": self.self_attn.embed_dim,
            "nhead": self.self_attn.num_heads,
            "dim_feedforward": self.linear1.out_features,
            "dropout": self.dropout.p,
            "activation": self.activation,
            "layer_norm_eps": self.norm1.eps,
            "norm_first": self.norm_first,
            "bias": self.linear1.bias is not None,
            "is_causal": self.is_causal,
        }

    def forward(
        self,
        src: TensorLike,
        src_mask: TensorLike = None,
        src_key_padding_mask: TensorLike = None,
        is_causal: bool = False,
    ) -> Tensor:
        """The masks are MultiheadAttention's `attn_mask` and `key_padding_mask`."""
        activation = self.activation
        activate = _ACTIVATIONS[activation] if isinstance(activation, str) else activation

        def attend(x: Tensor) -> Any:
            mixed, _ = self.self_attn(
                *(x, x, x),
                key_padding_mask=src_key_padding_mask,
                need_weights=False,
                attn_mask=src_mask,
                is_causal=is_causal or self.is_causal,
            )
            return self.dropout1(mixed)

        def feed_forward(x: Tensor) -> Any:
            return self.dropout2(self.linear2(self.dropout(activate(self.linear1(x)))))

        x = as_tensor(src)
        for branch, norm in (attend, self.norm1), (feed_forward, self.norm2):
            x = x + branch(norm(x)) if self.norm_first else norm(x + branch(x))
        return x
