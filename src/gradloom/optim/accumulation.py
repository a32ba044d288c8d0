"""Gradient accumulation: several small batches make the update of one large batch."""

import numpy as np

from gradloom.checks import checked_count
from gradloom.optim.state import GRADIENT_SUM, SUMMED_FOR, StateTable
from gradloom.tensors.arithmetic import where
from gradloom.tensors.maths import as_float
from gradloom.tensors.record import fused
from gradloom.tensors.state import Buffer, Parameter
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.weighting import Weight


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

    def add(
        self, parameters: dict[int, Parameter], gradients: dict[int, Tensor], weight: Weight | None
    ) -> Tensor:
        """Add one call's gradients, by position. The result says whether an update is due."""
        share, *counters = self._counted(weight)
        for buffer, value in zip((self.calls, self.divisor, self.unit), counters, strict=True):
            buffer.assign(value)
        for position, gradient in gradients.items():
            total, summed_for = self._sum_of(position, parameters[position])
            new_total, new_summed_for = self._with_gradient(total, summed_for, gradient, share)
            total.assign(new_total)
            summed_for.assign(new_summed_for)
        return self.calls == self.length

    def means(
        self, parameters: dict[int, Parameter], is_due: Tensor
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """By position, each parameter's mean gradient, and whether it is to move by that now."""
        means, conditions = {}, {}
        for position, parameter in parameters.items():
            total, summed_for = self._sum_of(position, parameter)
            means[position], conditions[position] = self._mean(total, summed_for, is_due)
        return means, conditions

    def restart(self, is_due: Tensor) -> None:
        """Count the update that was due, unless all its calls counted for nothing."""
        self._steps_taken += is_due & (self.divisor != 0)
        for buffer in self.calls, self.divisor, self.unit:
            buffer.assign(where(is_due, 0, buffer))

    def _sum_of(self, position: int, parameter: Parameter) -> list[Buffer]:
        """A sum is never cleared. It is void once the update that it was summed for is past."""
        return [self._state.buffer(position, parameter, x) for x in (GRADIENT_SUM, SUMMED_FOR)]

    @fused
    def _counted(self, weight: Weight | None) -> list[Tensor]:
        """A call's share, and then `calls`, `divisor` and `unit` with that call."""
        value, unit = as_float(1 if weight is None else weight.value), self.unit.detach()
        if weight is None or weight.is_sum:
            share = as_float(value != 0)
        else:
            unit = where(unit == 0, value, unit)
            share = value / where(unit == 0, 1, unit)
        is_sum = weight is not None and weight.is_sum
        divisor = where(share == 0, self.divisor, 1) if is_sum else self.divisor + share
        return [share, self.calls + 1, divisor, unit]

    @fused
    def _with_gradient(
        self, total: Buffer, summed_for: Buffer, gradient: Tensor, share: Tensor
    ) -> list[Tensor]:
        coming_update = self._steps_taken + 1
        earlier = where(summed_for == coming_update, total, 0)
        return [
            earlier + where(share == 0, 0, gradient * share),
            where(share == 0, summed_for, coming_update),
        ]

    @fused
    def _mean(self, total: Buffer, summed_for: Buffer, is_due: Tensor) -> list[Tensor]:
        is_current = summed_for == self._steps_taken + 1
        mean = where(is_current, total, 0) / where(self.divisor == 0, 1, self.divisor)
        return [mean, is_current & is_due]
