"""What generation is made of: products with one row, and the key-value cache."""

import hardware
import numpy as np
import pytest
from oracle import assert_close, normal
from simulator import Simulator

import gradloom as gl
from gradloom import nn
from gradloom.compiler.pipeline import make_plan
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


def test_attention_to_a_cache_in_parts_with_exchanges_between_threads():
    def attend(query, keys, values, start):
        return [attend_to_cache(query, keys, values, start, 0.7)]

    operands = normal(1, 2, 1, 8), *normal(2, 1, 1, 1100, 8), np.int32([900])
    hardware.assert_matches_reference(Simulator(has_warpgroups=False), attend, *operands)
