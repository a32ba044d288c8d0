"""Routines in LLVM IR. `host` and `nvptx` add what differs between targets."""

import struct
from typing import NamedTuple

from gradloom.dtypes import HALVES, DType
from gradloom.kernel.language import (
    Address,
    Assign,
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

BUFFER_ALIGNMENT = 64  # bytes: what a device must give every buffer

_ELEMENTS = {
    DType.FLOAT32: "float",
    DType.BFLOAT16: "bfloat",
    DType.FLOAT16: "half",
    DType.INT32: "i32",
    DType.INT8: "i8",
    DType.UINT8: "i8",
    DType.BOOL: "i8",
}

# For floats, for data integers and bools, and for indices.
_BINARY = {
    Instruction.ADD: ("fadd", "add", "add nsw"),
    Instruction.SUBTRACT: ("fsub", "sub", "sub nsw"),
    Instruction.MULTIPLY: ("fmul", "mul", "mul nsw"),
    Instruction.DIVIDE: ("fdiv", "sdiv", "udiv"),
    Instruction.REMAINDER: ("", "urem", "urem"),
    Instruction.LESS: ("fcmp olt", "icmp slt", "icmp slt"),
    Instruction.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp sle"),
    Instruction.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq"),
    Instruction.AND: ("", "and", "and"),
    Instruction.OR: ("", "or", "or"),
    Instruction.XOR: ("", "xor", "xor"),
    Instruction.SHIFT_LEFT: ("", "shl", "shl"),
    Instruction.SHIFT_RIGHT: ("", "lshr", "lshr"),
}
_COLUMNS = {Type.FLOAT: 0, Type.INT: 1, Type.BOOL: 1, Type.INDEX: 2}


class Pointer(NamedTuple):
    type: str
    name: str


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class FunctionWriter:
    """The body of one function. Locals are stack slots, which LLVM turns into registers."""

    index_type = "i64"
    intrinsics = {  # noqa: RUF012
        Instruction.MULTIPLY_ADD: "fmuladd",
        Instruction.ABS: "fabs",
        Instruction.SQRT: "sqrt",
        Instruction.FLOOR: "floor",
        Instruction.ROUND: "nearbyint",
    }

    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}  # a set that keeps its order
        self.names: dict[Definition | Register, str] = {}
        self.pointers: dict[Buffer, Pointer] = {}
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0

    def body(self) -> str:
        return "\n".join(["{", *self._slots, *self._lines, "  ret void", "}"])

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def line(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def label(self, name: str) -> None:
        self._lines.append(f"{name}:")

    def assign(self, text: str) -> str:
        name = self.fresh("%v")
        self.line(f"{name} = {text}")
        return name

    def call(self, result: str, function: str, *arguments: tuple[str, str]) -> str:
        """Call an intrinsic with (type, name) arguments."""
        types = ", ".join(type_name for type_name, _ in arguments)
        self.declarations[f"declare {result} @{function}({types})"] = None
        text = f"call {result} @{function}({', '.join(' '.join(pair) for pair in arguments)})"
        if result == "void":
            self.line(text)
            return ""
        return self.assign(text)

    def type_of(self, value: Definition) -> str:
        scalars = {Type.FLOAT: "float", Type.INT: "i32", Type.BOOL: "i1"}
        return _vector(scalars.get(value.type, self.index_type), value.lanes)

    def name_of(self, value: Definition) -> str:
        if value.instruction is not Instruction.CONSTANT:
            return self.names[value]
        text = str(value.attribute)
        if value.type is Type.FLOAT:
            # LLVM spells a float as the bits of the double with the same value.
            (number,) = struct.unpack("<f", struct.pack("<i", value.attribute))
            text = "0x" + struct.pack(">d", number).hex()
        if value.lanes == 1:
            return text
        element = self.type_of(value)[1:-1].partition(" x ")[2]
        return f"splat ({element} {text})"

    def typed(self, value: Definition) -> str:
        return f"{self.type_of(value)} {self.name_of(value)}"

    def statements(self, statements: list[Statement]) -> None:
        for statement in statements:
            match statement:
                case Definition():
                    self.names[statement] = self.value(statement)
                case Register(initial):
                    self.names[statement] = self._slot(initial)
                case Assign(local, value):
                    self.line(f"store {self.typed(value)}, ptr {self.names[local]}")
                case Store(address, value):
                    self._store(address, value)
                case Prefetch(address, is_written):
                    self.prefetch(self.pointer(address), is_written)
                case Loop():
                    self._loop(statement)
                case If(condition, body):
                    self.branch(self.name_of(condition), body)
                case _:
                    self.barrier()

    def prefetch(self, pointer: Pointer, is_written: bool) -> None:
        hints = [("i32", f"{is_written:d}"), ("i32", "3"), ("i32", "1")]  # into all caches, as data
        self.call("void", "llvm.prefetch.p0", pointer, *hints)

    def barrier(self) -> None:
        raise AssertionError("A group of one thread needs no barrier.")

    def _slot(self, initial: Definition) -> str:
        name = self.fresh("%slot")
        self._slots.append(f"  {name} = alloca {self.type_of(initial)}")
        self.line(f"store {self.typed(initial)}, ptr {name}")
        return name

    def branch(self, condition: str, body: list[Statement]) -> None:
        inside, after = self.fresh("then"), self.fresh("after")
        self.line(f"br i1 {condition}, label %{inside}, label %{after}")
        self.label(inside)
        self.statements(body)
        self.line(f"br label %{after}")
        self.label(after)

    def _loop(self, loop: Loop) -> None:
        test, inside, after = self.fresh("test"), self.fresh("loop"), self.fresh("after")
        slot, index = self._slot(loop.start), self.index_type
        self.line(f"br label %{test}")
        self.label(test)
        counter = self.names[loop.counter] = self.assign(f"load {index}, ptr {slot}")
        goes_on = self.assign(f"icmp slt {index} {counter}, {self.name_of(loop.stop)}")
        self.line(f"br i1 {goes_on}, label %{inside}, label %{after}")
        self.label(inside)
        self.statements(loop.body)
        following = self.assign(f"add nsw {index} {counter}, 1")
        self.line(f"store {index} {following}, ptr {slot}")
        self.line(f"br label %{test}")
        self.label(after)

    def pointer(self, address: Address) -> Pointer:
        pointer = self.pointers[address.buffer]
        step = f"getelementptr [{address.unit} x {_ELEMENTS[address.buffer.dtype]}], {pointer.type}"
        name = self.assign(f"{step} {pointer.name}, {self.typed(address.base)}")
        if address.offset:
            name = self.assign(f"{step} {name}, {self.index_type} {address.offset}")
        return Pointer(pointer.type, name)

    def _access(self, address: Address, value: Definition) -> tuple[str, str]:
        """The type in memory, and the operand "pointer, align n"."""
        dtype, pointer = address.buffer.dtype, self.pointer(address)
        alignment = min(dtype.size * (address.unit & -address.unit), BUFFER_ALIGNMENT)
        element = "i16" if dtype in HALVES and value.type is Type.INT else _ELEMENTS[dtype]
        return _vector(element, value.lanes), f"{' '.join(pointer)}, align {alignment}"

    def _load(self, value: Definition) -> str:
        stored, place = self._access(value.attribute, value)
        name = self.assign(f"load {stored}, {place}")
        if stored != self.type_of(value):
            is_signed = value.attribute.buffer.dtype is DType.INT8
            widen = "fpext" if value.type is Type.FLOAT else "sext" if is_signed else "zext"
            name = self.assign(f"{widen} {stored} {name} to {self.type_of(value)}")
        return name

    def _store(self, address: Address, value: Definition) -> None:
        stored, place = self._access(address, value)
        name = self.name_of(value)
        if stored != self.type_of(value):
            narrow = "fptrunc" if value.type is Type.FLOAT else "trunc"
            name = self.assign(f"{narrow} {self.typed(value)} to {stored}")
        self.line(f"store {stored} {name}, {place}")

    def value(self, value: Definition) -> str:
        instruction, operands, result = value.instruction, value.operands, self.type_of(value)
        if instruction in _BINARY:
            return self._binary(instruction, *operands)
        if instruction in self.intrinsics:
            suffix = "f32" if value.lanes == 1 else f"v{value.lanes}f32"
            function = f"llvm.{self.intrinsics[instruction]}.{suffix}"
            return self.call(result, function, *((result, self.name_of(x)) for x in operands))
        match instruction:
            case Instruction.LOAD:
                return self._load(value)
            case Instruction.READ:
                return self.assign(f"load {result}, ptr {self.names[value.attribute]}")
            case Instruction.NEGATE:
                return self.assign(f"fneg {self.typed(operands[0])}")
            case Instruction.IS_NAN:
                return self.assign(f"fcmp uno {self.typed(operands[0])}, zeroinitializer")
            case Instruction.SELECT:
                return self.assign(f"select {', '.join(map(self.typed, operands))}")
            case Instruction.MINIMUM | Instruction.MAXIMUM:
                order = operands if instruction is Instruction.MINIMUM else operands[::-1]
                first_wins = (
                    f"{_vector('i1', value.lanes)} {self._binary(Instruction.LESS, *order)}"
                )
                return self.assign(f"select {first_wins}, {', '.join(map(self.typed, operands))}")
            case Instruction.BITCAST:
                return self.assign(f"bitcast {self.typed(operands[0])} to {result}")
            case Instruction.ROUND_TO:
                narrow = _vector(_ELEMENTS[value.attribute], value.lanes)
                name = self.assign(f"fptrunc {self.typed(operands[0])} to {narrow}")
                return self.assign(f"fpext {narrow} {name} to {result}")
            case Instruction.CONVERT:
                return self._convert(operands[0], value)
            case Instruction.PACK:
                return self._pack(value)
            case Instruction.PICK:
                return self._pick(value)
        raise AssertionError(f"This target has no {instruction}.")

    def _binary(self, instruction: Instruction, a: Definition, b: Definition) -> str:
        operation = _BINARY[instruction][_COLUMNS[a.type]]
        return self.assign(f"{operation} {self.typed(a)}, {self.name_of(b)}")

    def _convert(self, source: Definition, value: Definition) -> str:
        result = self.type_of(value)
        if self.type_of(source) == result:
            return self.name_of(source)
        if source.type is Type.FLOAT:
            # Out of range the result is poison, which `freeze` makes an ordinary value.
            whole = self.assign(f"fptosi {self.typed(source)} to {result}")
            return self.assign(f"freeze {result} {whole}")
        operation = {Type.FLOAT: "sitofp", Type.INDEX: "sext", Type.INT: "trunc"}[value.type]
        return self.assign(f"{operation} {self.typed(source)} to {result}")

    def _pack(self, value: Definition) -> str:
        result, vector = self.type_of(value), "poison"
        is_splat = len(set(value.operands)) == 1
        for lane, scalar in enumerate(value.operands[:1] if is_splat else value.operands):
            vector = self.assign(
                f"insertelement {result} {vector}, {self.typed(scalar)}, i32 {lane}"
            )
        if not is_splat:
            return vector
        first = f"{_vector('i32', value.lanes)} zeroinitializer"
        return self.assign(f"shufflevector {result} {vector}, {result} poison, {first}")

    def _pick(self, value: Definition) -> str:
        first, last = value.operands[0], value.operands[-1]
        if value.lanes == 1:
            return self.assign(f"extractelement {self.typed(first)}, i32 {value.attribute[0]}")
        lanes = ", ".join(f"i32 {lane}" for lane in value.attribute)
        mask = f"{_vector('i32', value.lanes)} <{lanes}>"
        return self.assign(f"shufflevector {self.typed(first)}, {self.typed(last)}, {mask}")
