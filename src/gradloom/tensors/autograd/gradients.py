"""Reverse-mode differentiation over the links that operations record."""

from collections.abc import Iterable, Sequence

from gradloom.dtypes import FLOATS
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.graph import build
from gradloom.tensors.autograd.loss_scaling import is_scaled, scaled_backward
from gradloom.tensors.autograd.tapes import through_tape
from gradloom.tensors.autograd.weighting import gradients_with_weight, weight_of
from gradloom.tensors.ops.promotion import cast
from gradloom.tensors.tensor import Tensor


class Unreached(Tensor):
    """The gradient of a tensor that the loss does not depend on: zeros, which optimizers skip."""

    __slots__ = ()


class JointGradient(Tensor):
    """What reaches an operation that finds the gradients of all its operands in one go."""

    __slots__ = ("needed",)
    needed: set[int]  # set by `pull_back`: the ids of the tensors whose gradients it will ask for


def history_of(results: Iterable[Tensor]) -> list[Tensor]:
    """Every tensor that `results` were made from, operands first."""
    order: list[Tensor] = []
    seen: set[int] = set()
    stack = [(result, False) for result in results]
    while stack:
        tensor, operands_done = stack.pop()
        if operands_done:
            order.append(tensor)
        elif id(tensor) not in seen:
            seen.add(id(tensor))
            stack.append((tensor, True))
            stack.extend((operand, False) for operand, _ in tensor._links)
    return order


def _check(loss: Tensor, tensors: list[Tensor]) -> None:
    for tensor in loss, *tensors:
        if not isinstance(tensor, Tensor):
            raise DTypeError(
                f"gl.grad takes tensors, but got {type(tensor).__name__}. Make it a tensor with "
                "gl.tensor() before the loss is computed from it."
            )
        if tensor._node.dtype not in FLOATS:
            raise DTypeError(
                f"Only float tensors have gradients, but got {tensor.dtype}. "
                "Convert it with .astype('float32') before it is used."
            )
    if loss.size != 1:
        raise ShapeError(
            f"The loss must be one number, but has shape {loss.shape}. Reduce it with mean()."
        )
    if not loss._links and not any(tensor is loss for tensor in tensors):
        raise UsageError(
            "The loss has no history, so it has no gradients. It was detached, made under "
            "gl.no_grad(), or returned by a compiled training step. Take the gradient where the "
            "loss is computed."
        )


def grad(loss: Tensor, tensors: Iterable[Tensor]) -> list[Tensor]:
    """The gradient of `loss` for each of `tensors`, at the values of the forward pass."""
    if isinstance(tensors, Tensor):
        raise UsageError("gl.grad takes a list of tensors: write (gradient,) = gl.grad(loss, [x]).")
    if callable(loss) or not isinstance(tensors, Iterable):
        raise UsageError(
            f"gl.grad takes a loss and a list of tensors, but got {type(loss).__name__} and "
            f"{type(tensors).__name__}. Write gl.grad(loss, model.parameters())."
        )
    wanted = list(tensors)
    _check(loss, wanted)
    return gradients_with_weight(through_tape(_gradients, loss, wanted), weight_of(loss))


def _gradients(loss: Tensor, wanted: Sequence[Tensor]) -> list[Tensor]:
    one = Tensor._of(build.constant(1, loss.shape, loss._node.dtype))
    history = history_of([loss])

    def backward(seed: Tensor) -> list[Tensor | None]:
        return pull_back([(loss, seed)], history, wanted)

    gradients = scaled_backward(loss, history, backward) if is_scaled(loss) else backward(one)
    return [
        Unreached._of(build.constant(0, tensor.shape, tensor._node.dtype))
        if found is None
        else found
        for tensor, found in zip(wanted, gradients, strict=True)
    ]


def made_from(sources: Iterable[Tensor], history: Sequence[Tensor]) -> set[int]:
    """The ids of `sources`, and of the tensors in `history` whose gradients flow to them."""
    # Tensors are keyed by identity, because == compares their elements.
    found = {id(tensor) for tensor in sources}
    for tensor in history:
        if any(id(operand) in found for operand, _ in tensor._links):
            found.add(id(tensor))
    return found


def pull_back(
    seeds: Iterable[tuple[Tensor, Tensor]], history: Sequence[Tensor], wanted: Sequence[Tensor]
) -> list[Tensor | None]:
    """Carry each (result, its gradient) back through the links of `history` to `wanted`."""
    needed = made_from(wanted, history)
    gradients: dict[int, Tensor] = {}

    def add(tensor: Tensor, share: Tensor) -> None:
        share = cast(share, tensor._node.dtype)  # a gradient has the type of its tensor
        earlier = gradients.get(id(tensor))
        gradients[id(tensor)] = share if earlier is None else earlier + share

    for result, gradient in seeds:
        add(result, gradient)
    for tensor in reversed(history):
        if isinstance(joint := gradients.get(id(tensor)), JointGradient):
            joint.needed = needed
        for operand, rule in tensor._links:
            if id(operand) in needed and id(tensor) in gradients:
                share = rule(gradients[id(tensor)], tensor)
                if not isinstance(share, Unreached):
                    add(operand, share)
    return [gradients.get(id(tensor)) for tensor in wanted]
