"""What is compared with the reference: a case or more for every kind of kernel.

Sizes are odd wherever a schedule allows it, so that tiles have edges. They are chosen to reach a
schedule, which the case's name or a comment says. No case has a kink, such as a ReLU's, after a
rounded value: there the least error would change a gradient altogether.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import gradloom as gl
from gradloom import nn, optim
from gradloom.diagnosis.comparison import EXACT, LAYERS, MAPS, SUMS, Tolerance
from gradloom.diagnosis.trial import Case, Trial
from gradloom.dtypes import DType
from gradloom.errors import GradloomError
from gradloom.models.kv_cache import LayerCache, Past
from gradloom.models.matrices import PackedLinear
from gradloom.nn import functional as F
from gradloom.tensors.tensor import Tensor

Results: TypeAlias = Sequence[Tensor]
_Run: TypeAlias = Callable[[Trial], Results]

CASES: dict[str, Case] = {}


def _case(name: str, tolerance: Tolerance, *, has_products: bool = False) -> Callable[[_Run], _Run]:
    def add(run: _Run) -> _Run:
        CASES[name] = Case(name, run, tolerance, has_products)
        return run

    return add


def _called(trial: Trial, function: Callable[..., Any], *inputs: Any) -> Results:
    return [*trial.compile(function)(*inputs)]


# Maps, types and views.


@_case("maps: functions", MAPS)
def _functions(trial: Trial) -> Results:
    def run(x: Tensor, positive: Tensor) -> Results:
        of_any = [gl.exp, gl.expm1, gl.sin, gl.cos, gl.tanh, gl.erf, gl.abs, F.relu]
        of_positive = [gl.log, gl.log1p, gl.sqrt]
        pairs = [x / positive, positive**x, gl.maximum(x, positive), gl.where(x < 0, x, -positive)]
        return [*(f(x) for f in of_any), *(f(positive) for f in of_positive), *pairs]

    return trial.differentiate(run, trial.uniform(-2, 2, 37, 53), trial.uniform(0.5, 2, 53, 1).T)


@_case("maps: integers and bytes", EXACT)
def _integers(trial: Trial) -> Results:
    def run(a: Tensor, b: Tensor, pixels: Tensor) -> Results:
        arithmetic = [a * a, a // b, a % b, a // -b, a % -b, (a ^ b) & (a | 77), a.sum(0), a.min(1)]
        return [*arithmetic, (a < b) | (a == 3), pixels[:, ::-1], (a % 100 - 50).astype("int8")]

    pixels = gl.tensor(trial.integers(0, 256, 5, 37).numpy().astype(np.uint8))
    a, b = trial.integers(-40_000, 40_000, 19, 45), trial.integers(1, 300, 19, 45)
    return _called(trial, run, a, b, pixels)


@_case("maps: rounding and 16-bit types", EXACT)
def _rounding(trial: Trial) -> Results:
    def run(x: Tensor, stored: Tensor) -> Results:
        halves = [x.astype("float16"), x.astype("bfloat16"), stored.astype("float32")]
        return [*halves, gl.round(x), gl.floor(x), x.astype("int32")]

    # These lie halfway between two numbers of one of the types, and go to the even one.
    ties = [0.5, 1.5, -2.5, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    x = np.concatenate([ties, *(trial.uniform(a, b, 250).numpy() for a, b in ((-9, -1), (1, 6e4)))])
    return _called(trial, run, gl.tensor(x), gl.tensor(x, "float16"))


@_case("maps: views", MAPS)
def _views(trial: Trial) -> Results:
    def run(x: Tensor, y: Tensor) -> Results:
        joined = gl.concatenate([gl.transpose(x, (2, 0, 1)), y], 1)
        return [gl.pad(joined[1::2, :, ::-1], 2, constant_values=3), gl.roll(x, 5, 1)]

    return trial.differentiate(run, trial.normal(7, 33, 18), trial.normal(18, 4, 33))


@_case("maps: random draws", EXACT)
def _random_draws(trial: Trial) -> Results:
    draw = trial.compile(lambda x: [gl.random.uniform(size=4099), F.dropout(x, 0.5)])
    x = trial.normal(33, 65)
    return [*draw(x), *draw(x)]


@_case("maps: a tensor of 128 MiB", EXACT)
def _large_tensor(trial: Trial) -> Results:
    """It exceeds the binding, and the count of groups, that WebGPU and Vulkan guarantee."""
    x = gl.arange(2**25 + 1) ^ 5
    return _called(trial, lambda x: [x[::4099], x[-3:]], x)


# Products. The gradients of one product have its operands in the other layouts.


@_case("products: large", SUMS, has_products=True)
def _large_product(trial: Trial) -> Results:
    rows, columns, k = trial.size(256, 4096), trial.size(128, 1536), trial.size(192, 1024)
    return trial.differentiate(F.linear, trial.normal(rows, k), trial.weights(columns, k))


@_case("products: odd sizes", SUMS, has_products=True)
def _odd_product(trial: Trial) -> Results:
    x, weight = trial.normal(trial.size(131, 2051), 77), trial.weights(203, 77)
    return trial.differentiate(F.linear, x, weight, trial.normal(203))


@_case("products: batched, thin and split-K", SUMS, has_products=True)
def _other_products(trial: Trial) -> Results:
    shapes = [(5, 33, 40), (5, 40, 24), (67, 129), (129, 3), (24, 5000), (5000, 40)]
    return _called(
        trial,
        lambda *x: [a @ b for a, b in zip(x[::2], x[1::2], strict=True)],
        *(trial.normal(*shape) for shape in shapes),
    )


@_case("products: fused epilogues", LAYERS, has_products=True)
def _epilogues(trial: Trial) -> Results:
    """The hidden layer is 16-bit and is not returned, as warp specialisation requires."""

    def run(x: Tensor, up: Tensor, bias: Tensor, down: Tensor) -> Tensor:
        return x + F.linear(F.gelu(F.linear(x, up, bias)), down)

    rows, width = trial.size(136, 4104), trial.size(64, 384)
    up, down = trial.weights(4 * width, width), trial.weights(width, 4 * width)
    return trial.differentiate(run, trial.normal(rows, width), up, trial.normal(4 * width), down)


# Convolutions.


def _convolution(name: str, images: tuple[int, ...], weight: tuple[int, ...], **how: int) -> None:
    convolve = F.conv2d if len(weight) == 4 else F.conv1d

    @_case(f"convolutions: {name}", SUMS, has_products=True)
    def run(trial: Trial) -> Results:
        inputs = trial.normal(trial.size(2, 16), *images), trial.weights(*weight)
        return trial.differentiate(lambda x, w: convolve(x, w, **how), *inputs)


# Without matrix units the first is Winograd's. The input's gradient is a transposed convolution in
# the second, and kn2row in the third.
_convolution("wide 3x3", (19, 16, 96), (96, 3, 3, 96), padding=1)
_convolution("strided", (17, 14, 24), (40, 3, 3, 24), stride=2, padding=1)
_convolution("three channels", (21, 18, 3), (32, 5, 5, 3), padding=2)
_convolution("depthwise", (15, 13, 24), (24, 3, 3, 1), padding=1, groups=24)
_convolution("dilated groups in 1D", (45, 32), (48, 3, 16), dilation=2, groups=2)


@_case("convolutions: with batch norm", LAYERS, has_products=True)
def _convolution_and_norm(trial: Trial) -> Results:
    """The norm's statistics come from the epilogue of the convolution before it."""

    def run(x: Tensor, first: Tensor, gain: Tensor, second: Tensor) -> Tensor:
        normed = F.batch_norm(F.conv2d(x, first, padding=1), None, None, gain, training=True)
        return F.conv2d(F.silu(normed), second)

    x, gain = trial.normal(trial.size(2, 32), 16, 16, 16), trial.uniform(0.5, 1.5, 32)
    first, second = trial.weights(32, 3, 3, 16), trial.weights(16, 1, 1, 32)
    return trial.differentiate(run, x, first, gain, second)


@_case("convolutions: pooling", MAPS)
def _pooling(trial: Trial) -> Results:
    return trial.differentiate(
        lambda x: [F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2)], trial.normal(3, 13, 15, 10)
    )


# Attention.


@_case("attention: causal", LAYERS, has_products=True)
def _causal_attention(trial: Trial) -> Results:
    heads = (trial.normal(trial.size(2, 8), 4, trial.size(72, 264), 64) for _ in range(3))
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    return trial.differentiate(attend, *heads)


@_case("attention: long, masked and grouped", LAYERS, has_products=True)
def _long_attention(trial: Trial) -> Results:
    """With over 512 keys it is fused on every device, and a GPU skips the hidden tiles."""
    length = 523
    behind = np.arange(length)[:, None] - np.arange(length)
    is_seen = (np.abs(behind) < 150) & (np.arange(length) != 7)[:, None]  # one query sees nothing

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    heads = (trial.normal(1, count, length, 32) for count in (8, 2, 2))
    return trial.differentiate(run, *heads, gl.tensor(is_seen))


@_case("attention: KV cache", SUMS)
def _cached_attention(trial: Trial) -> Results:
    cache = LayerCache.empty(2, 1100, 64, DType.FLOAT16)
    for table in cache:
        table.assign(gl.tensor(trial.normal(*table.shape).numpy(), "float16"))
    attend = trial.compile(lambda start, q, k, v: Past(cache, start).attend(q, k, v, 0.125, None))
    tokens = [[trial.normal(1, heads, 1, 64) for heads in (6, 2, 2)] for _ in range(3)]
    return [attend(gl.tensor(at), *x) for at, x in zip((0, 70, 1099), tokens, strict=True)]


# Reductions and norms.


@_case("reductions: rows and columns", SUMS)
def _reductions(trial: Trial) -> Results:
    def run(x: Tensor, wide: Tensor) -> Results:
        return [x.sum(0), x.max(0), x.mean(1), x.min(1), wide.var(1), gl.cumsum(x[:5], 1)]

    return trial.differentiate(run, trial.normal(1031, 37), trial.normal(3, 20_011))


@_case("reductions: a long sum", SUMS)
def _long_sum(trial: Trial) -> Results:
    return _called(trial, lambda x: [x.sum(), x.argmax()], trial.uniform(0, 1, 1_000_003))


@_case("reductions: softmax and cross-entropy", SUMS)
def _softmax(trial: Trial) -> Results:
    def run(short: Tensor, logits: Tensor, labels: Tensor) -> Results:
        return [F.softmax(short), F.cross_entropy(logits, labels, reduction="none")]

    labels = trial.integers(0, 5003, 35)
    return trial.differentiate(run, trial.normal(129, 10), trial.normal(35, 5003), labels)


@_case("norms: layer and RMS", SUMS)
def _row_norms(trial: Trial) -> Results:
    def run(x: Tensor, gain: Tensor, bias: Tensor) -> Results:
        return [F.layer_norm(x, 200, gain, bias), F.rms_norm(x[:9], 200, gain)]

    return trial.differentiate(run, trial.normal(1024, 200), trial.normal(200), trial.normal(200))


@_case("norms: batch and group", SUMS)
def _column_norms(trial: Trial) -> Results:
    def run(x: Tensor, gain: Tensor) -> Results:
        return [F.batch_norm(x, None, None, gain, training=True), F.group_norm(x, 3, gain)]

    return trial.differentiate(run, trial.uniform(1, 4, 6, 23, 19, 12), trial.normal(12))


# Indices, sorting and loops.


@_case("indices: gather and scatter", SUMS)
def _gather_and_scatter(trial: Trial) -> Results:
    """A gather's gradient is a scatter, which sorts its items if they and the rows are many."""

    def run(table: Tensor, few: Tensor, long_table: Tensor, many: Tensor) -> Results:
        return [F.embedding(few, table), F.embedding(many, long_table)]

    few, many = trial.integers(0, 65, 301), trial.integers(0, 70, 9001)
    small, large = trial.normal(65, 36), trial.normal(20_011, 16)
    return trial.differentiate(run, small, few, large, many * many * 4)


@_case("indices: one out of range", EXACT)
def _bad_index(trial: Trial) -> Results:
    """A kernel reports it through the device's error word."""
    take, x = trial.compile(lambda x, rows: gl.take(x, rows, 0)), trial.normal(5, 3)
    try:
        take(x, gl.tensor([1, 7])).numpy()
        message = ""
    except GradloomError as error:
        message = str(error)
    return [gl.tensor(message.startswith("Index 7 ")), take(x, gl.tensor([4, 0]))]


@_case("sorting: sort and top-k", EXACT)
def _sorting(trial: Trial) -> Results:
    def run(x: Tensor, ties: Tensor) -> Results:
        return [gl.sort(x), *gl.topk(x[:, :100], 5), gl.argsort(ties, descending=True)]

    return _called(trial, run, trial.normal(3, 2500), trial.integers(0, 9, 7, 45))


@_case("scan: a recurrent layer", LAYERS)
def _scan(trial: Trial) -> Results:
    def run(first: Tensor, items: Tensor, weight: Tensor) -> Results:
        def step(hidden: Tensor, item: Tensor) -> tuple[Tensor, Tensor]:
            hidden = gl.tanh(F.linear(hidden, weight) + item)
            return hidden, hidden

        return gl.scan(step, first, items)

    inputs = trial.normal(5, 48), trial.normal(11, 5, 48), trial.weights(48, 48)
    return trial.differentiate(run, *inputs)


# Packed weights.


def _packed(trial: Trial, format: str) -> PackedLinear:
    layer = PackedLinear((trial.size(136, 2056), 256), format)
    layer.fill(trial.weights(*layer.shape).numpy())
    return layer


@_case("packed weights: one token", SUMS)
def _matvecs(trial: Trial) -> Results:
    layers = [_packed(trial, format) for format in ("bf16", "f16", "int8", "q8", "q4")]

    def run(x: Tensor, weight: Tensor) -> Results:
        return [F.linear(F.rms_norm(x, 256), weight), *(layer(x) for layer in layers)]

    return _called(trial, run, trial.normal(1, 256), trial.weights(77, 256))


@_case("packed weights: many tokens", LAYERS, has_products=True)
def _packed_products(trial: Trial) -> Results:
    return trial.differentiate(_packed(trial, "q4"), trial.normal(70, 256))


# Training.


def _changes(parameters: Sequence[nn.Parameter], step: Callable[[], object]) -> Results:
    """How far two steps move each parameter. Its value itself would hide a wrong step."""
    before = [x.numpy() for x in parameters]
    step()
    step()
    return [gl.tensor(x.numpy() - old) for x, old in zip(parameters, before, strict=True)]


@_case("training: optimizers", LAYERS)
def _optimizers(trial: Trial) -> Results:
    weights = [nn.Parameter(trial.weights(24, 45)) for _ in range(4)]
    optimizers = [
        optim.SGD(weights[:1], lr=0.1, momentum=0.9, nesterov=True, max_grad_norm=20.0),
        optim.AdamW(weights[1:2], lr=0.1),
        optim.RMSprop(weights[2:3], lr=0.1, momentum=0.5),
        optim.Muon(weights[3:], lr=0.5, ns_steps=2),
    ]

    @trial.compile
    def step(gradient: Tensor) -> None:
        for optimizer in optimizers:
            optimizer.step([gradient])

    return _changes(weights, lambda: step(trial.normal(24, 45)))


@_case("training: updates in products", LAYERS, has_products=True)
def _training_step(trial: Trial) -> Results:
    """The update is the epilogue of its gradient's product. In f16 the loss is scaled instead."""
    first, second = nn.Parameter(trial.weights(72, 100)), nn.Parameter(trial.weights(10, 72))
    optimizer = optim.SGD([first, second], lr=0.5, momentum=0.9)

    @trial.compile
    def step(x: Tensor, labels: Tensor) -> None:
        optimizer.minimize(F.cross_entropy(F.linear(gl.tanh(F.linear(x, first)), second), labels))

    return _changes([first, second], lambda: step(trial.normal(96, 100), trial.integers(0, 10, 96)))


@_case("training: shapes that vary", SUMS)
def _varying_shapes(trial: Trial) -> Results:
    """The later lengths share a padded plan."""
    run = trial.compile(lambda x, weight: F.softmax(F.linear(x, weight), 0))
    weight = trial.weights(20, 33)
    return [run(trial.normal(length, 33), weight) for length in (21, 26, 23)]


@_case("eager: layers and gradients", LAYERS)
def _eager(trial: Trial) -> Results:
    def run(images: Tensor, filters: Tensor, weight: Tensor, labels: Tensor) -> Results:
        features = F.avg_pool2d(gl.tanh(F.conv2d(images, filters)), 2).reshape(9, -1)
        return [F.cross_entropy(F.linear(features, weight), labels, reduction="none")]

    inputs = trial.normal(9, 8, 8, 3), trial.weights(12, 3, 3, 3), trial.weights(7, 108)
    return trial.differentiate(run, *inputs, trial.integers(0, 7, 9), is_eager=True)


# What a compiler's fast maths would spoil.

_LARGE = [10.5, 20, 45, 88, 89, 104, 1e4, 1e13, 1e30]


@_case("fast maths: saturation", MAPS)
def _saturation(trial: Trial) -> Results:
    """Each result is at most 1, although a step on the way to it overflows."""

    def run(x: Tensor) -> Results:
        slopes = [gl.grad(f(x).sum(), [x])[0] for f in (F.silu, F.gelu)]
        return [gl.tanh(x), gl.erf(x), F.sigmoid(x), 1 / (1 + gl.exp(x)), F.softmax(x), *slopes]

    return _called(trial, run, gl.tensor([*_LARGE, *(-x for x in _LARGE)]))


@_case("fast maths: NaN and infinity", EXACT)
def _not_finite(trial: Trial) -> Results:
    def run(a: Tensor, b: Tensor) -> Results:
        tests = [gl.isnan(a), gl.isinf(b), a == b, a != b, a < b, a >= b]
        return [*tests, F.relu(a), a.clip(0, 2), a.max(), gl.where(b > -5, -math.inf, b)[3:].max()]

    a, b = [1, math.nan, math.nan, 1, 0], [math.nan, 1, math.nan, 1, math.inf]
    return _called(trial, run, gl.tensor(a), gl.tensor(b))


@_case("fast maths: regrouping", EXACT)
def _regrouping(trial: Trial) -> Results:
    """A value that is computed twice must equal itself, and equal elements have no variance."""

    def run(x: Tensor, equal: Tensor) -> Results:
        squares = x * x * 0.3
        matches = (squares == squares.max(1, keepdims=True)).sum(1)
        return [matches, squares.argmax(1), equal.var(1), F.layer_norm(equal, 768)]

    equal = np.repeat([[1000.1], [-0.3], [123456.7], [3.3e10]], 768, 1)
    return _called(trial, run, trial.normal(16, 5001), gl.tensor(equal))


@_case("fast maths: angles and powers", MAPS)
def _beyond_the_usual_range(trial: Trial) -> Results:
    """A GPU's own sine holds only near zero, and its power only for a positive base."""

    def run(angles: Tensor, base: Tensor, exponent: Tensor) -> Results:
        return [gl.sin(angles), gl.cos(angles), base**exponent]

    exponents = gl.tensor(np.arange(99.0) % 4)
    return _called(trial, run, trial.uniform(-8e3, 8e3, 999), trial.uniform(-2, -1, 99), exponents)
