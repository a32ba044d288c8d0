"""Checks of plain arguments. Each returns the value, as a Python number where it is one."""

import math
import numbers
from typing import TypeVar

from gradloom.errors import UsageError

Choice = TypeVar("Choice")


def checked_count(name: str, value: object, lowest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < lowest:
        remedy = " Divide whole numbers with //, not /." if isinstance(value, float) else ""
        raise UsageError(f"{name} is a whole number from {lowest} up, but got {value!r}.{remedy}")
    return int(value)


def checked_number(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        allowed = "from 0 up" if below == math.inf else f"from 0 to below {below}"
        raise UsageError(f"{name} is a number {allowed}, but got {value!r}.")
    return float(value)


def checked_choice(name: str, value: Choice, *choices: object) -> Choice:
    if value not in choices:
        raise UsageError(f"{name} is {' or '.join(map(repr, choices))}, but got {value!r}.")
    return value
