"""Gradient clipping."""

from collections.abc import Iterable

from gradloom.errors import UsageError
from gradloom.optim.checks import checked_number
from gradloom.tensors.gradients import Unreached
from gradloom.tensors.maths import as_float, sqrt
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.state import Parameter
from gradloom.tensors.tensor import Tensor


def clip_grad_norm(gradients: Iterable[TensorLike], max_norm: float | Tensor) -> list[Tensor]:
    """The gradients, all scaled by one factor so that their joint norm is at most `max_norm`."""
    if not isinstance(max_norm, Tensor):
        max_norm = checked_number("max_norm", max_norm)
    given = [] if isinstance(gradients, Tensor) else list(gradients)
    if isinstance(gradients, Tensor) or any(isinstance(item, Parameter) for item in given):
        raise UsageError(
            "clip_grad_norm takes a list of gradients, not parameters or one tensor, and returns "
            "new ones. Pass it gl.grad(loss, parameters), or give the optimizer max_grad_norm=."
        )
    reached = [as_float(gradient) for gradient in given if not isinstance(gradient, Unreached)]
    clipped = iter(_clip(reached, as_tensor(max_norm)) if reached else ())
    return [gradient if isinstance(gradient, Unreached) else next(clipped) for gradient in given]


@fused
def _clip(gradients: list[Tensor], max_norm: Tensor) -> list[Tensor]:
    first, *others = ((gradient * gradient).sum() for gradient in gradients)
    norm = sqrt(sum(others, first))
    scale = (max_norm / (norm + 1e-6)).clip(max=1)  # PyTorch's guard against a norm of 0
    return [gradient * scale for gradient in gradients]
