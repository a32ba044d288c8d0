"""One scheduler after another."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from gradloom.checks import checked_count
from gradloom.errors import UsageError
from gradloom.optim.lr_scheduler.base import LRScheduler
from gradloom.optim.lr_scheduler.plateau import ReduceLROnPlateau
from gradloom.optim.optimizer import Optimizer


class SequentialLR(LRScheduler):
    """At each epoch in `milestones` the next scheduler takes over, from the initial rates."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._schedulers = list(schedulers)
        self.milestones = [checked_count("A milestone", epoch, lowest=0) for epoch in milestones]
        for scheduler in self._schedulers:
            if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
                raise UsageError(
                    f"SequentialLR takes schedulers of its own optimizer, but got {scheduler!r}."
                )
            if isinstance(scheduler, ReduceLROnPlateau):
                raise UsageError(
                    "SequentialLR has no value to give ReduceLROnPlateau. Step that one beside it."
                )
        is_rising = all(a < b for a, b in itertools.pairwise(self.milestones))
        if not is_rising or len(self.milestones) != len(self._schedulers) - 1:
            raise UsageError(
                "SequentialLR needs rising milestones, one fewer than its schedulers, but got "
                f"{self.milestones} for {len(self._schedulers)}."
            )
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        current = self._schedulers[bisect.bisect_right(self.milestones, self.last_epoch)]
        if self.last_epoch in (0, *self.milestones):
            self._set_rates(self.base_lrs)
            current._check_groups()
            current._start()
        else:
            current.step()
        return self.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        return {**super().state_dict(), "schedulers": states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for scheduler, state in zip(self._schedulers, state_dict["schedulers"], strict=True):
            scheduler.load_state_dict(state)

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        states = state_dict["schedulers"]
        if len(states) != len(self._schedulers):
            raise UsageError(
                f"This SequentialLR has {len(self._schedulers)} schedulers, but the state dict "
                f"has {len(states)}. Build it with the same ones."
            )
        for scheduler, state in zip(self._schedulers, states, strict=True):
            scheduler._check_state(state)
