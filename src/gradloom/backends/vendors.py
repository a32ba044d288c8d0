"""What a GPU's maker has published about its multiprocessors, and no portable API reports.

Vulkan, WebGPU and OpenCL give a group's limits, but neither a thread's registers nor the shared
memory that resident groups divide. A wrong figure here costs speed, never a result.
"""

import dataclasses

from gradloom.kernel.capabilities import Capabilities

# PCI vendor ids.
AMD, INTEL, NVIDIA = 0x1002, 0x8086, 0x10DE

_NAMES = {"nvidia": NVIDIA, "amd": AMD, "radeon": AMD, "intel": INTEL}
# AMD's compute unit has so much, and so has each eight of Intel's execution units.
_PROCESSOR_MEMORY = 64 * 1024
# Intel's hardware thread has 128 registers that hold a float for each thread of its narrowest
# subgroup. A GPU that is not known is taken to have as few.
_FEW_REGISTERS = 128


def vendor_of(reported: int, name: str) -> int:
    """The maker's PCI id. Apple's Metal and OpenCL report none, so there only the name tells."""
    if reported in _NAMES.values():
        return reported
    return next((vendor for word, vendor in _NAMES.items() if word in name.lower()), reported)


def with_vendors_figures(capabilities: Capabilities, vendor: int) -> Capabilities:
    # NVIDIA's SMs have from 64 to 228 KiB, and only CUDA says which.
    if capabilities.is_emulated or vendor == NVIDIA:
        return capabilities
    # In a group of 1,024 threads, only RDNA leaves each of them more than 64 registers.
    is_rdna = vendor == AMD and capabilities.subgroup == 32
    return dataclasses.replace(
        capabilities,
        most_threads=capabilities.most_threads if is_rdna else capabilities.threads,
        processor_memory=_PROCESSOR_MEMORY,
        thread_registers=capabilities.thread_registers if vendor == AMD else _FEW_REGISTERS,
    )
