"""float16, bfloat16 and int8 tensors, against NumPy, ml_dtypes and PyTorch."""

import copy
import itertools
import pickle

import hardware
import ml_dtypes
import numpy as np
import pytest
from simulator import Simulator

import gradloom as gl
from gradloom import nn
from gradloom.backends import choice
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
NARROW = [*HALVES, "int8"]
ALL_TYPES = ["bool", "uint8", "int8", "int32", "float16", "bfloat16", "float32"]

each_half = pytest.mark.parametrize("half", HALVES)
each_narrow_type = pytest.mark.parametrize("dtype", NARROW)


@pytest.fixture
def reference():
    gl.use_device("reference")


def draws(*shape, dtype="float32", scale=1.0):
    values = np.random.default_rng(shape).normal(0, 40 if dtype == "int8" else scale, shape)
    return values.astype(dtype)


def assert_same(tensor, expected):
    assert (tensor.dtype, tensor.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        found, wanted = tensor.numpy().astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(found, wanted)
    is_number = ~np.isnan(wanted)
    np.testing.assert_array_equal(np.signbit(found[is_number]), np.signbit(wanted[is_number]))


def assert_rounded(tensor, exact, half, noise=2e-6):
    """One rounding, of a float32 that is within `noise` of `exact` relative to its largest."""
    assert tensor.dtype == half
    step, limits = 2.0 ** -ml_dtypes.finfo(half).nmant, ml_dtypes.finfo(half)
    least = noise * np.abs(exact).max() + float(limits.smallest_subnormal)
    np.testing.assert_allclose(tensor.numpy().astype(np.float64), exact, step / 2, least)


# Casts.


def test_a_cast_rounds_overflows_and_wraps(device):
    x = gl.tensor([1.0001, 1e6])
    assert x.astype("float16").tolist() == [1, np.inf]
    assert x.astype("bfloat16").tolist() == [1, 999424]
    assert gl.tensor([300, -129, 127]).astype("int8").tolist() == [44, 127, 127]
    assert gl.tensor([300.7, -1.9]).astype(np.int8).tolist() == [44, -1]
    assert gl.tensor([200], "uint8").astype("int8").tolist() == [-56]
    assert gl.tensor([-56], "int8").astype("uint8").tolist() == [200]
    there_and_back = gl.compile(lambda x: x.astype("float16").astype("float32") - 1)
    assert there_and_back(x).tolist() == [0, np.inf]


@each_half
def test_every_bit_pattern_widens_exactly(device, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(invalid="ignore"):
        expected = every.astype(np.float32)
    x = gl.tensor(every, half)
    assert_same(x.astype("float32"), expected)
    assert_same(x[1::3].astype("float32"), expected[1::3])


@each_half
def test_narrowing_takes_the_nearest_value_and_ties_to_even(device, half):
    with np.errstate(over="ignore", invalid="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(half).astype(np.float32)
        ties = (every[:-1] / np.float64(2) + every[1:] / np.float64(2)).astype(np.float32)
        beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
        limits = np.float32([65519.99, 65520, 1e-30, 3.39e38, 3.4e38])
        values = np.concatenate([every, ties, *beside, limits, -limits])
        assert_same(gl.tensor(values).astype(half), values.astype(half))


def test_casts_between_all_types(device):
    values = np.array([0, 1, 2, 100, 127])
    casts = gl.compile(lambda *xs: [[x.astype(dtype) for dtype in ALL_TYPES] for x in xs])
    sources = [values.astype(dtype) for dtype in ALL_TYPES]
    for source, row in zip(sources, casts(*(gl.tensor(x, x.dtype) for x in sources)), strict=True):
        for dtype, found in zip(ALL_TYPES, row, strict=True):
            assert_same(found, source.astype(np.float32).astype(dtype))


# Making tensors.


@each_narrow_type
@pytest.mark.parametrize("run", [lambda make: make(), lambda make: gl.compile(make)()])
def test_every_creation_function_honours_dtype(reference, run, dtype):
    like = gl.tensor([1, 2, 3], dtype)
    for make, expected in [
        (lambda: gl.tensor([1, 2, 3], dtype), [1, 2, 3]),
        (lambda: gl.tensor(like), [1, 2, 3]),
        (lambda: gl.tensor([like[0], like[2]]), [1, 3]),
        (lambda: gl.zeros(2, dtype), [0, 0]),
        (lambda: gl.ones(2, np.dtype(dtype)), [1, 1]),
        (lambda: gl.full(2, -7, dtype), [-7, -7]),
        (lambda: gl.zeros_like(like), [0, 0, 0]),
        (lambda: gl.full_like(like, 5), [5, 5, 5]),
        (lambda: gl.arange(-1, 2, dtype=dtype), [-1, 0, 1]),
        (lambda: gl.eye(2, dtype=dtype), [[1, 0], [0, 1]]),
    ]:
        assert_same(run(make), np.array(expected, dtype))


@each_narrow_type
def test_arrays_arrive_in_32_bits(reference, dtype):
    array, wide = np.array([1, -2], dtype), "int32" if dtype == "int8" else "float32"
    assert gl.tensor(array).dtype == nn.Buffer(array).dtype == wide
    assert gl.compile(lambda x: x)(array).dtype == wide


@pytest.mark.parametrize("name", ["float64", "int64", "int16", "uint16", "complex64", "float8"])
def test_a_type_that_tensors_lack_is_refused(name):
    for make in gl.tensor([1]).astype, lambda x: gl.zeros(1, x), lambda x: gl.tensor([1], x):
        with pytest.raises(gl.GradloomError, match=name):
            make(name)


def test_numbers_that_int8_cannot_hold_are_refused(reference):
    x = gl.tensor([1], "int8")
    counting = gl.compile(lambda: gl.arange(200, dtype="int8"))
    for make in lambda: gl.tensor([300], "int8"), lambda: x + 128, counting:
        with pytest.raises(gl.GradloomError, match="does not fit int8"):
            make()


@each_narrow_type
def test_reading_and_copying(reference, dtype):
    x = gl.tensor([1, -2], dtype)
    assert type(x[0].item()) is (int if dtype == "int8" else float) and x.tolist() == [1, -2]
    assert repr(x) == f"Tensor({'[ 1, -2]' if dtype == 'int8' else '[ 1., -2.]'}, dtype={dtype})"
    for original in x, nn.Buffer(x):
        for other in copy.deepcopy(original), pickle.loads(pickle.dumps(original)):
            assert type(other) is type(original)
            assert_same(other, np.array([1, -2], dtype))


# Promotion.


def test_promotion_is_numpys_cut_to_32_bits(reference):
    cut = {"float64": "float32", "int16": "int32", "int64": "int32"}
    for pair in itertools.product(ALL_TYPES, repeat=2):
        # bfloat16 promotes as float16 does, and neither holds all the values of the other.
        expected = np.result_type(
            *(name.removeprefix("b") for name in pair if name != "bool"), bool
        )
        name = cut.get(expected.name, expected.name)
        if "bfloat16" in pair and name == "float16":
            name = "float32" if "float16" in pair else "bfloat16"
        a, b = (gl.ones(1, dtype) for dtype in pair)
        assert (a * b).dtype == gl.concatenate([a, b]).dtype == name, pair


@each_narrow_type
def test_python_numbers_are_weak_also_as_arguments_of_compiled_functions(reference, dtype):
    def scaled(x, rate):
        return x * (1 - rate) + 2, gl.where(x > 0, x, -rate), x * True

    x, floats = gl.tensor([1, -3], dtype), "float32" if dtype == "int8" else dtype
    eager, compiled = scaled(x, 0.1), gl.compile(scaled)(x, 0.1)
    assert [result.dtype for result in eager] == [floats, floats, dtype]
    for one, other in zip(eager, compiled, strict=True):
        assert_same(other, one.numpy())
    assert gl.compile(gl.compile(scaled))(x, 0.1)[0].dtype == floats
    assert (x * np.float32(2)).dtype == (x * gl.compile(lambda r: r)(0.5)).dtype == "float32"


# Operations.


@each_narrow_type
def test_arithmetic_has_numpys_bits(device, dtype):
    def results(xp, a, b):
        common = [a + b, a - b, a * b, -a, abs(a), a * b + a, a < b, a == b, xp.maximum(a, b)]
        if dtype == "int8":
            return [*common, a // 7, a % 7, a**2, a & b, ~a, a > 300]
        return [*common, a / b, xp.floor(a), xp.where(a > 0, a, b)]

    a, b = draws(37, 3, dtype=dtype, scale=200), draws(3, dtype=dtype, scale=200)
    found = gl.compile(lambda a, b: results(gl, a, b))(gl.tensor(a, dtype), gl.tensor(b, dtype))
    with np.errstate(all="ignore"):
        for one, expected in zip(found, results(np, a, b), strict=True):
            assert_same(one, expected)


def test_float16_meets_a_python_number_as_in_numpy(reference):
    array = np.float16([0.1, 3, 1000])
    for operation in lambda x: x * 0.3, lambda x: x == 0.1, lambda x: 1 / x, lambda x: x - 2049:
        assert_same(operation(gl.tensor(array, "float16")), operation(array))


@each_narrow_type
def test_moving_elements_keeps_type_and_values_at_odd_sizes(device, dtype):
    def moved(xp, x, rows):
        joined = xp.concatenate([x[:1], x[::-1], x[2:]])
        padded = xp.pad(x, 1, constant_values=3)
        return [x.T, x[1:, 1:], x[rows], joined, padded, xp.tile(x[0], 3), xp.tril(x), x[1, 1:2]]

    x, rows = draws(5, 7, dtype=dtype), np.array([4, 0, 4])
    found = gl.compile(lambda *given: moved(gl, *given))(
        gl.tensor(x, dtype), gl.tensor(rows, "int8")
    )
    for one, expected in zip(found, moved(np, x, rows), strict=True):
        assert_same(one, expected.astype(dtype))


@each_half
def test_nothing_overflows_or_stalls_inside_a_function(device, half):
    def statistics(x):
        return x.mean(), x.std(), F.layer_norm(x, 4096), F.softmax(x), (x / x).sum(), x.max()

    array = (draws(4096, scale=100) + 1000).astype(half)
    exact = array.astype(np.float64)
    weights = np.exp(exact - exact.max())
    normalised = (exact - exact.mean()) / exact.std()
    expected = exact.mean(), exact.std(), normalised, weights / weights.sum(), 4096, exact.max()
    for found, value in zip(gl.compile(statistics)(gl.tensor(array, half)), expected, strict=True):
        assert_rounded(found, np.array(value), half)


@each_half
@pytest.mark.parametrize("rows", [1, 33])
def test_products_sum_in_float32(device, half, rows):
    a, b = draws(rows, 131, dtype=half), draws(19, 131, dtype=half)
    found = gl.tensor(a, half) @ gl.tensor(b, half).T
    assert_rounded(found, a.astype(np.float64) @ b.astype(np.float64).T, half)


def test_products_of_bfloat16_tensors_use_matrix_units_at_any_precision(monkeypatch):
    def results(x, w):
        product = F.linear(x, w)
        return product, *gl.grad(product.sum(), [x, w])

    x, w = draws(70, 136, dtype="bfloat16"), draws(75, 136, dtype="bfloat16")
    tensors = gl.tensor(x, "bfloat16"), gl.tensor(w, "bfloat16")
    graph = hardware.graph_of(F.linear, *tensors)
    assert make_plan(graph, hardware.AMPERE).matrix_operands

    monkeypatch.setattr(choice, "_current", Simulator(has_warpgroups=False))
    x, w, ones = x.astype(np.float64), w.astype(np.float64), np.ones((70, 75))
    expected = x @ w.T, ones @ w, ones.T @ x
    for found, exact in zip(gl.compile(results)(*tensors), expected, strict=True):
        assert_rounded(found, exact, "bfloat16")


def test_int8_sums_widen_and_products_are_checked(device):
    x = gl.tensor([[100, 100, -128]], "int8")
    assert_same(x.sum(), np.array(72, np.int32))
    assert_same(x.cumsum(1), np.int32([[100, 200, 72]]))
    assert_same(x.min(), np.array(-128, np.int8))
    assert_same(x @ gl.ones((3, 1), "int8"), np.int8([[72]]))
    for weights in [1, 1, 0], [-1, 0, 1]:
        with pytest.raises(gl.GradloomError, match="does not fit int8"):
            (x @ gl.tensor(weights, "int8")).numpy()


UNARY = """exp expm1 log log1p log2 log10 sqrt square sin cos tan tanh erf floor ceil round abs sign
    cosh sinh arcsinh arctanh arctan arcsin arccos sum mean var std max min prod cumsum cumprod
    flip triu"""
ACTIVATIONS = "relu leaky_relu elu tanh sigmoid silu gelu softmax log_softmax"
LOSSES = """mse_loss l1_loss mean_bias_loss huber_loss binary_cross_entropy cross_entropy
    binary_cross_entropy_with_logits"""
FUNCTIONS = {
    **{name: getattr(gl, name) for name in UNARY.split()},
    **{f"F.{name}": getattr(F, name) for name in ACTIVATIONS.split()},
    **{
        name: lambda x, name=name: getattr(F, name)(x, gl.flip(x).detach())
        for name in LOSSES.split()
    },
    "arctan2": lambda x: gl.arctan2(x, gl.flip(x).detach()),
    "powers": lambda x: gl.stack([x**-3, x.detach() ** 1.5, 2 ** x.detach()]),
    "clip": lambda x: x.clip(0.25, 0.5),
    "labels": lambda x: F.cross_entropy(x, np.ones((2, 4, 4), int), label_smoothing=0.1),
    "nll_loss": lambda x: F.nll_loss(input=x, target=gl.ones((2, 4, 4), "int8")),
    "linear": lambda x: F.linear(x, x.detach()[0, 0], x.detach()[1, 0, 0]),
    "embedding": lambda x: F.embedding([1, 1, 3], x[0, 0]),
    "conv2d": lambda x: F.conv2d(x, x.detach()[:, :2, :2], x.detach()[0, 0, 0, :2]),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x, x.detach()[:, :2, :2]),
    "max_pool2d": lambda x: F.max_pool2d(x, 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 3),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, 3),
    "interpolate": lambda x: F.interpolate(x, 7, mode="bilinear"),
    "layer_norm": lambda x: F.layer_norm(x, 4, np.full(4, 1.1)),
    "rms_norm": lambda x: F.rms_norm(x, 4),
    "group_norm": lambda x: F.group_norm(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, nn.Buffer(np.zeros(4)), None, training=True),
    "dropout": lambda x: F.dropout(x, 0.3),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.detach(), x.detach(), x.detach()),
}


@each_half
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient_are_float32s_rounded_once(reference, name, half):
    """The float32 functions are themselves tested against PyTorch."""
    array = np.random.default_rng(0).uniform(0.1, 0.9, (2, 4, 4, 4)).astype(half)

    def with_gradient(dtype):
        gl.seed(0)
        result = FUNCTIONS[name](x := gl.tensor(array, dtype))
        weights = draws(*result.shape, dtype=half)
        return result, gl.grad((result * weights).sum(), [x])[0]

    for found, exact in zip(with_gradient(half), with_gradient("float32"), strict=True):
        assert_rounded(found, exact.numpy(), half)


# Gradients, state and loops.


@each_half
def test_gradients_cross_casts_as_in_pytorch(device, half):
    torch = pytest.importorskip("torch")

    def gradients(x, w):
        hidden = x.astype(half) * w
        return gl.grad((hidden * hidden).sum(), [x, w])

    x, w = draws(7, 5), draws(5, dtype=half)
    theirs = [torch.tensor(x), torch.tensor(w.astype(np.float32)).to(getattr(torch, half))]
    hidden = theirs[0].requires_grad_().to(theirs[1].dtype) * theirs[1].requires_grad_()
    (hidden * hidden).sum().backward()
    of_x, of_w = gl.compile(gradients)(x, gl.tensor(w, half))
    assert_same(of_x, theirs[0].grad.numpy())
    assert of_w.dtype == half
    np.testing.assert_allclose(of_w.tolist(), theirs[1].grad.tolist(), 2**-7)


@each_half
def test_a_scan_carries_and_stacks_16_bits(device, half):
    def loss_and_gradients(run, start, rows, gain):
        last, outputs = run(lambda carry, row: (carry * gain + row, carry), start, rows)
        return last, outputs, *gl.grad(last.sum() + outputs.sum(), [start, rows, gain])

    def in_python(step, carry, rows):
        outputs = []
        for row in rows:
            carry, output = step(carry, row)
            outputs.append(output)
        return carry, gl.stack(outputs)

    given = [gl.tensor(np.abs(draws(*shape)), half) for shape in [(3,), (5, 3), (3,)]]
    found = gl.compile(loss_and_gradients)(gl.scan, *given)
    gl.use_device("reference")
    *exact, of_gain = loss_and_gradients(in_python, *given)
    for one, expected in zip(found[:-1], exact, strict=True):
        assert_same(one, expected.numpy())
    assert found[-1].dtype == half  # the loop in Python rounds this sum in each step
    np.testing.assert_allclose(found[-1].tolist(), of_gain.tolist(), 2**-6)


@each_narrow_type
def test_a_buffer_keeps_its_type(device, dtype):
    total = nn.Buffer([1, 2, 3], dtype=dtype)
    double = gl.compile(lambda: total.assign(total * 2).sum())
    double(), double()
    assert_same(total, np.array([4, 8, 12], dtype))
    assert_same(total.assign(np.array([5, 6, 7], dtype)), np.array([5, 6, 7], dtype))
    assert_same(total.assign(1), np.ones(3, dtype))
    if dtype == "int8":
        with pytest.raises(gl.GradloomError, match="holds int8"):
            total.assign(gl.tensor([1, 2, 300]))
    else:
        assert_same(total.assign(gl.full(3, 0.1)), np.full(3, 0.1, dtype))


@each_narrow_type
def test_a_parameter_is_float32(reference, dtype):
    assert_same(nn.Parameter(gl.tensor([1, -2], dtype)), np.float32([1, -2]))


@each_half
def test_the_search_for_nan_sees_16_bits(reference, monkeypatch, half):
    monkeypatch.setenv("GRADLOOM_FIND_NAN", "1")
    x = gl.tensor([-1, 100], half)
    gl.compile(lambda x: gl.where(x < 0, -np.inf, x))(x)  # an infinity that is meant
    with pytest.raises(gl.GradloomError, match=r"log, called at .* made NaN"):
        gl.log(x)
    with pytest.raises(gl.GradloomError, match=r"exp, called at .* made an infinity"):
        gl.exp(x)


def test_fit_measures_a_16_bit_output_in_float32(reference):
    class Rounding(nn.Linear):
        def forward(self, x):
            return super().forward(x).astype("float16")

    x, y, model = draws(64, 3), np.full((64, 1), 500, np.float32), Rounding(3, 1)
    expected = np.square(model(x).numpy() - y).mean()  # far beyond float16
    optimizer = gl.optim.SGD(model.parameters(), lr=0.1)
    history = gl.fit(model, (x, y), loss=F.mse_loss, optimizer=optimizer, epochs=2, batch_size=64)
    assert history["loss"][0] == pytest.approx(expected) and history["loss"][1] < 0.7 * expected
