"""Kernels in LLVM's assembly language, for NVIDIA's GPUs."""

from gradloom.kernel.language import Instruction, Type, Value
from gradloom.kernel.plan import Kernel, array_names
from gradloom.render.llvm import FunctionWriter, Pointer

_GLOBAL = "ptr addrspace(1)"
_SHARED = "ptr addrspace(3)"
_WHOLE_WARP = "-1"
_LAST_LANE = "31"


class _Writer(FunctionWriter):
    index_type = "i32"
    intrinsics = FunctionWriter.intrinsics | {Instruction.MULTIPLY_ADD: "fma"}

    def barrier(self) -> None:
        self.call("void", "llvm.nvvm.barrier0")

    def value(self, value: Value) -> str:
        if value.instruction is not Instruction.EXCHANGE:
            return super().value(value)
        result = self.type_of(value)
        return self.call(
            result,
            f"llvm.nvvm.shfl.sync.bfly.{'f32' if value.type is Type.FLOAT else 'i32'}",
            ("i32", _WHOLE_WARP),
            (result, self.name_of(value.operands[0])),
            ("i32", str(value.attribute)),
            ("i32", _LAST_LANE),
        )


def render(kernel: Kernel) -> str:
    """A module with one kernel, which has the kernel's name and a pointer for each parameter."""
    writer = _Writer()
    group = writer.call("i32", "llvm.nvvm.read.ptx.sreg.ctaid.x")
    thread = writer.call("i32", "llvm.nvvm.read.ptx.sreg.tid.x")
    for part, span in kernel.spans():
        routine = part.routine
        for buffer, number in zip(routine.arguments, part.parameters, strict=True):
            writer.pointers[buffer] = Pointer(_GLOBAL, f"%buffer{number}")
        for array, name in array_names(routine).items():
            writer.pointers[array] = Pointer(_SHARED, f"@{name}")
        own = writer.assign(f"sub i32 {group}, {span.start}")
        writer.names[routine.group] = writer.assign(f"add i32 {own}, {routine.groups.start}")
        writer.names[routine.thread] = thread
        # The test also tells LLVM the range of the group's number.
        writer.branch(writer.assign(f"icmp ult i32 {own}, {len(span)}"), routine.body)

    parameters = ", ".join(
        f"{_GLOBAL} noalias {'' if parameter.is_written else 'readonly '}%buffer{number}"
        for number, parameter in enumerate(kernel.parameters)
    )
    residency = max(part.routine.residency for part in kernel.parts)
    bounds = f'"nvvm.reqntid"="{kernel.threads}"'
    if residency > 1:
        bounds += f' "nvvm.minctasm"="{residency}"'
    return "\n".join(
        [
            *(
                f"@{name} = internal addrspace(3) global [{size} x float] undef, align 16"
                for name, size in kernel.array_sizes().items()
            ),
            f"define ptx_kernel void @{kernel.name}({parameters}) #0 {writer.body()}",
            *writer.declarations,
            f'attributes #0 = {{ convergent nounwind "no-builtins" {bounds} }}',
            "",
        ]
    )
