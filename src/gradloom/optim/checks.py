"""Checks of the numbers that optimizers and schedules take."""

import math
import numbers

from gradloom.errors import UsageError


def checked_number(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        allowed = "from 0 up" if below == math.inf else f"from 0 to below {below}"
        raise UsageError(f"{name} is a number {allowed}, but got {value!r}.")
    return float(value)


def checked_count(name: str, value: object, lowest: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < lowest:
        raise UsageError(f"{name} is a whole number from {lowest} up, but got {value!r}.")
    return int(value)
