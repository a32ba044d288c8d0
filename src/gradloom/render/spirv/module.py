"""Collects the sections of one SPIR-V module, and declares each type and constant once.

An id is its text, such as "%12" or "%float". Every 32-bit integer has the type %uint, since in
SPIR-V it is the instruction that decides whether an integer is signed.
"""

import itertools
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

Id: TypeAlias = str


@dataclass(frozen=True)
class Features:
    """What a module may use beyond bare Vulkan 1.1."""

    subgroup: int = 1  # threads in a subgroup, where pipelines can require full ones of this size
    has_8_bit_storage: bool = False
    has_16_bit_storage: bool = False
    keeps_special_values: bool = False  # float32 infinities, NaN and the sign of zero, on request
    # On request, conversions to float16 round to even, and keep subnormal and special values.
    rounds_float16: bool = False
    has_vulkan_memory_model: bool = False  # which cooperative matrices require
    # A subgroup is one CPU vector, so its threads never have to wait for each other. Lavapipe also
    # mistakes their control barrier for the workgroup's, and goes wrong if some subgroups skip one.
    is_subgroup_in_lockstep: bool = False


# Scopes, and the bits of memory semantics.
_DEVICE, WORKGROUP, SUBGROUP, _QUEUE_FAMILY = 1, 2, 3, 5
_ACQUIRE_RELEASE, _WORKGROUP_MEMORY, _MAKE_AVAILABLE, _MAKE_VISIBLE = 0x8, 0x100, 0x2000, 0x4000

_SCALARS = {
    "void": "OpTypeVoid",
    "bool": "OpTypeBool",
    "uint": "OpTypeInt 32 0",
    "ushort": "OpTypeInt 16 0",
    "uchar": "OpTypeInt 8 0",
    "float": "OpTypeFloat 32",
    "half": "OpTypeFloat 16",
    "bfloat": "OpTypeFloat 16 BFloat16KHR",
}
# The capabilities that are not part of SPIR-V 1.3 itself.
_EXTENSIONS = {
    "StorageBuffer8BitAccess": "SPV_KHR_8bit_storage",
    "DenormPreserve": "SPV_KHR_float_controls",
    "RoundingModeRTE": "SPV_KHR_float_controls",
    "SignedZeroInfNanPreserve": "SPV_KHR_float_controls",
    "VulkanMemoryModel": "SPV_KHR_vulkan_memory_model",
    "CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix",
    "BFloat16TypeKHR": "SPV_KHR_bfloat16",
    "BFloat16CooperativeMatrixKHR": "SPV_KHR_bfloat16",
}


class Module:
    """A compute shader with one function, `main`."""

    def __init__(self, features: Features) -> None:
        self.features = features
        self.capabilities = {"Shader"}
        self._numbers = itertools.count(1)
        self._modes: set[str] = set()
        self._decorations: list[str] = []
        self._declarations: dict[Id, str] = {}  # types, constants and global variables
        self._inputs: dict[str, Id] = {}
        self._variables: list[str] = []  # which must open the function's first block
        self._prologue: list[str] = []
        self._code: list[str] = []
        if features.has_vulkan_memory_model:
            self.capabilities.add("VulkanMemoryModel")
        if features.keeps_special_values:
            self._float_control("SignedZeroInfNanPreserve", 32)

    def _float_control(self, name: str, bits: int) -> None:
        self.capabilities.add(name)
        self._modes.add(f"{name} {bits}")

    # Declarations.

    def new_id(self) -> Id:
        return f"%{next(self._numbers)}"

    def declare(self, name: str, definition: str, *decorations: str) -> Id:
        """A type, constant or global variable. Equal definitions must be given equal names."""
        result = f"%{name.replace('%', '')}"
        if result not in self._declarations:
            self._declarations[result] = definition
            for decoration in decorations:
                self.decorate(result, decoration)
        return result

    def decorate(self, target: Id, decoration: str) -> None:
        """A decoration that starts with a number is for that member of a structure."""
        name = "OpMemberDecorate" if decoration[0].isdecimal() else "OpDecorate"
        self._decorations.append(f"{name} {target} {decoration}")

    def type(self, scalar: str, lanes: int = 1) -> Id:
        """One of the scalar types, by its name in OpenCL C, or a vector of them."""
        if lanes > 1:
            return self.declare(f"{scalar}{lanes}", f"OpTypeVector {self.type(scalar)} {lanes}")
        if scalar == "half":
            self.capabilities.add("Float16")
            if self.features.rounds_float16:
                for control in ("RoundingModeRTE", "DenormPreserve", "SignedZeroInfNanPreserve"):
                    self._float_control(control, 16)
        elif scalar == "bfloat":
            self.capabilities.add("BFloat16TypeKHR")
        return self.declare(scalar, _SCALARS[scalar])

    def pointer_type(self, storage_class: str, target: Id) -> Id:
        return self.declare(f"{storage_class}_{target}", f"OpTypePointer {storage_class} {target}")

    def integer(self, number: int) -> Id:
        number %= 2**32
        return self.declare(f"uint_{number}", f"OpConstant {self.type('uint')} {number}")

    def boolean(self, truth: bool) -> Id:
        return self.declare(str(truth).lower(), f"OpConstant{truth} {self.type('bool')}")

    def float_with_bits(self, bits: int) -> Id:
        bits %= 2**32
        (number,) = struct.unpack("<f", struct.pack("<I", bits))
        literal = repr(number) if math.isfinite(number) else f"!{bits:#x}"
        return self.declare(f"float_{bits:08x}", f"OpConstant {self.type('float')} {literal}")

    def global_variable(self, name: str, storage_class: str, type: Id, *decorations: str) -> Id:
        pointer = self.pointer_type(storage_class, type)
        return self.declare(name, f"OpVariable {pointer} {storage_class}", *decorations)

    def local_variable(self, type: Id) -> Id:
        """A variable of the function. The driver's compiler keeps it in a register."""
        result, pointer = self.new_id(), self.pointer_type("Function", type)
        self._variables.append(f"{result} = OpVariable {pointer} Function")
        return result

    def built_in(self, name: str, type: Id) -> Id:
        """The value of an input that the launch gives each thread."""
        self._inputs[name] = self.global_variable(name, "Input", type, f"BuiltIn {name}")
        return self.value("OpLoad", type, self._inputs[name])

    # Code.

    def statement(self, *words: object) -> None:
        """An instruction without a result."""
        self._code.append(" ".join(map(str, words)))

    def value(self, opcode: str, type: Id, *operands: object, result: Id | None = None) -> Id:
        result = result or self.new_id()
        self.statement(result, "=", opcode, type, *operands)
        return result

    def exact_value(self, opcode: str, type: Id, *operands: object) -> Id:
        """Float arithmetic that the driver may neither regroup nor fuse with its neighbours."""
        result = self.value(opcode, type, *operands)
        self.decorate(result, "NoContraction")
        return result

    def integer_value(self, opcode: str, *operands: Id | int) -> Id:
        """An instruction on 32-bit integers, whose operands may be Python's."""
        ids = [self.integer(x) if isinstance(x, int) else x for x in operands]
        return self.value(opcode, self.type("uint"), *ids)

    def label(self, label: Id) -> None:
        self.statement(label, "= OpLabel")

    @contextmanager
    def in_prologue(self) -> Iterator[None]:
        """Code inside goes to the start of the function, so its values can be used anywhere."""
        code, self._code = self._code, self._prologue
        yield
        self._code = code

    # The memory model.

    @property
    def shared_access(self) -> tuple[str, ...]:
        """The memory operands of a load or store of shared memory, so that barriers order it."""
        return ("NonPrivatePointer",) if self.features.has_vulkan_memory_model else ()

    def barrier(self, scope: int = WORKGROUP) -> None:
        """The threads of the scope wait for each other, and then see each other's shared memory."""
        semantics = _ACQUIRE_RELEASE | _WORKGROUP_MEMORY
        if self.features.has_vulkan_memory_model:
            semantics |= _MAKE_AVAILABLE | _MAKE_VISIBLE
        if scope == SUBGROUP and self.features.is_subgroup_in_lockstep:
            self.statement("OpMemoryBarrier", *map(self.integer, (scope, semantics)))
        else:
            self.statement("OpControlBarrier", *map(self.integer, (scope, scope, semantics)))

    def atomic(self, opcode: str, pointer: Id, *operands: Id) -> Id:
        """An atomic instruction on a word, which orders no other access."""
        scope = _QUEUE_FAMILY if self.features.has_vulkan_memory_model else _DEVICE
        return self.integer_value(opcode, pointer, scope, 0, *operands)

    def text(self, threads: int) -> str:
        """The finished module, for workgroups of this many threads."""
        void = self.type("void")
        signature = self.declare("signature", f"OpTypeFunction {void}")
        extensions = {_EXTENSIONS[name] for name in self.capabilities if name in _EXTENSIONS}
        model = "Vulkan" if self.features.has_vulkan_memory_model else "GLSL450"
        lines = [
            *(f"OpCapability {name}" for name in sorted(self.capabilities)),
            *(f'OpExtension "{name}"' for name in sorted(extensions)),
            '%glsl = OpExtInstImport "GLSL.std.450"',
            f"OpMemoryModel Logical {model}",
            " ".join(['OpEntryPoint GLCompute %main "main"', *self._inputs.values()]),
            f"OpExecutionMode %main LocalSize {threads} 1 1",
            *(f"OpExecutionMode %main {mode}" for mode in sorted(self._modes)),
            *self._decorations,
            *(f"{name} = {definition}" for name, definition in self._declarations.items()),
            f"%main = OpFunction {void} None {signature}",
            "%entry = OpLabel",
            *self._variables,
            *self._prologue,
            *self._code,
            "OpReturn",
            "OpFunctionEnd",
        ]
        return "\n".join(lines) + "\n"
