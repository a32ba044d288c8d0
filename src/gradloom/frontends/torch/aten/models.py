"""Operators for whole models: those of idioms.py, and the product of a mixture of experts."""

from gradloom.frontends.torch.aten.table import operator, unsupported
from gradloom.nn import functional as F
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.shapes import pad
from gradloom.tensors.tensor import Tensor


@operator("rms_norm_of_rows")
def _rms_norm_of_rows(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.reshape(x.shape or 1), x.shape[-1:] or 1, None, eps).reshape(x.shape)


@operator("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_product(
    x: Tensor, weights: Tensor, ends: Tensor | None, bias: None = None, dtype: None = None
) -> Tensor:
    """A mixture of experts' product: rows [rows, in] up to each of `ends` meet their own matrix.

    Shapes cannot depend on the data, so each group is padded to whole blocks of the mean group's
    size. There are at most twice as many blocks as groups, and one batched product serves them.
    """
    if ends is None or bias is not None or (x.ndim, weights.ndim) != (2, 3):
        raise unsupported("a grouped product that is not of rows with a stack of matrices")
    rows, groups = len(x), len(weights)
    size = max(-(-rows // groups), 1)
    starts = pad(ends, (1, 0))[:-1]
    block_counts = (ends - starts + size - 1) // size
    block_ends = block_counts.cumsum(0)
    shifts = (block_ends - block_counts) * size - starts  # from a row to its padded place

    def group_of(places: Tensor, limits: Tensor) -> Tensor:
        return (places[:, None] >= limits).sum(1).clip(max=groups - 1)

    blocks = arange(min(rows // size + groups, rows))
    owners = group_of(blocks, block_ends)
    sources = (blocks * size - shifts[owners])[:, None] + arange(size)
    padded = (x[sources.clip(0, rows - 1)] @ weights[owners]).reshape(-1, weights.shape[-1])
    is_used = arange(rows) < ends[-1]
    places = where(is_used, arange(rows) + shifts[group_of(arange(rows), ends)], 0)
    return where(is_used[:, None], padded[places], 0)


@operator("refuse")
def _refuse(what: str) -> Tensor:
    """Stands for a custom backward that could not be traced, which inference does not need."""
    raise unsupported(what)
