"""Autotuning: a kernel is timed with each of its likeliest tile sizes.

The fastest is kept in the cache, so only the first run on a device pays for the search. A short
search runs by default on a GPU that the cost models do not know. Its timings differ from run to
run, so it chooses only among variants that give the same bits.
"""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradloom import settings
from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import DeviceInfo
from gradloom.dtypes import FLOATS, Array
from gradloom.errors import DeviceError, OutOfMemoryError
from gradloom.kernel.language import Buffer, Routine
from gradloom.kernel.plan import Cost, Kernel, KernelParameter, Launch, Plan, Subkernel

_MODELLED_GPUS = ("H100", "H200")  # on which the schedules' cost models were fitted
_MOST_VARIANTS = 6  # a schedule puts the most promising first
_MOST_EQUIVALENTS = 3
# The short search passes over a kernel that takes less than about 0.1 ms, which could never repay
# its compiling, and one whose samples would crowd the host's memory.
_LEAST_FLOPS_A_PROCESSOR = 2**25
_MOST_BYTES = 2**30
# One timing repeats a launch, so that the host's share of it is small, but only up to this work.
_MOST_REPEATS = 8
_TIMED_WORK_A_PROCESSOR = 2**31
_ROUNDS = 4
_LEAST_GAIN = 0.02  # a smaller gain may be noise

# The variant that each kernel was given, by the key of its entry in the cache.
Choices: TypeAlias = dict[str, int]


class Search(enum.Enum):
    NONE = enum.auto()
    SHORT = enum.auto()  # of large kernels, among variants that give the same bits
    FULL = enum.auto()  # of all kernels, among variants that may sum in another order


class Trial(NamedTuple):
    seconds: float
    checksum: int  # of all that the kernel wrote


def search_for(info: DeviceInfo, *, replayed: bool) -> Search:
    """Unless the user has said, only a plan that will run many times is worth a search."""
    if (tunes := settings.tunes()) is not None:
        return Search.FULL if tunes else Search.NONE
    is_modelled = any(name in info.description for name in _MODELLED_GPUS)
    is_unknown = info.kind in ("discrete", "integrated") and not is_modelled
    return Search.SHORT if is_unknown and replayed else Search.NONE


def still_hold(choices: Choices) -> bool:
    """False once a search's result has been deleted or replaced, or if it never finished."""
    return all(read_entry("tuning", key) == b"%d" % number for key, number in choices.items())


def _kernel_of(routine: Routine) -> Kernel:
    subkernel = Subkernel(routine, tuple(range(len(routine.arguments))))
    return Kernel((subkernel,), tuple(map(KernelParameter.of, routine.arguments)))


def sample(buffer: Buffer, size: int) -> Array:
    """`size` bytes. Zeros are faster than real numbers, but they are the only safe indices."""
    if buffer.dtype not in FLOATS:
        return np.zeros(size, np.uint8)
    numbers = np.random.default_rng(0).uniform(0.01, 0.1, 2**16).astype(buffer.dtype.numpy)
    return np.resize(numbers.view(np.uint8), size)


class Tuner(NamedTuple):
    search: Search
    info: DeviceInfo
    processors: int
    render: Callable[[Kernel], str]
    # Runs each plan for so many rounds, on new memory with a slot for each buffer.
    try_plans: Callable[[Sequence[Plan], Sequence[Buffer], int], list[Trial]]
    choices: Choices  # `choose` adds to these

    def choose(self, write: Callable[[int], list[Routine]], cost: Cost) -> list[Routine]:
        """`write(n)` gives a kernel's routines in its variant n."""
        usual = write(0)
        numbers = self._candidates(usual[0], cost)
        if len(numbers) == 1 or len(usual) > 1:
            return usual
        info, source = self.info, self.render(_kernel_of(usual[0]))
        key = digest(info.description, info.driver, source, self.search.name, str(numbers))
        if (found := read_entry("tuning", key)) is not None:
            self.choices[key] = int(found)
            return write(int(found))
        self.choices[key] = 0
        variants = {0: usual} | {number: write(number) for number in numbers[1:]}
        routines = {number: own[0] for number, own in variants.items() if len(own) == 1}
        try:
            self.choices[key] = self._fastest(routines, cost)
        except OutOfMemoryError:  # the step itself may still fit, since it shares memory
            return usual
        except DeviceError:  # the driver has refused a variant. If it was the first, it will again
            pass
        write_entry("tuning", key, b"%d" % self.choices[key])
        return variants[self.choices[key]]

    def _candidates(self, routine: Routine, cost: Cost) -> list[int]:
        if self.search is Search.FULL:
            return [*range(min(routine.variants, _MOST_VARIANTS))]
        is_large = cost.flops >= _LEAST_FLOPS_A_PROCESSOR * self.processors
        if self.search is Search.SHORT and is_large and cost.bytes <= _MOST_BYTES:
            return [*routine.equivalents[:_MOST_EQUIVALENTS]]
        return [0]

    def _fastest(self, routines: dict[int, Routine], cost: Cost) -> int:
        trials = dict(zip(routines, self._try([*routines.values()], cost), strict=True))
        # The schedule promises equal bits, but a driver's fast maths may still regroup a sum.
        seconds = {
            number: trial.seconds
            for number, trial in trials.items()
            if self.search is Search.FULL or trial.checksum == trials[0].checksum
        }
        seconds[0] *= 1 - _LEAST_GAIN
        return min(seconds, key=seconds.__getitem__)

    def _try(self, routines: Sequence[Routine], cost: Cost) -> list[Trial]:
        """Variants of one kernel have the same buffers, and share them."""
        # A 16-bit tensor may also be bound as words. Its floats come last, and decide its sample.
        arguments = [x for routine in routines for x in routine.arguments]
        written = {x.tag for x in arguments if x.is_written}
        buffers = {
            x.tag: dataclasses.replace(x, is_written=x.tag in written)
            for x in sorted(arguments, key=lambda x: x.dtype in FLOATS)
        }
        repeats = _TIMED_WORK_A_PROCESSOR * self.processors // max(cost.work, 1)
        repeats = min(max(repeats, 1), _MOST_REPEATS)
        plans = []
        for routine in routines:
            slots = tuple([*buffers].index(x.tag) for x in routine.arguments)
            launches = [Launch(0, slots, True, cost)] * repeats
            plans.append(Plan([_kernel_of(routine)], launches, [], []))
        return self.try_plans(plans, [*buffers.values()], _ROUNDS)
