"""The shapes and types of the inputs that a model was last trained on, which its file keeps.

Layers rarely say how large their input is: a CNN for 13 by 9 pixels may also accept 12 by 12.
"""

from collections.abc import Iterable
from typing import Any

from gradloom.dtypes import DType, Shape, as_dtype
from gradloom.nn.module import Module

_ATTRIBUTE = "_trained_inputs"
_MOST_INPUTS, _MOST_AXES = 64, 16

# For each argument of the model, the shape of one example and its type.
TrainedInputs = tuple[tuple[Shape, DType], ...]


def trained_inputs(model: object) -> TrainedInputs:
    """Empty if they are unknown."""
    inputs: TrainedInputs = vars(model).get(_ATTRIBUTE, ()) if isinstance(model, Module) else ()
    return inputs


def set_trained_inputs(model: Module, inputs: TrainedInputs) -> None:
    # This changes nothing that the model computes, so it bypasses the module's own __setattr__.
    vars(model)[_ATTRIBUTE] = inputs


def remember_batch(model: object, arguments: Iterable[Any]) -> None:
    """`arguments` are arrays or tensors. A language model takes any length up to its context."""
    if isinstance(model, Module) and not hasattr(model, "context"):
        inputs = tuple((tuple(x.shape[1:]), as_dtype(x.dtype)) for x in arguments)
        is_storable = len(inputs) <= _MOST_INPUTS and all(_is_shape(x) for x, _ in inputs)
        set_trained_inputs(model, inputs if is_storable else ())


def to_json(inputs: TrainedInputs) -> list[dict[str, Any]] | None:
    return [{"shape": list(shape), "type": str(dtype)} for shape, dtype in inputs] or None


def from_json(entries: object) -> TrainedInputs:
    """`entries` is not trusted. It is only a note, so one that makes no sense is passed over."""
    if not isinstance(entries, list) or len(entries) > _MOST_INPUTS:
        return ()
    types = {str(dtype): dtype for dtype in DType}
    inputs = []
    for entry in entries:
        match entry:
            case {"shape": list(shape), "type": str(name)} if name in types and _is_shape(shape):
                inputs.append((tuple(shape), types[name]))
            case _:
                return ()
    return tuple(inputs)


def _is_shape(shape: Any) -> bool:
    return len(shape) <= _MOST_AXES and all(type(n) is int and 0 < n < 2**31 for n in shape)
