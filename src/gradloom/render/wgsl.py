"""Kernels in WGSL, for WebGPU."""

from gradloom.dtypes import DType
from gradloom.kernel.language import Instruction, Type
from gradloom.kernel.plan import Kernel
from gradloom.render.braces import COMMON_SPELLINGS, BraceRenderer, Place, finite_float

_LARGEST_GRID_SIDE = 65535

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
    (Instruction.SELECT, None): "select({2}, {1}, {0})",
}
_TYPE_NAMES = {Type.FLOAT: "f32", Type.INT: "i32", Type.INDEX: "i32", Type.BOOL: "bool"}


def grid_of(kernel: Kernel) -> tuple[int, int]:
    """The groups to dispatch along x and y. The last row may have some to spare."""
    rows = -(-kernel.groups // _LARGEST_GRID_SIDE)
    return -(-kernel.groups // rows), rows


def _element_type(dtype: DType, is_vectorised: bool) -> str:
    scalar = "f32" if dtype is DType.FLOAT32 else "i32"
    return f"vec4<{scalar}>" if is_vectorised else scalar


class _Renderer(BraceRenderer):
    spellings = _SPELLINGS
    type_names = _TYPE_NAMES
    barrier = "workgroupBarrier();"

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

    def load_vector(self, place: Place, position: str) -> tuple[str, str] | None:
        if not place.is_vectorised:
            return None
        return _element_type(place.dtype, True), f"{place.name}[{position}]"

    def store_vector(self, place: Place, position: str, lanes: list[str]) -> str | None:
        if not place.is_vectorised:
            return None
        return f"{place.name}[{position}] = vec4({', '.join(lanes)});"


def render(kernel: Kernel) -> str:
    """A module whose entry point is `main`, with one binding for each parameter."""
    out = _Renderer(kernel)
    for number, parameter in enumerate(kernel.parameters):
        access = "read_write" if parameter.is_written else "read"
        element = _element_type(parameter.dtype, parameter.is_vectorised)
        out.line(
            f"@group(0) @binding({number}) var<storage, {access}> buffer{number}: array<{element}>;"
        )
    for name, size in kernel.array_sizes().items():
        is_vectorised = name.startswith("vectors")
        element, count = (
            _element_type(DType.FLOAT32, is_vectorised),
            size // 4 if is_vectorised else size,
        )
        out.line(f"var<workgroup> {name}: array<{element}, {count}>;")
    columns, rows = grid_of(kernel)
    out.line(f"@compute @workgroup_size({kernel.threads})")
    inputs = "@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) own: u32"
    with out.block(f"fn main({inputs})"):
        out.line(f"let group = i32(place.x + place.y * {columns}u);")
        out.line("let thread = i32(own);")
        out.line("let opaque_zero = place.z;")
        out.write_parts(has_spare_groups=columns * rows > kernel.groups)
    return "\n".join(out.lines) + "\n"
