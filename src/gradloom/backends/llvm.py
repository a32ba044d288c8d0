"""LLVM, through llvmlite: optimises a module for the CPU or for an NVIDIA GPU."""

import threading
from typing import Any

import llvmlite
import llvmlite.binding as binding

from gradloom.backends.forking import hold_while_forking

VERSION = f"llvmlite {llvmlite.__version__}"

# LLVM's global context is for one thread at a time.
lock = threading.RLock()
# llvmlite's own lock is also held outside ours, whenever one of its objects is freed.
hold_while_forking(getattr(binding.ffi.lib, "_lock", lock))
hold_while_forking(lock)


def optimised(source: str, machine: Any) -> Any:
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The schedules have already vectorised and unrolled what should be.
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module
