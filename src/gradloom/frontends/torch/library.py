"""A model's programs, and the choice of the one that serves a call.

A trace follows one path through the module's Python, and its guards say for which sizes that path
is the right one. While the PyTorch module is at hand, any other call is traced when it first comes.
A model from a file has only the programs that were saved.
"""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

from gradloom.dtypes import Array
from gradloom.errors import GradloomError, ShapeError, UsageError, printable
from gradloom.frontends.torch import calls, sizes
from gradloom.frontends.torch.calls import Call
from gradloom.frontends.torch.program import Nest, Program


class Tracer(Protocol):
    train_modes: str  # the modes after `train()`

    def trace(self, call: Call, constants: dict[str, Array], *, is_general: bool) -> Program:
        """It adds the program's constants to the dict.

        Pictures' heights and widths are free only with `is_general`, since that takes longer.
        """


_REMEDY = (
    "A file holds the calls that were made before it was saved. Import the PyTorch module again, "
    "call the model once in this way, and then save it."
)


class Library:
    def __init__(
        self, programs: list[Program], constants: dict[str, Array], tracer: Tracer | None = None
    ) -> None:
        self.programs, self.constants, self._tracer = programs, constants, tracer
        self._examples: list[Call] = []  # the first call with each set of arguments
        self._hasty: list[tuple[Call, Program]] = []  # those that are fixed to one size of picture
        self._is_for_file = False

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It holds no weights, so copies of a model can share it.

    def __reduce__(self) -> tuple[Any, ...]:
        self.complete()
        return Library, (self.programs, self.constants)

    def _alike(self, call: Call) -> Iterator[Program]:
        """The programs for these arguments, in any mode and for any sizes."""
        for program in self.programs:
            # By their text, because 1, 1.0 and True are equal but are different arguments.
            if program.types == call.types and repr(program.inputs) == repr(call.inputs):
                yield program

    def program_for(self, call: Call) -> tuple[Program, list[Any]]:
        """The program, and the values of its sizes."""
        for program in self._alike(call):
            if program.modes == call.modes:
                values = sizes.evaluate(program.sizes, call.shapes)
                if all(values[guard] for guard in program.guards):
                    return program, values
        if self._tracer is None:
            raise self._refusal(call)
        program = self._tracer.trace(call, self.constants, is_general=self._is_for_file)
        if not self._is_for_file and any(len(shape) > 3 for shape in call.shapes):
            self._hasty.append((call, program))
        if not any(self._alike(call)) and call not in self._examples:
            self._examples.append(call)
        self.programs.append(program)
        return program, sizes.evaluate(program.sizes, call.shapes)

    def complete(self) -> None:
        """Trace what a file is likely to meet: both modes, other lengths, and fewer arguments."""
        if self._tracer is None:
            return
        self._is_for_file, hasty = True, self._hasty
        self.programs[:] = [x for x in self.programs if not any(x is old for _, old in hasty)]
        while hasty:
            self.program_for(hasty.pop(0)[0])
        train_modes = self._tracer.train_modes
        evaluating = "0" * len(train_modes)
        while self._examples:
            example = self._examples.pop()
            for modes in dict.fromkeys([evaluating, train_modes]):
                call = example._replace(modes=modes)
                try:
                    self.program_for(call)
                except GradloomError as error:
                    warnings.warn(f"The file will not run in {_mode(call)}. {error}", stacklevel=2)
                    continue
                self._add_neighbours(call)
            for shorter in _with_fewer_arguments(example._replace(modes=evaluating)):
                if self._serves(shorter):
                    self._add_neighbours(shorter)
                    self._examples = [x for x in self._examples if x.inputs != shorter.inputs]
            self._warn_of_fixed_batch(example)

    def _serves(self, call: Call) -> bool:
        """The module need not take a call that we have made up."""
        with contextlib.suppress(GradloomError):
            return bool(self.program_for(call))
        return False

    def _add_neighbours(self, call: Call) -> None:
        """The call with other lengths on its first two axes, where code often branches at 1."""
        first = next((shape for shape in call.shapes if shape), ())
        choices = [dict.fromkeys((length, 1, max(length, 3))) for length in first[:2]]
        for lengths in itertools.product(*choices):
            self._serves(_resized(call, lengths))

    def _warn_of_fixed_batch(self, call: Call) -> None:
        known = len(self.programs)
        first = next((shape for shape in call.shapes if shape), None)
        if first and self._serves(_resized(call, [first[0] + 4])) and len(self.programs) > known:
            warnings.warn(
                "The file will take only the batch sizes that the model has met, and 1, because "
                "the module's Python depends on that size, as in range(len(x)).",
                stacklevel=2,
            )

    def _refusal(self, call: Call) -> GradloomError:
        alike = list(self._alike(call))
        if not alike:
            saved = dict.fromkeys(calls.signature(x.inputs, x.types) for x in self.programs)
            return UsageError(
                f"This model takes ({printable(') or ('.join(saved), 1000)}), but got "
                f"({calls.signature(call.inputs, call.types)}). {_REMEDY}"
            )
        program = next((x for x in alike if x.modes == call.modes), None)
        if program is None:
            return UsageError(f"This model was not saved in {_mode(call)}. {_REMEDY}")
        values, names = sizes.evaluate(program.sizes, call.shapes), calls.input_names(call.inputs)
        broken = next(guard for guard in program.guards if not values[guard])
        shapes = ", ".join(f"{name} {x}" for name, x in zip(names, call.shapes, strict=True))
        return ShapeError(
            f"This model needs {printable(sizes.in_words(program.sizes, broken, names))}, but got "
            f"the shapes {shapes}. {_REMEDY}"
        )


def _mode(call: Call) -> str:
    if "1" not in call.modes:
        return "eval mode"
    return "train mode" + (" with these parts in eval mode" if "0" in call.modes else "")


def _resized(call: Call, lengths: Sequence[int]) -> Call:
    """Gives the first input these leading lengths, and so every input that has the same ones."""
    first = next((shape for shape in call.shapes if shape), ())
    shapes = [
        tuple(
            lengths[axis] if axis < len(lengths) and length == first[axis] else length
            for axis, length in enumerate(shape)
        )
        for shape in call.shapes
    ]
    return call._replace(shapes=shapes)


def _with_fewer_arguments(call: Call) -> Iterator[Call]:
    """Without the labels, and then also without any one other tensor, or without all but one."""
    given = calls.from_nest(call.inputs, lambda _, number: _Input(number))
    tensors = {name for name, value in given.items() if isinstance(value, _Input)}
    others = sorted(tensors - {"labels"})
    omissions = [set(), *({name} for name in others), *(set(others) - {x} for x in others)]
    for omitted in dict.fromkeys(frozenset({"labels", *x} & tensors) for x in omissions):
        if not omitted or omitted == tensors:
            continue
        kept: list[int] = []

        def leaf(value: _Input, kept: list[int] = kept) -> Nest:
            kept.append(value.number)
            return {"value": len(kept) - 1}

        inputs = calls.as_nest({k: x for k, x in given.items() if k not in omitted}, leaf)
        yield Call(
            call.modes, inputs, [call.types[n] for n in kept], [call.shapes[n] for n in kept]
        )


@dataclasses.dataclass
class _Input:
    number: int
