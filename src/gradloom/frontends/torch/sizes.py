"""The arithmetic on lengths that a module does in Python, such as `(height + 1) // 2`.

A program has a list of formulas. ["length", 1, 0] is the length of the first axis of the second
input, and ["number", 2] is 2. Any other is a function's name and the places of earlier formulas.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.dtypes import Shape

_LARGEST = 2**128  # so that a stranger's formulas cannot make numbers of any length


def _power(base: Any, exponent: Any) -> Any:
    return base**exponent if abs(exponent) <= 128 else math.pow(base, exponent)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: functools.reduce(lambda a, b: _bounded(a * b), factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": _power,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
    "not": operator.not_,
    "if": lambda condition, a, b: a if condition else b,
    "abs": abs,
    "ceil": math.ceil,
    "float": float,
    "floor": math.floor,
    "int": int,
    "log": math.log,
    "log2": math.log2,
    "max": max,
    "min": min,
    "round": round,
    "sqrt": math.sqrt,
}


def _bounded(number: Any) -> Any:
    if isinstance(number, complex) or (isinstance(number, int) and abs(number) > _LARGEST):
        raise OverflowError
    return number


def evaluate(formulas: Sequence[Sequence[Any]], shapes: Sequence[Shape]) -> list[Any]:
    """The value of each formula for inputs of these shapes, or None where it has none."""
    values: list[Any] = []
    for name, *operands in formulas:
        if name == "length":
            values.append(shapes[operands[0]][operands[1]])
        elif name == "number":
            values.append(operands[0])
        else:
            try:
                values.append(_bounded(FUNCTIONS[name](*(values[at] for at in operands))))
            except (ArithmeticError, TypeError, ValueError):
                values.append(None)
    return values


def in_words(
    formulas: Sequence[Sequence[Any]], at: int, inputs: Sequence[str], depth: int = 5
) -> str:
    """A formula as Python would spell it, given the names of the inputs."""
    name, *operands = formulas[at]
    if name == "length":
        return f"{inputs[operands[0]]}.shape[{operands[1]}]"
    if name == "number":
        return repr(operands[0])
    if not depth or len(operands) > 6:
        return "..."
    parts = [in_words(formulas, operand, inputs, depth - 1) for operand in operands]
    is_infix = not name[0].isalpha() or name in ("and", "or")
    return f"({f' {name} '.join(parts)})" if is_infix else f"{name}({', '.join(parts)})"
