"""Runs a step over data, one epoch at a time, and adds up what it measures."""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gradloom.data.examples import Examples
from gradloom.dtypes import Array
from gradloom.errors import DataError
from gradloom.optim import Optimizer
from gradloom.tensors.context import no_grad
from gradloom.tensors.ops.randomness import host_generator
from gradloom.tensors.tracing.compile import compile
from gradloom.train.arguments import in_mode
from gradloom.train.distributed.processes import Processes
from gradloom.train.distributed.replicas import SharedStep
from gradloom.train.feeds import Batching, make_feed
from gradloom.train.float16_range import naming_overflow
from gradloom.train.forms import Source
from gradloom.train.metrics.measures import step_values, upgraded_sums, whole_value
from gradloom.train.run import Steps
from gradloom.train.step_log import StepLog
from gradloom.train.steps import Objective, Step, TrainingStep

# A read empties the device's queue, so reads are rare. They also keep the host from running
# further ahead of the device than this, so that the bar is true and Ctrl-C is prompt.
_SECONDS_BETWEEN_READS = 0.25


class Epochs:
    """Epochs over one source. All of them share one compiled step and one upload."""

    def __init__(
        self, objective: Objective, source: Source, batching: Batching, processes: Processes
    ) -> None:
        self._objective, self._processes = objective, processes
        self._log = StepLog()
        self._feed = make_feed(source, batching, processes, self._log.step_number)
        self._steps_between_reads = 1  # so that a mistake shows after the very first step
        self.position = 0  # the steps taken in the epoch under way
        self._sums: dict[str, Array] = {}

    def _reads(self, most_steps: int | None) -> Iterator[tuple[list[Array], float]]:
        """Go on with the epoch. Each item has the new steps' measures, and their seconds."""
        feed = self._feed
        if self.position == feed.length:
            return
        if feed.origin is None:
            feed.arrange(self.position)
        self._log.step_number.assign(self.position)
        steps = itertools.islice(feed.steps(self.position), most_steps)
        end = None if most_steps is None else self.position + most_steps
        began = time.perf_counter()
        while started := len(list(itertools.islice(steps, self._steps_between_reads))):
            first, self.position = self.position, self.position + started
            if self.position == feed.length:
                feed.origin = None
                if self.position != end:
                    # Shuffling takes as long as dozens of small steps, so the next epoch's
                    # happens while the device is still busy.
                    feed.arrange()
            measures = self._add_up(self._log.read(first, started))
            seconds = self._processes.from_first(max(time.perf_counter() - began, 1e-6))
            affordable = int(started / seconds * _SECONDS_BETWEEN_READS)
            self._steps_between_reads = min(max(affordable, 1), self._log.capacity)
            yield measures, seconds
            began = time.perf_counter()

    def _add_up(self, measures: list[Array]) -> list[Array]:
        """Add each named measure to its sum, and give it back as that of all processes."""
        with np.errstate(invalid="ignore"):
            for at, name in enumerate(self._objective.names):
                metric = self._objective.metrics.get(name)
                rows = metric.summands(measures[at]) if metric else measures[at]
                (rows,) = self._processes.add_up([rows])
                measures[at] = rows
                # Strictly in order, so that the sums do not depend on when the reads happened.
                earlier = self._sums.get(name, np.zeros(rows.shape[1]))
                if len(earlier) < rows.shape[1]:
                    earlier = upgraded_sums(earlier, self.position - len(rows), rows[0])
                self._sums[name] = np.vstack([earlier, rows]).cumsum(axis=0)[-1]
        return measures

    def results(self) -> dict[str, float]:
        """Of the epoch's steps so far."""
        if not self.position:
            raise DataError(
                "The data gave no batches. A generator is used up after one epoch: for more, pass "
                "a list, or an object whose __iter__ starts afresh."
            )
        metrics, sums = self._objective.metrics, self._sums
        if "loss" in sums and sums["loss"][1] == 0 and sums["loss"][-1]:
            warnings.warn(
                "The loss is undefined, because every label that it was measured on is ignored or "
                "has the class weight 0. Check the labels against the loss's ignore_index.",
                stacklevel=1,
            )
        return {
            name: (metrics[name].result if name in metrics else whole_value)(sums[name])
            for name in self._objective.names
        }

    def end_epoch(self) -> None:
        if self.position != self._feed.length:  # or else the next epoch has its order already
            self._feed.origin = None
        self._sums, self.position = {}, 0


class Evaluation(Epochs):
    def __init__(
        self, objective: Objective, source: Source, batch_size: int, processes: Processes
    ) -> None:
        super().__init__(objective, source, Batching(batch_size), processes)
        self._feed.attach(Step(objective, self._log))
        self._source, self._batch_size = source, batch_size

    def measure(self, after_each_read: Callable[[], None] = lambda: None) -> dict[str, float]:
        model = self._objective.model
        overflows = naming_overflow(model, self._source, self._batch_size)
        with in_mode(model, training=False), no_grad(), overflows:
            for _ in self._reads(None):
                after_each_read()
        results = self.results()
        self.end_epoch()
        return results


class Training(Epochs):
    def __init__(
        self, objective: Objective, source: Source, batching: Batching, processes: Processes
    ) -> None:
        super().__init__(objective, source, batching, processes)
        self._augment = source.augment if isinstance(source, Examples) else None
        self._optimizer: Optimizer | None = None

    def use(self, optimizer: Optimizer) -> None:
        """A change of optimizer compiles the step anew."""
        if optimizer is not self._optimizer:
            self.finish_accumulation()
            self._optimizer = optimizer
            parts = self._objective, self._log, optimizer, self._augment
            is_alone = self._processes.count == 1
            self._feed.attach(
                TrainingStep(*parts) if is_alone else SharedStep(*parts, self._processes)
            )

    def finish_accumulation(self) -> bool:
        """Apply the gradients that are still waiting for an update, and say if there were any."""
        optimizer = self._optimizer
        if optimizer is None or optimizer.accumulation_steps == 1:
            return False
        if is_waiting := bool(optimizer._accumulator.calls):
            compile(optimizer.finish_accumulation, precision=self._objective.precision)()
        return is_waiting

    def reads(self, most_steps: int | None) -> Iterator[Steps]:
        """Go on with the epoch. Between two items the device is idle, and all sums are current."""
        for (losses, *_, rates), seconds in self._reads(most_steps):
            yield Steps(step_values(losses), rates[:, 0], seconds)

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self.position,
            "origin": self._feed.origin,
            "sums": dict(self._sums),
            "shapes": [[*map(list, shapes)] for shapes in self._feed.deciding_shapes],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """It leaves the host generator in some earlier state."""
        self.position, self._sums = state_dict["position"], dict(state_dict["sums"])
        saved_shapes = state_dict.get("shapes", [])
        self._feed.deciding_shapes[:] = [[*map(tuple, shapes)] for shapes in saved_shapes]
        if state_dict["origin"] is not None:
            host_generator().bit_generator.state = state_dict["origin"]
            self._feed.arrange(self.position)
