"""Large initial weights, which are drawn on the device that first uses them."""

import copy
import tracemalloc

import hardware
import numpy as np
import pytest
from scipy import stats

import gradloom as gl
from gradloom import nn, optim


def large_layers(seed=0):
    gl.seed(seed)
    return nn.Linear(1025, 513), nn.Embedding(513, 1025)


def test_a_seed_gives_the_same_bits_on_every_device(device):
    with hardware.using(hardware.HOST):
        expected = [layer.weight.numpy() for layer in large_layers()]
    for layer, values in zip(large_layers(), expected, strict=True):
        assert layer.weight.numpy().tobytes() == values.tobytes()


def test_the_draws_have_their_distributions_and_are_independent():
    bound = 1025**-0.5
    (uniform, normal), (other, _) = (
        [layer.weight.numpy().ravel() for layer in large_layers(seed)] for seed in (0, 1)
    )
    assert stats.kstest(uniform, "uniform", (-bound, 2 * bound)).pvalue > 0.001
    assert stats.kstest(normal, "norm").pvalue > 0.001
    assert normal.std() == pytest.approx(1, abs=0.004) and abs(stats.kurtosis(normal)) < 0.03
    correlations = np.corrcoef([uniform, normal, other, np.roll(normal, 1)])
    assert np.abs(correlations - np.eye(4)).max() < 0.006


def test_weights_take_no_memory_until_they_are_used():
    tracemalloc.start()
    nn.Linear(4096, 4096), nn.Embedding(4096, 4096)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20


def test_a_step_leaves_earlier_reads_and_copies_of_an_undrawn_weight_alone():
    with hardware.using(hardware.cpu()):
        layer, _ = large_layers()
        read, copied = layer.weight.detach(), copy.deepcopy(layer)
        optimizer = optim.SGD([layer.weight], lr=1, momentum=0.5)
        gl.compile(lambda: optimizer.minimize(layer.weight.sum()))()
        assert np.array_equal(read.numpy(), copied.weight.numpy())
        assert np.array_equal(layer.weight.numpy(), read.numpy() - 1)
