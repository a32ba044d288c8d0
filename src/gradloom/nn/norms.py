"""Layers that normalise over the last axes."""

from collections.abc import Sequence

from gradloom.dtypes import Shape
from gradloom.errors import ShapeError
from gradloom.nn import functional as F
from gradloom.nn import initial
from gradloom.nn.checks import checked_number, checked_size
from gradloom.nn.module import Module
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor


class _Norm(Module):
    def __init__(self, normalized_shape: int | Sequence[int], elementwise_affine: bool) -> None:
        is_shape = isinstance(normalized_shape, Sequence) and len(normalized_shape) > 0
        lengths = normalized_shape if is_shape else [normalized_shape]
        assert isinstance(lengths, Sequence)
        self.normalized_shape: Shape = tuple(
            checked_size(self, "normalized_shape", length) for length in lengths
        )
        self.elementwise_affine = bool(elementwise_affine)
        self.weight = initial.constant(self.normalized_shape, 1) if elementwise_affine else None

    def _checked_input(self, input: TensorLike) -> Tensor:
        x, name = as_tensor(input), type(self).__name__
        last = x.shape[-len(self.normalized_shape) :]
        if last != self.normalized_shape:
            raise ShapeError(
                f"{name} expects an input that ends in {self.normalized_shape}, but got shape "
                f"{x.shape}. Use {name}({last[0] if len(last) == 1 else last})."
            )
        return x


class LayerNorm(_Norm):
    """Gives the last axes mean 0 and variance 1, then scales and shifts them."""

    _argument_names = ("normalized_shape", "eps", "elementwise_affine", "bias")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine)
        self.eps = checked_number(self, "eps", eps)
        has_bias = elementwise_affine and bias
        self.bias = initial.constant(self.normalized_shape, 0) if has_bias else None

    def forward(self, input: TensorLike) -> Tensor:
        x = self._checked_input(input)
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divides the last axes by their root mean square, then scales them."""

    _argument_names = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine)
        self.eps = None if eps is None else checked_number(self, "eps", eps)

    def forward(self, input: TensorLike) -> Tensor:
        return F.rms_norm(self._checked_input(input), self.normalized_shape, self.weight, self.eps)
