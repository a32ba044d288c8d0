"""The `cpu` device: kernels compiled by LLVM for this processor, run by our own threads."""

from gradloom.backends.cpu.device import find_devices, open_device

__all__ = ["find_devices", "open_device"]
