"""Scaled dot-product attention.

Libraries build one mask from a causal triangle and the batch's padding. The triangle is taken out
again here, because kernels that know of it skip half of the scores and read no mask for them.
"""

import functools
from typing import Any, Literal

import numpy as np

from gradloom.dtypes import DType
from gradloom.frontends.torch.aten.table import operator
from gradloom.graph import build
from gradloom.graph.meaning import evaluate
from gradloom.graph.node import Graph, Node, capture
from gradloom.graph.ops import MAPS, VIEWS, Op
from gradloom.nn import functional as F
from gradloom.tensors.tensor import Tensor

_MOST_FACTORS = 16
_LARGEST_EXAMINED = 2**28  # elements of a mask that is computed on the host
_FROM_LENGTHS = MAPS | VIEWS | {Op.CONSTANT, Op.IOTA}


def _factors(mask: Node, most: int = _MOST_FACTORS) -> list[Node]:
    """Masks of the same shape, whose conjunction it is."""
    if mask.op is Op.AND and most > 1:
        return [factor for x in mask.operands for factor in _factors(x, most // 2)]
    if mask.op in (Op.BROADCAST, Op.RESHAPE, Op.SLICE):
        return [mask.with_operands([factor]) for factor in _factors(mask.operands[0], most)]
    return [mask]


@functools.lru_cache(16)
def _pattern(graph: Graph, queries: int, keys: int) -> Literal["all", "causal", "other"]:
    """What a mask allows, if it is made from lengths alone. Every layer asks about the same one."""
    nodes = graph.nodes()
    stored = (node for node in nodes if node.op not in (Op.BROADCAST, Op.CONSTANT))
    if any(x.op not in _FROM_LENGTHS or x.size > _LARGEST_EXAMINED for x in stored):
        return "other"
    values: dict[Node, Any] = {}
    for node in nodes:
        values[node] = evaluate(node, *(values[x] for x in node.operands))
    mask = values[nodes[graph.outputs[0]]]
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.strides)]
    if mask.all():
        return "all"
    return "causal" if (mask == np.tri(queries, keys, dtype=bool)).all() else "other"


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
    if mask is not None and mask._node.dtype is DType.BOOL:
        lengths = query.shape[-2], key.shape[-2]
        patterns = {x: _pattern(capture([x])[0], *lengths) for x in _factors(mask._node)}
        is_causal = is_causal or "causal" in patterns.values()
        rest = [factor for factor, pattern in patterns.items() if pattern == "other"]
        if len(rest) < len(patterns):
            joined = functools.partial(build.apply, Op.AND)
            mask = Tensor._of(functools.reduce(joined, rest)) if rest else None
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
