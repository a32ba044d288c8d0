"""The table of operators. A function's signature says all that the table knows of its operator.

A node's inputs are the positional arguments, and its attributes are keywords. Where an attribute
of an old opset became an input, one parameter of the attribute's name takes both. An attribute
that is no parameter is refused when the model is loaded, as is a value outside a `Literal`.
A function returns a tuple for several outputs.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from gradloom.errors import DTypeError, UsageError
from gradloom.frontends.onnx.elements import tensor_type, type_name
from gradloom.frontends.onnx.graph import Body, Node
from gradloom.tensors.ops.creation import full, tensor
from gradloom.tensors.tensor import Tensor

OLDEST_OPSET = 7  # Before it, operators did not broadcast as NumPy does.
NEWEST_OPSET = 29

# A tensor, an array on the host, or a list of those, which is ONNX's sequence.
Value: TypeAlias = Any
# An operand that arrives as Python numbers, such as a shape. Others arrive as tensors.
Static: TypeAlias = Annotated[Any, "static"]
# An operand that arrives as the value that it is.
AsIs: TypeAlias = Annotated[Any, "as is"]
# An attribute that names an element type.
TypeNumber: TypeAlias = Annotated[int, "type"]

Function = TypeVar("Function", bound=Callable[..., Any])


class Call(NamedTuple):
    """What a function gets in a parameter named `call`."""

    node: Node
    training: bool
    run: Callable[[Body, Sequence[Value]], list[Value]]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    most_outputs: int | None
    also_static: tuple[int, ...]  # the places of other operands, whose numbers it reads itself

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def takes_call(self) -> bool:
        return "call" in self.signature.parameters

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """The annotation of each."""
        parameters = self.signature.parameters.values()
        return {
            x.name: x.annotation
            for x in parameters
            if x.name != "call" and x.kind is not x.VAR_POSITIONAL
        }

    @functools.cached_property
    def _operands(self) -> list[Any]:
        parameters = self.signature.parameters.values()
        return [x.annotation for x in parameters if x.kind is not x.KEYWORD_ONLY]

    @functools.cached_property
    def number_places(self) -> frozenset[int]:
        return frozenset(at for at, kind in enumerate(self._operands) if kind is Static)

    @functools.cached_property
    def static_places(self) -> frozenset[int]:
        return self.number_places.union(self.also_static)

    def takes_as_is(self, place: int) -> bool:
        return self._operands[min(place, len(self._operands) - 1)] is AsIs


OPERATORS: dict[str, Operator] = {}


def operator(
    *names: str, most_outputs: int | None = None, static: tuple[int, ...] = ()
) -> Callable[[Function], Function]:
    """Enter a function in the table. `most_outputs` is for one that lacks some of ONNX's."""

    def enter(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function, most_outputs, static)))
        return function

    return enter


def enter_all(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        operator(name)(function)


def dtype_numbered(number: int) -> np.dtype[Any]:
    return tensor_type(type_name(number)).numpy


def on_device(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, list):
        raise DTypeError("It takes a tensor, but got a sequence. Check the file.")
    dtype = tensor_type(value.dtype.name).numpy
    # One number becomes part of the kernels that use it, where an array would be loaded.
    return full(value.shape, value.item(), dtype) if value.size == 1 else tensor(value, dtype)


def as_numbers(value: Value) -> Any:
    """A number, or a list of them."""
    try:
        return (value.numpy() if isinstance(value, Tensor) else value).tolist()
    except UsageError:
        raise UsageError(
            "A shape, an axis or a branch depends on the values of the model's inputs or weights, "
            "which a trace cannot know. Call the model itself, outside gl.compile, gl.fit and "
            "gl.predict."
        ) from None


def one(numbers: Any) -> Any:
    """The number in a static operand, which files give with or without an axis of length 1."""
    return np.asarray(numbers).item()
