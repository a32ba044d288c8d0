"""What drivers that are not here say of themselves, and binaries that an update has made stale."""

import ctypes
import os
import platform
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import hardware
import llvmlite
import llvmlite.binding as binding
import numpy as np
import pytest
from conftest import require
from packaging.requirements import Requirement

from gradloom.backends import cache, choice, optimiser, selfcheck
from gradloom.backends.choice import current_device
from gradloom.backends.cpu import device as cpu
from gradloom.backends.cpu.jit import Processor
from gradloom.backends.cuda import device as cuda
from gradloom.backends.cuda import driver as cuda_driver
from gradloom.backends.opening import open_device
from gradloom.dtypes import DType
from gradloom.errors import DeviceError


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def opencl():
    pytest.importorskip("pyopencl")
    from gradloom.backends.opencl import device

    with mock.patch.object(device, "_devices", device._devices.__wrapped__):
        yield device


@pytest.fixture
def adapters():
    from gradloom.backends.webgpu import adapters

    with (
        mock.patch.object(adapters, "set_instance_extras"),
        mock.patch.object(adapters, "_start_wgpu", adapters._start_wgpu.__wrapped__),
    ):
        yield adapters


def opencl_platform(name, *versions):
    offering = SimpleNamespace(name=name)
    devices = [
        mock.Mock(version=version, platform=offering, type=4, driver_version="1.2 1.0")
        for version in versions
    ]
    for device in devices:
        device.name = "Radeon"
    offering.get_devices = lambda: devices
    return offering


def wgpu_adapter(api, vendor=""):
    info = {"backend_type": api, "vendor": vendor, "description": ""}
    info |= {"device": "Card", "adapter_type": "DiscreteGPU"}
    return SimpleNamespace(info=info, features=(), limits={"max-storage-buffer-binding-size": 1})


# Versions, by which verdicts and binaries are kept.


def assert_checked_again(before, after):
    cache.write_entry("checks", selfcheck._key(before), b"passed")
    assert selfcheck.has_passed(before) and not selfcheck.has_passed(after)


def test_a_verdict_ends_with_an_update_of_a_directx_driver(adapters, own_cache):
    versions = "31.0.101.2111", "32.0.101.5972"
    assert_checked_again(*(adapters.describe(0, wgpu_adapter("D3D12", x)) for x in versions))


@pytest.mark.parametrize("api", ["Metal", "OpenCL"])
def test_a_verdict_ends_with_an_update_of_macos(api, adapters, opencl, own_cache):
    def described(release):
        with (
            mock.patch.object(sys, "platform", "darwin"),
            mock.patch.object(platform, "mac_ver", return_value=(release, (), "arm64")),
        ):
            if api == "Metal":
                return adapters.describe(0, wgpu_adapter("Metal"))
            return opencl._describe(0, *opencl_platform("Apple", "OpenCL 1.2").get_devices())

    assert_checked_again(described("15.1"), described("15.1.1"))


@pytest.mark.parametrize("system", ["Linux", "Windows"])
def test_a_verdict_ends_with_an_update_within_one_cuda_release(system, monkeypatch, own_cache):
    file = own_cache.with_name("driver")
    absent = file.with_name("absent")
    monkeypatch.setattr(cuda_driver, "_MODULE_VERSION", file if system == "Linux" else absent)
    monkeypatch.setattr(cuda_driver, "_WINDOWS_LIBRARIES", [absent, file])

    def described(build):
        file.write_text(f"550.{build}\n")
        os.utime(file, (0, build * 86400))
        return cuda._device_info(mock.Mock(get=lambda *_, **__: 12), 0)

    assert_checked_again(described(54), described(120))


def spoil_binaries(folder):
    """They keep a right checksum, as binaries of an earlier driver would."""
    names = os.listdir(folder / "kernels")
    for name in names:
        cache.write_entry("kernels", name, b"of another driver")
    return names


def adds(name):
    return hardware.results_on(open_device(name), lambda x: [x + 41], np.ones(1))[0] == 42


@pytest.mark.parametrize("api", ["opencl", "vulkan", "cuda"])
def test_a_binary_that_the_driver_rejects_is_compiled_again(api, monkeypatch, tmp_path):
    require(api)
    name = current_device().info.name
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr("gradloom.backends.opening.check_once", lambda _: None)
    if api == "opencl":
        monkeypatch.setattr("gradloom.backends.opencl.device.has_src_build_cache", lambda _: False)
    if api == "vulkan":
        from gradloom.backends.vulkan.gpu import Gpu
        from gradloom.backends.vulkan.loader import VulkanError

        def strict(gpu, kind, description, create=Gpu.create):
            if kind == "PipelineCache" and description.size == len(b"of another driver"):
                raise VulkanError("vkCreatePipelineCache", -3)
            return create(gpu, kind, description)

        monkeypatch.setattr(Gpu, "create", strict)
    assert adds(name)
    entries = spoil_binaries(tmp_path)
    assert entries and adds(name)
    assert b"of another driver" not in [cache.read_entry("kernels", x) for x in entries]


def test_cuda_assembles_again_what_its_driver_rejects(own_cache, monkeypatch):
    def load(kernel, binary):
        if binary != b"fresh":
            raise cuda_driver.DriverError("device kernel image is invalid", 200)
        return binary

    monkeypatch.setattr(cuda, "compile_all", lambda new, *_: dict.fromkeys(new, b"fresh"))
    card = SimpleNamespace(
        info=SimpleNamespace(description="", driver=""), _target="sm_80", _load=load
    )
    for _ in range(2):
        assert cuda.CudaDevice.build_all(card, [(None, "source")]) == [b"fresh"]
        assert spoil_binaries(own_cache)


# Mesa's two OpenCL drivers, as Debian 12 lists them.


@pytest.mark.parametrize(
    ("platforms", "message"),
    [
        (
            [("Clover", "OpenCL 1.1 Mesa 22.3.6")],
            "Clover runs Radeon with OpenCL 1.1.*needs OpenCL 1.2",
        ),
        ([("rusticl",), ("Clover",)], "rusticl lists only.*RUSTICL_ENABLE=radeonsi.*Debian 12"),
        ([], "Install.*mesa-opencl-icd with RUSTICL_ENABLE"),
    ],
)
def test_opencl_says_why_mesa_gives_no_device(opencl, monkeypatch, platforms, message):
    monkeypatch.setattr(
        opencl.cl, "get_platforms", lambda: [opencl_platform(*x) for x in platforms]
    )
    with pytest.raises(DeviceError, match=f"{message}.*vulkan"):
        opencl.find_devices()


def test_enabling_rusticl_has_the_device_chosen_again(monkeypatch):
    monkeypatch.delenv("RUSTICL_ENABLE", raising=False)
    before = choice._machine_key()
    monkeypatch.setenv("RUSTICL_ENABLE", "radeonsi")
    assert choice._machine_key() != before


def test_clover_does_not_stand_before_a_driver_that_works(opencl, monkeypatch):
    both = [opencl_platform("Clover", "OpenCL 1.1 Mesa"), opencl_platform("rusticl", "OpenCL 3.0 ")]
    monkeypatch.setattr(opencl.cl, "get_platforms", lambda: both)
    assert [info.driver.split()[0] for info in opencl.find_devices()] == ["rusticl"]


# DirectX's compilers.


@pytest.mark.parametrize(
    ("files", "loads", "compiler"),
    [
        (["dxcompiler.dll", "dxil.dll"], True, "DXC"),
        (["dxcompiler.dll", "dxil.dll"], False, "FXC"),
        (["dxcompiler.dll"], True, "FXC"),
        ([], True, "FXC"),
    ],
)
def test_dxc_is_used_where_it_works_and_fxc_says_why_it_is_slow(
    adapters, monkeypatch, tmp_path, recwarn, files, loads, compiler
):
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    with (
        mock.patch.object(sys, "platform", "win32"),
        mock.patch.object(ctypes, "CDLL", side_effect=None if loads else OSError),
    ):
        info = adapters.describe(0, wgpu_adapter("D3D12", "32.0"))
    asked = adapters.set_instance_extras.call_args.kwargs
    assert info.driver == f"D3D12 32.0 with {compiler}" and asked["dx12_compiler"] == compiler
    assert asked["dxc_path"] == (str(tmp_path / "dxcompiler.dll") if compiler == "DXC" else None)
    adapters.warn_of_slow_compiler(info)
    assert sum("dxcompiler.dll" in str(x.message) for x in recwarn) == (compiler == "FXC")


# LLVM.


def test_llvmlite_is_held_to_the_releases_that_have_been_tried():
    """It calls its ORC linker experimental, so any minor release may change it."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    listed = map(Requirement, project["dependencies"])
    (allowed,) = [x.specifier for x in listed if x.name == "llvmlite" and not x.marker]
    assert llvmlite.__version__ in allowed and "0.999" not in allowed


@pytest.mark.parametrize(
    "processor",
    [
        Processor("arm64-apple-darwin23.0.0", "apple-m1", ""),
        Processor("aarch64-pc-windows-msvc-elf", "generic", ""),
    ],
)
def test_every_arm_processor_converts_float16_with_one_instruction(processor):
    with mock.patch.object(cpu, "Jit"), mock.patch.object(cpu, "Workers"):
        device = cpu.CpuDevice(processor, 1)
    assert DType.FLOAT16 in device.capabilities.converts
    graph = hardware.graph_of(lambda x: x.astype("float16"), np.ones(64, np.float32))
    (kernel,) = device.plan(graph, "f32").kernels
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = processor.machine().create()
    assert "fcvtn" in machine.emit_assembly(optimiser.optimised(kernel.source, machine))
