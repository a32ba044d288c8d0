"""Runs a program with our tensor functions, so that our gradient rules and our compiler apply."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from gradloom.dtypes import Array
from gradloom.errors import GradloomError, UsageError, printable
from gradloom.frontends.torch.aten import OPERATORS
from gradloom.frontends.torch.calls import from_nest
from gradloom.frontends.torch.program import Instruction, Nest, Program, references
from gradloom.tensors.context import no_grad
from gradloom.tensors.ops.creation import full, tensor, zeros_like
from gradloom.tensors.record import as_tensor, with_gradient
from gradloom.tensors.state import State
from gradloom.tensors.tensor import Link, Tensor

_BATCH_NORM_TRAINING = 5  # the place of that argument


class Run:
    """One call of a program."""

    def __init__(
        self,
        program: Program,
        sizes: Sequence[Any],
        states: Mapping[str, State],
        constants: Mapping[str, Array],
        frozen: Collection[str],
    ) -> None:
        """`frozen` names the modules that keep their running statistics in train mode too."""
        self._program, self._sizes, self._frozen = program, sizes, frozen
        self._states, self._arrays = states, constants
        self._constants: dict[str, Tensor] = {}
        self._values: dict[int, Tensor] = {}

    def outputs(self, inputs: Sequence[Tensor]) -> Any:
        self._values = dict(enumerate(inputs))
        return self._block(self._program.instructions, self._program.outputs)

    def _block(self, instructions: Sequence[Instruction], outputs: Nest) -> Any:
        last_uses = {
            number: at
            for at, arguments in enumerate([*(x.arguments for x in instructions), outputs])
            for number in references(arguments, "value")
        }
        for at, instruction in enumerate(instructions):
            self._execute(instruction)
            # Without history, this frees an eager call's memory as it goes.
            for number in references(instruction.arguments, "value"):
                if last_uses[number] == at:
                    self._values.pop(number, None)
        return from_nest(outputs, self._snapshot)

    def _resolve(self, kind: str, key: Any) -> Any:
        if kind == "value":
            return self._values[key]
        if kind == "size":
            return self._sizes[key]
        if kind == "state":
            return self._states[key]
        if key not in self._constants:
            array = self._arrays[key]
            # One number is part of a kernel, and lets the compiler fold what is made from it.
            is_number = array.size == 1 and array.dtype.itemsize != 2
            made = full(array.shape, array.item(), array.dtype) if is_number else None
            self._constants[key] = tensor(array, array.dtype) if made is None else made
        return self._constants[key]

    def _snapshot(self, kind: str, key: Any) -> Any:
        value = self._resolve(kind, key)
        return as_tensor(value) if isinstance(value, State) else value

    def _execute(self, instruction: Instruction) -> None:
        name, place = instruction.operator, self._program.places[instruction.place]
        try:
            with nullcontext() if instruction.has_gradient else no_grad():
                made = self._apply(instruction, place.module in self._frozen)
                results = [made] if isinstance(made, Tensor) else made or []
                for (number, dtype), result in zip(instruction.results, results, strict=True):
                    result = as_tensor(result)
                    is_typed = result._node.dtype.value == dtype
                    self._values[number] = result if is_typed else result.astype(dtype)
        except GradloomError as error:
            error.args = (f"{error} (aten.{name}, {printable(place)})",)
            raise
        except (
            ArithmeticError,
            AssertionError,
            AttributeError,
            LookupError,
            MemoryError,
            RecursionError,
            TypeError,
            ValueError,
        ) as error:
            raise UsageError(
                f"aten.{name}, {printable(place)}, cannot take its arguments: {printable(error)}. "
                "Check that the PyTorch module takes these inputs, or import it again."
            ) from error

    def _apply(self, instruction: Instruction, is_frozen: bool) -> Any:
        name = instruction.operator
        if name == "custom_gradient":
            return self._custom_gradient(instruction)
        arguments = from_nest(instruction.arguments, self._resolve)
        if is_frozen and name == "batch_norm" and arguments[3] is not None:
            arguments[_BATCH_NORM_TRAINING] = False
        if is_frozen and name == "assign":
            return None
        return OPERATORS[name](*arguments)

    def _custom_gradient(self, instruction: Instruction) -> list[Tensor]:
        """The results of a torch.autograd.Function, whose `backward` is a block of the program."""
        *operands, block = instruction.arguments
        results, inputs, used = from_nest(operands, self._snapshot)
        body = self._program.backwards[block]
        saved = dict(zip(references(operands[2], "value"), used, strict=True))

        def link(result: int, source: int) -> Link:
            def rule(gradient: Tensor, _: Tensor) -> Tensor:
                # A backward is linear, so each result's share can be found with zeros for the rest.
                given = [
                    gradient if at == result else zeros_like(x) for at, x in enumerate(results)
                ]
                run = Run(self._program, self._sizes, self._states, self._arrays, self._frozen)
                run._values = saved | dict(zip(body.gradients, given, strict=True))
                share = run._block(body.instructions, body.outputs[source])
                summed: Tensor = OPERATORS["sum_to_size"](share, inputs[source].shape)
                return summed

            return inputs[source], rule

        return [
            with_gradient(result, *(link(at, source) for source in range(len(inputs))))
            for at, result in enumerate(results)
        ]
