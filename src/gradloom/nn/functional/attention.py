"""Scaled dot-product attention."""

import math

from gradloom.dtypes import INTEGERS
from gradloom.errors import DTypeError, ShapeError
from gradloom.graph.attributes import Attending
from gradloom.nn.functional.activations import dropout_factors
from gradloom.tensors.ops.arithmetic import common_shape, where
from gradloom.tensors.ops.attention import Operands, attend
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.shapes import broadcast_to
from gradloom.tensors.record import TensorLike, as_tensor, fused_at_any_size
from gradloom.tensors.tensor import Tensor


def _shared_among_heads(x: Tensor, query: Tensor) -> Tensor:
    """Each head of `x`, once for each of the consecutive query heads that share it."""
    if min(x.ndim, query.ndim) < 3 or not x.shape[-3] or query.shape[-3] % x.shape[-3]:
        raise ShapeError(
            "With enable_gqa, the heads (the third axis from the end) of key and value must divide "
            f"those of the query, but got shapes {x.shape} and {query.shape}."
        )
    *leading, heads, positions, size = x.shape
    shared = (*leading, heads, query.shape[-3] // heads, positions, size)
    return broadcast_to(x[..., None, :, :], shared).reshape(
        *leading, query.shape[-3], positions, size
    )


@in_float32("query", "key", "value")
@fused_at_any_size
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Mix value [..., keys, out] by how query [..., queries, size] matches key [..., keys, size].

    A bool mask is True where a query may look; a float mask is added to the scores.
    """
    query, key, value = as_float(query), as_float(key), as_float(value)
    if (
        min(query.ndim, key.ndim, value.ndim) < 2
        or query.shape[-1] != key.shape[-1]
        or key.shape[-2] != value.shape[-2]
    ):
        raise ShapeError(
            "Attention takes query [..., queries, size], key [..., keys, size] and value "
            f"[..., keys, out], but got shapes {query.shape}, {key.shape} and {value.shape}."
        )
    if enable_gqa:
        key, value = (_shared_among_heads(x, query) for x in (key, value))
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))
    bias = None if attn_mask is None else as_tensor(attn_mask)
    if bias is not None:
        if bias._node.dtype in INTEGERS:  # ones and zeros would be added, and hide nothing
            raise DTypeError(
                f"attn_mask is bool or floats, but got {bias.dtype}. Compare it, as in mask != 0, "
                "to get True where attention is allowed."
            )
        bias = where(bias, 0.0, -math.inf) if bias.dtype == bool else as_float(bias)
    leading = common_shape("attention", [x.shape[:-2] for x in (query, key, value)])
    shape = (*leading, query.shape[-2], key.shape[-2])
    if bias is not None:
        shape = common_shape("attention, for its scores and its mask,", [shape, bias.shape])
    keep = dropout_factors(shape, dropout_p)
    operands = Operands(query, key, value, bias, keep, shape)
    return attend(operands, Attending(float(scale), bool(is_causal)))
