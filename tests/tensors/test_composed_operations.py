"""Operations that are written with others give NumPy's values and PyTorch's gradients."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import compare, normal, torch

import gradloom as gl
from gradloom.errors import DTypeError, ShapeError

CURVES = ["sinh", "cosh", "arcsinh", "arccosh", "arctanh", "arctan", "arcsin", "arccos"]


def test_curves_are_accurate_from_the_smallest_to_the_largest_numbers(device):
    near_one = 1 + np.geomspace(1e-7, 0.1, 20) * [[1], [-1]]
    sizes = [*np.geomspace(1e-30, 1e37, 200), *np.linspace(0, 4, 201), *near_one.flat, 89, np.inf]
    x = np.array([*sizes, *np.negative(sizes), np.nan], np.float32)
    corners = np.array([0.0, -0.0, 1e-20, 1, -1, 3, -1e15, np.inf, -np.inf, np.nan], np.float32)

    @gl.compile
    def results(x, corners):
        return [getattr(gl, name)(x) for name in CURVES], gl.arctan2(corners[:, None], corners)

    curves, angles = results(x, corners)
    with np.errstate(all="ignore"):
        for name, result in zip(CURVES, curves, strict=True):
            expected = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
            np.testing.assert_allclose(result, expected, rtol=1e-6, err_msg=name)
    np.testing.assert_allclose(angles, np.arctan2(corners[:, None], corners), rtol=1e-6)


@pytest.mark.parametrize("name", CURVES)
def test_the_first_and_second_derivatives_of_a_curve(name):
    x = np.linspace(-0.8, 0.8, 9, dtype=np.float32) + 2 * (name == "arccosh")
    compare(getattr(gl, name), getattr(torch, name), x, second=True)


def test_the_derivatives_of_arctan2_and_of_large_numbers():
    compare(gl.arctan2, torch.arctan2, normal(3, 1), normal(4), second=True)
    y = gl.tensor([0.0, 3e25])
    for result, slope in (gl.arcsinh(y), [1, 1 / 3e25]), (gl.arctan2(y, y), [0, 0]):
        np.testing.assert_allclose(gl.grad(result.sum(), [y])[0], slope, rtol=1e-6)


def test_log2_of_a_power_of_two_is_whole(device):
    exponents = np.arange(-126, 128)
    others = np.float32([0, 1e-35, 0.3, 0.999, 1.001, 3, 8191, 3e38, np.inf, -1, np.nan])
    result = gl.log2(np.concatenate([2.0**exponents, others])).numpy()
    np.testing.assert_array_equal(result[: len(exponents)], exponents)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(result[len(exponents) :], np.log2(others), rtol=1e-6)


def test_gradients_that_their_formulas_would_spoil():
    compare(gl.log2, torch.log2, np.float32([0.1, 1, 8, 70]), second=True)
    compare(lambda x: x**-3, lambda x: x**-3, np.float32([-2, 0.5, 3]), second=True)
    compare(lambda x: x.std(1), lambda x: x.std(1, correction=0), np.float32([[2, 2], [1, 4]]))
    x = gl.tensor([1e-3, 1e10, 0])
    np.testing.assert_allclose(gl.grad((x**-8).sum(), [x])[0], [-8e27, 0, -np.inf], rtol=1e-5)


def test_a_tensor_goes_straight_to_the_type_that_is_asked_for():
    assert gl.tensor([2.0**24 + 1, -1.7], "int32").tolist() == [2**24 + 1, -1]
    assert gl.tensor([2**40, 1e-50, 0], bool).tolist() == [True, True, False]
    assert gl.tensor([2**40], "float32").item() == 2**40
    for value, dtype in (256, "uint8"), (-1, "uint8"), (3e9, "int32"), (np.nan, "int32"):
        with pytest.raises(DTypeError, match=dtype):
            gl.tensor([0, value], dtype)


CALLS = [
    ("cumsum", {}),
    ("cumsum", {"axis": 1}),
    ("cumprod", {"axis": -1}),
    ("prod", {}),
    ("prod", {"axis": (2, 0), "keepdims": True}),
    ("prod", {"axis": ()}),
    ("tile", {"reps": 2}),
    ("tile", {"reps": (2, 1, 0, 3)}),
    ("repeat", {"repeats": 2}),
    ("repeat", {"repeats": 3, "axis": 1}),
    ("repeat", {"repeats": [2, 0], "axis": 0}),
    ("roll", {"shift": 4}),
    ("roll", {"shift": (-1, 7), "axis": (1, 2)}),
    ("roll", {"shift": 1, "axis": (0, -1, 0)}),
]


def assert_like_numpy(x, calls, prepare):
    results = prepare(lambda x: [getattr(gl, name)(x, **keywords) for name, keywords in calls])(x)
    for (name, keywords), result in zip(calls, results, strict=True):
        expected = gl.tensor(getattr(np, name)(x, **keywords))
        np.testing.assert_array_equal(result, expected, f"{name} {keywords}", strict=True)


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 0, 1), (2, 1, 8)])
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint8", "bool"])
def test_values_and_types(shape, dtype):
    x = np.random.default_rng(0).integers(3, size=shape).astype(dtype)
    assert_like_numpy(x, CALLS, lambda function: function)


def test_values_on_every_device(device):
    x = np.random.default_rng(0).choice([-1, 0.5, 1, 2], (2, 5, 3)).astype(np.float32)
    assert_like_numpy(x, [CALLS[number] for number in (1, 4, 6, 10, 12)], gl.compile)


def test_gradients_with_a_zero_among_the_factors():
    x = normal(3, 5)
    x[1, 2] = 0

    def results(sum_, running, product, tile, repeat, roll):
        return lambda x: (
            sum_(x, 1),
            running(x, 1),
            product(x, 1),
            tile(x, (2, 2)),
            repeat(x, 2, 0),
            roll(x, 2, 1),
        )

    ours = results(gl.cumsum, gl.cumprod, gl.prod, gl.tile, gl.repeat, gl.roll)
    theirs = results(
        torch.cumsum, torch.cumprod, torch.prod, torch.tile, torch.repeat_interleave, torch.roll
    )
    compare(ours, theirs, x, second=True)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cumsum", [2], "axis 2"),
        ("tile", [-1], "from 0 up"),
        ("repeat", [(2, 2), 1], "gl.tile"),
        ("roll", [(1, 2, 3), (0, 1)], "one shift an axis"),
    ],
)
def test_a_mistake_is_named(name, arguments, message):
    with pytest.raises(ShapeError, match=message):
        getattr(gl, name)(gl.zeros((2, 3)), *arguments)
