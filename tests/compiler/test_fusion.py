"""Fusions that only large tensors get: that they happen, and that they give the right values."""

from unittest import mock

import hardware
import numpy as np
import pytest
from conftest import require
from hardware import LARGE_CARD, SMALLEST_WEBGPU, assert_matches_reference, graph_of
from oracle import normal
from simulator import Simulator

import gradloom as gl
from gradloom.backends.choice import current_device
from gradloom.backends.reference import HOST
from gradloom.compiler.memory import concatenation
from gradloom.compiler.pipeline import make_plan
from gradloom.dtypes import HALVES
from gradloom.nn import functional as F


@pytest.fixture(params=["simulated", "vulkan", "webgpu", "opencl", "cuda"])
def gpu(request):
    if request.param == "simulated":
        return hardware.limited(Simulator(has_warpgroups=True), poisons=True)
    require(request.param)
    return current_device()


def routines(function, *arrays, capabilities=LARGE_CARD):
    plan = make_plan(graph_of(function, *arrays), capabilities)
    assert max(kernel.bindings for kernel in plan.kernels) <= capabilities.bindings
    return [own.routine for x in plan.launches for own in plan.kernels[x.kernel].subkernels]


def norm_gradients(x, shift, weight, bias, gradient):
    normed = F.layer_norm(x + shift, x.shape[-1], weight, bias)
    return gl.grad((normed * gradient).sum(), [x, shift, weight, bias])


def norm_operands(rows, columns):
    shapes = [(rows, columns), (columns,), (columns,), (columns,), (rows, columns)]
    return [normal(*shape, seed=n) for n, shape in enumerate(shapes)]


def test_the_sums_of_a_norms_gradient_share_its_kernel():
    arrays = norm_operands(4096, 384)
    large = [x for x in routines(norm_gradients, *arrays) if x.arguments[0].size == 4096 * 384]
    assert len(large) == 1
    routines(norm_gradients, *arrays, capabilities=SMALLEST_WEBGPU)


@pytest.mark.parametrize(
    ("rows", "columns"),
    [(1024, 32), (601, 390), (515, 7), pytest.param(530, 1100, marks=pytest.mark.long)],
)
def test_fused_column_sums(gpu, rows, columns):
    assert_matches_reference(gpu, norm_gradients, *norm_operands(rows, columns))


@pytest.mark.parametrize(("rows", "columns"), [(1024, 32), (601, 390)])
def test_fused_column_sums_on_a_cpu(rows, columns):
    arrays, device = norm_operands(rows, columns), hardware.cpu(poisons=True)
    all_routines = routines(norm_gradients, *arrays, capabilities=hardware.AVX2)
    assert sum(x.arguments[0].size == rows * columns for x in all_routines) == 1
    assert_matches_reference(device, norm_gradients, *arrays)


def test_more_sums_than_one_kernel_takes(gpu):
    def moments(x):
        return [x.max(1), *((x**power).sum(0) for power in range(1, 7)), x - x.sum(0)]

    assert_matches_reference(gpu, moments, normal(700, 12))


def joined_products(x, weight):
    first, second, third = (x @ weight[:, n : n + 8 * (n + 1)] for n in range(3))
    return [gl.concatenate([first, second, third], -1) @ weight.T[:48]]


def sliced_gradient(x, weight):
    first, second, third = gl.split(x @ weight, [8, 29], -1)
    return gl.grad(sum(gl.sin(part @ part.T).sum() for part in (third, first, second)), [x])


def joined_heads(x, weight):
    heads = x[:36].reshape(3, 2, 6, 20)
    parts = [(heads @ (weight[:, :8] + n)).swapaxes(1, 2).reshape(3, 6, 16) for n in range(3)]
    return [gl.concatenate(parts, -1) @ weight.T]


def test_parts_are_stored_where_they_are_joined():
    names = [x.name for x in routines(joined_products, normal(8192, 64), normal(64, 48))]
    assert len(names) == 4 and all(name.startswith("matmul") for name in names)


@pytest.mark.parametrize("function", [joined_products, joined_heads, sliced_gradient])
def test_joined_parts(gpu, function, monkeypatch):
    monkeypatch.setattr(concatenation, "_SMALLEST_IN_PLACE", 1)
    arrays = normal(37, 20) / 8, normal(20, 48) / 8
    is_copied = any("concatenate" in routine.name for routine in routines(function, *arrays))
    assert is_copied == (function is sliced_gradient)  # whose parts are computed by the copy
    assert_matches_reference(gpu, function, *arrays)


@pytest.mark.parametrize("cuts", [[(5, 9), (0, 2), (2, 4)], [(0, 5), (4, 9)], [(1, 2), (7, 8)]])
def test_slices_with_gaps_and_overlaps_have_their_gradient(cuts):
    def gradient(x):
        return gl.grad(sum(gl.sin(x[:, start:stop]).sum() for start, stop in cuts), [x])

    assert_matches_reference(hardware.cpu(), gradient, normal(3, 9))


@pytest.mark.parametrize(
    ("rows", "width", "count"), [(65, 384, 700), (3000, 390, 2100), (500, 1100, 40), (9, 1, 3000)]
)
def test_scatters_with_frequent_rows(gpu, rows, width, count):
    def gradient(table, ids, values):
        return gl.grad((table[ids] * values).sum(), [table])

    ids = (np.random.default_rng(0).zipf(1.3, count) - 1) % rows
    assert_matches_reference(gpu, gradient, normal(rows, width), ids, normal(count, width))


def ragged_layers(x, labels, first, bias, gain, second):
    hidden = F.layer_norm(gl.tanh(F.linear(x, first, bias)), len(bias), gain)
    # The logarithm of an extra column is not finite.
    loss = F.cross_entropy(gl.log(hidden * hidden + gain * gain) @ second.T, labels)
    return [loss, *gl.grad(loss, [first, bias, gain, second])]


def ragged_operands(rows):
    gain = 1 + normal(21) / 8
    weights = [normal(21, 35) / 6, normal(21), gain, normal(19, 21) / 5]
    return [normal(3, rows, 35), np.arange(3 * rows).reshape(3, rows) % 19, *weights]


def copies_in_bf16(function, arrays, has_warpgroups):
    """The kernels that only make a bfloat16 copy. It also checks the results."""
    device = Simulator(has_warpgroups)
    with hardware.using(device), mock.patch.object(device, "build", wraps=device.build) as build:
        gl.compile(lambda x: x @ x, precision="bf16")(
            normal(16, 16)
        )  # a first use checks the device
        build.reset_mock()
        results = [x.numpy() for x in gl.compile(function, precision="bf16")(*arrays)]
    for got, wanted in zip(results, hardware.results_on(HOST, function, *arrays), strict=True):
        # Some ten roundings to bfloat16 lie on the way, each of up to 2**-9.
        assert np.linalg.norm(got - wanted) < 10 * 2.0**-9 * np.linalg.norm(wanted)
    made = (own.routine for call in build.call_args_list for own in call.args[0].subkernels)
    maps = (x for x in made if x.name.startswith("map"))
    return [x.name for x in maps if any(a.is_written and a.dtype in HALVES for a in x.arguments)]


@pytest.mark.parametrize("has_warpgroups", [True, False])
@pytest.mark.parametrize("rows", [7, 171])
def test_ragged_rows_need_no_copies_between_layers(has_warpgroups, rows):
    copies = copies_in_bf16(ragged_layers, ragged_operands(rows), has_warpgroups)
    assert len(copies) == 3, copies  # of the input and the two weights


@pytest.mark.parametrize(("width", "size"), [(24, 12), (21, 5)])
def test_ragged_heads_need_no_copies(width, size, monkeypatch):
    def attention(x, weight, bias, output):
        parts = gl.split(F.linear(x, weight, bias), 3, -1)
        heads = (part.reshape(2, 19, 4, size).swapaxes(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return F.linear(mixed.swapaxes(1, 2).reshape(2, 19, 4 * size), output)

    monkeypatch.setattr(concatenation, "_SMALLEST_IN_PLACE", 1)
    weights = [normal(12 * size, width) / 5, normal(12 * size), normal(16, 4 * size) / 8]
    arrays = [normal(2, 19, width), *weights]
    copies = copies_in_bf16(hardware.with_gradients(attention), arrays, has_warpgroups=True)
    assert len(copies) == 3, copies


def ragged_convolutions(images, first, bias, second, third):
    hidden = F.max_pool2d(gl.tanh(F.conv2d(images, first, bias, padding=1)), 2)
    hidden = gl.log(F.conv2d(hidden, second, stride=2, padding=1) ** 2 + 1)
    return F.conv2d(F.avg_pool2d(hidden, 2), third)


def test_ragged_channels(gpu):
    shapes = [(5, 16, 16, 3), (19, 3, 3, 3), (19,), (17, 3, 3, 19), (5, 1, 1, 17)]
    arrays = [normal(*shape) / 3 for shape in shapes]
    function = hardware.with_gradients(ragged_convolutions)
    assert any("x20x" in routine.name for routine in routines(function, *arrays))
    assert_matches_reference(gpu, function, *arrays)


def largest_buffer(precision, function, *shapes):
    """`function` gets tensors of these shapes, which take no memory here."""

    def on_stretched(*scalars):
        return function(*map(gl.broadcast_to, scalars, shapes)).sum()

    graph = graph_of(on_stretched, *(normal(1) for _ in shapes))
    plan = make_plan(graph, LARGE_CARD, precision)
    parts = (part for kernel in plan.kernels for part in kernel.subkernels)
    return max(buffer.size for part in parts for buffer in part.routine.arguments)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.conv2d, [(512, 224, 224, 12), (16, 3, 3, 12)]),
        (lambda x, a, b: gl.tanh(x @ a) @ b, [(12_000_000, 16), (16, 136), (136, 16)]),
        (lambda x, a, b: gl.tanh(x @ a) @ b, [(100_000_000, 16), (16, 17), (17, 16)]),
        (
            lambda x, a, b: F.conv2d(F.conv2d(x, a), b),
            [(100, 1000, 1000, 8), (17, 1, 1, 8), (16, 1, 1, 17)],
        ),
    ],
    ids=["windows", "gaps", "wide rows", "wide channels"],
)
def test_no_copy_outgrows_32_bit_indices(function, shapes):
    assert largest_buffer("bf16", function, *shapes) < 2**31


def test_winograd_gives_way_where_its_tiles_would_outgrow_32_bit_indices():
    assert largest_buffer("f32", F.conv2d, (600, 224, 224, 64), (64, 3, 3, 64)) < 2**31


def test_a_temporary_past_32_bit_indices_is_refused():
    """Heads this large are not fused, so their scores are stored."""
    with pytest.raises(gl.GradloomError, match=r"2,500,000,000 elements.*smaller batch"):
        largest_buffer("f32", F.scaled_dot_product_attention, *[(50_000, 512)] * 3)
