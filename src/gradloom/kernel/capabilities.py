"""What a device can do. Schedules and the compiler ask this, never a device's name."""

from dataclasses import dataclass

from gradloom.dtypes import DType

UNLIMITED = 2**62


@dataclass(frozen=True)
class Capabilities:
    has_workgroups: bool  # groups of threads with shared memory; otherwise one thread a group
    processors: int  # groups that really run at once: cores, or a GPU's multiprocessors
    lanes: int = 4  # floats in the widest load
    vector_registers: int = 0  # of a CPU
    threads: int = 256  # in a workgroup
    most_threads: int = 256  # that a kernel with few registers may ask for instead
    group_memory: int = 16 * 1024  # bytes
    subgroup: int = 1  # threads that can exchange registers
    bindings: int = 64  # buffers a kernel
    binding_bytes: int = UNLIMITED
    has_bytes: bool = True  # without, bool and uint8 are stored in 32 bits
    unpacks: bool = False  # one instruction widens a vector of 16-bit or 8-bit numbers
    loop_turns: int = UNLIMITED  # of one thread, in all its loops together
    is_emulated: bool = False  # a GPU in software: long kernels take it very long to compile
    # The driver's compiler may regroup arithmetic and assume that values are finite, as shader
    # compilers do. See `Value.fenced` and compiler/compared.py.
    has_fast_maths: bool = False
    poisons: bool = False  # for tests: memory is filled with NaN whenever it is handed on

    # The rest is for bf16 plans.
    has_tensor_cores: bool = False  # mma.sync, ldmatrix and cp.async
    has_warpgroups: bool = False  # wgmma, and the tensor memory accelerator
    approximates: bool = False  # exp and division may be off by a few float32 roundings

    def item_size(self, dtype: DType) -> int:
        return dtype.size if self.has_bytes else 4

    def page_size(self, dtype: DType) -> int:
        """The elements in one binding: a power of two, so that no aligned vector crosses a page."""
        return 1 << (self.binding_bytes // self.item_size(dtype)).bit_length() - 1

    def pages(self, dtype: DType, size: int) -> list[int]:
        """The elements in each of the blocks that hold a tensor."""
        page = self.page_size(dtype)
        return [min(page, size - start) for start in range(0, size, page)]
