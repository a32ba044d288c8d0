"""Makes nodes: the shape and type rule of each operation.

The tensor layer has checked what users gave, so the assertions here state invariants.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.dtypes import FLOATS, HALVES, INT32_MAX, DType, Scalar, Shape
from gradloom.graph.attributes import NIBBLES, IndexCheck, Window
from gradloom.graph.node import Node
from gradloom.graph.ops import PREDICATES, VIEWS, Op


def encode(value: Scalar, dtype: DType) -> bytes:
    """Constants are kept as bytes, so that NaN equals NaN and 0.0 differs from -0.0."""
    if dtype is DType.FLOAT32 and type(value) is float and abs(value) < 1e38:
        return struct.pack("f", value)  # this rounds as NumPy does, in a tenth of the time
    with np.errstate(over="ignore"):
        return np.array(value, dtype.numpy).tobytes()


def decode(data: bytes, dtype: DType) -> Scalar:
    value: Scalar = np.frombuffer(data, dtype.numpy).item()
    return value


def identity_of(reduction: Op, dtype: DType) -> Scalar:
    """The value that leaves a reduction unchanged."""
    if reduction is Op.SUM:
        return 0
    if dtype in FLOATS:
        return -math.inf if reduction is Op.MAX else math.inf
    assert dtype is DType.INT32
    return -INT32_MAX - 1 if reduction is Op.MAX else INT32_MAX


def leaf(shape: Shape, dtype: DType, origin: Any = None) -> Node:
    return Node(Op.INPUT, (), shape, dtype, origin)


def constant(value: Scalar, shape: Shape, dtype: DType) -> Node:
    return Node(Op.CONSTANT, (), shape, dtype, encode(value, dtype))


def iota(shape: Shape) -> Node:
    return Node(Op.IOTA, (), shape, DType.INT32)


def apply(op: Op, *operands: Node) -> Node:
    """A map over operands of one shape. Of any floats, it gives a float32."""
    last = operands[-1]
    for operand in operands:
        assert operand.shape == last.shape
    return Node(op, operands, last.shape, DType.BOOL if op in PREDICATES else _computed(last.dtype))


def _computed(dtype: DType) -> DType:
    return DType.FLOAT32 if dtype in HALVES else dtype


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(Op.CAST, (x,), x.shape, dtype)


def copy_of(x: Node) -> Node:
    """The same values, which are always stored."""
    return Node(Op.CAST, (x,), x.shape, x.dtype)


def cast_behind_views(x: Node, dtype: DType) -> Node:
    """The same views of a cast of what lies behind them, so that all its views share one cast."""
    views = []
    while x.op in VIEWS and x.op not in (Op.PAD, Op.REINDEX, Op.BARRIER):
        views.append(x)
        x = x.operands[0]
    if x.op is Op.CAST and x.dtype is DType.FLOAT32 and x.operands[0].dtype is dtype:
        x = x.operands[0]  # widening it changed no value
    x = cast(x, dtype)
    for view in reversed(views):
        x = Node(view.op, (x,), view.shape, dtype, view.attribute)
    return x


def kept_as(x: Node, dtype: DType) -> Node:
    """`x`, a view of a float that nothing else uses, with that float kept in another type."""
    if x.dtype is dtype:
        return x
    if x.op in VIEWS:
        return Node(x.op, (kept_as(x.operands[0], dtype),), x.shape, dtype, x.attribute)
    return (
        cast(x, dtype) if x.op in (Op.INPUT, Op.CONSTANT, Op.CONCATENATE) else x.with_dtype(dtype)
    )


def check_index(indices: Node, check: IndexCheck) -> Node:
    """Indices made safe to use: counted from the start, and 0 where an error is reported."""
    assert indices.dtype is DType.INT32
    return Node(Op.CHECK_INDEX, (indices,), indices.shape, DType.INT32, check)


def reshape(x: Node, shape: Shape) -> Node:
    assert math.prod(shape) == x.size
    if x.op is Op.RESHAPE:
        x = x.operands[0]
    return x if x.shape == shape else Node(Op.RESHAPE, (x,), shape, x.dtype)


def barrier(x: Node) -> Node:
    return Node(Op.BARRIER, (x,), x.shape, x.dtype)


def bias(x: Node) -> Node:
    return Node(Op.BIAS, (x,), x.shape, x.dtype)


def centred(x: Node) -> Node:
    return Node(Op.CENTRED, (x,), x.shape, x.dtype)


def transpose(x: Node, axes: Sequence[int]) -> Node:
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return Node(Op.TRANSPOSE, (x,), shape, x.dtype, tuple(axes))


def transpose_matrices(x: Node) -> Node:
    rank = len(x.shape)
    return transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def is_matrix_transpose(x: Node) -> bool:
    """Whether `x` exchanges the last two axes of its operand, and no others."""
    rank = len(x.shape)
    return x.op is Op.TRANSPOSE and x.attribute == (*range(rank - 2), rank - 1, rank - 2)


def broadcast(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    if x.size == math.prod(shape):
        return reshape(x, shape)
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    assert x.size == 1 or all(old in (1, new) for old, new in zip(x.shape, shape, strict=True))
    return Node(Op.BROADCAST, (x,), shape, x.dtype)


def strided_slice(x: Node, ranges: Sequence[range]) -> Node:
    if all(picked == range(extent) for picked, extent in zip(ranges, x.shape, strict=True)):
        return x
    shape = tuple(len(picked) for picked in ranges)
    attribute = tuple((picked.start, picked.step) for picked in ranges)
    return Node(Op.SLICE, (x,), shape, x.dtype, attribute)


def corner(x: Node, shape: Shape) -> Node:
    """The first elements along each axis."""
    return strided_slice(x, [*map(range, shape)])


def padded_to(x: Node, shape: Shape) -> Node:
    """`x` with zeros after the end of each axis."""
    return pad(x, [(0, new - old) for new, old in zip(shape, x.shape, strict=True)])


def pad(x: Node, widths: Sequence[tuple[int, int]], fill: Scalar = 0) -> Node:
    shape = tuple(extent + sum(width) for extent, width in zip(x.shape, widths, strict=True))
    if shape == x.shape:
        return x
    attribute = (tuple(before for before, _ in widths), encode(fill, x.dtype))
    return Node(Op.PAD, (x,), shape, x.dtype, attribute)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Node(Op.CONCATENATE, tuple(parts), tuple(shape), parts[0].dtype, axis)


def reduce(op: Op, x: Node, axes: Sequence[int]) -> Node:
    """Reduce `axes`, which the result no longer has."""
    assert x.dtype in FLOATS or x.dtype is DType.INT32
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    length = math.prod(x.shape[axis] for axis in axes)
    if length == 1:
        return reshape(cast(x, _computed(x.dtype)), shape)
    # Bring the reduced axes together where the last of them stands.
    last = max(axis for axis in axes if x.shape[axis] != 1)
    before = [axis for axis in kept if axis < last]
    after = [axis for axis in kept if axis > last]
    outer, inner = (math.prod(x.shape[axis] for axis in side) for side in (before, after))
    x = reshape(transpose(x, [*before, *sorted(axes), *after]), (outer, length, inner))
    return reshape(Node(op, (x,), (outer, inner), _computed(x.dtype)), shape)


def gather(table: Node, indices: Node) -> Node:
    return Node(Op.GATHER, (table, indices), (indices.size, table.shape[1]), table.dtype)


def dequantise(elements: Node, scales: Node) -> Node:
    rows, columns = elements.shape
    columns *= NIBBLES if elements.dtype is DType.INT32 else 1
    assert scales.shape[0] == rows and columns % scales.shape[1] == 0
    return Node(Op.DEQUANTISE, (elements, scales), (rows, columns), DType.FLOAT32)


def scatter_add(values: Node, indices: Node, rows: int) -> Node:
    """In each part, add every row of `values` into the row that its index names (-1: none)."""
    parts, _, width = values.shape
    assert indices.shape == values.shape[:2]
    return Node(Op.SCATTER_ADD, (values, indices), (parts, rows, width), _computed(values.dtype))


def argsort(rows: Node, count: int, *, is_descending: bool) -> Node:
    assert count <= rows.shape[1] and (rows.dtype in FLOATS or rows.dtype is DType.INT32)
    return Node(Op.ARGSORT, (rows,), (rows.shape[0], count), DType.INT32, is_descending)


def random(key: Node, shape: Shape) -> Node:
    return Node(Op.RANDOM, (key,), shape, DType.FLOAT32)


def matmul(a: Node, b: Node) -> Node:
    assert a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    return Node(Op.MATMUL, (a, b), (*a.shape[:-1], b.shape[-1]), DType.FLOAT32)


def convolution(images: Node, weights: Node, window: Window) -> Node:
    shape = (images.shape[0], *window.output_extent(images.shape[1:-1]), weights.shape[0])
    return Node(Op.CONVOLUTION, (images, weights), shape, DType.FLOAT32, window)


def group_count(images: Shape, weights: Shape) -> int:
    """The independent convolutions that the channels fall into."""
    return images[-1] // weights[-1] if weights[-1] else 1


def pool(op: Op, images: Node, window: Window) -> Node:
    shape = (images.shape[0], *window.output_extent(images.shape[1:-1]), images.shape[-1])
    return Node(op, (images,), shape, DType.FLOAT32, window)


def window_gradient(op: Op, operands: Sequence[Node], shape: Shape, window: Window) -> Node:
    """One of the gradients of a convolution or a pooling, for an operand of `shape`."""
    return Node(op, tuple(operands), shape, DType.FLOAT32, window)
