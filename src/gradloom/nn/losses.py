"""Losses as layers."""

from typing import Any, ClassVar

from gradloom.nn import functional as F
from gradloom.nn.checks import check_choice, checked_number
from gradloom.nn.module import Module
from gradloom.tensors.ops.axes import whole_numbers
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import TensorLike
from gradloom.tensors.state import Buffer
from gradloom.tensors.tensor import Tensor


def _as_buffer(weight: TensorLike) -> Buffer | None:
    return None if weight is None else Buffer(as_float(weight))


class _Loss(Module):
    _argument_names: ClassVar[tuple[str, ...]] = ("reduction",)

    def __init__(self, *, reduction: str = "mean") -> None:
        check_choice(self, "reduction", reduction, "mean", "sum", "none")
        self.reduction = reduction

    def _arguments(self) -> dict[str, Any]:
        arguments = super()._arguments().items()
        return {name: x.tolist() if isinstance(x, Buffer) else x for name, x in arguments}


class MSELoss(_Loss):
    """The squared error."""

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """The absolute error."""

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.l1_loss(input, target, reduction=self.reduction)


class MeanBiasLoss(_Loss):
    """The prediction minus the target."""

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.mean_bias_loss(input, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """Half the squared error up to `delta`, and a straight line from there."""

    _argument_names = ("reduction", "delta")

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = checked_number(self, "delta", delta)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.huber_loss(input, target, self.reduction, self.delta)


class SmoothL1Loss(_Loss):
    """The absolute error, rounded off to a parabola where it is below `beta`."""

    _argument_names = ("reduction", "beta")

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = checked_number(self, "beta", beta)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class KLDivLoss(_Loss):
    """The Kullback-Leibler divergence of probabilities from predicted log probabilities."""

    _argument_names = ("reduction", "log_target")

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        check_choice(self, "reduction", reduction, "mean", "batchmean", "sum", "none")
        self.reduction, self.log_target = reduction, bool(log_target)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class CTCLoss(_Loss):
    """The loss of log probabilities [batch, time, classes] against unaligned labels."""

    _argument_names = ("blank", "reduction", "zero_infinity")

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__(reduction=reduction)
        (self.blank,), self.zero_infinity = whole_numbers("Blanks", [blank]), bool(zero_infinity)

    def forward(
        self,
        log_probs: TensorLike,
        targets: TensorLike,
        input_lengths: TensorLike = None,
        target_lengths: TensorLike = None,
    ) -> Tensor:
        settings = self.blank, self.reduction, self.zero_infinity
        return F.ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)


class _WeightedLoss(_Loss):
    _argument_names: ClassVar[tuple[str, ...]] = ("weight", "reduction")

    def __init__(self, weight: TensorLike = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.weight = _as_buffer(weight)


class BCELoss(_WeightedLoss):
    """The loss of probabilities against targets from 0 to 1."""

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """The loss of sigmoid(input) against targets from 0 to 1."""

    _argument_names = ("weight", "reduction", "pos_weight")

    def __init__(
        self, weight: TensorLike = None, *, reduction: str = "mean", pos_weight: TensorLike = None
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.pos_weight = _as_buffer(pos_weight)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class _ClassLoss(_WeightedLoss):
    _argument_names: ClassVar[tuple[str, ...]] = ("weight", "ignore_index", "reduction")

    def __init__(
        self, weight: TensorLike = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight, reduction=reduction)
        (self.ignore_index,) = whole_numbers("Ignored labels", [ignore_index])


class NLLLoss(_ClassLoss):
    """The loss of log probabilities [..., classes] against class ids [...]."""

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class CrossEntropyLoss(_ClassLoss):
    """The loss of logits [..., classes] against class ids [...], or against probabilities."""

    _argument_names = (*_ClassLoss._argument_names, "label_smoothing")

    def __init__(
        self,
        weight: TensorLike = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight, ignore_index=ignore_index, reduction=reduction)
        self.label_smoothing = checked_number(self, "label_smoothing", label_smoothing, highest=1)

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
