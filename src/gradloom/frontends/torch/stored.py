"""An imported model as the JSON of a model file, and the checks of a stranger's.

A program can only name operators of the table, each of which computes on tensors, and it has no
loop. So a file runs no code of its own, and opening one takes time in proportion to its size.
"""

import reprlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from gradloom.dtypes import Array, Shape
from gradloom.errors import DataError
from gradloom.frontends.imported import decode_array, decode_dtype, decode_shape, encode_array
from gradloom.frontends.torch.aten import OPERATORS
from gradloom.frontends.torch.program import Backward, Instruction, Place, Program, references
from gradloom.frontends.torch.sizes import FUNCTIONS

MOST_INSTRUCTIONS = 500_000  # with the formulas, in all of a model's programs
DEEPEST_NEST = 16
LONGEST_NAME = 500


class Outline(NamedTuple):
    """What an imported model is, apart from its programs and its weights."""

    modules: list[tuple[str, str]]  # the dotted name and the class of each, parents first
    states: list[tuple[str, bool, str, Shape]]  # name, whether it is a parameter, type and shape
    not_persistent: list[str]  # the buffers that a state dict leaves out
    arguments: list[str]  # the names of those that `forward` takes by position
    train_modes: str  # the modes after `train()`, as in a program
    example: list[tuple[str, str, Shape]]  # the name, type and shape of its arguments' tensors


def to_json(
    outline: Outline, programs: Sequence[Program], constants: Mapping[str, Array]
) -> dict[str, Any]:
    """Its tuples become lists when it is written."""
    used = {key for program in programs for key in references(_nests(program), "constant")}
    return {
        **outline._asdict(),
        "programs": [program._asdict() for program in programs],
        "constants": {key: encode_array(constants[key]) for key in sorted(used)},
    }


def _nests(program: Program) -> list[Any]:
    blocks: list[Program | Backward] = [program, *program.backwards]
    return [[block.outputs, *(x.arguments for x in block.instructions)] for block in blocks]


def from_json(graph: dict[str, Any]) -> tuple[Outline, list[Program], dict[str, Array]]:
    try:
        fields = dict(graph)
        encoded, listed = fields.pop("constants"), fields.pop("programs")
        outline = _checked_outline(Outline(**fields))
        constants = {key: decode_array(array) for key, array in encoded.items()}
        programs = [Program(**program) for program in listed]
        blocks = [x.instructions for x in programs] + [b[1] for x in programs for b in x.backwards]
        if (count := sum(map(len, blocks + [x.sizes for x in programs]))) > MOST_INSTRUCTIONS:
            raise DataError(
                f"its graph has {count:,} instructions, and the limit is {MOST_INSTRUCTIONS:,}"
            )
        states = {name for name, *_ in outline.states}
        checked = [_Checker(x, states, constants).program(len(outline.modules)) for x in programs]
    except DataError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise DataError("its graph has missing or unknown fields") from None
    return outline, checked, constants


def _require(holds: object, what: str, value: object) -> None:
    if not holds:
        raise DataError(f"its graph has {reprlib.repr(value)} for {what}")


def _name(value: Any) -> str:
    _require(isinstance(value, str) and len(value) <= LONGEST_NAME, "a name", value)
    return str(value)


def _modes(value: Any, count: int) -> str:
    _require(
        isinstance(value, str) and len(value) == count and not value.strip("01"), "modes", value
    )
    return str(value)


def _is_below(value: object, limit: int) -> bool:
    return type(value) is int and 0 <= value < limit


def _checked_outline(outline: Outline) -> Outline:
    modules = [(_name(path), _name(kind)) for path, kind in outline.modules]
    paths = [path for path, _ in modules]
    _require(paths[:1] == [""] and all(paths[1:]), "the names of its modules", paths)
    _require(all(kind.isprintable() for _, kind in modules), "its modules", modules)
    states = [
        (_name(name), bool(is_parameter), decode_dtype(dtype).value, decode_shape(shape))
        for name, is_parameter, dtype, shape in outline.states
    ]
    names = [[_name(x) for x in names] for names in (outline.not_persistent, outline.arguments)]
    modes = _modes(outline.train_modes, len(modules))
    example = [
        (_name(name), decode_dtype(dtype).value, decode_shape(shape))
        for name, dtype, shape in outline.example
    ]
    return Outline(modules, states, names[0], names[1], modes, example)


class _Checker:
    """Makes sure that whatever a program refers to exists by the time that it is used."""

    def __init__(self, given: Program, states: Collection[str], constants: Collection[str]) -> None:
        self._given = given
        self._values = set(range(len(given.types)))
        self._known: dict[str, Collection[Any]] = {
            "value": self._values,
            "size": range(len(given.sizes)),
            "state": states,
            "constant": constants,
            "float": ("inf", "-inf", "nan"),
        }

    def program(self, modules: int) -> Program:
        given = self._given
        types = [(decode_dtype(dtype).value, rank) for dtype, rank in given.types]
        self._nest(given.inputs)
        numbers = list(references(given.inputs, "value"))
        is_plain = not any(any(True for _ in references(given.inputs, kind)) for kind in _NO_INPUTS)
        is_dict = list(given.inputs) == ["dict"]
        _require(is_dict and is_plain and numbers == sorted(self._values), "inputs", given.inputs)
        for at, formula in enumerate(given.sizes):
            _require(_is_formula(formula, at, types), "a size", formula)
        _require(all(_is_below(x, len(given.sizes)) for x in given.guards), "guards", given.guards)
        instructions = [self._instruction(*x) for x in given.instructions]
        self._nest(given.outputs)
        return given._replace(
            modes=_modes(given.modes, modules),
            types=types,
            instructions=instructions,
            places=[Place(_name(module), _name(line)) for module, line in given.places],
            backwards=[self._backward(*x) for x in given.backwards],
        )

    def _backward(self, gradients: Any, instructions: Any, outputs: Any) -> Backward:
        self._values.update(gradients)
        checked = [self._instruction(*x) for x in instructions]
        _require(all(x.operator in OPERATORS for x in checked), "a backward pass", instructions)
        self._nest(outputs)
        return Backward(list(gradients), checked, list(outputs))

    def _instruction(
        self, operator: Any, arguments: Any, results: Any, place: Any, has_gradient: Any
    ) -> Instruction:
        if operator not in OPERATORS and operator != "custom_gradient":
            raise DataError(f"its graph has the unknown operator {reprlib.repr(operator)}")
        _require(isinstance(arguments, list), "arguments", arguments)
        _require(_is_below(place, len(self._given.places)), "a place", place)
        self._nest(arguments)
        typed = [(number, decode_dtype(dtype).value) for number, dtype in results]
        for number, _ in typed:
            _require(type(number) is int and number not in self._values, "a new value", number)
            self._values.add(number)
        return Instruction(operator, arguments, typed, place, bool(has_gradient))

    def _nest(self, nest: Any, depth: int = 0) -> None:
        _require(depth <= 3 * DEEPEST_NEST, "an argument", "lists that are nested too deeply")
        if isinstance(nest, list):
            for item in nest:
                self._nest(item, depth + 1)
        elif isinstance(nest, dict):
            ((kind, content),) = nest.items()
            if kind in ("dict", "fields"):
                is_keyed = all(isinstance(key, str | int) for key, _ in content)
                _require(is_keyed and all(isinstance(x, list) for x in content), "a dict", nest)
            if kind in ("tuple", "dict", "fields"):
                _require(isinstance(content, list), "a container", nest)
                self._nest(content, depth + 1)
            else:
                _require(
                    type(content) in (int, str) and content in self._known[kind],
                    "a reference",
                    nest,
                )
        else:
            _require(not isinstance(nest, int) or abs(nest) <= 2**64, "a number", "a longer one")


_NO_INPUTS = ("size", "state", "constant")


def _is_formula(formula: Any, at: int, types: Sequence[tuple[str, int]]) -> bool:
    match formula:
        case ["length", tensor, axis]:
            return _is_below(tensor, len(types)) and _is_below(axis, types[tensor][1])
        case ["number", int() | float() as number]:
            return abs(number) < 2**128
        case [str(name), *operands]:
            return name in FUNCTIONS and all(_is_below(operand, at) for operand in operands)
    return False
