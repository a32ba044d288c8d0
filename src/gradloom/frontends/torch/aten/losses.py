"""Losses. PyTorch puts classes on the second axis, and passes a reduction as a number."""

from gradloom.frontends.torch.aten.table import Ints, channels_last, operator, operators
from gradloom.nn import functional as F
from gradloom.tensors.ops.maths import exp
from gradloom.tensors.record import with_gradient
from gradloom.tensors.tensor import Tensor

REDUCTIONS = ("none", "mean", "sum")


def _classes_last(x: Tensor) -> Tensor:
    return channels_last(x) if x.ndim > 2 else x


@operator("cross_entropy_loss")
def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    return F.cross_entropy(
        _classes_last(logits),
        _classes_last(target) if target.shape == logits.shape else target,
        weight,
        ignore_index=ignore_index,
        reduction=REDUCTIONS[reduction],
        label_smoothing=label_smoothing,
    )


@operator("nll_loss_nd nll_loss nll_loss2d")
def _nll(
    logs: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Tensor:
    kind = REDUCTIONS[reduction]
    return F.nll_loss(_classes_last(logs), target, weight, ignore_index=ignored, reduction=kind)


@operator("smooth_l1_loss")
def _smooth_l1(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return F.smooth_l1_loss(x, target, reduction=REDUCTIONS[reduction], beta=beta)


@operator("ctc_loss.IntList ctc_loss.Tensor")
def _ctc(
    logs: Tensor,
    targets: Tensor,
    input_lengths: Ints | Tensor,
    target_lengths: Ints | Tensor,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    """PyTorch's gradient is that for the logits behind `logs`, whose probabilities add up to 1."""
    rows = logs.swapaxes(0, 1) if logs.ndim == 3 else logs[None]
    rows = with_gradient(
        rows, (rows, lambda gradient, _: gradient - exp(rows) * gradient.sum(-1, keepdims=True))
    )
    steps, labels = (
        x.flatten() if isinstance(x, Tensor) else x for x in (input_lengths, target_lengths)
    )
    losses = F.ctc_loss(rows, targets, steps, labels, blank, REDUCTIONS[reduction], zero_infinity)
    return losses if logs.ndim == 3 else losses.reshape(())


operators(
    {
        "mse_loss": lambda x, y, reduction: F.mse_loss(x, y, reduction=REDUCTIONS[reduction]),
        "l1_loss": lambda x, y, reduction: F.l1_loss(x, y, reduction=REDUCTIONS[reduction]),
        "huber_loss": lambda x, y, reduction, delta: F.huber_loss(
            x, y, REDUCTIONS[reduction], delta
        ),
        "binary_cross_entropy": lambda x, y, weight, reduction: F.binary_cross_entropy(
            x, y, weight, reduction=REDUCTIONS[reduction]
        ),
        "binary_cross_entropy_with_logits": (
            lambda x, y, weight, positive, reduction: F.binary_cross_entropy_with_logits(
                x, y, weight, reduction=REDUCTIONS[reduction], pos_weight=positive
            )
        ),
    }
)
