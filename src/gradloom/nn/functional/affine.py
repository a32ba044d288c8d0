"""The last step of a convolution or a norm: a weight and a bias for each channel."""

from gradloom.dtypes import Shape
from gradloom.errors import ShapeError
from gradloom.tensors.ops.arithmetic import as_bias
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor


def affine(
    name: str, x: Tensor, shape: Shape, *, weight: TensorLike = None, bias: TensorLike = None
) -> Tensor:
    """x * weight + bias. Each has exactly `shape`: another might broadcast along a wrong axis."""

    def checked(role: str, given: TensorLike) -> Tensor:
        part = as_tensor(given)
        if part.shape != shape:
            raise ShapeError(
                f"{name} takes a {role} of shape {shape} for a result of shape {x.shape}, but got "
                f"shape {part.shape}. Give one value for each feature or channel, or None."
            )
        return part

    scaled = x if weight is None else x * checked("weight", weight)
    return scaled if bias is None else scaled + as_bias(checked("bias", bias))
