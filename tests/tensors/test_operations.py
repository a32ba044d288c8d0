"""Every tensor operation and its gradient, on every device, against NumPy in float64."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
from oracle import (
    Case,
    assert_close,
    check,
    distinct,
    eager_and_compiled,
    integers,
    normal,
    uniform,
)

import gradloom as gl

INF, NAN = math.inf, math.nan
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

exact = partial(Case, tolerance=0)
values_only = partial(Case, gradients=False)


def call(name, *inputs, make=Case, options=None, **keywords):
    """The case of the function that has this name in both libraries."""
    described = [f"{array.dtype}{list(array.shape)}" for array in inputs]
    described += [f"{key}={value}" for key, value in keywords.items()]
    return make(
        f"{name}({', '.join(described)})",
        lambda xp, *operands: getattr(xp, name)(*operands, **keywords),
        *inputs,
        **(options or {}),
    )


def floats(*values):
    return np.array(values, np.float32)


def all_pairs(values):
    """Two flat arrays that hold every pair of `values`."""
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def together(name, functions, *inputs, **options):
    """One case whose row i is `functions[i]`: a device may run them all in a few kernels."""

    def rows(xp, *operands):
        return xp.stack([getattr(xp, function)(*operands) for function in functions])

    return Case(f"{name}, rows {list(enumerate(functions))},", rows, *inputs, **options)


# Maps.

COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
LOGIC = ["logical_and", "logical_or", "logical_xor"]
BITS = ["bitwise_and", "bitwise_or", "bitwise_xor"]
ARITHMETIC = ["add", "subtract", "multiply", "maximum", "minimum"]
STEPS = ["floor", "ceil", "round", "sign"]


def test_functions_of_one_number(device):
    anywhere = ["negative", "abs", "square", "exp", "expm1", "sin", "cos", "tanh", "erf", *STEPS]
    cases = [call(name, normal(257) * 2) for name in anywhere]
    positive = ["log", "log1p", "log2", "log10", "sqrt"]
    cases += [call(name, uniform(0.05, 9, 257)) for name in positive]
    check([*cases, call("tan", uniform(-1.3, 1.3, 257))])


def test_functions_of_two_numbers(device):
    a, b, positive = normal(129), normal(129, seed=1), uniform(0.3, 3, 129)
    divisor = positive * np.sign(b)
    cases = [call(name, a, b) for name in ARITHMETIC]
    cases += [call(name, a * 5, divisor) for name in ("divide", "floor_divide", "remainder")]
    cases += [
        call("power", positive, a),
        Case("where", lambda xp, a, b: xp.where(a > b, a * 2, b), a, b),
        Case("clip to numbers", lambda xp, a: a.clip(-0.5, 0.7), a),
        Case("clip to tensors", lambda xp, a, b: xp.clip(a, b - 1, b + 0.5), a, b),
        Case("whole powers", lambda xp, x: x**0 + x**1 + x**2 + x**3 + x**-2 + x**9, divisor / 2),
        Case("fractional powers", lambda xp, x: x**0.5 + x**-1.5 + 2**x, positive),
        Case("numbers on the left", lambda xp, x: (1 - x) * (2 / x) + 7 % x + 7 // x, positive),
    ]
    check(cases)


def test_maps_of_awkward_sizes(device):
    shapes = [(), (1,), (3,), (9,), (17, 33), (65, 1, 7), (70_001,)]
    check(
        [
            Case(f"a map of {shape}", lambda xp, x: xp.tanh(x) * x + 1, normal(*shape))
            for shape in shapes
        ]
    )


def test_broadcasting(device):
    pairs = [((33, 17), (17,)), ((9, 1), (1, 65)), ((5, 1, 8), (3, 1)), ((), (7, 16))]
    check([call("multiply", normal(*left), normal(*right)) for left, right in pairs])


def test_functions_over_wide_ranges(device):
    def both_signs(magnitudes):
        return np.concatenate([-magnitudes[::-1], magnitudes]).astype(np.float32)

    def relative(name, *inputs, tolerance=2e-6):
        return call(name, *inputs, make=values_only, options={"tolerance": tolerance, "floor": 0})

    everything = np.geomspace(1e-37, 1e38, 4002).astype(np.float32)
    small_to_large = both_signs(np.geomspace(1e-30, 88, 2001))
    around_one = both_signs(np.linspace(0, 12, 2001))
    above_minus_one = np.maximum(both_signs(np.geomspace(1e-30, 1e30, 2001)), floats(-0.999))
    cases = [
        relative("exp", np.linspace(-87, 88.7, 4002, dtype=np.float32)),
        relative("log", everything),
        relative("log", 1 + both_signs(np.geomspace(1e-7, 0.9, 2001))),
        relative("log1p", above_minus_one),
        relative("log1p", np.linspace(-0.999, 3, 4002, dtype=np.float32)),
        relative("sqrt", everything),
        relative("sin", both_signs(np.geomspace(1e-30, 1, 2001))),
        relative("power", uniform(1e-3, 100, 4002), uniform(-8, 8, 4002, seed=1), tolerance=1e-5),
    ]
    for name in "expm1", "tanh", "erf":
        cases += [relative(name, small_to_large), relative(name, around_one)]
    for name, limit in itertools.product(["sin", "cos"], [10, 100_000]):
        angles = uniform(-limit, limit, 4002)
        cases.append(call(name, angles, make=values_only, options={"tolerance": 1e-6}))
    check(cases)


def test_special_values_of_one_number(device):
    special = floats(NAN, INF, -INF, 0, -0.0, 1, -1, -2, 0.5, 1.5, 2.5, -2.5, 89, -104, 1000, -1000)
    huge = np.append(special, floats(3e38, -3e38, 8388609, -4194304.5, 0.49999997))
    functions = ["negative", "abs", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", *STEPS]
    check(
        [
            together("special values", functions, huge, gradients=False, floor=0),
            together("special angles", ["sin", "cos"], special, gradients=False),
            together("tests", ["isnan", "isinf", "isfinite", "logical_not"], huge),
        ]
    )


def test_special_values_of_two_numbers(device):
    a, b = all_pairs(floats(NAN, INF, -INF, 0, 1, -1, 2, -2, 3, -3, 0.5, -7.5))
    options = {"gradients": False, "floor": 0}
    finite_a, finite_b = all_pairs(floats(0, 1, -1, 2, -2, 6, -6, 0.5, -7.5, 1000.25))
    check(
        [
            together("arithmetic", [*ARITHMETIC, "divide"], a, b, **options),
            together("comparisons", COMPARISONS + LOGIC, a, b),
            call("power", a, b, options=options),
            together("division", ["floor_divide", "remainder"], finite_a, finite_b, **options),
            Case("where", lambda xp, a, b: xp.where(a > 0, b, -INF), a, b, **options),
            Case("constants", lambda xp, a: xp.where(a < 0, NAN, xp.minimum(a, INF)), a, **options),
            Case("x * 0 + (x - x)", lambda xp, a: a * 0 + (a - a), a, **options),
        ]
    )


def test_int32_arithmetic(device):
    edges = [0, 1, -1, 2, -2, 3, 7, -7, 46_341, 2**24 + 1, INT32_MAX, INT32_MIN]
    a, b = all_pairs(np.array(edges, np.int32))
    bases, exponents = all_pairs(np.arange(-3, 14, dtype=np.int32))
    truncated = [
        int(float(base) ** exponent) if base else int(exponent == 0)
        for base, exponent in zip(bases.tolist(), exponents.tolist(), strict=True)
    ]
    wrapped = np.array(truncated).astype(np.int32)
    check(
        [
            together("int32", [*ARITHMETIC, *BITS, "floor_divide", "remainder"], a, b),
            together("int32", COMPARISONS, a, b),
            together("int32", ["negative", "abs", "sign", "invert", "square", "floor"], a),
            Case("constant divisors", lambda xp, a: xp.stack([a // 4, a % 4, a // -3, a % -3]), a),
            call("power", bases, exponents, options={"expected": wrapped}),
            call("divide", a, b, options={"floor": 0}),
        ]
    )


def test_uint8_wraps_and_bool_is_logic(device):
    a, b = all_pairs(np.array([0, 1, 2, 7, 16, 127, 128, 200, 255], np.uint8))
    p, q = a % 2 == 1, b > 100
    check(
        [
            together("uint8", [*ARITHMETIC, *BITS, "floor_divide", "remainder", "power"], a, b),
            together("uint8", COMPARISONS, a, b),
            together("uint8", ["negative", "abs", "sign", "invert", "square"], a),
            Case("uint8 wraps in a chain", lambda xp, a, b: (a + b) // 2 + (a * 3 > b), a, b),
            Case("uint8 / 255", lambda xp, a: a / 255, a),
            together("bool", ["add", "multiply", "maximum", "minimum", *BITS, *LOGIC], p, q),
            together("bool", COMPARISONS, p, q),
            Case("where of bool", lambda xp, p, q: xp.where(p, q, ~q), p, q),
        ]
    )


def test_casts(device):
    sources = [
        floats(0, 0.4, 0.9, 1, 1.5, 2.5, 127.9, 200, 255),
        np.array([0, 1, -1, 255, 256, -300, 2**24 + 1, INT32_MAX, INT32_MIN], np.int32),
        np.array([0, 1, 2, 3, 127, 128, 129, 254, 255], np.uint8),
        np.arange(9) % 3 == 0,
    ]
    cases = [
        exact(f"{x.dtype} to {dtype}", lambda xp, x, dtype=dtype: x.astype(dtype), x)
        for x in sources
        for dtype in ("float32", "int32", "uint8", "bool")
        if x.dtype != dtype
    ]
    beyond = floats(NAN, INF, -INF, 3e9, -3e9, 2**31, 2**31 - 128, -1.9, -0.5)
    saturated = [0, INT32_MAX, INT32_MIN, INT32_MAX, INT32_MIN, INT32_MAX, 2**31 - 128, -1, 0]
    cases += [
        exact("saturation", lambda xp, x: x.astype("int32"), beyond, expected=saturated),
        exact("special values to bool", lambda xp, x: x.astype(bool), beyond),
        values_only("there and back", lambda xp, x: x.astype("int32").astype("float32"), normal(9)),
        Case("promotion", lambda xp, *x: x[3] + x[2] + x[1] % 9 + x[0], *sources),
    ]
    check(cases)


def test_gradients_at_ties_and_limits(device):
    @gl.compile
    def gradients(x):
        results = [x.max(), gl.maximum(x, 0), x.clip(0, 2), abs(x), x ** gl.full(5, 2.0)]
        return gl.stack([gl.grad(result.sum(), [x])[0] for result in results])

    expected = [
        [0, 0, 0.5, 0.5, 0],
        [0, 0.5, 1, 1, 1],
        [0, 1, 1, 1, 1],
        [-1, 0, 1, 1, 1],
        [-2, 0, 4, 4, 2],
    ]
    assert_close(gradients(floats(-1, 0, 2, 2, 1)), expected)


# Reductions.


def test_reductions_over_every_axis_pattern(device):
    x = distinct(5, 9, 7)
    patterns = [axes for count in range(4) for axes in itertools.combinations(range(3), count)]
    cases = [call("sum", x, axis=axes, keepdims=len(axes) == 2) for axes in patterns]
    cases += [call("max", x, axis=axes) for axes in [None, 1, (0, 2)]]
    cases += [call("min", x, axis=0), call("min", x, axis=-1, keepdims=True)]
    check([*cases, call("mean", normal(3, 4, 5, 6), axis=(3, 1))])


def test_statistics_and_positions(device):
    x, tied = distinct(17, 33), integers(0, 4, 17, 33)
    check(
        [
            call("var", x, axis=1, ddof=1),
            call("std", x, axis=0, keepdims=True),
            call("var", x + 1000, axis=1, ddof=1, make=values_only),
            call("argmax", x),
            call("argmax", tied.astype(np.float32), axis=1),
            call("argmin", tied, axis=0, keepdims=True),
        ]
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300_000,), 0),
        ((3, 70_001), 1),
        ((70_001, 3), 0),
        ((1031, 257), 0),
        ((257, 1031), 1),
        ((70_001, 3), 1),
        ((3, 2053, 17), 1),
    ],
    ids=str,
)
def test_long_reductions(device, shape, axis):
    x = distinct(*shape)
    check([call(name, x, axis=axis, make=values_only) for name in ("sum", "max")])


def test_row_programs(device):
    def softmax(axis, xp, x):
        largest = x.max(axis, keepdims=True)
        # The gradient of the shift is a long sum that cancels to nothing but rounding errors.
        weights = xp.exp(x - (largest.detach() if xp is gl else largest))
        return weights / weights.sum(axis, keepdims=True) * x.shape[axis]

    rows = [((33, 10), 1), ((9, 257), 1), ((2, 70_001), 1), ((65, 9), 0)]
    cases = [
        Case(f"softmax of {shape} along {axis}", partial(softmax, axis), normal(*shape))
        for shape, axis in rows
    ]
    check([*cases, call("argmax", distinct(2, 70_001), axis=1)])


def test_reductions_of_other_types_and_special_values(device):
    whole, small = integers(-(2**26), 2**26, 9, 17), integers(0, 256, 9, 17, dtype=np.uint8)
    sparse = integers(0, 12, 9, 17) == 0
    special = -uniform(1, 2, 6, 67)
    special[0, 66], special[1, 0], special[2, 33], special[3] = NAN, NAN, INF, -INF
    special[4, :2] = INF, -INF
    check(
        [
            together("int32", ["sum", "max", "min"], whole),
            Case("negative int32", lambda xp, x: (-abs(x) - 1).max(1), whole),
            call("sum", small, axis=0),
            call("max", small, axis=1),
            call("mean", small),
            call("sum", sparse, axis=1),
            call("any", sparse, axis=1),
            call("all", ~sparse, axis=0),
            *(call(name, special, axis=1, make=values_only) for name in ("sum", "max", "min")),
            call("argmax", special, axis=1),
        ]
    )


# Matrix products.


def product(left, right, *, transposed=(False, False), gradients=True):
    """`left @ right` by shape. A `transposed` operand is stored with its last two axes swapped."""

    def multiply(xp, *operands):
        a, b = (x.swapaxes(-1, -2) if t else x for x, t in zip(operands, transposed, strict=True))
        return a @ b

    stored = [
        (*shape[:-2], shape[-1], shape[-2]) if is_transposed else shape
        for shape, is_transposed in zip((left, right), transposed, strict=True)
    ]
    # A mean other than zero keeps a long product from cancelling to nothing.
    inputs = [normal(*shape, seed=seed) + 0.25 for seed, shape in enumerate(stored)]
    name = f"{left} @ {right}, transposed {transposed},"
    return Case(name, multiply, *inputs, tolerance=1e-5, gradients=gradients)


def test_matmul_in_all_transposes(device):
    layouts = itertools.product([False, True], repeat=2)
    cases = [product((65, 33), (33, 129), transposed=pair, gradients=False) for pair in layouts]
    check([*cases, product((64, 32), (32, 128)), product((9, 17), (17, 7))])


def test_matmul_of_medium_size(device):
    check([product((520, 410), (410, 390))])


def test_thin_matmul(device):
    sizes = [(1, 1, 1), (1, 257, 129), (257, 129, 1), (129, 1, 65), (3, 100_000, 5), (70_001, 3, 2)]
    cases = [product((m, k), (k, n), gradients=False) for m, k, n in sizes]
    cases += [
        product((17, 100_000), (100_000, 9), transposed=(True, False), gradients=False),
        product((2, 257), (257, 1031), transposed=(False, True), gradients=False),
        product((128, 512), (512, 10), transposed=(False, True)),
    ]
    check(cases)


def test_batched_matmul_and_vectors(device):
    check(
        [
            product((3, 17, 9), (3, 9, 33)),
            product((2, 1, 5, 7), (3, 7, 4)),
            product((2, 3, 9), (9, 5), gradients=False),
            product((5, 9), (2, 9, 3), gradients=False),
            product((1031, 2, 3), (1031, 3, 2), transposed=(False, True), gradients=False),
            product((17,), (17,)),
            product((9,), (2, 9, 3), gradients=False),
            call("matmul", integers(-999, 999, 5, 9), integers(-999, 999, 9, 3)),
        ]
    )


def test_matmul_with_maps_and_views_around_it(device):
    def heads(xp, x):
        query, key = (part.reshape(2, 9, 3, 4).swapaxes(1, 2) for part in xp.split(x, 2, -1))
        return (query @ key.swapaxes(-1, -2)).swapaxes(1, 2)

    a, b, bias = normal(33, 17), normal(17, 9), normal(9)
    poisoned = a.copy()
    poisoned[1, 0], poisoned[32, 16] = NAN, INF
    check(
        [
            Case("a layer", lambda xp, a, b, c: xp.tanh(a @ b / 4 + c), a, b, bias),
            # exp(0) is 1, so a tile padded before the map would add to the sums.
            values_only("mapped operands", lambda xp, a, b: xp.exp(a) @ xp.cos(b), a, b),
            values_only("sliced operands", lambda xp, a, b: a[::-2, 1:] @ b[:-1, 1::3], a, b),
            values_only("a padded operand", lambda xp, a, b: xp.pad(a[:, 2:], 1) @ b, a, b),
            values_only("one operand twice", lambda xp, a: a @ a.T, a),
            values_only("attention heads", heads, normal(2, 9, 24)),
            call("matmul", poisoned, b, make=values_only),
        ]
    )


# Views, joins and indexing.


def test_views(device):
    x = normal(5, 9, 4)
    check(
        [
            call("transpose", normal(65, 33), make=exact),
            call("transpose", x, axes=(1, 2, 0), make=exact),
            call("moveaxis", x, source=(0, 1), destination=(-1, 0), make=exact),
            call("flip", x, axis=(0, 2), make=exact),
            call("broadcast_to", normal(9, 1), shape=(2, 9, 5), make=exact),
            call("pad", x, pad_width=((0, 1), (2, 0), (1, 3)), constant_values=-1.5, make=exact),
            call("tril", x, k=-1, make=exact),
            call("triu", x, k=1, make=exact, options={"gradients": False}),
            exact("reshapes", lambda xp, x: xp.expand_dims(x.reshape(-1, 1, 6), 0).squeeze(), x),
        ]
    )


def test_views_of_views(device):
    views = {
        "transpose, reshape, transpose": lambda xp, x: x.T.reshape(9, 20).T.reshape(6, 30),
        "slices of slices": lambda xp, x: x[1:, ::-1][::2, 1:8:3, None, -1],
        "slice, flatten, slice": lambda xp, x: x[:, 2:7].flatten()[97:3:-7],
        "pad, reshape, pad": lambda xp, x: xp.pad(
            xp.pad(x, 1, constant_values=2).reshape(21, 22).T[3:], (2, 0), constant_values=3
        ),
        "a map between pads": lambda xp, x: xp.pad(xp.pad(x[0], 1) * 2 + 1, 1)[::-1],
        "broadcast, reshape": lambda xp, x: xp.broadcast_to(x[:, :1], (5, 3, 4)).reshape(6, 10),
        "a slice inside the padding": lambda xp, x: xp.pad(x, 2, constant_values=7)[:2],
        "a reduction of a view": lambda xp, x: xp.pad(x.T[::-1], 1, constant_values=1).sum(1),
    }
    check([Case(name, view, normal(5, 9, 4)) for name, view in views.items()])


def test_views_of_bytes(device):
    def rearrange(xp, x):
        return xp.concatenate([xp.pad(x.T[1:, ::-2], 1, constant_values=1), x[[3, 0, 3], :7]])

    pixels = integers(0, 256, 9, 13, dtype=np.uint8)
    check([Case(f"views of {x.dtype}", rearrange, x) for x in (pixels, pixels > 99)])


def test_concatenate_stack_and_split(device):
    a, b = normal(3, 5), normal(3, 12)
    many = [normal(2, 1 + number % 3, seed=number) for number in range(37)]
    check(
        [
            exact("concatenate", lambda xp, a, b: xp.concatenate([a, b[:, :0], b, a], -1), a, b),
            exact("concatenate rows", lambda xp, a, b: xp.concatenate([a.T, -b.T]), a, b),
            exact("37 inputs", lambda xp, *parts: xp.concatenate(parts, 1), *many, gradients=False),
            exact("stack of 20", lambda xp, x: xp.stack(list(x)[::-1], 1), normal(20, 3)),
            exact("split evenly", lambda xp, b: xp.stack(xp.split(b, 3, axis=1), -1), b),
            exact("split at", lambda xp, b: xp.concatenate(xp.split(b, [1, -4], 1)[::-1], 1), b),
        ]
    )


def test_integer_array_indexing(device):
    x = normal(7, 5, 3)
    rows, columns = np.array([[6, 0, 6], [-1, 2, 6]]), np.array([4, -5, 4])
    along = integers(0, 5, 7, 9, 3)
    check(
        [
            exact("x[rows]", lambda xp, x, i: x[i], x, rows),
            exact("x[:, columns]", lambda xp, x, j: x[::-1, j], x, columns),
            exact("x[rows, columns]", lambda xp, x, i, j: x[i, j], x, rows, columns),
            exact("x[rows, :, 1]", lambda xp, x, i: x[i, :, 1], x, rows, gradients=False),
            exact("take", lambda xp, x, i: xp.take(x, i), x, rows, gradients=False),
            exact("take_along_axis", lambda xp, x, i: xp.take_along_axis(x, i, 1), x, along),
            Case("indices of indices", lambda xp, i, j: j[i % 3], rows, columns),
        ]
    )


def test_many_repeated_indices(device):
    sizes = [((65, 33), 5003), ((3, 2), 70_001), ((70_001, 1), 257)]
    check(
        [
            exact(
                f"{count} rows of {shape}",
                lambda xp, table, rows: table[rows],
                normal(*shape),
                integers(0, shape[0], count),
            )
            for shape, count in sizes
        ]
    )


KEYS = [
    *(2, -1, (), None, ..., (1, 2, 3), (..., 1), (None, 0, ..., None), [], [1, 1], range(2)),
    *(np.s_[9:], np.s_[-99:99], np.s_[3:1], np.s_[::-3, 4:0:-2], np.s_[:, :, 2::9]),
    *(np.s_[[0, 1], :, [2, 3]], np.s_[:, [0, 1], [2, 3]], np.s_[:, [0, 1], None, [2, 3]]),
    *(np.s_[:, [0, 1], ..., [2, 3]], np.s_[0, :, [1, 2]], np.s_[None, [[0], [2]], [1, 3], 1:]),
    *(np.array([True, False, True]), np.s_[:, integers(0, 2, 5, 4) == 0], np.array(1)),
]


def test_index_keys_follow_numpy():
    gl.use_device("reference")
    x = normal(3, 5, 4)
    cases = [exact(f"x[{key}]", lambda xp, x, key=key: x[key], x) for key in KEYS]
    check(cases)
    check(cases, compiled=False)


def test_empty_tensors(device):
    empty = normal(0, 3)
    check(
        [
            call("exp", empty),
            call("sum", empty, axis=0),
            call("max", empty, axis=1),
            call("all", empty),
            call("pad", empty, pad_width=1, constant_values=2),
            call("matmul", empty, normal(3, 2)),
            call("matmul", normal(2, 0), empty),
            call("add", empty, normal(3)),
            Case("no rows", lambda xp, x, i: x[i], normal(4, 3), integers(0, 4, 0)),
            Case("an empty slice", lambda xp, x: x[2:2].T, normal(4, 3)),
            Case("an empty strided slice", lambda xp, x: x[::2], normal(4, 0)),
        ]
    )


# New tensors.


def test_creation(device):
    makers = {
        "zeros and ones": lambda xp: xp.zeros((3, 5)) - xp.ones(5),
        "full": lambda xp: xp.full((2, 9), -INF),
        "full of uint8": lambda xp: xp.full(7, 200, "uint8"),
        "arange": lambda xp: xp.arange(70_001),
        "arange downward": lambda xp: xp.arange(9, -20, -3),
        "arange of floats": lambda xp: xp.arange(0, 1, 0.125),
        "eye": lambda xp: xp.eye(5, 9),
        "like": lambda xp: (
            xp.full_like(xp.arange(3), 4) + xp.ones_like([1]) + xp.zeros_like([[1], [2]])
        ),
    }
    cases = [exact(name, make) for name, make in makers.items()]
    check(cases)
    gl.use_device("reference")  # eagerly, they are made on the host
    check(cases, compiled=False)


def draw():
    return gl.random.uniform(size=(257, 129)), gl.random.normal(1.0, 2.0, 70_001)


@eager_and_compiled
def test_random_draws_equal_those_of_the_reference_device(device, wrap):
    def two_rounds(function):
        gl.seed(7)
        return [tensor.numpy() for _ in range(2) for tensor in function()]

    got = two_rounds(wrap(draw))
    gl.use_device("reference")
    expected = two_rounds(draw)
    for start in 0, 2:
        assert_close(got[start], expected[start], 0)
        assert_close(got[start + 1], expected[start + 1], 3e-6)


def test_random_draws_have_the_right_distribution():
    gl.use_device("reference")
    gl.seed(0)
    even, bell = (tensor.numpy().ravel() for tensor in draw())
    again = draw()[0].numpy().ravel()
    assert even.min() >= 0 and even.max() < 1
    assert np.abs(np.sort(even) - np.linspace(0, 1, even.size)).max() < 0.01
    assert abs(bell.mean() - 1) < 0.03 and abs(bell.std() - 2) < 0.03
    assert abs(np.mean(np.abs(bell - 1) < 2) - 0.6827) < 0.01
    assert abs(np.corrcoef(even[1:], even[:-1])[0, 1]) < 0.02
    assert abs(np.corrcoef(even, again)[0, 1]) < 0.02


def test_each_element_of_a_parameter_gets_its_own_draw():
    gl.use_device("reference")
    assert len(set(gl.random.normal(np.zeros(9), 1).tolist())) == 9
    assert len(set(gl.random.uniform(0, np.ones((2, 1)) * np.ones(4)).flatten().tolist())) == 8


# Outside gl.compile, each operation is a graph of its own and numbers are data, not constants.


def test_eager_operations(device):
    x, y = distinct(9, 17), normal(17, 5)
    cases = [
        Case("maps", lambda xp, x: xp.exp(x) * 2 - x, x),
        Case("a reduction", lambda xp, x: x.max(1), x),
        Case("a product", lambda xp, x, y: x @ y, x, y),
        Case("indexing", lambda xp, x, i: x[i, 1::2], x, np.array([8, 0, 8])),
        Case("integers", lambda xp, i: (i // 3).astype("uint8") > 9, integers(-99, 99, 17)),
        Case("a few rows", lambda xp, x: x[5:2:-1, 3:], x),
        values_only("joins", lambda xp, x, y: xp.concatenate([x.T, y], 1), x, y),
        values_only("nothing", lambda xp, x: (x + 1).sum(0), normal(0, 3)),
    ]
    check(cases, compiled=False)


def test_round_trips_keep_every_bit(device):
    arrays = [
        floats(NAN, INF, -0.0, 1e-45, 3e38),
        np.array([INT32_MIN, INT32_MAX, 0], np.int32),
        integers(0, 256, 7, dtype=np.uint8),
        np.array(True),
        normal(0, 2),
    ]
    for array, result in zip(arrays, gl.compile(lambda x: x)(arrays), strict=True):
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
        assert result.numpy().tobytes() == array.tobytes()
