"""Matrix products and distances."""

import numpy as np

from gradloom.dtypes import is_float
from gradloom.frontends.torch.aten.table import Number, operator, operators
from gradloom.nn import functional as F
from gradloom.tensors.ops.algebra import cdist
from gradloom.tensors.ops.arithmetic import as_bias
from gradloom.tensors.ops.einsum import einsum
from gradloom.tensors.ops.products import matmul
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor


@operator("addmm addmv baddbmm")
def _add_product(shift: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    return _scaled_sum(shift, matmul(a, b), beta, alpha)


def _scaled_sum(shift: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    if not is_float(product.dtype):  # the factors take the operands' type
        beta, alpha = int(beta), int(alpha)
    product = product if alpha == 1 else product * alpha
    if beta == 0:  # PyTorch does not read it then, so it may hold NaN
        return product
    shift = as_bias(as_tensor(shift)) if shift.ndim == 1 else shift
    return product + (shift if beta == 1 else shift * beta)


@operator("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.ndim == 2:
        return F.linear(x, weight, bias)
    return matmul(x, weight) if bias is None else matmul(x, weight) + bias


@operator("addbmm")
def _add_products(shift: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    return _scaled_sum(shift, einsum("bij,bjk->ik", a, b), beta, alpha)


@operator("bilinear")
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = einsum("...i,oij,...j->...o", a, weight, b)
    return product if bias is None else product + bias


@operator("cdist _cdist_forward")
def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return cdist(a, b, p)


@operator("pdist _pdist_forward")
def _pairwise_distances(x: Tensor, p: float) -> Tensor:
    rows, columns = np.triu_indices(len(x), 1)
    return cdist(x, x, p)[rows, columns]


operators(
    {
        "matmul mm bmm mv dot vdot": matmul,
        "einsum": lambda equation, operands, path: einsum(equation, *operands),
    }
)
