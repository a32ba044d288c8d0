"""Matrix products."""

from gradloom.frontends.onnx.operators.table import enter_all, operator
from gradloom.tensors.ops.einsum import einsum
from gradloom.tensors.ops.products import matmul
from gradloom.tensors.tensor import Tensor

enter_all(
    MatMul=matmul,
    Einsum=lambda *parts, equation: einsum(equation, *parts).astype(parts[0].dtype),
)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    result = (a.swapaxes(-1, -2) if transA else a) @ (b.swapaxes(-1, -2) if transB else b)
    if alpha != 1:
        result = result * alpha
    if c is not None and beta:
        result = result + (c if beta == 1 else c * beta)
    return result.astype(a.dtype)
