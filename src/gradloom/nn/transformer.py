"""Transformer blocks over [batch, time, d_model], and stacks of them."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

from gradloom.errors import DTypeError, UsageError
from gradloom.nn import functional as F
from gradloom.nn.activations import Dropout
from gradloom.nn.attention import MultiheadAttention
from gradloom.nn.checks import check_choice, checked_size
from gradloom.nn.containers import Assembly, ModuleList
from gradloom.nn.dense import Linear
from gradloom.nn.module import Module
from gradloom.nn.norms import LayerNorm
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


class _Block(Module):
    """Branches that each have a dropout, a residual and a norm. The last is an MLP."""

    _has_memory = False  # whether a second branch attends to an encoder's output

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
        if self._has_memory:
            self.multihead_attn = MultiheadAttention(d_model, nhead, dropout, bias)
        self.linear1 = Linear(d_model, dim_feedforward, bias)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        if self._has_memory:
            self.norm3 = LayerNorm(d_model, layer_norm_eps, bias=bias)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if self._has_memory:
            self.dropout3 = Dropout(dropout)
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

    def _feed_forward(self, x: Tensor) -> Any:
        activation = self.activation
        activate = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
        return self.linear2(self.dropout(activate(self.linear1(x))))

    def _through(self, input: TensorLike, branches: Sequence[Callable[[Tensor], Any]]) -> Tensor:
        x = as_tensor(input)
        for number, branch in enumerate([*branches, self._feed_forward], start=1):
            norm, dropout = getattr(self, f"norm{number}"), getattr(self, f"dropout{number}")
            x = x + dropout(branch(norm(x))) if self.norm_first else norm(x + dropout(branch(x)))
        return x


def _attending(
    attention: MultiheadAttention,
    memory: Tensor | None,
    mask: TensorLike,
    padding: TensorLike,
    is_causal: bool | None,
) -> Callable[[Tensor], Any]:
    """The branch that attends to `memory`, or with None to its own input."""

    def attend(x: Tensor) -> Any:
        source = x if memory is None else memory
        mixed, _ = attention(
            *(x, source, source),
            key_padding_mask=padding,
            need_weights=False,
            attn_mask=mask,
            is_causal=bool(is_causal),
        )
        return mixed

    return attend


class TransformerEncoderLayer(_Block):
    """Self-attention and an MLP over [batch, time, d_model], each with a residual and a norm.

    `is_causal=True` hides later positions on every call, as a language model needs.
    """

    def forward(
        self,
        src: TensorLike,
        src_mask: TensorLike = None,
        src_key_padding_mask: TensorLike = None,
        is_causal: bool = False,
    ) -> Tensor:
        """The masks are MultiheadAttention's `attn_mask` and `key_padding_mask`."""
        masks = src_mask, src_key_padding_mask, is_causal or self.is_causal
        return self._through(src, [_attending(self.self_attn, None, *masks)])


class TransformerDecoderLayer(_Block):
    """An encoder's layer that also attends to `memory`, the encoder's output."""

    _has_memory = True

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: TensorLike = None,
        memory_mask: TensorLike = None,
        tgt_key_padding_mask: TensorLike = None,
        memory_key_padding_mask: TensorLike = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """The masks are MultiheadAttention's `attn_mask` and `key_padding_mask`."""
        own = tgt_mask, tgt_key_padding_mask, tgt_is_causal or self.is_causal
        of_memory = memory_mask, memory_key_padding_mask, memory_is_causal
        branches = [
            _attending(self.self_attn, None, *own),
            _attending(self.multihead_attn, as_tensor(memory), *of_memory),
        ]
        return self._through(tgt, branches)


class _Stack(Assembly):
    """Copies of one layer, which start with its weights, and then a norm if there is one."""

    layers: ModuleList
    norm: Module | None

    def _fill(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if not isinstance(layer, Module) or not isinstance(norm, Module | None):
            raise DTypeError(
                f"{type(self).__name__} takes a layer to copy, their number, and a norm or None, "
                f"but got {type(layer).__name__} and {type(norm).__name__}."
            )
        count = checked_size(self, "num_layers", num_layers)
        self.layers, self.norm = ModuleList(copy.deepcopy(layer) for _ in range(count)), norm

    @classmethod
    def _empty(cls) -> Self:
        stack = cls.__new__(cls)
        stack.layers, stack.norm = ModuleList(), None
        return stack

    def _put(self, name: str, layer: Module) -> None:
        if name != "norm" and not (name == "layers" and isinstance(layer, ModuleList)):
            raise UsageError(f"{type(self).__name__} holds a list of layers and a norm.")
        setattr(self, name, layer)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def _through(self, x: TensorLike, *arguments: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *arguments)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """`num_layers` copies of a TransformerEncoderLayer, and then `norm`."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        """The last two arguments choose among PyTorch's own fast paths, and are unused."""
        self._fill(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: TensorLike,
        mask: TensorLike = None,
        src_key_padding_mask: TensorLike = None,
        is_causal: bool = False,
    ) -> Any:
        return self._through(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    """`num_layers` copies of a TransformerDecoderLayer, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self._fill(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: TensorLike = None,
        memory_mask: TensorLike = None,
        tgt_key_padding_mask: TensorLike = None,
        memory_key_padding_mask: TensorLike = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._through(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
