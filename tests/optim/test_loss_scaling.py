"""precision="f16": loss scaling, steps that overflow, and models that float16 cannot hold.

The oracle is the same program in float32. Most tests run on `cpu`, made to compute in f16.
"""

import copy
import gc

import hardware
import numpy as np
import pytest
from small_runs import fit, network, problem, weights

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.backends.cpu.device import CpuDevice
from gradloom.callbacks import Callback
from gradloom.compiler.passes.mixed_precision import insert_casts
from gradloom.compiler.passes.simplify import simplify
from gradloom.compiler.rewriting import Target
from gradloom.dtypes import DType
from gradloom.graph.meaning import evaluate
from gradloom.graph.node import topological_order
from gradloom.graph.ops import Op
from gradloom.nn import functional as F
from gradloom.train.checkpoints.keeper import Checkpoint

# One rounding to float16 is off by up to 2**-11, and a gradient has been through several.
TOLERANCE = 8 * 2.0**-11


@pytest.fixture(autouse=True)
def in_f16(monkeypatch):
    gl.use_device("cpu")
    monkeypatch.setattr(CpuDevice, "precisions", ("f16", "f32"))
    gl.seed(0)


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def errors_of(function, *arguments):
    """For each result, its distance in f16 from that in f32, as a share of its norm."""
    got, expected = (gl.compile(function, precision=x)(*arguments) for x in ("f16", "f32"))
    pairs = ((a.numpy(), b.numpy().astype(np.float64)) for a, b in zip(got, expected, strict=True))
    return np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


def smooth_network():
    return nn.Sequential(
        nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 3)
    )


def everything(model, optimizer):
    """All that a skipped step must leave as it is."""
    saved = optimizer.state_dict()
    del saved["loss_scale"], saved["loss_scale_steps"]
    saved["state"] = [x.tolist() for own in saved["state"].values() for x in own.values()]
    return saved, {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("factor", [1e-12, 1e-5, 1.0, 1e9])
def test_gradients_are_accurate_at_once_whatever_the_size_of_the_loss(factor):
    model = smooth_network()

    def gradients(x, y, factor):
        return gl.grad(F.cross_entropy(model(x), y) * factor, [x, *model.parameters()])

    errors = errors_of(gradients, *problem(500), factor)
    assert errors.min() > 0 and errors.max() < TOLERANCE


def test_gradients_are_accurate_on_each_device_that_has_f16(device):
    if "f16" not in current_device().precisions:
        pytest.skip(f"{device} computes in f32")
    model = gl.models.GPT(11, 16, layers=1, heads=2, width=32)
    ids = np.random.default_rng(0).integers(11, size=(2, 4, 16))
    matrices = [x for x in model.parameters() if x.ndim == 2]
    errors = errors_of(lambda x, y: gl.grad(F.cross_entropy(model(x), y) * 1e-5, matrices), *ids)
    assert errors.max() < TOLERANCE


def test_a_weights_gradient_may_be_beyond_float16():
    layer, x = nn.Linear(4, 3), np.full((2000, 4), 100, np.float32)
    (gradient,) = gl.compile(lambda x: gl.grad(layer(x).sum(), [layer.weight]), precision="f16")(x)
    np.testing.assert_allclose(gradient.numpy(), 200_000, rtol=1e-6)


def test_a_loss_whose_gradient_is_zero_gives_zeros():
    model = smooth_network()
    gradients = gl.compile(lambda x: gl.grad(model(x).sum() * 0, [x]), precision="f16")
    assert not gradients(draw(8, 4))[0].numpy().any()


@gl.custom_gradient
def clipping_its_gradient(x):
    return x * 1, lambda gradient: gradient.clip(-1e-8, 1e-8)


@gl.custom_gradient
def own_product(a, b):
    return a @ b, lambda gradient: (gradient @ b.T, a.T @ gradient)


def scanned(x, w):
    def step(state, row):
        state = clipping_its_gradient(gl.tanh(state + row))
        return state, state

    return gl.scan(step, gl.zeros((24,)), x @ w)[1] @ w


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: clipping_its_gradient(gl.tanh(x @ w)) @ w,
        lambda x, w: own_product(gl.tanh(own_product(x, w)), w),
        scanned,
        lambda x, w: gl.grad(gl.tanh(gl.tanh(x @ w) @ w).sum(), [x])[0],
    ],
    ids=["a rule that is not linear", "a rule with products", "a scan", "a second derivative"],
)
def test_other_kinds_of_gradient(function):
    def gradients(x, w):
        return gl.grad((function(x, w) ** 2).mean() * 1e-5, [x, w])

    assert errors_of(gradients, draw(40, 24), draw(24, 24) / 5).max() < TOLERANCE


@pytest.mark.parametrize(
    "function",
    [
        lambda h: F.layer_norm(h * 1, 24),
        lambda h: F.rms_norm(h, 24),
        lambda h: F.batch_norm(h, None, None, training=True),
        lambda h: h / gl.sqrt(h.var(0)),
        lambda h: F.gelu(h, approximate="tanh") / 1000,
        lambda h: gl.exp(h / 100) / gl.exp(h / 100).sum(0),
        lambda h: F.softmax(gl.where(gl.arange(24) < 12, h / 1000, -1e9)),
        lambda h: gl.log(F.relu(h) + 1e-12),
    ],
)
def test_no_value_that_float16_cannot_hold_is_typed_so(function):
    """Fusion may store any value, so each must fit, whether or not it is stored today."""
    x, w = draw(40, 24) * 20, draw(24, 24) * 5
    graph = hardware.graph_of(
        hardware.with_gradients(lambda x, w: function(x @ w) @ w), x, w, precision="f16"
    )
    nodes = graph.nodes()
    results = insert_casts([nodes[at] for at in graph.outputs], Target(hardware.AVX2, "f16"))
    halves = [node for node in topological_order(results) if node.dtype is DType.FLOAT16]
    assert sum(node.op is Op.MATMUL for node in halves) >= 2
    stored = dict(zip((node for node in nodes if node.op is Op.INPUT), (x, w), strict=True))
    for node in topological_order(results):
        if node.op is not Op.INPUT:
            values = evaluate(node, *(stored[operand] for operand in node.operands))
            stored[node] = values.astype(node.dtype.numpy)
    got = [stored[node] for node in results]
    assert all(np.isfinite(values).all() for values in got)
    with hardware.using(hardware.HOST):
        expected = (function(gl.tensor(x) @ w) @ w).numpy()
    assert np.linalg.norm(got[0] - expected) < 2 * TOLERANCE * np.linalg.norm(expected)


def test_a_tiny_loss_trains_as_in_f32():
    def trained(precision):
        model = network()
        fit(
            model,
            problem(200),
            lr=1e4,
            loss=lambda output, y: F.cross_entropy(output, y) * 1e-5,
            epochs=3,
            precision=precision,
        )
        return weights(model) - weights(network())

    got, expected = trained("mixed"), trained("f32")
    assert 0 < np.linalg.norm(got - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "options", [{}, {"max_grad_norm": 1.0}, {"max_grad_value": 1.0, "accumulation_steps": 2}]
)
def test_a_step_that_overflows_changes_nothing(options):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
    optimizer = optim.AdamW(model.parameters(), lr=lambda step: 0.01 / (step + 1), **options)

    @gl.compile(precision="f16")
    def step(x, y, factor):
        optimizer.minimize(F.cross_entropy(model(x), y) * factor)

    x, y = problem()
    for spoilt in [(x * 1e6, y, 1.0), (x, y, 1e12), (x, y, np.inf)]:
        step(x, y, 1.0)
        before, scale = everything(model, optimizer), optimizer.state_dict()["loss_scale"]
        step(*spoilt)
        assert everything(model, optimizer) == before
        assert optimizer.state_dict()["loss_scale"] < scale
    assert optimizer.state_dict()["steps"] == 3 // optimizer.accumulation_steps
    assert model[1].num_batches_tracked.item() == 3


@pytest.mark.parametrize("is_compiled", [True, False])
def test_the_scale_comes_down_until_gradients_that_grow_fit(is_compiled):
    """Two optimizers share gl.grad's gradients, and only those of the first overflow."""
    first, second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
    optimizers = [optim.SGD(layer.parameters(), lr=1e-12) for layer in (first, second)]

    def find(x):
        return gl.grad(second(first(x) * 1e5).sum(), [first.weight, second.weight])

    def apply(gradients):
        for optimizer, gradient in zip(optimizers, gradients, strict=True):
            optimizer.step([gradient])

    whole = gl.compile(lambda x: apply(find(x)), precision="f16")
    find_in_f16 = gl.compile(find, precision="f16")
    for _ in range(8):
        whole(draw(4, 8) / 100) if is_compiled else apply(find_in_f16(draw(4, 8) / 100))
    assert [0 < x.state_dict()["steps"] < 8 for x in optimizers] == [True, False]
    assert np.isfinite(first.weight.numpy()).all()


@pytest.mark.parametrize("twist", ["clipped by value", "a later one", "a dead one", "a copy"])
def test_step_sees_an_overflow_of_gl_grad(twist):
    """The overflow gives infinities and no NaN, since all the numbers are positive."""
    first, second = nn.Parameter(np.ones((8, 8)) / 8), gl.ones((8, 8))
    optimizer = optim.SGD([first], lr=1e-9)
    others = [optim.SGD([first], lr=1e-9)] if twist in ("a later one", "a dead one") else []
    if twist == "a dead one":
        others.clear()
        gc.collect()
    if twist == "a copy":
        first, optimizer = copy.deepcopy((first, optimizer))

    @gl.compile(precision="f16")
    def step(x):
        gradients = gl.grad(((x @ first * 1e5) @ second).sum(), [first])
        is_clipped = twist == "clipped by value"
        optimizer.step(optim.clip_grad_value(gradients, 1) if is_clipped else gradients)

    for _ in range(8):
        step(np.full((4, 8), 0.01, np.float32))
    # The gradient grows 8e5 times, which fits once the target has fallen five times, to 1/16.
    assert optimizer.state_dict()["steps"] == 3
    assert np.isfinite(first.numpy()).all()


def test_a_replaced_optimizers_target_does_not_count():
    model = smooth_network()
    old = optim.SGD(model.parameters(), lr=0.1)
    old.load_state_dict(old.state_dict() | {"loss_scale": 2.0**-24})
    new = optim.SGD(model.parameters(), lr=0.1)
    errors = errors_of(
        lambda x, y: gl.grad(F.cross_entropy(model(x), y), new.parameters()), *problem()
    )
    assert errors.max() < TOLERANCE


def test_two_optimizers_of_one_loss_share_its_backward_pass():
    def products(split):
        model = smooth_network()
        parameters = model.parameters()
        optimizers = [optim.SGD(x, lr=0.1) for x in (parameters[:split], parameters[split:]) if x]

        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            for optimizer in optimizers:
                optimizer.minimize(loss)

        graph = hardware.graph_of(step, *problem(), precision="f16")
        nodes = graph.nodes()
        results = simplify([nodes[at] for _, at in graph.updates], Target(hardware.AVX2, "f16"))
        return sum(node.op is Op.MATMUL for node in topological_order(results))

    assert products(2) == products(0)


def test_a_run_resumes_to_the_same_bytes_with_its_scale(tmp_path):
    class Dies(Callback):
        def on_epoch_end(self, run, results):
            if run.epoch == 2:
                raise KeyboardInterrupt

    def loss(output, y):  # Its first steps overflow, and bring the scale down.
        return F.cross_entropy(output, y) * 1e8

    def run(**options):
        model = network(dropout=0.2)
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        fit(
            model,
            problem(100),
            loss=loss,
            optimizer=optimizer,
            epochs=6,
            precision="f16",
            **options,
        )
        return everything(model, optimizer), optimizer.state_dict()["loss_scale"]

    expected, checkpoint = run(), Checkpoint(tmp_path / "checkpoint", seconds=0)
    assert 0 < expected[0][0]["steps"] < 42
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=checkpoint, callbacks=[Dies()])
    assert run(checkpoint=checkpoint) == expected


def test_a_state_dict_without_a_scale_loads():
    optimizer = optim.SGD(network().parameters(), lr=0.1)
    fresh = optimizer.state_dict()
    optimizer.load_state_dict(fresh | {"loss_scale": 2.0, "loss_scale_steps": 7})
    assert optimizer.state_dict()["loss_scale"] == 2
    optimizer.load_state_dict({name: x for name, x in fresh.items() if "scale" not in name})
    assert optimizer.state_dict() == fresh


def too_large_for_f16():
    model = smooth_network()
    model[2].weight *= 3e5
    return model


@pytest.mark.parametrize(
    "use",
    [
        lambda model, data: fit(model, data, precision="f16"),
        lambda model, data: gl.evaluate(model, data, metrics=["accuracy"], precision="mixed"),
        lambda model, data: gl.predict(model, data[0], precision="f16"),
    ],
)
def test_the_layer_that_overflows_is_named(use):
    model = too_large_for_f16()
    before = weights(model)
    with pytest.raises(
        gl.GradloomError, match=r"cannot run in f16: Linear \(layer 2\) gives .*bf16"
    ):
        use(model, problem())
    assert (weights(model) == before).all()


def test_unscaled_data_is_named():
    x, y = problem()
    with pytest.raises(gl.GradloomError, match=r"Linear \(layer 0\) gets values up to"):
        fit(network(), (x * 1e5, y), precision="f16")


def test_a_loop_of_ones_own_is_told_when_no_step_can_be_taken():
    model = too_large_for_f16()
    before, step = weights(model), gl.compile(hardware.training_step(model), precision="f16")
    with pytest.raises(gl.GradloomError, match="cannot run in f16"):
        for _ in range(20):
            step(*problem()).item()
    assert (weights(model) == before).all()
