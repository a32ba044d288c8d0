"""A rate that falls when a measured value stops improving."""

import math
from collections.abc import Sequence
from typing import SupportsFloat

from gradloom.checks import checked_choice, checked_count, checked_number
from gradloom.errors import UsageError
from gradloom.optim.lr_scheduler.base import LRScheduler
from gradloom.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` after more than `patience` epochs without a new best."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        self.mode = checked_choice("mode", mode, "min", "max")
        self.factor = checked_number("factor", factor, below=1)
        self.patience = checked_count("patience", patience, lowest=0)
        self.threshold = checked_number("threshold", threshold)
        self.threshold_mode = checked_choice("threshold_mode", threshold_mode, "rel", "abs")
        self.cooldown = checked_count("cooldown", cooldown, lowest=0)
        self.min_lr = (
            [checked_number("min_lr", floor) for floor in min_lr]
            if isinstance(min_lr, list | tuple)
            else checked_number("min_lr", min_lr)
        )
        self.eps = checked_number("eps", eps)
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        super().__init__(optimizer)

    def step(self, metrics: SupportsFloat | None = None) -> None:
        """Go on to the next epoch, given the value that this one reached."""
        if metrics is None:
            raise UsageError("ReduceLROnPlateau needs the value to watch: call step(loss).")
        self._check_groups()
        value = float(metrics)
        if self._is_better(value):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        super().step()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def _is_better(self, value: float) -> bool:
        sign = 1 if self.mode == "max" else -1
        if self.threshold_mode == "rel":
            return sign * value > sign * self.best * (1 + sign * self.threshold)
        return sign * value > sign * self.best + self.threshold

    def get_lr(self) -> list[float]:
        rates = self.get_last_lr()
        floors: list[float] = self._for_each_group("min_lr", self.min_lr)
        if self.num_bad_epochs <= self.patience:
            return rates
        lowered = [max(rate * self.factor, low) for rate, low in zip(rates, floors, strict=True)]
        pairs = zip(rates, lowered, strict=True)
        return [new if old - new > self.eps else old for old, new in pairs]
