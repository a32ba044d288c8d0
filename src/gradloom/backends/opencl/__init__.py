"""The `opencl` device."""

from gradloom.backends.opencl.device import find_devices, open_device

__all__ = ["find_devices", "open_device"]
