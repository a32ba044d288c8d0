"""Composed operations at realistic sizes: each device gives `reference`'s results, and repeats."""

import numpy as np
import pytest
from oracle import assert_close, integers, normal

import gradloom as gl
from gradloom.nn import functional as F

CASES = {
    "fft": (lambda x: abs(gl.fft.rfft(x)), normal(16, 1000)),
    "prime fft": (lambda x: gl.fft.fft(x).imag, normal(3, 101)),
    "stft": (lambda x: gl.stft(x, 400, 160).real, normal(2, 16_000)),
    "topk": (lambda x: gl.topk(x, 50).values, normal(4, 32_000)),
    "experts": (lambda x: gl.topk(x, 2).values, normal(4096, 8)),
    "messages": (
        lambda x, to: gl.segment_sum(x, to, 5000),
        normal(50_000, 16),
        integers(0, 5000, 50_000),
    ),
    "largest messages": (
        lambda x, to: gl.scatter(gl.zeros((50, 3)), to, x, reduce="max"),
        *(normal(300, 3), integers(0, 50, 300)),
    ),
    "integer scatter": (
        lambda to: gl.scatter_add(gl.arange(9), to, to * 99_999),
        integers(0, 9, 200),
    ),
    "searchsorted": (lambda a, v: gl.searchsorted(gl.sort(a), v), normal(100), normal(999)),
    "einsum": (
        lambda a, b: gl.einsum("bhid,bjhd->bhij", a, b),
        normal(2, 3, 40, 16),
        normal(2, 50, 3, 16),
    ),
    "patches": (
        lambda x: F.unfold(gl.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)], "reflect"), 3),
        normal(2, 16, 16, 8),
    ),
    "volumes": (
        lambda x, w: F.max_pool3d(F.conv_transpose3d(x, w, stride=2), 2),
        normal(2, 4, 5, 6, 16),
        normal(16, 3, 3, 3, 16),
    ),
    "beta": (lambda x: gl.random.beta(0.5, 3, x.shape) * x, normal(200)),
    "categorical": (lambda x: gl.random.categorical(x, (9, 4)), normal(4, 7)),
}


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(device, name):
    function, *arrays = CASES[name]

    def results(*inputs):
        output, floats = function(*inputs), [x for x in inputs if x.dtype == "float32"]
        if output.dtype != "float32":
            return [output]
        return [output, *gl.grad((output * normal(*output.shape, seed=1)).sum(), floats)]

    def run(function):
        gl.seed(0)
        return [x.numpy() for x in function(*map(gl.tensor, arrays))]

    compiled = gl.compile(results)
    first, second = run(compiled), run(compiled)
    gl.use_device("reference")
    for own, again, expected in zip(first, second, run(results), strict=True):
        np.testing.assert_array_equal(own, again)
        assert_close(own, expected, 1e-4)
