"""Brings batches to a compiled step: from the device's own memory if they fit, else by upload."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, TypeAlias

from gradloom.backends.choice import current_device
from gradloom.data.examples import Examples
from gradloom.dtypes import INT32_MAX, as_dtype
from gradloom.nn import Buffer
from gradloom.tensors.compile import compile
from gradloom.tensors.creation import arange, tensor
from gradloom.tensors.tensor import Tensor
from gradloom.train.forms import Source, as_rows

# (inputs, targets) -> nothing. It leaves its results in buffers.
Step: TypeAlias = Callable[[tuple[Any, ...], Any], None]

# A feed starts an epoch. Each item that is drawn from the epoch has started one step. Only a
# run's last epoch may be left unfinished.
Feed: TypeAlias = Callable[[], Iterator[None]]


def steps_in_epoch(source: Source, batch_size: int, shuffle: bool) -> int | None:
    if isinstance(source, Examples):
        return -(-source.count(batch_size, shuffle) // batch_size)
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # PyTorch's DataLoader has a __len__ even where it cannot know
        return None


def make_feed(
    step: Step, step_number: Buffer, source: Source, batch_size: int, shuffle: bool, precision: str
) -> Feed:
    """`step` must advance `step_number`, which is 0 when an epoch starts."""
    if isinstance(source, Examples) and fits_on_device(source):
        return _resident_feed(step, step_number, source, batch_size, shuffle, precision)
    compiled = compile(step, precision=precision)

    def epoch() -> Iterator[None]:
        if isinstance(source, Examples):
            batches = source.batches(batch_size, shuffle)
        else:
            batches = (rows.split(rows.arrays) for rows in map(as_rows, source))
        # Uploads do not wait for the device, so each overlaps the step before it.
        for inputs, targets in batches:
            yield compiled(inputs, targets)

    return epoch


def fits_on_device(examples: Examples) -> bool:
    """Half of the free memory stays for the model. Tensors take no more than they have."""
    arrays = [array for array in examples.arrays if not isinstance(array, Tensor)]
    needed = sum(array.size * as_dtype(array.dtype).numpy.itemsize for array in arrays)
    are_addressable = all(array.size <= INT32_MAX for array in arrays)
    return are_addressable and 2 * needed <= current_device().free_memory()


def _resident_feed(
    step: Step,
    step_number: Buffer,
    examples: Examples,
    batch_size: int,
    shuffle: bool,
    precision: str,
) -> Feed:
    """The step gathers its own batch, so Python passes it nothing and only says when to go."""
    tensors = [tensor(array) for array in examples.arrays]
    count = examples.count(batch_size, shuffle)
    order = Buffer(examples.order(batch_size, shuffle))

    def compile_for(rows: int) -> Callable[[], None]:
        def gather_and_step() -> None:
            step(*examples.pick(tensors, order[step_number * batch_size + arange(rows)]))

        return compile(gather_and_step, precision=precision)

    whole_batches, rows_left = divmod(count, batch_size)
    whole_step, last_step = compile_for(batch_size), compile_for(rows_left)

    def epoch() -> Iterator[None]:
        for _ in range(whole_batches):
            yield whole_step()
        if rows_left:
            yield last_step()
        if shuffle:
            # Shuffling takes as long as dozens of small steps, so it happens while the device is
            # still busy. A run that has had all its steps stops drawing before it gets here.
            order.assign(examples.order(batch_size, shuffle))

    return epoch
