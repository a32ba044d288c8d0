"""Means and variances from the moments of blocks, and column sums that share a kernel."""

import hardware
import numpy as np
import pytest
from oracle import normal

import gradloom as gl
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F


def awkward_columns(rows):
    """Ordinary values, a large mean, one value, an outlier first and last, and a drift."""
    x = normal(rows, 6)
    x[:, 1] += 1e4
    x[:, 2] = 1000.1
    x[0, 3] = x[-1, 4] = 1e5
    x[:, 5] += np.linspace(5e3, 5.1e3, rows)
    return x


def test_a_variance_keeps_its_digits(device):
    x = awkward_columns(3001)
    got = gl.compile(lambda x: x.var(0))(x).numpy()
    # The reference adds its rows one after another, and so rounds more.
    tolerance = 1e-4 if device == "reference" else 2e-6
    np.testing.assert_allclose(got, x.astype(np.float64).var(0), rtol=tolerance, atol=0)


def test_squares_about_a_given_point_add_up_to_infinity():
    def sums(x, point):
        differences = x - point
        return [(differences * differences).sum(0), differences.sum(0)]

    x = np.ones((300, 2), np.float32)
    x[7, 0] = -np.inf
    squares, total = hardware.results_on(hardware.cpu(), sums, x, np.float32([3, 3]))
    assert squares.tolist() == [np.inf, 1200] and total.tolist() == [-np.inf, -600]


def test_group_norm_of_large_and_close_values():
    x = (normal(2, 777, 12) + np.repeat([1e4, 0, -3e3], 4)).astype(np.float32)
    (got,) = hardware.results_on(hardware.cpu(poisons=True), lambda x: [F.group_norm(x, 3)], x)
    groups = x.astype(np.float64).reshape(2, 777, 3, 4)
    centred = groups - groups.mean((1, 3), keepdims=True)
    wanted = centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    np.testing.assert_allclose(got, wanted.reshape(x.shape), atol=3e-6)


NORMS = {
    "batch": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
    "group": lambda x, weight, bias: F.group_norm(x, 8, weight, bias),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("capabilities", [hardware.AVX2, hardware.LARGE_CARD])
def test_a_norm_and_its_gradients_take_eight_passes_over_memory(name, capabilities):
    """Forward, two reads and a write. Backward, two reads of two tensors and a write."""

    def both_ways(x, weight, bias, gradient):
        result = NORMS[name](x, weight, bias)
        return [result, *gl.grad((result * gradient).sum(), [x, weight, bias])]

    x = np.zeros((8, 64, 64, 64), np.float32)
    plan = make_plan(hardware.graph_of(both_ways, x, x[0, 0, 0], x[0, 0, 0], x), capabilities)
    assert sum(launch.cost.bytes for launch in plan.launches) < 8.2 * x.nbytes


@pytest.mark.parametrize("name", NORMS)
def test_second_derivatives_are_pytorchs(name):
    torch = pytest.importorskip("torch")
    arrays = normal(2, 130, 16) + 2, normal(16), normal(16)

    def twice(x, weight, bias):
        (first,) = gl.grad(gl.sin(NORMS[name](x, weight, bias)).sum(), [x])
        return gl.grad((first * first).sum(), [x, weight, bias])

    x, *affine = leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    functional, by_channel = torch.nn.functional, x.transpose(1, 2)
    if name == "group":
        result = functional.group_norm(by_channel, 8, *affine)
    else:
        result = functional.batch_norm(by_channel, None, None, *affine, training=True)
    (first,) = torch.autograd.grad(result.sin().sum(), [x], create_graph=True)
    expected = torch.autograd.grad((first * first).sum(), leaves)
    for got, wanted in zip(
        hardware.results_on(hardware.cpu(), twice, *arrays), expected, strict=True
    ):
        assert np.linalg.norm(got - wanted.numpy()) < 2e-5 * np.linalg.norm(wanted)


@pytest.mark.long
def test_batch_norms_weight_gradient_beside_its_inputs(device):
    """One kernel finishes both from the same sum. NVIDIA's Vulkan compiler once mixed them up."""

    def gradients(x, weight, bias):
        return gl.grad(gl.sin(NORMS["batch"](x, weight, bias)).sum(), [x, weight])

    x, weight, bias = normal(12544, 576), normal(576), normal(576)
    standard = (x - x.mean(0, np.float64)) / np.sqrt(x.var(0, np.float64) + 1e-5)
    wanted = (np.cos(standard * weight + bias) * standard).sum(0)
    got = gl.compile(gradients)(x, weight, bias)[1].numpy()
    assert np.linalg.norm(got - wanted) < 1e-4 * np.linalg.norm(wanted)
