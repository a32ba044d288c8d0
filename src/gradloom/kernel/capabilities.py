"""What a device can do. Schedules and the compiler ask this, never a device's name."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

from gradloom.dtypes import DType

UNLIMITED = 2**62
MOST_UNIFORMS = 12  # uniform buffers in a kernel, which is what WebGPU guarantees


class MatrixInterface(enum.Enum):
    """How a kernel reaches a matrix unit."""

    # The kernel language's matrix load, multiply and store. Which thread holds which element is
    # not known, so these serve any vendor.
    COOPERATIVE = enum.auto()
    MMA_SYNC = enum.auto()  # NVIDIA's mma.sync, ldmatrix and cp.async, by one warp
    WGMMA = enum.auto()  # NVIDIA's wgmma by four warps, with the tensor memory accelerator (TMA)
    DOT_PAIRS = enum.auto()  # AVX-512 BF16: each lane of a vector adds two products
    AMX = enum.auto()  # Intel's tile registers


class MatrixShape(NamedTuple):
    """One multiply-accumulate that the hardware has: [m, n] += [m, k] [k, n], summed in float32."""

    interface: MatrixInterface
    m: int
    n: int
    k: int
    operands: DType


@dataclass(frozen=True)
class Capabilities:
    has_workgroups: bool  # groups of threads with shared memory; otherwise one thread a group
    processors: int  # groups that really run at once: cores, or a GPU's multiprocessors
    lanes: int = 4  # floats in the widest load
    half_lanes: int = 4  # 16-bit floats in the widest load of a GPU
    vector_registers: int = 0  # of a CPU
    threads: int = 256  # in a workgroup
    most_threads: int = 256  # that a kernel with few registers may ask for instead
    group_memory: int = 16 * 1024  # bytes
    opt_in_group_memory: int = 0  # bytes that a kernel may ask for, if it has its processor alone
    # The bytes of shared memory that a processor divides among its resident groups, and what the
    # driver adds to each group's request.
    processor_memory: int = UNLIMITED
    reserved_group_memory: int = 0
    thread_registers: int = 256  # of 32 bits, that a GPU's thread can have before it spills
    subgroup: int = 1  # threads that can exchange registers
    bindings: int = 64  # buffers a kernel, besides MOST_UNIFORMS
    binding_bytes: int = UNLIMITED
    binds_at_offsets: bool = False  # so temporaries may lie side by side in one block
    # Without loads and stores of less than 32 bits, a bool or a uint8 takes a whole word, and the
    # renderer packs int8 and 16-bit floats into words.
    has_bytes: bool = True
    # The 16-bit floats that an instruction converts. The others take a few integer operations.
    converts: frozenset[DType] = frozenset()
    matrices: tuple[MatrixShape, ...] = ()
    operand_copies: int = 1  # threads that hold each element of a cooperative matrix's operand
    # It has a quick exp2 and reciprocal that are off by a few roundings. Only mixed precision uses
    # them. The flag also offers MAXIMUM_OR_NAN, which is exact, but comes with the same devices.
    has_approximate_maths: bool = False
    loop_turns: int = UNLIMITED  # of one thread, in all its loops together
    is_emulated: bool = False  # a GPU in software: long kernels take it very long to compile
    # The driver's compiler may regroup arithmetic and assume that values are finite, as shader
    # compilers do. See `Value.fenced` and compiler/comparisons.py.
    has_fast_maths: bool = False
    poisons: bool = False  # for tests: memory is filled with NaN whenever it is handed on

    def item_size(self, dtype: DType) -> int:
        return 4 if dtype in (DType.BOOL, DType.UINT8) and not self.has_bytes else dtype.size

    @property
    def most_group_memory(self) -> int:
        return max(self.group_memory, self.opt_in_group_memory)

    @property
    def has_few_registers(self) -> bool:
        """Whether a GPU's thread has half of what NVIDIA and AMD give it, or less."""
        return self.thread_registers <= 128

    def resident_groups(self, wanted: int, group_bytes: int) -> int:
        """How many of the `wanted` groups a processor has the shared memory for at one time."""
        each = max(1, group_bytes + self.reserved_group_memory)
        return max(1, min(wanted, self.processor_memory // each))

    def matrix_shapes(self, interface: MatrixInterface, operands: DType) -> list[MatrixShape]:
        return [x for x in self.matrices if (x.interface, x.operands) == (interface, operands)]

    def page_size(self, dtype: DType) -> int:
        """The elements in one binding: a power of two, so that no aligned vector crosses a page."""
        return self._page_sizes[dtype]

    @functools.cached_property
    def _page_sizes(self) -> dict[DType, int]:
        return {x: 1 << (self.binding_bytes // self.item_size(x)).bit_length() - 1 for x in DType}

    def pages(self, dtype: DType, size: int) -> list[int]:
        """The elements in each of the blocks that hold a tensor."""
        page = self.page_size(dtype)
        return [min(page, size - start) for start in range(0, size, page)]
