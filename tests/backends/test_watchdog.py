"""Long launches run in slices, and work that a GPU has lost is noticed."""

import contextlib
import ctypes
import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import hardware
import numpy as np
import pytest
from conftest import require
from hardware import results_on, using
from oracle import assert_close, normal

import gradloom as gl
from gradloom.backends import cache, watchdog
from gradloom.backends.choice import current_device
from gradloom.backends.cuda import device as cuda
from gradloom.backends.cuda import targets
from gradloom.backends.opening import open_device
from gradloom.compiler.pipeline import make_plan
from gradloom.dtypes import DType
from gradloom.graph import build
from gradloom.graph.node import capture
from gradloom.kernel import plan as plans
from gradloom.render import nvptx

WITH_WATCHDOGS = ["vulkan", "webgpu", "opencl", "cuda"]
LOST = "has stopped working.*checkpoint"


def own_device(name):
    require(name)
    return open_device(current_device().info.name)


@contextlib.contextmanager
def counting_submissions(device):
    api = device.info.name.partition(":")[0]
    owner, name = {
        "cuda": lambda: (device.driver, "flush"),
        "vulkan": lambda: (device.queue, "submit"),
        "webgpu": lambda: (device, "submit"),
        "opencl": lambda: (device, "follow"),
    }[api]()
    with mock.patch.object(owner, name, wraps=getattr(owner, name)) as spy:
        yield spy


@pytest.mark.parametrize(
    ("name", "grid_side"),
    [*((name, 65535) for name in WITH_WATCHDOGS), ("vulkan", 9), ("webgpu", 9)],
)
def test_a_long_launch_runs_in_slices_and_gives_the_same_bits(name, grid_side, monkeypatch):
    require(name)  # so that the device that tests share is not opened with these settings
    monkeypatch.setenv("GRADLOOM_VARIANT", f"a grid of {grid_side}")
    monkeypatch.setenv("GRADLOOM_POISON", "1")
    monkeypatch.setattr(plans, "_LARGEST_GRID_SIDE", grid_side)
    monkeypatch.setattr(watchdog, "work_a_second", lambda *_: 0)
    whole, sliced = (hardware.limited(own_device(name), processors=2) for _ in range(2))
    a, b = normal(600, 24), normal(24, 600, seed=1)
    graph = hardware.graph_of(lambda a, b: a @ b, a, b)
    sliced.short_work = (2 * 600 * 600 * 24 + 32 * 600 * 600) // 7
    (kernel,) = [x for x in sliced.plan(graph, "f32").kernels if x.name.startswith("matmul")]
    assert kernel.slices >= 4
    (expected,) = results_on(whole, lambda a, b: [a @ b], a, b)
    assert_close(expected, a @ b, 1e-5)
    with using(sliced):
        product, inputs = gl.compile(lambda a, b: a @ b), (gl.tensor(a), gl.tensor(b))
        product(*inputs).numpy()
        with counting_submissions(sliced) as submit:
            again = product(*inputs)
        assert submit.call_count >= kernel.slices
        with gl.profile() as report:
            profiled = product(*inputs)
        assert all(np.array_equal(x.numpy(), expected) for x in (again, profiled))
    assert [x.launches for x in report.kernels if x.name.startswith("matmul")] == [1]


def head_of_gpt2(capabilities, tokens=8192):
    x, weight = (build.leaf(shape, DType.FLOAT32) for shape in [(tokens, 768), (768, 50304)])
    return make_plan(capture([build.matmul(x, weight)])[0], capabilities)


@pytest.mark.parametrize(("flops", "slices"), [(1e11, 32), (2e12, 3), (3e13, 1)])
def test_the_slices_follow_from_the_speed_of_the_card(flops, slices):
    plan = head_of_gpt2(hardware.AMPERE)
    watchdog.slice_long_launches(plan, watchdog.short_work(), 24, lambda: int(flops))
    assert [kernel.slices for kernel in plan.kernels] == [slices]


def test_short_launches_are_left_alone_and_nothing_is_timed_for_them():
    plan = make_plan(hardware.workload("gpt-10m"), hardware.SMALLEST_WEBGPU)
    before = [*plan.kernels]
    watchdog.slice_long_launches(
        plan, watchdog.short_work(), 16, mock.Mock(side_effect=AssertionError)
    )
    assert plan.kernels == before


@pytest.mark.parametrize("name", WITH_WATCHDOGS)
def test_a_card_is_timed_once_when_a_launch_may_be_long(name, monkeypatch, tmp_path):
    monkeypatch.setattr(watchdog, "_SIDE", 32)
    monkeypatch.setattr(watchdog, "race", race := mock.Mock(wraps=watchdog.race))
    device = own_device(name)
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    device.info, device.short_work = dataclasses.replace(device.info, kind="discrete"), 10**7
    for rows in (300, 301):
        graph = hardware.graph_of(lambda x: x @ x.T, normal(rows, 300))
        device.plan(graph, "f32")
    assert (
        race.call_count == 1
        and int(cache.read_entry("checks", *os.listdir(tmp_path / "checks"))) > 0
    )


def test_cuda_gives_each_slice_its_groups_and_its_buffers():
    plan, launched = head_of_gpt2(hardware.AMPERE, 256), []
    watchdog.slice_long_launches(plan, 4 * 10**9, 2, lambda: 0)
    (kernel,), (launch,) = plan.kernels, plan.launches

    def record(node, stream):
        *buffers, first = (ctypes.c_void_p * (len(launch.slots) + 1)).from_address(node.parameters)
        assert [ctypes.c_uint64.from_address(x).value for x in buffers] == [*launch.slots]
        start = ctypes.c_int.from_address(first).value
        launched.append(range(start, start + node.grid[0]))

    driver = SimpleNamespace(launch=record, flush=lambda _: launched.append("flush"))
    card = SimpleNamespace(driver=driver, stream=0, short_work=4 * 10**9)
    functions = [SimpleNamespace(handle=SimpleNamespace(function=1))]
    program = cuda.CudaDevice.program(card, plan, functions, replayed=True)
    program.run([SimpleNamespace(handle=slot) for slot in range(max(launch.slots) + 1)])
    assert launched[1::2] == ["flush"] * 5
    assert [group for groups in launched[::2] for group in groups] == [*range(kernel.groups)]
    ptx = targets.to_ptx(nvptx.render(kernel), "sm_80")
    assert ptx.count(f"{kernel.name}_param_{len(launch.slots)}") == 2  # declared, and loaded


# Lost work.


def assert_nothing_can_be_read(device, tensor):
    with using(device):
        for _ in range(2):
            with pytest.raises(gl.GradloomError, match=LOST):
                tensor.numpy()


@pytest.mark.webgpu
def test_work_that_metal_drops_without_a_word_is_noticed(monkeypatch):
    require("webgpu")
    from gradloom.backends.webgpu import device as webgpu

    info = dataclasses.replace(current_device().info, driver="Metal")
    device = webgpu.WebGpuDevice(info, current_device().gpu.adapter)
    with using(device):
        step = gl.compile(lambda x: x + 1)
        assert step(step(np.ones(3))).tolist() == [3, 3, 3]
        with mock.patch.object(webgpu.checked, "wgpuQueueSubmitForIndex", return_value=0):
            dropped = step(np.ones(3))
        later = step(dropped)
    assert_nothing_can_be_read(device, later)
    with pytest.raises(gl.GradloomError, match="dropped work"):
        device.synchronize()


@pytest.mark.parametrize("is_unified", [True, False])
def test_a_lost_vulkan_device_whose_calls_report_success_is_noticed(is_unified):
    from gradloom.backends.vulkan.transfers import Transfers

    device = own_device("vulkan")
    if is_unified and device.info.kind == "discrete":
        pytest.skip("A discrete card has memory of its own.")
    device.transfers = Transfers(device.queue, None, is_unified=is_unified)
    with using(device):
        step = gl.compile(lambda x: x + 1)
        assert step(np.ones(3)).tolist() == [2, 2, 2]
        succeeding = dict.fromkeys(["vkQueueSubmit", "vkWaitForFences"], lambda *_: 0)
        with mock.patch.dict(device.gpu._found, succeeding):
            assert_nothing_can_be_read(device, step(np.zeros(3)))


def test_an_opencl_kernel_that_was_ended_is_noticed():
    device = own_device("opencl")
    import pyopencl

    ended = pyopencl.UserEvent(device.queue.context)
    ended.set_status(pyopencl.status_code.OUT_OF_RESOURCES)
    with using(device), mock.patch.object(pyopencl, "enqueue_nd_range_kernel", return_value=ended):
        result = gl.compile(lambda x: x + 1)(np.ones(3))
    assert_nothing_can_be_read(device, result)


_LOSING_WEBGPU = """
import gradloom as gl
from gradloom.backends.choice import current_device
from wgpu.backends.wgpu_native import lib

gl.use_device("webgpu")
device, step = current_device(), gl.compile(lambda x: x + 1)
x = step(step(gl.ones(3)))
lib.wgpuDeviceDestroy(device.gpu._internal)
for use in device.synchronize, x.numpy, lambda: step(x), lambda: gl.exp(x), device.synchronize:
    try:
        use()
    except gl.GradloomError as error:
        print("has stopped working" in str(error))
"""


def test_a_lost_webgpu_device_raises_and_does_not_abort():
    require("webgpu")
    done = subprocess.run([sys.executable, "-c", _LOSING_WEBGPU], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 5), done.stderr
