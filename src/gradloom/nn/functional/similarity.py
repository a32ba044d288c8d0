"""Unit vectors, and the cosine between vectors."""

from gradloom.tensors.ops.algebra import vector_norm
from gradloom.tensors.ops.arithmetic import clip, common_shape
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.ops.promotion import in_float32
from gradloom.tensors.ops.shapes import broadcast_to
from gradloom.tensors.record import TensorLike, fused
from gradloom.tensors.tensor import Axes, Tensor


@in_float32("input")
@fused
def normalize(input: TensorLike, p: float = 2.0, dim: Axes = -1, eps: float = 1e-12) -> Tensor:
    """Divides by the p-norm along `dim`, or by `eps` if that is larger."""
    x = as_float(input)
    return x / clip(vector_norm(x, p, dim, keepdims=True), eps)


@in_float32("x1", "x2")
@fused
def cosine_similarity(x1: TensorLike, x2: TensorLike, dim: int = -1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`. The operands broadcast."""
    a, b = as_float(x1), as_float(x2)
    shape = common_shape("cosine_similarity", [a.shape, b.shape])
    a, b = (normalize(broadcast_to(x, shape), 2, dim, eps) for x in (a, b))
    return (a * b).sum(dim)
