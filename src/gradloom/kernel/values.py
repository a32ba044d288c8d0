"""Values that a schedule computes with: each of their operators writes one instruction.

Python runs while a kernel is built, so `a * b + c` adds two definitions to the routine. The
`Emitter` that holds them does common subexpression elimination as it goes: an equal definition in
an enclosing block is used again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gradloom.kernel.capabilities import Capabilities
from gradloom.kernel.language import (
    Address,
    Assembly,
    Assign,
    Definition,
    Instruction,
    Register,
    Statement,
    Type,
)

Remembered = TypeVar("Remembered")
ValueLike: TypeAlias = "Value | float | int | bool"

_PREDICATES = (Instruction.LESS, Instruction.LESS_EQUAL, Instruction.EQUAL, Instruction.IS_NAN)
_PYTHON_TYPES = {float: Type.FLOAT, int: Type.INT, bool: Type.BOOL}


class Value(Definition):
    """A definition with operators, which write their instructions to the builder that made it."""

    __slots__ = ("builder",)

    def __init__(
        self,
        builder: Emitter,
        instruction: Instruction,
        operands: tuple[Value, ...],
        type: Type,
        lanes: int,
        attribute: Any = None,
    ) -> None:
        super().__init__(instruction, operands, type, lanes, attribute)
        self.builder = builder

    def __add__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.ADD, self, other)

    def __sub__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.SUBTRACT, self, other)

    def __rsub__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.SUBTRACT, other, self)

    def __mul__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.MULTIPLY, self, other)

    def __truediv__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.DIVIDE, self, other)

    def __rtruediv__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.DIVIDE, other, self)

    def __mod__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.REMAINDER, self, other)

    def __neg__(self) -> Value:
        return self.builder.apply(Instruction.NEGATE, self) if self.type is Type.FLOAT else 0 - self

    def __abs__(self) -> Value:
        if self.type is Type.FLOAT:
            return self.builder.apply(Instruction.ABS, self)
        return (self < 0).select(-self, self)

    def __lt__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.LESS, self, other)

    def __le__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.LESS_EQUAL, self, other)

    def __gt__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.LESS, other, self)

    def __ge__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.LESS_EQUAL, other, self)

    def __and__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.AND, self, other)

    def __or__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.OR, self, other)

    def __xor__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.XOR, self, other)

    def __invert__(self) -> Value:
        return self ^ (True if self.type is Type.BOOL else -1)

    def __lshift__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.SHIFT_LEFT, self, other)

    def __rshift__(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.SHIFT_RIGHT, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __getitem__(self, lane: int) -> Value:
        return self if self.lanes == 1 else self.builder.pick([self], [lane])

    def equals(self, other: ValueLike) -> Value:
        return self.builder.apply(Instruction.EQUAL, self, other)

    def select(self, if_true: ValueLike, if_false: ValueLike) -> Value:
        return self.builder.apply(Instruction.SELECT, self, if_true, if_false)

    def multiply_add(self, factor: ValueLike, addend: ValueLike) -> Value:
        return self.builder.apply(Instruction.MULTIPLY_ADD, self, factor, addend)

    def at_most(self, limit: ValueLike) -> Value:
        return self.builder.apply(Instruction.MINIMUM, self, limit)

    def at_least(self, limit: ValueLike) -> Value:
        return self.builder.apply(Instruction.MAXIMUM, self, limit)

    def sqrt(self) -> Value:
        return self.builder.apply(Instruction.SQRT, self)

    def floor(self) -> Value:
        return self.builder.apply(Instruction.FLOOR, self)

    def round(self) -> Value:
        return self.builder.apply(Instruction.ROUND, self)

    def fenced(self) -> Value:
        """The same value behind an optimisation barrier, which fast maths cannot regroup across."""
        return self if self.instruction is Instruction.LOAD else self.disguised()

    def disguised(self) -> Value:
        """The same value, which fast maths cannot tell to be the same, even if it is a load."""
        is_opaque = self.instruction in (Instruction.CONSTANT, Instruction.FENCE)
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


@dataclass(eq=False)
class Local(Register):
    """A mutable variable of the kernel, such as an accumulator."""

    initial: Value

    def get(self) -> Value:
        first = self.initial
        return first.builder.emit(Instruction.READ, (), first.type, first.lanes, self)

    def set(self, value: Value) -> None:
        value.builder.add(Assign(self, value.builder.splat(value, self.initial.lanes)))


class Emitter:
    """The part of a `Builder` that writes values. It knows nothing of memory or control flow."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._statements: list[Statement] = []  # of the block that is being written
        self._known: list[dict[Hashable, Any]] = [{}]  # what `remember` has, for each open block
        self._constants: dict[Hashable, Value] = {}

    def add(self, statement: Statement) -> None:
        self._statements.append(statement)

    def remember(self, key: Hashable, make: Callable[[], Remembered]) -> Remembered:
        """The result of `make`, which is called only if no enclosing block has one for this key."""
        for known in reversed(self._known):
            if key in known:
                found: Remembered = known[key]
                return found
        made = self._known[-1][key] = make()
        return made

    def emit(
        self,
        instruction: Instruction,
        operands: tuple[Value, ...],
        type: Type,
        lanes: int,
        attribute: Any = None,
    ) -> Value:
        """Write an instruction here, even if an equal one has been written before."""
        value = Value(self, instruction, operands, type, lanes, attribute)
        self.add(value)
        return value

    def define(
        self,
        instruction: Instruction,
        operands: tuple[Value, ...],
        type: Type,
        lanes: int,
        attribute: Any = None,
    ) -> Value:
        """Like `emit`, for a pure instruction: an equal one that is still in scope is reused."""
        key = instruction, operands, type, attribute
        for known in reversed(self._known):  # this is `remember` written out, for speed
            if (found := known.get(key)) is not None:
                return found  # type: ignore[no-any-return]
        value = self._known[-1][key] = self.emit(instruction, operands, type, lanes, attribute)
        return value

    def _given(self) -> Value:
        return Value(self, Instruction.GIVEN, (), Type.INDEX, 1)

    def constant(self, number: float, type: Type, lanes: int = 1) -> Value:
        if type is Type.FLOAT:
            return self._constant(int(np.float32(number).view(np.int32)), type, lanes)
        if type is Type.INT:
            return self._constant((int(number) + 2**31) % 2**32 - 2**31, type, lanes)
        return self._constant(int(number), type, lanes)

    def _constant(self, bits: int, type: Type, lanes: int) -> Value:
        if (value := self._constants.get((bits, type, lanes))) is None:
            value = Value(self, Instruction.CONSTANT, (), type, lanes, bits)
            self._constants[bits, type, lanes] = value
        return value

    def apply(self, instruction: Instruction, *operands: ValueLike) -> Value:
        """An elementwise instruction. Numbers and scalars are broadcast to fit the others."""
        typed = operands[1:] if instruction is Instruction.SELECT else operands
        type_, lanes = None, 1
        for operand in typed:
            if isinstance(operand, Value):
                assert type_ is None or operand.type is type_, (instruction, type_, operand.type)
                type_ = operand.type
        type_ = type_ or _PYTHON_TYPES[type(typed[0])]
        for operand in operands:
            if isinstance(operand, Value) and operand.lanes > lanes:
                lanes = operand.lanes
        values = [
            self.splat(x, lanes) if isinstance(x, Value) else self.constant(x, type_, lanes)
            for x in operands
        ]
        return self.define(
            instruction, tuple(values), Type.BOOL if instruction in _PREDICATES else type_, lanes
        )

    def splat(self, value: Value, lanes: int) -> Value:
        """A scalar in every lane of a vector."""
        if value.lanes == lanes:
            return value
        assert value.lanes == 1
        if value.instruction is Instruction.CONSTANT:
            return self._constant(value.attribute, value.type, lanes)
        return self.pack([value] * lanes)

    def pack(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        return self.define(Instruction.PACK, tuple(scalars), scalars[0].type, len(scalars))

    def pick(self, vectors: Sequence[Value], lanes: Sequence[int]) -> Value:
        """Some lanes of one vector, or of two of equal length joined."""
        first = vectors[0]
        return self.define(Instruction.PICK, tuple(vectors), first.type, len(lanes), tuple(lanes))

    def exchange(self, scalar: Value, distance: int) -> Value:
        """A butterfly shuffle: the value in the thread whose number is ours xor `distance`."""
        assert distance < self.capabilities.subgroup
        return self.emit(Instruction.EXCHANGE, (scalar,), scalar.type, 1, distance)

    def assembly(
        self,
        text: str,
        result: Value | tuple[Type, int] = (Type.INT, 0),
        *,
        is_pure: bool = False,
        **operands: Value | Address,
    ) -> Value:
        """See `Assembly`. `result` is a value to update, or the type and lanes to make."""
        updates = result if isinstance(result, Value) else None
        type_, lanes = (result.type, result.lanes) if isinstance(result, Value) else result
        attribute = Assembly(text, dict(operands), updates, is_pure)
        return self.emit(Instruction.ASSEMBLY, (), type_, lanes, attribute)

    def local(self, initial: Value) -> Local:
        local = Local(initial)
        self.add(local)
        return local
