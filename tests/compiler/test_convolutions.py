"""The ways to compute a convolution: direct, by phases, kn2row, and with folded columns."""

import hardware
import numpy as np
import pytest
from oracle import assert_close, normal
from simulator import Simulator

import gradloom as gl
from gradloom.compiler.pipeline import make_plan
from gradloom.graph.attributes import Window
from gradloom.nn import functional as F
from gradloom.tensors.ops.products import convolve


def with_bias(window):
    return hardware.with_gradients(lambda x, weights, b: convolve(x, weights, window) / 2 + b)


def arrays_for(window, batch, extent, groups, inputs, outputs):
    weights = normal(groups * outputs, *window.size, inputs)
    scale = weights[0].size ** -0.5
    return normal(batch, *extent, groups * inputs), weights * scale, normal(groups * outputs)


def check(function, *arrays):
    expected = hardware.results_on(hardware.HOST, function, *arrays)
    for got, wanted in zip(gl.compile(function)(*arrays), expected, strict=True):
        assert np.linalg.norm(got.numpy() - wanted) <= 1e-5 * np.linalg.norm(wanted)


def random_case(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    def pair(*options):
        return pick(*options), pick(*options)

    padding = pair(0, 1, 3), pair(0, 1, 2)
    window = Window(pair(1, 2, 3, 3, 5, 7), pair(1, 1, 2, 2, 3), padding, pair(1, 1, 1, 2))
    channels = pick(
        (pick(3, 8, 20, 32, 48), 1, 1),
        (pick(2, 3, 8), *[pick(2, 4, 8)] * 2),
        (pick(2, 5), *pair(1, 2, 3, 4, 8, 16)),
        (1, *pair(1, 3, 16, 40)),
    )
    extent = [span + pick(0, 4, 11, 23) for span in window.span]
    return with_bias(window), *arrays_for(window, pick(1, 2, 3), extent, *channels)


@pytest.mark.parametrize("seed", range(5))
def test_random_convolutions_on_a_cpu(seed):
    hardware.assert_matches_reference(
        hardware.cpu(poisons=True), *random_case(seed), tolerance=1e-4
    )


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 160))
def test_random_convolutions(device, seed):
    check(*random_case(seed))


def test_a_strided_depthwise_convolution(device):
    """With tiles that overhang the image, and a last vector of channels that is short."""
    window = Window((3, 3), (2, 1), ((1, 0), (1, 1)), (1, 1))
    check(with_bias(window), *arrays_for(window, 2, (9, 11), 20, 1, 1))


@pytest.mark.parametrize(("size", "groups", "width"), [(3, 64, 1), (5, 24, 1), (3, 3, 4)])
def test_small_groups_in_a_real_gpus_tiles(size, groups, width):
    """Software GPUs take the smallest tiles, so the others are simulated."""
    window = Window((size, size), (1, 1), ((1, 1), (2, 1)), (1, 1))
    arrays = arrays_for(window, 3, (12, 15), groups, width, width)
    hardware.assert_matches_reference(Simulator(), with_bias(window), *arrays, tolerance=1e-4)


@pytest.mark.parametrize(("groups", "width"), [(32, 1), (8, 4)])
def test_small_groups_take_three_direct_kernels(groups, width):
    window = Window((3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
    arrays = arrays_for(window, 2, (14, 14), groups, width, width)
    graph = hardware.graph_of(with_bias(window), *arrays)
    for capabilities in hardware.AVX2, hardware.LARGE_CARD:
        kernels = make_plan(graph, capabilities).kernels
        names = [own.routine.name for kernel in kernels for own in kernel.subkernels]
        assert sum(name.startswith("direct") for name in names) == 3


@pytest.mark.parametrize(
    ("size", "stride", "dilation", "groups", "channels"),
    [
        (3, 2, 1, 1, 4),
        (1, 2, 1, 1, 4),
        (4, 3, 1, 1, 4),
        (2, 2, 3, 1, 4),
        (3, 2, 1, 4, 4),
        (3, 2, 1, 2, 32),
    ],
)
def test_an_infinity_reaches_only_its_own_window(size, stride, dilation, groups, channels):
    x = np.ones((1, 4, 5, channels), np.float32)
    x[0, 2, 1, 0] = np.inf
    weights = np.ones((channels, size, size, channels // groups), np.float32)

    def transposed(x, weights):
        return [F.conv_transpose2d(x, weights, None, stride, groups=groups, dilation=dilation)]

    (result,) = hardware.results_on(hardware.cpu(), transposed, x, weights)
    reached = np.zeros(result.shape, bool)
    taps = np.arange(size) * dilation
    reached[np.ix_([0], 2 * stride + taps, stride + taps, range(channels // groups))] = True
    assert (result[reached] == np.inf).all() and np.isfinite(result[~reached]).all()


def test_a_strided_gradient_multiplies_no_zeros():
    def gradient(x, weights):
        return gl.grad(gl.sin(F.conv2d(x, weights, stride=2, padding=1)).sum(), [x])

    graph = hardware.graph_of(gradient, normal(2, 16, 16, 32), normal(32, 3, 3, 32))
    flops = sum(launch.cost.flops for launch in make_plan(graph, hardware.AVX2).launches)
    assert flops == 2 * (2 * 2 * 8 * 8 * 32 * 3 * 3 * 32)


@pytest.mark.parametrize(("size", "stride", "inputs", "outputs"), [(7, 2, 3, 16), (3, 1, 16, 3)])
def test_convolutions_from_and_to_three_channels(size, stride, inputs, outputs):
    window = Window((size, size), (stride, stride), ((size // 2,) * 2,) * 2, (1, 1))
    arrays = arrays_for(window, 2, (13, 12), 1, inputs, outputs)
    expected = hardware.results_on(hardware.HOST, with_bias(window), *arrays)
    results = hardware.results_on(hardware.cpu(poisons=True), with_bias(window), *arrays)
    for got, wanted in zip(results, expected, strict=True):
        assert_close(got, wanted, 1e-4)


@pytest.mark.parametrize(
    ("size", "inputs", "outputs"),
    [(5, 64, 72), (4, 80, 64), pytest.param(5, 192, 200, marks=pytest.mark.long)],
)
def test_winograd_with_larger_windows(size, inputs, outputs):
    window = Window((size, size), (1, 1), ((2, 1), (0, 3)), (1, 1))
    arrays = arrays_for(window, 4, (14, 13), 1, inputs, outputs)
    device, function = hardware.cpu(poisons=True), with_bias(window)
    kernels = make_plan(hardware.graph_of(function, *arrays), device.capabilities).kernels
    assert sum(kernel.name.startswith(("winograd", "transform")) for kernel in kernels) >= 3
    expected = hardware.results_on(hardware.HOST, function, *arrays)
    for got, wanted in zip(hardware.results_on(device, function, *arrays), expected, strict=True):
        assert np.linalg.norm(got - wanted) < 3e-6 * np.linalg.norm(wanted)
