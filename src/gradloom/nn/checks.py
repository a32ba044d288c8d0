"""Checks of the arguments that layers are built with, and of the inputs that they get."""

import math
import numbers

from gradloom.checks import checked_count
from gradloom.dtypes import INT32_MAX
from gradloom.errors import ShapeError, UsageError
from gradloom.nn.functional.windows import ADD_AN_AXIS, describe_input
from gradloom.tensors.record import TensorLike, as_tensor
from gradloom.tensors.tensor import Tensor


def checked_size(layer: object, name: str, value: object) -> int:
    size = checked_count(f"{type(layer).__name__}'s {name}", value)
    if size > INT32_MAX:
        raise UsageError(f"{type(layer).__name__}'s {name} is at most {INT32_MAX:,}, not {value}.")
    return size


def checked_number(
    layer: object, name: str, value: object, highest: float = math.inf, lowest: float = 0
) -> float:
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not math.isfinite(number) or not lowest <= number <= highest:
        upper = "up" if highest == math.inf else f"to {highest}"
        allowed = "a finite number" if lowest == -math.inf else f"a number from {lowest} {upper}"
        raise UsageError(f"{type(layer).__name__}'s {name} is {allowed}, but got {value!r}.")
    return number


def check_choice(layer: object, name: str, value: object, *choices: object) -> None:
    if value not in choices:
        allowed = " or ".join(map(repr, choices))
        raise UsageError(f"{type(layer).__name__}'s {name} must be {allowed}, but got {value!r}.")


def checked_channels(
    layer: object, input: TensorLike, rank: int, channels: int, other_arguments: str = ""
) -> Tensor:
    """`input`, if it has a batch axis, `rank` more, and then `channels`."""
    x, name = as_tensor(input), type(layer).__name__
    if x.ndim == rank + 2 and x.shape[-1] == channels:
        return x
    if x.ndim != rank + 2:
        remedy = ADD_AN_AXIS if x.ndim < rank + 2 else "Reshape it."
    elif x.shape[1] == channels:
        remedy = f"Channels come last: convert with x.transpose{(0, *range(2, rank + 2), 1)}."
    else:
        remedy = f"Use nn.{name}({x.shape[-1]}{other_arguments})."
    raise ShapeError(
        f"{name} expects {describe_input(rank, channels)}, but got shape {x.shape}. {remedy}"
    )
