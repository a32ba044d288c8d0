"""Loads back ends, and opens a device by its name. Loading a back end runs its driver's code."""

import difflib
import importlib
import re
from types import ModuleType

from gradloom.backends.device import Device, DeviceInfo
from gradloom.backends.reference import HOST
from gradloom.backends.selfcheck import check_once
from gradloom.errors import DeviceError
from gradloom.graph.collector import collector_paused

# In order of preference. Each module has find_devices() and open_device(number).
GPU_BACKENDS = ("cuda", "vulkan", "webgpu", "opencl")
_NAME = re.compile(rf"cpu|reference|({'|'.join(GPU_BACKENDS)})(:\d{{1,4}})?")


def full_name(name: object) -> str:
    """A GPU's name with its number, which is 0 unless it is given."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        close = difflib.get_close_matches(str(name).lower(), ["cpu", "reference", *GPU_BACKENDS], 1)
        raise DeviceError(
            f"There is no device {name!r}. The names are cpu, cuda[:N], vulkan[:N], webgpu[:N], "
            f"opencl[:N] and reference. {f'Did you mean {close[0]!r}? ' if close else ''}"
            "`gradloom devices` lists those of this machine. With none named, the best is taken."
        )
    backend, _, number = name.partition(":")
    return f"{backend}:{int(number or 0)}" if backend in GPU_BACKENDS else backend


@collector_paused()  # the compiler's modules are many objects, and none is garbage
def _load(backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"gradloom.backends.{backend}")
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"The {backend} back end cannot load a library ({error}). Install gradloom again, so "
            "that its dependencies come with it."
        ) from error


def find_devices(backend: str) -> list[DeviceInfo]:
    found: list[DeviceInfo] = _load(backend).find_devices()
    return found


def open_device(name: str) -> Device:
    """Open the device with this full name. A GPU is checked on its first use."""
    if name == "reference":
        return HOST
    backend, _, number = name.partition(":")
    if backend not in GPU_BACKENDS:
        processor: Device = _load(backend).open_device(0)
        return processor
    try:
        names = [info.name for info in find_devices(backend)]
        if name not in names:
            raise DeviceError(
                f"There is no device {name}: {backend} has {', '.join(names) or 'none'} here. "
                "`gradloom devices` lists them all."
            )
        device: Device = _load(backend).open_device(int(number))
        check_once(device)
    except DeviceError:
        raise
    except Exception as error:  # each driver's wrapper has errors of its own
        raise DeviceError(
            f"{name} cannot start: {error}. Update its driver, or choose another device."
        ) from error
    return device
