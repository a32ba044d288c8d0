"""Checks a state dict against a model's parameters and buffers, and only then assigns it."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradloom.dtypes import Array, DType, Shape, as_array, is_assignable, requested_dtype
from gradloom.errors import DTypeError, ShapeError, UsageError
from gradloom.tensors.record import TensorLike
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Tensor

_NAMES_SHOWN = 5
_CONVERT_LAYOUT = (
    "Convolution weights are [out, *kernel, in] here: bring PyTorch's over with "
    "gl.from_torch(model, state_dict, example)."
)


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class EarlierForm(NamedTuple):
    """How an earlier release stored a parameter or a buffer."""

    name: str
    shape: Shape
    dtype: DType
    upgrade: Callable[[Array], Array]  # to today's form


def upgraded(
    values: Mapping[str, TensorLike], forms: Mapping[str, EarlierForm]
) -> dict[str, TensorLike]:
    """`values`, with those that have an earlier form under today's names and in today's forms."""
    result = dict(values)
    for name, form in forms.items():
        if form.name in values and name not in values:
            old = named_array(form.name, values[form.name])
            if (old.shape, old.dtype) == (form.shape, form.dtype.numpy):
                result[name] = form.upgrade(old)
                del result[form.name]
    return result


def some_names(names: Sequence[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN]))
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


def load_states(
    model_name: str,
    states: Mapping[str, State],
    forms: Mapping[str, EarlierForm],
    values: Mapping[str, TensorLike],
    strict: bool,
) -> UnmatchedKeys:
    if not isinstance(values, Mapping):
        raise DTypeError(
            f"load_state_dict takes a dict of arrays, but got {type(values).__name__}. Pass "
            "other.state_dict(), or read a file with gl.load(path, into=model)."
        )
    values = upgraded(values, forms)
    unmatched = unmatched_keys(states, values)
    if strict and any(unmatched):
        raise UsageError(
            f"The weights do not fit {model_name}: {describe_unmatched(unmatched)}. Build the "
            "model as it was when they were taken, or pass strict=False to load those that match."
        )
    checked: dict[int, tuple[str, Array | Tensor]] = {}
    for name, state in states.items():
        if name in values:
            value = _checked_value(name, state, values[name])
            first_name, first = checked.setdefault(id(state), (name, value))
            if first is not value and not np.array_equal(first, value, equal_nan=True):
                raise UsageError(
                    f"{first_name!r} and {name!r} are one tied tensor in {model_name}, but were "
                    "given different values. Leave one of them out, or untie them."
                )
    for name, value in checked.values():
        states[name].assign(value)
    return unmatched


def unmatched_keys(states: Mapping[str, State], given: Collection[str]) -> UnmatchedKeys:
    """A tied parameter needs a value under only one of its names."""
    covered = {id(state) for name, state in states.items() if name in given}
    return UnmatchedKeys(
        [name for name, state in states.items() if id(state) not in covered],
        [name for name in given if name not in states],
    )


def describe_unmatched(unmatched: UnmatchedKeys) -> str:
    missing, unexpected = unmatched
    problems = [f"there is no value for {some_names(missing)}"] if missing else []
    if unexpected:
        problems.append(f"the model has no {some_names(unexpected)}")
    return ", and ".join(problems)


def named_array(name: str, given: object, keeping: DType | None = None) -> Array:
    try:
        return as_array(given, keeping=keeping)
    except DTypeError as error:
        raise DTypeError(f"The value for {name!r} is no array of numbers. {error}") from None


def _checked_value(name: str, state: State, given: TensorLike) -> Array | Tensor:
    held = state._node.dtype
    value = given.detach() if isinstance(given, Tensor) else named_array(name, given, held)
    shape = value.shape
    is_kernel = len(shape) == 4 or (len(shape) == 3 and name.endswith("weight"))
    fits_if_converted = is_kernel and state.shape in (
        (shape[0], *shape[2:], shape[1]),
        (*shape[1:], shape[0]),  # a transposed convolution's
    )
    if shape != state.shape:
        raise ShapeError(
            f"{name!r} has shape {state.shape} in the model, but its value has shape {shape}. "
            + (_CONVERT_LAYOUT if fits_if_converted else "Build the model with the same sizes.")
        )
    if not is_assignable(requested_dtype(value.dtype), held):
        raise DTypeError(
            f"{name!r} holds {state.dtype} in the model, but its value is {value.dtype}. "
            f"Convert it with .astype('{state.dtype}')."
        )
    # With 3 channels and a 3 x 3 window, the shape cannot tell the layouts apart. A PyTorch tensor
    # that has been permuted is no longer contiguous.
    is_from_torch = type(given).__module__.startswith("torch")
    if fits_if_converted and shape[1] > 1 and is_from_torch and given.is_contiguous():
        warnings.warn(
            f"{name!r} is a PyTorch tensor whose shape {shape} fits either layout, and was taken "
            f"as it is. {_CONVERT_LAYOUT}",
            stacklevel=4,
        )
    return value
