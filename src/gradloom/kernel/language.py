"""The kernel language: typed vector values in single assignment, and structured statements."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from gradloom.dtypes import DType

if TYPE_CHECKING:
    from gradloom.kernel.builder import Builder


class Type(enum.Enum):
    FLOAT = enum.auto()
    INT = enum.auto()  # 32 bits; wraps on overflow
    BOOL = enum.auto()
    INDEX = enum.auto()  # as wide as the target likes its addresses; never overflows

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
    """What a value is made by. Operands have the result's lanes, except where it says otherwise."""

    CONSTANT = enum.auto()  # attribute: the number; a float by its bits
    GIVEN = enum.auto()  # set by a loop or by the launch, not by a statement of its own
    READ = enum.auto()  # attribute: a Local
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
    ROUND = enum.auto()  # a half goes to the even neighbour
    MINIMUM = enum.auto()  # of a NaN and a number: either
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
    FENCE = enum.auto()  # the same float, which the driver's compiler cannot see through
    ROUND_TO = enum.auto()  # attribute: a 16-bit float type that the device converts

    # Only where the device has approximate maths. Subnormal numbers count as zero.
    APPROXIMATE_EXP2 = enum.auto()
    APPROXIMATE_RECIPROCAL = enum.auto()
    MAXIMUM_OR_NAN = enum.auto()  # NaN if either operand is

    ASSEMBLY = enum.auto()  # attribute: an Assembly

    PACK = enum.auto()  # scalars -> a vector
    PICK = enum.auto()  # attribute: which lanes of the joined operands; one lane gives a scalar
    UNPACK = enum.auto()  # attribute: a Packing; words -> all the floats in them
    EXCHANGE = enum.auto()  # the scalar of the subgroup's thread (own number xor the attribute)

    __hash__ = object.__hash__


Operand: TypeAlias = "Value | float | int | bool"


class Value:
    """A scalar or a short vector. Its operators add statements to the builder that made it."""

    __slots__ = ("attribute", "builder", "instruction", "lanes", "operands", "type")

    def __init__(
        self,
        builder: Builder,
        instruction: Instruction,
        operands: tuple[Value, ...],
        type: Type,
        lanes: int,
        attribute: Any = None,
    ) -> None:
        self.builder = builder
        self.instruction = instruction
        self.operands = operands
        self.type = type
        self.lanes = lanes
        self.attribute = attribute

    def __add__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.ADD, self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.SUBTRACT, self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.MULTIPLY, self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.DIVIDE, self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.DIVIDE, other, self)

    def __mod__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.REMAINDER, self, other)

    def __neg__(self) -> Value:
        return self.builder.apply(Instruction.NEGATE, self) if self.type is Type.FLOAT else 0 - self

    def __abs__(self) -> Value:
        if self.type is Type.FLOAT:
            return self.builder.apply(Instruction.ABS, self)
        return (self < 0).select(-self, self)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.LESS, self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.LESS_EQUAL, self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.LESS, other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.LESS_EQUAL, other, self)

    def __and__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.OR, self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.XOR, self, other)

    def __invert__(self) -> Value:
        return self ^ (True if self.type is Type.BOOL else -1)

    def __lshift__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.SHIFT_LEFT, self, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.SHIFT_RIGHT, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __getitem__(self, lane: int) -> Value:
        return self if self.lanes == 1 else self.builder.pick([self], [lane])

    def equals(self, other: Operand) -> Value:
        return self.builder.apply(Instruction.EQUAL, self, other)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        return self.builder.apply(Instruction.SELECT, self, if_true, if_false)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        return self.builder.apply(Instruction.MULTIPLY_ADD, self, factor, addend)

    def at_most(self, limit: Operand) -> Value:
        return self.builder.apply(Instruction.MINIMUM, self, limit)

    def at_least(self, limit: Operand) -> Value:
        return self.builder.apply(Instruction.MAXIMUM, self, limit)

    def sqrt(self) -> Value:
        return self.builder.apply(Instruction.SQRT, self)

    def floor(self) -> Value:
        return self.builder.apply(Instruction.FLOOR, self)

    def round(self) -> Value:
        return self.builder.apply(Instruction.ROUND, self)

    def fenced(self) -> Value:
        """The same value, rounded here: fast maths cannot regroup its making with its use."""
        is_opaque = self.instruction in (Instruction.CONSTANT, Instruction.LOAD, Instruction.FENCE)
        if is_opaque or self.type is not Type.FLOAT or not self.builder.capabilities.has_fast_maths:
            return self
        return self.builder.apply(Instruction.FENCE, self)

    def is_nan(self) -> Value:
        return self.builder.apply(Instruction.IS_NAN, self)

    def convert(self, type: Type) -> Value:
        return self.builder.define(Instruction.CONVERT, (self,), type, self.lanes)

    def bitcast(self, type: Type) -> Value:
        if type is self.type:
            return self
        return self.builder.define(Instruction.BITCAST, (self,), type, self.lanes)


class Space(enum.Enum):
    DEVICE = enum.auto()  # an argument of the kernel
    GROUP = enum.auto()  # lives as long as one group: a GPU's shared memory, a thread's scratch


class TileMap(NamedTuple):
    """A bfloat16 matrix as the tensor memory accelerator sees it. Sizes are (columns, rows)."""

    offset: int  # elements before its first
    row_stride: int
    extent: tuple[int, int]  # outside, it reads zeros
    tile: tuple[int, int]


@dataclass(eq=False)
class Buffer:
    dtype: DType
    size: int
    space: Space
    tag: Any = None  # how its maker finds the memory to bind
    is_written: bool = False
    # Whether every access is to four aligned elements. WGSL must declare such a buffer that way.
    is_vectorised: bool = True
    tile_map: TileMap | None = None  # if set, the kernel gets this description of the memory
    # It has at most four words, which the kernel only reads. WebGPU binds such a buffer as a
    # uniform one, so it does not count against `Capabilities.bindings`.
    is_uniform: bool = False


class Address(NamedTuple):
    """Element (base + offset) * unit of a buffer. A unit above 1 promises that alignment."""

    buffer: Buffer
    base: Value
    offset: int
    unit: int


class Assembly(NamedTuple):
    """A target's own instruction. In `text`, $name is an operand and $result the value."""

    text: str
    operands: dict[str, Value | Address]
    updates: Value | None  # the value of $result beforehand, if the instruction reads it
    is_pure: bool  # otherwise it keeps its place among loads, stores and barriers


@dataclass(eq=False)
class Local:
    """A register that can be assigned again. As a statement, it declares itself."""

    initial: Value

    def get(self) -> Value:
        first = self.initial
        return first.builder.emit(Instruction.READ, (), first.type, first.lanes, self)

    def set(self, value: Value) -> None:
        value.builder.add(Assign(self, value.builder.splat(value, self.initial.lanes)))


class Assign(NamedTuple):
    local: Local
    value: Value


class Store(NamedTuple):
    address: Address
    value: Value


class Prefetch(NamedTuple):
    """A hint that the memory will be used soon. Any address is allowed."""

    address: Address
    is_written: bool = False  # then other cores have to give up their copies, which takes as long


class Loop(NamedTuple):
    counter: Value
    start: Value
    stop: Value
    body: list[Statement]


class If(NamedTuple):
    condition: Value
    body: list[Statement]


class Barrier:
    """Every thread of the group waits here, and then sees what the others stored."""


Statement: TypeAlias = Value | Local | Assign | Store | Prefetch | Loop | If | Barrier


@dataclass(eq=False)
class Routine:
    """What each of a range of groups does. A group is a GPU's workgroup, or a task on a CPU."""

    name: str
    group: Value
    thread: Value
    groups: range = range(1)
    threads: int = 1
    body: list[Statement] = field(default_factory=list)
    arguments: list[Buffer] = field(default_factory=list)
    arrays: list[Buffer] = field(default_factory=list)  # in Space.GROUP; always float32
    # Groups that should fit one processor at a time. It limits the registers of a thread.
    residency: int | None = None
    variants: int = 1  # ways to write it, which differ in speed: see `Builder.choose`
