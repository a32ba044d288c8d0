"""Outer products, diagonals, norms and distances."""

import math
import numbers

from gradloom.checks import checked_number
from gradloom.errors import ShapeError, UsageError
from gradloom.tensors.ops.arithmetic import common_shape, maximum, where
from gradloom.tensors.ops.axes import resolve_axes, whole_numbers
from gradloom.tensors.ops.maths import as_float, nan_to_num, sqrt
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.shapes import moveaxis, pad
from gradloom.tensors.pytorch_hints import numpy_keywords
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Axes, Tensor

# Beyond so many differences, Euclidean distances come from a matrix product.
_MOST_DIFFERENCES = 2**24


@fused
def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """The matrix of each element of `a` times each element of `b`."""
    return as_tensor(a).reshape(-1, 1) * as_tensor(b).flatten()


@fused
def diagonal(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The elements at (i, i + offset) of the two axes, along a new last axis."""
    x, (offset,) = as_tensor(x), whole_numbers("The offsets of a diagonal", [offset])
    x = moveaxis(x, resolve_axes("diagonal", (axis1, axis2), x.shape), (-2, -1))
    *others, rows, columns = x.shape
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    first = offset if offset >= 0 else -offset * columns
    flat: Tensor = x.reshape(*others, rows * columns)
    return flat[..., first :: columns + 1][..., :count]


def on_diagonal(x: Tensor, offset: int) -> Tensor:
    """Square matrices of zeros, with the last axis of `x` on the diagonal `offset`."""
    *others, count = x.shape
    side, unpadded = count + abs(offset), [(0, 0)] * len(others)
    spaced = pad(x[..., None], [*unpadded, (0, 0), (0, side)]).reshape(*others, count * (side + 1))
    flat = pad(spaced, [*unpadded, (offset if offset >= 0 else -offset * side, side * side)])
    return flat[..., : side * side].reshape(*others, side, side)


@fused
def diag(x: TensorLike, k: int = 0) -> Tensor:
    """Of a matrix, its diagonal `k`. Of a vector, the matrix that has it as that diagonal."""
    x = as_tensor(x)
    if x.ndim not in (1, 2):
        raise ShapeError(
            f"diag takes a vector or a matrix, but got shape {x.shape}. Use gl.diagonal."
        )
    (k,) = whole_numbers("The offsets of a diagonal", [k])
    return diagonal(x, k) if x.ndim == 2 else on_diagonal(x, k)


@fused
def trace(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of a `diagonal`."""
    return diagonal(x, offset, axis1, axis2).sum(-1)


def _root(total: Tensor, order: float) -> Tensor:
    """The root has no slope at 0. As in PyTorch, the gradient there is 0."""
    is_zero = total == 0
    safe = where(is_zero, 1, total)
    return where(is_zero, 0, sqrt(safe) if order == 2 else safe ** (1 / order))


def vector_norm(x: Tensor, order: float, axes: Axes, *, keepdims: bool = False) -> Tensor:
    """The p-norm of float32 `x`, with all of `axes` taken as one vector."""
    if order == 0:
        return as_float((x != 0).sum(axes, keepdims=keepdims))
    if math.isinf(order):
        return (Tensor.max if order > 0 else Tensor.min)(abs(x), axes, keepdims=keepdims)
    if order == 1:
        return abs(x).sum(axes, keepdims=keepdims)
    if order == 2:
        return _root((x * x).sum(axes, keepdims=keepdims), 2)
    is_zero = x == 0
    terms = where(is_zero, 0.0 if order > 0 else math.inf, abs(where(is_zero, 1, x)) ** order)
    return _root(terms.sum(axes, keepdims=keepdims), order)


@numpy_keywords
@in_float32("x")
@fused
def norm(
    x: TensorLike, ord: float | str | None = None, axis: Axes = None, *, keepdims: bool = False
) -> Tensor:
    """NumPy's `linalg.norm`: by default Euclidean, along one axis of any order `ord`.

    Along two axes it is a matrix norm, whose `ord` is "fro", 1, -1, inf or -inf.
    """
    x = as_float(x)
    axes = resolve_axes("norm", axis, x.shape)
    if ord is None or (ord == "fro" and len(axes) == 2):
        return vector_norm(x, 2, axes, keepdims=keepdims)
    if len(axes) == 1 and isinstance(ord, numbers.Real):
        return vector_norm(x, float(ord), axes, keepdims=keepdims)
    if len(axes) != 2 or ord not in (1, -1, math.inf, -math.inf):
        raise UsageError(
            f"norm takes a number as ord for one axis, and 'fro', 1, -1, inf or -inf for two, but "
            f"got {ord!r} for the axes {axes}. For a vector norm of all elements, flatten them."
        )
    sums: Tensor = abs(x).sum(axes[0] if ord in (1, -1) else axes[1], keepdims=True)
    return (sums.max if ord in (1, math.inf) else sums.min)(axes, keepdims=keepdims)


@in_float32("x1", "x2")
@fused
def cdist(x1: TensorLike, x2: TensorLike, p: float = 2.0) -> Tensor:
    """The p-norm distances [..., n, m] between the rows of [..., n, d] and of [..., m, d]."""
    a, b = as_float(x1), as_float(x2)
    order = p if p == math.inf else checked_number("cdist's p", p)
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise ShapeError(
            f"cdist takes points [..., n, d] and [..., m, d], but got {a.shape} and {b.shape}."
        )
    batch = common_shape("cdist, in the axes before the points,", [a.shape[:-2], b.shape[:-2]])
    if order != 2 or math.prod((*batch, a.shape[-2], *b.shape[-2:])) <= _MOST_DIFFERENCES:
        return vector_norm(a[..., None, :] - b[..., None, :, :], order, -1)
    # |a|² + |b|² - 2 a·b cancels less around the points' own centre.
    centre = nan_to_num(b.detach(), posinf=0, neginf=0).mean(-2, keepdims=True)
    a, b = a - centre, b - centre
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :]
    return _root(maximum(squares - 2 * (a @ b.swapaxes(-1, -2)), 0), 2)
