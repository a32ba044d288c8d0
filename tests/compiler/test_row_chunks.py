"""A wide last product and its loss run in chunks of rows, and give what PyTorch gives whole."""

import os
import random
from unittest import mock

import hardware
import numpy as np
import pytest
import torch
from oracle import integers, normal
from simulator import Simulator

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.reference import HOST
from gradloom.compiler.passes import row_chunks
from gradloom.compiler.passes.simplify import simplify
from gradloom.compiler.pipeline import make_plan
from gradloom.compiler.rewriting import Target
from gradloom.compiler.verify import verify
from gradloom.graph.node import capture
from gradloom.graph.ops import Op
from gradloom.nn import functional as F
from gradloom.nn.functional import class_losses
from gradloom.schedules.gpu import rows as row_schedule

BATCH, LENGTH, WIDTH, CLASSES = 5, 22, 16, 203
SEEDS = 15 * int(os.environ.get("GRADLOOM_TEST_SEEDS", "4"))


@pytest.fixture
def _small_chunks(monkeypatch):
    """The 110 rows become chunks of 37, 37 and 36. No other test has graphs of these shapes."""
    monkeypatch.setattr(row_chunks, "_SMALLEST_CHUNK", 1)
    monkeypatch.setattr(row_chunks, "_FEWEST_ROWS", 36)
    monkeypatch.setattr(row_chunks, "_FEWEST_ROWS_WITH_SUMS", 36)
    monkeypatch.setattr(class_losses, "_MANY_LOGITS", 1)


def entropy(library, logits, labels, *weight, **options):
    rows = logits.reshape(-1, logits.shape[-1])
    return library.cross_entropy(rows, labels.reshape(-1), *weight, **options)


def plain(library, logits, labels, weight):
    return [entropy(library, logits, labels)]


def weighted_and_smoothed(library, logits, labels, weight):
    return [entropy(library, logits, labels, weight, label_smoothing=0.1)]


def shifted(library, logits, labels, weight):
    return [entropy(library, logits[:, :-1], labels[:, 1:])]


def fewer_classes(library, logits, labels, weight):
    return [entropy(library, logits[..., :200], labels.clip(-100, 199))]


def each_row(library, logits, labels, weight):
    losses = entropy(library, logits, labels, reduction="none")
    return [(losses * losses).sum() / 100, losses]


def capped_with_z_loss(library, logits, labels, weight):
    logits = (logits / 3).tanh() * 3
    return [entropy(library, logits, labels) + (logits.exp().sum(-1).log() ** 2).mean()]


def from_log_probabilities(library, logits, labels, weight):
    logs = library.log_softmax(logits, -1).reshape(-1, CLASSES)
    return [library.nll_loss(logs, labels.reshape(-1))]


def with_metrics(library, logits, labels, weight):
    metrics = logits.argmax(-1), logits[:, -1], logits.mean(), (logits > 0).sum((0, 1))
    return [entropy(library, logits, labels), *metrics]


def returned(library, logits, labels, weight):
    return [entropy(library, logits, labels), logits]


def root_of_the_mean(library, logits, labels, weight):
    """Each row's gradient needs the loss of all rows."""
    return [entropy(library, logits, labels).sqrt()]


def centred_on_the_batch(library, logits, labels, weight):
    return [entropy(library, logits - logits.mean((0, 1)), labels)]


CHUNKED = [plain, weighted_and_smoothed, shifted, fewer_classes, each_row]
CHUNKED += [capped_with_z_loss, from_log_probabilities, with_metrics]
WHOLE = [returned, root_of_the_mean, centred_on_the_batch]


def long_except(cases, *quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.long) for x in cases]


def arguments():
    labels = integers(0, CLASSES, BATCH, LENGTH)
    labels[0, 3:], labels[1], labels[3, ::2] = -100, -100, -100
    floats = normal(BATCH, LENGTH, WIDTH), normal(CLASSES, WIDTH) / 4, normal(CLASSES)
    return *floats, labels, np.abs(normal(CLASSES, seed=1))


def ours(case, trained=3):
    def function(x, weight, bias, *others):
        results = case(F, F.linear(x, weight, bias), *others)
        return [*results, *gl.grad(results[0], [x, weight, bias][:trained])]

    return function


def theirs(case, trained=3):
    *floats, labels, weight = map(torch.tensor, arguments())
    floats = [x.double().requires_grad_() for x in floats]
    library = torch.nn.functional
    results = case(library, library.linear(*floats), labels.long(), weight.double())
    gradients = torch.autograd.grad(results[0], floats[:trained])
    return [x.detach().numpy() for x in (*results, *gradients)]


def assert_near(results, expected, tolerance):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(
            got.numpy(), wanted, atol=tolerance * np.abs(wanted).max() + 1e-7
        )


def names_in(plan):
    return [own.routine.name for x in plan.launches for own in plan.kernels[x.kernel].subkernels]


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize("case", long_except(CHUNKED + WHOLE, with_metrics, root_of_the_mean))
def test_losses_and_gradients_are_pytorchs(case):
    plan = make_plan(hardware.graph_of(ours(case), *arguments()), hardware.AVX2)
    is_whole = any(x.startswith(f"matmul_110x{CLASSES}x{WIDTH}") for x in names_in(plan))
    assert is_whole == (case in WHOLE)
    with hardware.using(hardware.cpu(poisons=True)):
        assert_near(gl.compile(ours(case))(*arguments()), theirs(case), 1e-5)


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize(
    ("case", "trained"),
    [
        (plain, 3),
        *(pytest.param(x, n, marks=pytest.mark.long) for x in CHUNKED[1:] for n in (1, 3)),
    ],
)
def test_chunks_on_every_device(device, case, trained):
    assert_near(gl.compile(ours(case, trained))(*arguments()), theirs(case, trained), 1e-5)


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize(
    ("case", "precision"),
    [
        (plain, "bf16"),
        (weighted_and_smoothed, "f16"),
        pytest.param(shifted, "f16", marks=pytest.mark.long),
        *(pytest.param(x, "bf16", marks=pytest.mark.long) for x in CHUNKED[1:-1]),
    ],
)
def test_chunks_on_tensor_cores(case, precision):
    with hardware.using(Simulator(True)):
        results = gl.compile(ours(case), precision=precision)(*arguments())
        assert_near(results, theirs(case), 2.0**-6 if precision == "bf16" else 2.0**-9)


@pytest.mark.usefixtures("_small_chunks")
def test_float16_keeps_the_small_gradients_of_a_model_that_knows_every_label():
    """There the loss scale's bound on the gradients is furthest from the truth."""
    labels, weight = integers(0, WIDTH, 110), np.eye(CLASSES, WIDTH, dtype=np.float32)

    def function(x, weight, labels):
        return gl.grad(F.cross_entropy(F.linear(x, weight), labels), [x, weight])

    arrays = 13 * weight[labels], weight, labels  # the loss is 0.0005
    with hardware.using(Simulator(True)):
        results = gl.compile(function, precision="f16")(*arrays)
        assert_near(results, hardware.results_on(HOST, function, *arrays), 2.0**-8)


@pytest.mark.usefixtures("_small_chunks")
def test_a_teachers_best_class_equals_its_maximum_in_every_chunk():
    def function(x, weight, teacher):
        taught = F.linear(x.detach().tanh(), teacher) / 0.7
        is_best = taught >= taught.max(-1, keepdims=True)
        losses = -gl.where(is_best, F.log_softmax(F.linear(x, weight)), 0).sum(-1)
        return [losses, *gl.grad(losses.mean(), [x])]

    x, weight, *_ = arguments()
    arrays = x, weight, normal(CLASSES, WIDTH, seed=2)
    with hardware.using(Simulator(True)):
        losses, _ = gl.compile(function, precision="bf16")(*arrays)
        assert (losses.numpy() > 0).all()


@pytest.mark.parametrize("classes", [16_392, pytest.param(20_485, marks=pytest.mark.long)])
def test_long_rows_of_16_bit_logits(classes):
    """Their kernel loads eight logits at a time, if that divides the row."""

    def function(logits, labels):
        loss = F.cross_entropy(logits, labels)
        return [loss, gl.grad(loss, [logits])[0].astype("float32")]

    def results_on(device):
        with hardware.using(device):
            logits = gl.tensor(normal(9, classes) * 3).astype("bfloat16")
            return [x.numpy() for x in gl.compile(function)(logits, labels)]

    labels = np.array([0, 7, 8, classes - 1, classes - 8, -100, 4095, 4096, 16_384], np.int32)
    with mock.patch.object(row_schedule, "_Layout", wraps=row_schedule._Layout) as layout:
        (loss, gradient), expected = results_on(Simulator(True)), results_on(HOST)
    assert any(call.args[2] == 8 for call in layout.call_args_list) == (classes % 8 == 0)
    np.testing.assert_allclose(loss, expected[0], rtol=1e-5)
    np.testing.assert_allclose(gradient, expected[1], rtol=2.0**-7)


STEPS = [
    lambda y, _: y.tanh(),
    lambda y, _: y * gl.sin(gl.arange(y.size).reshape(y.shape).astype("float32")),
    lambda y, axis: y - y.max(axis, keepdims=True),
    lambda y, axis: y * y.mean(axis, keepdims=True),
    lambda y, axis: F.softmax(y, axis),
    lambda y, axis: y.swapaxes(axis, -1),
    lambda y, axis: y.swapaxes(axis, 0)[::-1].swapaxes(axis, 0),
    lambda y, axis: y[(slice(None),) * (axis % y.ndim) + (slice(y.shape[axis] > 1, None),)],
    lambda y, axis: y + y.sum(axis, keepdims=True).detach(),
    lambda y, _: y.reshape(-1, y.shape[-1]),
    lambda y, _: y.reshape(y.shape[0], -1),
    lambda y, _: y[None],
    lambda y, _: y @ gl.ones((y.shape[-1], 3)),
    lambda y, axis: y * gl.arange(y.shape[axis]).reshape(-1, *[1] * (y.ndim - 1 - axis % y.ndim)),
]


def random_program(seed):
    def function(x, weight):
        choices = random.Random(seed)
        values = [x @ (weight.T if seed % 2 else weight.reshape(2, -1))]
        for _ in range(choices.randint(1, 4)):
            axis = choices.choice([-1, -1, choices.randrange(values[-1].ndim)])
            values.append(choices.choice(STEPS)(values[-1], axis))
        loss = gl.sin(values[-1].sum(-1) / 8).sum() + (values[-1] ** 2).mean(-1).mean()
        other = choices.choice(values).min(choices.choice([0, -1, -1]))
        return [loss, other, *gl.grad(loss, [x, weight])]

    return function


def test_random_programs_keep_their_values(monkeypatch):
    """NumPy computes each graph before the pass and after it."""
    for name in "_SMALLEST_CHUNK", "_FEWEST_ROWS", "_FEWEST_ROWS_WITH_SUMS":
        monkeypatch.setattr(row_chunks, name, 1)
    changed, target = 0, Target(hardware.AVX2)
    for seed in range(SEEDS):
        arrays = normal(*[(6, 10), (1, 35), (3, 2, 7), (45,)][seed // 2 % 4], 2), normal(18, 2)
        graph = hardware.graph_of(random_program(seed), *arrays)
        nodes = graph.nodes()
        inputs = [x for x in nodes if x.op is Op.INPUT]
        given = {x: next(y for y in arrays if y.shape == x.shape) for x in inputs}
        whole = simplify([nodes[at] for at in graph.outputs], target)
        chunked = row_chunks.chunk_wide_products(whole, target)
        verify(chunked, [], target, f"Seed {seed}")
        changed += chunked != whole
        both, inputs = capture([*whole, *chunked])
        results = HOST.prepare(both, replayed=True).run([HOST.upload(given[x]) for x in inputs])
        results = [*map(HOST.download, results)]
        for wanted, got in zip(results[:4], results[4:], strict=True):
            tolerance = 1e-3 * np.abs(wanted).max() + 1e-5
            np.testing.assert_allclose(got, wanted, atol=tolerance, err_msg=f"Seed {seed}")
    assert changed > SEEDS / 4


def training(lengths):
    """A tied head, with clipping and accumulation. Varying lengths share one padded plan."""
    gl.seed(0)
    embedding = nn.Embedding(CLASSES, WIDTH)
    optimizer = optim.SGD(embedding.parameters(), lr=1.0, accumulation_steps=2)
    optimizer.max_grad_norm = 0.1

    @gl.compile
    def step(tokens, labels):
        loss = F.cross_entropy(F.linear(gl.tanh(embedding(tokens)), embedding.weight), labels)
        optimizer.minimize(loss)
        return loss

    batches = (integers(0, CLASSES, 2, BATCH, length) for length in lengths)
    return [*(step(*batch) for batch in batches), embedding.weight]


@pytest.mark.long
@pytest.mark.usefixtures("_small_chunks")
def test_training_on_varying_lengths():
    lengths = [23, 29, 26, 27]
    with hardware.using(HOST):
        expected = [x.numpy() for x in training(lengths)]
    with hardware.using(hardware.cpu(poisons=True)), gl.profile() as profile:
        assert_near(training(lengths), expected, 1e-5)
    wide = [x.name for x in profile.kernels if x.name.startswith("rows") and "x203" in x.name]
    assert wide and all(int(name[5:].partition("x")[0]) < 100 for name in wide), wide


@pytest.mark.parametrize(
    ("capabilities", "precision", "item_size"),
    [(hardware.LARGE_CARD, "bf16", 2), (hardware.AMPERE, "f16", 2), (hardware.AVX2, "f32", 4)],
    ids=["hopper", "ampere", "cpu"],
)
@pytest.mark.parametrize("classes", [50_257, 128_256])
def test_a_language_models_logits_are_never_whole(capabilities, precision, item_size, classes):
    def step(x, weight, labels):
        loss = F.cross_entropy(F.linear(x, weight), labels)
        return [loss, *gl.grad(loss, [x, weight])]

    rows, width = 16_384, 64
    floats = (np.zeros((count, width), np.float32) for count in (rows, classes))
    graph = hardware.graph_of(step, *floats, np.zeros(rows, np.int32), precision=precision)
    plan = make_plan(graph, capabilities, precision)
    assert sum(plan.temporaries) < rows * classes * item_size / 3
    # No product is computed twice.
    assert sum(x.cost.flops for x in plan.launches) < 1.01 * 3 * 2 * rows * classes * width
