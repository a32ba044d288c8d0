"""Spells a kernel's statements in SPIR-V, with one scalar for each lane of a value.

Every float instruction is marked NoContraction. So the driver computes what the kernel says, in the
kernel's order, and a fence needs no code.
"""

from collections.abc import Callable

from gradloom.kernel.language import (
    Address,
    Assign,
    Barrier,
    Buffer,
    Definition,
    If,
    Instruction,
    Loop,
    MatrixAddress,
    MatrixStore,
    Prefetch,
    Register,
    Statement,
    Store,
    SubgroupBarrier,
    Type,
)
from gradloom.kernel.plan import Kernel, Subkernel, array_names
from gradloom.render.spirv.arrays import VECTOR, Array, floats_of_halves, halves_of_floats
from gradloom.render.spirv.matrices import USES, Matrices
from gradloom.render.spirv.module import SUBGROUP, Features, Id, Module

_SCALARS = {Type.FLOAT: "float", Type.INT: "uint", Type.INDEX: "uint", Type.BOOL: "bool"}
_INFINITY_BITS, _ONE_BITS, _SIZE_BITS = 0x7F800000, 0x3F800000, 0x7FFFFFFF

# By the type of the last operand. A name without "Op" is an instruction of GLSL.std.450.
_FLOAT_OPCODES = {
    Instruction.ADD: "OpFAdd",
    Instruction.SUBTRACT: "OpFSub",
    Instruction.MULTIPLY: "OpFMul",
    Instruction.DIVIDE: "OpFDiv",
    Instruction.MULTIPLY_ADD: "Fma",
    Instruction.NEGATE: "OpFNegate",
    Instruction.ABS: "FAbs",
    Instruction.SQRT: "Sqrt",
    Instruction.FLOOR: "Floor",
    Instruction.ROUND: "RoundEven",
    Instruction.MINIMUM: "FMin",
    Instruction.MAXIMUM: "FMax",
    Instruction.LESS: "OpFOrdLessThan",
    Instruction.LESS_EQUAL: "OpFOrdLessThanEqual",
    Instruction.EQUAL: "OpFOrdEqual",
    Instruction.APPROXIMATE_EXP2: "Exp2",
}
_INT_OPCODES = {
    Instruction.ADD: "OpIAdd",
    Instruction.SUBTRACT: "OpISub",
    Instruction.MULTIPLY: "OpIMul",
    Instruction.DIVIDE: "OpSDiv",
    Instruction.REMAINDER: "OpUMod",
    Instruction.MINIMUM: "SMin",
    Instruction.MAXIMUM: "SMax",
    Instruction.LESS: "OpSLessThan",
    Instruction.LESS_EQUAL: "OpSLessThanEqual",
    Instruction.EQUAL: "OpIEqual",
    Instruction.AND: "OpBitwiseAnd",
    Instruction.OR: "OpBitwiseOr",
    Instruction.XOR: "OpBitwiseXor",
    Instruction.SHIFT_LEFT: "OpShiftLeftLogical",
    Instruction.SHIFT_RIGHT: "OpShiftRightLogical",
}
_OPCODES = {
    Type.FLOAT: _FLOAT_OPCODES,
    Type.INT: _INT_OPCODES,
    Type.INDEX: _INT_OPCODES | {Instruction.DIVIDE: "OpUDiv"},  # the cheaper division
    Type.BOOL: {
        Instruction.EQUAL: "OpLogicalEqual",
        Instruction.AND: "OpLogicalAnd",
        Instruction.OR: "OpLogicalOr",
        Instruction.XOR: "OpLogicalNotEqual",
    },
}


class Writer:
    def __init__(self, kernel: Kernel, features: Features) -> None:
        self.kernel, self.module = kernel, Module(features)
        self.ids: dict[Definition | Register, list[Id]] = {}  # one for each lane
        self.arrays: dict[Buffer, Array] = {}
        self._bound = [Array.bound(self.module, *each) for each in enumerate(kernel.parameters)]
        self._opaque_floats: dict[int, Id] = {}

    def text(self) -> str:
        module, kernel = self.module, self.kernel
        columns, rows = kernel.grid
        with module.in_prologue():
            place = module.built_in("WorkgroupId", module.type("uint", 3))
            group, row, self._opaque_zero = (
                module.value("OpCompositeExtract", module.type("uint"), place, n) for n in range(3)
            )
            if rows > 1:
                above = module.integer_value("OpIMul", row, columns)
                group = module.integer_value("OpIAdd", group, above)
        spans = list(kernel.spans())
        if columns * rows > kernel.groups:
            self._branch(
                self._is_below(group, kernel.groups), lambda: self._subkernels(group, spans)
            )
        else:
            self._subkernels(group, spans)
        with module.in_prologue():
            self._define_thread()
        return module.text(kernel.threads)

    def _define_thread(self) -> None:
        """Subgroup code expects consecutive threads in a subgroup, which Vulkan does not promise.

        So such a kernel numbers its threads by their subgroups, all of which are full.
        """
        module, uint = self.module, self.module.type("uint")
        if "GroupNonUniform" in module.capabilities:
            size = module.features.subgroup
            assert self.kernel.threads % size == 0
            first = module.integer_value("OpIMul", module.built_in("SubgroupId", uint), size)
            lane = module.built_in("SubgroupLocalInvocationId", uint)
            module.value("OpIAdd", uint, first, lane, result="%thread")
        else:
            thread = module.built_in("LocalInvocationIndex", uint)
            module.value("OpCopyObject", uint, thread, result="%thread")

    def _subkernels(self, group: Id, spans: list[tuple[Subkernel, range]]) -> None:
        """A group finds its subkernel by binary search."""
        if len(spans) > 1:
            middle = len(spans) // 2
            self._branch(
                self._is_below(group, spans[middle][1].start),
                lambda: self._subkernels(group, spans[:middle]),
                lambda: self._subkernels(group, spans[middle:]),
            )
            return
        (((routine, parameters), span),) = spans
        module, sizes = self.module, self.kernel.array_sizes()
        self.arrays = {
            array: Array.shared(module, name, sizes[name], array.is_vectorised)
            for array, name in array_names(routine).items()
        }
        for buffer, number in zip(routine.arguments, parameters, strict=True):
            self.arrays[buffer] = self._bound[number]
        if routine.matrix_shape is not None:
            self._matrices = Matrices(module, routine.matrix_shape)
        module.statement(";", routine.name)
        own_group = module.integer_value("OpIAdd", group, routine.groups.start - span.start)
        self.ids = {routine.group: [own_group], routine.thread: ["%thread"]}
        self.statements(routine.body)

    # Statements.

    def statements(self, statements: list[Statement]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case Definition():
                self.ids[statement] = self.value(statement)
            case Register(initial):
                type = self.type_of(initial)
                self.ids[statement] = [
                    self.module.local_variable(type) for _ in self.lanes(initial)
                ]
                self._assign(statement, initial)
            case Assign(register, value):
                self._assign(register, value)
            case Store(address, value):
                self._store(address, value)
            case MatrixStore(place, value):
                self._matrices.store(self.ids[value][0], *self._corner(place), place)
            case Loop():
                self._loop(statement)
            case If(condition, body):
                self._branch(self.lanes(condition)[0], lambda: self.statements(body))
            case Barrier():
                self.module.barrier()
            case SubgroupBarrier():
                self.module.barrier(SUBGROUP)
            case Prefetch():
                pass  # a GPU hides the wait with other threads
            case _:
                raise AssertionError(f"SPIR-V has no spelling of {statement}.")

    def _assign(self, register: Register, value: Definition) -> None:
        for variable, lane in zip(self.ids[register], self.lanes(value), strict=True):
            self.module.statement("OpStore", variable, lane)

    def _is_below(self, number: Id, limit: int) -> Id:
        module = self.module
        return module.value("OpSLessThan", module.type("bool"), number, module.integer(limit))

    def _branch(self, condition: Id, *arms: Callable[[], None]) -> None:
        """The first arm writes the code for a true condition, and a second for a false one."""
        module = self.module
        labels, end = [module.new_id() for _ in arms], module.new_id()
        module.statement("OpSelectionMerge", end, "None")
        module.statement("OpBranchConditional", condition, *[*labels, end][:2])
        for label, write in zip(labels, arms, strict=True):
            module.label(label)
            write()
            module.statement("OpBranch", end)
        module.label(end)

    def _loop(self, loop: Loop) -> None:
        module, uint = self.module, self.module.type("uint")
        header, body, step, end = (module.new_id() for _ in range(4))
        variable = module.local_variable(uint)
        module.statement("OpStore", variable, *self.lanes(loop.start))
        module.statement("OpBranch", header)
        module.label(header)
        counter = module.value("OpLoad", uint, variable)
        goes_on = module.value("OpSLessThan", module.type("bool"), counter, *self.lanes(loop.stop))
        # A loop over matrices or with a barrier comes unrolled and pipelined as its schedule wants.
        # A driver that unrolls it further makes it slower, and may spill registers.
        is_scheduled = "CooperativeMatrixKHR" in module.capabilities or any(
            isinstance(statement, Barrier) for statement in loop.body
        )
        module.statement("OpLoopMerge", end, step, "DontUnroll" if is_scheduled else "None")
        module.statement("OpBranchConditional", goes_on, body, end)
        module.label(body)
        self.ids[loop.counter] = [counter]
        self.statements(loop.body)
        module.statement("OpBranch", step)
        module.label(step)
        module.statement("OpStore", variable, module.integer_value("OpIAdd", counter, 1))
        module.statement("OpBranch", header)
        module.label(end)

    # Memory.

    def _positions(self, address: Address, lanes: int) -> list[Id]:
        """The position in its array of an aligned vector, or else of each lane."""
        calculate = self.module.integer_value
        (base,) = self.lanes(address.base)
        if self.arrays[address.buffer].is_vectorised:
            assert address.unit == lanes == VECTOR
            offsets = [address.offset]
        else:
            base = base if address.unit == 1 else calculate("OpIMul", base, address.unit)
            offsets = [address.offset * address.unit + lane for lane in range(lanes)]
        return [calculate("OpIAdd", base, offset) if offset else base for offset in offsets]

    def _corner(self, address: MatrixAddress) -> tuple[Array, Id]:
        return self.arrays[address.corner.buffer], self._positions(address.corner, VECTOR)[0]

    def _load(self, value: Definition) -> list[Id]:
        array = self.arrays[value.attribute.buffer]
        positions = self._positions(value.attribute, value.lanes)
        return [lane for position in positions for lane in array.load(position, value.type)]

    def _store(self, address: Address, value: Definition) -> None:
        array, lanes = self.arrays[address.buffer], self.lanes(value)
        parts = [lanes] if array.is_vectorised else [[lane] for lane in lanes]
        for position, part in zip(self._positions(address, value.lanes), parts, strict=True):
            array.store(position, part, value.type)

    # Values.

    def type_of(self, value: Definition) -> Id:
        """The type of each of a value's ids."""
        if value.type in USES:
            return self._matrices.type_of(value.type)
        return self.module.type(_SCALARS[value.type])

    def lanes(self, value: Definition) -> list[Id]:
        if value.instruction is not Instruction.CONSTANT:
            return self.ids[value]
        if value.type is Type.FLOAT:
            return [self._float(value.attribute % 2**32)] * value.lanes
        if value.type is Type.BOOL:
            return [self.module.boolean(bool(value.attribute))] * value.lanes
        return [self.module.integer(value.attribute)] * value.lanes

    def _float(self, bits: int) -> Id:
        module = self.module
        if module.features.keeps_special_values or (bits and bits & _SIZE_BITS < _INFINITY_BITS):
            return module.float_with_bits(bits)
        # A driver that takes all values to be finite would fold away an infinity or a NaN, and the
        # NaN in NaN * 0. So these constants are made at run time.
        if bits not in self._opaque_floats:
            with module.in_prologue():
                word = module.integer_value("OpBitwiseOr", self._opaque_zero, bits)
                self._opaque_floats[bits] = module.value("OpBitcast", module.type("float"), word)
        return self._opaque_floats[bits]

    def value(self, value: Definition) -> list[Id]:
        operands = [self.lanes(operand) for operand in value.operands]
        match value.instruction:
            case Instruction.LOAD:
                return self._load(value)
            case Instruction.READ:
                type = self.type_of(value)
                return [self.module.value("OpLoad", type, x) for x in self.ids[value.attribute]]
            case Instruction.PACK | Instruction.FENCE:
                return [lane for operand in operands for lane in operand]
            case Instruction.PICK:
                joined = [lane for operand in operands for lane in operand]
                return [joined[lane] for lane in value.attribute]
            case Instruction.MATRIX_LOAD:
                place = value.attribute
                return [self._matrices.load(value.type, *self._corner(place), place)]
        if value.type in USES:
            return [self._matrices.value(value, [x for (x,) in operands])]
        return [self._lane(value, *lanes) for lanes in zip(*operands, strict=True)]

    def _lane(self, value: Definition, *operands: Id) -> Id:
        """One lane of an elementwise instruction, given that lane of each operand."""
        module, type, source = self.module, self.type_of(value), value.operands[-1].type
        if opcode := _OPCODES[source].get(value.instruction):
            spell = module.exact_value if value.type is Type.FLOAT else module.value
            if opcode.startswith("Op"):
                return spell(opcode, type, *operands)
            return spell("OpExtInst", type, "%glsl", opcode, *operands)
        match value.instruction:
            case Instruction.SELECT:
                return module.value("OpSelect", type, *operands)
            case Instruction.CONVERT | Instruction.BITCAST if _SCALARS[source] == type[1:]:
                return operands[0]
            case Instruction.CONVERT:
                opcode = "OpConvertFToS" if source is Type.FLOAT else "OpConvertSToF"
                return module.value(opcode, type, *operands)
            case Instruction.BITCAST:
                return module.value("OpBitcast", type, *operands)
            case Instruction.IS_NAN:
                return self._is_nan(*operands)
            case Instruction.ROUND_TO:
                # NVIDIA's compiler drops a conversion there and back if it can see both halves.
                word = halves_of_floats(module, operands)
                hidden = module.integer_value("OpBitwiseOr", word, self._opaque_zero)
                return floats_of_halves(module, hidden, 1)[0]
            case Instruction.PACK_HALVES:
                return halves_of_floats(module, operands)
            case Instruction.APPROXIMATE_RECIPROCAL:
                return module.exact_value("OpFDiv", type, self._float(_ONE_BITS), *operands)
            case Instruction.MAXIMUM_OR_NAN:
                first, second = operands
                is_less = module.value("OpFOrdLessThan", module.type("bool"), first, second)
                wins = module.value("OpLogicalOr", "%bool", is_less, self._is_nan(second))
                return module.value("OpSelect", type, wins, second, first)
            case Instruction.EXCHANGE:
                module.capabilities |= {"GroupNonUniform", "GroupNonUniformShuffle"}
                scope, mask = module.integer(SUBGROUP), module.integer(value.attribute)
                return module.value("OpGroupNonUniformShuffleXor", type, scope, *operands, mask)
        raise AssertionError(f"SPIR-V has no spelling of {value.instruction} for {source}.")

    def _is_nan(self, number: Id) -> Id:
        module = self.module
        if module.features.keeps_special_values:
            return module.value("OpIsNan", module.type("bool"), number)
        bits = module.integer_value("OpBitcast", number)
        size = module.integer_value("OpBitwiseAnd", bits, _SIZE_BITS)
        infinity = module.integer(_INFINITY_BITS)
        return module.value("OpUGreaterThan", module.type("bool"), size, infinity)


def render(kernel: Kernel, features: Features) -> str:
    """A module whose entry point is `main`, with one binding of set 0 for each parameter."""
    return Writer(kernel, features).text()


def uses_subgroups(source: str) -> bool:
    """Whether a module's pipeline must require full subgroups of `Features.subgroup` threads."""
    return "OpCapability GroupNonUniform\n" in source
