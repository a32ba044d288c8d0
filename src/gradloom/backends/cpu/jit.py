"""Compiles LLVM IR for the processor that we run on, and loads it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as binding

from gradloom import settings
from gradloom.backends import llvm, optimiser
from gradloom.backends.cache import cached_kernels
from gradloom.backends.children import compile_all
from gradloom.errors import UsageError

# A linker keeps some 9 KB for each library that it has had, until it goes itself.
_LIBRARIES_IN_A_LINKER = 128
# What each value of GRADLOOM_INSTRUCTIONS leaves, beyond what every x86-64 processor has.
_FEATURES_WITHIN = {"sse2": (), "avx2": ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "prfchw")}


class Processor(NamedTuple):
    triple: str
    name: str
    features: str  # as LLVM writes them: "+avx2,-avx512f,..."

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def converts_float16(self) -> bool:
        """Every 64-bit Arm processor does, though LLVM lists no features for Apple's."""
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def needs_jit_link(self) -> bool:
        """The older linker may put code and constants further apart than Arm's addresses reach."""
        return not self.is_x86 and "windows" not in self.triple

    def within(self, limit: str) -> "Processor":
        """This processor without its newer instructions. It gains none that it lacks."""
        if not self.is_x86:
            raise UsageError(
                f"GRADLOOM_INSTRUCTIONS={limit} is for x86 processors, but this one is "
                f"{self.triple}. Unset it."
            )
        kept = [f"+{feature}" for feature in _FEATURES_WITHIN[limit] if self.has(feature)]
        return Processor(self.triple, "x86-64", ",".join(kept))

    def machine(self) -> optimiser.Machine:
        return optimiser.Machine(*self)


def this_processor() -> Processor:
    optimiser.initialise_host()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""  # some systems cannot tell; the processor's name then implies them
    processor = Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)
    limit = settings.instruction_limit()
    return processor.within(limit) if limit else processor


class Loaded(NamedTuple):
    address: int
    linker: Any  # which must last as long as the library
    library: Any  # the code is unloaded when this goes


class Jit:
    def __init__(self, processor: Processor) -> None:
        self._target = f"{processor} {llvm.VERSION}"
        self._processor, self._machine = processor, processor.machine()
        self._linker: Any = None
        self._numbers = itertools.count()

    def compile(self, sources: Sequence[str], cores: int = 1) -> list[bytes]:
        return cached_kernels(
            sources, self._target, lambda new: compile_all(new, self._machine, cores), load=list
        )

    def load(self, source: str, function: str) -> Loaded:
        return self.link(self.compile([source])[0], function)

    def link(self, object_code: bytes, function: str) -> Loaded:
        with llvm.lock:
            parts = binding.JITLibraryBuilder().add_object_img(object_code)
            # An old processor rounds through the C library.
            parts = parts.add_current_process().export_symbol(function)
            number = next(self._numbers)
            if number % _LIBRARIES_IN_A_LINKER == 0:
                self._linker = binding.create_lljit_compiler(
                    self._machine.create(), use_jit_link=self._processor.needs_jit_link
                )
            library = parts.link(self._linker, f"library{number}")
            return Loaded(library[function], self._linker, library)
