"""The short path of an eager backward pass.

Where every call that led to a loss took its shortcut, the list of those calls, the *tape*, decides
the gradients' graph. So a second backward pass over an equal tape applies no gradient rules.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from gradloom.backends.choice import current_device
from gradloom.backends.device import Executable
from gradloom.dtypes import DType, Shape
from gradloom.graph import build
from gradloom.graph.node import Node
from gradloom.tensors.context import context, deferring
from gradloom.tensors.eager import Data, compute
from gradloom.tensors.ops.shapes import ReshapeRule
from gradloom.tensors.shortcuts import LateHistory, takes_shortcuts
from gradloom.tensors.state import to_state
from gradloom.tensors.tensor import Tensor

Backward = Callable[[Tensor, Sequence[Tensor]], list[Tensor]]

_MOST_KEPT = 128


class _Tape(NamedTuple):
    key: Hashable
    nodes: dict[Node, int]  # the values that it holds, numbered


class _Shortcut(NamedTuple):
    executable: Executable
    sources: list[int]  # for each input of the graph, the number of its value on the tape
    results: list[tuple[type[Tensor], Shape, DType, bool]]  # the last is whether it has history


_shortcuts: dict[Hashable, _Shortcut] = {}


def _tape_of(loss: Tensor, wanted: Sequence[Tensor]) -> _Tape | None:
    """None if some operation in the loss's history took no shortcut."""
    # Tensors are keyed by identity, because == compares their elements.
    tensors, numbers, nodes = [loss], {id(loss): 0}, dict[Node, int]()
    entries: list[object] = []

    def number_of(tensor: Tensor) -> int:
        if id(tensor) not in numbers:
            numbers[id(tensor)] = len(tensors)
            tensors.append(tensor)
        return numbers[id(tensor)]

    for tensor in tensors:  # it goes on through those that `number_of` appends
        links, node = tensor._links, tensor._node
        made_by: object = None
        if isinstance(links, LateHistory):
            if links.call is None:
                return None
            operands = [number_of(x) for x in links.call.values if isinstance(x, Tensor)]
            made_by = links.call.key, *operands
        elif links:
            (operand, rule), *_ = links
            if rule is not to_state and type(rule) is not ReshapeRule:
                return None
            made_by = rule, number_of(operand)
        value = nodes.setdefault(node, len(nodes))
        entries.append((made_by, value, node.shape, node.dtype))
    asked = [numbers.get(id(x), (x.shape, x._node.dtype)) for x in wanted]
    return _Tape((current_device(), context.grad_enabled, tuple(asked), *entries), nodes)


def _by_shortcut(
    shortcut: _Shortcut, tape: _Tape, again: Callable[[], list[Tensor]]
) -> list[Tensor]:
    values, device = [*tape.nodes], current_device()
    storages = shortcut.executable.run([values[at].attribute.on(device) for at in shortcut.sources])
    gradients: list[Tensor] = []
    for (kind, shape, dtype, has_history), storage in zip(shortcut.results, storages, strict=True):
        gradient = kind._of(build.leaf(shape, dtype, Data(storage)))
        if has_history:
            build_one = functools.partial(lambda at: again()[at], len(gradients))
            gradient._links = LateHistory(build_one, gradient._node)
        gradients.append(gradient)
    return gradients


def through_tape(backward: Backward, loss: Tensor, wanted: Sequence[Tensor]) -> list[Tensor]:
    """`backward(loss, wanted)` as one graph, like a fused function."""
    if context.deferred:
        return backward(loss, wanted)
    tape = _tape_of(loss, wanted) if takes_shortcuts() else None
    if tape and (shortcut := _shortcuts.get(tape.key)):
        return _by_shortcut(shortcut, tape, functools.cache(lambda: backward(loss, wanted)))
    effects = context.effects
    with deferring(None):
        gradients = backward(loss, wanted)
    is_pure = context.effects == effects

    def remember(inputs: Sequence[Node], executable: Executable, outputs: Sequence[Node]) -> None:
        if tape and is_pure and len(outputs) == len(gradients) and tape.nodes.keys() >= {*inputs}:
            if len(_shortcuts) >= _MOST_KEPT:
                _shortcuts.clear()
            results = [(type(x), x.shape, x._node.dtype, bool(x._links)) for x in gradients]
            _shortcuts[tape.key] = _Shortcut(executable, [tape.nodes[x] for x in inputs], results)

    nodes = compute([x._node for x in gradients], None, remember, shares_plans=True)
    for gradient, node in zip(gradients, nodes, strict=True):
        gradient._node = node
    return gradients
