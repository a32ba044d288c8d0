"""Kernels in LLVM IR for NVIDIA's GPUs. LLVM's NVPTX back end turns it into PTX."""

import itertools
from collections.abc import Iterable
from string import Template
from typing import NamedTuple

from gradloom.kernel.language import Address, Assembly, Definition, Instruction, Routine, Type
from gradloom.kernel.plan import Kernel, Subkernel
from gradloom.render.llvm import FunctionWriter, Pointer

_GLOBAL = "ptr addrspace(1)"
_SHARED = "ptr addrspace(3)"
_WHOLE_WARP = "-1"
_LAST_THREAD_OF_WARP = "31"
_WAIT = "griddepcontrol.wait;"
_LET_OTHERS_START = "griddepcontrol.launch_dependents;"
_PURE = "memory(none) willreturn nounwind"
_REGISTER_CLASSES = {Type.FLOAT: ("float", "f"), Type.INT: ("i32", "r")}

# LLVM's names for these change between its releases, and PTX's do not.
_BY_LANE = {
    Instruction.APPROXIMATE_EXP2: "ex2.approx.ftz.f32",
    Instruction.APPROXIMATE_RECIPROCAL: "rcp.approx.ftz.f32",
    Instruction.MAXIMUM_OR_NAN: "max.NaN.f32",
}


class _Register(NamedTuple):
    type: str
    name: str
    constraint: str


class _Writer(FunctionWriter):
    index_type = "i32"
    intrinsics = FunctionWriter.intrinsics | {Instruction.MULTIPLY_ADD: "fma"}

    def barrier(self) -> None:
        self.call("void", "llvm.nvvm.barrier0")

    def prefetch(self, pointer: Pointer, is_written: bool) -> None:
        self.line(f'call void asm sideeffect "prefetch.global.L2 [$0];", "l"({" ".join(pointer)})')

    def value(self, value: Definition) -> str:
        if value.instruction is Instruction.ASSEMBLY:
            return self._assembly(value)
        if value.instruction in _BY_LANE:
            return self._by_lane(value)
        if value.instruction is not Instruction.EXCHANGE:
            return super().value(value)
        result = self.type_of(value)
        return self.call(
            result,
            f"llvm.nvvm.shfl.sync.bfly.{'f32' if value.type is Type.FLOAT else 'i32'}",
            ("i32", _WHOLE_WARP),
            (result, self.name_of(value.operands[0])),
            ("i32", str(value.attribute)),
            ("i32", _LAST_THREAD_OF_WARP),
        )

    def _registers(self, operand: Definition | Address) -> list[_Register]:
        if isinstance(operand, Address):
            pointer = self.pointer(operand)
            width, constraint = ("i32", "r") if pointer.type == _SHARED else ("i64", "l")
            name = self.assign(f"ptrtoint {' '.join(pointer)} to {width}")
            return [_Register(width, name, constraint)]
        scalar, constraint = _REGISTER_CLASSES[operand.type]
        if operand.lanes == 1:
            return [_Register(scalar, self.name_of(operand), constraint)]
        picks = (f"extractelement {self.typed(operand)}, i32 {n}" for n in range(operand.lanes))
        return [_Register(scalar, self.assign(pick), constraint) for pick in picks]

    def _by_lane(self, value: Definition) -> str:
        numbers = range(1 + len(value.operands))
        text = f"{_BY_LANE[value.instruction]} {', '.join(f'${n}' for n in numbers)};"
        constraints = ",".join(["=f", *"f" * len(value.operands)])
        results = []
        for lane in zip(*map(self._registers, value.operands), strict=True):
            operands = ", ".join(f"float {x.name}" for x in lane)
            call = f'call float asm "{text}", "{constraints}"({operands}) {_PURE}'
            results.append(self.assign(call))
        return self._joined(value, results)

    def _joined(self, value: Definition, scalars: Iterable[str]) -> str:
        """The vector of `value`'s type that has these lanes."""
        if value.lanes == 1:
            return next(iter(scalars))
        vector, (element, _) = "poison", _REGISTER_CLASSES[value.type]
        for n, scalar in enumerate(scalars):
            inserted = f"{self.type_of(value)} {vector}, {element} {scalar}, i32 {n}"
            vector = self.assign(f"insertelement {inserted}")
        return vector

    def _assembly(self, value: Definition) -> str:
        """Inline assembly has scalar operands, numbered from its results on."""
        text, operands, updates, is_pure = value.attribute
        scalar, constraint = _REGISTER_CLASSES[value.type]
        inputs: list[_Register] = []
        spelt = {"result": _operand_list(0, value.lanes)}
        for name, operand in operands.items():
            own = self._registers(operand)
            spelt[name] = _operand_list(value.lanes + len(inputs), len(own))
            inputs += own
        if updates is not None:  # each is tied to the result with its number
            inputs += [
                x._replace(constraint=str(n)) for n, x in enumerate(self._registers(updates))
            ]
        constraints = [f"={constraint}"] * value.lanes + [x.constraint for x in inputs]
        returned = {0: "void", 1: scalar}.get(
            value.lanes, f"{{{', '.join([scalar] * value.lanes)}}}"
        )
        call = (
            f"call {returned} asm {'' if is_pure else 'sideeffect '}"
            f'"{Template(text).substitute(spelt)}", '
            f'"{",".join(constraints if is_pure else [*constraints, "~{memory}"])}"'
            f"({', '.join(f'{x.type} {x.name}' for x in inputs)}) "
            f"{_PURE if is_pure else 'convergent nounwind'}"
        )
        if value.lanes == 0:
            self.line(call)
            return ""
        fields = self.assign(call)
        if value.lanes == 1:
            return fields
        picks = (f"extractvalue {returned} {fields}, {n}" for n in range(value.lanes))
        return self._joined(value, map(self.assign, picks))


def _operand_list(first: int, count: int) -> str:
    names = ", ".join(f"${first + n}" for n in range(count))
    return names if count == 1 else f"{{{names}}}"


def _array_offsets(routine: Routine) -> list[int]:
    """Where each array starts in the group's memory, and where the last one ends, in bytes."""
    return list(itertools.accumulate((16 * -(-x.size // 4) for x in routine.arrays), initial=0))


def _write_subkernels(
    writer: _Writer, spans: list[tuple[Subkernel, range]], group: str, thread: str, waits: bool
) -> None:
    """A group finds its subkernel by binary search, since the subkernel may be very short."""
    if len(spans) > 1:
        middle = len(spans) // 2
        first, second, after = map(writer.fresh, ["first", "second", "after"])
        is_first = writer.assign(f"icmp ult i32 {group}, {spans[middle][1].start}")
        writer.line(f"br i1 {is_first}, label %{first}, label %{second}")
        for label, half in (first, spans[:middle]), (second, spans[middle:]):
            writer.label(label)
            _write_subkernels(writer, half, group, thread, waits)
            writer.line(f"br label %{after}")
        writer.label(after)
        return
    (((routine, parameters), span),) = spans
    for buffer, number in zip(routine.arguments, parameters, strict=True):
        writer.pointers[buffer] = Pointer(_GLOBAL, f"%buffer{number}")
    for array, offset in zip(routine.arrays, _array_offsets(routine), strict=False):
        place = writer.assign(f"getelementptr i8, {_SHARED} @shared, i32 {offset}")
        writer.pointers[array] = Pointer(_SHARED, place)
    own = writer.assign(f"sub i32 {group}, {span.start}")
    writer.names[routine.group] = writer.assign(f"add i32 {own}, {routine.groups.start}")
    writer.names[routine.thread] = thread
    body = routine.body
    if waits:
        early = routine.early_statements or 0
        waiting = Assembly(_WAIT, {}, None, is_pure=False)
        wait = Definition(Instruction.ASSEMBLY, (), Type.INT, 0, waiting)
        body = [*body[:early], wait, *body[early:]]
    # The test tells LLVM the range of the group's number.
    writer.branch(writer.assign(f"icmp ult i32 {own}, {len(span)}"), body)


def _loaded_early(kernel: Kernel) -> set[int]:
    """The parameters that the kernel reads before it waits, and which so no earlier one writes."""
    return {
        parameters[routine.arguments.index(statement.attribute.buffer)]
        for routine, parameters in kernel.subkernels
        for statement in routine.body[: routine.early_statements or 0]
        if isinstance(statement, Definition) and statement.instruction is Instruction.LOAD
    }


def shared_bytes(kernel: Kernel) -> int:
    """The shared memory to launch the kernel with."""
    return max(_array_offsets(subkernel.routine)[-1] for subkernel in kernel.subkernels)


def render(kernel: Kernel, starts_early: bool = False) -> str:
    """A module with one kernel, which has the kernel's name and a pointer for each parameter.

    One that runs in slices also takes the number of its first group.

    One that `starts_early` may be launched as those before it end, and waits for their stores
    (programmatic dependent launch). Usually the next launch begins once all of this one's groups
    have exited. A kernel that overlaps lets it begin as soon as they have all started.
    """
    writer, overlaps = _Writer(), starts_early and kernel.overlaps
    if starts_early:
        first = _LET_OTHERS_START if overlaps else _WAIT
        writer.line(f'call void asm sideeffect "{first}", "~{{memory}}"()')
    group = writer.call("i32", "llvm.nvvm.read.ptx.sreg.ctaid.x")
    if kernel.slices > 1:
        group = writer.assign(f"add i32 {group}, %first_group")
    thread = writer.call("i32", "llvm.nvvm.read.ptx.sreg.tid.x")
    _write_subkernels(writer, list(kernel.spans()), group, thread, waits=overlaps)

    # A load from memory that is declared constant could be moved before the wait.
    constant = _loaded_early(kernel) if overlaps else range(len(kernel.parameters))
    promises = [
        "" if number not in constant else "noalias" if x.is_written else "noalias readonly"
        for number, x in enumerate(kernel.parameters)
    ]
    parameters = ", ".join(f"{_GLOBAL} {x} %buffer{number}" for number, x in enumerate(promises))
    if kernel.slices > 1:
        parameters += ", i32 %first_group"
    blocks_per_sm = [
        subkernel.routine.blocks_per_sm
        for subkernel in kernel.subkernels
        if subkernel.routine.blocks_per_sm
    ]
    bounds = f'"nvvm.reqntid"="{kernel.threads}"'
    if blocks_per_sm:
        bounds += f' "nvvm.minctasm"="{min(blocks_per_sm)}"'
    return "\n".join(
        [
            # Swizzled tiles repeat every 1,024 bytes, and must start there.
            "@shared = external addrspace(3) global [0 x i8], align 1024",
            f"define ptx_kernel void @{kernel.name}({parameters}) #0 {writer.body()}",
            *writer.declarations,
            f'attributes #0 = {{ convergent nounwind "no-builtins" {bounds} }}',
            "",
        ]
    )
