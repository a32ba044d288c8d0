"""Recognises functions that libraries spell out in small operators, and records them whole.

Whole, each has a short gradient rule that keeps only its input for the backward pass.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from gradloom.frontends.torch.program import Argument, Instruction

# A pattern is (operator, *arguments), a name that stands for any one argument, or a literal.
Pattern: TypeAlias = Any
Found: TypeAlias = dict[str, Argument]

_CUBIC = ("add.Tensor", "x", ("mul.Tensor", ("pow.Tensor_Scalar", "x", 3), 0.044715), 1)
_TANH = ("tanh", ("mul.Tensor", _CUBIC, math.sqrt(2 / math.pi)))
_MEAN_SQUARE = ("mean.dim", ("pow.Tensor_Scalar", "x", 2), [-1], True, None)

# Each pattern, with the operator and the arguments that replace it.
_IDIOMS: list[tuple[Pattern, str, Callable[[Found], list[Argument]]]] = [
    (
        ("mul.Tensor", ("mul.Tensor", "x", 0.5), ("add.Tensor", _TANH, 1, 1)),
        "gelu",
        lambda found: [found["x"], "tanh"],
    ),
    (
        ("mul.Tensor", "x", ("rsqrt", ("add.Tensor", _MEAN_SQUARE, "eps", 1))),
        "rms_norm_of_rows",
        lambda found: [found["x"], found["eps"]],
    ),
]


def with_idioms_whole(instructions: list[Instruction]) -> list[Instruction]:
    """The instructions that a replaced one used are left for dead code elimination."""
    makers = {number: x for x in instructions for number, _ in x.results}

    def matches(pattern: Pattern, argument: Argument, found: Found) -> bool:
        if isinstance(pattern, str):
            is_state = isinstance(argument, dict) and "state" in argument  # which may be assigned
            is_fit = isinstance(argument, float) if pattern == "eps" else not is_state
            return is_fit and found.setdefault(pattern, argument) == argument
        if not isinstance(pattern, tuple):
            return bool(argument == pattern)
        maker = makers.get(argument.get("value", -1)) if isinstance(argument, dict) else None
        return (
            maker is not None
            and (maker.operator, maker.has_gradient) == (pattern[0], True)
            and all(
                matches(*pair, found) for pair in zip(pattern[1:], maker.arguments, strict=True)
            )
        )

    def replaced(instruction: Instruction) -> Instruction:
        for pattern, operator, arguments in _IDIOMS:
            found: Found = {}
            if instruction.results and matches(
                pattern, {"value": instruction.results[0][0]}, found
            ):
                return instruction._replace(operator=operator, arguments=arguments(found))
        return instruction

    return [replaced(instruction) for instruction in instructions]
