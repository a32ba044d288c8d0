"""Keeps each step's measures on the device until the host gets round to reading them."""

from collections.abc import Sequence

import numpy as np

from gradloom.dtypes import Array
from gradloom.nn import Buffer
from gradloom.tensors.arithmetic import where
from gradloom.tensors.creation import arange
from gradloom.train.metrics import Measure

CAPACITY = 1024  # steps between two reads, at most


class StepLog:
    """A ring with one row a step.

    The host adds the rows up in float64. A running float32 sum would lose the small terms of a
    long epoch, and could not say at which step the loss stopped being finite.
    """

    def __init__(self, measure_count: int) -> None:
        self.step_number = Buffer(np.int32(0))  # within the epoch
        self._rows = Buffer(np.zeros((CAPACITY, 2 * measure_count), np.float32))
        self._rows_read = 0

    def restart(self) -> None:
        self.step_number.assign(0)
        self._rows_read = 0

    def write(self, measures: Sequence[Measure]) -> None:
        """Part of the compiled step, which it ends. It is all one fused map."""
        values = [value for measure in measures for value in measure]
        is_this_row = arange(CAPACITY)[:, None] == self.step_number % CAPACITY
        rows = self._rows.detach()
        for column, value in enumerate(values):
            rows = where(is_this_row & (arange(len(values)) == column), value, rows)
        self._rows.assign(rows)
        self.step_number += 1

    def read(self, steps: int) -> Array:
        """The next unread rows, as [steps, measures, (total, weight)]. It waits for the device."""
        slots = np.arange(self._rows_read, self._rows_read + steps) % CAPACITY
        self._rows_read += steps
        return self._rows.numpy()[slots].astype(np.float64).reshape(steps, -1, 2)
