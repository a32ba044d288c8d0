"""Graphs in which 16-bit values or alignment padding could give a wrong number."""

import functools

import hardware
import numpy as np
import pytest
from oracle import normal
from simulator import Simulator

import gradloom as gl
from gradloom.backends.choice import current_device
from gradloom.backends.reference import HOST
from gradloom.nn import functional as F


@functools.cache
def card():
    return hardware.limited(Simulator(has_warpgroups=True), poisons=True)


def in_bf16(function, *arrays):
    with hardware.using(card()):
        return [x.numpy() for x in gl.compile(function, precision="bf16")(*arrays)]


def assert_near_float32(function, *arrays, tolerance):
    expected = hardware.results_on(HOST, function, *arrays)
    for got, wanted in zip(in_bf16(function, *arrays), expected, strict=True):
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("side", [1, 2])
@pytest.mark.parametrize("activation", [F.relu, F.gelu, lambda x: x])
def test_max_pooling_passes_on_all_of_its_gradient(activation, side):
    """The stored maximum is rounded, so it equals an element only if that is rounded too."""

    def gradient(images, weight, bias):
        hidden = activation(F.conv2d(images, weight, bias, padding=1))
        return gl.grad((F.max_pool2d(hidden, side).reshape(-1, 16) @ gl.eye(16)).sum(), [hidden])

    (shares,) = in_bf16(gradient, normal(2, 8, 8, 3), normal(16, 3, 3, 3), normal(16))
    windows = shares.reshape(2, 8 // side, side, 8 // side, side, 16)
    np.testing.assert_array_equal(windows.sum((2, 4)), 1)


@pytest.mark.parametrize("view", [lambda x: x[:, 40:80], lambda x: x.reshape(-1, 40)])
def test_an_operand_that_cuts_through_padded_heads(view):
    def layers(x, weight, other):
        hidden = x @ weight / 16
        heads = hidden.reshape(1, 32, 2, 60).swapaxes(1, 2)
        return [F.scaled_dot_product_attention(heads, heads, heads), view(hidden) @ other]

    assert_near_float32(layers, normal(32, 32), normal(32, 120), normal(40, 24), tolerance=2**-7)


def test_an_outer_product_of_positions_keeps_its_digits():
    def rotations(frequencies):
        return [gl.cos(frequencies[:, None] @ gl.arange(2048.0)[None])]

    assert_near_float32(rotations, np.geomspace(1, 1e-4, 16, dtype=np.float32), tolerance=1e-5)


@pytest.mark.parametrize("is_returned", [False, True])
def test_a_selection_equals_what_it_selected(is_returned):
    def layers(x, weight):
        hidden = x @ weight * 0.3
        larger = gl.maximum(hidden, hidden[::-1])
        results = [(larger == hidden).sum(), larger @ weight]
        return [*results, hidden] if is_returned else results

    count, *_ = in_bf16(layers, normal(32, 32), normal(32, 32, seed=1))
    assert 512 <= count < 530  # one of each pair, and both where they round to the same number


def test_results_that_are_joined_keep_their_digits():
    def heads(x, weight):
        return [gl.stack([x @ weight, x @ weight.T], 1)]

    exact = (np.round(normal(32, 32, seed=seed) * 16) / 16 for seed in range(2))  # in bfloat16
    assert_near_float32(heads, *exact, tolerance=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_widened_tensors_are_multiplied_in_true_float32(device, dtype):
    def products(x):
        x = x.astype(dtype).astype("float32")
        padded = gl.pad(x, ((0, 0), (0, 0), (0, 4)), constant_values=0.3)
        return [padded @ padded.swapaxes(1, 2), F.scaled_dot_product_attention(x, x, x)]

    hardware.assert_matches_reference(current_device(), products, normal(2, 20, 12))


@pytest.mark.parametrize("has_layer_scale", [False, True])
def test_a_bias_before_many_batch_norms_gathers_no_roundings(has_layer_scale):
    """The norms cancel the bias, so its true gradient is zero and all that is left is rounding."""

    def gradients(x, weight, bias, scale, shares):
        def block(stream, inputs, bias=None):
            branch = F.linear(inputs, weight, bias)
            return stream + (branch * scale if has_layer_scale else branch)

        def normed(stream):
            return F.batch_norm(stream, None, None, training=True)

        first = stream = block(x @ gl.eye(32), x, bias)
        for _ in range(24):
            stream = block(stream, normed(stream))
        return gl.grad((normed(stream) @ weight * shares).sum(), [bias, first])

    x, shares = normal(64, 32), normal(64, 32, seed=1)
    arrays = x, normal(32, 32) / 64, normal(32) / 8, 1 + normal(32, seed=2) / 8, shares
    _, terms = hardware.results_on(HOST, gradients, *arrays)
    got, _ = in_bf16(gradients, *arrays)
    assert np.linalg.norm(got) <= 2**-9 * np.linalg.norm(terms)  # about one rounding of each term
