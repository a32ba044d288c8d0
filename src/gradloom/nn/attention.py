"""Multi-head attention over sequences [batch, time, features]."""

import math
from typing import Any

from gradloom.dtypes import INTEGERS, Shape
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph.attributes import Attending
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import check_choice, checked_number, checked_size
from gradloom.nn.dense import Linear
from gradloom.nn.module import Module
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.attention import Operands, attention_weights
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.shapes import split
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.state import Parameter
from gradloom.tensors.tensor import Tensor


class MultiheadAttention(Module):
    """Attention with `num_heads` heads between projections in and out. Batch comes first."""

    _argument_names = ("embed_dim", "num_heads", "dropout", "kdim", "vdim")

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
    ) -> None:
        check_choice(self, "batch_first", batch_first, True)
        self.embed_dim = width = checked_size(self, "embed_dim", embed_dim)
        self.num_heads = checked_size(self, "num_heads", num_heads)
        self.dropout = checked_number(self, "dropout", dropout, highest=1)
        self.kdim = width if kdim is None else checked_size(self, "kdim", kdim)
        self.vdim = width if vdim is None else checked_size(self, "vdim", vdim)
        if width % self.num_heads:
            raise UsageError(
                f"The heads share embed_dim equally, but {num_heads} does not divide {width}. "
                "Make embed_dim a multiple of num_heads."
            )
        self.in_proj_weight = None
        if self.kdim == self.vdim == width:
            self.in_proj_weight = _glorot(3 * width, width)
        else:
            self.q_proj_weight = _glorot(width, width)
            self.k_proj_weight = _glorot(width, self.kdim)
            self.v_proj_weight = _glorot(width, self.vdim)
        self.in_proj_bias = initial.constant((3 * width,), 0) if bias else None
        self.out_proj = Linear(width, width, bias)
        if bias:
            self.out_proj.bias = initial.constant((width,), 0)

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "bias": self.in_proj_bias is not None}

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike = None,
        need_weights: bool = True,
        attn_mask: TensorLike = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output [batch, queries, embed_dim], and the attention weights before dropout.

        A bool mask is True where a query may NOT look; a float mask is added to the scores.
        `key_padding_mask` is [batch, keys], and `attn_mask` is [queries, keys] or
        [batch * heads, queries, keys]. The batch axis may be left out everywhere.
        """
        is_self_attention = query is key is value
        query, key, value = as_tensor(query), as_tensor(key), as_tensor(value)
        self._check_shapes(query.shape, key.shape, value.shape)
        mask = self._mask(key_padding_mask, attn_mask, query.shape, key.shape)
        queries, keys, values = (
            # [batch, time, width] to [batch, heads, time, width / heads]
            part.reshape(*part.shape[:-1], self.num_heads, self._head_size).swapaxes(-2, -3)
            for part in self._project(query, key, value, is_self_attention)
        )
        dropout = self.dropout if self.dropout and self.training else 0.0
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, dropout, is_causal)
        output = self.out_proj(mixed.swapaxes(-2, -3).reshape(query.shape))
        if not need_weights:
            return output, None
        # Apart from the output, so that a compiled function that ignores them never computes them.
        weights = _weights(queries, keys, mask, is_causal)
        return output, weights.mean(-3) if average_attn_weights else weights

    @property
    def _head_size(self) -> int:
        return self.embed_dim // self.num_heads

    def _check_shapes(self, query: Shape, key: Shape, value: Shape) -> None:
        if (
            len(query) not in (2, 3)
            or len(key) != len(query)
            or query[-1] != self.embed_dim
            or key != (*query[:-2], key[-2], self.kdim)
            or value != (*key[:-1], self.vdim)
        ):
            raise ShapeError(
                f"{type(self).__name__} expects query [batch, queries, {self.embed_dim}], key "
                f"[batch, keys, {self.kdim}] and value [batch, keys, {self.vdim}], but got shapes "
                f"{query}, {key} and {value}. Put the batch first, and check the widths."
            )

    def _project(
        self, query: Tensor, key: Tensor, value: Tensor, is_self_attention: bool
    ) -> list[Tensor]:
        if self.in_proj_weight is None:
            weights: list[Tensor] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif is_self_attention:  # one wide product in place of three
            return split(F.linear(query, self.in_proj_weight, self.in_proj_bias), 3, axis=-1)
        else:
            weights = split(self.in_proj_weight, 3)
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        return list(map(F.linear, (query, key, value), weights, biases))

    def _mask(
        self, key_padding_mask: TensorLike, attn_mask: TensorLike, query: Shape, key: Shape
    ) -> Tensor | None:
        """Both masks as one, to be added to the scores [batch, heads, queries, keys]."""
        batch, pairs = query[:-2], (query[-2], key[-2])
        mask = None
        if attn_mask is not None:
            each_head = (math.prod(batch) * self.num_heads, *pairs)
            mask = self._additive("attn_mask", attn_mask, pairs, each_head)
            if mask.ndim == 3:
                mask = mask.reshape(*batch, self.num_heads, *pairs)
        if key_padding_mask is not None:
            padding = self._additive("key_padding_mask", key_padding_mask, key[:-1])
            padding = padding.reshape(*batch, 1, 1, key[-2])
            mask = padding if mask is None else mask + padding
        return mask

    def _additive(self, name: str, given: TensorLike, *shapes: Shape) -> Tensor:
        mask = as_tensor(given)
        if mask.shape not in shapes:
            raise ShapeError(
                f"{type(self).__name__} expects {name} of shape {' or '.join(map(str, shapes))} "
                f"for these inputs, but got {mask.shape}. Reshape or broadcast it."
            )
        if mask._node.dtype in INTEGERS:
            raise DTypeError(
                f"{type(self).__name__} expects {name} of bool or floats, but got {mask.dtype}. "
                "Compare it, as in mask == 0, to get True where attention is not allowed."
            )
        return where(mask, -math.inf, 0.0) if mask.dtype == bool else as_float(mask)


def _glorot(outputs: int, inputs: int) -> Parameter:
    return initial.uniform((outputs, inputs), math.sqrt(6 / (outputs + inputs)))


@fused
def _weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    operands = Operands(query, key, key, mask, None, (*query.shape[:-1], key.shape[-2]))
    return attention_weights(operands, Attending(1 / math.sqrt(query.shape[-1]), is_causal))
