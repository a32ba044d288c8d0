"""Faults that numerical libraries are prone to. Each is checked on every device, in both modes."""

import collections
import gc
import math
import tracemalloc

import numpy as np
import pytest
from oracle import assert_close, eager_and_compiled, normal

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.device import Executable, Storage
from gradloom.graph.node import Node
from gradloom.nn import functional as F

pytestmark = [eager_and_compiled, pytest.mark.usefixtures("device")]


def floats(values):
    return gl.tensor(values, "float32")


# Numbers.


def test_tanh_does_not_overflow(wrap):
    assert wrap(gl.tanh)(floats([44, 45, 1000, -1000])).tolist() == [1, 1, 1, -1]


def test_activations_and_losses_do_not_overflow(wrap):
    def function(x):
        loss = F.cross_entropy(x[None], gl.tensor([0]))
        return F.sigmoid(x), F.gelu(x, "tanh"), F.softmax(x), loss, *gl.grad(loss, [x])

    expected = [[0, 1], [0, 1000], [0, 1], 2000, [-1, 1]]
    for result, values in zip(wrap(function)(floats([-1000, 1000])), expected, strict=True):
        assert result.tolist() == values


def test_powers_of_a_negative_base(wrap):
    def function(x, exponent):
        return [(power, *gl.grad(power, [x])) for power in (x**2, x**exponent)]

    whole, general = wrap(function)(floats(-2), floats(3))
    assert [result.item() for result in whole] == [4, -4]
    assert_close([result.item() for result in general], [-8.0, 12.0])


def test_infinite_constants(wrap):
    def function(x):
        return x.max(), gl.where(x > -5, -math.inf, x).max()

    assert [result.item() for result in wrap(function)(floats([-math.inf, -3]))] == [-3, -math.inf]


def test_a_fully_masked_attention_row_is_zeros(wrap):
    def attend(query, key, mask):
        mixed = F.scaled_dot_product_attention(query, key, key, attn_mask=mask)
        return mixed, *gl.grad(mixed.sum(), [query, key])

    mask = np.zeros((1, 3), bool)
    for result in wrap(attend)(gl.tensor(normal(1, 4)), gl.tensor(normal(3, 4)), mask):
        assert not result.numpy().any()


def test_long_sums_stay_accurate(wrap):
    total = wrap(gl.sum)
    assert total(np.arange(10_000, dtype=np.float32)).item() == pytest.approx(49_995_000, rel=1e-6)
    assert total(np.ones(300_000, np.float32)).item() == 300_000


# Views and memory.


def test_convolution_of_a_strided_view(wrap):
    def convolve(row):
        return F.conv2d(row[::2].reshape(1, 1, 2, 1), np.ones((1, 1, 2, 1)))

    assert wrap(convolve)(floats([1, 2, 3, 4])).item() == 4


def test_adam_on_a_transposed_weight(wrap):
    start, slope = normal(3, 5), normal(3, 5, seed=1)
    weight = nn.Parameter(gl.tensor(start).T)
    optimizer = optim.AdamW([weight], lr=0.1, weight_decay=0)
    step = wrap(lambda: optimizer.minimize((weight.T * slope).sum()))
    step()
    step()
    # With a constant gradient, each of Adam's steps is the rate against the gradient's sign.
    assert_close(weight, (start - 0.2 * np.sign(slope)).T, 1e-5)


def test_a_broadcast_view_is_saved_with_every_row(wrap, tmp_path):
    saved, loaded = nn.Linear(3, 4), nn.Linear(3, 4)
    wrap(lambda row: saved.weight.assign(gl.broadcast_to(row, (4, 3))))(floats([1, 2, 3]))
    gl.save(saved, tmp_path / "model.safetensors")
    gl.load(tmp_path / "model.safetensors", into=loaded)
    assert loaded.weight.tolist() == [[1, 2, 3]] * 4


def test_max_pool_gradient_holds_no_stale_memory(wrap):
    gradient = wrap(lambda images: gl.grad(F.max_pool2d(images, 2).sum(), [images])[0])
    rising, falling = [[1, 2], [3, 4]], [[4, 3], [2, 1]]
    for image in rising, rising, falling, rising:
        result = gradient(floats(np.reshape(image, (1, 2, 2, 1))))
        assert result.numpy().reshape(2, 2).tolist() == (np.array(image) == 4).tolist()


@pytest.mark.parametrize("size", [16_776_961, 33_554_433], ids=["workgroups", "binding"])
def test_a_map_beyond_the_guaranteed_limits(wrap, size):
    result = wrap(lambda x: x + 1)(gl.zeros(size))
    assert (result.numpy() == 1).all()


def test_more_elements_than_an_index_holds_are_refused(wrap):
    column = floats(np.zeros((2**16, 1)))
    with pytest.raises(gl.GradloomError, match=r"at most 2,147,483,647 elements.*4,294,967,296"):
        wrap(lambda x: (x + x.T).sum())(column)


def test_sum_of_an_empty_tensor(wrap):
    assert wrap(lambda x: x.sum(0))(floats(np.zeros((0, 3)))).tolist() == [0, 0, 0]


# Bad data.


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (F.cross_entropy, r"2 classes.*label {}\b"),
        (lambda table, ids: F.embedding(ids, table), r"2 rows.*id {}\b"),
        (lambda x, rows: gl.take(x, rows, 0), r"Index {} .*length 2"),
    ],
    ids=["label", "token", "index"],
)
def test_an_index_out_of_range_is_reported_once(wrap, function, message):
    function, x = wrap(function), floats([[1, 2], [3, 4]])
    right = function(x, np.array([1, 0])).tolist()
    for wrong in 5, 2, -3:
        with pytest.raises(gl.GradloomError, match=message.format(wrong)):
            function(x, np.array([1, wrong])).numpy()
    assert function(x, np.array([1, 0])).tolist() == right


def test_a_loss_never_broadcasts(wrap):
    values, loss = np.arange(5.0), wrap(F.mse_loss)
    assert loss(values[:, None], values).item() == 0
    with pytest.raises(gl.GradloomError, match=r"\(5, 1\).*\(1, 5\)"):
        loss(values[:, None], values[None])


# What tracing might freeze.


def test_each_call_draws_a_new_mask(wrap):
    drop, x = wrap(nn.Dropout(0.5)), gl.ones(129)
    assert len({drop(x).numpy().tobytes() for _ in range(5)}) == 5


def test_two_calls_in_one_step_draw_two_masks_that_the_gradient_reuses(wrap):
    drop = nn.Dropout(0.5)

    def function(x):
        first, second = drop(x), drop(x)
        return first, second, *gl.grad((first + 3 * second).sum(), [x])

    first, second, gradient = (result.numpy() for result in wrap(function)(gl.ones(129)))
    assert (first != second).any()
    assert (gradient == first + 3 * second).all()


def test_eval_mode_is_followed(wrap):
    model, x = nn.Sequential(nn.Dropout(0.5)), gl.ones(129)
    run = wrap(model)
    assert set(run(x).tolist()) == {0, 2}
    model.eval()
    assert set(run(x).tolist()) == {1}
    model.train()
    assert set(run(x).tolist()) == {0, 2}


def test_a_new_rate_is_followed(wrap):
    weight = nn.Parameter(0.0)
    optimizer = optim.SGD([weight], lr=1.0)
    step = wrap(lambda: optimizer.minimize(weight * 1))
    for rate in 1.0, 1.0, 1.0, 0.0:
        optimizer.lr = rate
        step()
    assert weight.item() == -3


def test_results_of_earlier_calls_keep_their_values(wrap):
    weight = nn.Parameter(0.0)
    optimizer = optim.SGD([weight], lr=1.0)

    @wrap
    def step():
        loss = weight * 1
        optimizer.minimize(loss)
        return loss

    losses = [step() for _ in range(5)]
    assert [loss.item() for loss in losses] == [0, -1, -2, -3, -4]


def test_control_flow_needs_a_value(wrap):
    function = wrap(lambda loss: "large" if loss > 1 else "small")
    if wrap is gl.compile:
        with pytest.raises(gl.GradloomError, match=r"gl\.where\(condition, a, b\) instead of `if`"):
            function(floats(2))
    else:
        assert function(floats(2)) == "large"


# Saving and loading.


def test_optimizer_state_survives_loading(wrap):
    weight = nn.Parameter(0.0)
    first, second = (optim.SGD([weight], lr=1.0, momentum=0.9) for _ in range(2))
    step = wrap(lambda optimizer: optimizer.minimize(weight * 1))
    step(first)
    second.load_state_dict(first.state_dict())
    step(second)
    assert weight.item() == pytest.approx(-2.9)


def test_tied_weights_stay_tied_after_loading(wrap, tmp_path):
    gl.save(gl.models.GPT(5, 4, 1, 1, 8), tmp_path / "model.safetensors")
    model = gl.load(tmp_path / "model.safetensors")
    wrap(model.token_embedding.weight.assign)(gl.ones((5, 8)))
    assert (model.head.weight.numpy() == 1).all()


# Extreme draws.


# One draw in 16 million is the lowest or the highest. These seeds have one among their first 4,099.
@pytest.mark.parametrize(("seed", "extreme"), [(319, 0), (856, 1 - 2**-24)], ids=["low", "high"])
def test_the_most_extreme_draws_are_safe(wrap, seed, extreme):
    def drawn(function):
        gl.seed(seed)
        return wrap(function)().numpy()

    assert extreme in drawn(lambda: gl.random.uniform(size=4099))
    assert np.isfinite(drawn(lambda: gl.random.normal(size=4099))).all()
    # A probability of 0 never happens, and one of 1 always does.
    assert not drawn(lambda: F.dropout(gl.ones(4099), 1.0)).any()
    assert drawn(lambda: gl.random.uniform(size=4099) >= 0).all()


# Memory.


def live_objects():
    gc.collect()
    counts = collections.Counter(map(type, gc.get_objects()))
    return sum(n for kind, n in counts.items() if issubclass(kind, Node | Storage | Executable))


def test_a_running_total_under_no_grad_keeps_no_history(wrap):
    weight = nn.Parameter(1.0)
    loss, total, counts = wrap(lambda: weight * 1), floats(0), []
    with gl.no_grad():
        for _ in range(2):
            for _ in range(200):
                total = total + loss()
            assert total.item() == 200 * (len(counts) + 1)
            counts.append(live_objects())
    assert counts[1] <= counts[0] + 20


def test_training_through_changing_lengths_levels_off(wrap):
    weight = nn.Parameter(1.0)
    optimizer = optim.SGD([weight], lr=0.0)
    step = wrap(lambda x: optimizer.minimize(weight * x.sum()))
    batches = [np.ones(length, np.float32) for length in (2, 3, 5)]

    def train():
        for batch in batches * 30:
            step(gl.tensor(batch))
        assert weight.item() == 1
        return live_objects(), tracemalloc.get_traced_memory()[0]

    train()
    tracemalloc.start()
    try:
        (objects_before, bytes_before), (objects, size) = train(), train()
    finally:
        tracemalloc.stop()
    assert objects <= objects_before + 20
    assert size <= bytes_before + 20_000
