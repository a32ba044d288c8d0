"""Kernels in WGSL, for WebGPU."""

from gradloom.dtypes import DType
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.plan import Kernel, KernelParameter
from gradloom.render.braces import COMMON_SPELLINGS, BraceRenderer, Place, finite_float, place_of

# The product with a 1 that the compiler cannot see keeps it from dropping both conversions.
ROUND_TO_FLOAT16 = "f32(f16({0}) * f16(1u - opaque_zero))"

_SPELLINGS = COMMON_SPELLINGS | {
    # Unsigned division is the cheaper one.
    (Instruction.DIVIDE, Type.INDEX): "i32(u32({0}) / u32({1}))",
    (Instruction.REMAINDER, None): "i32(u32({0}) % u32({1}))",
    (Instruction.ABS, None): "abs({0})",
    (Instruction.ROUND, None): "round({0})",
    # By its bits: a shader compiler may assume that x == x.
    (Instruction.IS_NAN, None): "(bitcast<u32>({0}) & 0x7fffffffu) > 0x7f800000u",
    (Instruction.FENCE, None): "bitcast<f32>(bitcast<u32>({0}) | opaque_zero)",
    (Instruction.SHIFT_LEFT, None): "bitcast<i32>(bitcast<u32>({0}) << u32({1}))",
    (Instruction.SHIFT_RIGHT, None): "bitcast<i32>(bitcast<u32>({0}) >> u32({1}))",
    (Instruction.ROUND_TO, None): ROUND_TO_FLOAT16,
    (Instruction.EXCHANGE, None): "subgroupShuffleXor({0}, {attribute}u)",
    (Instruction.SELECT, None): "select({2}, {1}, {0})",
}
_TYPE_NAMES = {Type.FLOAT: "f32", Type.INT: "i32", Type.INDEX: "i32", Type.BOOL: "bool"}


# Plain WGSL has no element narrower than a word, so these types lie several to a word, the first in
# the lowest bits. An int8 is sign-extended, and a 16-bit float is given as its bits.
_PACKED_BITS = {DType.INT8: 8, DType.FLOAT16: 16, DType.BFLOAT16: 16}


def _element_type(place: Place) -> str:
    if place.dtype not in _PACKED_BITS:
        scalar = "f32" if place.dtype is DType.FLOAT32 else "i32"
        return f"vec4<{scalar}>" if place.is_vectorised else scalar
    if place.is_vectorised:  # four elements fill whole words
        return "u32" if place.dtype is DType.INT8 else "vec2<u32>"
    # Other threads may be writing the rest of a word.
    return "atomic<u32>" if place.is_written else "u32"


def _field(dtype: DType, word: str, shift: str) -> str:
    """The packed element that starts `shift` bits into `word`."""
    if dtype is DType.INT8:
        return f"(bitcast<i32>({word} << (24u - {shift})) >> 24u)"
    return f"i32(({word} >> {shift}) & 0xffffu)"


def _word_and_shift(place: Place, position: str) -> tuple[str, str]:
    bits = _PACKED_BITS[place.dtype]
    index = f"u32({position})"
    return f"{place.name}[{index} / {32 // bits}u]", f"({index} % {32 // bits}u * {bits}u)"


def _low_bits(dtype: DType, lane: str) -> str:
    return f"(bitcast<u32>({lane}) & {2 ** _PACKED_BITS[dtype] - 1:#x}u)"


class _Renderer(BraceRenderer):
    spellings = _SPELLINGS
    type_names = _TYPE_NAMES
    barrier = "workgroupBarrier();"

    def __init__(self, kernel: Kernel, has_float16: bool) -> None:
        super().__init__(kernel)
        self._has_float16 = has_float16

    def is_f16(self, place: Place) -> bool:
        """Whether the elements have WGSL's own type, and need no packing."""
        return self._has_float16 and place.dtype is DType.FLOAT16

    def declaration(self, name: str, type_name: str, text: str, *, is_mutable: bool) -> str:
        return f"{'var' if is_mutable else 'let'} {name}: {type_name} = {text}"

    def constant(self, bits: int, type: Type) -> str:
        if type is Type.BOOL:
            return "true" if bits else "false"
        if type is not Type.FLOAT:
            return f"{bits}i" if bits >= 0 else f"i32({bits})"
        literal = finite_float(bits)
        if literal is None or bits == 0:
            # A constant may not be infinite or NaN, but a value made at run time may. And a
            # compiler that saw a zero would drop the NaN in NaN * 0.
            return f"bitcast<f32>({bits % 2**32:#x}u | opaque_zero)"
        return f"({literal})" if bits < 0 else literal

    def conversion(self, instruction: Instruction, text: str, target: Type) -> str:
        name = self.type_names[target]
        return (
            f"bitcast<{name}>({text})" if instruction is Instruction.BITCAST else f"{name}({text})"
        )

    def load_element(self, place: Place, position: str) -> str:
        if self.is_f16(place):
            return f"f32({place.name}[{position}])"
        if place.dtype not in _PACKED_BITS:
            return super().load_element(place, position)
        word, shift = _word_and_shift(place, position)
        return _field(place.dtype, f"atomicLoad(&{word})" if place.is_written else word, shift)

    def store_element(self, place: Place, position: str, lane: str) -> str:
        if self.is_f16(place):
            return super().store_element(place, position, f"f16({lane})")
        if place.dtype not in _PACKED_BITS:
            return super().store_element(place, position, lane)
        word, shift = _word_and_shift(place, position)
        mask = f"{2 ** _PACKED_BITS[place.dtype] - 1:#x}u"
        cleared = f"atomicAnd(&{word}, ~({mask} << {shift}));"
        return f"{cleared} atomicOr(&{word}, {_low_bits(place.dtype, lane)} << {shift});"

    def load_vector(self, place: Place, position: str) -> tuple[str, str] | None:
        if not place.is_vectorised:
            return None
        stored = f"{place.name}[{position}]"
        if self.is_f16(place):
            return "vec4<f32>", f"vec4<f32>({stored})"
        if place.dtype not in _PACKED_BITS:
            return _element_type(place), stored
        words, bits = self._declare(_element_type(place), stored), _PACKED_BITS[place.dtype]
        fields = (
            _field(place.dtype, words if bits == 8 else f"{words}[{n // 2}]", f"{n * bits % 32}u")
            for n in range(4)
        )
        return "vec4<i32>", f"vec4({', '.join(fields)})"

    def store_vector(self, place: Place, position: str, lanes: list[str]) -> str | None:
        if not place.is_vectorised:
            return None
        if self.is_f16(place):
            return f"{place.name}[{position}] = vec4<f16>(vec4({', '.join(lanes)}));"
        if place.dtype not in _PACKED_BITS:
            return f"{place.name}[{position}] = vec4({', '.join(lanes)});"
        bits = _PACKED_BITS[place.dtype]
        fields = [f"({_low_bits(place.dtype, x)} << {n * bits % 32}u)" for n, x in enumerate(lanes)]
        words = (" | ".join(fields[n : n + 32 // bits]) for n in range(0, 4, 32 // bits))
        return f"{place.name}[{position}] = {_element_type(place)}({', '.join(words)});"


def binding_type(parameter: KernelParameter) -> str:
    """WebGPU's name for the way in which a parameter is bound."""
    if parameter.is_uniform:
        return "uniform"
    return "storage" if parameter.is_written else "read-only-storage"


def render(kernel: Kernel, has_float16: bool = False) -> str:
    """A module whose entry point is `main`, with one binding for each parameter.

    `has_float16` is for a kernel that was built for a device that converts float16.
    """
    out = _Renderer(kernel, has_float16)
    if has_float16:
        out.line("enable f16;")
    for number, parameter in enumerate(kernel.parameters):
        access = "read_write" if parameter.is_written else "read"
        place = place_of(number, parameter)
        element = _element_type(place)
        if out.is_f16(place):
            element = "vec4<f16>" if place.is_vectorised else "f16"
        declaration = f"var<storage, {access}> buffer{number}: array<{element}>"
        if parameter.is_uniform:
            declaration = f"var<uniform> buffer{number}: vec4<{element}>"
        out.line(f"@group(0) @binding({number}) {declaration};")
    for name, size in kernel.array_sizes().items():
        is_vectorised = name.startswith("vectors")
        element, count = (
            _element_type(Place(name, DType.FLOAT32, is_vectorised, is_shared=True)),
            size // 4 if is_vectorised else size,
        )
        out.line(f"var<workgroup> {name}: array<{element}, {count}>;")
    columns, rows = kernel.grid
    column = "place.x"
    if kernel.slices > 1:
        # wgpu's translation for DirectX takes only a structure as immediate data.
        out.line("struct Slice { first_column: u32 }")
        out.line("var<immediate> own_slice: Slice;")
        column = "own_slice.first_column + place.x"
    out.line(f"@compute @workgroup_size({kernel.threads})")
    inputs = "@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) own: u32"
    with out.block(f"fn main({inputs})"):
        out.line(f"let group = i32({column} + place.y * {columns}u);")
        out.line("let thread = i32(own);")
        out.line("let opaque_zero = place.z;")
        out.write_subkernels(has_spare_groups=columns * rows > kernel.groups)
    return "\n".join(out.lines) + "\n"
