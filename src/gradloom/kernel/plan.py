"""A plan: kernels, and the order and the memory in which they run. It is all that a device sees."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradloom.dtypes import DType
from gradloom.kernel.language import Buffer, Routine, TensorMap

_LARGEST_GRID_SIDE = 65535  # that Vulkan and WebGPU guarantee


class KernelParameter(NamedTuple):
    """How a kernel binds one buffer."""

    dtype: DType
    is_written: bool
    is_vectorised: bool
    tensor_map: TensorMap | None = None
    is_uniform: bool = False

    @staticmethod
    def of(buffer: Buffer) -> "KernelParameter":
        return KernelParameter(
            buffer.dtype,
            buffer.is_written,
            buffer.is_vectorised,
            buffer.tensor_map,
            buffer.is_uniform,
        )


class Subkernel(NamedTuple):
    """One of the routines that share a launch."""

    routine: Routine
    parameters: tuple[int, ...]  # for each of the routine's arguments, the kernel's parameter


class Kernel(NamedTuple):
    """Independent routines in one launch (horizontal fusion). Each takes a range of the groups."""

    subkernels: tuple[Subkernel, ...]
    parameters: tuple[KernelParameter, ...]
    source: str | None = None  # in a device's language, once that device has rendered it
    # A long launch runs in so many slices of its groups, each of which is told where it starts.
    slices: int = 1

    @property
    def name(self) -> str:
        first, others = self.subkernels[0].routine.name, len(self.subkernels) - 1
        return f"{first}_and_{others}_more" if others else first

    @property
    def groups(self) -> int:
        return sum(len(subkernel.routine.groups) for subkernel in self.subkernels)

    @property
    def grid(self) -> tuple[int, int]:
        """The groups as (columns, rows), for Vulkan and WebGPU. The last row may have spares."""
        rows = -(-self.groups // _LARGEST_GRID_SIDE)
        return -(-self.groups // rows), rows

    @property
    def threads(self) -> int:
        return self.subkernels[0].routine.threads

    @property
    def overlaps(self) -> bool:
        """Whether it asks to start while earlier kernels run, and lets later ones do the same."""
        return any(x.routine.early_statements is not None for x in self.subkernels)

    @property
    def bindings(self) -> int:
        return sum(not parameter.is_uniform for parameter in self.parameters)

    def sliced(self, length: int) -> list[range]:
        """Each slice's share of `length` groups, or of so many columns of the grid."""
        ends = [length * number // self.slices for number in range(self.slices + 1)]
        return [*map(range, ends, ends[1:])]

    def spans(self) -> Iterator[tuple[Subkernel, range]]:
        """Each subkernel, and the launch's groups that run it."""
        start = 0
        for subkernel in self.subkernels:
            yield subkernel, range(start, start + len(subkernel.routine.groups))
            start += len(subkernel.routine.groups)

    def array_sizes(self) -> dict[str, int]:
        return array_sizes(subkernel.routine for subkernel in self.subkernels)


def array_sizes(routines: Iterable[Routine]) -> dict[str, int]:
    """The floats in each array of a group.

    A group runs only one routine, so routines share arrays.
    """
    sizes: dict[str, int] = {}
    for routine in routines:
        for array, name in array_names(routine).items():
            sizes[name] = max(sizes.get(name, 0), array.size)
    return sizes


def array_names(routine: Routine) -> dict[Buffer, str]:
    return {
        array: f"{'vectors' if array.is_vectorised else 'floats'}{number}"
        for number, array in enumerate(routine.arrays)
    }


class Cost(NamedTuple):
    flops: int = 0  # in matrix products
    bytes: int = 0  # read and written

    @property
    def work(self) -> int:
        """Both as one rough count of operations."""
        return self.flops + 8 * self.bytes


class Launch(NamedTuple):
    kernel: int
    slots: tuple[int, ...]  # the memory for each parameter
    waits: bool  # False if it may overlap the launch before it
    cost: Cost


class Part(NamedTuple):
    """A temporary's block from one of its bytes on."""

    block: int  # its number among the temporaries
    start: int


# Kernels report a bad index in this slot: int32[kind, value, limit], where kind 0 is no error.
ERROR_SLOT = 0
ERROR_WORDS = 4


@dataclass
class Plan:
    """Slots in order: the error word, the inputs' pages, the outputs', temporaries, and parts."""

    kernels: list[Kernel]
    launches: list[Launch]
    outputs: list[tuple[DType, int]]  # (type, elements)
    temporaries: list[int]  # bytes
    matrix_operands: frozenset[DType] = frozenset()  # the types that it gives to matrix units
    parts: tuple[Part, ...] = ()
    first_temporary: int = 0  # a slot

    def uses(self, launch: Launch) -> Iterator[tuple[int, bool]]:
        """For each parameter, the slot of the whole block that it binds, and whether it writes."""
        first_part = self.first_temporary + len(self.temporaries)
        parameters = self.kernels[launch.kernel].parameters
        for slot, parameter in zip(launch.slots, parameters, strict=True):
            if self.parts and slot >= first_part:
                slot = self.first_temporary + self.parts[slot - first_part].block
            yield slot, parameter.is_written

    @property
    def checks_indices(self) -> bool:
        """Whether some kernel may write the error word."""
        return any((ERROR_SLOT, True) in self.uses(launch) for launch in self.launches)

    def submissions(self, enough_work: int) -> list[list[Launch]]:
        """The launches in batches for the driver, each of which ends once it has `enough_work`."""
        runs: list[list[Launch]] = []
        work = enough_work
        for launch in self.launches:
            if work >= enough_work:
                runs.append([])
                work = 0
            runs[-1].append(launch)
            work += launch.cost.work
        return runs

    def __str__(self) -> str:
        lines = [
            f"{len(self.launches)} launches of {len(self.kernels)} kernels, "
            f"{sum(self.temporaries):,} bytes in {len(self.temporaries)} temporaries"
        ]
        for launch in self.launches:
            kernel = self.kernels[launch.kernel]
            names = " | ".join(subkernel.routine.name for subkernel in kernel.subkernels)
            mark = " " if launch.waits else "+"
            lines.append(f" {mark}{names}: {kernel.groups} groups, slots {list(launch.slots)}")
        return "\n".join(lines)
