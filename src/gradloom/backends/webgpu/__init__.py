"""The `webgpu` device: Vulkan, Metal or DirectX 12, through wgpu."""

from gradloom.backends.webgpu.device import find_devices, open_device

__all__ = ["find_devices", "open_device"]
