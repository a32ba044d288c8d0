"""bf16 products on x86: AVX-512 BF16 and AMX, on the processor or else spelt out in plain IR."""

import re
from pathlib import Path

import hardware
import ml_dtypes
import numpy as np
import pytest

import gradloom as gl
from gradloom.backends import optimiser
from gradloom.backends.cpu.jit import this_processor
from gradloom.backends.cpu.matrix_units import AMX, DOT_PAIRS, matrix_units_of
from gradloom.backends.reference import HOST
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F
from gradloom.render import host

EMULATION = Path(hardware.__file__).with_name("x86_matrix_units.ll").read_text()


def emulating(unit):
    """A CPU of one thread, whose kernels call functions in place of the instructions."""
    device = hardware.cpu(1, lanes=16, vector_registers=32, matrices=(unit,), poisons=True)
    device.render = lambda kernel: (
        re.sub(r"@llvm\.x86\.", "@emulated.", host.render(kernel, poisons=True)) + EMULATION
    )
    return device


@pytest.fixture(params=["emulated-amx", "emulated-pairs", "amx", "pairs"])
def processor(request):
    unit = AMX if request.param.endswith("amx") else DOT_PAIRS
    if request.param.startswith("emulated"):
        return emulating(unit)
    here = this_processor()
    if not (unit in matrix_units_of(here) or (unit is DOT_PAIRS and here.has("avx512bf16"))):
        pytest.skip("This processor lacks the instructions for bfloat16.")
    return hardware.cpu(matrices=(unit,))


def draw(*shape, seed=0):
    """Numbers that bfloat16 holds exactly, so that only the float32 sums round."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def assert_matches(processor, function, *arrays):
    with hardware.using(processor):
        results = [x.numpy() for x in gl.compile(function, precision="bf16")(*arrays)]
    for got, wanted in zip(results, hardware.results_on(HOST, function, *arrays), strict=True):
        largest = np.abs(wanted[np.isfinite(wanted)]).max()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-6 * largest)


LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("rows", "columns", "k"),
    [
        (37, 50, 554),
        pytest.param(400, 33, 18, marks=LONG),
        pytest.param(64, 800, 64, marks=LONG),
        pytest.param(20, 20, 4100, marks=LONG),
        pytest.param(33, 17, 77, marks=LONG),
    ],
)
def test_products_of_operands_in_either_order(processor, rows, columns, k):
    a, b = draw(rows, k), draw(k, columns, seed=1)
    a[3, -1] = np.inf  # which the padding after K must not turn into NaN

    def products(a, b, a_by_k, b_by_column):
        return a @ b, a_by_k.T @ b_by_column.T

    assert_matches(processor, products, a, b, a.T.copy(), b.T.copy())


@pytest.mark.parametrize("channels", [8, *(pytest.param(x, marks=LONG) for x in (6, 24, 64))])
def test_a_convolution_and_its_gradients(processor, channels):
    def convolved(images, weights, gradient):
        result = F.conv2d(images, weights, padding=1)
        return [result, *gl.grad((result * gradient).sum(), [images, weights])]

    arrays = draw(2, 7, 6, channels), draw(16, 3, 3, channels), draw(2, 7, 6, 16, seed=1)
    assert_matches(processor, convolved, *arrays)


@pytest.mark.parametrize(("unit", "name"), [(AMX, "sapphirerapids"), (DOT_PAIRS, "znver4")])
def test_the_instructions_compile(unit, name):
    if not this_processor().is_x86:
        pytest.skip("LLVM has only this processor's back end here.")
    graph = hardware.graph_of(gl.matmul, draw(64, 64), draw(64, 64), precision="bf16")
    plan = make_plan(graph, emulating(unit).capabilities, "bf16")
    source = host.render(plan.kernels[-1])
    assert "dpbf16ps" in source
    assert optimiser.machine_code(source, optimiser.Machine(this_processor().triple, name, ""))
