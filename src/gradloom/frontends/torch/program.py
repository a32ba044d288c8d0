"""A traced call of a PyTorch module, as plain data.

An *argument* of an instruction is a JSON scalar, a list of arguments, or one of these:

    {"value": 3}        the tensor with that number: an input, or an earlier instruction's result
    {"size": 3}         the entry with that number in the program's `sizes`
    {"state": "a.b"}    the parameter or buffer with that name, as it is at that moment
    {"constant": "9f"}  the model's constant with that key
    {"float": "-inf"}   a number that JSON lacks

A *nest* is an argument, or {"tuple": [nests]}, or {"dict": [[key, nest], ...]}, or a named
tuple, which is spelled as a dict is, with "fields".

Model files keep programs for ever, so no operator may change the meaning of its arguments.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

Argument: TypeAlias = Any
Nest: TypeAlias = Any


class Instruction(NamedTuple):
    operator: str  # a name in the table of `aten/`
    arguments: list[Argument]
    results: list[tuple[int, str]]  # the number and the type of each tensor that it gives
    place: int  # in the program's `places`
    has_gradient: bool  # False under torch.no_grad()


class Place(NamedTuple):
    """Where in the user's code an instruction comes from."""

    module: str  # the dotted name, which is empty for the model itself
    line: str  # as in "model.py:12"

    def __str__(self) -> str:
        return f"in {self.module or 'the model itself'}, at {self.line}"


class Backward(NamedTuple):
    """The `backward` of a torch.autograd.Function. It may use values of the forward pass."""

    gradients: list[int]  # the numbers of the values that it is given
    instructions: list[Instruction]
    outputs: list[Argument]  # a gradient for each input that has one


class Program(NamedTuple):
    """It serves the calls that have its `modes` and `inputs`, and whose sizes meet its `guards`."""

    modes: str  # for each module in order, "1" in train mode and "0" in eval mode
    inputs: Nest  # a dict of the arguments; its tensors are the first values
    types: list[tuple[str, int]]  # of each of those tensors, with its number of axes
    sizes: list[list[Any]]  # formulas of the inputs' lengths: see sizes.py
    guards: list[int]  # the entries of `sizes` that must be true
    instructions: list[Instruction]
    outputs: Nest
    places: list[Place]
    backwards: list[Backward]


def references(nest: Nest, kind: str) -> Iterator[Any]:
    """What each {kind: ...} in `nest` refers to."""
    if isinstance(nest, dict):
        if kind in nest:
            yield nest[kind]
        else:
            yield from references(next(iter(nest.values())), kind)
    elif isinstance(nest, list):
        for item in nest:
            yield from references(item, kind)


def without_dead_code(instructions: list[Instruction], outputs: Nest) -> list[Instruction]:
    """Those that the outputs need, and those that may assign to state."""
    needed = set(references(outputs, "value"))
    kept = []
    for instruction in reversed(instructions):
        is_needed = any(number in needed for number, _ in instruction.results)
        if is_needed or instruction.operator in ASSIGNING:
            needed.update(references(instruction.arguments, "value"))
            kept.append(instruction)
    return kept[::-1]


# The operators that may assign to a parameter or a buffer.
ASSIGNING = frozenset({"assign", "batch_norm", "instance_norm"})
