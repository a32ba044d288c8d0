"""Products, convolutions and attention on cooperative matrices: on Vulkan, and simulated."""

import dataclasses
import itertools
import shutil
from unittest import mock

import numpy as np
import pytest
from conftest import require
from hardware import results_on, using
from matrix_simulator import MatrixSimulator
from small_runs import fit, weights

import gradloom as gl
from gradloom import nn
from gradloom.backends import choice, compiled, matrix_speed, timing, vulkan
from gradloom.backends.choice import current_device
from gradloom.backends.reference import HOST
from gradloom.dtypes import OPERAND_TYPES
from gradloom.kernel.builder import Builder
from gradloom.kernel.matrices import MatrixUnit
from gradloom.nn import functional as F
from gradloom.schedules.cooperative_matrix import attention, attention_layouts, matmul, tiling

# (m, n, k), the subgroup's size, and the precision.
SIMULATED = {
    "nvidia": ((16, 16, 16), 32, "bf16"),
    "amd": ((16, 16, 16), 64, "f16"),
    "intel": ((8, 16, 16), 16, "f16"),
    "lavapipe": ((8, 8, 8), 8, "f16"),
}
# Half a step between neighbouring numbers. Attention rounds P, dS, its result and their gradients.
ROUNDING = {"bf16": 2.0**-9, "f16": 2.0**-12}


@dataclasses.dataclass
class Unit:
    """Runs functions in the 16-bit precision of a device, and insists that matrices take part."""

    precision: str

    def __call__(self, function, *arrays):
        real = MatrixUnit.store
        with mock.patch.object(MatrixUnit, "store", autospec=True, side_effect=real) as store:
            results = gl.compile(function, precision=self.precision)(*arrays)
        assert store.called
        return [x.numpy() for x in results]

    def errors(self, function, *arrays):
        gl.seed(0)
        got = self(function, *arrays)
        gl.seed(0)
        return [error(*pair) for pair in zip(got, results_on(HOST, function, *arrays), strict=True)]


def simulated(monkeypatch, name, **limits):
    shape, subgroup, precision = SIMULATED[name]
    monkeypatch.setattr(choice, "_current", MatrixSimulator(shape, subgroup, **limits))
    return Unit(precision)


VULKAN = ["vulkan-f16", "vulkan-bf16"]
UNITS = [*SIMULATED, *VULKAN]
only_vulkan = pytest.mark.parametrize("unit", VULKAN, indirect=True)


@pytest.fixture(params=UNITS)
def unit(request, monkeypatch):
    if request.param in SIMULATED:
        return simulated(monkeypatch, request.param)
    name, precision = request.param.split("-")
    require(name)
    if OPERAND_TYPES[precision] not in {x.operands for x in current_device().capabilities.matrices}:
        pytest.skip(f"this driver has no cooperative matrices for {precision}")
    monkeypatch.setenv("GRADLOOM_MATRICES", "1")
    return Unit(precision)


def cases(names, *rows):
    """Parametrizes a test with each row on each unit.

    Simulating is slow, and so is lavapipe's compiler. So the simulated units take turns with the
    rows, `vulkan` takes every other one, and the other pairs run with the long tests.
    """
    pairs = []
    for (number, row), (turn, name) in itertools.product(enumerate(rows), enumerate(UNITS)):
        is_quick = number % 2 == 0 if name in VULKAN else number % len(SIMULATED) == turn
        marks = [] if is_quick else [pytest.mark.long]
        pairs.append(pytest.param(name, *row, marks=marks, id=f"{name}-{row}"))
    return pytest.mark.parametrize(("unit", *names), pairs, indirect=["unit"])


def draw(*shape, seed=0):
    """Numbers that both 16-bit types hold exactly, so that their products are exact too."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    return np.round(values * 16) / 16


def error(got, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(got) - expected) / np.linalg.norm(expected)


def assert_multiplies_in_all_transposes(unit, batch, rows, columns, k):
    a, b = draw(*batch, rows, k), draw(*batch, k, columns, seed=1)

    def products(a, b, a_flipped, b_flipped):
        lefts, rights = (a, a_flipped.swapaxes(-1, -2)), (b, b_flipped.swapaxes(-1, -2))
        return [left @ right for left in lefts for right in rights]

    for product in unit(products, a, b, a.mT.copy(), b.mT.copy()):
        np.testing.assert_array_equal(product, a.astype(np.float64) @ b)


@cases(
    ("batch", "rows", "columns", "k"),
    ((), 24, 32, 700),
    ((2,), 20, 38, 24),
    ((), 41, 37, 67),
    ((), 16, 16, 16),
)
def test_products_in_all_transposes(unit, batch, rows, columns, k):
    assert_multiplies_in_all_transposes(unit, batch, rows, columns, k)


@pytest.mark.parametrize("tile", tiling.TILINGS, ids=str)
def test_every_tiling(monkeypatch, tile):
    unit = simulated(monkeypatch, "nvidia", group_memory=64 * 1024)
    monkeypatch.setattr(matmul, "ranked_tilings", lambda *_: [tile])
    assert_multiplies_in_all_transposes(unit, (), tile.rows - 8, tile.columns - 8, 2 * tile.k + 8)


def test_slices_and_epilogues(unit):
    def layer(x, weight, bias, residual):
        return [F.gelu(F.linear(x[6:, 8:72], weight[:44], bias) / 16) + residual]

    assert max(unit.errors(layer, draw(56, 80), draw(48, 64), draw(44), draw(50, 44))) < 1e-5


def test_an_epilogue_checks_no_index_past_the_edge(unit):
    def looked_up(a, b):
        return [gl.arange(5)[(a @ b - 16).astype("int32")]]  # a sum of 0 would be out of range

    (found,) = unit(looked_up, np.ones((19, 16), np.float32), np.ones((16, 21), np.float32))
    np.testing.assert_array_equal(found, np.zeros((19, 21)))


@pytest.mark.parametrize("unit", ["nvidia", "intel", *VULKAN], indirect=True)
def test_a_bias_gradient_comes_out_of_the_weight_gradient(unit):
    def gradients(left, right, x):
        upstream = left @ right  # which is exact in 16 bits
        return [upstream.T @ x, upstream.sum(0)]

    right = np.eye(16, 40, 3, np.float32) + np.eye(16, 40, 24, np.float32)
    with mock.patch.object(matmul, "ColumnSums", wraps=matmul.ColumnSums) as fused:
        assert max(unit.errors(gradients, draw(2056, 16), right, draw(2056, 24))) < 1e-6
    assert fused.called


def test_operands_that_are_larger_than_a_binding(monkeypatch):
    unit = simulated(monkeypatch, "lavapipe", binding_bytes=4096)
    assert_multiplies_in_all_transposes(unit, (), 40, 48, 72)


@cases(
    ("images", "weight", "options"),
    ((2, 6, 6, 16), (24, 3, 3, 16), {"padding": 1}),
    ((2, 9, 7, 24), (40, 3, 2, 24), {"stride": 2, "padding": (1, 0), "dilation": (1, 2)}),
    ((1, 8, 8, 8), (16, 3, 3, 8), {"stride": 2, "padding": 1}),
    ((1, 7, 9, 3), (21, 5, 5, 3), {"padding": 2}),
)
def test_convolution_and_its_gradients(unit, images, weight, options):
    def convolve(images, weight):
        result = F.conv2d(images, weight, **options)
        return [result, *gl.grad((result * draw(*result.shape)).sum(), [images, weight])]

    assert max(unit.errors(convolve, draw(*images), draw(*weight))) < 1e-6


def assert_attends(unit, queries, keys, size, **options):
    heads, mask = 2, options.pop("mask", None)
    shared_heads = 1 if options.get("enable_gqa") else heads
    arguments = [draw(1, heads, queries, size)]
    arguments += [draw(1, shared_heads, keys, size, seed=seed) for seed in (1, 2)]
    if mask == "float":
        arguments.append(draw(heads, queries, keys))
    elif mask == "bool":
        options["attn_mask"] = draw(1, 1, queries, keys) > 0
        options["attn_mask"][:, :, 3] = False  # a query that sees nothing

    def attend(*operands):
        result = F.scaled_dot_product_attention(*operands, **options)
        return [result, *gl.grad((result * draw(*result.shape, seed=3)).sum(), operands)]

    with mock.patch.object(attention, "Scores", wraps=attention.Scores) as kernels:
        errors = unit.errors(attend, *arguments)
    assert kernels.call_count >= 3
    assert max(errors) < 3 * ROUNDING[unit.precision], errors


@cases(
    ("queries", "keys", "size", "options"),
    (140, 140, 16, {"is_causal": True}),
    (20, 70, 64, {"is_causal": True}),
    (32, 64, 32, {"enable_gqa": True}),
    (1, 65, 50, {"scale": -0.1}),
    (40, 51, 24, {"mask": "bool"}),
    (40, 52, 16, {"mask": "float", "is_causal": True}),
    (50, 50, 16, {"dropout_p": 0.3, "is_causal": True}),
    (70, 20, 128, {"is_causal": True}),
)
def test_attention_and_its_gradients(unit, queries, keys, size, options):
    assert_attends(unit, queries, keys, size, **options)


@pytest.mark.parametrize("layout", attention_layouts.LAYOUTS[1:], ids=str)
def test_every_attention_layout(monkeypatch, layout):
    monkeypatch.setattr(attention, "ranked_layouts", lambda *_: [layout])
    assert_attends(simulated(monkeypatch, "nvidia"), 70, 70, 16, is_causal=True)


@pytest.mark.parametrize("barrier", ["barrier", "subgroup_barrier"])
def test_the_simulator_notices_missing_barriers(monkeypatch, barrier):
    monkeypatch.setattr(Builder, barrier, lambda _: None)
    with pytest.raises(AssertionError, match=r"not equal|a missing barrier"):
        assert_multiplies_in_all_transposes(simulated(monkeypatch, "nvidia"), (), 32, 32, 16)


# Sizes that only a real card runs in a test's time. They reach the large tiles, and any race.


@pytest.fixture
def card(unit):
    if current_device().info.kind == "software":
        pytest.skip("too large without a GPU")
    return unit


@only_vulkan
@pytest.mark.parametrize(
    "sizes", [((), 4099, 1003, 501), ((), 264, 392, 20000), ((70,), 256, 256, 64)], ids=str
)
def test_large_products(card, sizes):
    assert_multiplies_in_all_transposes(card, *sizes)


@only_vulkan
@pytest.mark.parametrize("size", [64, 80, 128])
def test_long_attention(card, size):
    assert_attends(card, 1000, 1000, size, is_causal=True, dropout_p=0.1, enable_gqa=True)


@only_vulkan
def test_long_attention_with_tiles_that_are_hidden_or_plain(card):
    window = abs(np.arange(1000)[:, None] - np.arange(900) - 40) < 230
    window[400, 350] = False
    assert_attends(card, 1000, 900, 64, attn_mask=window)


@only_vulkan
@pytest.mark.parametrize("name", ["gpt", "llama", "cnn"])
def test_the_gradients_of_a_model_are_right_and_repeat(card, name):
    generator = np.random.default_rng(0)
    gl.seed(0)
    if name == "cnn":
        layers = [nn.Conv2d(5, 40, 3, padding=1), nn.GELU(), nn.Conv2d(40, 70, 3), nn.Tanh()]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(11 * 9 * 70, 301))
        batch = draw(60, 13, 11, 5), generator.integers(0, 301, 60)
    else:
        model = (gl.models.GPT if name == "gpt" else gl.models.Llama)(301, 150, 2, 3, 156)
        batch = generator.integers(0, 301, (2, 40, 150))

    def gradients(inputs, targets):
        loss = F.cross_entropy(model(inputs), targets)
        return gl.grad(loss * 1024, model.parameters())  # so that float16 keeps the small ones

    first = card(gradients, *batch)
    for again, gradient in zip(card(lambda *x: gradients(*x), *batch), first, strict=True):
        np.testing.assert_array_equal(again, gradient)
    gl.use_device("cpu")
    errors = [*map(error, first, gl.compile(gradients)(*batch))]
    assert max(errors) < 8 * ROUNDING[card.precision], errors


# Whether matrices are used at all.


def uses_matrices(device):
    """For a product, which must be right either way."""
    a = draw(16, 16)
    product = gl.compile(lambda a: a @ a, precision="f16")
    with using(device), mock.patch.object(device, "program", wraps=device.program) as program:
        np.testing.assert_array_equal(product(a), a @ a)
    return bool(program.call_args.args[0].matrix_operands)


@pytest.fixture
def new_card(monkeypatch, tmp_path):
    """Opens a card, as a new process would. Its clock counts plain and matrix kernels' groups."""
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("GRADLOOM_TUNE", "0")
    monkeypatch.delenv("GRADLOOM_MATRICES", raising=False)
    monkeypatch.setattr(compiled, "check_once", lambda *_: None)
    monkeypatch.setitem(matrix_speed._SIDES, "discrete", 16)
    real = MatrixSimulator.teams_of

    def open_card(gain, wait=0.0, description="A card"):
        device, ticks = MatrixSimulator((16, 16, 16), 32, checks=True), []
        device.info = dataclasses.replace(device.info, kind="discrete", description=description)

        def teams_of(device, routine, group):
            ticks.append(0.02 if routine.matrix_shape is None else 0.02 / gain)
            return real(device, routine, group)

        monkeypatch.setattr(MatrixSimulator, "teams_of", teams_of)
        device.wait = lambda: ticks.append(wait)
        monkeypatch.setattr(timing, "time", mock.Mock(perf_counter=lambda: sum(ticks)))
        return device

    return open_card


@pytest.mark.parametrize(
    ("setting", "gain", "are_used"),
    [("", 2, True), ("", 0.5, False), ("1", 0.5, True), ("0", 2, False)],
)
def test_slow_matrices_are_set_aside_unless_the_user_insists(
    new_card, monkeypatch, setting, gain, are_used
):
    monkeypatch.setenv("GRADLOOM_MATRICES", setting)
    for is_first in True, False:
        with mock.patch.object(matrix_speed, "race", wraps=timing.race) as race:
            assert uses_matrices(new_card(gain)) == are_used
        assert race.called == (is_first and not setting)


def test_the_user_may_insist_after_they_were_set_aside(new_card, monkeypatch):
    device = new_card(0.5)
    assert not uses_matrices(device)
    monkeypatch.setenv("GRADLOOM_MATRICES", "1")
    assert uses_matrices(device)


@pytest.mark.parametrize("gain", [0.9, 1.1])
def test_a_near_tie_has_the_same_verdict_whichever_way_it_falls(new_card, gain):
    assert not uses_matrices(new_card(gain))


def test_a_long_wait_for_a_busy_card_does_not_hide_its_matrix_units(new_card):
    assert uses_matrices(new_card(4, wait=0.04))


@pytest.mark.parametrize(("gain", "later_gain"), [(4, 1), (1, 4)])
def test_a_run_resumes_exactly_though_a_new_timing_disagrees(new_card, tmp_path, gain, later_gain):
    x = np.random.default_rng(0).standard_normal((32, 32), np.float32)

    def trained(device, steps, **options):
        with using(device):
            gl.seed(0)
            model = nn.Linear(32, 16)
            fit(model, (x, x[:, :16].argmax(1)), steps=steps, precision="f16", **options)
            return weights(model).tobytes()

    path = tmp_path / "run.checkpoint"
    unbroken = trained(new_card(gain), 2)
    trained(new_card(gain), 1, checkpoint=path)
    shutil.rmtree(tmp_path / "cache")
    device = new_card(later_gain)
    assert trained(device, 2) != unbroken
    with pytest.warns(UserWarning, match="Resuming"):
        assert trained(device, 2, checkpoint=path) == unbroken
    other = new_card(later_gain, description="Another card")
    trained(other, 2, checkpoint=path)
    assert uses_matrices(other) == (later_gain > gain)


@pytest.mark.vulkan
def test_a_cards_matrices_win_the_timing_and_lavapipes_are_not_timed(monkeypatch):
    require("vulkan")
    device = vulkan.open_device(0)
    if not device.capabilities.matrices or device.info.kind == "integrated":
        pytest.skip("it is not known which way is faster here")
    monkeypatch.delenv("GRADLOOM_MATRICES", raising=False)
    assert uses_matrices(device) == (device.info.kind == "discrete")
