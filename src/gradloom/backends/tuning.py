"""Autotuning: with GRADLOOM_TUNE, a kernel is timed with each of its likeliest tile sizes.

The fastest is kept in the cache, so only the first run on a device pays for the search.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.device import DeviceInfo
from gradloom.dtypes import FLOATS, Array
from gradloom.errors import OutOfMemoryError
from gradloom.kernel.language import Buffer, Routine
from gradloom.kernel.plan import Cost, Kernel, KernelParameter, Launch, Plan, Subkernel

_MOST_VARIANTS = 6  # a schedule puts the most promising first
_REPEATS = 8  # launches in one timing, so that the host's share of it is small
_ROUNDS = 4
_LEAST_GAIN = 0.02  # a smaller gain may be noise

# The variant that each kernel was given, by the key of its entry in the cache.
Choices: TypeAlias = dict[str, int]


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


def race(
    runs: Sequence[Callable[[], object]], wait: Callable[[], None], rounds: int
) -> list[float]:
    """The best seconds of each run, until `wait` returns. The first round only warms them up.

    The runs alternate, so that a change in the machine's speed meets them all.
    """
    seconds = np.empty((rounds, len(runs)))
    for round_, number in np.ndindex(seconds.shape):
        began = time.perf_counter()
        runs[number]()
        wait()
        seconds[round_, number] = time.perf_counter() - began
    return [*seconds[1:].min(axis=0)]


class Tuner(NamedTuple):
    info: DeviceInfo
    render: Callable[[Kernel], str]
    # The seconds of each plan in so many rounds, on new memory with a slot for each buffer.
    time_plans: Callable[[Sequence[Plan], Sequence[Buffer], int], list[float]]
    choices: Choices  # `choose` adds to these

    def choose(self, write: Callable[[int], list[Routine]]) -> list[Routine]:
        """`write(n)` gives a kernel's routines in its variant n."""
        usual = write(0)
        count = min(usual[0].variants, _MOST_VARIANTS)
        if count == 1 or len(usual) > 1:
            return usual
        info, source = self.info, self.render(_kernel_of(usual[0]))
        key = digest(info.description, info.driver, source, str(count))
        if (found := read_entry("tuning", key)) is not None:
            self.choices[key] = int(found)
            return write(int(found))
        self.choices[key] = 0
        variants = {0: usual} | {number: write(number) for number in range(1, count)}
        routines = {number: own[0] for number, own in variants.items() if len(own) == 1}
        try:
            seconds = dict(zip(routines, self._time([*routines.values()]), strict=True))
        except OutOfMemoryError:  # the step itself may still fit, since it shares memory
            return usual
        seconds[0] *= 1 - _LEAST_GAIN
        fastest = self.choices[key] = min(seconds, key=seconds.__getitem__)
        write_entry("tuning", key, str(fastest).encode())
        return variants[fastest]

    def _time(self, routines: Sequence[Routine]) -> list[float]:
        """Each routine's seconds. Variants of one kernel have the same buffers, and share them."""
        buffers = {x.tag: x for routine in routines for x in routine.arguments}
        plans = []
        for routine in routines:
            slots = tuple([*buffers].index(x.tag) for x in routine.arguments)
            launches = [Launch(0, slots, True, Cost())] * _REPEATS
            plans.append(Plan([_kernel_of(routine)], launches, [], []))
        return self.time_plans(plans, [*buffers.values()], _ROUNDS)
