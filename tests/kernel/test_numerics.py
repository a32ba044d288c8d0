"""Results that must not depend on how a driver rounds, nor on an infinity or a wrapped integer."""

import os

import numpy as np
import pytest
from oracle import assert_close, eager_and_compiled, normal

import gradloom as gl
from gradloom.nn import functional as F

INF, NAN = np.inf, np.nan
INT32_MAX = 2**31 - 1


def compiled(function, *arrays):
    return [x.numpy() for x in gl.compile(function)(*map(gl.tensor, arrays))]


@pytest.mark.skipif("POCL_EXTRA_BUILD_FLAGS" not in os.environ, reason="For `make fast-maths`.")
def test_the_fast_maths_run_really_has_fast_maths():
    import pyopencl as cl

    (platform,) = (x for x in cl.get_platforms() if "Portable" in x.name)
    source = "#ifdef __FAST_RELAXED_MATH__\nkernel void fast(global int* x) { *x = 1; }\n#endif\n"
    program = cl.Program(cl.Context(platform.get_devices()), source).build(cache_dir=False)
    assert program.kernel_names == "fast"


# A value that is compared with itself.


def test_the_extreme_of_computed_values_is_found(device):
    x = np.random.default_rng(0).normal(size=(64, 5001)).astype(np.float32)

    def positions(x):
        squares, cubes = x * x * 0.3, gl.tanh(x * 0.1) * x * x / 7
        matches = (squares == squares.max(1, keepdims=True)).sum(1)
        return squares.argmax(1), cubes.argmin(1), squares.argmax(0), matches

    by_row, lowest, by_column, matches = compiled(positions, x)
    assert by_row.tolist() == np.abs(x).argmax(1).tolist()
    assert lowest.tolist() == x.argmin(1).tolist()
    assert by_column.tolist() == np.abs(x).argmax(0).tolist()
    assert matches.tolist() == [1] * 64


def test_an_element_picked_by_a_mask_equals_itself(device):
    def matches(x, labels):
        scores = gl.tanh(x * 0.1) * x / 7
        own = gl.where(gl.arange(5001) == labels[:, None], scores, 0).sum(-1, keepdims=True)
        return [(scores == own).any(-1)]

    assert compiled(matches, normal(64, 5001), np.arange(64) * 79)[0].all()


def test_the_gradient_of_a_computed_maximum_reaches_the_winner(device):
    x = normal(16, 5001)
    images = normal(2, 14, 14, 5)

    def gradients(x, images):
        pooled = F.max_pool2d(images * images * 0.3, 7)
        return gl.grad((x * x * 0.3).max(1).sum() + pooled.sum(), [x, images])

    def at_largest(values, axes):
        return 0.6 * values * (np.abs(values) == np.abs(values).max(axes, keepdims=True))

    of_rows, of_images = compiled(gradients, x, images)
    assert_close(of_rows, at_largest(x, 1))
    windows = images.reshape(2, 2, 7, 2, 7, 5)
    assert_close(of_images, at_largest(windows, (2, 4)).reshape(images.shape))


def test_softmax_of_huge_computed_scores_picks_the_largest(device):
    x = normal(8, 5001)
    winners = np.abs(x).argmax(1)

    def sharp(x, labels):
        scores = x * x * 3e11
        return F.softmax(scores), F.cross_entropy(scores, labels)

    weights, loss = compiled(sharp, x, winners)
    assert_close(weights, np.eye(5001)[winners])
    assert loss == 0


# An infinity on the way to a finite result.

LARGE = np.array([10.5, 20, 88, 89, 104, 1e4, 1e13, 2e19, 1e30, 3e38], np.float32)


def test_activations_and_their_gradients_saturate(device):
    x = np.concatenate([-LARGE, LARGE])
    wide = x.astype(np.float64)
    gate = np.exp(-np.logaddexp(0, -wide))
    cases = [
        (F.sigmoid, gate, gate * (1 - gate)),
        (F.silu, wide * gate, gate * (1 + wide * (1 - gate))),
        (F.gelu, wide.clip(0), 1.0 * (x > 0)),
        (lambda x: F.gelu(x, "tanh"), wide.clip(0), 1.0 * (x > 0)),
        (F.elu, np.where(x > 0, wide, np.expm1(wide.clip(max=0))), np.exp(wide.clip(max=0))),
        (gl.tanh, np.tanh(wide), 0 * wide),
        (gl.erf, np.sign(wide), 0 * wide),
        (gl.arctan, np.arctan(wide), 1 / (1 + wide * wide)),
        (
            lambda x: F.binary_cross_entropy_with_logits(x, gl.zeros_like(x), reduction="none"),
            np.logaddexp(0, wide),
            gate,
        ),
    ]

    def run(x):
        values = [function(x) for function, _, _ in cases]
        return gl.stack(values), gl.stack([gl.grad(value.sum(), [x])[0] for value in values])

    values, slopes = compiled(run, x)
    np.testing.assert_allclose(values, [case[1] for case in cases], rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(slopes, [case[2] for case in cases], rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_is_straight_far_from_zero_up_to_infinity(device, form):
    def run(x):
        (slope,) = gl.grad((value := F.gelu(x, form)).sum(), [x])
        return value, slope, *gl.grad(slope.sum(), [x])

    x = np.array([-np.inf, np.inf, -1e4, -11, -10.5, 10.5, 1e4], np.float32)
    value, slope, curvature = compiled(run, x)
    np.testing.assert_array_equal(value, x.clip(0))
    np.testing.assert_allclose(slope, 1.0 * (x > 0), atol=1e-20)
    np.testing.assert_allclose(curvature[2:], 0, atol=1e-20)


def test_a_users_own_formula_may_pass_through_infinity(device):
    def formulas(x):
        return [gl.stack([1 / (1 + gl.exp(x)), 1 / gl.sqrt(gl.exp(x)), gl.exp(-1 / (x - x))])]

    assert_close(compiled(formulas, LARGE[3:9])[0], np.zeros((3, 6)))


# Cancellation.

NORMS = {
    "layer_norm": lambda x: F.layer_norm(x, 768),
    "group_norm": lambda x: F.group_norm(x[..., None], 1)[..., 0],
    "batch_norm": lambda x: F.batch_norm(x.T, None, None, training=True).T,
}


def test_equal_elements_have_no_deviation(device):
    x = np.repeat(np.float32([[1000.1], [-0.3], [123456.7], [3.3e10], [1e30]]), 768, 1)

    def statistics(x):
        return *(norm(x) for norm in NORMS.values()), x.var(1), x.T.std(0)

    *normalised, variance, deviation = compiled(statistics, x)
    assert not np.any(normalised)
    assert variance.tolist() == deviation.tolist() == [0] * len(x)


def test_small_deviations_from_a_large_mean_keep_their_digits(device):
    x = np.float32(1000.1) + normal(5, 768) * np.float32(0.01)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)

    layer, group, batch, variance = compiled(
        lambda x: (*(norm(x) for norm in NORMS.values()), x.var(1)), x
    )
    assert_close(group, expected, 3e-6)
    # These two keep their mean, and the nearest float32 to a mean near 1000 is within 3.1e-5.
    np.testing.assert_allclose([layer, batch], [expected, expected], atol=3.1e-5 / 0.01)
    np.testing.assert_allclose(variance, wide.var(1), rtol=3e-6)


# NaN.


@eager_and_compiled
def test_clip_keeps_nan(device, wrap):
    def clipped(x, limit):
        return gl.stack([gl.clip(x, min=NAN), x.clip(0, NAN), x.clip(limit), x.clip(max=limit)])

    got = wrap(clipped)(gl.tensor([1.0, 1.0, NAN]), gl.tensor([NAN, 2.0, 0.0]))
    assert_close(got.numpy(), [[NAN] * 3, [NAN] * 3, [NAN, 2, NAN], [NAN, 1, NAN]])


def test_nan_compares_false_on_either_side(device):
    def compared(a, b):
        return a == b, a != b, a < b, a <= b, a > b, a >= b, a == a, b == 1

    a, b = np.float32([1, NAN, NAN, 1, 0]), np.float32([NAN, 1, NAN, 1, INF])
    np.testing.assert_array_equal(compiled(compared, a, b), compared(a, b))


def test_activations_and_losses_keep_nan(device):
    def run(x):
        functions = [F.relu, F.leaky_relu, F.elu, F.sigmoid, F.silu, F.gelu, F.softmax, gl.sign]
        functions += [gl.arctan, gl.arcsinh, gl.cosh, gl.log2, lambda x: gl.arctan2(0.0, x)]
        functions += [lambda x: F.layer_norm(x, 2), lambda x: F.huber_loss(x, x * 2, "none")]
        return gl.stack([function(x)[0] for function in functions]), x.std()

    for result in compiled(run, np.float32([NAN, 1])):
        assert np.isnan(result).all(), result


# Integers.


def int32(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        pytest.param(gl.sum, np.broadcast_to(np.uint8(250), 9_216_000), id="sum of uint8"),
        pytest.param(gl.sum, int32(INT32_MAX, 1), id="just above"),
        pytest.param(gl.sum, int32(-INT32_MAX, -2), id="just below"),
        pytest.param(lambda x: x.sum(0), np.full((4, 3), 2**30, np.int32), id="wraps to zero"),
        pytest.param(gl.cumsum, int32(INT32_MAX, 1, -5), id="cumsum"),
        pytest.param(gl.prod, np.arange(1, 60, dtype=np.int32), id="prod"),
        pytest.param(gl.cumprod, int32(65536, 65536, 0), id="cumprod"),
        pytest.param(lambda x: x @ x, int32(65536, 3), id="matmul"),
        pytest.param(lambda x: x @ x, np.uint8([16, 1]), id="matmul of uint8"),
    ],
)
def test_an_integer_result_that_does_not_fit_is_an_error(device, function, x):
    with pytest.raises(gl.GradloomError, match=r"does not fit u?int.*astype\('float32'\)"):
        gl.compile(function)(gl.tensor(x)).numpy()


def test_an_integer_result_that_fits_is_exact(device):
    def totals(x, factors):
        return x.sum(), x[1:].cumsum()[-1], x.mean(), factors.prod(), factors[:2] @ factors[:2]

    x = int32(INT32_MAX, INT32_MAX, -INT32_MAX, -1, 1)
    factors = int32(46_339, 300, *[2**30] * 13, 0)
    total, running, mean, product, dot = compiled(totals, x, factors)
    assert (total, running, product, dot) == (INT32_MAX, 0, 0, 46_339**2 + 300**2)
    assert_close(mean, INT32_MAX / 5)
