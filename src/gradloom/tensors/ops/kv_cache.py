"""A key-value cache. How full it is is data, so one plan serves for a whole generation."""

import math

from gradloom.dtypes import DType
from gradloom.errors import ShapeError, UsageError
from gradloom.graph import build
from gradloom.graph.attributes import CacheAttending
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import TensorLike, as_tensor, fused, record
from gradloom.tensors.tensor import Tensor


@fused
def write_rows(table: TensorLike, values: TensorLike, start: TensorLike) -> Tensor:
    """[..., rows, width] with `values` [..., count, width] from row `start` on, as far as they fit.

    Where a compiled function assigns the result to the buffer that `table` is, only those rows
    are touched.
    """
    old = as_tensor(table)
    new = as_tensor(values).astype(old.dtype)
    if old.ndim < 2 or (*old.shape[:-2], *new.shape[-2:-1], old.shape[-1]) != new.shape:
        raise ShapeError(
            f"Rows of shape {new.shape} do not fit a table of shape {old.shape}. Only the last "
            "axis but one may differ."
        )
    if not new.size:
        return old
    outer = math.prod(old.shape[:-2])
    operands = [build.reshape(x._node, (outer, *x.shape[-2:])) for x in (old, new)]
    node = Node(Op.WRITE_ROWS, (*operands, _row(start)), operands[0].shape, old._node.dtype)
    return record(build.reshape(node, old.shape), (old, _refuse), (new, _refuse))


@fused
def attend_to_cache(
    query: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    start: TensorLike,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """Attention of query [batch, heads, count, size] to [batch, key heads, rows, size].

    Query i sees the rows up to `start` + i, or the last `window` of them. Others cost nothing.
    """
    query, keys, values = operands = [as_float(query), as_tensor(keys), as_tensor(values)]
    is_alike = query.ndim == keys.ndim == 4 and keys.shape == values.shape and keys.size > 0
    if not is_alike or query.shape[::3] != keys.shape[::3] or query.shape[1] % keys.shape[1]:
        raise ShapeError(
            "Attention to a cache takes a query [batch, heads, count, size], and keys and values "
            "[batch, key heads, rows, size] whose heads divide the query's, but got shapes "
            f"{query.shape}, {keys.shape} and {values.shape}."
        )
    nodes = (*(x._node for x in operands), _row(start))
    attending = CacheAttending(scale, window if window and window < keys.shape[2] else None)
    node = Node(Op.CACHED_ATTENTION, nodes, query.shape, DType.FLOAT32, attending)
    return record(node, *((x, _refuse) for x in operands))


def _row(start: TensorLike) -> Node:
    node = as_tensor(start)._node
    if node.size != 1 or node.dtype is not DType.INT32:
        raise ShapeError(f"A row is one integer, but got {node.dtype} of shape {node.shape}.")
    return build.reshape(node, ())


def _refuse(gradient: Tensor, result: Tensor) -> Tensor:
    raise UsageError("No gradient flows through a key-value cache. Train without one.")
