"""Groups, strides and sums over windows: compiled against the reference, and that by adjoints."""

import dataclasses

import hardware
import numpy as np
import pytest
from oracle import assert_close, normal

import gradloom as gl
from gradloom.compiler.pipeline import make_plan
from gradloom.graph.attributes import Window
from gradloom.tensors.ops.products import convolve, convolve_transposed, sum_pool


def window(size, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    return Window(size, stride, padding, dilation)


# (window, channels in, channels out, groups)
CONVOLUTIONS = {
    "stride 2": (window((3, 3), (2, 2), ((1, 1), (1, 1))), 4, 5, 1),
    "even window": (window((4, 2), (2, 3), ((1, 2), (0, 1))), 3, 2, 1),
    "stride past the window": (window((1, 2), (2, 4), ((0, 0), (3, 3))), 3, 4, 1),
    "stride and dilation": (window((2, 3), (2, 1), ((1, 0), (2, 2)), (3, 2)), 2, 3, 1),
    "groups": (window((3, 2), (2, 1), ((1, 1), (0, 1))), 6, 9, 3),
    "depthwise": (window((3, 3), (1, 2), ((1, 1), (1, 1))), 5, 5, 5),
    "depthwise, doubled": (window((2, 2)), 3, 6, 3),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_and_its_gradients(name):
    sliding, inputs, outputs, groups = CONVOLUTIONS[name]
    arrays = normal(2, 9, 8, inputs), normal(outputs, *sliding.size, inputs // groups)
    function = hardware.with_gradients(lambda x, weights: convolve(x, weights, sliding) / 4)
    hardware.assert_matches_reference(hardware.cpu(), function, *arrays)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_the_transposed_convolution_is_the_adjoint(name):
    sliding, inputs, outputs, groups = CONVOLUTIONS[name]
    gl.use_device("reference")
    x, weights = normal(2, 9, 8, inputs), normal(outputs, *sliding.size, inputs // groups)
    forward = convolve(gl.tensor(x), gl.tensor(weights), sliding)
    y = normal(*forward.shape)
    swapped = np.concatenate([own.swapaxes(0, -1) for own in np.split(weights, groups)])
    back = convolve_transposed(gl.tensor(y), gl.tensor(swapped), sliding, (9, 8))
    assert_close((back * x).sum().numpy(), (forward * y).sum().numpy(), 1e-4)


@pytest.mark.parametrize(
    "sliding",
    [window((2, 3), (2, 3), ((1, 0), (0, 0))), window((3, 3), (2, 1), ((1, 1), (1, 1)), (1, 2))],
)
def test_a_sum_over_windows_is_a_convolution_by_ones(sliding):
    x, ones = normal(2, 8, 7, 3), gl.ones((3, *sliding.size, 1))
    by_ones = hardware.with_gradients(lambda x: convolve(x, ones, sliding))
    pooled = hardware.with_gradients(lambda x: sum_pool(x, sliding))
    expected = hardware.results_on(hardware.HOST, by_ones, x)
    for device in hardware.HOST, hardware.cpu():
        for got, wanted in zip(hardware.results_on(device, pooled, x), expected, strict=True):
            assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize(
    ("lanes", "registers", "inputs", "outputs"),
    [(8, 16, 32, 64), (16, 32, 37, 75), (4, 32, 51, 34)],
)
def test_winograd_in_one_kernel(lanes, registers, inputs, outputs):
    """With tiles that overhang the images, and a last block and a last part that are short."""
    device = hardware.cpu(lanes=lanes, vector_registers=registers, poisons=True)
    sliding = window((3, 3), padding=((1, 1), (2, 0)))
    arrays = normal(9, 19, 12, inputs), normal(outputs, 3, 3, inputs) / 20, normal(outputs)
    function = hardware.with_gradients(lambda x, weights, b: convolve(x, weights, sliding) + b)
    plan = make_plan(hardware.graph_of(function, *arrays), device.capabilities)
    assert sum(kernel.name.startswith("winograd") for kernel in plan.kernels) == 3
    expected = hardware.results_on(hardware.HOST, function, *arrays)
    for got, wanted in zip(hardware.results_on(device, function, *arrays), expected, strict=True):
        assert np.linalg.norm(got - wanted) < 3e-6 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("lanes", "inputs", "outputs"), [(16, 65, 252), (16, 128, 128), (4, 256, 64)]
)
def test_winograd_keeps_within_a_threads_scratch(lanes, inputs, outputs):
    cpu = dataclasses.replace(hardware.AVX2, lanes=lanes, vector_registers=32)
    function = hardware.with_gradients(lambda x, weights: convolve(x, weights, window((3, 3))))
    graph = hardware.graph_of(function, normal(64, 10, 10, inputs), normal(outputs, 3, 3, inputs))
    for kernel in make_plan(graph, cpu).kernels:
        assert 4 * sum(size + 16 for size in kernel.array_sizes().values()) <= cpu.group_memory


def test_winograd(device):
    """Wide enough to be taken, with tiles that overhang the images and a ragged last vector."""
    sliding = window((3, 3), padding=((1, 3), (4, 0)))
    arrays = normal(9, 15, 14, 132), normal(136, 3, 3, 132) / 40, normal(136)
    function = hardware.with_gradients(lambda x, weights, b: convolve(x, weights, sliding) + b)
    plan = make_plan(hardware.graph_of(function, *arrays), hardware.AVX2)
    assert sum(kernel.name.startswith("transform") for kernel in plan.kernels) >= 7
    expected = hardware.results_on(hardware.HOST, function, *arrays)
    for got, wanted in zip(gl.compile(function)(*arrays), expected, strict=True):
        # The bound that docs/precision.md states.
        assert np.linalg.norm(got.numpy() - wanted) < 3e-6 * np.linalg.norm(wanted)
