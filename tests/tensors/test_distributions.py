"""Random draws have their distributions, by SciPy's tests, and repeat after a seed."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom.errors import UsageError

stats = pytest.importorskip("scipy.stats")
COUNT = 20_000


def assert_frequencies(draws, chances):
    counts, chances = np.bincount(draws, minlength=len(chances)), np.float64(chances)
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], chances[chances > 0] * len(draws)).pvalue > 1e-3


def test_integers_are_even_over_any_range():
    assert_frequencies(gl.random.integers(-2, 5, COUNT).numpy() + 2, [1 / 7] * 7)
    for limit in 3 * 2**22, 3 * 2**29, gl.tensor(3000):
        draws = gl.random.randint(limit, size=COUNT).numpy()
        assert_frequencies(draws // (int(limit) // 3), [1 / 3] * 3)
        assert_frequencies(draws % 4, [1 / 4] * 4)
    with pytest.raises(UsageError, match="not included"):
        gl.random.integers(3, 3)


def test_permutations():
    orders = np.array([gl.random.permutation(3).tolist() for _ in range(200)])
    assert_frequencies(np.unique(orders, axis=0, return_inverse=True)[1].ravel(), [1 / 6] * 6)
    x = np.arange(40).reshape(2, 20)
    shuffled = gl.random.permutation(x, axis=1).numpy()
    assert (np.sort(shuffled) == x).all() and (shuffled[1] == shuffled[0] + 20).all()
    assert (shuffled != x).any()


def test_bernoulli_and_categorical_draws():
    assert_frequencies(gl.random.bernoulli(0.2, COUNT).numpy().astype(int), [0.8, 0.2])
    chances = np.array([[0.5, 0, 0.125, 0.375], [0, 0.25, 0.75, 0]])
    with np.errstate(divide="ignore"):
        logits = np.log(chances) + 50
    many = gl.random.categorical(logits, (COUNT, 2))
    singly = gl.random.categorical(np.broadcast_to(logits.T, (COUNT, 4, 2)), axis=1)
    for draws in many.numpy(), singly.numpy():
        for row in range(2):
            assert_frequencies(draws[:, row], chances[row])


@pytest.mark.parametrize(("a", "b"), [(0.2, 0.5), (1, 1), (2, 7), (3000, 5000)])
def test_beta_and_gamma_draws(a, b):
    assert stats.kstest(gl.random.beta(a, b, COUNT).numpy(), stats.beta(a, b).cdf).pvalue > 1e-3
    assert (
        stats.kstest(gl.random.gamma(a, b, COUNT).numpy(), stats.gamma(a, scale=b).cdf).pvalue
        > 1e-3
    )


def test_a_beta_draw_refuses_a_gradient():
    a = gl.tensor(2.0)
    with pytest.raises(UsageError, match="no gradient"):
        gl.grad(gl.random.beta(a, 1), [a])


@pytest.mark.long
def test_compiled_draws_are_fresh_and_the_same_on_every_device(device):
    def draw():
        return gl.random.integers(1000, size=9), gl.random.permutation(9)

    compiled = gl.compile(draw)
    first, second = np.array(compiled()), np.array(compiled())
    assert (first != second).any()
    gl.use_device("reference")
    gl.seed(0)
    np.testing.assert_array_equal([draw(), draw()], [first, second])
