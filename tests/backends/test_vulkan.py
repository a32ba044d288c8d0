"""The Vulkan runtime: optional features, memory, transfers, replays, barriers and failures."""

import copy
import dataclasses
import gc
import itertools
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import hardware
import ml_dtypes
import numpy as np
import pytest
from conftest import require
from hardware import assert_matches_reference, results_on, using, with_gradients
from oracle import assert_close, integers, normal

import gradloom as gl
from gradloom.backends.choice import current_device
from gradloom.backends.opening import open_device
from gradloom.backends.vulkan import adapters, dispatches, transfers
from gradloom.backends.vulkan.device import VulkanDevice
from gradloom.backends.vulkan.loader import DEVICE_LOST
from gradloom.backends.vulkan.queue import Queue
from gradloom.compiler.pipeline import make_plan
from gradloom.errors import DeviceError
from gradloom.nn import functional as F

MEBIBYTE = 2**20


@pytest.fixture
def vulkan():
    """A device of the test's own, which it may change or break."""
    require("vulkan")
    return open_device(current_device().info.name)


def calls_of(device, function):
    """A context that counts the calls of one of Vulkan's functions, which has been used before."""
    return mock.patch.dict(
        device.gpu._found, {function: mock.Mock(wraps=device.gpu._found[function])}
    )


def without(device, **features):
    adapter = copy.copy(device.gpu.adapter)
    adapter.features = dataclasses.replace(adapter.features, **features)
    return VulkanDevice(device.info, adapter)


# Optional features.


@pytest.fixture
def bare(monkeypatch):
    require("vulkan")
    monkeypatch.setenv("GRADLOOM_LEAST_LIMITS", "1")
    return open_device(current_device().info.name)


def test_bare_vulkan_needs_no_extension_and_no_capability(bare, monkeypatch, tmp_path):
    def function(x, w, mask):
        return gl.where(mask, F.softmax(x @ w, -1), np.inf).min(0)

    monkeypatch.setenv("GRADLOOM_KERNELS", str(tmp_path))
    arrays = normal(37, 70), normal(70, 131, seed=1) / 8, normal(37, 131, seed=2) < 1
    assert_matches_reference(bare, with_gradients(function), *arrays)
    assert (bare.gpu.adapter.extensions, bare.gpu.adapter.enabled) == ([], [])
    lines = {line for path in tmp_path.iterdir() for line in path.read_text().splitlines()}
    assert {x for x in lines if x.startswith(("OpCap", "OpExtension"))} == {"OpCapability Shader"}


def test_bare_vulkan_keeps_nan_and_infinities(bare):
    x = np.array([np.nan, np.inf, -np.inf, 0, 2], np.float32)

    def function(x):
        return [x * 0, gl.isnan(x), gl.maximum(x, -np.inf), 1 / x, gl.tanh(x)]

    with np.errstate(all="ignore"):
        expected = [x * 0, np.isnan(x), x, 1 / x, np.tanh(x)]
    for got, wanted in zip(results_on(bare, function, x), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("has_narrow_storage", [True, False])
@pytest.mark.parametrize("width", [8, 7], ids=["vectors", "scalars"])
def test_narrow_elements_with_and_without_narrow_storage(vulkan, has_narrow_storage, width):
    lacking = {"has_8_bit_storage": False, "has_16_bit_storage": False, "rounds_float16": False}
    device = vulkan if has_narrow_storage else without(vulkan, **lacking)
    numbers = integers(-100, 100, 33, width)
    types_ = [np.int8, np.uint8, np.bool_, np.float16, ml_dtypes.bfloat16]
    arrays = [numbers.astype(dtype) for dtype in types_]
    tensors = [gl.tensor(array, array.dtype) for array in arrays]
    results = results_on(device, lambda *xs: [x[::-1] for x in xs], *tensors)
    for got, array in zip(results, arrays, strict=True):
        assert got.dtype == array.dtype and np.array_equal(got, array[::-1])


def test_float16_rounds_to_even_and_keeps_subnormal_and_special_values(vulkan):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    floats = halves.astype(np.float32)
    with np.errstate(all="ignore"):
        ties = (floats + np.roll(floats, 1)) / 2
        near = np.stack(
            [ties, *(np.nextafter(ties, side * np.float32(np.inf)) for side in (1, -1))]
        )
        near[:, 0] = 65519, 65520, -1e30
        near[np.abs(near) < 1e-37] = 0  # a subnormal float32 may be flushed
        expected = near.astype(np.float16)

    def convert(halves, near):
        rounded = near.astype(np.float16)
        return [
            halves.astype(np.float32),
            rounded,
            (near * 1).astype(np.float16).astype(np.float32),
        ]

    widened, stored, fused = results_on(vulkan, convert, gl.tensor(halves, np.float16), near)
    np.testing.assert_array_equal(widened, floats)
    np.testing.assert_array_equal(stored, expected)
    np.testing.assert_array_equal(fused, expected.astype(np.float32))


def test_the_driver_neither_regroups_nor_contracts(vulkan):
    x, large = normal(1000), np.float32(2**20)
    rounded, residue = results_on(
        vulkan, lambda x, square: [x + large - large, x * x - square], x, x * x
    )
    assert np.array_equal(rounded, x + large - large) and not residue.any()


def test_a_card_under_two_drivers_is_listed_once():
    def listing(card, driver, kind="discrete"):
        return types.SimpleNamespace(card=card, driver=types.SimpleNamespace(id=driver), kind=kind)

    lavapipe, amdvlk, radv = listing(b"c", 13, "software"), listing(b"a", 2), listing(b"a", 3)
    twin, lone_amdvlk = listing(b"b", 3), listing(b"d", 2, "integrated")
    found = adapters.one_for_each_card([lavapipe, lone_amdvlk, amdvlk, radv, twin, radv])
    assert found == [radv, twin, lone_amdvlk, lavapipe]


# Memory and transfers.


def test_small_blocks_share_an_allocation_that_goes_with_the_last_of_them(vulkan):
    allocator, random = vulkan.allocator, np.random.default_rng(0)
    before, regions = set(allocator._chunks), []
    for _ in range(2000):
        if regions and random.random() < 0.4:
            allocator.release(regions.pop(random.integers(len(regions))))
        else:
            regions.append(allocator.allocate(256 * int(random.integers(1, 4000))))
    spans = sorted((x.chunk.buffer, x.start, x.start + x.size) for x in regions)
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))
    assert len(before) < len(allocator._chunks) < 10 < len(regions)
    for region in regions:
        allocator.release(region)
    assert set(allocator._chunks) <= before


def test_more_than_the_heap_holds_is_refused(vulkan):
    assert vulkan.allocate(2**45) is None
    assert 0 < vulkan.free_memory() < 2**45


def test_without_a_budget_free_memory_counts_down_from_the_heap(bare):
    before = bare.spare_memory()
    region = bare.allocate(20 * MEBIBYTE)
    assert before - bare.spare_memory() == 20 * MEBIBYTE
    bare.release(region)
    assert bare.spare_memory() == before


@pytest.mark.parametrize("route", ["its own", "staged", "second queue"])
def test_uploads_beside_steps_never_reach_a_step_too_early(vulkan, route):
    """Each batch reuses the block of the one before, and the staging ring turns several times."""
    if route != "its own":
        side = Queue(vulkan.gpu, vulkan.gpu.families[-1]) if route == "second queue" else None
        vulkan.transfers = transfers.Transfers(vulkan.queue, side, is_unified=False)
    sizes = [3, 300_001, 2 * MEBIBYTE + 5] * 6
    batches = [integers(0, 1000, size, seed=seed) for seed, size in enumerate(sizes)]
    with using(vulkan):
        step = gl.compile(lambda x: x + 1)
        results = [step(batch) for batch in batches]
        assert all(np.array_equal(x.numpy(), y + 1) for x, y in zip(results, batches, strict=True))


def test_unified_memory_is_reached_without_staging(vulkan):
    if vulkan.info.kind == "discrete":
        pytest.skip("A discrete card has memory of its own.")
    x = normal(1000)
    vulkan.transfers = transfers.Transfers(vulkan.queue, None, is_unified=True)
    with mock.patch.object(vulkan.transfers, "_record_copy", side_effect=AssertionError("staged")):
        assert np.array_equal(results_on(vulkan, lambda x: [-x], x)[0], -x)


def test_a_device_that_is_dropped_destroys_everything():
    require("vulkan")
    device = open_device(current_device().info.name)
    results_on(device, lambda x: [x + 1], normal(3))
    gpu = device.gpu
    del device
    gc.collect()
    assert not gpu._alive


# Replays, barriers and submissions.


def test_a_step_is_recorded_once_for_each_set_of_blocks(vulkan):
    with using(vulkan), gl.no_grad():  # or each result's history would keep the one before
        step, x = gl.compile(lambda x: gl.tanh(x @ x) / 2), gl.tensor(normal(8, 8))
        for _ in range(4):
            x = step(x)
        with calls_of(vulkan, "vkBeginCommandBuffer") as functions:
            for _ in range(200):
                x = step(x)
            assert not functions["vkBeginCommandBuffer"].called


def test_kept_results_are_right_and_recordings_are_recycled(vulkan):
    with using(vulkan):
        count = gl.nn.Buffer(gl.zeros(()))

        @gl.compile
        def step():
            count.assign(count + 1)
            return count * 2

        kept = [step() for _ in range(300)]
        with calls_of(vulkan, "vkAllocateCommandBuffers") as functions:
            kept += [step() for _ in range(300)]
            assert functions["vkAllocateCommandBuffers"].call_count < 10
        assert [x.item() for x in kept] == list(range(2, 1202, 2))


def test_barriers_part_the_launches_that_share_memory_and_no_others():
    plan = make_plan(hardware.workload("cnn"), hardware.SMALLEST_WEBGPU)

    def conflict(a, b):
        def written(launch):
            pairs = zip(launch.slots, plan.kernels[launch.kernel].parameters, strict=True)
            return {slot for slot, parameter in pairs if parameter.is_written}

        return bool(written(a) & {*b.slots} or written(b) & {*a.slots})

    levels = dispatches.levels(plan)
    level_of = {id(launch): number for number, level in enumerate(levels) for launch in level}
    assert len(levels) < len(level_of) == len(plan.launches)
    for number, later in enumerate(plan.launches):
        awaited = [level_of[id(x)] for x in plan.launches[:number] if conflict(x, later)]
        assert level_of[id(later)] == max(awaited, default=-1) + 1


def test_a_queue_without_timestamps_is_timed_by_the_host(vulkan, monkeypatch):
    monkeypatch.setattr(vulkan.gpu.adapter.families[vulkan.gpu.families[0]], "timestamp_bits", 0)
    x = normal(9, 9)
    with gl.profile() as report:
        (got,) = results_on(vulkan, lambda x: [x @ x @ x], x)
    assert_close(got, x @ x @ x, 1e-5)
    assert report.seconds > 0


# The cache, and failures.


def test_the_driver_gets_its_pipelines_back_from_the_disk(vulkan, monkeypatch, tmp_path):
    def cache_sizes():
        device = VulkanDevice(vulkan.info, vulkan.gpu.adapter)
        with mock.patch.object(device.gpu, "create", wraps=device.gpu.create) as create:
            assert results_on(device, lambda x: [x + 41], np.ones(1))[0] == 42
        return [x.args[1].size for x in create.mock_calls if x.args[0] == "PipelineCache"]

    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    assert cache_sizes() == [0]
    assert cache_sizes()[0] >= 32  # the size of a cache's header
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache_sizes() == [0]


@pytest.mark.parametrize("call", ["vkQueueSubmit", "vkWaitForFences", "vkCreateComputePipelines"])
def test_a_lost_device_is_a_clear_error_every_time(vulkan, call):
    losing = mock.patch.dict(vulkan.gpu._found, {call: lambda *_: DEVICE_LOST})
    message = f"vulkan:0 has stopped working.*checkpoint.*{call} returned VK_ERROR_DEVICE_LOST"
    for _ in range(2):
        with losing, pytest.raises(DeviceError, match=message):
            results_on(vulkan, lambda x: [x + 1], normal(3))


def test_a_kernel_that_the_driver_refuses_is_named(vulkan):
    with (
        mock.patch.dict(vulkan.gpu._found, vkCreateComputePipelines=lambda *_: -13),
        pytest.raises(DeviceError, match=r"could not compile the kernel map_3.*VK_ERROR_UNKNOWN"),
    ):
        results_on(vulkan, lambda x: [x + 1], normal(3))


def test_without_a_driver_the_error_says_what_to_install(tmp_path):
    nothing = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    command = [sys.executable, "-c", "import gradloom; gradloom.use_device('vulkan')"]
    finished = subprocess.run(command, env=os.environ | nothing, capture_output=True, text=True)
    assert "DeviceError" in finished.stderr and "mesa-vulkan-drivers" in finished.stderr


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_amds_compiler_spills_nothing_for_rdna2(precision):
    require("vulkan")
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("radeon_icd*.json"))
    if not drivers and "CI" not in os.environ:
        pytest.skip("It needs RADV, from mesa-vulkan-drivers.")
    arguments = ["mlp,cnn,gpt-10m", "--amd", "navi21", "--precision", precision]
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.registers", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"VK_DRIVER_FILES": os.pathsep.join(map(str, drivers))},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert finished.stdout.count(f"in {precision}: 0 of") == 3
