"""Sorts, scatters and what is built on them, against NumPy and PyTorch."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import compare, integers, normal, torch

import gradloom as gl
from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError


def awkward(*shape):
    """Many ties, both zeros, infinities and NaN."""
    choices = np.float32([0.0, -0.0, 1, -1, 2.5, np.inf, -np.inf, np.nan, -np.nan, *normal(20)])
    return choices[integers(len(choices), *shape)]


def stable_order(x, descending=False):
    return torch.argsort(torch.tensor(x), dim=-1, descending=descending, stable=True).numpy()


def test_the_merge_sort_is_stable_on_every_device(device):
    long, short = awkward(3, 77), awkward(5, 9)
    whole = np.int32([[2**31 - 1, -(2**31), 0, -(2**31), 7] * 14])

    @gl.compile
    def orders(long, short, whole):
        return gl.argsort(long), gl.argsort(short * 2, descending=True), gl.topk(whole, 70).indices

    expected = stable_order(long), stable_order(short, True), stable_order(whole, True)
    for pair in zip(orders(long, short, whole), expected, strict=True):
        np.testing.assert_array_equal(*pair)


@pytest.mark.long
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 64), (2, 65), (7, 1000), (2, 50_257), (1, 2**20 + 3)]
)
def test_sorts_of_many_lengths(device, shape):
    x = np.where(normal(*shape) > 0, awkward(*shape), normal(*shape, seed=1))
    np.testing.assert_array_equal(gl.argsort(x), stable_order(x))
    k = min(shape[1], 40)
    np.testing.assert_array_equal(gl.topk(x, k).indices, stable_order(x, True)[:, :k])


def test_sorted_values_and_their_gradients():
    x = normal(4, 6, 3)
    compare(lambda x: gl.sort(x, 1), lambda x: x.sort(1).values, x)
    compare(lambda x: gl.sort(x, None, descending=True), lambda x: -(-x).flatten().sort()[0], x)
    compare(lambda x: gl.topk(x, 2, 0)[0], lambda x: x.topk(2, 0)[0], x)
    compare(lambda x: gl.topk(x, 2, largest=False)[0], lambda x: x.topk(2, largest=False)[0], x)
    compare(lambda x: gl.median(x, 1), lambda x: x.quantile(0.5, 1), x)
    x[0, 0, 0] = np.nan
    np.testing.assert_allclose(
        gl.median(x, (0, 1), keepdims=True), np.median(x, (0, 1))[None, None]
    )
    for dtype in "bool", "uint8", "float16":
        given = gl.tensor([3, 0, 1]).astype(dtype)
        np.testing.assert_array_equal(gl.sort(given), np.sort(given.numpy()), strict=True)
    assert gl.sort(gl.zeros((2, 0))).shape == gl.topk(x[0, :2], 0).values.shape == (2, 0)
    with pytest.raises(ShapeError, match="k up to 3"):
        gl.topk(x, 4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted(side):
    for length in 0, 1, 8, 37:
        a, v = np.sort(awkward(length)), awkward(5, 11)
        np.testing.assert_array_equal(gl.searchsorted(a, v, side), np.searchsorted(a, v, side))
    rows, v = np.sort(integers(9, 3, 6)), integers(9, 3, 4)
    expected = [np.searchsorted(*pair, side) for pair in zip(rows, v, strict=True)]
    np.testing.assert_array_equal(gl.searchsorted(rows, v, side), expected)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize("reduce", [None, "sum", "prod", "max", "min"])
def test_scatters_give_numpys_values(reduce, dtype):
    x, indices = (normal(2, 7, 3) * 3).astype(dtype), integers(9, 4, 5) - 4
    values = (normal(2, 4, 5, 3) * 2).astype(dtype)
    expected = x.copy()
    if reduce is None:
        expected[:, indices] = values
    else:
        combine = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
        combine[reduce].at(expected, (slice(None), indices), values)
    result = gl.scatter(x, indices, values, 1, reduce=reduce)
    assert result.dtype == dtype
    np.testing.assert_allclose(result, expected, rtol=1e-5)


@pytest.mark.parametrize("reduce", ["sum", "prod", "max", "min"])
def test_gradients_of_reducing_scatters(reduce):
    theirs = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    compare(
        lambda x, at, values: gl.put_along_axis(x, at, values, 0, reduce=reduce),
        lambda x, at, values: x.scatter_reduce(0, at, values, theirs),
        *(normal(4, 3).round(), integers(4, 9, 3), normal(9, 3).round()),
    )


def test_scatters_in_a_compiled_step(device):
    def ours(x, at, values):
        return gl.scatter(x, at, values), gl.scatter_add(x, at, values)

    def theirs(x, at, values):  # the first and the last index are equal, and the last one wins
        return x.index_copy(0, at[1:], values[1:]), x.index_add(0, at, values)

    compare(ours, theirs, normal(6, 5), np.array([3, 0, 5, 3]), normal(4, 5))


def test_integer_sums_are_exact_or_refused():
    big = 2**30 + 1
    assert gl.scatter_add([1, 2], [0, 0, 1], [big, -3, big]).tolist() == [big - 2, big + 2]
    with pytest.raises(RangeError, match="does not fit int32"):
        gl.scatter_add([0], [0, 0], big)


def test_bins_and_segments():
    ids, weights = integers(7, 50), normal(50)
    np.testing.assert_array_equal(gl.bincount(ids, minlength=9), np.bincount(ids, minlength=9))
    summed = gl.compile(lambda *given: gl.bincount(*given, length=7))(ids, weights)
    np.testing.assert_allclose(summed, np.bincount(ids, weights), rtol=1e-6)
    assert gl.segment_sum([[1, 2], [3, 4], [5, 6]], [2, 0, 2], 3).tolist() == [
        [3, 4],
        [0, 0],
        [6, 8],
    ]
    with pytest.raises(UsageError, match="Pass length="):
        gl.compile(gl.bincount)(ids)
    with pytest.raises(RangeError, match=r"3 bins or segments.*-1"):
        gl.bincount([2, -1])


def test_a_scatter_refuses_what_does_not_fit():
    with pytest.raises(RangeError, match="Index 3 is out of range"):
        gl.scatter(gl.zeros(3), [3], 1)
    with pytest.raises(ShapeError, match="put_along_axis moves single elements"):
        gl.scatter_add(gl.zeros((4, 2)), integers(4, 2, 2), gl.ones((2, 2)))
    with pytest.raises(ShapeError, match=r"take would give, \(2, 3\)"):
        gl.scatter(gl.zeros((4, 3)), [0, 1], normal(2))
    with pytest.raises(DTypeError, match="float32 values into a tensor of int32"):
        gl.scatter_add([1, 2], [0], 0.5)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*gains nothing from 16 bits")
def test_a_router_in_a_scan_and_in_mixed_precision(device):
    """Small whole numbers, whose products 16 bits hold exactly."""
    x, weights = np.float32(integers(3, 4, 32, 16)), np.float32(integers(3, 16, 80))

    @gl.compile(precision="bf16")
    def routes(x, weights):
        stepped = gl.scan(lambda carry, rows: (carry, gl.topk(rows @ weights, 3)), 0.0, x)[1]
        return gl.topk(x @ weights, 3), stepped

    for values, indices in routes(x, weights):
        np.testing.assert_array_equal(indices, stable_order(x @ weights, True)[..., :3])
        np.testing.assert_array_equal(values, -np.sort(-x @ weights)[..., :3])
