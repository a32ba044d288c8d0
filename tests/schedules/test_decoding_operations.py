"""What generation is made of: products with one row, and the key-value cache."""

import dataclasses

import hardware
import numpy as np
import pytest
from oracle import assert_close, normal
from simulator import Simulator

import gradloom as gl
from gradloom import nn
from gradloom.backends import choice
from gradloom.compiler.pipeline import make_plan
from gradloom.dtypes import DType
from gradloom.models import matrices
from gradloom.models.kv_cache import LayerCache, Past
from gradloom.models.matrices import PackedLinear
from gradloom.nn import functional as F
from gradloom.tensors.ops.kv_cache import attend_to_cache, write_rows


def test_writing_rows(device):
    table, values = normal(2, 6, 5), normal(2, 3, 5, seed=1)
    cache = nn.Buffer(table)

    @gl.compile
    def write(start):
        cache.assign(write_rows(cache, values, start))
        return write_rows(table, values, start)

    for start in 1, 4, -2, 9:
        cache.assign(table)
        expected = np.pad(table, ((0, 0), (2, 6), (0, 0)))
        expected[:, start + 2 : start + 5] = values
        for got in write(gl.tensor(start)), cache:
            np.testing.assert_array_equal(got.numpy(), expected[:, 2:8])


def test_a_write_in_place_touches_only_its_rows():
    cache = nn.Buffer(np.zeros((3, 4096, 64), np.float32))

    def step(row, start):
        cache.assign(write_rows(cache, row, start))
        return cache[:, :2].sum()

    graph = hardware.graph_of(step, normal(3, 1, 64), np.zeros(1, np.int32))
    plan = make_plan(graph, hardware.LARGE_CARD)
    assert sum(kernel.groups for kernel in plan.kernels) <= 2 and not plan.temporaries


@pytest.mark.parametrize(("count", "size", "rows"), [(1, 16, 1300), (5, 6, 9), (3, 20, 300)])
def test_attention_to_a_cache(device, count, size, rows):
    query, keys, values = normal(2, 6, count, size), *normal(2, 2, 2, rows, size)
    attend = gl.compile(lambda *operands: attend_to_cache(*operands, 0.7))
    for start in 0, 3, rows - count:
        hidden = np.arange(rows) > start + np.arange(count)[:, None]
        scores = np.where(hidden, -np.inf, query @ keys.repeat(3, 1).mT * 0.7)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        expected = weights / weights.sum(-1, keepdims=True) @ values.repeat(3, 1)
        # What lies past the last row that is seen must never be read.
        spoilt = (np.where(hidden[-1, :, None], np.nan, x) for x in (keys, values))
        assert_close(attend(query, *spoilt, gl.tensor(start)).numpy(), expected, 1e-5)


def decoding_step(window):
    """A token's query, key and value come from one product. Its key is changed on the way."""

    def step(x, weight, keys, values, start):
        heads = (x @ weight.T).reshape(1, 4, 1, 24)
        keys, values = (table.astype("float16") for table in (keys, values))
        keys = write_rows(keys, gl.flip(heads[:, 2:3], -1) * 2, start)
        values = write_rows(values, heads[:, 3:], start)
        return [attend_to_cache(heads[:, :2], keys, values, start, 0.2, window)]

    return step


@pytest.mark.parametrize(("rows", "window"), [(1100, None), (300, 70)])
def test_a_token_attends_to_its_own_row_with_exchanges_between_threads(rows, window):
    tables = normal(2, 1, 1, rows, 24)
    operands = normal(1, 64), normal(96, 64) / 8, *tables, np.int32([rows - 150])
    simulator = Simulator(has_warpgroups=False)
    hardware.assert_matches_reference(simulator, decoding_step(window), *operands)


def gated_layer(format, rows, k):
    """Two matvecs with a norm before them and maps after them, and NumPy's answer."""
    layers = [
        PackedLinear((rows, k), format) if format != "f32" else nn.Linear(k, rows, False)
        for _ in "ab"
    ]
    for seed, layer in enumerate(layers):
        matrices.fill(layer, normal(rows, k, seed=seed) / 8)
    x, gain = normal(1, k, seed=2) + 1, normal(k, seed=3)

    def run(x):
        normed = F.layer_norm(x, k, gain)
        return gl.tanh(layers[0](normed)) * layers[1](normed)

    normed = (x - x.mean()) / np.sqrt(x.var() + 1e-5) * gain.astype(float)
    first, second = (normed @ matrices.values_of(layer).T for layer in layers)
    return run, x, np.tanh(first) * second


FORMATS = ["f32", "bf16", "f16", "int8", "q8", "q4"]


@pytest.mark.parametrize(
    "format",
    [pytest.param(x, marks=[pytest.mark.long] * (x not in ("f16", "q4"))) for x in FORMATS],
)
def test_matvecs_with_exchanges_between_threads(monkeypatch, format):
    simulator = Simulator(has_warpgroups=False)
    # With one processor, a team takes several rows even of a small matrix.
    simulator.capabilities = dataclasses.replace(simulator.capabilities, processors=1)
    monkeypatch.setattr(choice, "_current", simulator)
    run, x, expected = gated_layer(format, 37, 1024 if format != "f16" else 96)
    assert_close(gl.compile(run)(x).numpy(), expected, 1e-5)


def test_matvecs(device):
    run, x, expected = gated_layer("bf16", 70, 576)
    assert_close(gl.compile(run)(x).numpy(), expected, 1e-5)


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("rows", "k"), [(1, 64), (301, 96), (9001, 2048), (67, 11008)])
def test_matvecs_of_many_sizes(device, format, rows, k):
    run, x, expected = gated_layer(format, rows, k)
    assert_close(gl.compile(run)(x).numpy(), expected, 3e-5)


def test_a_token_takes_five_launches_in_each_layer():
    def launches(layers):
        model = gl.models.Llama(50, 64, layers, 4, 64, key_heads=2, hidden=96, weights="bf16")
        caches = [LayerCache.empty(2, 64, 16, DType.FLOAT16) for _ in range(layers)]

        def step(ids, start):
            return model.logits(model.read(ids, [Past(x, start[0]) for x in caches], start[0]))

        graph = hardware.graph_of(step, np.zeros((1, 1), np.int32), np.zeros(1, np.int32))
        return len(make_plan(graph, hardware.LARGE_CARD).launches)

    gl.use_device("reference")
    assert launches(4) - launches(2) == 2 * 5
