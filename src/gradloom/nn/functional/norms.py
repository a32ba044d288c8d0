"""Normalisation over the last axes."""

from collections.abc import Sequence

from gradloom.errors import ShapeError
from gradloom.tensors.axes import as_shape
from gradloom.tensors.maths import as_float, sqrt
from gradloom.tensors.record import TensorLike, fused, with_gradient
from gradloom.tensors.tensor import Tensor

_FLOAT32_EPSILON = 2.0**-23


def _normalise(
    name: str, x: Tensor, normalized_shape: int | Sequence[int], eps: float, *, centre: bool
) -> Tensor:
    shape = as_shape(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{name} expects an input that ends in {shape}, but got shape {x.shape}. "
            "Give it the lengths of the input's last axes."
        )
    axes = tuple(range(-len(shape), 0))

    def mean(values: Tensor) -> Tensor:
        return values.mean(axes, keepdims=True)

    centred = x - mean(x) if centre else x
    scale = 1 / sqrt(mean(centred * centred) + eps)

    def rule(gradient: Tensor, result: Tensor) -> Tensor:
        # Take out the parts of the gradient that would only shift or stretch the row.
        unshifted = gradient - mean(gradient) if centre else gradient
        return (unshifted - result * mean(gradient * result)) * scale

    return with_gradient(centred * scale, (x, rule))


@fused
def layer_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    bias: TensorLike = None,
    eps: float = 1e-5,
) -> Tensor:
    result = _normalise("layer_norm", as_float(input), normalized_shape, eps, centre=True)
    if weight is not None:
        result = result * weight
    return result if bias is None else result + bias


@fused
def rms_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike = None,
    eps: float | None = None,
) -> Tensor:
    eps = _FLOAT32_EPSILON if eps is None else eps
    result = _normalise("rms_norm", as_float(input), normalized_shape, eps, centre=False)
    return result if weight is None else result * weight
