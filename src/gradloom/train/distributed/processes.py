"""The processes that train one model together. Without mpiexec there is only this one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from gradloom import settings
from gradloom.dtypes import Array
from gradloom.errors import GradloomError

Value = TypeVar("Value")

_FEWEST_ROWS = 2  # BatchNorm cannot learn from one


def is_first_process() -> bool:
    """Whether this process is the one to print and save. Without mpiexec it always is."""
    return not settings.trains_together() or settings.launch().rank == 0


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

    def share(self, total: int) -> Share | None:
        """This process's part of a batch of `total` rows; None if it is alone."""
        if self.count == 1:
            return None
        busy = min(max(total // _FEWEST_ROWS, 1), self.count)
        place = self.rank % busy
        rows = range(total * place // busy, total * (place + 1) // busy)
        return Share(rows, total, is_spare=self.rank >= busy)

    def from_first(self, value: Value) -> Value:
        return value

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def add_up(self, arrays: Iterable[Array]) -> list[Array]:
        """Each array's sum over the processes. It may overwrite them."""
        return list(arrays)

    def fail(self, error: BaseException) -> None:
        """This process cannot go on. It returns only if no other is left waiting for it."""

    def on_first(self, function: Callable[[], Value]) -> Value:
        """Call it in the first process. Its result, or its error, is that of all."""
        outcome: tuple[Value] | GradloomError | None = None
        if self.rank == 0:
            try:
                outcome = (function(),)
            except GradloomError as error:
                outcome = error
        outcome = self.from_first(outcome)
        assert outcome is not None
        if isinstance(outcome, GradloomError):
            raise outcome
        return outcome[0]
