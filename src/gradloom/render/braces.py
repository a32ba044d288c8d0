"""What WGSL and OpenCL C share: statements in braces, and one scalar for each lane.

A GPU's threads compute on scalars, so vectors appear only where memory is accessed.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from gradloom.dtypes import DType
from gradloom.kernel.language import (
    Address,
    Assign,
    Barrier,
    Buffer,
    Definition,
    If,
    Instruction,
    Loop,
    Prefetch,
    Register,
    Statement,
    Store,
    Type,
)
from gradloom.kernel.plan import Kernel, KernelParameter, Subkernel, array_names

COMPONENTS = "xyzw"

# An instruction's spelling, by the type of its last operand; None stands for any type.
Spellings = dict[tuple[Instruction, Type | None], str]

COMMON_SPELLINGS: Spellings = {
    (Instruction.ADD, None): "{0} + {1}",
    (Instruction.SUBTRACT, None): "{0} - {1}",
    (Instruction.MULTIPLY, None): "{0} * {1}",
    (Instruction.DIVIDE, None): "{0} / {1}",
    (Instruction.MULTIPLY_ADD, None): "fma({0}, {1}, {2})",
    (Instruction.NEGATE, None): "-{0}",
    (Instruction.SQRT, None): "sqrt({0})",
    (Instruction.FLOOR, None): "floor({0})",
    (Instruction.MINIMUM, None): "min({0}, {1})",
    (Instruction.MAXIMUM, None): "max({0}, {1})",
    (Instruction.LESS, None): "{0} < {1}",
    (Instruction.LESS_EQUAL, None): "{0} <= {1}",
    (Instruction.EQUAL, None): "{0} == {1}",
    (Instruction.AND, None): "{0} & {1}",
    (Instruction.OR, None): "{0} | {1}",
    (Instruction.XOR, None): "{0} ^ {1}",
    (Instruction.XOR, Type.BOOL): "{0} != {1}",
}


class Place(NamedTuple):
    """A buffer as the kernel declares it."""

    name: str
    dtype: DType
    is_vectorised: bool
    is_shared: bool
    is_written: bool = True


def place_of(number: int, parameter: KernelParameter) -> Place:
    dtype, is_written, is_vectorised, *_ = parameter
    return Place(f"buffer{number}", dtype, is_vectorised, False, is_written)


def finite_float(bits: int) -> str | None:
    """The shortest literal that reads back as this float32; None for an infinity or a NaN."""
    number = np.int32(bits).view(np.float32)
    if not math.isfinite(number):
        return None
    # The exact value, because WGSL rounds a literal to 64 bits before it rounds it to 32.
    return f"{float(number)!r}f"


class BraceRenderer(ABC):
    spellings: Spellings
    type_names: dict[Type, str]
    barrier: str

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self._depth = 0
        self._count = 0
        self._names: dict[Definition | Register, list[str]] = {}
        self._places: dict[Buffer, Place] = {}

    @abstractmethod
    def declaration(self, name: str, type_name: str, text: str, *, is_mutable: bool) -> str: ...

    @abstractmethod
    def constant(self, bits: int, type: Type) -> str: ...

    @abstractmethod
    def conversion(self, instruction: Instruction, text: str, target: Type) -> str: ...

    @abstractmethod
    def load_vector(self, place: Place, position: str) -> tuple[str, str] | None:
        """(type, expression) for aligned vector number `position`; None if there is no way."""

    @abstractmethod
    def store_vector(self, place: Place, position: str, lanes: list[str]) -> str | None: ...

    def load_element(self, place: Place, position: str) -> str:
        return f"{place.name}[{position}]"

    def store_element(self, place: Place, position: str, lane: str) -> str:
        return f"{place.name}[{position}] = {lane};"

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def _declare(self, type_name: str, text: str, *, is_mutable: bool = False) -> str:
        self._count += 1
        name = f"v{self._count}"
        self.line(self.declaration(name, type_name, text, is_mutable=is_mutable) + ";")
        return name

    def write_subkernels(self, *, has_spare_groups: bool) -> None:
        """The kernel's body, in which `group` and `thread` are already declared."""
        with self.block(f"if (group < {self.kernel.groups})" if has_spare_groups else ""):
            self._write_spans(list(self.kernel.spans()))

    def _write_spans(self, spans: list[tuple[Subkernel, range]]) -> None:
        """A group finds its subkernel by binary search, since the subkernel may be very short."""
        if len(spans) > 1:
            middle = len(spans) // 2
            with self.block(f"if (group < {spans[middle][1].start})"):
                self._write_spans(spans[:middle])
            with self.block("else"):
                self._write_spans(spans[middle:])
            return
        (((routine, parameters), span),) = spans
        self._places = {
            array: Place(name, array.dtype, array.is_vectorised, True)
            for array, name in array_names(routine).items()
        }
        for buffer, number in zip(routine.arguments, parameters, strict=True):
            self._places[buffer] = place_of(number, self.kernel.parameters[number])
        self.line(f"// {routine.name}")
        shift = self.constant(routine.groups.start - span.start, Type.INDEX)
        group = self._declare(self.type_names[Type.INDEX], f"group + {shift}")
        self._names = {routine.group: [group], routine.thread: ["thread"]}
        self._statements(routine.body)

    def _lanes(self, value: Definition) -> list[str]:
        if value.instruction is Instruction.CONSTANT:
            return [self.constant(value.attribute, value.type)] * value.lanes
        return self._names[value]

    def _statements(self, statements: list[Statement]) -> None:
        for statement in statements:
            match statement:
                case Definition():
                    self._names[statement] = self._value(statement)
                case Register(initial):
                    self._names[statement] = [
                        self._declare(self.type_names[initial.type], lane, is_mutable=True)
                        for lane in self._lanes(initial)
                    ]
                case Assign(local, value):
                    for name, lane in zip(self._names[local], self._lanes(value), strict=True):
                        self.line(f"{name} = {lane};")
                case Store(address, value):
                    self._store(address, self._lanes(value))
                case Loop():
                    self._loop(statement)
                case If(condition, body):
                    with self.block(f"if ({self._lanes(condition)[0]})"):
                        self._statements(body)
                case Barrier():
                    self.line(self.barrier)
                case Prefetch():
                    pass  # a GPU hides the wait with other threads

    def _loop(self, loop: Loop) -> None:
        self._count += 1
        name = f"i{self._count}"
        self._names[loop.counter] = [name]
        (start,), (stop,) = self._lanes(loop.start), self._lanes(loop.stop)
        first = self.declaration(name, self.type_names[Type.INDEX], start, is_mutable=True)
        with self.block(f"for ({first}; {name} < {stop}; {name}++)"):
            self._statements(loop.body)

    def _value(self, value: Definition) -> list[str]:
        instruction = value.instruction
        operands = [self._lanes(operand) for operand in value.operands]
        joined = [lane for operand in operands for lane in operand]
        if instruction is Instruction.PACK:
            return joined
        if instruction is Instruction.PICK:
            return [joined[lane] for lane in value.attribute]
        if instruction is Instruction.LOAD:
            return self._load(value)
        if instruction is Instruction.READ:
            texts = self._names[value.attribute]
        elif instruction in (Instruction.CONVERT, Instruction.BITCAST):
            texts = [self.conversion(instruction, lane, value.type) for lane in joined]
        else:
            spelling = self.spellings.get((instruction, value.operands[-1].type))
            spelling = spelling or self.spellings[instruction, None]
            spell = functools.partial(spelling.format, attribute=value.attribute)
            texts = [spell(*lanes) for lanes in zip(*operands, strict=True)]
        return [self._declare(self.type_names[value.type], text) for text in texts]

    def _position(self, address: Address, scale: int = 1, lane: int = 0) -> str:
        (text,) = self._lanes(address.base)
        text = text if scale == 1 else f"{text} * {scale}"
        offset = address.offset * scale + lane
        return f"{text} + {self.constant(offset, Type.INDEX)}" if offset else text

    def _positions(self, address: Address, count: int) -> list[str]:
        return [self._position(address, address.unit, lane) for lane in range(count)]

    def _load(self, value: Definition) -> list[str]:
        address = value.attribute
        place = self._places[address.buffer]
        if address.unit == len(COMPONENTS) and (
            vector := self.load_vector(place, self._position(address))
        ):
            name = self._declare(*vector)
            return [f"{name}.{component}" for component in COMPONENTS]
        type_name = self.type_names[value.type]
        positions = self._positions(address, value.lanes)
        return [self._declare(type_name, self.load_element(place, at)) for at in positions]

    def _store(self, address: Address, lanes: list[str]) -> None:
        place = self._places[address.buffer]
        if address.unit == len(COMPONENTS) and (
            text := self.store_vector(place, self._position(address), lanes)
        ):
            self.line(text)
            return
        for position, lane in zip(self._positions(address, len(lanes)), lanes, strict=True):
            self.line(self.store_element(place, position, lane))
