"""Scaled dot-product attention."""

from gradloom.frontends.torch.aten.table import operator
from gradloom.nn import functional as F
from gradloom.tensors.tensor import Tensor


@operator("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
