"""Loads the system's Vulkan loader, and calls Vulkan's functions by name."""

import ctypes
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

from gradloom.backends.vulkan import structures as vk
from gradloom.errors import DeviceError

VERSION_1_1 = 1 << 22 | 1 << 12
TIMEOUT, DEVICE_LOST = 2, -4
OUT_OF_MEMORY = (-1, -2, -10)  # on the host, on the device, or too many allocations
_ERROR_NAMES = {
    -1: "VK_ERROR_OUT_OF_HOST_MEMORY",
    -2: "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    -3: "VK_ERROR_INITIALIZATION_FAILED",
    -4: "VK_ERROR_DEVICE_LOST",
    -5: "VK_ERROR_MEMORY_MAP_FAILED",
    -7: "VK_ERROR_EXTENSION_NOT_PRESENT",
    -8: "VK_ERROR_FEATURE_NOT_PRESENT",
    -9: "VK_ERROR_INCOMPATIBLE_DRIVER",
    -10: "VK_ERROR_TOO_MANY_OBJECTS",
    -13: "VK_ERROR_UNKNOWN",
}
DRIVER_REMEDY = (
    "Install the GPU's driver; on Debian and Ubuntu also libvulkan1, and for AMD or Intel "
    "mesa-vulkan-drivers."
)


class VulkanError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} returned {_ERROR_NAMES.get(code, code)}")
        self.code = code


class Functions:
    """The functions of one instance or one device.

    None of them takes a float or a structure by value. So on a 64-bit system every argument can be
    passed as a pointer-sized integer, and no function needs a signature of its own.
    """

    def __init__(self, find: Callable[[bytes], int | None]) -> None:
        self._find = find
        self._found: dict[str, Any] = {}

    def _load(self, name: str, argument_count: int) -> Any:
        if not (address := self._find(name.encode())):
            raise VulkanError(name, -7)
        self._found[name] = ctypes.CFUNCTYPE(c_int, *[c_void_p] * argument_count)(address)
        return self._found[name]

    def run(self, name: str, *arguments: Any) -> None:
        """Call a function that returns nothing."""
        (self._found.get(name) or self._load(name, len(arguments)))(*arguments)

    def call(self, name: str, *arguments: Any) -> int:
        """Call a function that returns a status, and raise if that is an error."""
        status: int = (self._found.get(name) or self._load(name, len(arguments)))(*arguments)
        if status < 0:
            raise VulkanError(name, status)
        return status

    def get(self, name: str, *arguments: Any) -> int:
        """The handle or address that a function writes through its last argument."""
        result = c_uint64()
        self.call(name, *arguments, byref(result))
        return result.value

    def listed(self, name: str, element: Any, *arguments: Any, has_status: bool = True) -> Any:
        """The items of a function that is called once for their count, and once to fill them in."""
        call = self.call if has_status else self.run
        count = c_uint32()
        call(name, *arguments, byref(count), None)
        items = vk.array(element, [element() for _ in range(count.value)])
        call(name, *arguments, byref(count), items)
        return items[: count.value]


class Instance(Functions):
    def __init__(self, library: ctypes.CDLL) -> None:
        find = library.vkGetInstanceProcAddr
        find.restype, find.argtypes = c_void_p, [c_void_p, c_char_p]
        application = vk.ApplicationInfo(engine=b"gradloom", api_version=VERSION_1_1)
        self.handle = Functions(functools.partial(find, None)).get(
            "vkCreateInstance", vk.InstanceCreateInfo(application=application), None
        )
        super().__init__(functools.partial(find, self.handle))
        signature = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)
        self.find_for_device = signature(find(self.handle, b"vkGetDeviceProcAddr"))


@functools.cache
def load_instance() -> Instance:
    if sys.platform == "darwin":
        raise DeviceError("macOS has no Vulkan driver of its own. The webgpu device uses Metal.")
    if sys.platform == "linux":
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())  # or Mesa complains
    try:
        return Instance(ctypes.CDLL("vulkan-1.dll" if os.name == "nt" else "libvulkan.so.1"))
    except (OSError, VulkanError) as error:
        raise DeviceError(f"No Vulkan driver was found ({error}). {DRIVER_REMEDY}") from error
