"""With GRADLOOM_TUNE, a kernel that can be written with several tile sizes is timed with each.

The fastest is kept in the cache, so only the first run on a device pays for the search.
"""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gradloom.backends.cache import digest, read_entry, write_entry
from gradloom.backends.pool import Block
from gradloom.dtypes import FLOATS, Array
from gradloom.errors import OutOfMemoryError
from gradloom.kernel.language import Buffer, Routine
from gradloom.kernel.plan import Cost, Kernel, Launch, Parameter, Plan, Subkernel

if TYPE_CHECKING:
    from gradloom.backends.compiled import CompiledDevice

_MOST_VARIANTS = 6  # a schedule puts the most promising first
_REPEATS = 8  # launches in one timing, so that the host's share of it is small
_ROUNDS = 3
_LEAST_GAIN = 0.02  # less may be noise


def _kernel_of(routine: Routine) -> Kernel:
    subkernel = Subkernel(routine, tuple(range(len(routine.arguments))))
    return Kernel((subkernel,), tuple(map(Parameter.of, routine.arguments)))


def _sample(buffer: Buffer, size: int) -> Array:
    """`size` bytes. Zeros are faster than real numbers, but they are the only safe indices."""
    if buffer.dtype not in FLOATS:
        return np.zeros(size, np.uint8)
    numbers = np.random.default_rng(0).uniform(0.01, 0.1, 2**16).astype(buffer.dtype.numpy)
    return np.resize(numbers.view(np.uint8), size)


class Tuner:
    def __init__(self, device: "CompiledDevice") -> None:
        self._device = device

    def choose(self, write: Callable[[int], list[Routine]]) -> list[Routine]:
        """`write(n)` gives a kernel's routines in its variant n."""
        usual = write(0)
        count = min(usual[0].variants, _MOST_VARIANTS)
        if count == 1 or len(usual) > 1:
            return usual
        info, source = self._device.info, self._device.render(_kernel_of(usual[0]))
        key = digest(info.description, info.driver, source, str(count))
        if (found := read_entry("tuning", key)) is not None:
            return write(int(found))
        variants = {0: usual} | {number: write(number) for number in range(1, count)}
        routines = {number: own[0] for number, own in variants.items() if len(own) == 1}
        try:
            seconds = dict(zip(routines, self._time([*routines.values()]), strict=True))
        except OutOfMemoryError:  # the step itself may still fit, since it shares memory
            return usual
        seconds[0] *= 1 - _LEAST_GAIN
        fastest = min(seconds, key=seconds.__getitem__)
        write_entry("tuning", key, str(fastest).encode())
        return variants[fastest]

    def _time(self, routines: Sequence[Routine]) -> list[float]:
        """Each routine's seconds, on memory that belongs to no tensor."""
        device, kernels = self._device, [*map(_kernel_of, routines)]
        buffers = {x.tag: x for routine in routines for x in routine.arguments}
        sizes = [x.size * device.capabilities.item_size(x.dtype) for x in buffers.values()]
        with device.in_use():
            blocks = device.take_blocks(sizes)
            try:
                for block, buffer, size in zip(blocks, buffers.values(), sizes, strict=True):
                    device.write(block, _sample(buffer, size))
                slots = [
                    tuple(map([*buffers].index, (x.tag for x in r.arguments))) for r in routines
                ]
                return self._race(kernels, slots, blocks)
            finally:
                device.pool.returned.extend(blocks)
                device.pool.release_idle()

    def _race(
        self, kernels: list[Kernel], slots: list[tuple[int, ...]], blocks: list[Block]
    ) -> list[float]:
        device, programs = self._device, []
        for kernel, function, own in zip(
            kernels, device.compile_kernels(kernels), slots, strict=True
        ):
            plan = Plan([kernel], [Launch(0, own, True, Cost())] * _REPEATS, [], [])
            programs.append(device.program(plan, [function], replayed=True))
        seconds = np.empty((1 + _ROUNDS, len(programs)))
        # They take turns, so that a change in the machine's speed meets them all.
        for round_, number in np.ndindex(seconds.shape):
            began = time.perf_counter()
            programs[number].run(blocks)
            device.wait()
            seconds[round_, number] = time.perf_counter() - began
        return [*seconds[1:].min(axis=0)]  # the first round binds them and warms them up
