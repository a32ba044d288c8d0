"""Brings batches to a compiled step: from the device's own memory if they fit, else by upload."""

import collections
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.backends.choice import current_device
from gradloom.data.examples import Batch, Examples, Rows
from gradloom.dtypes import INT32_MAX, Shape, as_dtype
from gradloom.errors import DataError
from gradloom.nn import Buffer
from gradloom.tensors.ops.creation import arange, tensor
from gradloom.tensors.ops.randomness import host_generator
from gradloom.tensors.tensor import Tensor
from gradloom.tensors.tracing.compile import expect_short_batch, share_plan, traces_of
from gradloom.train.distributed.processes import Processes, Share
from gradloom.train.forms import Source, as_rows, is_memory_mapped
from gradloom.train.steps import Step


@dataclass(frozen=True)
class Batching:
    """How examples are cut into batches."""

    size: int
    shuffle: bool = False
    joins_single_row: bool = False  # whether a last row that would be alone joins those before it
    # It is called with an iterable's first batch, which nobody could look at before.
    on_first_batch: Callable[[Rows], None] | None = None

    def cut(self, examples: Examples) -> tuple[int, int]:
        """The number of batches of the usual size, and the rows of a last one that differs."""
        whole_batches, rows_left = divmod(examples.count(self.size, self.shuffle), self.size)
        if self.joins_single_row and rows_left == 1 and whole_batches:
            return whole_batches - 1, self.size + 1
        return whole_batches, rows_left

    def steps_in_epoch(self, source: Source) -> int | None:
        if isinstance(source, Examples):
            whole_batches, rows_left = self.cut(source)
            return whole_batches + bool(rows_left)
        try:
            return len(source) if isinstance(source, Sized) else None
        except TypeError:  # PyTorch's DataLoader has a __len__ even where it cannot know
            return None


class Feed(ABC):
    length: int | None = None  # the steps in an epoch, where that is certain

    # The host generator's state from just before the epoch's order was drawn, which is all that
    # a checkpoint needs of the order. None while there is no order.
    origin: Any = None

    def __init__(self) -> None:
        # The shapes of the batches that decided how the step pads later ones. A checkpoint keeps
        # them, because a padded plan may round otherwise than an exact one.
        self.deciding_shapes: list[list[Shape]] = []

    def attach(self, step: Step) -> None:
        """Run this step from now on."""
        self._step, self._compiled = step, step.compile(step)

    def _run(self, batch: Batch, share: Share | None) -> Any:
        if share is None:  # several processes learn from their sum whether a batch has labels
            self._step.expect(batch[1], are_one_batch=True)
        return self._compiled(*batch, share)

    def arrange(self, position: int = 0) -> None:
        """Draw an epoch's order. The epoch will be entered after `position` steps."""
        self.origin = host_generator().bit_generator.state
        self._arrange(position)

    @abstractmethod
    def _arrange(self, position: int) -> None: ...

    @abstractmethod
    def steps(self, position: int) -> Iterator[None]:
        """The rest of the epoch. Each item that is drawn from it has started one step."""


class _Batches(Feed):
    """A user's own batches. Uploads do not wait for the device, so each overlaps a step."""

    def __init__(self, batches: Iterable[Any], processes: Processes, batching: Batching) -> None:
        super().__init__()
        self._batches, self._processes = batches, processes
        self._on_first_batch = batching.on_first_batch

    def attach(self, step: Step) -> None:
        super().attach(step)
        if traces := traces_of(self._compiled):
            traces.history = self.deciding_shapes

    def _arrange(self, position: int) -> None:
        self._rest = iter(self._batches)
        collections.deque(itertools.islice(self._rest, position), maxlen=0)

    def steps(self, position: int) -> Iterator[None]:
        batches: Iterator[Rows] = map(as_rows, self._rest)
        if self._on_first_batch and (first := next(batches, None)) is not None:
            self._on_first_batch(first)
            self._on_first_batch, batches = None, itertools.chain([first], batches)
        if self._processes.count == 1:
            for batch in batches:
                yield self._run(batch.split(batch.arrays), None)
            return
        for batch in batches:
            share = self._processes.share(self._agreed(len(batch)))
            assert share is not None
            own = [array[share.rows.start : share.rows.stop] for array in batch.arrays]
            yield self._run(batch.split(own), share)
        self._agreed(0)

    def _agreed(self, rows: int) -> int:
        """A process with a batch more than the others would wait for them for ever."""
        if len(set(counts := self._processes.gather(rows))) > 1:
            raise DataError(
                f"The processes' next batches have {counts} rows. Give every process the same "
                "whole batches: fit takes each one's share."
            )
        return rows


class _Uploaded(Feed):
    """Examples that are picked on the host."""

    def __init__(self, examples: Examples, batching: Batching, processes: Processes) -> None:
        super().__init__()
        self._examples, self._batching, self._processes = examples, batching, processes
        self._arrays = [np.asarray(array) for array in examples.arrays]
        self.length = batching.steps_in_epoch(examples)

    def attach(self, step: Step) -> None:
        super().attach(step)
        whole_batches, rows_left = self._batching.cut(self._examples)
        if traces := traces_of(self._compiled):
            traces.pads = False  # or it would matter which batch a resumed run meets first
        if whole_batches and self._processes.count == 1:
            expect_short_batch(self._compiled, self._batching.size, rows_left, whole_batches)

    def _arrange(self, position: int) -> None:
        self._order = self._examples.order(self._batching.size, self._batching.shuffle)

    def steps(self, position: int) -> Iterator[None]:
        assert self.length is not None
        size = self._batching.size
        for number in range(position, self.length):
            end = None if number == self.length - 1 else (number + 1) * size
            positions = self._order[number * size : end]
            if share := self._processes.share(len(positions)):
                positions = positions[share.rows.start : share.rows.stop]
            yield self._run(self._examples.pick(self._arrays, positions), share)


class _Resident(Feed):
    """The step gathers its own batch, so Python passes it nothing and only says when to go."""

    def __init__(
        self, examples: Examples, batching: Batching, processes: Processes, step_number: Buffer
    ) -> None:
        super().__init__()
        self._examples, self._batching, self._processes = examples, batching, processes
        self._step_number = step_number
        self._tensors = [tensor(array) for array in examples.arrays]
        self._order = Buffer(np.zeros(examples.count(batching.size, batching.shuffle), np.int32))
        self._has_order = False
        self._whole_batches, self._rows_left = batching.cut(examples)
        self.length = batching.steps_in_epoch(examples)

    def attach(self, step: Step) -> None:
        if isinstance(self._examples, Rows):
            step.expect(self._examples.split(self._examples.arrays)[1], are_one_batch=False)
        self._whole_step = self._compile_for(step, self._batching.size)
        self._last_step = self._compile_for(step, self._rows_left)
        if self._whole_batches and self._rows_left and self._processes.count == 1:
            share_plan(self._whole_step, self._last_step, self._whole_batches)

    def _compile_for(self, step: Step, rows: int) -> Callable[[], None]:
        # The function must not hold the feed, which holds it: the device's memory would then wait
        # for the garbage collector.
        examples, tensors, order = self._examples, self._tensors, self._order
        step_number, batch_size = self._step_number, self._batching.size
        share = self._processes.share(rows)
        own = range(rows) if share is None else share.rows

        def gather_and_step() -> Any:
            positions = order[step_number * batch_size + arange(own.start, own.stop)]
            return step(*examples.pick(tensors, positions), share)

        return step.compile(gather_and_step)

    def _arrange(self, position: int) -> None:
        if self._batching.shuffle or not self._has_order:
            self._order.assign(self._examples.order(self._batching.size, self._batching.shuffle))
        self._has_order = True

    def steps(self, position: int) -> Iterator[None]:
        for _ in range(position, self._whole_batches):
            yield self._whole_step()
        if self._rows_left:
            yield self._last_step()


def make_feed(
    source: Source, batching: Batching, processes: Processes, step_number: Buffer
) -> Feed:
    """Each step must advance `step_number`, which counts within the epoch."""
    if not isinstance(source, Examples):
        return _Batches(source, processes, batching)
    if fits_on_device(source):
        return _Resident(source, batching, processes, step_number)
    return _Uploaded(source, batching, processes)


def fits_on_device(examples: Examples) -> bool:
    """Half of the free memory stays for the model. Tensors take no more than they have."""
    arrays = [array for array in examples.arrays if not isinstance(array, Tensor)]
    if examples.stays_on_host or any(map(is_memory_mapped, arrays)):
        return False
    needed = sum(array.size * as_dtype(array.dtype).numpy.itemsize for array in arrays)
    are_addressable = all(array.size <= INT32_MAX for array in arrays)
    return are_addressable and 2 * needed <= current_device().free_memory()
