"""Operations whose result's shape depends on the data. They wait for the device to learn it."""

import numpy as np

from gradloom.dtypes import FLOATS, Array
from gradloom.errors import ShapeError, UsageError
from gradloom.tensors.ops.creation import zeros_like
from gradloom.tensors.ops.cumulative import cumsum
from gradloom.tensors.ops.indexing import take
from gradloom.tensors.ops.maths import isnan
from gradloom.tensors.ops.scattering import scatter
from gradloom.tensors.ops.shapes import pad
from gradloom.tensors.ops.sorting import argsort
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor


def read_for_shape(name: str, x: Tensor, remedy: str) -> Array:
    """The values of `x`, which decide the shape of the result of `name`."""
    try:
        return x.numpy()
    except UsageError:
        raise UsageError(
            f"The shape of {name}'s result depends on the data, which gl.compile cannot trace. "
            f"{remedy}"
        ) from None


def nonzero(x: TensorLike) -> tuple[Tensor, ...]:
    """The positions of the elements that are not 0, as one tensor an axis. It is eager only."""
    x = as_tensor(x)
    if x.ndim == 0:
        raise ShapeError("nonzero needs a tensor with axes. Add one with x[None].")
    remedy = "Use gl.where(mask, x, 0), which keeps the shape, or gl.topk for a fixed number."
    return tuple(map(as_tensor, read_for_shape("nonzero", x.astype(bool), remedy).nonzero()))


@fused
def _order_and_firsts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The positions that sort `x`, and whether each is the first of its value."""
    order = argsort(x)
    ordered = take(x, order)
    differs = ordered[1:] != ordered[:-1]
    if x._node.dtype in FLOATS:
        differs &= ~isnan(ordered[:-1])  # as in NumPy, all NaN count as one value
    return order, pad(differs, (min(x.size, 1), 0), constant_values=True)


def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """The distinct elements in order. It is eager only.

    If asked, their first positions, each element's place among them, and their counts follow.
    """
    x = as_tensor(x)
    order, is_first = _order_and_firsts(x.flatten())
    remedy = "Call it outside the function, or use gl.bincount with length=."
    starts = np.flatnonzero(read_for_shape("unique", is_first, remedy))
    firsts = take(order, starts)
    results = [take(x, firsts), *[firsts] * bool(return_index)]
    if return_inverse:
        results.append(scatter(zeros_like(order), order, cumsum(is_first) - 1).reshape(x.shape))
    if return_counts:
        results.append(as_tensor(np.diff(starts, append=x.size)))
    return tuple(results) if len(results) > 1 else results[0]
