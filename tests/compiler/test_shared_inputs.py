"""Linear layers that share an input become one product, and compute what they did apart."""

import hardware
import numpy as np
import pytest
from simulator import Simulator

import gradloom as gl
from gradloom.backends.reference import HOST
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F

WIDTHS = (32, 16, 16)


def projections(x, weights, biases):
    return [
        F.linear(x, weight, bias).reshape(2, 128, -1, 8).swapaxes(1, 2)
        for weight, bias in zip(weights, biases, strict=True)
    ]


def loss_of(x, weights, biases):
    query, key, value = projections(x, weights, biases)
    return (query[:, :2] * key + query[:, 2:] * value).sum() + (x * x).sum()


def gradients(x, *parameters):
    weights, (first, last) = parameters[:3], parameters[3:]
    return gl.grad(loss_of(x, weights, (first, None, last)), [x, *parameters])


def gradients_of_frozen_layers(x, *parameters):
    return gl.grad(loss_of(x, parameters[:3], [None] * 3), [x])


def gradients_of_layers_used_twice(x, *parameters):
    losses = [loss_of(own, parameters[:3], [None] * 3) for own in (x, -x[::-1])]
    return gl.grad(losses[0] - 2 * losses[1], [x, *parameters[:3]])


def second_gradients(x, *parameters):
    _, of_weight, *_ = gradients(x, *parameters)
    return gl.grad(of_weight.sum(), [x, *parameters[1:3]])


def arguments():
    """Small whole numbers, whose products bfloat16 holds exactly."""
    generator = np.random.default_rng(0)
    shapes = [(2, 128, 16), *((width, 16) for width in WIDTHS), WIDTHS[:1], WIDTHS[2:]]
    return [generator.integers(-1, 2, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(
    "function",
    [gradients, gradients_of_frozen_layers, gradients_of_layers_used_twice, second_gradients],
)
def test_joined_layers_have_the_same_gradients(function):
    expected = hardware.results_on(HOST, function, *arguments())
    with hardware.using(Simulator(True)):
        results = gl.compile(function, precision="bf16")(*arguments())
        for got, wanted in zip(results, expected, strict=True):
            # A sum of three products may be rounded to bfloat16 on its way.
            np.testing.assert_allclose(got.numpy(), wanted, atol=2.0**-8 * np.abs(wanted).max())


def test_three_layers_take_three_products_instead_of_nine():
    graph = hardware.graph_of(gradients, *arguments(), precision="bf16")
    plan = make_plan(graph, hardware.LARGE_CARD, "bf16")
    names = [own.routine.name for x in plan.launches for own in plan.kernels[x.kernel].subkernels]
    assert sum(name.startswith("matmul") for name in names) == 3, names
