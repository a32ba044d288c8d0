"""What a user may say about any run, in place of the recipe's own choice."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass

from gradloom.checks import checked_count
from gradloom.errors import UsageError


@dataclass(frozen=True)
class Overrides:
    """None leaves a choice to the recipe."""

    epochs: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    lr: float | None = None  # the highest of the schedule
    precision: str | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "batch_size"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, checked_count(name, getattr(self, name)))
        if self.epochs and self.steps:
            raise UsageError(
                f"Got both epochs={self.epochs} and steps={self.steps}. Leave one out."
            )
        if self.lr is not None:
            if not (isinstance(self.lr, numbers.Real) and 0 < float(self.lr) < math.inf):
                raise UsageError(f"lr is a number above 0, such as 0.003, but got {self.lr!r}.")
            object.__setattr__(self, "lr", float(self.lr))

    @property
    def has_length(self) -> bool:
        return bool(self.epochs or self.steps)

    def length(self, steps_in_epoch: int, default: int) -> int:
        """How many steps to train for."""
        return self.epochs * steps_in_epoch if self.epochs else self.steps or default


def flag_name(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def refuse(options: Mapping[str, object], reason: str) -> None:
    """Raise for the first of `options` that was given, since it would have no effect."""
    for name, value in options.items():
        if value is not None:
            raise UsageError(f"{flag_name(name)} {reason}. Leave it out.")
