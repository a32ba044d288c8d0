"""The kernel language: an IR of typed vector values in SSA form, and structured statements.

This file is the plain data that renderers read. Schedules write it through `values.py` and
`builder.py`. The language is the same for every device, and it names things as follows:

- A *routine* is the code of a kernel. It runs as a range of *groups*, each of which is a thread
  block (workgroup) on a GPU and one thread's task on a CPU.
- A *subgroup* is a warp: the threads that can exchange registers.
- The *lanes* of a value are the elements of a short vector in one thread, not a warp's threads.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from gradloom.dtypes import DType
from gradloom.kernel.capabilities import MatrixShape


class Type(enum.Enum):
    FLOAT = enum.auto()
    INT = enum.auto()  # 32 bits; wraps on overflow
    BOOL = enum.auto()
    INDEX = enum.auto()  # as wide as the target likes its addresses; never overflows
    # Fragments of the routine's matrix shape. A subgroup holds each, and it counts as one lane.
    MATRIX_A = enum.auto()  # [m, k] 16-bit floats
    MATRIX_B = enum.auto()  # [k, n] 16-bit floats
    ACCUMULATOR = enum.auto()  # [m, n] floats

    __hash__ = object.__hash__


# Registers have 32 bits, so a narrower element is widened when it is loaded.
REGISTER_TYPES = {
    DType.FLOAT32: Type.FLOAT,
    DType.BFLOAT16: Type.FLOAT,
    DType.FLOAT16: Type.FLOAT,
    DType.INT32: Type.INT,
    DType.INT8: Type.INT,
    DType.UINT8: Type.INT,
    DType.BOOL: Type.BOOL,
}


class Instruction(enum.Enum):
    """The instructions. Operands have the result's lanes, except where a comment says otherwise."""

    CONSTANT = enum.auto()  # attribute: the number; a float by its bits
    GIVEN = enum.auto()  # set by a loop or by the launch, not by a statement of its own
    READ = enum.auto()  # attribute: a Register
    # The attribute is an Address. A 16-bit float that is loaded as an INT gives its bits, and an
    # INT that is stored as one is taken for its bits.
    LOAD = enum.auto()

    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()  # integers round toward zero, and an index is never negative here
    REMAINDER = enum.auto()  # of integers that are not negative
    MULTIPLY_ADD = enum.auto()  # rounds once, where the hardware can
    NEGATE = enum.auto()
    ABS = enum.auto()
    SQRT = enum.auto()
    FLOOR = enum.auto()
    ROUND = enum.auto()  # a tie goes to the even neighbour
    MINIMUM = enum.auto()  # given a NaN and a number, it may return either
    MAXIMUM = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    IS_NAN = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    XOR = enum.auto()
    SHIFT_LEFT = enum.auto()
    SHIFT_RIGHT = enum.auto()  # fills with zeros
    SELECT = enum.auto()
    CONVERT = enum.auto()  # int to or from float or index; any value for a float out of range
    BITCAST = enum.auto()
    FENCE = enum.auto()  # an optimisation barrier: the same float, opaque to the driver
    ROUND_TO = enum.auto()  # attribute: a 16-bit float type that the device converts

    # Only where the device has approximate maths. The approximations take subnormals for zero.
    APPROXIMATE_EXP2 = enum.auto()
    APPROXIMATE_RECIPROCAL = enum.auto()
    MAXIMUM_OR_NAN = enum.auto()  # exact, and NaN if either operand is

    # Only where the device has cooperative matrices. kernel/matrices.py describes them.
    MATRIX_FILL = enum.auto()  # attribute: the number in every element
    MATRIX_LOAD = enum.auto()  # attribute: a MatrixAddress
    MATRIX_MULTIPLY_ADD = enum.auto()  # a b + accumulator
    MATRIX_SCALE = enum.auto()  # two accumulators, multiplied element by element
    # The attribute is a 16-bit float type that the device converts. (low, high) -> an INT of both.
    PACK_HALVES = enum.auto()

    ASSEMBLY = enum.auto()  # attribute: an Assembly

    PACK = enum.auto()  # scalars -> a vector
    PICK = enum.auto()  # attribute: which lanes of the joined operands; one lane gives a scalar
    # A butterfly shuffle: the operand in the thread whose number is ours xor the attribute.
    EXCHANGE = enum.auto()

    __hash__ = object.__hash__


@dataclass(eq=False, slots=True)
class Definition:
    """A scalar or a short vector that is computed once, in static single assignment form."""

    instruction: Instruction
    operands: tuple[Definition, ...]
    type: Type
    lanes: int
    attribute: Any = None


class Space(enum.Enum):
    DEVICE = enum.auto()  # an argument of the kernel
    GROUP = enum.auto()  # lives as long as one group: a GPU's shared memory, a thread's scratch


class TensorMap(NamedTuple):
    """A matrix of 16-bit floats as NVIDIA's TMA hardware sees it. Sizes are (columns, rows)."""

    offset: int  # the position of its first element in the buffer
    row_stride: int
    extent: tuple[int, int]  # outside this, loads give zeros
    tile: tuple[int, int]


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: int
    space: Space
    tag: Any = None  # the compiler's name for the memory to bind here
    is_written: bool = False
    # Whether every access is to four aligned elements. WGSL must declare such a buffer that way.
    is_vectorised: bool = True
    # If set, the kernel's argument points to this tensor map of the memory, not to the memory.
    tensor_map: TensorMap | None = None
    # It has at most four words, which the kernel only reads. WebGPU binds such a buffer as a
    # uniform one, so it does not count against `Capabilities.bindings`.
    is_uniform: bool = False


class Address(NamedTuple):
    """Element (base + offset) * unit of a buffer. A unit above 1 promises that alignment."""

    buffer: Buffer
    base: Definition
    offset: int
    unit: int


class MatrixAddress(NamedTuple):
    """A fragment's elements in a shared array."""

    corner: Address
    stride: int  # words from one row to the next, or from one column to the next
    is_column_major: bool


class Assembly(NamedTuple):
    """Inline PTX, or on a CPU lines of LLVM IR. $name is an operand, and $result the value."""

    text: str
    operands: dict[str, Definition | Address]
    updates: Definition | None  # the value of $result beforehand, if the instruction reads it
    is_pure: bool  # otherwise it keeps its place among loads, stores and barriers


@dataclass(eq=False)
class Register:
    """A register that can be assigned again. As a statement, it declares itself."""

    initial: Definition


class Assign(NamedTuple):
    register: Register
    value: Definition


class Store(NamedTuple):
    address: Address
    value: Definition


class MatrixStore(NamedTuple):
    address: MatrixAddress
    value: Definition  # an accumulator


class Prefetch(NamedTuple):
    """A hint that the memory will be used soon. Any address is allowed."""

    address: Address
    is_written: bool = False  # the prefetch then also takes the cache line from other cores


class Loop(NamedTuple):
    counter: Definition
    start: Definition
    stop: Definition
    body: list[Statement]


class If(NamedTuple):
    condition: Definition
    body: list[Statement]


class Barrier:
    """Every thread of the group waits here, and then sees what the others stored."""


class SubgroupBarrier:
    """The same among the threads of one subgroup. Only routines with matrices have it."""


Statement: TypeAlias = (
    Definition
    | Register
    | Assign
    | Store
    | MatrixStore
    | Prefetch
    | Loop
    | If
    | Barrier
    | SubgroupBarrier
)


@dataclass(eq=False)
class Routine:
    """The code that each of a range of groups runs."""

    name: str
    group: Definition
    thread: Definition
    groups: range = range(1)
    threads: int = 1
    # A stored plan has its kernels' source in place of their statements.
    body: list[Statement] = field(default_factory=list, metadata={"is_stored": False})
    arguments: list[Buffer] = field(default_factory=list)
    arrays: list[Buffer] = field(default_factory=list)  # in Space.GROUP; always float32
    # The groups that should fit one SM at a time, as in CUDA's __launch_bounds__. It limits the
    # registers of a thread.
    blocks_per_sm: int | None = None
    matrix_shape: MatrixShape | None = None  # of its fragments, if it has any
    # If set, the routine asks to overlap other kernels, and so many of its first statements may run
    # before those that it depends on have ended: see `await_earlier_kernels`.
    early_statements: int | None = None
    variants: int = 1  # how many tilings its schedule offers: see `Builder.choose`
    equivalents: tuple[int, ...] = (0,)  # the variants that give the same bits as the first

    def await_earlier_kernels(self) -> None:
        """The body so far reads only the plan's inputs, so it may overlap the kernels before it."""
        self.early_statements = len(self.body)
