"""The debug mode, the two test modes, the cache's limits, and devices that fail."""

import multiprocessing
import os
import subprocess
import sys

import hardware
import numpy as np
import pytest
from conftest import require
from oracle import assert_close, integers, normal

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends import cache
from gradloom.backends.choice import current_device
from gradloom.backends.opening import open_device
from gradloom.nn import functional as F
from gradloom.schedules import cpu as cpu_schedules

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="It needs owners and modes.")


@pytest.fixture
def finding_nan(monkeypatch):
    monkeypatch.setenv("GRADLOOM_FIND_NAN", "1")


def test_the_debug_mode_names_the_first_operation(device, finding_nan):
    @gl.compile
    def spoilt(x):
        return gl.exp(gl.log(x - 2)).sum()

    message = r"log, called at .*reliability.py:\d+ in .*spoilt, made NaN from .* -1 and 1"
    with pytest.raises(gl.GradloomError, match=message):
        spoilt(np.array([1.0, 3.0]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: gl.exp(x + 100), "exp, .* made an infinity from values between 100 and 104"),
        (lambda x: gl.grad(gl.sqrt(x).sum(), [x]), "the gradient of sqrt, .* made an infinity"),
        (lambda x: F.linear(x, np.full((1, 2), np.nan)), "linear, .* was given NaN"),
    ],
)
def test_what_the_debug_mode_tells_apart(finding_nan, function, message):
    gl.use_device("reference")
    with pytest.raises(gl.GradloomError, match=message):
        function(gl.tensor([0.0, 4.0]))


def training_losses(steps=2):
    """Most kinds of kernel, with masks of minus infinity among them."""
    gl.seed(0)
    gpt, convolution = gl.models.GPT(11, 6, 1, 2, 8), nn.Conv2d(1, 3, 3, stride=2, padding=1)
    optimizer = optim.AdamW([*gpt.parameters(), *convolution.parameters()], 0.01, max_grad_norm=1)

    @gl.compile
    def step(tokens):
        logits = gpt(tokens)
        pooled = F.max_pool2d(convolution(logits[..., None]), 2)
        total, _ = gl.scan(lambda total, row: (gl.tanh(total + row), None), pooled[0], pooled)
        optimizer.minimize(loss := F.cross_entropy(logits, tokens) + total.mean())
        return loss

    return np.array([step(integers(0, 11, 3, 6)).item() for _ in range(steps)])


def test_the_debug_mode_lets_a_healthy_model_train(monkeypatch):
    gl.use_device("reference")
    expected = training_losses()
    monkeypatch.setenv("GRADLOOM_FIND_NAN", "1")
    assert_close(training_losses(), expected, 1e-6)


@pytest.mark.parametrize("name", ["cpu", "vulkan", "webgpu"])
def test_training_with_poisoned_memory_and_the_least_limits(name, monkeypatch):
    require(name)
    with hardware.using(hardware.HOST):
        expected = training_losses()
    monkeypatch.setenv("GRADLOOM_POISON", "1")
    monkeypatch.setenv("GRADLOOM_LEAST_LIMITS", "1")
    with hardware.using(open_device(current_device().info.name)):
        assert_close(training_losses(), expected, 1e-5)
        if name == "webgpu":
            limits = current_device().gpu.limits
            assert limits["max-storage-buffers-per-shader-stage"] == 8
            assert limits["max-compute-workgroup-storage-size"] == 16384


def test_poison_shows_a_kernel_that_skips_a_row(monkeypatch):
    def skipping(builder, problem):
        cpu_schedules.maps.schedule_map(builder, problem._replace(rows=max(problem.rows - 1, 1)))

    monkeypatch.setenv("GRADLOOM_POISON", "1")
    family = cpu_schedules.FAMILY._replace(map=skipping)
    monkeypatch.setattr("gradloom.compiler.lowering.lower.family_for", lambda _: family)
    (result,) = hardware.results_on(hardware.cpu(), lambda x: [x.T + 1], normal(4, 3))
    assert np.isnan(result).tolist() == [[False] * 4, [False] * 4, [True] * 4]


@pytest.mark.parametrize("name", ["cuda", "opencl", "webgpu"])
@pytest.mark.parametrize("call", ["read", "enter"])
def test_a_lost_device_is_a_clear_error(name, call, monkeypatch):
    require(name)
    device, double = current_device(), gl.compile(lambda x: 2 * x)

    def fail(*arguments):
        raise device.driver_errors[0]("it fell off the bus")

    x = double(np.ones(3))
    monkeypatch.setattr(device, call, fail)
    with pytest.raises(gl.GradloomError, match=f"{name}:0 has stopped working.*fell off the bus"):
        double(x).numpy()


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_cache_keeps_what_was_used_last(own_cache, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 35_000)
    monkeypatch.setattr(cache, "_BYTES_BETWEEN_TRIMS", 1)
    for age, key in enumerate("abc"):
        cache.write_entry("kernels", key, bytes(10_000))
        os.utime(own_cache / "kernels" / key, (age, age))
    assert cache.read_entry("kernels", "a") == bytes(10_000)
    cache.write_entry("kernels", "d", bytes(10_000))
    assert sorted(os.listdir(own_cache / "kernels")) == ["a", "c", "d"]


@posix_only
def test_a_cache_that_others_can_write_is_not_read(own_cache):
    cache.write_entry("kernels", "key", b"code")
    assert (own_cache / "kernels").stat().st_mode & 0o777 == 0o700
    assert cache.read_entry("kernels", "key") == b"code"
    (own_cache / "kernels").chmod(0o777)
    assert cache.read_entry("kernels", "key") is None


def test_two_processes_fill_one_cache(own_cache):
    code = "import gradloom as gl; print(sum((gl.arange(n) * 2).sum().item() for n in range(9)))"
    variables = os.environ | {"GRADLOOM_DEVICE": "cpu"}
    both = [
        subprocess.Popen([sys.executable, "-c", code], env=variables, stdout=subprocess.PIPE)
        for _ in range(2)
    ]
    assert [int(process.communicate()[0]) for process in both] == [168, 168]
    names = os.listdir(own_cache / "kernels")
    assert names and all(cache.read_entry("kernels", name) for name in names)


def test_opencl_binaries_are_kept_for_a_driver_without_a_cache(own_cache, monkeypatch):
    require("opencl")
    monkeypatch.setattr("gradloom.backends.opencl.device.has_src_build_cache", lambda _: False)
    for _ in range(2):
        device = open_device(current_device().info.name)
        assert hardware.results_on(device, lambda x: [x + 41], np.ones(1))[0] == 42
    assert os.listdir(own_cache / "kernels")


def _doubled_on(name, x):
    gl.use_device(name)
    return x * 2


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_tensors_go_to_a_spawned_process_and_back(device):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(_doubled_on, (device, gl.arange(3) + 1)).tolist() == [2, 4, 6]
