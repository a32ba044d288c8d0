"""Weights of 16 or 8 bits. They are kept in 32-bit words, which every device has."""

import math

from gradloom.dtypes import DType, Shape
from gradloom.errors import ShapeError
from gradloom.graph.attributes import Packing
from gradloom.graph.node import Node
from gradloom.graph.ops import Op
from gradloom.tensors.record import TensorLike, as_tensor, record
from gradloom.tensors.tensor import Tensor

__all__ = ["Packing", "unpack"]


def unpack(words: TensorLike, packing: Packing, shape: Shape) -> Tensor:
    """The numbers in `words`, as float32.

    Like a view, the result is not stored if it is used within the same compiled or fused function.
    """
    node, needed = as_tensor(words)._node, -(-math.prod(shape) // packing.per_word)
    if (node.shape, node.dtype) != ((needed,), DType.INT32):
        raise ShapeError(
            f"{packing.name.lower()} of shape {shape} is packed in int32 of shape ({needed},), but "
            f"got {node.dtype} of shape {node.shape}."
        )
    return record(Node(Op.UNPACK, (node,), tuple(shape), DType.FLOAT32, packing))
