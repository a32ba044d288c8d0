"""Mixed precision on a GPU without matrix units, where only the activations are 16-bit."""

import dataclasses

import hardware
import numpy as np
import pytest
from conftest import require
from simulator import Simulator

import gradloom as gl
from gradloom.backends.choice import current_device
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F

PLAIN_GPU = dataclasses.replace(hardware.AMPERE, matrices=())


@pytest.fixture(params=["simulated", "vulkan", "webgpu", "opencl"])
def plain_gpu(request, monkeypatch):
    monkeypatch.setenv("GRADLOOM_MATRICES", "0")
    if request.param != "simulated":
        require(request.param)
    with hardware.using(Simulator() if request.param == "simulated" else current_device()):
        yield


def draw(*shape):
    """Small integers, whose products and sums are exact in any order."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("batch", "rows", "columns", "k"), [((2,), 40, 72, 88), ((), 37, 20, 44), ((), 24, 9, 35)]
)
def test_products_of_stored_activations_in_all_transposes(plain_gpu, batch, rows, columns, k):
    def products(a, b, a_flipped, b_flipped):
        a, b, a_flipped, b_flipped = (gl.round(gl.sqrt(x)) for x in (a, b, a_flipped, b_flipped))
        a_flipped, b_flipped = a_flipped.swapaxes(-1, -2), b_flipped.swapaxes(-1, -2)
        return a @ b, a_flipped @ b_flipped

    a, b = abs(draw(*batch, rows, k)), abs(draw(*batch, k, columns))
    arguments = [np.ascontiguousarray(x**2) for x in (a, b, a.mT, b.mT)]
    for product in gl.compile(products, precision="mixed")(*arguments):
        np.testing.assert_array_equal(product, a @ b)


@pytest.mark.parametrize(("channels", "stride"), [(8, 2), (64, 1)], ids=["windows", "Winograd"])
def test_convolutions_and_their_gradients(plain_gpu, channels, stride):
    def layers(images, weight):
        hidden = gl.tanh(F.conv2d(images, weight, padding=1))
        return F.conv2d(hidden, weight, stride=stride, padding=1)

    function = hardware.with_gradients(layers)
    arguments = draw(4, 8, 8, channels) / 8, draw(channels, 3, 3, channels) / (8 * channels)
    expected = hardware.results_on(hardware.HOST, function, *arguments)
    results = gl.compile(function, precision="mixed")(*arguments)
    for got, right in zip(results, expected, strict=True):
        assert 1e-4 < np.linalg.norm(got.numpy() - right) / np.linalg.norm(right) < 3 * 2.0**-9


def test_wide_convolutions_keep_winograds_method():
    arguments = np.zeros((32, 16, 16, 128), np.float32), np.zeros((128, 3, 3, 128), np.float32)
    graph = hardware.graph_of(lambda x, w: F.conv2d(F.conv2d(x, w), w), *arguments)
    names = [kernel.name for kernel in make_plan(graph, PLAIN_GPU, "bf16").kernels]
    assert any(name.startswith("transform") for name in names)


def test_a_transformer_needs_far_less_memory():
    f32, bf16 = (
        sum(make_plan(hardware.workload("gpt-10m", precision), PLAIN_GPU, precision).temporaries)
        for precision in ("f32", "bf16")
    )
    assert bf16 < 0.65 * f32
