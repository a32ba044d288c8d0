"""bf16 and f16 on NVIDIA's tensor cores, with the instructions of Hopper, Ampere and Turing."""

import functools
import math
import os
import warnings
from unittest import mock

import hardware
import numpy as np
import pytest
import simulator
from conftest import require
from simulator import Simulator

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends import choice, compiled, cuda
from gradloom.backends.choice import current_device
from gradloom.backends.reference import HOST
from gradloom.compiler.memory import row_padding
from gradloom.nn import functional as F
from gradloom.schedules import tile_grid
from gradloom.schedules.nvidia import attention_loop, matmul, tiling
from gradloom.schedules.nvidia.ptx import has_wgmma

# A bfloat16 has 8 significant bits, so one rounding is off by at most 2**-9, and about half that on
# average. Attention rounds its weights, its result and their gradients.
ATTENTION_TOLERANCE = 3 * 2.0**-9


@functools.cache
def card_without_wgmma():
    with mock.patch.dict(os.environ, GRADLOOM_HOPPER="0"):
        return cuda.open_device(0)


@functools.cache
def card_as_turing():
    with mock.patch("gradloom.backends.cuda.targets.target_for", return_value="sm_75"):
        return hardware.limited(cuda.open_device(0), opt_in_group_memory=64 * 1024)


HALF = "bf16"  # the precision of the running test


@pytest.fixture(
    params=[
        *(f"cuda-{x}-{half}" for x in ("wgmma", "mma.sync") for half in ("bf16", "f16")),
        *("cuda-turing-f16", "simulated-wgmma-bf16", "simulated-mma.sync-bf16"),
    ]
)
def tensor_cores(request, monkeypatch):
    """Whether they are real."""
    where, instruction, half = request.param.split("-")
    monkeypatch.setitem(globals(), "HALF", half)
    monkeypatch.setenv("GRADLOOM_MATRICES", "1")  # or Turing's would be timed first
    if where == "simulated":
        device = Simulator(instruction == "wgmma", is_turing=instruction == "turing")
        monkeypatch.setattr(choice, "_current", device)
        return False
    require("cuda")
    if half not in current_device().info.features:
        pytest.skip(f"this card has no tensor cores for {half}")
    if instruction != "wgmma":
        card = card_as_turing() if instruction == "turing" else card_without_wgmma()
        monkeypatch.setattr(choice, "_current", card)
    return True


def rounded(values):
    return simulator.widen(simulator.narrow(values, HALF), HALF)


def draw(*shape, seed=0):
    """Numbers that bfloat16 holds exactly, so that their products are exact too."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def error(got, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(got) - expected) / np.linalg.norm(expected)


def in_16_bits(function, *arguments):
    return gl.compile(function, precision=HALF)(*arguments)


def on_reference(function, *arguments):
    with mock.patch.object(choice, "_current", HOST):
        return gl.compile(function)(*arguments)


def test_a_device_without_tensor_cores_says_so_once_and_computes_in_f32():
    a, b = np.random.default_rng(0).random((2, 32, 32), np.float32)
    with hardware.using(hardware.cpu(matrices=())), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        products = [in_16_bits(lambda a, b: a @ b, a, b) for _ in range(2)]
    assert len(caught) <= 1  # none if an earlier test has had it
    assert all("f32 instead of bf16" in str(warning.message) for warning in caught)
    assert error(products[0], a.astype(np.float64) @ b) < 1e-6


@pytest.mark.parametrize(
    ("batch", "rows", "columns", "depth"),
    [
        ((), 16, 16, 16),
        ((), 65, 129, 67),
        ((), 200, 136, 520),
        ((), 250, 512, 328),
        ((), 72, 64, 1500),
        ((2,), 130, 72, 64),
        ((), 2048, 4352, 192),
        ((), 4099, 1003, 501),
        ((), 4096, 1024, 2048),
        ((), 264, 392, 20000),
        ((3, 5), 130, 72, 264),
        ((70,), 256, 256, 64),
    ],
)
def test_products_in_all_transposes(tensor_cores, batch, rows, columns, depth):
    if not tensor_cores and math.prod((*batch, rows, columns, depth)) > 2**25.5 / math.prod(batch):
        pytest.skip("too large to simulate")
    a, b = draw(*batch, rows, depth), draw(*batch, depth, columns, seed=1)

    def products(a, b, a_flipped, b_flipped):
        lefts, rights = (a, a_flipped.swapaxes(-1, -2)), (b, b_flipped.swapaxes(-1, -2))
        return [left @ right for left in lefts for right in rights]

    expected = a.astype(np.float64) @ b
    errors = [error(x, expected) for x in in_16_bits(products, a, b, a.mT.copy(), b.mT.copy())]
    assert max(errors) < 1e-5, errors


def test_operands_round_to_the_nearest_16_bit_float(tensor_cores):
    spacing = {"bf16": 2.0**-7, "f16": 2.0**-10}[HALF]
    a = np.full((16, 16), 1 + 0.75 * spacing, np.float32)
    product = in_16_bits(lambda a: a @ gl.eye(16), a)
    np.testing.assert_array_equal(product, np.full_like(a, 1 + spacing))


def test_slices_and_epilogues(tensor_cores):
    x, weight, bias, residual = draw(262, 400), draw(272, 256), draw(264), draw(256, 264)

    def layer(x, weight, bias, residual):
        return F.gelu(F.linear(x[6:, 8:264], weight[:264], bias) / 16) + residual

    arguments = (x, weight, bias, residual)
    assert error(in_16_bits(layer, *arguments), on_reference(layer, *arguments)) < 1e-5


@pytest.mark.parametrize(("rows", "columns", "depth"), [(300, 392, 328), (512, 381, 64)])
def test_warp_specialisation_gives_the_epilogue_a_rounded_product(
    tensor_cores, monkeypatch, rows, columns, depth
):
    monkeypatch.setattr(tiling, "_EPILOGUE_HAND_OVER", -1e9)  # wherever they are allowed
    monkeypatch.setattr(
        tile_grid, "_RASTER_HEIGHT", 2
    )  # so that few tiles already have a short last sweep
    rows *= 20 if tensor_cores else 1
    # These fractions have exact sums in any order, which round in one way only.
    x, weight = (np.round(np.tanh(draw(n, depth)) * 32) / 32 for n in (rows, columns))
    residual = draw(rows, columns)

    def layer(x, weight, residual):
        stream = F.linear(x, weight) + residual
        # It is stored, but is no result. In f16 only what leads to another product is rounded.
        return stream[::-1] + stream, stream[:16, :16] @ gl.eye(16)

    sums = x @ weight.T
    is_warp_specialised = has_wgmma(current_device().capabilities)
    stream = (rounded(sums) if is_warp_specialised else sums) + residual
    np.testing.assert_array_equal(in_16_bits(layer, x, weight, residual)[0], stream[::-1] + stream)
    tiling.split_k_length.cache_clear()


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(2100, 136, 24), (2048, 200, 392), (9000, 1544, 776)]
)
def test_a_bias_gradient_comes_out_of_the_weight_gradient(tensor_cores, rows, outputs, inputs):
    if not tensor_cores and rows > 4096:
        pytest.skip("too large to simulate")
    left, right, x = draw(rows, 16), np.eye(16, outputs, 3, np.float32), draw(rows, inputs)
    right += np.eye(16, outputs, outputs - 16)

    def gradients(left, right, x):
        upstream = left @ right  # exact in bfloat16
        return upstream.T @ x, upstream.sum(0)

    with mock.patch.object(matmul, "ColumnSumsOfA", wraps=matmul.ColumnSumsOfA) as fused:
        weight_gradient, bias_gradient = in_16_bits(gradients, left, right, x)
    upstream = left.astype(np.float64) @ right
    assert fused.called
    assert error(weight_gradient, upstream.T @ x) < 1e-5
    assert error(bias_gradient, upstream.sum(0)) < 1e-5


@pytest.mark.parametrize("width", [136, 200])
def test_rows_that_are_stored_with_gaps(tensor_cores, width):
    def network(x, first, second):
        hidden = F.gelu(x @ first / 8)
        result = hidden @ second + hidden[::-1, :24]
        return [result, *gl.grad((result * draw(*result.shape)).sum(), [x, first, second])]

    arguments = (draw(70, width), draw(width, width + 8), draw(width + 8, 24))
    got = in_16_bits(network, *arguments)
    with mock.patch.object(row_padding, "_SHORTEST_ROW", 1000):
        for with_gaps, without in zip(got, in_16_bits(network, *arguments), strict=True):
            np.testing.assert_array_equal(with_gaps, without)
    errors = [error(*pair) for pair in zip(got, on_reference(network, *arguments), strict=True)]
    assert max(errors) < 3 * 2.0**-9, errors


def test_a_product_in_parts_is_a_factor_of_the_next(tensor_cores):
    def low_rank(x, down, up):
        return x @ down @ up

    arguments = (draw(32, 4096), draw(4096, 16), draw(16, 40))
    assert error(in_16_bits(low_rank, *arguments), on_reference(low_rank, *arguments)) < 2.0**-8


@pytest.mark.parametrize(
    "view", [lambda x: x.reshape(2, 16, 32), lambda x: x[16:], lambda x: x.T[8:]]
)
def test_a_view_that_is_both_a_result_and_a_factor(tensor_cores, view):
    def layers(x, weight):
        hidden = view(gl.tanh(x @ weight / 8))
        return hidden, hidden @ weight

    arguments = (draw(32, 32), draw(32, 32, seed=1))
    errors = list(map(error, in_16_bits(layers, *arguments), on_reference(layers, *arguments)))
    assert errors[0] < 1e-5
    assert errors[1] < 2.0**-8


def test_one_matrix_padded_to_a_batch(tensor_cores):
    def products(a, b):
        widths = ((0, 1), (0, 0), (0, 0))
        return gl.pad(a, widths) @ gl.pad(b, widths)

    arguments = (draw(1, 256, 64), draw(1, 64, 256))
    assert error(in_16_bits(products, *arguments), on_reference(products, *arguments)) < 1e-5


def test_an_epilogue_that_checks_an_index_inside_a_padding(tensor_cores):
    def layer(x, table, row):
        return x @ x + gl.pad(table[row], ((0, 0), (8, 0)))

    arguments = (draw(32, 32), draw(3, 32, 24), np.array(1))
    assert error(in_16_bits(layer, *arguments), on_reference(layer, *arguments)) < 1e-5


def test_an_epilogue_checks_no_index_past_the_edge(tensor_cores):
    def looked_up(a, b):
        return gl.arange(5)[(a @ b - 16).astype("int32")]  # a sum of 0 would be out of range

    found = in_16_bits(looked_up, np.ones((19, 16), np.float32), np.ones((16, 21), np.float32))
    np.testing.assert_array_equal(found, np.zeros((19, 21)))


@pytest.mark.parametrize(
    ("images", "weight", "options"),
    [
        ((4, 14, 14, 32), (64, 3, 3, 32), {"padding": 1}),
        ((3, 17, 13, 24), (40, 3, 2, 24), {"stride": 2, "padding": (1, 0), "dilation": (1, 2)}),
        ((2, 10, 20, 3), (21, 5, 5, 3), {"padding": 2}),
    ],
)
def test_convolution_and_its_gradients(tensor_cores, images, weight, options):
    def convolve(images, weight):
        result = F.conv2d(images, weight, **options)
        return [result, *gl.grad((result * draw(*result.shape)).sum(), [images, weight])]

    arguments = (draw(*images), draw(*weight))
    pairs = zip(in_16_bits(convolve, *arguments), on_reference(convolve, *arguments), strict=True)
    errors = [error(got, expected) for got, expected in pairs]
    assert max(errors) < 1e-5, errors


@pytest.mark.parametrize(
    ("queries", "keys", "size", "options"),
    [
        (256, 256, 64, {"is_causal": True}),
        (333, 333, 64, {"is_causal": True}),
        (70, 200, 32, {"is_causal": True}),
        (200, 70, 128, {"is_causal": True}),
        (129, 257, 80, {}),
        (1, 65, 50, {"scale": -0.1}),
        (100, 131, 64, {"mask": "bool"}),
        (100, 131, 64, {"mask": "float", "is_causal": True}),
        (130, 130, 64, {"dropout_p": 0.3, "is_causal": True}),
        (96, 96, 64, {"enable_gqa": True}),
        pytest.param(70, 66, 256, {"is_causal": True}, id="wide_heads", marks=pytest.mark.long),
        pytest.param(20, 20, 168, {}, id="wide_heads-168"),
        pytest.param(
            600, 530, 64, {"mask": "window"}, id="tiles_that_are_hidden", marks=pytest.mark.long
        ),
    ],
)
def test_attention_and_its_gradients(tensor_cores, queries, keys, size, options):
    options = dict(options)
    batch, heads = (3, 4) if tensor_cores else (1, 2)
    shared_heads = heads // 2 if options.get("enable_gqa") else heads
    arguments = [draw(batch, heads, queries, size)]
    arguments += [draw(batch, shared_heads, keys, size, seed=seed) for seed in (1, 2)]
    mask = options.pop("mask", None)
    if mask == "float":
        arguments.append(draw(heads, queries, keys))
    elif mask == "window":
        options["attn_mask"] = abs(np.arange(queries)[:, None] - np.arange(keys) - 40) < 130
        options["attn_mask"][400, 350] = False  # a gap among tiles that are otherwise all visible
    elif mask == "bool":
        options["attn_mask"] = draw(batch, 1, queries, keys) > 0
        options["attn_mask"][:, :, 3] = False  # a query that sees nothing

    def attend(*operands):
        result = F.scaled_dot_product_attention(*operands, **options)
        return [result, *gl.grad((result * draw(*result.shape, seed=3)).sum(), operands)]

    gl.seed(0)
    got = in_16_bits(attend, *arguments)
    gl.seed(0)
    errors = [error(*pair) for pair in zip(got, on_reference(attend, *arguments), strict=True)]
    assert max(errors) < ATTENTION_TOLERANCE, errors


@pytest.mark.parametrize("growth", [0.5, 2, 60, -60])
def test_attention_whose_largest_score_grows_from_step_to_step(tensor_cores, growth):
    """The running maximum lags behind a slow growth. A fast one would overflow without it."""
    query, key, value = (draw(1, 1, n, 64, seed=n) for n in (20, 320, 321))
    query[..., 0], key[..., 0] = 8, rounded(np.arange(320, dtype=np.float32) // 64 * growth)
    query[..., ::3, 0] = 0  # rows whose maximum stays, among those where it grows

    def attend(query, key, value):
        result = F.scaled_dot_product_attention(query, key, value)
        return [result, *gl.grad((result * draw(*result.shape)).sum(), [key, value])]

    arguments = (query, key, value[:, :, :320])
    errors = list(map(error, in_16_bits(attend, *arguments), on_reference(attend, *arguments)))
    assert max(errors) < ATTENTION_TOLERANCE, errors


@pytest.mark.parametrize("wanted", range(3))
def test_attention_with_only_one_gradient(tensor_cores, monkeypatch, wanted):
    # Two of the three heads count as the last ones, whose groups run in another order.
    monkeypatch.setattr(attention_loop, "_CACHED_BYTES", 2 * 70 * 40 * 4)

    def gradient(*operands):
        result = F.scaled_dot_product_attention(*operands, is_causal=True)
        return gl.grad((result * draw(*result.shape)).sum(), [operands[wanted]])[0]

    operands = [draw(1, 3, 70, 40, seed=seed) for seed in range(1, 4)]
    got, expected = in_16_bits(gradient, *operands), on_reference(gradient, *operands)
    assert error(got, expected) < ATTENTION_TOLERANCE


@pytest.mark.parametrize(("is_added", "kind"), [(True, float), (False, float), (False, np.float32)])
def test_the_lowest_float_masks_a_whole_row(tensor_cores, is_added, kind):
    lowest = kind(np.finfo(np.float32).min)  # which bfloat16 rounds to -inf

    def weights(x, bias, is_seen):
        scores = x @ x.swapaxes(-1, -2) / 16 + bias
        if is_added:
            return F.softmax(scores + (1 - is_seen) * lowest, -1)
        return F.softmax(gl.where(is_seen == 0, lowest, scores * 0.5 + 1), -1)

    arguments = (draw(2, 16, 16), draw(16), np.tri(16, k=-1))
    assert error(in_16_bits(weights, *arguments), on_reference(weights, *arguments)) < 2.0**-8


def test_the_largest_of_rounded_values_still_gets_its_gradient(tensor_cores):
    def gradient(a, b):
        scaled = gl.tanh(a @ b / 8)
        return gl.grad(scaled.max(-1).sum() + (scaled @ b).sum() * 0, [scaled])[0]

    shares = in_16_bits(gradient, draw(256, 64), draw(64, 64)).numpy()
    np.testing.assert_allclose(shares.sum(-1), 1, rtol=2.0**-8)


def test_a_gpt_learns_as_in_f32_and_repeats_bit_for_bit(tensor_cores):
    if not tensor_cores:
        pytest.skip("too long to simulate")
    tokens = np.random.default_rng(0).integers(0, 67, (8, 101))

    def losses(precision):
        gl.seed(0)
        model = gl.models.GPT(67, 100, layers=2, heads=3, width=96, dropout=0.1)
        optimizer = optim.AdamW(model.parameters(), 3e-3, max_grad_norm=1.0)

        @gl.compile(precision=precision)
        def step():
            loss = F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
            optimizer.minimize(loss)
            return loss

        return [step().item() for _ in range(10)]

    narrow = losses(HALF)
    assert narrow == losses(HALF)
    np.testing.assert_allclose(narrow, losses("f32"), rtol=2.0**-8)
    assert narrow[-1] < narrow[0] - 0.1


def test_the_gradients_of_a_gpt(tensor_cores):
    tokens = np.random.default_rng(0).integers(0, 67, (2, 41))
    gl.seed(0)
    model = gl.models.GPT(67, 40, layers=1, heads=2, width=64)

    def gradients():
        return gl.grad(F.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]), model.parameters())

    errors = [
        error(*pair) for pair in zip(in_16_bits(gradients), on_reference(gradients), strict=True)
    ]
    assert max(errors) < 8 * 2.0**-9, errors  # some dozens of roundings, which add in squares


def random_model(kind, generator):
    """A model in sizes that no tile divides, and a batch large enough for every fusion."""

    def size(low, high, multiple=1):
        return multiple * int(generator.integers(low // multiple, high // multiple + 1))

    classes = size(17, 700)
    if kind in ("gpt", "llama"):
        heads, context = size(2, 7), size(100, 300)
        width = heads * size(32, 80, multiple=int(generator.choice([2, 4, 8])))
        family = gl.models.GPT if kind == "gpt" else gl.models.Llama
        tokens = generator.integers(0, classes, (size(20, 60), context + 1))
        return family(classes, context, 2, heads, width), tokens[:, :-1], tokens[:, 1:]
    first, second = (size(24, 90) if kind == "cnn" else size(130, 900) for _ in range(2))
    if kind == "mlp":
        shape = (size(3000, 20000), size(100, 500))
        layers = [nn.Linear(shape[1], first), nn.GELU(), nn.Linear(first, second), nn.Tanh()]
    else:
        shape = (size(30, 90), 13, 11, size(3, 20))
        layers = [nn.Conv2d(shape[3], first, 3, padding=1), nn.GELU(), nn.Conv2d(first, second, 3)]
        layers, second = [*layers, nn.Tanh(), nn.Flatten()], 11 * 9 * second
    model = nn.Sequential(*layers, nn.Linear(second, classes))
    return model, draw(*shape), generator.integers(0, classes, shape[0])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["gpt", "llama", "mlp", "cnn"])
def test_the_gradients_of_models_of_random_sizes(tensor_cores, kind, seed):
    if not tensor_cores:
        pytest.skip("too large to simulate")
    gl.seed(seed)
    model, inputs, targets = random_model(kind, np.random.default_rng(seed))

    def gradients(inputs, targets):
        return gl.grad(F.cross_entropy(model(inputs), targets), model.parameters())

    step = gl.compile(gradients, precision=HALF)
    got = [x.numpy() for x in step(inputs, targets)]
    for _ in range(3):  # a race between warps or between kernels would not repeat
        for again, first in zip(step(inputs, targets), got, strict=True):
            np.testing.assert_array_equal(again, first)
    gl.use_device("cpu")
    errors = [
        error(*pair) for pair in zip(got, gl.compile(gradients)(inputs, targets), strict=True)
    ]
    assert max(errors) < 8 * 2.0**-9, errors


def test_weights_stay_float32(tensor_cores):
    weight = nn.Parameter(np.ones((64, 64)))
    optimizer = optim.SGD([weight], lr=2.0**-20)
    in_16_bits(lambda: optimizer.minimize((gl.eye(64) @ weight).sum()))
    np.testing.assert_array_equal(weight, np.full((64, 64), 1 - 2.0**-20, np.float32))


@pytest.mark.parametrize("has_warpgroups", [False, True])
def test_wrong_tensor_cores_are_refused(monkeypatch, tmp_path, has_warpgroups):
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(choice, "_current", Simulator(has_warpgroups))
    right = simulator.as_fragments
    monkeypatch.setattr(simulator, "as_fragments", lambda sums: right(sums[:, ::-1]))
    with pytest.raises(gl.GradloomError, match=r"wrong numbers.*bf16 is not used.*choose f32"):
        in_16_bits(lambda a: a @ a, draw(16, 16))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("mask_shape", [(16,), (16, 16), (1, 1)])
def test_a_mask_of_any_shape_stays_float32(tensor_cores, batch, mask_shape):
    def weights(x, lowest, large):
        scores = x @ x.swapaxes(-1, -2) / 16
        return [F.softmax(scores + lowest, -1), F.softmax(scores + large, -1)]

    masks = (np.full(mask_shape, x, np.float32) for x in (np.finfo(np.float32).min, -1000))
    arguments = (draw(batch, 16, 16), *masks)
    errors = map(error, in_16_bits(weights, *arguments), on_reference(weights, *arguments))
    assert max(errors) < 2.0**-8


def test_precision_does_not_depend_on_a_products_shape(tensor_cores):
    x, weight = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    left, right = [rounded(a).astype(np.float64) for a in (x, weight)]
    for rows, columns in [(32, 32), (32, 3), (1, 32), (5, 1)]:
        product = in_16_bits(lambda a, b: a @ b, x[:rows], weight[:, :columns])
        assert error(product, (left @ right)[:rows, :columns]) < 1e-6


@pytest.mark.parametrize(
    "tensor_cores", ["simulated-wgmma-f16", "simulated-turing-f16"], indirect=True
)
def test_f16_in_the_simulator(tensor_cores, monkeypatch):
    """The simulator is slow, so it takes one case for each part that depends on the type."""
    test_operands_round_to_the_nearest_16_bit_float(tensor_cores)
    test_products_in_all_transposes(tensor_cores, (), 65, 129, 67)
    test_convolution_and_its_gradients(tensor_cores, (2, 6, 7, 8), (16, 3, 3, 8), {"padding": 1})
    test_attention_and_its_gradients(tensor_cores, 70, 130, 32, {"is_causal": True})
    test_a_bias_gradient_comes_out_of_the_weight_gradient(tensor_cores, 2100, 136, 24)
    if has_wgmma(current_device().capabilities):
        test_warp_specialisation_gives_the_epilogue_a_rounded_product(
            tensor_cores, monkeypatch, 512, 381, 64
        )


@pytest.mark.parametrize(("is_fast", "expected"), [(True, "f16"), (False, "bf16")])
def test_mixed_is_f16_on_turing_unless_it_lacks_tensor_cores(monkeypatch, is_fast, expected):
    monkeypatch.delenv("GRADLOOM_MATRICES", raising=False)
    monkeypatch.setattr(compiled, "are_matrices_faster", lambda *_: is_fast)
    assert Simulator(is_turing=True).precisions[0] == expected
    assert Simulator().precisions[0] == "bf16"
