"""Rates that follow a curve.

As in PyTorch, all but LambdaLR work from the rate that they find, so that several schedulers, or
a change by hand, add up.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from gradloom.checks import checked_count, checked_number
from gradloom.errors import UsageError
from gradloom.optim.lr_scheduler.base import LRScheduler
from gradloom.optim.optimizer import Optimizer


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` after every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size = checked_count("step_size", step_size)
        self.gamma = checked_number("gamma", gamma)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return [rate * self.gamma if is_due else rate for rate in self.get_last_lr()]


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each epoch in `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        if not isinstance(milestones, Iterable):
            raise UsageError(f"milestones is a list of epochs, but got {milestones!r}.")
        self.milestones = [checked_count("A milestone", epoch, lowest=0) for epoch in milestones]
        self.gamma = checked_number("gamma", gamma)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        factor = self.gamma ** self.milestones.count(self.last_epoch)
        return [rate * factor for rate in self.get_last_lr()]


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` after every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = checked_number("gamma", gamma)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return [rate * self.gamma if self.last_epoch else rate for rate in self.get_last_lr()]


class CosineAnnealingLR(LRScheduler):
    """Falls along a cosine to `eta_min` at epoch `T_max`, and then rises along it again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max = checked_count("T_max", T_max)
        self.eta_min = checked_number("eta_min", eta_min)
        super().__init__(optimizer)

    def _height(self, epoch: int) -> float:
        return (1 + math.cos(math.pi * epoch / self.T_max)) / 2

    def get_lr(self) -> list[float]:
        rates = self.get_last_lr()
        if self.last_epoch == 0:
            return rates
        height, before = self._height(self.last_epoch), self.last_epoch - 1
        if before % (2 * self.T_max) == self.T_max:  # at the bottom, where nothing is left to scale
            pairs = zip(rates, self.base_lrs, strict=True)
            return [rate + (base - self.eta_min) * height for rate, base in pairs]
        factor = height / self._height(before)
        return [self.eta_min + (rate - self.eta_min) * factor for rate in rates]


class LinearLR(LRScheduler):
    """A warm-up: a factor on the rate goes in a line from `start_factor` to `end_factor`."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self.start_factor = checked_number("start_factor", start_factor)
        self.end_factor = checked_number("end_factor", end_factor)
        self.total_iters = checked_count("total_iters", total_iters)
        if start_factor == 0:
            raise UsageError("A start_factor of 0 would keep the rate at 0. Use one such as 0.01.")
        super().__init__(optimizer)

    def _factor(self, epoch: int) -> float:
        progress = epoch / self.total_iters
        return self.start_factor * (1 - progress) + self.end_factor * progress

    def get_lr(self) -> list[float]:
        epoch = self.last_epoch
        if epoch > self.total_iters:
            return self.get_last_lr()
        change = self._factor(epoch) / (self._factor(epoch - 1) if epoch else 1)
        return [rate * change for rate in self.get_last_lr()]


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(epoch)`, for any Python function, or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
    ) -> None:
        functions = lr_lambda if isinstance(lr_lambda, list | tuple) else [lr_lambda]
        if not all(map(callable, functions)):
            raise UsageError(
                "lr_lambda is a function from the epoch to a factor, such as "
                f"lambda epoch: 0.95**epoch, but got {lr_lambda!r}."
            )
        self._functions = lr_lambda if callable(lr_lambda) else list(lr_lambda)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        functions: list[Callable[[int], float]] = self._for_each_group("lr_lambda", self._functions)
        pairs = zip(self.base_lrs, functions, strict=True)
        return [base * function(self.last_epoch) for base, function in pairs]
