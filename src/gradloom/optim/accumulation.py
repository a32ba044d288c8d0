"""Gradient accumulation: several small batches make one update."""

import numpy as np

from gradloom.checks import checked_count
from gradloom.optim.state import GRADIENT_SUM, SUMMED_FOR, StateTable
from gradloom.tensors.arithmetic import where
from gradloom.tensors.record import fused
from gradloom.tensors.state import Buffer, Parameter
from gradloom.tensors.tensor import Tensor


class Accumulator:
    """Sums gradients over `length` calls.

    The calls are counted on the device, so one compiled step serves them all: it computes an
    update each time, and keeps it under a condition that only the last call meets.
    """

    def __init__(self, length: int, state: StateTable, steps_taken: Buffer) -> None:
        self.length = checked_count("accumulation_steps", length)
        self.calls = Buffer(np.int32(0))  # since the last update
        self._state = state
        self._steps_taken = steps_taken

    def add(
        self, parameters: list[Parameter], gradients: dict[int, Tensor]
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """By position, each parameter's mean gradient, and whether it is to move by that now."""
        means, conditions = {}, {}
        seen: set[int] = set()  # a tied parameter that was given twice moves once
        # Also those without a gradient, which an earlier call may have reached.
        for position, parameter in enumerate(parameters):
            if not parameter.requires_grad or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            total = self._state.buffer(position, parameter, GRADIENT_SUM)
            summed_for = self._state.buffer(position, parameter, SUMMED_FOR)
            new_total, new_summed_for, means[position], conditions[position] = self._with_gradient(
                total.detach(), summed_for.detach(), gradients.get(position)
            )
            total.assign(new_total)
            summed_for.assign(new_summed_for)
        return means, conditions

    @fused
    def _with_gradient(
        self, total: Tensor, summed_for: Tensor, gradient: Tensor | None
    ) -> list[Tensor]:
        coming_update = self._steps_taken + 1
        total = where(summed_for == coming_update, total, 0)
        if gradient is not None:
            total, summed_for = total + gradient, coming_update
        moves = (summed_for == coming_update) & self._is_last_call()
        return [total, summed_for, total / self.length, moves]

    def _is_last_call(self) -> Tensor:
        return self.calls == self.length - 1

    def count_call(self) -> None:
        is_last = self._is_last_call()
        self._steps_taken += is_last
        self.calls.assign(where(is_last, 0, self.calls + 1))
