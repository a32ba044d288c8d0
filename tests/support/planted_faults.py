"""Faults such as a driver or a renderer might have, for `gradloom check` to find.

The cache must be empty, because it knows nothing of a compiler that is patched.
"""

import os
import time
from pathlib import Path

import numpy as np

from gradloom.backends.compiled import CompiledDevice
from gradloom.errors import DeviceError
from gradloom.graph.ops import Op
from gradloom.kernel import conversions, elementwise, maths

# What each fault replaces in the source of every kernel.
MISCOMPILATIONS = {
    "assumes that no value is NaN": ("fcmp uno", "fcmp false"),
    "compares integers without their sign": ("icmp slt", "icmp ult"),
    "takes <= for <": ("fcmp olt", "fcmp ole"),
    "drops barriers": ("barrier(CLK_LOCAL_MEM_FENCE);", ""),
}


def _as_tf32(values):
    return ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def _without_the_last(values):
    values.flat[-1:] = 0
    return values


# What each fault does to the floats that go to the device.
CORRUPTIONS = {"computes in TF32": _as_tf32, "loses a tensor's last element": _without_the_last}


def _give_up(how):
    library = Path.home() / "drivers" / "driver.so"
    if how == "hangs":
        time.sleep(600)
    if how == "crashes":
        print(f"{library}: abort", flush=True)
        os._exit(134)
    raise DeviceError(f"Cannot read {library}")


def plant(fault, patch=setattr):
    compile_kernels, upload = CompiledDevice.compile_kernels, CompiledDevice.upload

    def miscompile(device, kernels):
        wrong = [x._replace(source=x.source.replace(*MISCOMPILATIONS[fault])) for x in kernels]
        return compile_kernels(device, wrong)

    def corrupt(device, array):
        is_float = array.dtype == np.float32
        return upload(device, CORRUPTIONS[fault](array.copy()) if is_float else array)

    def fail_in_layer_norm(device, array):
        return _give_up(fault) if array.size == 1024 * 200 else upload(device, array)

    if fault in MISCOMPILATIONS:
        patch(CompiledDevice, "compile_kernels", miscompile)
    elif fault in CORRUPTIONS:
        patch(CompiledDevice, "upload", corrupt)
    elif fault == "truncates to 16 bits":
        patch(conversions, "_shifted_to_even", lambda bits, count: bits >> count)
    elif fault == "has four good digits in exp":
        patch(elementwise, "_MAPS", elementwise._MAPS | {Op.EXP: lambda x: maths.exp(x) * 1.0001})
    else:
        patch(CompiledDevice, "upload", fail_in_layer_norm)
