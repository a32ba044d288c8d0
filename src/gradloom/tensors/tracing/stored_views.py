"""Finds a stored function of a parameter, such as `self.back = self.w.T`.

A tensor never changes, so such an attribute keeps its values while the parameter trains. Its
history still leads to the parameter, which is how it is found.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

from gradloom.errors import UsageError
from gradloom.tensors.autograd.gradients import history_of
from gradloom.tensors.eager import Data, download
from gradloom.tensors.state import Parameter, State
from gradloom.tensors.tensor import Tensor

# By (id of a module, name): the module, the name, and the tensors with a history that it held.
StoredReads: TypeAlias = dict[tuple[int, str], tuple[object, str, list[Tensor]]]

_LONGEST_SEARCHED = 256  # a longer container, such as a vocabulary, would slow each forward pass


def states_read_by(tensor: Tensor) -> list[tuple[State, Tensor]]:
    """Each parameter or buffer in the tensor's history, with the value that was read of it."""
    return [
        (operand, value)
        for value in history_of([tensor])
        for operand, _ in value._links
        if isinstance(operand, State) and isinstance(value._node.attribute, Data)
    ]


def is_stale(state: State, value: Tensor) -> bool:
    """Whether `state` no longer holds the `value` that was read of it."""
    # A compiled function writes in place, but first moves a shared state to new data.
    if state._node.attribute is value._node.attribute:
        return False
    if download(state._node).tobytes() != download(value._node).tobytes():
        return True
    # Loading a model assigns its constants too. Sharing the data again spares the next comparison.
    value._node, state._is_shared = state._node, True
    return False


def with_history(value: Any) -> list[Tensor]:
    """The tensors that have a history, in `value` or in its lists, tuples and dicts."""
    if isinstance(value, Tensor):
        return [value] if value._links else []
    if not isinstance(value, (list, tuple, dict)) or len(value) > _LONGEST_SEARCHED:
        return []
    items = value.values() if isinstance(value, dict) else value
    nested = (item for item in items if isinstance(item, Tensor | list | tuple | dict))
    return [tensor for item in nested if item is not value for tensor in with_history(item)]


def refuse_views(owner: object, name: str, value: object) -> None:
    """A constructor's function of a parameter is out of date after the first step or load."""
    reads = (read for tensor in with_history(value) for read in states_read_by(tensor))
    if any(isinstance(state, Parameter) and state.requires_grad for state, _ in reads):
        raise stale_view(owner, name)


def refuse_stale_views(owner: object, name: str, tensors: Iterable[Tensor]) -> None:
    if any(is_stale(*read) for tensor in tensors for read in states_read_by(tensor)):
        raise stale_view(owner, name)


def refuse_stale_reads(reads: StoredReads) -> None:
    """After a forward pass. What it has replaced is state, such as a recurrent layer's."""
    for owner, name, tensors in reads.values():
        held = with_history(object.__getattribute__(owner, "__dict__").get(name))
        if list(map(id, held)) == list(map(id, tensors)):
            refuse_stale_views(owner, name, tensors)


def stale_view(owner: object, name: str) -> UsageError:
    return UsageError(
        f"{type(owner).__name__}.{name} was computed once from an nn.Parameter or nn.Buffer. A "
        "tensor never changes, so it does not follow their later values. Compute it in forward, "
        "as in x @ self.weight.T, or in a property. If the old values are meant, store them "
        "with .detach()."
    )
