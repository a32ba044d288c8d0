"""Compiled functions and eager operations at sizes that vary: right, and with few plans."""

import os

import numpy as np
import pytest
from conftest import require
from oracle import difference, integers, normal
from varying_programs import SHAPES, program_of

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.nn import functional as F

SEEDS = int(os.environ.get("GRADLOOM_TEST_SEEDS", "1"))


@pytest.fixture
def plans(monkeypatch, capsys):
    """Counts the plans that were made since the last count. Spare room holds NaN."""
    monkeypatch.setenv("GRADLOOM_VERBOSE", "1")
    return lambda: capsys.readouterr().err.count(" launches of ")


def on(device, function, *arguments):
    gl.use_device(device)
    gl.seed(0)
    return [np.asarray(x) for x in function(*arguments)]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_programs_at_three_shapes(device, seed):
    lines = []
    compiled = gl.compile(function := program_of(seed, lines, length=3))
    for shape in SHAPES[seed % len(SHAPES)]:
        x = normal(*shape, seed=seed)
        pairs = zip(on(device, compiled, x), on("reference", gl.compile(function), x), strict=True)
        for got, expected in pairs:
            assert not (problem := difference(got, expected, 1e-4)), "\n".join([problem, *lines])


class Tagger(nn.Module):
    """Has most ways in which a padded position could reach a real one."""

    def __init__(self):
        self.tokens, self.positions = nn.Embedding(11, 8), nn.Embedding(29, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.25)
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 11)

    def forward(self, ids):
        x = self.block(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        return self.head(self.norm(x) + x[:, -1:])


def trained_on(lengths):
    model = Tagger()
    optimizer = optim.SGD(model.parameters(), 0.1)

    @gl.compile
    def step(ids):
        loss = F.cross_entropy(model(ids[:, :-1]), ids[:, 1:])
        optimizer.minimize(loss)
        return loss

    return [*(step(integers(0, 11, 3, n)) for n in lengths), *model.state_dict().values()]


@pytest.mark.filterwarnings("ignore:gl.compile has traced")  # `reference` pads nothing
def test_a_transformer_trains_on_many_lengths_with_two_plans(plans):
    require("cpu")
    lengths = [12, 9, 30, 21, 9, 12, *range(13, 18)]  # 30 takes all the positions
    got = on("cpu", trained_on, lengths)
    assert plans() == 2
    for pair in zip(got, on("reference", trained_on, lengths), strict=True):
        assert not difference(*pair, 1e-4)


def test_a_call_gives_the_same_bits_whatever_came_between():
    require("cpu")
    function = gl.compile(lambda x: x - x.mean(1, keepdims=True))
    inputs = [normal(3, n) for n in (70, 100, 90)]
    first = [function(x).numpy().tobytes() for x in inputs]
    function(normal(5, 80))
    assert [function(x).numpy().tobytes() for x in inputs[::-1]] == first[::-1]


def test_python_that_depends_on_a_length_is_followed():
    require("cpu")
    function = gl.compile(lambda x: (x.max() if len(x) % 2 else x.min()) * len(x) ** 0.5)
    for n in range(3, 12):
        x = normal(n)
        assert not difference(function(x), (x.max() if n % 2 else x.min()) * n**0.5, 1e-6)


def test_an_index_is_checked_against_the_true_length():
    require("cpu")
    pick = gl.compile(lambda x, indices: x[indices])
    for n in 9, 5, 7:
        assert pick(np.arange(n), np.array([-1, n - 2])).tolist() == [n - 1, n - 2]
    for wrong in 7, -8:
        with pytest.raises(gl.GradloomError, match=f"Index {wrong} is out of range"):
            pick(np.arange(7), np.array([0, wrong])).numpy()


def test_the_first_elements_of_a_sort_can_be_cut_into_rows_that_vary():
    require("cpu")
    function = gl.compile(lambda scores, x: gl.topk(scores, x.size)[0].reshape(x.shape) + x)
    scores = normal(40)
    for n in 6, 9, 11:
        expected = np.sort(scores)[::-1][: 2 * n].reshape(2, n)
        assert not difference(function(scores, np.zeros((2, n))), expected)


def test_pad_false_gives_each_shape_its_own_plan(plans):
    require("cpu")
    for pad, expected in (True, 2), (False, 4):
        function = gl.compile(lambda x: x.sum(), pad=pad)
        assert [function(np.ones(n)).item() for n in (5, 6, 7, 9)] == [5, 6, 7, 9]
        assert plans() == expected


def test_a_padded_result_can_become_state_and_be_copied(device):
    double, state = gl.compile(lambda x: x * 2), nn.Buffer(np.zeros((3, 70)))
    double(np.ones((5, 70)))
    state.assign(kept := double(np.ones((3, 70))))
    gl.compile(lambda: state.assign(state + 1))()
    assert (state.numpy() == 3).all() and (kept.numpy() == 2).all()


def test_kept_results_do_not_keep_their_padding(device):
    if device == "reference":
        pytest.skip("it pads nothing")
    double, pool = gl.compile(lambda x: x * 2), current_device().pool
    double(np.ones((5, 4096)))
    double(np.ones((3, 4096)))
    pool.collect()
    before = pool.held_bytes - pool.idle_bytes
    kept = [double(np.ones((3, 4096))) for _ in range(20)]
    pool.collect()
    assert pool.held_bytes - pool.idle_bytes - before <= 2 * sum(4 * x.size for x in kept)
    assert all((x.numpy() == 2).all() for x in kept)


def test_eager_layers_compile_nothing_at_a_new_batch_size(plans):
    require("cpu")
    model = nn.Sequential(nn.Embedding(9, 6), nn.LayerNorm(6), nn.Linear(6, 5), nn.Softmax())
    model(integers(0, 9, 5, 3))
    plans()
    for shape in (2,), (7, 9), (64,), (65,), (4, 50):
        ids = integers(0, 9, *shape)
        (got,), (expected,) = (on(x, lambda y: [model(y)], ids) for x in ("cpu", "reference"))
        assert not difference(got, expected, 1e-5)
    assert plans() <= 1  # an embedding's ids have one axis or two


def test_eager_padding_hides_no_bad_index_and_adds_none(device):
    table = gl.tensor(normal(9, 4))
    stale = gl.tensor(np.full(300, 99)) + 1
    del stale  # its block is free for the ids
    ids = gl.tensor(integers(0, 8, 130)) + 1
    assert not difference(F.embedding(ids, table), table.numpy()[ids.numpy()])
    with pytest.raises(gl.GradloomError, match="got id 9"):
        F.embedding([*[0] * 129, 9], table)


def test_a_repeated_eager_call_has_the_gradients_of_the_first():
    weight, unused = nn.Parameter(normal(4, 3)), nn.Parameter(normal(2))
    x, other = gl.tensor(normal(4, 3, seed=1)), gl.tensor(normal(4, 3, seed=2))

    def gradients(wiring):
        second = {"apart": other, "tied": weight, "twice": x, "detached": x.detach()}[wiring]
        outputs = F.gelu(F.linear(x, weight=weight), "tanh"), F.linear(second, weight)
        loss = F.mse_loss((outputs[0] * 0.5 - outputs[1]).reshape(2, 8), outputs[1].reshape(2, 8))
        weight.assign(weight + 1)  # the gradient is that at the values of the forward pass
        first = gl.grad(loss, [x, weight, unused])
        weight.assign(normal(4, 3))
        return [x.numpy() for x in (*first, *gl.grad((first[0] ** 2).sum(), [x, weight]))]

    gl.use_device("reference")
    for wiring in "apart", "tied", "twice", "detached":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GRADLOOM_FIND_NAN", "1")  # which takes no shortcut
            expected = gradients(wiring)
        for _ in range(3):
            assert not any(map(difference, gradients(wiring), expected, [1e-6] * 5))


def test_a_repeated_eager_loss_keeps_its_weight():
    def trained(labels):
        logits = nn.Parameter(normal(4, 3))
        optimizer = optim.SGD([logits], 1.0, accumulation_steps=len(labels))
        for own in labels:
            optimizer.minimize(F.cross_entropy(logits, gl.tensor(own)))
        return logits.numpy()

    one_each = [np.where(np.arange(4) == row, 2, -100) for row in range(2)]
    assert not difference(trained([*one_each, [-100, -100, 2, 2]]), trained([[2] * 4]), 1e-6)


def test_a_repeated_eager_call_still_reads_values_and_draws():
    assert [F.one_hot(gl.tensor([0, n])).shape for n in (2, 2, 4)] == [(2, 3), (2, 3), (2, 5)]
    x = gl.ones(200)
    assert len({F.dropout(x).numpy().tobytes() for _ in range(3)}) == 3
    signs = [np.signbit(gl.clip(-x, zero).numpy()[0]) for zero in (0.0, -0.0, 0.0)]
    assert signs == [False, True, False]


def test_eager_training_stops_compiling_when_the_batch_size_keeps_changing(plans):
    require("cpu")

    def train(sizes, after_each=lambda: None):
        model = nn.Sequential(nn.Linear(7, 6), nn.Tanh(), nn.Linear(6, 2))
        optimizer = optim.SGD(model.parameters(), 0.1)
        for rows in sizes:
            optimizer.minimize(loss := F.mse_loss(model(normal(rows, 7)), normal(rows, 2)))
            after_each()
        return [loss, *model.parameters()]

    sizes, counts = [9, 5, 12, 20, 3, 41], []
    got = on("cpu", train, sizes, lambda: counts.append(plans()))
    assert counts[3:] == [0, 0, 0]
    for pair in zip(got, on("reference", train, sizes), strict=True):
        assert not difference(*pair, 1e-5)
