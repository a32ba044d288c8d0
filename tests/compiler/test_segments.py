"""Scatters with so many items for each copy of the table that a GPU sorts them."""

import numpy as np
import pytest
from oracle import assert_close

import gradloom as gl
from gradloom.nn import functional as F


def skewed_ids(generator, count, rows):
    ids = generator.zipf(1.1, count) % rows
    ids[: count // 3] = rows - 1  # a segment that spans many chunks, and some of the next level's
    return generator.permutation(ids).astype(np.int32)


@pytest.mark.parametrize(
    ("count", "rows", "width"),
    [
        (5000, 70_000, 8),
        pytest.param(40_001, 30_000, 3, marks=pytest.mark.long),
        pytest.param(1025, 600_000, 1, marks=pytest.mark.long),
        pytest.param(2049, 1500, 400, marks=pytest.mark.long),
    ],
)
def test_the_gradient_of_an_embedding_with_skewed_ids(device, count, rows, width):
    generator = np.random.default_rng(count)
    ids = skewed_ids(generator, count, rows)
    slopes = generator.standard_normal((count, width), np.float32)
    slopes[np.argmin(ids)] = np.inf  # which must reach no other row
    expected = np.zeros((rows, width))
    np.add.at(expected, ids, slopes)

    @gl.compile
    def gradient(table, ids, slopes):
        return gl.grad((F.embedding(ids, table) * slopes).sum(), [table])[0]

    first, second = (gradient(gl.zeros((rows, width)), ids, slopes).numpy() for _ in range(2))
    assert_close(first, expected, 1e-5)
    np.testing.assert_array_equal(first, second)


def test_counting_many_numbers_into_many_bins(device):
    ids = skewed_ids(np.random.default_rng(0), 1100, 600_000)
    counts = gl.compile(lambda x: gl.bincount(x, length=600_000))(ids)
    np.testing.assert_array_equal(counts.numpy(), np.bincount(ids))
