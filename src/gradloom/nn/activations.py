"""Activations and dropout as layers. `inplace` is accepted and unused: tensors never change."""

from gradloom.nn import functional as F
from gradloom.nn.checks import check_choice, checked_number
from gradloom.nn.module import Module
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor


class ReLU(Module):
    """Turns negative elements into zeros."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()

    def forward(self, input: TensorLike) -> Tensor:
        return F.relu(input)


class GELU(Module):
    """Weights each element by the normal distribution function, exact or in its "tanh" form."""

    _argument_names = ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        check_choice(self, "approximate", approximate, "none", "tanh")
        self.approximate = approximate

    def forward(self, input: TensorLike) -> Tensor:
        return F.gelu(input, self.approximate)


class Dropout(Module):
    """In train mode, zeroes each element with probability `p` and scales up the others."""

    _argument_names = ("p",)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = checked_number(self, "p", p, highest=1)

    def forward(self, input: TensorLike) -> Tensor:
        # The mode is read only if it matters, which spares compiled functions a second trace.
        return F.dropout(input, self.p, self.p > 0 and self.training)
