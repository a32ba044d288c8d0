"""Declares buffers and shared arrays in SPIR-V, and spells their loads and stores.

A SPIR-V array has one element type for all its accesses, which is called a cell here:

    element    if all accesses are to four    otherwise
    32 bits    float4 or uint4                float or uint
    16 bits    uint2                          ushort; without 16-bit storage, a uint for two
    8 bits     uint                           uchar; without 8-bit storage, a uint for four

Narrow elements that share a word have the first in its lowest bits.
"""

from collections.abc import Sequence

from gradloom.dtypes import DType
from gradloom.kernel.language import Type
from gradloom.kernel.plan import KernelParameter
from gradloom.render.spirv.module import Id, Module

VECTOR = 4  # elements in an aligned access
_WORD_BITS = 32
_NARROW_SCALARS = {8: "uchar", 16: "ushort"}


class Array:
    """A buffer or a shared array. Positions count its cells if it is vectorised, else elements."""

    variable: Id

    def __init__(
        self, module: Module, storage_class: str, dtype: DType, *, is_vectorised: bool
    ) -> None:
        self._module, self.storage_class = module, storage_class
        self.dtype, self.is_vectorised = dtype, is_vectorised
        self._is_written = False
        features = module.features
        takes_word = dtype in (DType.BOOL, DType.UINT8) and not features.has_8_bit_storage
        self._bits = _WORD_BITS if takes_word else 8 * dtype.size
        self._scalar = "float" if dtype is DType.FLOAT32 else "uint"
        self._words = self._bits * VECTOR // _WORD_BITS if is_vectorised else 1  # in a cell
        self._shares_words = False
        if self._bits < _WORD_BITS and not is_vectorised:
            is_offered = {8: features.has_8_bit_storage, 16: features.has_16_bit_storage}
            if storage_class == "StorageBuffer" and is_offered[self._bits]:
                self._scalar = _NARROW_SCALARS[self._bits]
                module.capabilities.add(f"StorageBuffer{self._bits}BitAccess")
            else:
                self._shares_words = True
        self.cell = module.type(self._scalar, self._words)
        self.memory_operands = module.shared_access if storage_class == "Workgroup" else ()

    @staticmethod
    def shared(module: Module, name: str, size: int, is_vectorised: bool) -> "Array":
        array = Array(module, "Workgroup", DType.FLOAT32, is_vectorised=is_vectorised)
        count = size // VECTOR if is_vectorised else size
        definition = f"OpTypeArray {array.cell} {module.integer(count)}"
        whole = module.declare(f"{array.cell}_times_{count}", definition)
        array.variable = module.global_variable(name, "Workgroup", whole)
        return array

    @staticmethod
    def bound(module: Module, binding: int, parameter: KernelParameter) -> "Array":
        """The buffer of a kernel's parameter. A uniform one is a single vector of four words."""
        decorations = ["DescriptorSet 0", f"Binding {binding}"]
        if parameter.is_uniform:
            array = Array(module, "Uniform", parameter.dtype, is_vectorised=False)
            contents = module.type(array._scalar, VECTOR)
        else:
            is_vectorised = parameter.is_vectorised
            array = Array(module, "StorageBuffer", parameter.dtype, is_vectorised=is_vectorised)
            stride = {"uchar": 1, "ushort": 2}.get(array._scalar, 4 * array._words)
            contents = module.declare(
                f"{array.cell}s", f"OpTypeRuntimeArray {array.cell}", f"ArrayStride {stride}"
            )
            decorations += ["Restrict"] if parameter.is_written else ["Restrict", "NonWritable"]
        block = module.declare(
            f"block_of_{contents}", f"OpTypeStruct {contents}", "Block", "0 Offset 0"
        )
        array._is_written = parameter.is_written
        array.variable = module.global_variable(
            f"buffer{binding}", array.storage_class, block, *decorations
        )
        return array

    def pointer(self, cell: Id) -> Id:
        """A pointer to the cell with this number."""
        module = self._module
        member = () if self.storage_class == "Workgroup" else (module.integer(0),)
        pointer_type = module.pointer_type(self.storage_class, self.cell)
        return module.value("OpAccessChain", pointer_type, self.variable, *member, cell)

    def load(self, position: Id, type: Type) -> list[Id]:
        """The elements at a position: four if the array is vectorised, and otherwise one."""
        module = self._module
        if self._shares_words:
            pointer, shift = self._word_and_shift(position)
            # Other threads may be writing the rest of the word.
            load = module.atomic if self._is_written else module.integer_value
            word = load("OpAtomicLoad" if self._is_written else "OpLoad", pointer)
            return self._unpack(module.integer_value("OpShiftRightLogical", word, shift), 1, type)
        cell = module.value("OpLoad", self.cell, self.pointer(position), *self.memory_operands)
        if self._bits < _WORD_BITS and not self.is_vectorised:
            return self._unpack(module.integer_value("OpUConvert", cell), 1, type)
        words = [cell] if self._words == 1 else _split(module, cell, self._scalar, self._words)
        if self._bits == _WORD_BITS:
            return words
        return [x for word in words for x in self._unpack(word, _WORD_BITS // self._bits, type)]

    def store(self, position: Id, lanes: Sequence[Id], type: Type) -> None:
        """The reverse of `load`."""
        module, count = self._module, _WORD_BITS // self._bits
        words = [self._pack(lanes[at : at + count], type) for at in range(0, len(lanes), count)]
        if self._shares_words:
            pointer, shift = self._word_and_shift(position)
            mask = module.integer_value("OpShiftLeftLogical", 2**self._bits - 1, shift)
            module.atomic("OpAtomicAnd", pointer, module.integer_value("OpNot", mask))
            field = module.integer_value("OpShiftLeftLogical", words[0], shift)
            module.atomic("OpAtomicOr", pointer, field)
            return
        cell = words[0]
        if len(words) > 1:
            cell = module.value("OpCompositeConstruct", self.cell, *words)
        elif self._bits < _WORD_BITS and not self.is_vectorised:
            cell = module.value("OpUConvert", self.cell, cell)
        module.statement("OpStore", self.pointer(position), cell, *self.memory_operands)

    def _word_and_shift(self, position: Id) -> tuple[Id, Id]:
        """A pointer to the word that holds an element, and the bit at which the element starts."""
        calculate, count = self._module.integer_value, _WORD_BITS // self._bits
        shift = calculate("OpIMul", calculate("OpUMod", position, count), self._bits)
        return self.pointer(calculate("OpUDiv", position, count)), shift

    def _unpack(self, word: Id, count: int, type: Type) -> list[Id]:
        """The first `count` narrow elements of a word."""
        if type is Type.FLOAT:
            return floats_of_halves(self._module, word, count)
        opcode = "OpBitFieldSExtract" if self.dtype is DType.INT8 else "OpBitFieldUExtract"
        bits = self._bits
        return [self._module.integer_value(opcode, word, n * bits, bits) for n in range(count)]

    def _pack(self, lanes: Sequence[Id], type: Type) -> Id:
        """The word that starts with these elements, and has zeros after them."""
        if self._bits == _WORD_BITS:
            return lanes[0]
        if type is Type.FLOAT:
            return halves_of_floats(self._module, lanes)
        calculate = self._module.integer_value
        word, *others = (calculate("OpBitwiseAnd", lane, 2**self._bits - 1) for lane in lanes)
        for number, field in enumerate(others, 1):
            shifted = calculate("OpShiftLeftLogical", field, number * self._bits)
            word = calculate("OpBitwiseOr", word, shifted)
        return word


def _split(module: Module, vector: Id, scalar: str, count: int) -> list[Id]:
    scalar_type = module.type(scalar)
    return [module.value("OpCompositeExtract", scalar_type, vector, n) for n in range(count)]


def floats_of_halves(module: Module, word: Id, count: int) -> list[Id]:
    """The values of the first `count` of the two float16 in a word."""
    halves = _split(module, module.value("OpBitcast", module.type("half", 2), word), "half", count)
    return [module.exact_value("OpFConvert", module.type("float"), half) for half in halves]


def halves_of_floats(module: Module, floats: Sequence[Id]) -> Id:
    """A word with the float16 nearest to each of two floats, or to one float and to zero."""
    pair = [*floats, module.float_with_bits(0)][:2]
    vector = module.value("OpCompositeConstruct", module.type("float", 2), *pair)
    halves = module.exact_value("OpFConvert", module.type("half", 2), vector)
    return module.integer_value("OpBitcast", halves)
