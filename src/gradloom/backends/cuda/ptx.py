"""Compiles LLVM assembly to PTX, which needs no GPU."""

import dataclasses
import functools
from typing import Any

import llvmlite.binding as binding

from gradloom.backends import llvm, optimiser
from gradloom.kernel.capabilities import Capabilities

# Each target with the oldest PTX version that has it and our instructions: a driver refuses any
# version newer than itself. Code for a target also runs on later cards, unless it ends in "a".
PTX_VERSIONS = {
    **dict.fromkeys(["sm_50", "sm_52", "sm_60", "sm_70"], 60),
    "sm_75": 63,
    "sm_80": 70,
    "sm_90a": 83,
}
OLDEST_CARD = (5, 0)  # Maxwell
FIRST_WITH_BF16 = (8, 0)
_HOPPER_DRIVER = 12030  # the CUDA release that reads its PTX version


def target_for(card: tuple[int, int], driver_release: int) -> str:
    if card == (9, 0) and driver_release >= _HOPPER_DRIVER:
        return "sm_90a"
    portable = [name for name in PTX_VERSIONS if not name.endswith("a")]
    return [name for name in portable if int(name[3:]) <= 10 * card[0] + card[1]][-1]


def capabilities_for(multiprocessors: int) -> Capabilities:
    return Capabilities(
        has_workgroups=True,
        processors=multiprocessors,
        most_threads=1024,
        group_memory=48 * 1024,
        subgroup=32,
    )


def with_tensor_cores(plain: Capabilities, group_memory: int, has_warpgroups: bool) -> Capabilities:
    return dataclasses.replace(
        plain,
        group_memory=group_memory,
        has_tensor_cores=True,
        has_warpgroups=has_warpgroups,
        approximates=True,
    )


@functools.cache
def _machine(target: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(
        cpu=target, features=f"+ptx{PTX_VERSIONS[target]}", codemodel="default"
    )


def to_ptx(source: str, target: str) -> str:
    with llvm.lock:
        machine = _machine(target)
        return str(machine.emit_assembly(optimiser.optimised(source, machine)))
