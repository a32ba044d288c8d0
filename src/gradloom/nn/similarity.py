"""The layer that compares vectors."""

from gradloom.nn import functional as F
from gradloom.nn.checks import checked_number
from gradloom.nn.module import Module
from gradloom.tensors.ops.axes import whole_numbers
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class CosineSimilarity(Module):
    """The cosine of the angle between the vectors along `dim` of two inputs."""

    _argument_names = ("dim", "eps")

    def __init__(self, dim: int = -1, eps: float = 1e-8) -> None:
        (self.dim,) = whole_numbers("CosineSimilarity's axes", [dim])
        self.eps = checked_number(self, "eps", eps)

    def forward(self, x1: TensorLike, x2: TensorLike) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)
