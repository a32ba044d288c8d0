"""Gradient accumulation: several small batches make the update of one large batch."""

import numpy as np

from gradloom.checks import checked_count
from gradloom.optim.state import GRADIENT_SUM, SUMMED_FOR, StateTable
from gradloom.tensors.autograd.weighting import Weight
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.maths import as_float
from gradloom.tensors.record import fused
from gradloom.tensors.state import Buffer, Parameter
from gradloom.tensors.tensor import Tensor


class Accumulator:
    """Takes the weighted mean of the gradients of `length` calls.

    The calls are counted on the device, so one compiled step serves them all: it computes an
    update each time, and keeps it under a condition that only the last call meets.

    A call's share of the mean is its weight over `unit`, the first weight of this update that is
    not 0. A call whose weight is unknown has the share 1. Equal batches thus add up without any
    rounding of their shares, and calls of known and of unknown weight can be mixed.
    """

    def __init__(self, length: int, state: StateTable, steps_taken: Buffer) -> None:
        self.length = checked_count("accumulation_steps", length)
        # These three describe the calls since the last update.
        self.calls = Buffer(np.int32(0))
        self.divisor = Buffer(np.float32(0))  # the sum of their shares, or 1 if they are sums
        self.unit = Buffer(np.float32(0))
        self._state = state
        self._steps_taken = steps_taken

    def count_call(self, weight: Weight | None, is_finite: Tensor | None) -> Tensor:
        """The result is the call's share. A call whose gradients overflowed is not counted."""
        share, *counters = self._counted(weight, is_finite)
        for buffer, value in zip((self.calls, self.divisor, self.unit), counters, strict=True):
            buffer.assign(value)
        return share

    def add(
        self,
        parameters: dict[int, Parameter],
        gradients: dict[int, Tensor],
        share: Tensor | None,
        is_due: Tensor,
        is_finite: Tensor | None,
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """By position, each parameter's mean gradient, and whether it is to move by that now."""
        means, conditions = {}, {}
        divisor, moves = self._divisor_and_condition(is_due)
        # Also those without a gradient, which an earlier call may have reached.
        for position, parameter in parameters.items():
            total = self._state.buffer(position, parameter, GRADIENT_SUM)
            summed_for = self._state.buffer(position, parameter, SUMMED_FOR)
            new_total, new_summed_for, means[position], conditions[position] = self._with_gradient(
                total.detach(), summed_for.detach(), gradients.get(position), share, divisor, moves
            )
            if is_finite is not None:
                new_total = where(is_finite, new_total, total)
                new_summed_for = where(is_finite, new_summed_for, summed_for)
            total.assign(new_total)
            summed_for.assign(new_summed_for)
        return means, conditions

    def restart(self, is_due: Tensor) -> None:
        """Count the update that was due, unless all its calls counted for nothing."""
        self._steps_taken += is_due & (self.divisor != 0)
        for buffer in self.calls, self.divisor, self.unit:
            buffer.assign(where(is_due, 0, buffer))

    @fused
    def _counted(self, weight: Weight | None, is_finite: Tensor | None) -> list[Tensor]:
        """A call's share, and then `calls`, `divisor` and `unit` with that call."""
        value, unit = as_float(1 if weight is None else weight.value), self.unit.detach()
        if is_finite is not None:
            value = where(is_finite, value, 0)
        if weight is None or weight.is_sum:
            share = as_float(value != 0)
        else:
            unit = where(unit == 0, value, unit)
            share = value / where(unit == 0, 1, unit)
        is_sum = weight is not None and weight.is_sum
        divisor = where(share == 0, self.divisor, 1) if is_sum else self.divisor + share
        return [share, self.calls + (1 if is_finite is None else is_finite), divisor, unit]

    @fused
    def _divisor_and_condition(self, is_due: Tensor) -> list[Tensor]:
        counts = self.divisor != 0
        return [where(counts, self.divisor, 1), is_due & counts]

    @fused
    def _with_gradient(
        self,
        total: Tensor,
        summed_for: Tensor,
        gradient: Tensor | None,
        share: Tensor | None,
        divisor: Tensor,
        moves: Tensor,
    ) -> list[Tensor]:
        """A sum is not cleared by its update. It is void once that update's number is past."""
        coming_update = self._steps_taken + 1
        total = where(summed_for == coming_update, total, 0)
        if gradient is not None:
            total, summed_for = total + where(share == 0, 0, gradient * share), coming_update
        return [total, summed_for, total / divisor, (summed_for == coming_update) & moves]
