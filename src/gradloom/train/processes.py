"""The processes that train one model together. Without mpiexec there is only this one."""

from dataclasses import dataclass
from typing import TypeVar

from gradloom.dtypes import Array

Value = TypeVar("Value")


@dataclass(frozen=True)
class Share:
    """One process's part of a batch."""

    rows: range
    total: int
    is_spare: bool  # there were too few rows, so it repeats another's, and they count for nothing


class Processes:
    """One process alone. With several, all must make the same calls in the same order."""

    rank = 0
    count = 1

    def share(self, rows: int) -> Share | None:
        """None for the whole batch."""
        return None

    def from_first(self, value: Value) -> Value:
        return value

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def add_up(self, values: Array) -> Array:
        return values
