"""The `vulkan` device: any GPU with a Vulkan 1.1 driver, through the system's loader."""

from gradloom.backends.vulkan.device import find_devices, open_device

__all__ = ["find_devices", "open_device"]
