"""einsum, padding and other functions that are written with simpler ones."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import compare, integers, normal, torch

import gradloom as gl
from gradloom.errors import ShapeError, UsageError

EQUATIONS = {
    "ij,jk": [(2, 3), (3, 4)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "ii": [(3, 3)],
    "iji->ji": [(3, 2, 3)],
    "iii->i": [(3, 3, 3)],
    "Ba": [(2, 3)],
    "i,j->ji": [(2,), (3,)],
    "bi,bi->b": [(2, 3), (2, 3)],
    "...ij, ...jk -> ...ik": [(5, 1, 2, 3), (4, 3, 2)],
    "i...->i": [(2, 3, 4)],
    "ij,ij->j": [(1, 3), (4, 3)],
    "bn,anm,bm->ba": [(2, 5), (3, 5, 4), (2, 4)],
    ",i->i": [(), (3,)],
    "ij,jk->ik": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(equation):
    arrays = [normal(*shape, seed=at) for at, shape in enumerate(EQUATIONS[equation])]
    compare(lambda *x: gl.einsum(equation, *x), lambda *x: torch.einsum(equation, *x), *arrays)


def test_einsum_keeps_types_and_finds_a_cheap_order():
    a, b = integers(9, 2, 3), integers(9, 3, 2)
    np.testing.assert_array_equal(gl.einsum("ij,jk", a, b), a @ b)
    assert gl.einsum("ij->i", gl.tensor(a, "float16")).dtype == "float16"
    ones = gl.ones(50_000)  # the first two alone would make a tensor too large to address
    assert gl.einsum("i,j,i,j", ones, ones, ones, ones).item() == 2.5e9


@pytest.mark.parametrize(
    ("equation", "error", "message"),
    [
        ("ij,ij", ShapeError, "'i' stands for axes of lengths 2 and 3"),
        ("i,jk", ShapeError, "one letter an axis"),
        ("ij", UsageError, "1 operands, but got 2"),
        ("ij,jk->ix", UsageError, "each letter once"),
        ("i.j,jk", UsageError, "at most one"),
    ],
)
def test_einsum_explains_a_wrong_equation(equation, error, message):
    with pytest.raises(error, match=message):
        gl.einsum(equation, normal(2, 3), normal(3, 2))


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
def test_padding_modes(mode):
    x = normal(1, 3, 4)
    for widths in [(0, 0), (2, 1), (0, 3)], [(2, 2), (9, 9), (4, 4)]:
        places = np.pad(np.arange(x.size).reshape(x.shape), widths, mode)
        compare(lambda x, w=widths: gl.pad(x, w, mode), lambda x, at=places: x.flatten()[at], x)


def test_rsqrt_logsumexp_trunc_and_nan_to_num():
    x = normal(3, 4)
    compare(gl.rsqrt, torch.rsqrt, abs(x), second=True)
    compare(lambda x: gl.logsumexp(x * 300, 1), lambda x: (x * 300).logsumexp(1), x)
    compare(gl.logsumexp, lambda x: x.logsumexp((0, 1)), x, second=True)
    ends = np.float32([[-np.inf, -np.inf], [np.inf, 1], [np.nan, 1], [-np.inf, -2.5]])
    np.testing.assert_array_equal(gl.logsumexp(ends, 1), [-np.inf, np.inf, np.nan, -2.5])
    np.testing.assert_array_equal(gl.trunc(ends), np.trunc(ends))
    np.testing.assert_array_equal(gl.nan_to_num(ends, neginf=-7), np.nan_to_num(ends, neginf=-7))


@pytest.mark.parametrize("offset", [0, 1, -2, 5, -5])
def test_diagonals(offset):
    x = normal(3, 2, 4)
    compare(lambda x: gl.diagonal(x, offset, 2, 0), lambda x: x.diagonal(offset, 2, 0), x)
    compare(lambda x: gl.diag(x, offset), lambda x: x.diag(offset), x[0, 0])
    np.testing.assert_array_equal(gl.diag(x[0], offset), np.diag(x[0], offset))
    np.testing.assert_allclose(gl.trace(x, offset), np.trace(x, offset), rtol=1e-6)


@pytest.mark.parametrize("order", [None, 0, 1, 2, 3.5, -1, np.inf, -np.inf])
def test_norms(order):
    x = normal(3, 4, 2)
    np.testing.assert_allclose(gl.norm(x, order, 1), np.linalg.norm(x, order, 1), rtol=1e-6)
    if order in (None, 1, -1, np.inf, -np.inf):
        expected = np.linalg.norm(x, order, (2, 0), keepdims=True)
        np.testing.assert_allclose(gl.norm(x, order, (2, 0), keepdims=True), expected, rtol=1e-6)
    if order in (1, 2, 3.5, np.inf):  # some points are equal, where the gradient is 0
        compare(lambda a, b: gl.cdist(a, b, order), lambda a, b: torch.cdist(a, b, order), x, x[0])


def test_distances_between_many_points_far_from_the_origin():
    a, b = normal(600, 64) + 1000, normal(500, 64) + 1000
    expected = torch.cdist(torch.tensor(a).double(), torch.tensor(b).double())
    np.testing.assert_allclose(gl.cdist(a, b), expected, rtol=1e-5)


def test_lines_and_grids():
    np.testing.assert_allclose(gl.linspace(1, 2, 4, False), np.linspace(1, 2, 4, False))
    ends = gl.compile(lambda a, b: gl.linspace(a, b, 7))(0.1, np.float32([0.7, -3]))
    np.testing.assert_allclose(ends, np.linspace(0.1, [0.7, -3], 7), atol=1e-6)
    for indexing in "xy", "ij":
        lines = normal(2), normal(3), normal(4)
        grids = gl.meshgrid(*lines, indexing=indexing)
        np.testing.assert_array_equal(grids, np.meshgrid(*lines, indexing=indexing))
    compare(gl.outer, torch.outer, normal(3), normal(2))


def test_results_whose_shape_depends_on_the_data():
    x = normal(4, 6).round()
    x[0, :2] = np.nan
    np.testing.assert_array_equal(gl.nonzero(x), np.nonzero(x))
    for given in x, x > 0, x[:0], x[1, :1]:
        for pair in zip(
            gl.unique(given, True, True, True), np.unique(given, True, True, True), strict=True
        ):
            np.testing.assert_array_equal(*pair)
    for function in gl.nonzero, gl.unique:
        with pytest.raises(UsageError, match=f"{function.__name__}'s result depends on the data"):
            gl.compile(function)(x)


def test_maths_functions_are_methods():
    x = np.float32([0.3, 1.5, 2.6])
    for name in "abs exp log sqrt rsqrt sin cos tanh erf floor round log1p square isnan".split():  # noqa: SIM905
        expected = getattr(torch.tensor(x), name)()
        np.testing.assert_allclose(getattr(gl.tensor(x), name)(), expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "int8", "bool"])
def test_other_libraries_take_a_copy_through_dlpack(dtype):
    x = gl.tensor([[1, 0, 1], [0, 0, 1]]).astype(dtype)
    for taken in torch.as_tensor(x), torch.from_dlpack(x):
        assert taken.dtype == getattr(torch, dtype) and taken.tolist() == x.tolist()
        taken.zero_()
    assert x.sum().item() == 3
    if dtype != "bfloat16":
        np.testing.assert_array_equal(np.from_dlpack(x.T), x.numpy().T, strict=True)
