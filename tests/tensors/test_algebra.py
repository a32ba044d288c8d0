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
