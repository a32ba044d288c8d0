"""New tensors."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from gradloom.checks import checked_choice, checked_count
from gradloom.dtypes import (
    INTEGERS,
    DType,
    Scalar,
    as_array,
    as_dtype,
    requested_dtype,
    require_fit,
)
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph import build
from gradloom.graph.meaning import evaluate
from gradloom.tensors.context import context
from gradloom.tensors.eager import data_node, require_addressable
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.axes import as_shape
from gradloom.tensors.ops.shapes import broadcast_to, stack
from gradloom.tensors.record import TensorLike, as_tensor, fused, holds_tensors, record
from gradloom.tensors.tensor import Tensor


def tensor(values: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor with a copy of `values`. Without `dtype`, floats are float32 and integers int32."""
    if isinstance(values, Tensor):
        return values.detach() if dtype is None else values.detach().astype(dtype)
    if holds_tensors(values):
        return stack([tensor(item, dtype) for item in values]).detach()
    element = None if dtype is None else requested_dtype(dtype)
    return Tensor._of(data_node(as_array(values, element)))


def full(
    shape: int | Sequence[int], fill_value: TensorLike, dtype: DTypeLike | None = None
) -> Tensor:
    """A tensor whose every element is `fill_value`."""
    if not isinstance(fill_value, int | float | np.number | np.bool_):
        fill = as_tensor(fill_value)  # such as a float argument of a compiled function
        return broadcast_to(fill if dtype is None else fill.astype(dtype), shape)
    number: Scalar = np.asarray(fill_value).item()
    element = as_dtype(np.asarray(fill_value).dtype) if dtype is None else requested_dtype(dtype)
    require_fit(number, element)
    node = build.constant(number, as_shape(shape), element)
    if context.deferred:
        return record(node)
    # Made on the host, so that no kernel is compiled for each shape and value.
    require_addressable(node.shape, node.size)
    return Tensor._of(data_node(evaluate(node)))


def zeros(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype)


def full_like(x: TensorLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """`full` with the shape of `x`, and by default its type."""
    like = x if isinstance(x, Tensor) else as_array(x)
    return full(like.shape, fill_value, like.dtype if dtype is None else dtype)


def zeros_like(x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros with the shape of `x`, and by default its type."""
    return full_like(x, 0, dtype)


def ones_like(x: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Ones with the shape of `x`, and by default its type."""
    return full_like(x, 1, dtype)


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """The numbers from `start` up to but without `stop`; given one number, from 0 up to that."""
    if stop is None:
        start, stop = 0, start
    if any(isinstance(number, Tensor) for number in (start, stop, step)):
        raise DTypeError(
            "arange takes Python numbers, since they fix its length, but got a tensor. "
            "Write start + step * gl.arange(length)."
        )
    if step == 0:
        raise UsageError("arange needs a step other than 0.")
    if not all(isinstance(number, int | np.integer) for number in (start, stop, step)):
        if dtype is not None and requested_dtype(dtype) in INTEGERS and (start % 1 or step % 1):
            raise DTypeError(
                f"arange cannot count in integers from {start} in steps of {step}. Leave out the "
                "dtype, and round the result."
            )
        return tensor(np.arange(start, stop, step), dtype)
    numbers = range(int(start), int(stop), int(step))
    for end in (*numbers[:1], *numbers[-1:]):
        require_fit(end, DType.INT32)
        require_fit(end, DType.INT32 if dtype is None else requested_dtype(dtype))
    require_addressable((len(numbers),), len(numbers))
    if not context.deferred:
        return tensor(np.arange(start, stop, step), dtype)
    values = record(build.iota((len(numbers),))) * numbers.step + numbers.start
    return values if dtype is None else values.astype(dtype)


@fused
def linspace(
    start: TensorLike,
    stop: TensorLike,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike = "float32",
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`, along a new first axis."""
    count = checked_count("The num of linspace", num, lowest=0)
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        require_addressable((count,), count)
        exact = np.linspace(start, stop, count, endpoint)
        return tensor(np.floor(exact) if requested_dtype(dtype) in INTEGERS else exact, dtype)
    start, stop = (as_tensor(end).astype("float32") for end in (start, stop))
    steps = arange(count).reshape(count, *(1,) * max(start.ndim, stop.ndim))
    share = steps / max(count - 1 if endpoint else count, 1)
    # Each half counts from its own end, so that both ends are exact.
    values = where(share < 0.5, start + (stop - start) * share, stop - (stop - start) * (1 - share))
    return (values // 1 if requested_dtype(dtype) in INTEGERS else values).astype(dtype)


@fused
def meshgrid(*axes: TensorLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector, repeated along the others. As in NumPy, "xy" exchanges the first two axes."""
    checked_choice("indexing", indexing, "xy", "ij")
    vectors, places = [as_tensor(x).flatten() for x in axes], list(range(len(axes)))
    if indexing == "xy" and len(axes) > 1:
        places[:2] = 1, 0
    shape = [vectors[place].size for place in places]
    lines = (
        x.reshape(x.size, *(1,) * (len(axes) - 1 - at))
        for x, at in zip(vectors, places, strict=True)
    )
    return tuple(broadcast_to(line, shape) for line in lines)


@fused
def eye(rows: int, columns: int | None = None, *, dtype: DTypeLike = "float32") -> Tensor:
    """A matrix with ones on its diagonal, and zeros elsewhere."""
    return (arange(rows)[:, None] == arange(rows if columns is None else columns)).astype(dtype)


def _diagonal_numbers(name: str, x: Tensor) -> Tensor:
    """For each element of the last two axes, how far right of the main diagonal it stands."""
    if x.ndim < 2:
        raise ShapeError(f"{name} needs at least two axes, but got shape {x.shape}.")
    return arange(x.shape[-1]) - arange(x.shape[-2])[:, None]


@fused
def tril(x: TensorLike, k: int = 0) -> Tensor:
    """Zeros above diagonal `k`."""
    x = as_tensor(x)
    return where(_diagonal_numbers("tril", x) <= k, x, False)


@fused
def triu(x: TensorLike, k: int = 0) -> Tensor:
    """Zeros below diagonal `k`."""
    x = as_tensor(x)
    return where(_diagonal_numbers("triu", x) >= k, x, False)
