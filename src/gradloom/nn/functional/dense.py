"""The linear map and the embedding."""

from gradloom.errors import ShapeError
from gradloom.graph.attributes import IndexKind
from gradloom.tensors.indexing import checked_indices, gather_rows
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.tensor import Tensor


@fused
def linear(input: TensorLike, weight: TensorLike, bias: TensorLike = None) -> Tensor:
    """[..., in] with weight [out, in] and bias [out]."""
    x, weight = as_tensor(input), as_tensor(weight)
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear takes input [..., in] and a weight [out, in], but got shapes {x.shape} and "
            f"{weight.shape}. Make their last axes equal."
        )
    product: Tensor = x @ weight.T
    return product if bias is None else product + bias


@fused
def embedding(input: TensorLike, weight: TensorLike) -> Tensor:
    """The rows of weight [ids, width] that the integers in `input` name."""
    weight = as_tensor(weight)
    if weight.ndim != 2:
        raise ShapeError(f"embedding takes a weight [ids, width], but got shape {weight.shape}.")
    return gather_rows(weight, checked_indices(input, IndexKind.TOKEN, weight.shape[0]))
