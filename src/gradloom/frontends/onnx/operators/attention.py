"""Attention, which stays whole unless the node changes or returns its scores, and RoPE."""

import math
from typing import Literal

from gradloom.frontends.onnx.operators.table import Call, operator
from gradloom.nn import functional as F
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.maths import tanh
from gradloom.tensors.ops.promotion import widened
from gradloom.tensors.ops.repeating import repeat
from gradloom.tensors.ops.shapes import concatenate, pad, stack
from gradloom.tensors.tensor import Tensor


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cosines: Tensor,
    sines: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)  # [batch, heads, positions, size]
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((t if positions is None else t[positions])[:, None] for t in (cosines, sines))
    if interleaved:
        a, b = heads[..., :width:2], heads[..., 1:width:2]
    else:
        a, b = heads[..., : width // 2], heads[..., width // 2 : width]
    turned = stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    result = concatenate([turned.reshape(*heads.shape[:-1], width), heads[..., width:]], -1)
    return result if x.ndim == 4 else result.swapaxes(1, 2).reshape(x.shape)


@operator("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    call: Call,
) -> tuple[Tensor, ...]:
    has_joined_heads = query.ndim == 3
    query = _split_heads(query, q_num_heads)
    key, value = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    keys_before: Tensor | int = 0  # how many keys precede the first query's own
    if past_key is not None:
        key, value = concatenate([past_key, key], 2), concatenate([past_value, value], 2)
        keys_before = past_key.shape[2]
    queries, keys = query.shape[2], arange(key.shape[2])
    needs_scores = bool(softcap) or any(call.node.outputs[3:])

    conditions = []
    if key_counts is not None:
        conditions.append(keys < key_counts.reshape(-1, 1, 1, 1))
        keys_before = key_counts.reshape(-1, 1, 1, 1) - queries
    ahead = keys - (arange(queries)[:, None] + keys_before)
    is_plainly_causal = past_key is None and key_counts is None and not needs_scores
    if is_causal and not is_plainly_causal:
        conditions.append(ahead <= 0)
    if left_window_size >= 0:
        conditions.append(ahead >= -left_window_size)
    if right_window_size >= 0:
        conditions.append(ahead <= right_window_size)
    mask = _joined_mask(mask, conditions, len(keys))

    scores: list[Tensor] = []
    if needs_scores:
        result, stages = _step_by_step(query, key, value, mask, scale, softcap)
        scores = [stages[qk_matmul_output_mode].astype(query.dtype)]
    else:
        causal = bool(is_causal) and is_plainly_causal
        result = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True
        )
    if has_joined_heads:
        result = result.swapaxes(1, 2).reshape(len(result), queries, -1)
    return result.astype(query.dtype), key, value, *scores


def _joined_mask(mask: Tensor | None, conditions: list[Tensor], keys: int) -> Tensor | None:
    hidden = False if mask is None or mask.dtype == bool else -math.inf
    if mask is not None and mask.shape[-1] < keys:
        widths = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = pad(mask, widths, constant_values=hidden)
    for condition in conditions:
        mask = condition if mask is None else where(condition, mask, hidden)
    return mask


def _step_by_step(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, cap: float
) -> tuple[Tensor, list[Tensor]]:
    """The result, and the scores as they are scaled, capped, masked and made into weights."""
    key, value = (repeat(widened(x), query.shape[1] // x.shape[1], 1) for x in (key, value))
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scaled = widened(query) @ key.swapaxes(-1, -2) * factor
    masked = capped = cap * tanh(scaled / cap) if cap else scaled
    if mask is not None:
        masked = where(mask, capped, -math.inf) if mask.dtype == bool else capped + mask
    sees_nothing = masked.max(-1, keepdims=True) == -math.inf
    weights = where(sees_nothing, 0, F.softmax(where(sees_nothing, 0, masked)))
    return weights @ value, [scaled, capped, masked, weights]
