"""Optimises LLVM IR, for the CPU or for an NVIDIA GPU.

Run as a program, it compiles for its parent: see `children.py`. It imports nothing of gradloom, so
that it starts in a tenth of a second.
"""

import functools
import json
import sys
from typing import Any, NamedTuple

import llvmlite.binding as binding


def optimised(source: str, machine: Any) -> Any:
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The schedules have already vectorised and unrolled what should be.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    # llvmlite never frees a pass manager, because `ObjectRef._dispose` hides the manager's own.
    binding.ffi.lib.LLVMPY_DisposeNewModulePassManger(manager)
    manager.detach()
    return module


def initialise_host() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()


class Machine(NamedTuple):
    """What to compile for."""

    triple: str
    name: str
    features: str

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    def create(self) -> Any:
        """LLVM's own description of it."""
        if self.is_gpu:
            binding.initialize_all_targets()
            binding.initialize_all_asmprinters()
        else:
            initialise_host()
        options = {"codemodel": "default"} if self.is_gpu else {"jit": True}
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.name, features=self.features, **options)


_created = functools.cache(Machine.create)


def machine_code(source: str, machine: Machine) -> bytes:
    """Object code for a CPU, or PTX for a GPU."""
    created = _created(machine)
    module = optimised(source, created)
    if machine.is_gpu:
        return str(created.emit_assembly(module)).encode()
    return bytes(created.emit_object(module))


def _main() -> None:
    for line in sys.stdin:
        source, machine = json.loads(line)
        print(json.dumps(machine_code(source, Machine(*machine)).hex()), flush=True)


if __name__ == "__main__":
    _main()
