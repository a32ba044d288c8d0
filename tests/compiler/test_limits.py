"""Right results under tight limits: small bindings, few of them, small groups and short loops."""

from unittest import mock

import hardware
import numpy as np
import pytest
from conftest import require
from hardware import (
    GUARANTEED_BY_WEBGPU,
    SMALLEST_WEBGPU,
    assert_matches_reference,
    graph_of,
    training_step,
    using,
    with_gradients,
)
from oracle import assert_close, normal

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends import compiled
from gradloom.backends.opening import open_device
from gradloom.backends.reference import HOST
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F
from gradloom.schedules.cpu import maps as cpu_maps
from gradloom.schedules.gpu import matmul, tiling

PAGE = 4096  # floats


def gpu(name="vulkan", **limits):
    require(name)
    return hardware.limited(open_device(f"{name}:0"), **limits)


@pytest.fixture(scope="module", params=["cpu", "vulkan", "webgpu"])
def paged(request):
    # As on any real device, a page holds more than the work of one group.
    with mock.patch.object(cpu_maps, "TASK_ELEMENTS", PAGE // 4):
        if request.param == "cpu":
            yield hardware.cpu(bindings=8, binding_bytes=4 * PAGE)
        else:
            yield gpu(request.param, **GUARANTEED_BY_WEBGPU | {"binding_bytes": 4 * PAGE})


def ids(count, limit):
    return np.random.default_rng(count).integers(limit, size=count)


def convolution(images, weights):
    return F.max_pool2d(F.conv2d(images, weights / 4, padding=1), 2)


# Rows of odd lengths put vectors across the edges of pages.
PAGED = {
    "map": (lambda a, b: [gl.tanh(a) * b, a + 1], normal(67, 131), normal(67, 131, seed=1)),
    "one past a page": (lambda a: [a + 1], normal(PAGE + 1)),
    "views": (lambda a: [a.T * 2, a[::-1, 1:], gl.pad(a, 1)], normal(67, 131)),
    "concatenation": (lambda a: [gl.concatenate([a, a[3:] * 2])], normal(PAGE + 7)),
    "bytes": (lambda a: [a > 99, a + a], ids(4 * PAGE + 5, 256).astype(np.uint8)),
    "reductions": (lambda a: [a.sum(0), a.max(1), a.mean(), a.argmax(1)], normal(67, 131)),
    "row program": (with_gradients(lambda a: F.log_softmax(a, -1)), normal(60, 131)),
    "gather and scatter": (with_gradients(lambda a, i: a[i]), normal(263, 37), ids(120, 263)),
    "matmul": (with_gradients(lambda a, b: a @ b / 8), normal(70, 67), normal(67, 99)),
    "convolution": (with_gradients(convolution), normal(5, 13, 13, 5), normal(7, 3, 3, 5)),
}


@pytest.mark.parametrize("name", PAGED)
def test_operations_on_paged_tensors(paged, name):
    assert_matches_reference(paged, *PAGED[name])


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: hardware.cpu(bindings=8, binding_bytes=8 * PAGE * 4), 80 * PAGE + 24),
        (lambda: gpu(bindings=8, binding_bytes=4 * PAGE), 10 * PAGE + 24),
    ],
    ids=["cpu", "vulkan"],
)
def test_tensors_of_more_pages_than_there_are_bindings(make, size):
    """Their kernels are launched in pieces."""

    def function(a, b):
        return [a * b + 1, F.softmax(a, -1), a.max()]

    assert_matches_reference(make(), function, normal(size // 8, 8), normal(size // 8, 8, seed=1))


def test_a_table_of_too_many_pages_is_refused_clearly(paged):
    with using(paged), pytest.raises(gl.GradloomError, match=r"binds only 8\. Use a smaller"):
        gl.tensor(normal(9 * PAGE))[ids(5, 9 * PAGE)].numpy()


def test_a_bad_index_into_a_paged_table_is_reported(paged):
    with using(paged), pytest.raises(gl.GradloomError, match=r"263 rows.*id 263"):
        nn.Embedding(263, 37)(np.array([5, 263])).numpy()


class Tied(nn.Module):
    def __init__(self, table):
        self.table = nn.Parameter(table)

    def forward(self, tokens):
        return gl.tanh(self.table[tokens] * 30) @ self.table.T


def train_tied(device, table, tokens, steps):
    """The losses, and the first moment and the table at the end."""
    with using(device):
        model = Tied(table)
        # So large an epsilon keeps the rounding of tiny gradients from being magnified.
        optimizer = optim.AdamW(model.parameters(), lr=0.1, eps=1e-2, max_grad_norm=0.1)
        step = gl.compile(training_step(model, optimizer))
        losses = [step(tokens, tokens[::-1]).item() for _ in range(steps)]
        moment = optimizer.state_dict()["state"][0]["exp_avg"]
        return np.array(losses), moment.numpy(), model.table.numpy()


def assert_trains_like_the_reference(device, table, tokens, steps):
    got, expected = (train_tied(one, table, tokens, steps) for one in (device, HOST))
    assert expected[0][-1] < expected[0][0]
    for ours, theirs in zip(got, expected, strict=True):
        assert np.abs(ours - theirs).max() <= 1e-4 * np.abs(theirs).max()


def test_adamw_with_clipping_on_a_paged_table(paged):
    assert_trains_like_the_reference(paged, normal(263, 37) / 50, ids(11, 263), steps=3)


@pytest.mark.webgpu
def test_a_tied_embedding_larger_than_a_binding_trains():
    """GPT-2's, with tokens on both pages and in the row that crosses from one to the other."""
    table = np.random.default_rng(0).standard_normal((50_257, 768), np.float32) / 50
    assert table.nbytes > GUARANTEED_BY_WEBGPU["binding_bytes"]
    tokens = np.array([0, 2**25 // 768, 50_256, 45_000])
    device = gpu("webgpu", **GUARANTEED_BY_WEBGPU)
    assert_trains_like_the_reference(device, table, tokens, steps=2)


def test_a_gpt_with_that_embedding_plans_within_the_guaranteed_limits():
    tokens = np.zeros((2, 1024), np.int32)  # its logits take four pages
    with using(HOST):
        model = gl.models.GPT(50_257, 1024, 1, 12, 768)
        step = training_step(model, optim.AdamW(model.parameters(), max_grad_norm=1))
    plan = make_plan(graph_of(step, tokens, tokens), SMALLEST_WEBGPU)
    assert max(plan.temporaries) <= SMALLEST_WEBGPU.binding_bytes
    for kernel in plan.kernels:
        assert kernel.bindings <= 8 and kernel.threads <= 256
        assert 4 * sum(kernel.array_sizes().values()) <= 16 * 1024


def small_cnn_steps(device):
    with using(device):
        gl.seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(3, 5, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            *(nn.LayerNorm(45), nn.Linear(45, 7)),
        )
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        step = gl.compile(training_step(model, optimizer))
        losses = [step(normal(13, 7, 6, 3), ids(13, 7)).item() for _ in range(3)]
        return [np.array(losses), *(parameter.numpy() for parameter in model.parameters())]


GROUP_LIMITS = {
    "guaranteed": GUARANTEED_BY_WEBGPU,
    "64 threads": {"threads": 64},
    "a large card": {"processors": 132},
}


@pytest.mark.vulkan
@pytest.mark.parametrize("name", GROUP_LIMITS)
def test_training_with_kernels_that_share_launches(name):
    """A software GPU would otherwise neither bundle kernels nor unroll them."""
    device, plans = gpu(is_emulated=False, **GROUP_LIMITS[name]), []

    def keep_plan(*arguments, **options):
        plans.append(make_plan(*arguments, **options))
        return plans[-1]

    with mock.patch.object(compiled, "make_plan", keep_plan):
        got = small_cnn_steps(device)
    assert any(len(kernel.subkernels) > 1 for plan in plans for kernel in plan.kernels)
    for ours, theirs in zip(got, small_cnn_steps(HOST), strict=True):
        assert_close(ours, theirs, 1e-5)


@pytest.mark.vulkan
def test_long_reductions_in_groups_of_64():
    def function(a):
        return [F.softmax(a, -1), a.mean(0), a.T.max(0), a.mean()]

    assert_matches_reference(gpu(threads=64), function, normal(67, 1031))


@pytest.mark.vulkan
@pytest.mark.parametrize("number", range(len(tiling.TILINGS)))
def test_each_tiling_one_past_its_edges(number):
    tile = tiling.TILINGS[number]
    device = gpu(is_emulated=False, processors=132, threads=tile.threads)
    if 4 * max(tile.stage_floats, tile.team_floats) > device.capabilities.group_memory:
        pytest.skip("This GPU has too little shared memory for the tiling.")
    # The tilings take turns with the four layouts, and with scalar and vector edges.
    below, past = [(4, 4), (1, 1), (4, 1), (1, 4), (3, 2)][number % 5]
    a = normal(2, tile.rows + below, 2 * tile.k + 3)
    b = normal(2, 2 * tile.k + 3, tile.columns + past, seed=1)
    flips_a, flips_b = number & 1, number & 2

    def product(a, b, bias):
        a, b = (x.swapaxes(1, 2) if flips else x for x, flips in [(a, flips_a), (b, flips_b)])
        return [a @ b + bias]

    stored = [x.swapaxes(1, 2) if flips else x for x, flips in [(a, flips_a), (b, flips_b)]]
    bias = normal(tile.columns + past)
    with mock.patch.object(matmul, "ranked_tilings", return_value=[tile]) as chooser:
        (got,) = hardware.results_on(device, product, *stored, bias)
    assert chooser.called
    assert_close(got, a.astype(np.float64) @ b + bias, 1e-5)


@pytest.mark.vulkan
def test_a_product_deeper_than_the_longest_loop():
    """Lavapipe ends a thread's loops after 65,535 turns. A large result invites no split."""
    depth, device = 70_000, gpu(processors=1)

    def product(column):
        wide = gl.broadcast_to(column, (depth, 64))
        return [wide.T @ wide]

    (got,) = hardware.results_on(device, product, np.ones((depth, 1), np.float32))
    assert np.unique(got).tolist() == [depth]
