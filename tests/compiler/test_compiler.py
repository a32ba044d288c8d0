"""What plans are like: how few launches and bytes they take, and that they are repeatable."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import hardware
import numpy as np
import pytest
from hardware import AMPERE, AVX2, LARGE_CARD, SMALLEST_WEBGPU, graph_of, training_step, using
from oracle import assert_close, normal

import gradloom as gl
from gradloom import nn
from gradloom.backends import compiled
from gradloom.backends.reference import HOST
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F

TARGETS = {"cpu": AVX2, "cuda": LARGE_CARD, "webgpu": SMALLEST_WEBGPU}
# (launches, kernels). Lower these when fusion improves.
MOST = {
    ("mlp", "cpu"): (21, 15),
    ("mlp", "cuda"): (7, 7),
    ("mlp", "webgpu"): (15, 15),
    ("cnn", "cpu"): (39, 32),
    ("cnn", "cuda"): (16, 16),
    ("cnn", "webgpu"): (26, 26),
    ("gpt-10m", "cpu"): (267, 40),
    ("gpt-10m", "cuda"): (192, 42),
    ("gpt-10m", "webgpu"): (270, 65),
}
MOST_IN_BF16 = {"mlp": (8, 8), "cnn": (16, 16), "gpt-10m": (130, 35)}


@pytest.fixture(scope="module")
def cpu():
    return hardware.cpu()


def assert_within(plan, most_launches, most_kernels):
    launches, kernels = len(plan.launches), len(plan.kernels)  # pytest would print every statement
    assert launches <= most_launches and kernels <= most_kernels, str(plan)


@pytest.mark.parametrize(("name", "target"), MOST)
def test_workloads_need_no_more_launches_and_kernels(name, target):
    plan = make_plan(hardware.workload(name), TARGETS[target])
    launches, kernels = MOST[name, target]
    assert_within(plan, launches, kernels)
    assert max(kernel.bindings for kernel in plan.kernels) <= TARGETS[target].bindings


@pytest.mark.parametrize("card", [LARGE_CARD, AMPERE], ids=["hopper", "ampere"])
@pytest.mark.parametrize("name", MOST_IN_BF16)
def test_workloads_in_bf16_need_no_more_launches_and_kernels(name, card):
    plan = make_plan(hardware.workload(name, "bf16"), card, "bf16")
    launches, kernels = MOST_IN_BF16[name]
    assert_within(plan, launches, kernels)


def small_gpt(layers, dropout=0.0):
    with using(HOST):
        gl.seed(0)
        model = gl.models.GPT(31, 16, layers, 2, 24, dropout)
        return model, training_step(model)


TOKENS = np.random.default_rng(0).integers(31, size=(2, 5, 16))


def test_equal_layers_share_kernels():
    three, six = (make_plan(graph_of(small_gpt(n)[1], *TOKENS), AVX2) for n in (3, 6))
    assert len(six.launches) > 1.7 * len(three.launches)
    assert len(six.kernels) == len(three.kernels)


@pytest.mark.parametrize("target", TARGETS)
def test_temporaries_are_reused(target):
    def chain(x, weight):
        for _ in range(20):
            x = gl.tanh(x @ weight)
        return x

    plan = make_plan(graph_of(chain, normal(64, 32), normal(32, 32)), TARGETS[target])
    assert plan.temporaries == [64 * 32 * 4] * 2


def test_state_is_updated_where_it_lies():
    average = nn.Buffer(normal(300, 70))
    graph = graph_of(lambda x: average.assign(0.9 * average + x).sum() * 0, normal(300, 70))
    assert sum(make_plan(graph, AVX2).temporaries) < 4 * average.size


def test_a_replay_allocates_nothing_and_builds_no_plan(device):
    if device == "reference":
        pytest.skip("The reference device has no plans.")
    model = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 3))
    step, batch = gl.compile(training_step(model)), (normal(5, 12), np.arange(5) % 3)
    losses = [step(*batch).item() for _ in range(3)]
    opened = gl.backends.choice.current_device()
    with (
        mock.patch.object(opened, "allocate", side_effect=AssertionError("allocated")),
        mock.patch.object(opened, "build_all", side_effect=AssertionError("compiled")),
        mock.patch.object(compiled, "make_plan", side_effect=AssertionError("planned")),
    ):
        losses += [step(*batch).item() for _ in range(20)]
    assert losses == sorted(set(losses), reverse=True)


def test_the_thread_count_changes_no_bit():
    def work(a, b, images, weights, table, rows):
        product = gl.tanh(a @ b / 30)
        features = F.conv2d(images, weights / 8, padding=1)
        loss = F.softmax(product, -1).var() + (features**2).mean() + gl.sin(table[rows]).sum()
        return [loss, product.sum(0), *gl.grad(loss, [a, b, weights, table])]

    shapes = [(301, 777), (777, 203), (9, 24, 24, 8), (16, 3, 3, 8), (1000, 96)]
    arrays = [*(normal(*shape) for shape in shapes), np.arange(5000) ** 2 % 1000]
    one, *others = (hardware.results_on(hardware.cpu(n), work, *arrays) for n in (1, 2, 5))
    for results in others:
        assert [x.tobytes() for x in results] == [x.tobytes() for x in one]


def chained_maps(library, x):
    for _ in range(1000):
        x = x * 0.999 + 0.001
    return x


def long_sum(library, *parts):
    return sum(parts[1:], parts[0])


def tall_stack(library, *parts):
    return library.stack(parts)


def chained_stencils(library, x):
    for _ in range(40):
        x = library.pad(x, ((1, 1), (1, 1)))
        x = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4
    return x


def chained_differences(library, x):
    for _ in range(60):
        x = x[1:] - x[:-1] * 0.1
    return x


def chained_views(library, x):
    for turn in range(100):
        x = x.reshape([(6, 35), (10, 21), (15, 14)][turn % 3]).T[::-1]
    return x


def chained_rolls(library, x):
    for _ in range(60):
        x = library.concatenate([x[3:], x[:3]])
    return x


def chained_pads(library, x):
    for _ in range(60):
        x = library.pad(x, ((1, 0), (0, 1)), constant_values=2)[:-1, 1:].T
    return x


def chained_gathers(library, x):
    order = library.arange(len(x)) * 7 % len(x)
    for _ in range(60):
        x = x[order]
    return x


def chained_squares(library, x):
    """Each value is used twice, so a walk that forgets what it has seen takes 2**100 steps."""
    for _ in range(100):
        x = library.maximum(x, x * 0.5)
    return x


def chained_mirrors(library, x):
    for _ in range(40):
        x = (x + x.T[::-1]) * 0.5
    return x


LARGE_GRAPHS = {
    chained_maps: [(37,)],
    long_sum: [(5, 7)] * 100,
    tall_stack: [(3,)] * 300,
    chained_stencils: [(9, 11)],
    chained_differences: [(100,)],
    chained_views: [(210,)],
    chained_rolls: [(37,)],
    chained_pads: [(70, 70)],
    chained_gathers: [(23, 3)],
    chained_squares: [(37,)],
    chained_mirrors: [(9, 9)],
}


@pytest.mark.parametrize("function", LARGE_GRAPHS, ids=lambda function: function.__name__)
def test_very_deep_and_very_wide_graphs(cpu, function):
    arrays = [normal(*shape, seed=n) for n, shape in enumerate(LARGE_GRAPHS[function])]
    (got,) = hardware.results_on(cpu, lambda *inputs: [function(gl, *inputs)], *arrays)
    assert_close(got, function(np, *arrays))
    plan = make_plan(graph_of(lambda *inputs: function(gl, *inputs), *arrays), SMALLEST_WEBGPU)
    assert max(kernel.bindings for kernel in plan.kernels) <= SMALLEST_WEBGPU.bindings


_PRINT_PLANS = """
import sys
clutter = [object() for _ in range(int(sys.argv[1]))][::3]  # sets of nodes go by address
from test_compiler import *
from gradloom.backends.cache import digest
from gradloom.render import host, nvptx, wgsl

for graph in [hardware.workload("cnn"), graph_of(small_gpt(1, 0.1)[1], *TOKENS)]:
    for target, renderer in [("cpu", host), ("cuda", nvptx), ("webgpu", wgsl)]:
        plan = make_plan(graph, TARGETS[target])
        print(plan, digest(*map(renderer.render, plan.kernels)))
"""


def test_plans_are_the_same_in_every_process():
    """Or the cache on disk would miss, and two runs could differ in their last bits."""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", _PRINT_PLANS, seed],
            cwd=Path(__file__).parent,
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)},
            text=True,
        )
        for seed in ("1", "77777")
    )
    assert "launches" in first and first == second
