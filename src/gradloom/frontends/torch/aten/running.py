"""Running extremes and running logsumexp, as scans whose passes double what each place covers."""

import math

from gradloom.frontends.torch.aten.sorting import from_rows, rows_of
from gradloom.frontends.torch.aten.table import operator, operators
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.indexing import take_along_axis
from gradloom.tensors.ops.maths import isnan
from gradloom.tensors.ops.reductions import logsumexp
from gradloom.tensors.ops.shapes import broadcast_to, concatenate, stack
from gradloom.tensors.tensor import Tensor


def _distances(rows: Tensor) -> list[int]:
    return [1 << bit for bit in range(max(rows.shape[-1] - 1, 0).bit_length())]


def _running_extreme(x: Tensor, dim: int, *, largest: bool) -> list[Tensor]:
    """The values and their places. Of equal values the last counts, and so does NaN."""
    rows = rows_of(x, dim)
    best, places = rows.detach(), broadcast_to(arange(rows.shape[-1]), rows.shape)
    for distance in _distances(rows):
        earlier, later = best[..., :-distance], best[..., distance:]
        stays = (later >= earlier if largest else later <= earlier) | isnan(later)
        best, places = (
            concatenate(
                [y[..., :distance], where(stays, y[..., distance:], y[..., :-distance])], -1
            )
            for y in (best, places)
        )
    return [from_rows(y, x, dim) for y in (take_along_axis(rows, places), places)]


@operator("logcumsumexp")
def _running_logsumexp(x: Tensor, dim: int) -> Tensor:
    rows = rows_of(x, dim)
    for distance in _distances(rows):
        pairs = stack([rows[..., :-distance], rows[..., distance:]])
        # Two terms of -inf stay that, and must not make the other gradients NaN.
        is_empty = pairs.max(0) == -math.inf
        totals = where(is_empty, -math.inf, logsumexp(where(is_empty, 0, pairs), 0))
        rows = concatenate([rows[..., :distance], totals], -1)
    return from_rows(rows, x, dim)


operators(
    {
        "cummax": lambda x, dim: _running_extreme(x, dim, largest=True),
        "cummin": lambda x, dim: _running_extreme(x, dim, largest=False),
    }
)
