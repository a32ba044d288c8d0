"""Starts wgpu with the best shader compiler at hand, and lists its adapters."""

import contextlib
import ctypes
import functools
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from gradloom.backends.device import KIND_ORDER, DeviceInfo, DeviceKind
from gradloom.backends.host import with_system_drivers
from gradloom.backends.webgpu.features import FLOAT16, SUBGROUPS

_KINDS: dict[str, DeviceKind] = {"DiscreteGPU": "discrete", "CPU": "software"}
_DXC, _SIGNER = "dxcompiler.dll", "dxil.dll"
_OLD_COMPILER = "FXC"


def _find_dxc() -> str | None:
    """The path of DirectX's newer shader compiler, if there is one that this process can load.

    Its older releases make shaders that drivers refuse, unless their signing library is there.
    """
    if sys.platform == "win32":
        own = [Path(wgpu.__file__).parent / "resources", Path(sys.executable or "").parent]
        for folder in filter(Path.is_absolute, [*own, *map(Path, os.get_exec_path())]):
            with contextlib.suppress(OSError):  # it may be for another processor
                if (folder / _DXC).is_file() and (folder / _SIGNER).is_file():
                    ctypes.CDLL(str(folder / _SIGNER))
                    ctypes.CDLL(str(folder / _DXC))
                    return str(folder / _DXC)
    return None


@functools.cache
def _start_wgpu() -> str:
    """Returns the name of the compiler that DirectX will use."""
    if sys.platform == "linux":
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())  # or Mesa complains
    dxc = _find_dxc()
    compiler = "DXC" if dxc else _OLD_COMPILER
    try:
        set_instance_extras(backends=["Primary"], dx12_compiler=compiler, dxc_path=dxc)
    except RuntimeError:  # the program has started wgpu itself
        return "the program's compiler"
    return compiler


def _kind_of(adapter: Any) -> DeviceKind:
    return _KINDS.get(adapter.info["adapter_type"], "integrated")


@functools.cache
def find_adapters() -> list[Any]:
    """The adapters, best first. OpenGL's are left out: they repeat others, with fewer features."""
    _start_wgpu()
    found = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL"]
    return sorted(found, key=lambda adapter: KIND_ORDER.index(_kind_of(adapter)))


def _driver_of(adapter: Any) -> str:
    """The driver's version is in `description` on Vulkan, and in `vendor` on DirectX."""
    api = adapter.info["backend_type"]
    if api == "D3D12":
        return f"{api} {adapter.info['vendor']} with {_start_wgpu()}"
    return with_system_drivers(f"{api} {adapter.info['description']}".strip())


def describe(number: int, adapter: Any) -> DeviceInfo:
    binding = adapter.limits["max-storage-buffer-binding-size"]
    features = [name for name in (FLOAT16, SUBGROUPS) if name in adapter.features]
    return DeviceInfo(
        f"webgpu:{number}",
        adapter.info["device"],
        _kind_of(adapter),
        driver=_driver_of(adapter),
        features=(*features, f"{round(binding / 2**20)} MiB a binding"),
    )


def warn_of_slow_compiler(info: DeviceInfo) -> None:
    if info.driver.endswith(_OLD_COMPILER) and info.kind != "software":
        warnings.warn(
            f"{info.name} compiles with FXC, DirectX's old shader compiler, which can take minutes "
            f"at every start. Put {_DXC} and {_SIGNER} from a release of Microsoft's "
            "DirectXShaderCompiler into a folder on the PATH, or use the vulkan device.",
            stacklevel=1,
        )
