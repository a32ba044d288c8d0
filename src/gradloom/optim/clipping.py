"""Gradient clipping: by value, by each tensor's norm, and by the joint norm."""

from collections.abc import Callable, Iterable
from typing import Protocol

from gradloom.checks import checked_number
from gradloom.errors import UsageError
from gradloom.optim.groups import Revision
from gradloom.tensors.autograd.gradients import Unreached
from gradloom.tensors.autograd.weighting import gradients_with_weight, weight_of
from gradloom.tensors.ops.maths import as_float, sqrt
from gradloom.tensors.record import TensorLike, as_tensor, fused
from gradloom.tensors.state import Parameter
from gradloom.tensors.tensor import Tensor


def clip_grad_norm(
    gradients: Iterable[TensorLike], max_norm: float | Tensor, *, per_tensor: bool = False
) -> list[Tensor]:
    """The gradients, scaled so that their joint norm, or else each one's, is at most `max_norm`."""
    clip = _by_each_norm if per_tensor else _by_joint_norm
    return _clip_reached("clip_grad_norm", clip, gradients, max_norm)


def clip_grad_value(gradients: Iterable[TensorLike], clip_value: float | Tensor) -> list[Tensor]:
    """The gradients, with each element held between `-clip_value` and `clip_value`."""
    return _clip_reached("clip_grad_value", _by_value, gradients, clip_value)


def clip_all(
    gradients: list[Tensor],
    max_value: float | None,
    max_norm_per_tensor: float | None,
    max_norm: float | None,
) -> list[Tensor]:
    """Apply each limit that is set, in this order."""
    if max_value is not None:
        gradients = clip_grad_value(gradients, max_value)
    if max_norm_per_tensor is not None:
        gradients = clip_grad_norm(gradients, max_norm_per_tensor, per_tensor=True)
    return gradients if max_norm is None else clip_grad_norm(gradients, max_norm)


def _clip_reached(
    name: str,
    clip: Callable[[list[Tensor], Tensor], list[Tensor]],
    gradients: Iterable[TensorLike],
    limit: float | Tensor,
) -> list[TensorLike]:
    """Gradients that `Optimizer.step` would skip stay as they are, so that it still does."""
    if not isinstance(limit, Tensor):
        limit = checked_number(f"{name}'s limit", limit)
    given = [] if isinstance(gradients, Tensor) else list(gradients)
    if isinstance(gradients, Tensor) or any(isinstance(item, Parameter) for item in given):
        raise UsageError(
            f"{name} takes a list of gradients, not parameters or one tensor, and returns new "
            "ones. Pass it gl.grad(loss, parameters), or give the optimizer "
            f"{name.replace('clip', 'max')}=."
        )
    reached = {
        position: as_float(gradient)
        for position, gradient in enumerate(given)
        if gradient is not None and not isinstance(gradient, Unreached)
    }
    clipped = clip(list(reached.values()), as_tensor(limit)) if reached else []
    for position, gradient in zip(reached, clipped, strict=True):
        given[position] = gradient
    return gradients_with_weight(given, weight_of(gradients))


@fused
def _by_value(gradients: list[Tensor], limit: Tensor) -> list[Tensor]:
    return [gradient.clip(-limit, limit) for gradient in gradients]


@fused
def _by_joint_norm(gradients: list[Tensor], max_norm: Tensor) -> list[Tensor]:
    first, *others = ((gradient * gradient).sum() for gradient in gradients)
    norm = sqrt(sum(others, first))
    scale = (max_norm / (norm + 1e-6)).clip(max=1)  # PyTorch's guard against a norm of 0
    return [gradient * scale for gradient in gradients]


@fused
def _by_each_norm(gradients: list[Tensor], max_norm: Tensor) -> list[Tensor]:
    return [_by_joint_norm([gradient], max_norm)[0] for gradient in gradients]


def checked_limit(name: str, limit: object) -> float | None:
    if limit is None:
        return None
    number = checked_number(name, limit)
    if number == 0:
        raise UsageError(f"A {name} of 0 would stop all training. Use None for no limit.")
    return number


class _Revised(Protocol):
    _revision: Revision


class Limit:
    """An optimizer's attribute that holds a limit or None. Compiled steps follow its changes."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self._stored_as = f"_{name}"

    def __get__(self, optimizer: _Revised | None, owner: type | None = None) -> float | None:
        return None if optimizer is None else getattr(optimizer, self._stored_as, None)

    def __set__(self, optimizer: _Revised, limit: float | None) -> None:
        limit = checked_limit(self._name, limit)
        if limit != self.__get__(optimizer):
            optimizer._revision.advance()
            setattr(optimizer, self._stored_as, limit)
