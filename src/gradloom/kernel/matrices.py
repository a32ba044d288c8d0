"""Matrix load, multiply and store, as Vulkan's cooperative matrices and CUDA's wmma have them.

A *fragment* is a small matrix in the registers of one subgroup. Which thread holds which element is
the driver's secret, so elements get in and out only through shared memory. All threads of a
subgroup must reach each of these instructions together, and with the same addresses.

Shared arrays hold 32-bit words. A word is one element of an accumulator or two of an operand, the
first of them in its low half. Addresses and strides count words, and are multiples of 16 bytes.
"""

from gradloom.kernel import conversions
from gradloom.kernel.builder import Builder
from gradloom.kernel.capabilities import MatrixShape
from gradloom.kernel.index import Index, lane
from gradloom.kernel.language import Buffer, Instruction, MatrixAddress, MatrixStore, Type
from gradloom.kernel.values import Value

VECTOR_WORDS = 4


class MatrixUnit:
    """Writes the matrix instructions of a routine, which all have one shape."""

    def __init__(self, builder: Builder, shape: MatrixShape) -> None:
        self.builder, self.shape = builder, shape
        builder.routine.matrix_shape = shape

    def address(
        self, array: Buffer, first: Index, stride: int, *, is_column_major: bool = False
    ) -> MatrixAddress:
        """A matrix whose rows, or else its columns, are contiguous and start `stride` apart."""
        assert first.is_multiple_of(VECTOR_WORDS) and stride % VECTOR_WORDS == 0
        corner = self.builder.address(array, first + lane(VECTOR_WORDS))
        return MatrixAddress(corner, stride, is_column_major)

    def filled(self, type: Type, number: float) -> Value:
        return self.builder.define(Instruction.MATRIX_FILL, (), type, 1, number)

    def load(self, type: Type, address: MatrixAddress) -> Value:
        return self.builder.emit(Instruction.MATRIX_LOAD, (), type, 1, address)

    def store(self, address: MatrixAddress, accumulator: Value) -> None:
        assert accumulator.type is Type.ACCUMULATOR
        self.builder.add(MatrixStore(address, accumulator))

    def multiply_add(self, a: Value, b: Value, accumulator: Value) -> Value:
        """a b + accumulator"""
        operands = (a, b, accumulator)
        assert [x.type for x in operands] == [Type.MATRIX_A, Type.MATRIX_B, Type.ACCUMULATOR]
        return self.builder.emit(Instruction.MATRIX_MULTIPLY_ADD, operands, Type.ACCUMULATOR, 1)

    def scaled(self, accumulator: Value, factors: Value) -> Value:
        """Each element times the element of `factors`, another accumulator, at the same place."""
        operands = (accumulator, factors)
        return self.builder.emit(Instruction.MATRIX_SCALE, operands, Type.ACCUMULATOR, 1)

    def as_words(self, floats: Value) -> Value:
        """Rounds an even number of floats to the operands' type, and packs them two to a word."""
        builder, dtype, count = self.builder, self.shape.operands, floats.lanes // 2
        low, high = (builder.pick([floats], range(half, 2 * count, 2)) for half in range(2))
        if conversions.is_emulated(builder.capabilities, dtype):
            words = conversions.to_bits(low, dtype) | conversions.to_bits(high, dtype) << 16
        else:
            words = builder.define(Instruction.PACK_HALVES, (low, high), Type.INT, count, dtype)
        return words.bitcast(Type.FLOAT)
