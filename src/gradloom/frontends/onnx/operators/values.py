"""Operators that make values, or change their type."""

import math

import numpy as np

from gradloom.dtypes import Array
from gradloom.frontends.onnx.elements import tensor_type
from gradloom.frontends.onnx.operators.table import (
    AsIs,
    Static,
    TypeNumber,
    Value,
    as_numbers,
    dtype_numbered,
    one,
    operator,
)
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange, full, zeros
from gradloom.tensors.ops.randomness import normal
from gradloom.tensors.ops.shapes import moveaxis
from gradloom.tensors.tensor import Tensor


@operator("Identity")
def identity(x: AsIs) -> Value:
    return x


@operator("Shape")
def shape_of(x: AsIs, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: AsIs) -> Array:
    return np.array(x.size, np.int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Static, *, value: Array | None = None) -> Tensor:
    if value is None:
        return zeros(shape)
    return full(shape, value.item(), tensor_type(value.dtype.name).numpy)


@operator("Range", static=(0, 1, 2))
def range_(start: AsIs, limit: AsIs, delta: AsIs, *, stash_type: int = 1) -> Tensor:
    first, last, step = (one(as_numbers(x)) for x in (start, limit, delta))
    count = max(math.ceil((last - first) / step), 0)
    numbers: Tensor = arange(count) * step + first
    return numbers.astype(tensor_type(start.dtype.name).numpy)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: TypeNumber = 0, k: int = 0) -> Tensor:
    rows, columns = x.shape
    is_diagonal = arange(rows)[:, None] + k == arange(columns)
    return is_diagonal.astype(dtype_numbered(dtype) if dtype else x.dtype)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Static, values: Tensor, *, axis: int = -1) -> Tensor:
    count, indices = int(one(depth)), indices.astype("int32")
    is_hot = where(indices < 0, indices + count, indices)[..., None] == arange(count)
    return moveaxis(where(is_hot, values[1], values[0]), -1, axis)


# `saturate` and `round_mode` concern only 8-bit floats.


@operator("Cast")
def cast(x: Tensor, *, to: TypeNumber, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(dtype_numbered(to))


@operator("CastLike")
def cast_like(x: Tensor, like: AsIs, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.astype(tensor_type(like.dtype.name).numpy)


# Neither takes a seed, whose draws gradloom could not repeat.


@operator("RandomNormal")
def random_normal(
    *, shape: list[int], dtype: TypeNumber = 1, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return normal(mean, scale, shape).astype(dtype_numbered(dtype))


@operator("RandomNormalLike")
def random_normal_like(
    x: Tensor, *, dtype: TypeNumber = 0, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return normal(mean, scale, x.shape).astype(dtype_numbered(dtype) if dtype else x.dtype)
