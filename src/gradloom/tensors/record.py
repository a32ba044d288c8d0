"""How an operation takes its operands and makes its result."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from gradloom import settings
from gradloom.backends.choice import current_device
from gradloom.dtypes import FLOATS, as_array
from gradloom.errors import DTypeError
from gradloom.graph.node import Node
from gradloom.tensors.context import context, deferring
from gradloom.tensors.eager import compute, data_node, require_addressable
from gradloom.tensors.finding_nan import running_operation
from gradloom.tensors.shortcuts import CallKey, remember, shortcuts, signature_of, takes_shortcuts
from gradloom.tensors.tensor import Link, Rule, Tensor

# A tensor, or anything NumPy makes an array of.
TensorLike: TypeAlias = Any

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def holds_tensors(value: TensorLike) -> bool:
    """Whether `value` is a list or tuple with a tensor in it, at any depth."""
    if not isinstance(value, list | tuple):
        return False
    kinds = set(map(type, value))  # one pass at C speed, for the usual long list of numbers
    if any(issubclass(kind, Tensor) for kind in kinds):
        return True
    return not kinds.isdisjoint((list, tuple)) and any(map(holds_tensors, value))


def as_tensor(value: TensorLike) -> Tensor:
    """`value` as a tensor that will never change; of a Parameter or Buffer, its value now."""
    if isinstance(value, Tensor):
        return value._snapshot()
    if holds_tensors(value):
        # NumPy would copy them to the host, and their gradients would be lost without a word.
        raise DTypeError(
            f"Expected a tensor or an array, but got a {type(value).__name__} of tensors. "
            "Join them with gl.stack()."
        )
    return Tensor._of(data_node(as_array(value)))


def record(node: Node, *links: Link) -> Tensor:
    """The result of an operation, run at once unless something above defers it.

    Each link is an operand, and the rule that takes (the result's gradient, the result) to that
    operand's gradient. Rules are written with tensors, so they have gradients of their own.
    """
    require_addressable(node.shape, node.size)
    if not context.deferred:
        (node,) = compute([node])
    result = Tensor._of(node)
    if context.grad_enabled and node.dtype in FLOATS:
        result._links = tuple(link for link in links if link[0]._node.dtype in FLOATS)
        if settings.finds_nan() and context.trace is None and not context.is_scanning:
            result._links = tuple((operand, _watched(rule)) for operand, rule in result._links)
    return result


def _watched(rule: Rule) -> Rule:
    """For the debug mode: a rule that runs by itself, under the name of its operation."""
    name = f"the gradient of {running_operation()}"

    def run(gradient: Tensor, result: Tensor) -> Tensor:
        share = rule(gradient, result)
        if not context.is_scanning:  # a step's values exist only while the whole scan runs
            (share._node,) = compute([share._node], name)
        return share

    return run


def with_gradient(value: Tensor, *links: Link) -> Tensor:
    """`value`, with these rules in place of the history of the operations that made it."""
    return record(value._node, *links)


def fused(
    function: Callable[Arguments, Result], *, shares_plans: bool = False
) -> Callable[Arguments, Result]:
    """Run all the operations of `function` as one graph, even outside `gl.compile`.

    It returns a tensor, or a flat list or tuple with tensors in it.
    """

    @functools.wraps(function)
    def run_fused(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if context.deferred:
            return function(*arguments, **keywords)
        values, key = (*arguments, *keywords.values()), None
        if (signature := signature_of(values)) is not None and takes_shortcuts():
            device = current_device()
            key = CallKey(function, tuple(keywords), signature, device, context.grad_enabled)
            if (shortcut := shortcuts.get(key)) is not None:
                return shortcut.run(key, values)  # type: ignore[return-value]
        effects = context.effects
        with deferring(None):
            result = function(*arguments, **keywords)
        items = result if isinstance(result, list | tuple) else [result]
        tensors = [item for item in items if isinstance(item, Tensor)]
        on_run = None
        if key and context.effects == effects and isinstance(result, Tensor):
            on_run = functools.partial(remember, key, values, result)
        nodes = compute(
            [tensor._node for tensor in tensors], None, on_run, shares_plans=shares_plans
        )
        for tensor, node in zip(tensors, nodes, strict=True):
            tensor._node = node
        return result

    return run_fused


def fused_at_any_size(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`fused`, for a function that sums over a batch or a sequence, and takes long to compile.

    Eager calls whose shapes keep changing share padded plans: see backends/shared_plans.py.
    """
    return fused(function, shares_plans=True)
