"""Losses as layers."""

from gradloom.nn import functional as F
from gradloom.nn.checks import check_choice
from gradloom.nn.module import Module
from gradloom.tensors.axes import whole_numbers
from gradloom.tensors.record import TensorLike
from gradloom.tensors.tensor import Tensor

_REDUCTIONS = ("mean", "sum", "none")


class CrossEntropyLoss(Module):
    """The loss of logits [..., classes] against class ids [...]."""

    _argument_names = ("ignore_index", "reduction")

    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        check_choice(self, "reduction", reduction, *_REDUCTIONS)
        (self.ignore_index,) = whole_numbers("Ignored labels", [ignore_index])
        self.reduction = reduction

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.cross_entropy(
            input, target, ignore_index=self.ignore_index, reduction=self.reduction
        )


class MSELoss(Module):
    """The squared error."""

    _argument_names = ("reduction",)

    def __init__(self, *, reduction: str = "mean") -> None:
        check_choice(self, "reduction", reduction, *_REDUCTIONS)
        self.reduction = reduction

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.mse_loss(input, target, reduction=self.reduction)
