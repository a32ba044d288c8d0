"""Spells the kernel language's matrix instructions with SPV_KHR_cooperative_matrix.

A load or a store may point into an array of any type, and counts its stride in that array's cells.
So one array of float4 holds 16-bit operands and float32 accumulators alike.
"""

from collections.abc import Sequence

from gradloom.dtypes import DType
from gradloom.kernel.capabilities import MatrixShape
from gradloom.kernel.language import Definition, Instruction, MatrixAddress, Type
from gradloom.render.spirv.arrays import VECTOR, Array
from gradloom.render.spirv.module import SUBGROUP, Id, Module

# The specification's number for the use of each kind of fragment.
USES = {Type.MATRIX_A: 0, Type.MATRIX_B: 1, Type.ACCUMULATOR: 2}
_ELEMENTS = {DType.FLOAT32: "float", DType.FLOAT16: "half", DType.BFLOAT16: "bfloat"}


class Matrices:
    """The fragments of one routine."""

    def __init__(self, module: Module, shape: MatrixShape) -> None:
        self._module, self._shape = module, shape
        # The first makes the pipeline ask for full subgroups, as the instructions require.
        module.capabilities |= {"GroupNonUniform", "CooperativeMatrixKHR"}
        if shape.operands is DType.BFLOAT16:
            module.capabilities.add("BFloat16CooperativeMatrixKHR")

    def _element(self, type: Type) -> DType:
        return DType.FLOAT32 if type is Type.ACCUMULATOR else self._shape.operands

    def type_of(self, type: Type) -> Id:
        module, shape = self._module, self._shape
        rows = shape.k if type is Type.MATRIX_B else shape.m
        columns = shape.k if type is Type.MATRIX_A else shape.n
        element = module.type(_ELEMENTS[self._element(type)])
        numbers = " ".join(map(module.integer, (SUBGROUP, rows, columns, USES[type])))
        name = f"{type.name.lower()}_{rows}x{columns}_{element}"
        return module.declare(name, f"OpTypeCooperativeMatrixKHR {element} {numbers}")

    def value(self, value: Definition, operands: Sequence[Id]) -> Id:
        """A fragment that comes from no memory."""
        module, type = self._module, self.type_of(value.type)
        match value.instruction:
            case Instruction.MATRIX_FILL:
                one = self._constant(self._element(value.type), value.attribute)
                return module.declare(f"{type}_of_{one}", f"OpConstantComposite {type} {one}")
            case Instruction.MATRIX_MULTIPLY_ADD:
                return module.value("OpCooperativeMatrixMulAddKHR", type, *operands)
            case Instruction.MATRIX_SCALE:
                return module.value("OpFMul", type, *operands)
        raise AssertionError(f"{value.instruction} makes no fragment.")

    def _constant(self, dtype: DType, number: float) -> Id:
        module, bits = self._module, int.from_bytes(dtype.numpy.type(number).tobytes(), "little")
        if dtype is DType.FLOAT32:
            return module.float_with_bits(bits)
        type = module.type(_ELEMENTS[dtype])
        return module.declare(f"{type}_{bits:04x}", f"OpConstant {type} !{bits:#x}")

    def load(self, type: Type, array: Array, position: Id, address: MatrixAddress) -> Id:
        """`position` is that of the address's corner in the array."""
        place = array.pointer(position), *self._layout(array, address)
        return self._module.value("OpCooperativeMatrixLoadKHR", self.type_of(type), *place)

    def store(self, fragment: Id, array: Array, position: Id, address: MatrixAddress) -> None:
        pointer, layout = array.pointer(position), self._layout(array, address)
        self._module.statement("OpCooperativeMatrixStoreKHR", pointer, fragment, *layout)

    def _layout(self, array: Array, address: MatrixAddress) -> list[str]:
        assert array.is_vectorised
        numbers = (int(address.is_column_major), address.stride // VECTOR)
        return [*map(self._module.integer, numbers), *array.memory_operands]
