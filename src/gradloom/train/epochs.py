"""Runs a model over data, one epoch at a time. Training and evaluation differ in one call."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.optim import Optimizer
from gradloom.train.feeds import Feed, Step, make_feed
from gradloom.train.forms import Source
from gradloom.train.metrics import MeanFunction, Measure, Metric, batch_mean
from gradloom.train.step_log import CAPACITY, StepLog

# A read empties the device's queue, so reads are rare. They also keep the host from running
# further ahead of the device than this, so that the bar is true and Ctrl-C is prompt.
_SECONDS_BETWEEN_READS = 0.25


@dataclass(frozen=True)
class Objective:
    """A model, and what is measured on its output."""

    model: Callable[..., Any]
    loss: MeanFunction | None
    metrics: dict[str, Metric]

    @property
    def names(self) -> list[str]:
        return [*self.metrics] if self.loss is None else ["loss", *self.metrics]


def _make_step(objective: Objective, optimizer: Optimizer | None, log: StepLog) -> Step:
    def step(inputs: tuple[Any, ...], targets: Any) -> None:
        rows = len(inputs[0])
        output = objective.model(*inputs)
        measures = [metric(output, targets, rows) for metric in objective.metrics.values()]
        if objective.loss is not None:
            loss = batch_mean("The loss", objective.loss, output, targets)
            measures.insert(0, Measure(loss * rows, rows))
            if optimizer is not None:
                optimizer.minimize(loss)
        log.write(measures)

    return step


class Epochs:
    """Epochs over one source. All of them share one compiled step and one upload."""

    def __init__(
        self,
        objective: Objective,
        source: Source,
        batch_size: int,
        precision: str,
        optimizer: Optimizer | None = None,
        shuffle: bool = False,
    ) -> None:
        self._names = objective.names
        self._log = StepLog(len(self._names))
        step = _make_step(objective, optimizer, self._log)
        self._feed: Feed = make_feed(
            step, self._log.step_number, source, batch_size, shuffle, precision
        )
        self._steps_between_reads = 1  # so that a mistake shows after the very first step

    def run(
        self, most_steps: int | None = None, watch: Callable[[Array, float], None] | None = None
    ) -> dict[str, float]:
        """One epoch's means. After each read, `watch` gets the new steps' losses and seconds."""
        self._log.restart()
        steps = itertools.islice(self._feed(), most_steps)
        sums = np.zeros((len(self._names), 2))
        is_empty = True
        began = time.perf_counter()
        while started := len(list(itertools.islice(steps, self._steps_between_reads))):
            is_empty = False
            rows = self._log.read(started)
            # Strictly in order, so that the sums do not depend on when the reads happened.
            with np.errstate(invalid="ignore"):
                sums = np.concatenate([sums[None], rows]).cumsum(axis=0)[-1]
            ended = time.perf_counter()
            seconds, began = max(ended - began, 1e-6), ended
            affordable = int(started / seconds * _SECONDS_BETWEEN_READS)
            self._steps_between_reads = min(max(affordable, 1), CAPACITY)
            if watch is not None:
                watch(rows[:, 0, 0] / rows[:, 0, 1], seconds)
        if is_empty:
            raise DataError(
                "The data gave no batches. A generator is used up after one epoch: for more, pass "
                "a list, or an object whose __iter__ starts afresh."
            )
        return {
            name: total / weight if weight else float("nan")
            for name, (total, weight) in zip(self._names, sums.tolist(), strict=True)
        }
