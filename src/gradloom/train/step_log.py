"""Keeps each step's measures on the device until the host gets round to reading them."""

import itertools
from collections.abc import Sequence

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import ShapeError
from gradloom.nn import Buffer
from gradloom.tensors.ops.arithmetic import where
from gradloom.tensors.ops.creation import arange
from gradloom.tensors.ops.shapes import pad
from gradloom.tensors.tensor import Tensor
from gradloom.train.metrics.measures import Measure

CAPACITY = 1024  # steps between two reads, at most
_MOST_VALUES = 2**16  # each step writes the whole ring, so long entries make it shorter


class StepLog:
    """A ring with one entry a step.

    The host adds the entries up in float64. A running float32 sum would lose the small terms of a
    long epoch, and could not say at which step the loss stopped being finite.
    """

    def __init__(self) -> None:
        self.step_number = Buffer(np.int32(0))  # within the epoch
        # The first step tells how long each measure is.
        self.capacity = 1
        self._lengths: list[int] = []
        self._ring: Buffer | None = None  # [values, capacity]

    def write(self, measures: Sequence[Measure]) -> None:
        """Part of the compiled step, which it ends. It is all one fused map."""
        lengths = [sum(map(_length, measure)) for measure in measures]
        if self._ring is None:
            self._lengths = lengths
            self.capacity = min(max(_MOST_VALUES // sum(lengths), 1), CAPACITY)
            self._ring = Buffer(np.zeros((sum(lengths), self.capacity), np.float32))
        if lengths != self._lengths:
            raise ShapeError(
                "The length of the output's last axis changes from batch to batch, but a metric "
                "keeps a value for each place on it. Pad the batches, or leave that metric out."
            )
        # Value by value, because a concatenation would be a kernel of its own.
        ring, places, start = self._ring.detach(), arange(sum(lengths))[:, None], 0
        is_this_step = arange(self.capacity) == self.step_number % self.capacity
        for value in itertools.chain(*measures):
            end = start + _length(value)
            if isinstance(value, Tensor) and value.size > 1:
                value = pad(value, (start, len(ring) - end))[:, None]
            ring = where(is_this_step & (places >= start) & (places < end), value, ring)
            start = end
        self._ring.assign(ring)
        self.step_number += 1

    def read(self, first: int, steps: int) -> list[Array]:
        """Each measure's [steps, values], from step `first` on. It waits for the device."""
        assert self._ring is not None
        slots = np.arange(first, first + steps) % self.capacity
        entries = self._ring.numpy().T[slots].astype(np.float64)
        return np.split(entries, np.cumsum(self._lengths[:-1], dtype=int), axis=1)


def _length(value: Tensor | float) -> int:
    return value.size if isinstance(value, Tensor) else 1
