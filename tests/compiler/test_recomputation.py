"""Activations that the backward pass makes again: the gradients stay, and memory is saved."""

from unittest import mock

import hardware
import numpy as np
import pytest
from conftest import DEVICES, require
from oracle import assert_close, integers, normal
from simulator import Simulator

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends import compiled
from gradloom.backends.reference import HOST
from gradloom.compiler import pipeline
from gradloom.compiler.comparisons import compared_with_themselves
from gradloom.compiler.fusion import recomputation
from gradloom.dtypes import FLOATS
from gradloom.graph.node import topological_order
from gradloom.graph.ops import Op
from gradloom.nn import functional as F


class Gated(nn.Module):
    def __init__(self):
        self.norm = nn.RMSNorm(32)
        self.gate, self.up, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def transformer():
    return gl.models.GPT(19, 16, 2, 2, 32), integers(0, 19, 3, 16), integers(0, 19, 3, 16, seed=1)


def gated():
    model = nn.Sequential(nn.Linear(16, 32), Gated(), Gated(), nn.Linear(32, 19))
    return model, normal(50, 16), integers(0, 19, 50)


class Residual(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(*normed_convolution(), nn.SiLU(), *normed_convolution())
        self.shortcut = nn.Sequential(*normed_convolution())

    def forward(self, x):
        return F.relu(self.layers(x) + self.shortcut(x))


def normed_convolution():
    return nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)


def convolutional():
    """A max pool's gradient compares its input with the maximum, which needs the very same bits."""
    stem = *normed_convolution(), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = *normed_convolution(), nn.ReLU(), Residual(), Residual()
    model = nn.Sequential(*stem, *blocks, nn.Flatten(), nn.Linear(1024, 19))
    return model, normal(4, 16, 16, 16), integers(0, 19, 4)


def trained(make, precision="f32"):
    """The weights' change in two steps, which overwrite what the recomputation also reads."""
    gl.seed(0)
    model, *batch = make()
    before = [x.numpy() for x in model.parameters()]
    step = hardware.training_step(model, optim.SGD(model.parameters(), lr=0.5))
    step = gl.compile(step, precision=precision)
    for _ in range(2):
        step(*batch)
    changes = zip(model.parameters(), before, strict=True)
    return np.concatenate([(new.numpy() - old).ravel() for new, old in changes])


@pytest.fixture(params=[x for x in DEVICES if x != "reference"])
def compiled_device(request):
    require(request.param)


@pytest.fixture
def _at_any_size(monkeypatch):
    monkeypatch.setattr(recomputation, "_SMALLEST", 1024)
    monkeypatch.setattr(recomputation, "_MUCH_MEMORY", 0)
    monkeypatch.setattr(recomputation, "_SHARE_WORTH_SAVING", 0)
    monkeypatch.setattr(compiled, "plan_key", lambda *_: None)  # other tests have these graphs
    with mock.patch.object(recomputation, "substitute", wraps=recomputation.substitute) as rewrite:
        yield
    assert any(call.args[1] for call in rewrite.call_args_list), "Nothing was recomputed."


@pytest.mark.usefixtures("_at_any_size")
def test_training_is_the_same_with_poison_in_free_memory():
    with hardware.using(HOST):
        expected = trained(gated)
    with hardware.using(hardware.cpu(poisons=True)):
        assert_close(trained(gated), expected, 1e-4)


@pytest.mark.long
@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("make", [gated, transformer, convolutional])
def test_training_is_the_same_on_every_device(compiled_device, make):
    got = trained(make)
    with hardware.using(HOST):
        assert_close(got, trained(make), 1e-4)


@pytest.mark.long
@pytest.mark.usefixtures("_at_any_size")
@pytest.mark.parametrize("make", [gated, transformer, convolutional])
def test_bfloat16_loses_no_digits_by_it(make):
    with hardware.using(HOST):
        expected = trained(make)
    with hardware.using(Simulator(True)):
        error = np.linalg.norm(trained(make, "bf16") - expected)
        with mock.patch.object(pipeline, "recompute_activations", lambda results, _: results):
            assert error < 1.1 * np.linalg.norm(trained(make, "bf16") - expected)


class MarksItsWinner(Gated):
    """The mark has no gradient, so only the forward pass compares."""

    def forward(self, x):
        gate = F.silu(opened := self.gate(x))
        marks = gl.where(gate == gate.max(-1, keepdims=True), 9.0, 0.0)
        return x + self.down(gate * F.gelu(opened) + marks)


@pytest.mark.usefixtures("_at_any_size")
def test_a_value_that_is_made_again_is_not_compared_with_its_first_maximum():
    """A driver with fast maths may round the two differently, and then no element would win."""

    def checked(results, groups):
        leaner = recomputation.recompute_activations(results, groups)
        comparisons = [x for x in topological_order(leaner) if x.op is Op.EQUAL]
        comparisons = [x for x in comparisons if x.operands[0].dtype in FLOATS and x.size == 2400]
        assert comparisons and all(compared_with_themselves([x]) for x in comparisons)
        return leaner

    with hardware.using(HOST):
        model = nn.Sequential(nn.Linear(16, 32), MarksItsWinner(), Gated(), Gated())
        step = hardware.training_step(model)
    graph = hardware.graph_of(step, normal(50, 16), integers(0, 32, 50), precision="bf16")
    with mock.patch.object(pipeline, "recompute_activations", checked):
        pipeline.make_plan(graph, hardware.AMPERE, "bf16")


def temporary_bytes(model, *batch, precision):
    with hardware.using(HOST):
        graph = hardware.graph_of(hardware.training_step(model), *batch, precision=precision)
    return sum(pipeline.make_plan(graph, hardware.LARGE_CARD, precision).temporaries)


def test_gelu_is_made_again_only_in_a_step_that_is_short_of_memory():
    def kept_a_sequence(batch):
        tokens, model = np.zeros((batch, 256), np.int32), gl.models.GPT(65, 256, 6, 6, 384)
        return temporary_bytes(model, tokens, tokens, precision="f32") / batch

    with hardware.using(HOST):
        five_results = 5 * 256 * 1536 * 4
        assert kept_a_sequence(128) < kept_a_sequence(64) - 0.9 * five_results


class Gate(nn.Module):
    def forward(self, x):
        return x * F.hardsigmoid(x)


def test_a_gate_after_a_norm_is_not_kept():
    """Its gradient is in a product's epilogue, though the norm's gradient reads its input later."""
    with hardware.using(HOST):
        layers = [x for _ in range(12) for x in (*normed_convolution(), Gate())]
        model = nn.Sequential(*layers, nn.AvgPool2d(64), nn.Flatten())
    images, labels = np.zeros((64, 64, 64, 16), np.float32), np.zeros(64, np.int32)
    # A layer keeps its convolution's result and its own.
    assert temporary_bytes(model, images, labels, precision="bf16") < 2.4 * 12 * 2 * images.size


def test_a_large_gpt_does_not_keep_the_results_of_gelu():
    layers, width, tokens = 6, 768, np.zeros((32, 1024), np.int32)
    with hardware.using(HOST):
        step = hardware.training_step(gl.models.GPT(64, 1024, layers, 12, width))
    graph = hardware.graph_of(step, tokens, tokens, precision="bf16")
    plan = pipeline.make_plan(graph, hardware.LARGE_CARD, "bf16")
    # For each token and unit of width, a layer keeps 8 bytes of its residual stream, 4 of its
    # norms, 8 for attention and 8 of GELU's input. GELU's result would be 8 more.
    assert sum(plan.temporaries) < 33 * layers * width * tokens.size
