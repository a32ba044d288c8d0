"""A norm's statistics and its gradient's sums, made in the epilogue of the convolution before."""

from unittest import mock

import hardware
import numpy as np
import pytest
from conftest import require
from oracle import normal
from simulator import Simulator

import gradloom as gl
from gradloom.backends.choice import current_device
from gradloom.compiler.passes import statistics
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F
from gradloom.schedules.nvidia import matmul, tiling

TILINGS = [*tiling.HOPPER_TILINGS, *tiling.WARP_SPECIALISED_TILINGS, tiling.SHALLOW_TILING]


@pytest.fixture(autouse=True)
def small_tensors_fuse_too(monkeypatch):
    monkeypatch.setattr(statistics, "_FEWEST_TERMS", 0)


def summaries(groups, has_sums):
    """A convolution's result, its mean and variance, and two more sums over each image."""

    def function(x, weights, other):
        y = F.conv2d(x, weights, padding=weights.shape[1] // 2, groups=groups)
        # The second product keeps `y` from being a result, which would stay float32.
        kept = y @ gl.tensor(np.eye(y.shape[-1], dtype=np.float32))
        sums = [y.sum((1, 2)), (y * other).sum((1, 2))] if has_sums else []
        return [kept, y.var((0, 1, 2)), *sums]

    return function


def check(device, precision, shape, outputs, size, groups, has_sums=True):
    """The mean is many times the spread. Each statistic must be that of the result as stored."""
    x = 1 + normal(*shape) / 16
    weights = (1 + normal(outputs, size, size, shape[-1] // groups) / 2) / 8
    arrays = x, weights, normal(*shape[:-1], outputs)
    graph = hardware.graph_of(summaries(groups, has_sums), *arrays, precision=precision)
    kernels = make_plan(graph, device.capabilities, precision).kernels
    names = [own.routine.name for kernel in kernels for own in kernel.subkernels]
    assert not any(name.startswith(("columns", "moments")) for name in names), names
    with hardware.using(device):
        results = gl.compile(summaries(groups, has_sums), precision=precision)(*arrays)
    y, variance, *sums = (result.numpy().astype(np.float64) for result in results)
    np.testing.assert_allclose(variance, y.var((0, 1, 2)), rtol=2e-5)
    if has_sums:
        np.testing.assert_allclose(sums[0], y.sum((1, 2)), rtol=2e-6, atol=1e-4)
        np.testing.assert_allclose(sums[1], (y * arrays[2]).sum((1, 2)), atol=1e-3)


@pytest.mark.parametrize("chosen", TILINGS, ids=lambda x: "x".join(map(str, x[:2])))
@pytest.mark.parametrize("where", ["simulated", "cuda"])
def test_on_tensor_cores(where, chosen):
    """The last tile overhangs both the rows and the columns. Warp specialisation makes no sums."""
    if where == "cuda":
        require("cuda")
    device = Simulator(True) if where == "simulated" else current_device()
    if not tiling.has_wgmma(device.capabilities) and chosen.uses_wgmma:
        pytest.skip("this card has no wgmma")
    offered = []

    def only_chosen(*_, may_specialise):
        offered.append(chosen if may_specialise or not chosen.is_warp_specialised else TILINGS[0])
        return offered[-1:]

    with mock.patch.object(matmul, "ranked_tilings", only_chosen):
        check(device, "bf16", (1, 20, 16, 64), 72, 1, 1, not chosen.is_warp_specialised)
    assert chosen in offered


@pytest.mark.parametrize("name", ["simulated", "vulkan", "cuda"])
def test_in_a_depthwise_convolution(name):
    if name != "simulated":
        require(name)
    device = Simulator(True) if name == "simulated" else current_device()
    check(device, "bf16" if "bf16" in device.precisions else "f16", (2, 16, 16, 20), 20, 3, 20)
