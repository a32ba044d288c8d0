"""What generation is made of: packed weights, products with one row, and the key-value cache."""

import hardware
import numpy as np
import pytest
from oracle import assert_close, integers, normal
from simulator import Simulator

import gradloom as gl
from gradloom import nn
from gradloom.compiler.pipeline import make_plan
from gradloom.tensors.ops.kv_cache import attend_to_cache, write_rows
from gradloom.tensors.ops.packed import Packing, unpack


def words_of(numbers):
    data = numbers.tobytes()
    return np.frombuffer(data + bytes(-len(data) % 4), np.int32)


def bfloat16(values):
    """(its words, its values)"""
    bits = values.view(np.uint32) >> 16
    return words_of(bits.astype(np.uint16)), (bits << 16).view(np.float32)


def test_every_packed_number(device):
    every = np.arange(2**16, dtype=np.uint16)
    expected = {
        Packing.BFLOAT16: (every.astype(np.uint32) << 16).view(np.float32),
        Packing.FLOAT16: every.view(np.float16).astype(np.float32),
        Packing.INT8: every.view(np.int8).astype(np.float32),
    }

    @gl.compile
    def unpacked(words):
        whole = [unpack(words, packing, values.shape) for packing, values in expected.items()]
        return [(x, x[1::3]) for x in whole]

    for (whole, strided), values in zip(unpacked(words_of(every)), expected.values(), strict=True):
        is_normal = ~(np.abs(values) < 1.2e-38) | (values == 0)  # a device may flush the others
        np.testing.assert_array_equal(whole.numpy()[is_normal], values[is_normal])
        np.testing.assert_array_equal(
            strided.numpy()[is_normal[1::3]], values[1::3][is_normal[1::3]]
        )


@pytest.mark.parametrize("width", [96, 67])
def test_packed_weights_in_products_and_lookups(device, width):
    words, weights = bfloat16(normal(37, width))
    x, ids = normal(5, width), integers(0, 37, 4)

    @gl.compile
    def results(words, x, ids):
        matrix = unpack(words, Packing.BFLOAT16, (37, width))
        product = x @ matrix.T
        return (x[:1] * 2) @ matrix.T, product, *gl.grad((product**2).sum(), [x]), matrix[ids]

    expected = 2 * x[:1] @ weights.T, x @ weights.T, 2 * x @ weights.T @ weights, weights[ids]
    for got, wanted in zip(results(words, x, ids), expected, strict=True):
        assert_close(got.numpy(), wanted, 1e-5)


@pytest.mark.parametrize("rows", [1, 50])
def test_packed_weights_are_never_stored_whole(rows):
    def product(words, x):
        return x @ unpack(words, Packing.FLOAT16, (512, 512)).T

    graph = hardware.graph_of(product, np.zeros(512 * 256, np.int32), normal(rows, 512))
    for capabilities in hardware.AVX2, hardware.SMALLEST_WEBGPU:
        assert sum(make_plan(graph, capabilities).temporaries) < 512 * 512 * 2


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


def test_attention_to_a_cache_in_parts_with_exchanges_between_threads():
    def attend(query, keys, values, start):
        return [attend_to_cache(query, keys, values, start, 0.7)]

    operands = normal(1, 2, 1, 8), *normal(2, 1, 1, 1100, 8), np.int32([900])
    hardware.assert_matches_reference(Simulator(has_warpgroups=False), attend, *operands)
