"""Tiles for GPUs with less shared memory or fewer registers than the cost models' own."""

import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import hardware
import numpy as np
import pytest
from conftest import require
from hardware import assert_matches_reference, graph_of, with_gradients
from matrix_simulator import MatrixSimulator
from oracle import assert_close, normal
from simulator import Simulator

import gradloom as gl
from gradloom.backends import compiled, vendors
from gradloom.backends.cuda import targets
from gradloom.backends.opening import open_device
from gradloom.compiler.pipeline import make_plan
from gradloom.kernel.capabilities import Capabilities
from gradloom.nn import functional as F
from gradloom.render import nvptx

KIB = 1024
# From the CUDA programming guide: the target, the shared memory of a group at most and of an SM,
# and what the driver takes for each group.
CARDS = {
    "sm_50": ("sm_50", 48 * KIB, 64 * KIB, 0),
    "sm_75": ("sm_75", 64 * KIB, 64 * KIB, 0),
    "sm_86": ("sm_80", 99 * KIB, 100 * KIB, KIB),
}


def large_product_and_attention(precision):
    def function(x, heads):
        return [x @ x.T, F.scaled_dot_product_attention(heads, heads, heads)]

    arrays = np.zeros((4096, 1024), np.float32), np.zeros((1, 8, 1024, 64), np.float32)
    return graph_of(function, *arrays, precision=precision)


@pytest.mark.parametrize(
    ("card", "precision"), [("sm_50", "f32"), ("sm_75", "f32"), ("sm_75", "f16"), ("sm_86", "bf16")]
)
def test_the_groups_that_a_kernel_counts_on_fit_one_multiprocessor(card, precision):
    target, most, of_an_sm, reserved = CARDS[card]
    capabilities = targets.capabilities_for(target, 28, most, of_an_sm)
    kernels = make_plan(large_product_and_attention(precision), capabilities, precision).kernels
    bounded = {x.name: (x, n) for x in kernels if (n := x.subkernels[0].routine.blocks_per_sm)}
    assert {name.partition("_")[0] for name in bounded} == {"matmul", "attention"}
    for name, (kernel, groups) in bounded.items():
        assert groups * (nvptx.shared_bytes(kernel) + reserved) <= of_an_sm, name


def test_the_drivers_own_share_of_shared_memory_counts():
    a100 = targets.capabilities_for("sm_80", 108, 163 * KIB, 164 * KIB)
    rtx_3060 = targets.capabilities_for("sm_80", 28, 99 * KIB, 100 * KIB)
    assert a100.resident_groups(2, 64 * KIB) == 2 and rtx_3060.resident_groups(2, 98_304) == 1
    assert rtx_3060.resident_groups(2, 49 * KIB) == 2 and rtx_3060.resident_groups(2, 50 * KIB) == 1


@pytest.mark.parametrize(
    ("reported", "name", "registers", "groups"),
    [
        (0x10DE, "NVIDIA H200", 256, 4),
        (0x1002, "AMD Radeon RX 6600 (RADV NAVI23)", 256, 2),
        (0, "AMD Radeon Pro 5500M", 256, 2),
        (0x8086, "Intel(R) Xe Graphics (TGL GT2)", 128, 2),
        (0, "Apple M2", 128, 2),
    ],
)
def test_each_maker_has_its_own_figures(reported, name, registers, groups):
    plain = Capabilities(has_workgroups=True, processors=16)
    own = vendors.with_vendors_figures(plain, vendors.vendor_of(reported, name))
    assert (own.thread_registers, own.resident_groups(4, 32 * KIB)) == (registers, groups)


def with_few_registers():
    require("vulkan")
    return hardware.limited(open_device("vulkan:0"), thread_registers=128)


@pytest.mark.vulkan
@pytest.mark.parametrize("size", [20, pytest.param(72, marks=pytest.mark.long)])
def test_attention_with_few_registers(size):
    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    arrays = [normal(1, 1, 522, size, seed=seed) for seed in range(3)]
    assert_matches_reference(with_few_registers(), with_gradients(attend), *arrays)


@pytest.mark.vulkan
def test_transforms_norms_and_ragged_products_with_few_registers():
    def function(images, filters, rows, gain, weights):
        normed = F.layer_norm(rows, (96,), gain)
        gradients = gl.grad(gl.sin(normed).sum(), [rows, gain])
        return [F.conv2d(images, filters / 24, padding=1), *gradients, normed @ weights]

    device = hardware.limited(with_few_registers(), processors=1)
    arrays = (
        normal(8, 16, 16, 64),
        normal(64, 3, 3, 64),
        normal(520, 96),
        normal(96),
        normal(96, 61),
    )
    plan = make_plan(graph_of(function, *arrays), device.capabilities, "f32")
    assert "transform" in str(plan)
    assert_matches_reference(device, function, *arrays, tolerance=1e-4)


def gpu_for(family):
    if family == "vulkan":
        require("vulkan")
        return hardware.limited(open_device("vulkan:0"), processors=1)
    if family == "cooperative":
        return MatrixSimulator((16, 16, 16), 32, processors=1)
    device = Simulator()
    device.capabilities = targets.capabilities_for("sm_80", 1, 99 * KIB, 100 * KIB)
    return device


@pytest.mark.parametrize(
    ("family", "precision"), [("vulkan", "f32"), ("cooperative", "f16"), ("sm_86", "bf16")]
)
def test_equivalent_tiles_give_the_same_bits(family, precision, monkeypatch):
    monkeypatch.setenv("GRADLOOM_MATRICES", "1")
    device, a, b = gpu_for(family), normal(128, 200), normal(200, 128, seed=1)
    a[0], b[:, 0] = -1e-30, 1e-30  # their products round to -0
    results, counts = [], []

    def choose(tuner, write, cost):
        equivalents = write(0)[0].equivalents
        counts.append(len(equivalents))
        return write(equivalents[min(len(results), len(equivalents) - 1)])

    with hardware.using(device), mock.patch.object(compiled.Tuner, "choose", choose):
        device._trusted_operands.update(gl.dtypes.HALVES)
        while not results or len(results) < max(counts):
            results.append(gl.compile(lambda a, b: a @ b, precision=precision)(a, b).numpy())
    assert len(results) >= 3 and len({x.tobytes() for x in results}) == 1
    assert_close(results[0], a.astype(np.float64) @ b, 1e-5 if precision == "f32" else 1e-2)


@pytest.mark.long
def test_intels_compiler_spills_nothing_for_tiger_lake():
    if not shutil.which("ocloc"):
        pytest.skip("It needs ocloc, from intel-opencl-icd.")
    arguments = ["gpt-124m", "--layers", "1", "--intel", "tgllp"]
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.registers", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "in f32: 0 of" in finished.stdout
