"""The `cuda` device: NVIDIA's GPUs through the driver alone, with no toolkit."""

from gradloom.backends.cuda.device import find_devices, open_device

__all__ = ["find_devices", "open_device"]
