"""`gl.custom_gradient`: a function with a gradient rule of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from gradloom.errors import ShapeError, UsageError
from gradloom.tensors.autograd.gradients import history_of
from gradloom.tensors.autograd.loss_scaling import without_loss_scale
from gradloom.tensors.ops.arithmetic import sum_to_shape
from gradloom.tensors.ops.creation import zeros
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import as_tensor, with_gradient
from gradloom.tensors.tensor import Link, Tensor

Arguments = ParamSpec("Arguments")


def custom_gradient(
    function: Callable[Arguments, tuple[Tensor, Callable[[Tensor], Any]]],
) -> Callable[Arguments, Tensor]:
    """Decorates a function that returns its result and a rule, so that it returns the result.

    The rule takes the result's gradient. It returns a gradient, or None for zeros, for each
    positional argument that is a tensor or an array: in a tuple, unless there is only one.
    """
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function)
    def run(*arguments: Any, **keywords: Any) -> Tensor:
        operands = {
            place: as_tensor(argument)
            for place, argument in enumerate(arguments)
            if isinstance(argument, Tensor | np.ndarray)
        }
        # Stand-ins without a history show what else the result was made from.
        stand_ins = {place: operand.detach() for place, operand in operands.items()}
        given: Any = [stand_ins.get(place, argument) for place, argument in enumerate(arguments)]
        match function(*given, **keywords):
            case (Tensor() as result, rule) if callable(rule):
                pass
            case _:
                raise UsageError(
                    f"With gl.custom_gradient, {name} returns a tensor and its rule, as in "
                    "`return result, lambda gradient: gradient * slope`."
                )
        links = _refusals(name, result, list(stand_ins.values()))
        shapes = [operand.shape for operand in operands.values()]
        for number, (place, operand) in enumerate(operands.items()):
            share = functools.partial(_share, name, rule, shapes, number)
            links.append((operand, without_loss_scale(share)))
            # The rule may use the stand-in, and so a second derivative must pass through it.
            stand_ins[place]._links = ((operand, lambda gradient, _: gradient),)
        return with_gradient(as_tensor(result), *links)

    return run


def _refusals(name: str, result: Tensor, operands: Sequence[Tensor]) -> list[Link]:
    """Links to what the function captured, whose gradient would otherwise silently be zero."""

    def refuse(gradient: Tensor, result: Tensor) -> Tensor:
        raise UsageError(
            f"{name} has a gradient rule of its own, which covers only its positional arguments, "
            "but it uses another tensor or parameter that needs a gradient. Pass that as an "
            "argument too, or detach() it."
        )

    # Tensors are keyed by identity, because == compares their elements.
    derived = {id(operand) for operand in operands}
    links: list[Link] = []
    for tensor in history_of([result]):
        if any(id(source) in derived for source, _ in tensor._links):
            derived.add(id(tensor))
        elif id(tensor) not in derived:
            links.append((tensor, refuse))
    return links


def _share(
    name: str,
    rule: Callable[[Tensor], Any],
    shapes: Sequence[tuple[int, ...]],
    number: int,
    gradient: Tensor,
    result: Tensor,
) -> Tensor:
    """One operand's gradient. The compiler merges what the calls for several operands repeat."""
    returned = rule(gradient)
    shares = returned if isinstance(returned, tuple | list) else [returned]
    if len(shares) != len(shapes):
        raise UsageError(
            f"{name} has {len(shapes)} tensor arguments, but its rule returned {len(shares)} "
            "gradients. Return a tuple with one for each, and None where there is none."
        )
    shape = shapes[number]
    if shares[number] is None:
        return zeros(shape)
    share = as_float(shares[number])
    if share.shape == shape:
        return share
    lengths = zip(shape[::-1], share.shape[::-1], strict=False)
    was_broadcast = len(shape) <= share.ndim and all(own in (1, other) for own, other in lengths)
    if not was_broadcast or share.shape != result.shape:
        raise ShapeError(
            f"The rule of {name} returned a gradient of shape {share.shape} for tensor argument "
            f"{number}, which has shape {shape}. Give the gradient its argument's shape."
        )
    return sum_to_shape(share, shape)
