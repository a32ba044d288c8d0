"""Matrix products."""

from gradloom.frontends.torch.aten.table import Number, operator, operators
from gradloom.nn import functional as F
from gradloom.tensors.ops.arithmetic import as_bias
from gradloom.tensors.ops.products import matmul
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor


@operator("addmm addmv baddbmm")
def _add_product(shift: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    if beta == 0:  # PyTorch does not read it then, so it may hold NaN
        return product
    shift = as_bias(as_tensor(shift)) if shift.ndim == 1 else shift
    return product + (shift if beta == 1 else shift * beta)


@operator("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 2:
        return F.linear(x, weight, bias)
    return matmul(x, weight) if bias is None else matmul(x, weight) + bias


operators({"matmul mm bmm mv dot vdot": matmul})
