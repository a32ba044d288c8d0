"""New tensors, of constants or of random draws. The interpreter gives each its type."""

import math
from typing import Any

from gradloom.dtypes import INT32_MAX, INT32_MIN
from gradloom.frontends.torch.aten.table import Ints, Number, Operand, operator, operators
from gradloom.tensors.ops import creation, distributions
from gradloom.tensors.ops.maths import floor, log, log1p
from gradloom.tensors.ops.randomness import normal, uniform
from gradloom.tensors.ops.shapes import broadcast_to
from gradloom.tensors.ops.sorting import topk
from gradloom.tensors.tensor import Tensor


@operator("full")
def _full(size: Ints, value: Operand, dtype: str | None = None) -> Tensor:
    if isinstance(value, int) and not INT32_MIN <= value <= INT32_MAX and "float" in (dtype or ""):
        value = float(value)
    return creation.full(size, value, None if dtype in ("bool", "uint8", "int8") else dtype)


def _like(x: Tensor, value: Operand, dtype: str | None = None) -> Tensor:
    return _full(x.shape, value, dtype or x.dtype.name)


@operator("arange.start_step")
def _arange(start: Number, end: Number, step: Number, dtype: str | None) -> Tensor:
    if all(float(x).is_integer() for x in (start, end, step)):
        return creation.arange(int(start), int(end), int(step))
    if dtype is not None and "int" in dtype:
        return creation.arange(int(start), int(end), int(step))
    return creation.arange(start, end, step)


@operator("linspace")
def _linspace(start: Any, stop: Any, steps: int, dtype: str | None) -> Tensor:
    is_whole = "int" in (dtype or "")  # PyTorch then cuts the ends and the results toward zero
    first, last = (
        int(end) if is_whole and not isinstance(end, Tensor) else end for end in (start, stop)
    )
    return creation.linspace(first, last, steps)


def _integers(low: int, high: int, size: Ints, *_: Any) -> Tensor:
    return distributions.integers(low, high, size)


@operator("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool) -> Tensor:
    logits = log(weights)
    if replacement:
        return distributions.categorical(logits[..., None, :], (*weights.shape[:-1], count))
    # The largest of the logits plus Gumbel noise are draws without replacement.
    noise = -log(-log(distributions.open_uniform(weights.shape)))
    return topk(logits + noise, count).indices


operators(
    {
        # What PyTorch leaves unset is zeros.
        "zeros empty.memory_format": lambda size, dtype: creation.zeros(size),
        "empty_strided empty_permuted": lambda size, strides, dtype: creation.zeros(size),
        "ones": lambda size, dtype: creation.ones(size),
        "zeros_like empty_like": lambda x, dtype: _like(x, 0, dtype),
        "ones_like": lambda x, dtype: _like(x, 1, dtype),
        "full_like fill.Scalar fill.Tensor": _like,
        "new_zeros new_empty": lambda x, size, dtype: _full(size, 0, dtype or x.dtype.name),
        "new_ones": lambda x, size, dtype: _full(size, 1, dtype or x.dtype.name),
        "new_full": lambda x, size, value, dtype: _full(size, value, dtype or x.dtype.name),
        "scalar_tensor": lambda value, dtype: _full((), value, dtype or "float32"),
        "copy": lambda x, source: broadcast_to(source, x.shape),
        "arange": lambda end, dtype: _arange(0, end, 1, dtype),
        "arange.start": lambda start, end, dtype: _arange(start, end, 1, dtype),
        "eye": lambda rows, dtype: creation.eye(rows),
        "eye.m": lambda rows, columns, dtype: creation.eye(rows, columns),
        "rand": lambda size, dtype: uniform(size=size),
        "randn": lambda size, dtype: normal(size=size),
        "rand_like": lambda x, dtype: uniform(size=x.shape),
        "randn_like": lambda x, dtype: normal(size=x.shape),
        "randint": lambda high, size, dtype: _integers(0, high, size),
        "randint.low": _integers,
        "randint_like": lambda x, high, dtype: _integers(0, high, x.shape),
        "randint_like.low_dtype": lambda x, low, high, dtype: _integers(low, high, x.shape),
        "randperm": lambda count, dtype: distributions.permutation(count),
        "uniform": lambda x, low, high: uniform(low, high, x.shape),
        "normal_functional": lambda x, mean, deviation: normal(mean, deviation, x.shape),
        "normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor": lambda mean, deviation: (
            normal(mean, deviation).detach()
        ),
        "normal.float_float": lambda mean, deviation, size, dtype: normal(mean, deviation, size),
        "geometric": lambda x, p: floor(log1p(-uniform(size=x.shape)) / math.log1p(-p)) + 1,
        "bernoulli": lambda p: uniform(size=p.shape) < p,
        "bernoulli.p bernoulli.Tensor": lambda x, p: uniform(size=x.shape) < p,
    }
)
