"""The calls that we need of NVIDIA's driver, through ctypes. Every return code is checked."""

import contextlib
import ctypes
import enum
import functools
import os
import sys
import time
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from gradloom.errors import DeviceError

OUT_OF_MEMORY = 2
_NOT_READY = 600
NON_BLOCKING_STREAM = 1
TIMED_EVENT = 0
UNTIMED_EVENT = 2
PTX_INPUT = 1
STACK_SIZE_LIMIT = 0
MOST_DYNAMIC_SHARED_MEMORY = 8  # an attribute of a function
ERROR_LOG_OPTIONS = (5, 6)  # the buffer and its size

_MODULE_VERSION = Path("/sys/module/nvidia/version")
_WINDOWS_LIBRARIES = (
    os.path.expandvars(r"%SystemRoot%\System32\nvcuda.dll"),
    "/usr/lib/wsl/lib/libcuda.so.1",
)


class Attribute(enum.IntEnum):
    MULTIPROCESSORS = 16
    HAS_WATCHDOG = 17  # as under Windows, or with a desktop on the card
    IS_INTEGRATED = 18
    MAJOR_VERSION = 75
    MINOR_VERSION = 76
    SHARED_MEMORY_OF_AN_SM = 81
    MOST_SHARED_MEMORY = 97  # for a kernel that opts in


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS, in its first version."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
    )


_pointer = c_void_p  # a handle, or a place for a result
_address = c_uint64  # in device memory
_SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [_pointer],
    "cuDeviceGetCount": [_pointer],
    "cuDeviceGet": [_pointer, c_int],
    "cuDeviceGetName": [_pointer, c_int, c_int],
    "cuDeviceGetAttribute": [_pointer, c_int, c_int],
    "cuDeviceTotalMem_v2": [_pointer, c_int],
    "cuDevicePrimaryCtxRetain": [_pointer, c_int],
    "cuDevicePrimaryCtxGetState": [c_int, _pointer, _pointer],
    "cuCtxSetCurrent": [_pointer],
    "cuCtxSetLimit": [c_int, c_size_t],
    "cuMemGetInfo_v2": [_pointer, _pointer],
    "cuMemAlloc_v2": [_pointer, c_size_t],
    "cuMemFree_v2": [_address],
    "cuMemAllocHost_v2": [_pointer, c_size_t],
    "cuMemcpyHtoDAsync_v2": [_address, _pointer, c_size_t, _pointer],
    "cuMemcpyDtoHAsync_v2": [_pointer, _address, c_size_t, _pointer],
    "cuMemcpyDtoDAsync_v2": [_address, _address, c_size_t, _pointer],
    "cuMemsetD8Async": [_address, ctypes.c_ubyte, c_size_t, _pointer],
    "cuStreamCreate": [_pointer, c_uint],
    "cuStreamSynchronize": [_pointer],
    "cuStreamQuery": [_pointer],
    "cuStreamWaitEvent": [_pointer, _pointer, c_uint],
    "cuEventCreate": [_pointer, c_uint],
    "cuEventRecord": [_pointer, _pointer],
    "cuEventSynchronize": [_pointer],
    "cuEventElapsedTime": [_pointer, _pointer, _pointer],
    "cuEventDestroy_v2": [_pointer],
    "cuLaunchHostFunc": [_pointer, _pointer, _pointer],
    "cuLinkCreate_v2": [c_uint, _pointer, _pointer, _pointer],
    "cuLinkAddData_v2": [_pointer, c_int, c_char_p, c_size_t, c_char_p, c_uint, _pointer, _pointer],
    "cuLinkComplete": [_pointer, _pointer, _pointer],
    "cuLinkDestroy": [_pointer],
    "cuModuleLoadData": [_pointer, c_char_p],
    "cuModuleGetFunction": [_pointer, _pointer, c_char_p],
    "cuFuncSetAttribute": [_pointer, c_int, c_int],
    "cuModuleUnload": [_pointer],
    "cuLaunchKernel": [_pointer, *[c_uint] * 7, _pointer, _pointer, _pointer],
    "cuGraphCreate": [_pointer, c_uint],
    "cuGraphAddKernelNode": [_pointer, _pointer, _pointer, c_size_t, _pointer],
    "cuGraphAddDependencies": [_pointer, _pointer, _pointer, c_size_t],
    "cuGraphInstantiateWithFlags": [_pointer, _pointer, c_uint64],
    "cuGraphExecKernelNodeSetParams": [_pointer, _pointer, _pointer],
    "cuGraphLaunch": [_pointer, _pointer],
    "cuGraphExecDestroy": [_pointer],
    "cuGraphDestroy": [_pointer],
}

# Only Hopper's kernels need these, and older drivers lack them.
_LATER_SIGNATURES: dict[str, list[Any]] = {
    "cuTensorMapEncodeTiled": [_pointer, c_int, c_uint, _address, *[_pointer] * 4, *[c_int] * 4],
    "cuGraphAddDependencies_v2": [*[_pointer] * 4, c_size_t],
}


class DriverError(DeviceError):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Driver:
    def __init__(self) -> None:
        name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
        try:
            self._library = ctypes.CDLL(name)
            self._functions = {call: getattr(self._library, call) for call in _SIGNATURES}
        except OSError:
            raise DeviceError(
                f"NVIDIA's driver ({name}) was not found. If this machine has an NVIDIA GPU, "
                "install its driver; the CUDA toolkit is not needed."
            ) from None
        except AttributeError as error:
            raise DeviceError(
                f"NVIDIA's driver is too old ({error}). Install version 470 or later."
            ) from None
        later = [call for call in _LATER_SIGNATURES if hasattr(self._library, call)]
        self._functions |= {call: getattr(self._library, call) for call in later}
        for call, function in self._functions.items():
            function.argtypes = (_SIGNATURES | _LATER_SIGNATURES)[call]
        try:
            self.call("cuInit", 0)
        except DriverError as error:
            raise DeviceError(
                f"{error} Check that nvidia-smi shows a GPU, and that CUDA_VISIBLE_DEVICES does "
                "not hide it; after a driver update, restart the machine."
            ) from None

    def call(self, name: str, *arguments: Any) -> None:
        if code := self._functions[name](*arguments):
            raise self.error(name, code)

    def error(self, name: str, code: int) -> DriverError:
        text = c_char_p()
        self._library.cuGetErrorString(code, ctypes.byref(text))
        reason = text.value.decode() if text.value else "an unknown error"
        return DriverError(f"NVIDIA's driver failed in {name}: {reason} (code {code}).", code)

    def get(self, name: str, *arguments: Any, type: Any = c_void_p) -> int:
        """Call a function whose first parameter receives its result."""
        result = type()
        self.call(name, ctypes.byref(result), *arguments)
        return int(result.value or 0)

    def launcher(self, node: KernelNode, stream: int) -> Callable[[], int]:
        """A call that launches `node` and returns the code. Its arguments are converted once."""
        arguments = (
            node.function,
            *node.grid,
            *node.block,
            node.shared_bytes,
            stream,
            node.parameters,
            None,
        )
        pairs = zip(_SIGNATURES["cuLaunchKernel"], arguments, strict=True)
        # Indexing gives a function of its own, which has no argtypes to check.
        return functools.partial(self._library["cuLaunchKernel"], *(kind(x) for kind, x in pairs))

    def flush(self, stream: int) -> None:
        """Under Windows the driver gathers launches into one submission, which a query ends."""
        if (code := self._functions["cuStreamQuery"](stream)) not in (0, _NOT_READY):
            raise self.error("cuStreamQuery", code)

    def launch(self, node: KernelNode, stream: int) -> None:
        if code := self.launcher(node, stream)():
            raise self.error("cuLaunchKernel", code)


def driver_build() -> str | None:
    """What tells this driver from its updates. The API gives only the CUDA release, which stays."""
    with contextlib.suppress(OSError):
        return _MODULE_VERSION.read_text().strip()
    for library in filter(os.path.exists, _WINDOWS_LIBRARIES):
        return time.strftime("of %Y-%m-%d", time.gmtime(os.path.getmtime(library)))
    return None


@functools.cache
def load_driver() -> Driver:
    return Driver()
