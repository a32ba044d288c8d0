"""The one-cycle policy: the rate rises and then falls, while the momentum does the opposite."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from gradloom.checks import checked_choice, checked_count, checked_number
from gradloom.errors import UsageError
from gradloom.optim.lr_scheduler.base import LRScheduler
from gradloom.optim.optimizer import Optimizer
from gradloom.tensors.ops.arithmetic import clip, where
from gradloom.tensors.ops.maths import cos
from gradloom.tensors.tensor import Tensor


class OneCycleLR(LRScheduler):
    """Rises to `max_lr` and falls far below the start, over `total_steps` calls of `step()`.

    Call that after every update. Among the callbacks of `gl.fit` it follows the updates by itself.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | list[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | list[float] = 0.85,
        max_momentum: float | list[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
    ) -> None:
        self._take(optimizer)
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise UsageError("OneCycleLR needs total_steps, or epochs and steps_per_epoch.")
            total_steps = checked_count("epochs", epochs) * steps_per_epoch
        self.total_steps = checked_count("total_steps", total_steps)
        self.anneal_strategy = checked_choice("anneal_strategy", anneal_strategy, "cos", "linear")
        if checked_number("pct_start", pct_start) > 1 or not min(div_factor, final_div_factor) > 0:
            raise UsageError(
                "OneCycleLR's pct_start is a share from 0 to 1, and its divisors are above 0, but "
                f"got {pct_start}, {div_factor} and {final_div_factor}."
            )
        rise = pct_start * self.total_steps - 1
        # The steps at which the phases meet, and for each group the values at those steps.
        self.corners = [0, rise, *[2 * rise] * three_phase, self.total_steps - 1]
        self.rates, self.momenta = [], []
        for peak in self._for_each_group("max_lr", max_lr):
            start = checked_number("max_lr", peak) / div_factor
            self.rates.append([start, peak, *[start] * three_phase, start / final_div_factor])
        if cycle_momentum:
            if not all({"momentum", "betas"} & set(group) for group in optimizer.param_groups):
                raise UsageError(
                    f"{type(optimizer).__name__} has no momentum for OneCycleLR to cycle. "
                    "Pass cycle_momentum=False."
                )
            lows = self._for_each_group("base_momentum", base_momentum)
            for low, high in zip(
                lows, self._for_each_group("max_momentum", max_momentum), strict=True
            ):
                low, high = (checked_number("A momentum", x, below=1) for x in (low, high))
                self.momenta.append([high, low, *[high] * three_phase, high])
        # While it follows the updates: the optimizer's count of them at the cycle's start.
        self.first_update: int | None = None
        for group, rates in zip(optimizer.param_groups, self.rates, strict=True):
            group.initial_lr = rates[0]
        super().__init__(optimizer)

    def _value(self, values: Sequence[float], step: Any) -> Any:
        """The curve through `values`, at a Python number or at a tensor."""
        is_tensor = isinstance(step, Tensor)
        result: Any = values[-1]
        for phase in reversed(range(len(values) - 1)):
            first, last = self.corners[phase : phase + 2]
            share = (step - first) / (last - first) if last > first else 0 * step + 1.0
            share = clip(share, 0, 1) if is_tensor else min(max(share, 0), 1)
            left = 1 - share
            if self.anneal_strategy == "cos":
                left = (cos if is_tensor else math.cos)(math.pi / 2 * share) ** 2
            own = values[phase + 1] + (values[phase] - values[phase + 1]) * left
            result = (
                where(step <= last, own, result) if is_tensor else own if step <= last else result
            )
        return result

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise UsageError(
                f"OneCycleLR was stepped {self.last_epoch} times, but its cycle has "
                f"{self.total_steps} steps. Give it the total number of updates."
            )
        if len(self.optimizer.param_groups) != len(self.rates):
            raise UsageError("OneCycleLR has no max_lr for a group that was added. Build it again.")
        return [self._value(rates, self.last_epoch) for rates in self.rates]

    def _set_rates(self, rates: Sequence[float]) -> None:
        super()._set_rates(rates)
        for group, momenta in zip(self.optimizer.param_groups, self.momenta, strict=False):
            group.set_momentum(self._value(momenta, self.last_epoch))

    # No Python runs between the steps of `gl.fit`, so there the device computes the curves.

    def _follow_updates(self, first_update: int) -> None:
        def curve(values: Sequence[float], updates: Tensor) -> Any:
            return self._value(values, updates - first_update)

        self.first_update = first_update
        for number, group in enumerate(self.optimizer.param_groups):
            group["lr"] = functools.partial(curve, self.rates[number])
            if self.momenta:
                group.set_momentum(functools.partial(curve, self.momenta[number]))

    def start_following(self) -> None:
        """From now on, each of the optimizer's updates is a step."""
        self._follow_updates(int(self.optimizer._steps_taken) - self.last_epoch)

    def stop_following(self) -> None:
        if self.first_update is not None:
            taken = int(self.optimizer._steps_taken) - self.first_update
            self.first_update, self.last_epoch = None, min(taken, self.total_steps)
            self._set_rates(self.get_lr())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.first_update is not None:
            self._follow_updates(self.first_update)
