"""Optimises LLVM IR, for the CPU or for an NVIDIA GPU.

Run as a program, it compiles for the CPU: see `cpu/children.py`. It imports nothing of gradloom, so
that it starts in a tenth of a second.
"""

import json
import sys
from typing import Any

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


def host_machine(triple: str, name: str, features: str) -> Any:
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(cpu=name, features=features, jit=True)


def object_code(source: str, machine: Any) -> bytes:
    return bytes(machine.emit_object(optimised(source, machine)))


def _main() -> None:
    processor, sources = json.load(sys.stdin)
    initialise_host()
    machine = host_machine(*processor)
    json.dump([object_code(source, machine).hex() for source in sources], sys.stdout)


if __name__ == "__main__":
    _main()
