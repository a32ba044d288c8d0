"""Follows an example through a model without computing anything, and so without changing it."""

from typing import Any, NamedTuple

from gradloom.errors import DTypeError
from gradloom.nn.module import Module, evaluating, observing
from gradloom.tensors.context import Trace, deferring, no_grad, reporting_attributes
from gradloom.tensors.record import as_tensor
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.attributes import AttributeLog
from gradloom.tensors.tracing.host_randomness import HostGenerators
from gradloom.tensors.tracing.nesting import take_apart


class Call(NamedTuple):
    """One call of a module, with the tensors in its positional inputs and in its output."""

    module: Module
    inputs: list[Tensor]
    outputs: list[Tensor]


def require_module(function: str, model: object) -> None:
    if not isinstance(model, Module):
        kind = f"{type(model).__module__}.{type(model).__name__}".removeprefix("builtins.")
        raise DTypeError(f"{function} takes an nn.Module of gradloom first, but got {kind}.")


def tensors_in(nest: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    take_apart(nest, lambda value: isinstance(value, Tensor) or None, tensors)
    return [as_tensor(tensor) for tensor in tensors]


def as_inputs(example: Any) -> tuple[Any, ...]:
    """A model's arguments: a tuple is several of them. Arrays become tensors."""
    given = example if isinstance(example, tuple) else (example,)
    return tuple(
        as_tensor(x) if isinstance(x, list) or hasattr(x, "__array__") else x for x in given
    )


def trace_calls(model: Module, inputs: tuple[Any, ...]) -> list[Call]:
    """The calls of modules in eval mode, in the order in which they end. The model's is last."""
    calls: list[Call] = []

    def note(module: Module, given: tuple[Any, ...], output: Any) -> None:
        calls.append(Call(module, tensors_in(given), tensors_in(output)))

    trace = Trace("f32")
    log = AttributeLog(HostGenerators())
    try:
        with (
            evaluating(model),
            observing(note),
            no_grad(),
            deferring(trace),
            reporting_attributes(log),
        ):
            note(model, inputs, model.forward(*inputs))
    finally:
        log.undo(only_traced=True)
    return calls
