"""Kernels in OpenCL C 1.2."""

from gradloom.dtypes import INT32_MIN, DType
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.plan import Kernel
from gradloom.render.braces import COMMON_SPELLINGS, BraceRenderer, Place, finite_float

_SPELLINGS = COMMON_SPELLINGS | {
    # Signed overflow is undefined in C, and ours must wrap.
    (Instruction.ADD, Type.INT): "as_int(as_uint({0}) + as_uint({1}))",
    (Instruction.SUBTRACT, Type.INT): "as_int(as_uint({0}) - as_uint({1}))",
    (Instruction.MULTIPLY, Type.INT): "as_int(as_uint({0}) * as_uint({1}))",
    (Instruction.DIVIDE, Type.INDEX): "(uint){0} / (uint){1}",
    (Instruction.REMAINDER, None): "(uint){0} % (uint){1}",
    (Instruction.ABS, None): "fabs({0})",
    (Instruction.ROUND, None): "rint({0})",
    (Instruction.MINIMUM, Type.FLOAT): "fmin({0}, {1})",
    (Instruction.MAXIMUM, Type.FLOAT): "fmax({0}, {1})",
    # Fast maths takes isnan() to be false, so the test reads the bits.
    (Instruction.IS_NAN, None): "((as_uint({0}) | OPAQUE_ZERO) & 0x7fffffffu) > 0x7f800000u",
    (Instruction.FENCE, None): "as_float(as_uint({0}) | OPAQUE_ZERO)",
    (Instruction.SHIFT_LEFT, None): "as_int(as_uint({0}) << {1})",
    (Instruction.SHIFT_RIGHT, None): "as_int(as_uint({0}) >> {1})",
    (Instruction.SELECT, None): "{0} ? {1} : {2}",
}
_TYPE_NAMES = {Type.FLOAT: "float", Type.INT: "int", Type.INDEX: "int", Type.BOOL: "bool"}
# A zero that the compiler cannot know under fast maths. Otherwise it folds away, at no cost.
_OPAQUE_ZERO = """\
#ifdef __FAST_RELAXED_MATH__
#define OPAQUE_ZERO ((uint)get_group_id(2))
#else
#define OPAQUE_ZERO 0u
#endif"""
# Kernels convert the 16-bit floats themselves, since OpenCL C 1.2 has no bfloat16.
_ELEMENTS = {
    DType.FLOAT32: "float",
    DType.FLOAT16: "ushort",
    DType.BFLOAT16: "ushort",
    DType.INT32: "int",
    DType.INT8: "char",
    DType.UINT8: "uchar",
    DType.BOOL: "uchar",
}


def _vector_at(place: Place, position: str) -> str:
    space = "local" if place.is_shared else "global"
    return f"(({space} {_ELEMENTS[place.dtype]}4*){place.name})[{position}]"


class _Renderer(BraceRenderer):
    spellings = _SPELLINGS
    type_names = _TYPE_NAMES
    barrier = "barrier(CLK_LOCAL_MEM_FENCE);"

    def declaration(self, name: str, type_name: str, text: str, *, is_mutable: bool) -> str:
        return f"{'' if is_mutable else 'const '}{type_name} {name} = {text}"

    def constant(self, bits: int, type: Type) -> str:
        if type is Type.BOOL:
            return "true" if bits else "false"
        if type is not Type.FLOAT:
            literal = "INT_MIN" if bits == INT32_MIN else str(bits)
        elif bits and (finite := finite_float(bits)):
            literal = finite
        else:
            # Fast maths would fold away an infinity or a NaN, and the NaN in NaN * 0.
            return f"as_float({bits % 2**32:#x}u | OPAQUE_ZERO)"
        return f"({literal})" if bits < 0 else literal

    def conversion(self, instruction: Instruction, text: str, target: Type) -> str:
        verb = "as" if instruction is Instruction.BITCAST else "convert"
        return f"{verb}_{self.type_names[target]}({text})"

    def load_vector(self, place: Place, position: str) -> tuple[str, str]:
        if place.dtype.size < 4:
            return "int4", f"convert_int4({_vector_at(place, position)})"
        return f"{_ELEMENTS[place.dtype]}4", _vector_at(place, position)

    def store_vector(self, place: Place, position: str, lanes: list[str]) -> str:
        return f"{_vector_at(place, position)} = ({_ELEMENTS[place.dtype]}4)({', '.join(lanes)});"


def render(kernel: Kernel) -> str:
    """A program with one kernel, which has the kernel's name."""
    out = _Renderer(kernel)
    # Products and sums round apart unless we ask, so that fusing kernels changes no result.
    out.line("#pragma OPENCL FP_CONTRACT OFF")
    out.line(_OPAQUE_ZERO)
    out.line(f"__attribute__((reqd_work_group_size({kernel.threads}, 1, 1)))")
    parameters = ", ".join(
        f"global {'' if parameter.is_written else 'const '}{_ELEMENTS[parameter.dtype]}* "
        f"restrict buffer{number}"
        for number, parameter in enumerate(kernel.parameters)
    )
    with out.block(f"kernel void {kernel.name}({parameters})"):
        for name, size in kernel.array_sizes().items():
            out.line(f"local float {name}[{size}] __attribute__((aligned(16)));")
        # A slice starts at a global offset, which counts threads and does not move the group ids.
        first = f" + get_global_offset(0) / {kernel.threads}" if kernel.slices > 1 else ""
        out.line(f"const int group = get_group_id(0){first};")
        out.line("const int thread = get_local_id(0);")
        out.write_subkernels(has_spare_groups=False)
    return "\n".join(out.lines) + "\n"
