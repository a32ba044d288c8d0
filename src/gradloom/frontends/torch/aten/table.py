"""The one table from ATen operators to our functions.

A key is an overload's name, such as "add.Tensor", or "relu" for a default one. Its function takes
every argument of the schema (`torch.ops.aten.add.Tensor._schema`) by position, with the defaults
filled in, except those that say where a tensor is stored, such as `device` and `generator`. A
dtype arrives as our name for it, and a length as an integer.

It returns a tensor, or a sequence with one for each result, and the interpreter casts those to the
types that PyTorch gives. In-place and `out=` operators need no entry, and nor does one that PyTorch
can decompose into those that are here.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from gradloom.errors import UsageError
from gradloom.tensors.ops.shapes import moveaxis
from gradloom.tensors.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Number: TypeAlias = bool | int | float
Operand: TypeAlias = Tensor | Number
Ints: TypeAlias = Sequence[int]

OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(names: str) -> Callable[[Function], Function]:
    """Enters a function under each of the names, which spaces separate."""

    def enter(function: Function) -> Function:
        for name in names.split():
            assert name not in OPERATORS, name
            OPERATORS[name] = function
        return function

    return enter


def operators(functions: dict[str, Callable[..., Any]]) -> None:
    for names, function in functions.items():
        operator(names)(function)


def unsupported(what: str) -> UsageError:
    return UsageError(f"gradloom cannot import {what}. Write that step in another way.")


def axis_of(x: Tensor, dim: int) -> int:
    """`dim`, counted from the start. PyTorch lets a tensor with no axes have the axis 0 or -1."""
    return dim % max(x.ndim, 1)


def axes_of(x: Tensor, dims: int | Ints | None) -> tuple[int, ...]:
    """The axes of a reduction, where None and an empty list both mean all."""
    listed = [dims] if isinstance(dims, int) else dims
    return tuple(axis_of(x, dim) for dim in listed) if listed and x.ndim else tuple(range(x.ndim))


def channels_last(x: Tensor) -> Tensor:
    """[batch, channels, ...] in our layout. The compiler cancels this against `channels_first`."""
    return moveaxis(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return moveaxis(x, -1, 1)
