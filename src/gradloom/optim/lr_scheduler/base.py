"""What every scheduler shares: counting epochs, setting rates, and saving its place."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from gradloom.checks import checked_number
from gradloom.errors import UsageError
from gradloom.optim.optimizer import Optimizer
from gradloom.tensors.context import context

Value = TypeVar("Value")


class LRScheduler:
    """Sets an optimizer's rates from Python. A subclass writes `get_lr`.

    Its public attributes, but for `optimizer`, are its state.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._take(optimizer)
        self.base_lrs: list[float] = []  # each group's rate before any scheduler changed it
        self._check_groups()
        self._start()

    def _take(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(
                f"{type(self).__name__} takes the optimizer first, but got {optimizer!r}."
            )
        self.optimizer = optimizer

    def get_lr(self) -> list[float]:
        """Each group's rate for the epoch `last_epoch`, which counts from 0."""
        raise UsageError(
            f"{type(self).__name__} has no get_lr method. Define one, or give LambdaLR a function."
        )

    def get_last_lr(self) -> list[float]:
        """Each group's rate now."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self) -> None:
        """Go on to the next epoch."""
        self._check_groups()
        self.last_epoch += 1
        self._set_rates(self.get_lr())

    def _start(self) -> None:
        self.last_epoch = 0
        self._set_rates(self.get_lr())

    def _set_rates(self, rates: Sequence[float]) -> None:
        rates = [checked_number(f"The rate from {type(self).__name__}", rate) for rate in rates]
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def _check_groups(self) -> None:
        """Refuse what would silently not be scheduled, and take in groups that are new."""
        name, groups = type(self).__name__, self.optimizer.param_groups
        if context.trace is not None:
            raise UsageError(
                f"{name} runs in Python, so a compiled function would step it only once. Step it "
                "outside, or give the optimizer a function of the step count as lr=."
            )
        if any(group.schedule is not None for group in groups):
            raise UsageError(
                f"The optimizer's lr is a function, which {name} would replace. Give the "
                "optimizer a number as lr=, or leave the scheduler out."
            )
        for group in groups[len(self.base_lrs) :]:
            if group.initial_lr is None:
                group.initial_lr = group["lr"]
            self.base_lrs.append(group.initial_lr)

    def _for_each_group(self, name: str, given: Value | list[Value]) -> list[Value]:
        count = len(self.optimizer.param_groups)
        if not isinstance(given, list):
            return [given] * count
        if len(given) != count:
            raise UsageError(
                f"{name} has {len(given)} entries, but the optimizer has {count} parameter "
                "groups. Give one for each, or a single one for all."
            )
        return given

    def state_dict(self) -> dict[str, Any]:
        """Its arguments and its place. The rates themselves are in the optimizer's state dict."""
        return {
            name: copy.deepcopy(value)
            for name, value in vars(self).items()
            if name != "optimizer" and not name.startswith("_")
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from where `state_dict` was taken."""
        self._check_state(state_dict)
        for name in LRScheduler.state_dict(self):
            setattr(self, name, copy.deepcopy(state_dict[name]))

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        if missing := [name for name in self.state_dict() if name not in state_dict]:
            raise UsageError(
                f"The state dict has no {', '.join(missing)}, so it is not from "
                f"{type(self).__name__}. Load it into the kind of scheduler that made it."
            )
