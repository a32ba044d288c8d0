"""Kernels in LLVM IR, for the CPU."""

from string import Template

from gradloom.kernel.language import Address, Definition, Instruction
from gradloom.kernel.plan import Kernel
from gradloom.render.llvm import BUFFER_ALIGNMENT, FunctionWriter, Pointer

_FILL_WITH_NAN = """define internal void @fill_with_nan(ptr %floats, i64 %count) #0 {
entry:
  br label %fill
fill:
  %done = phi i64 [0, %entry], [%next, %fill]
  %place = getelementptr i32, ptr %floats, i64 %done
  store i32 -1, ptr %place
  %next = add i64 %done, 1
  %is_last = icmp eq i64 %next, %count
  br i1 %is_last, label %end, label %fill
end:
  ret void
}"""


class _Writer(FunctionWriter):
    def value(self, value: Definition) -> str:
        if value.instruction is not Instruction.ASSEMBLY:
            return super().value(value)
        # LLVM declares an intrinsic by itself when it meets the first call.
        text, operands, *_ = value.attribute
        names = {
            name: self.pointer(x).name if isinstance(x, Address) else self.name_of(x)
            for name, x in operands.items()
        }
        result = self.fresh("%v")
        for line in Template(text).substitute(names, result=result).splitlines():
            self.line(line)
        return result


def render(kernel: Kernel, *, poisons: bool = False) -> str:
    """A module with `void name(void** buffers, int64 group, void* scratch)`, under its name.

    With `poisons`, each task finds NaN in its scratch, and not what the task before left there.
    """
    (subkernel,) = kernel.subkernels
    routine = subkernel.routine
    writer = _Writer()
    for buffer, number in zip(routine.arguments, subkernel.parameters, strict=True):
        writer.pointers[buffer] = Pointer("ptr", f"%buffer{number}")
    writer.names[routine.group] = writer.assign(f"add nsw i64 %group, {routine.groups.start}")

    # The routine is a function of its own, because only parameters can be declared not to overlap.
    # It is never inlined, or LLVM would optimise it twice: once by itself and once in its caller.
    entry, names, offset = [], [], 0
    for number in range(len(kernel.parameters)):
        names.append(f"%buffer{number}")
        entry.append(f"  %entry{number} = getelementptr ptr, ptr %buffers, i64 {number}")
        entry.append(f"  {names[-1]} = load ptr, ptr %entry{number}")
    for number, array in enumerate(routine.arrays):
        names.append(f"%array{number}")
        writer.pointers[array] = Pointer("ptr", names[-1])
        entry.append(f"  {names[-1]} = getelementptr i8, ptr %scratch, i64 {offset}")
        offset += -(-4 * array.size // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
    helpers = [_FILL_WITH_NAN] if poisons and offset else []
    if helpers:
        entry.append(f"  call void @fill_with_nan(ptr %scratch, i64 {offset // 4})")
    writer.statements(routine.body)

    parameters = ", ".join(["i64 %group", *(f"ptr noalias {name}" for name in names)])
    return "\n".join(
        [
            f"define internal void @routine({parameters}) noinline #0 {writer.body()}",
            f"define void @{kernel.name}(ptr %buffers, i64 %group, ptr %scratch) #0 {{",
            *entry,
            f"  call void @routine({parameters})",
            "  ret void",
            "}",
            *helpers,
            *writer.declarations,
            # A kernel calls no C library, and uses the widest vectors that it asks for. The thread
            # that runs it has already grown its stack.
            'attributes #0 = { nounwind "no-builtins" "min-legal-vector-width"="512" '
            '"no-stack-arg-probe" }',
            "",
        ]
    )
