"""Scaled dot-product attention."""

import math

import numpy as np

from gradloom.errors import ShapeError
from gradloom.nn.functional.activations import dropout, softmax_gradient
from gradloom.tensors.arithmetic import where
from gradloom.tensors.creation import arange
from gradloom.tensors.maths import as_float, exp
from gradloom.tensors.record import TensorLike, as_tensor, fused, with_gradient
from gradloom.tensors.tensor import Tensor

_LOWEST = float(np.finfo(np.float32).min)


def _attention_weights(scores: Tensor) -> Tensor:
    """Softmax over the keys, but zeros for a query whose keys are all masked."""
    weights = exp(scores - scores.max(-1, keepdims=True).clip(min=_LOWEST))
    total = weights.sum(-1, keepdims=True)
    return with_gradient(
        weights * where(total == 0, 0, 1 / total),
        (scores, lambda gradient, result: softmax_gradient(gradient, result, -1)),
    )


@fused
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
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
    scores = query @ key.swapaxes(-1, -2)
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if is_causal:
        queries, keys = scores.shape[-2:]
        scores = where(arange(keys) <= arange(queries)[:, None], scores, -math.inf)
    if attn_mask is not None:
        mask = as_tensor(attn_mask)
        scores = where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    mixed: Tensor = dropout(_attention_weights(scores), dropout_p) @ value
    return mixed
