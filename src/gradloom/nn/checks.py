"""Checks of the arguments that layers are built with."""

import math
import numbers

from gradloom.dtypes import INT32_MAX
from gradloom.errors import UsageError


def checked_size(layer: object, name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        remedy = " Divide sizes with //, not /." if isinstance(value, float) else ""
        raise UsageError(
            f"{type(layer).__name__}'s {name} is a whole number from 1 up, but got {value!r}."
            + remedy
        )
    if int(value) > INT32_MAX:
        raise UsageError(f"{type(layer).__name__}'s {name} is at most {INT32_MAX:,}, not {value}.")
    return int(value)


def checked_number(layer: object, name: str, value: object, highest: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= highest or value == math.inf:
        allowed = "from 0 up" if highest == math.inf else f"from 0 to {highest}"
        raise UsageError(
            f"{type(layer).__name__}'s {name} is a number {allowed}, but got {value!r}."
        )
    return float(value)


def check_choice(layer: object, name: str, value: object, *choices: object) -> None:
    if value not in choices:
        allowed = " or ".join(map(repr, choices))
        raise UsageError(f"{type(layer).__name__}'s {name} must be {allowed}, but got {value!r}.")
