"""gl.scan against the same loop written out in Python, which takes none of its code."""

import hardware
import numpy as np
import pytest
from oracle import assert_close, normal

import gradloom as gl
from gradloom import nn, optim
from gradloom.compiler.pipeline import make_plan
from gradloom.nn import functional as F


def written_out(step, carry, sequences, reverse=False):
    """For steps that take a tuple of items and give a tuple of outputs."""
    outputs = {}
    length = len(sequences[0])
    for row in reversed(range(length)) if reverse else range(length):
        carry, outputs[row] = step(carry, tuple(x[row] for x in sequences))
    columns = zip(*(outputs[row] for row in range(length)), strict=True)
    return carry, tuple(gl.stack(column) for column in columns)


def gated(loop, reverse=False):
    """Two carries, a captured matrix used twice, a captured row, and every result in the loss."""

    def function(x, scale, weight, bias, start):
        def step(carry, items):
            hidden, cell = carry
            gate, new = gl.split(items[0] + hidden @ weight.T + bias, 2, axis=-1)
            cell = cell * F.sigmoid(gate) + gl.tanh(new) * items[1]
            hidden = gl.tanh(cell + gl.sin(cell @ weight[:5]))
            return (hidden, cell), (hidden, cell.max(-1))

        (hidden, cell), (all_hidden, peaks) = loop(
            step, (start, start), (x, scale), reverse=reverse
        )
        loss = gl.sin(all_hidden).sum() + (hidden * cell).sum() + peaks.mean()
        return [hidden, cell, all_hidden, peaks, *gl.grad(loss, [x, scale, weight, bias, start])]

    return function


def gated_inputs(length, batch=3):
    """Large weights would make the loop chaotic, so that one rounding changed every digit."""
    weight = normal(10, 5) / 4
    return normal(length, batch, 10), normal(length), weight, normal(10), normal(batch, 5)


def assert_all_close(results, function, arrays):
    for got, wanted in zip(
        results, hardware.results_on(hardware.HOST, function, *arrays), strict=True
    ):
        assert_close(np.asarray(got), wanted, 1e-5)


def test_results_and_gradients(device):
    arrays = gated_inputs(7)
    assert_all_close(gl.compile(gated(gl.scan))(*arrays), gated(written_out), arrays)


@pytest.mark.parametrize("length", [1, 2, 3, 4])
@pytest.mark.parametrize("reverse", [False, True])
def test_every_kind_of_step(length, reverse):
    """The first, the last and the odd and even steps between them are each bound differently."""
    arrays = gated_inputs(length)
    for device in hardware.HOST, hardware.cpu():
        results = hardware.results_on(device, gated(gl.scan, reverse), *arrays)
        assert_all_close(results, gated(written_out, reverse), arrays)


def test_eagerly():
    arrays = gated_inputs(4)
    gl.use_device("cpu")
    assert_all_close(gated(gl.scan)(*map(gl.tensor, arrays)), gated(written_out), arrays)


def test_sequences_larger_than_a_binding():
    arrays = gated_inputs(6, batch=8)
    device = hardware.cpu(binding_bytes=1024, bindings=12)
    assert_all_close(
        hardware.results_on(device, gated(gl.scan), *arrays), gated(written_out), arrays
    )


def test_carries_that_swap_or_stay_and_integers(device):
    def step(carry, item):
        a, b, fixed = carry["a"], carry["b"], carry["fixed"]
        return {"a": b, "b": a + b + item, "fixed": fixed}, (a, item > 0, gl.ones(2), None)

    start = {"a": 0, "b": 1, "fixed": gl.zeros(0)}
    last, (numbers, flags, ones, nothing) = gl.scan(step, start, np.array([0, 0, 0, 0, 0, 100]))
    assert numbers.tolist() == [0, 1, 1, 2, 3, 5]
    assert (last["a"].item(), last["b"].item(), last["fixed"].shape) == (8, 113, (0,))
    assert flags.tolist() == [False] * 5 + [True]
    assert ones.tolist() == [[1, 1]] * 6 and nothing is None


def test_no_steps():
    last, outputs = gl.scan(lambda total, x: (total + x, total), gl.ones(2), gl.zeros((0, 2)))
    assert last.tolist() == [1, 1] and outputs.shape == (0, 2)


def test_parameters_train_and_a_buffer_takes_the_last_carry():
    def losses(loop):
        gl.seed(0)
        table, layer, state = nn.Embedding(6, 4), nn.Linear(4, 4), nn.Buffer(np.zeros((2, 4)))
        unused = nn.Parameter(np.ones(4))
        optimizer = optim.AdamW([*table.parameters(), *layer.parameters(), unused], lr=0.1)

        def step(hidden, items):
            return gl.tanh(layer(hidden) + table(items[0]) + (hidden > unused)), (hidden,)

        @gl.compile
        def train(tokens):
            last, _ = loop(step, state, (tokens,))
            state.assign(last)
            optimizer.minimize(loss := gl.square(last - 0.5).mean())
            return loss

        tokens = np.array([[0, 1], [5, 5], [2, 0]])
        return [*(train(tokens).item() for _ in range(4)), *unused.tolist()]

    gl.use_device("cpu")
    assert_close(np.array(losses(gl.scan)), np.array(losses(written_out)), 1e-5)


def test_a_custom_gradient_may_use_constants_and_whatever_needs_no_gradient():
    def gradients(loop):
        def function(x, mask, weight):
            def step(carry, items):
                hidden, fading = carry

                @gl.custom_gradient
                def masked(x):
                    return 2 * x * items[1] * fading, lambda gradient: 3 * gradient * fading

                return (masked(gl.tanh(hidden @ weight + items[0])), fading / 2), ()

            (last, fading), _ = loop(step, (x[0], gl.ones(())), (x, mask))
            with pytest.raises(gl.GradloomError, match="rule of its own"):
                gl.grad(last.sum(), [mask])
            return gl.grad((last * fading).sum(), [x, weight])

        return function

    arrays = normal(3, 2, 4), normal(3, 4), normal(4, 4)
    results = hardware.results_on(hardware.HOST, gradients(gl.scan), *arrays)
    assert_all_close(results, gradients(written_out), arrays)


def test_a_carry_that_the_loss_ignores_has_no_part_in_its_gradient():
    """Its slope is infinite here, which a gradient of zero would turn into NaN."""
    gl.use_device("reference")
    x, scale = gl.tensor([1.0, 0.0, 2.0]), nn.Parameter(np.ones(()))

    def step(carry, item):
        return (carry[0] + item, carry[1] + gl.sqrt(item) * scale), None

    (total, _), _ = gl.scan(step, (0.0, 0.0), x)
    assert gl.grad(total, [x])[0].tolist() == [1, 1, 1]
    with pytest.warns(UserWarning, match="depends on none"):
        optim.AdamW([scale], lr=0.1, weight_decay=0.5).minimize(total)
    assert scale.item() == 1


def test_a_gradient_passes_along_a_chain_of_carries():
    gl.use_device("reference")
    x = gl.tensor([1.0, 2.0, 3.0, 4.0, 5.0])
    _, late = gl.scan(lambda c, item: ((c[1], c[2], item), c[0]), (0.0, 0.0, 0.0), x)
    assert gl.grad((late * x.detach()).sum(), [x])[0].tolist() == [4, 5, 0, 0, 0]


def test_a_rule_cannot_draw_one_number_for_all_steps():
    @gl.custom_gradient
    def noisy(x):
        return x, lambda gradient: gradient * gl.random.uniform()

    gl.use_device("reference")
    x = gl.ones(3)
    _, outputs = gl.scan(lambda _, item: (None, noisy(item)), None, x)
    with pytest.raises(gl.GradloomError, match="cannot draw random"):
        gl.grad(outputs.sum(), [x])


def test_a_gradient_cannot_put_one_scan_into_another():
    gl.use_device("reference")
    x = gl.ones(3)
    _, doubled = gl.scan(lambda _, item: (None, item * 2), None, x)
    with pytest.raises(gl.GradloomError, match="through another scan"):
        gl.scan(lambda _, item: (None, gl.grad((doubled * item).sum(), [x])), None, gl.ones((2, 3)))


def test_what_a_gradient_saves_must_be_addressable():
    def gradient(x):
        def step(total, item):
            column = gl.broadcast_to(total * item, (2**12, 1))
            return gl.sin(column @ column.T).mean(), None

        return gl.grad(gl.scan(step, 1.0, x)[0], [x])

    with pytest.raises(gl.GradloomError, match="holds at most"):
        hardware.graph_of(gradient, normal(200))


def test_the_debug_mode_allows_a_mask_and_a_gradient_in_a_step(monkeypatch):
    monkeypatch.setenv("GRADLOOM_FIND_NAN", "1")
    gl.use_device("reference")
    weight = gl.tensor(3.0)
    doubled = weight * 2

    def step(_, item):
        return None, (gl.where(item > 0, item, -np.inf), *gl.grad(item * doubled, [weight]))

    _, (masked, slopes) = gl.scan(step, None, gl.tensor([1.0, -1.0]))
    assert masked.tolist() == [1, -np.inf] and slopes.tolist() == [2, -2]


def test_a_bad_index_in_a_step_is_reported(device):
    table = nn.Embedding(3, 2)
    with pytest.raises(gl.GradloomError, match="got id 7"):
        gl.scan(lambda total, token: (total + table(token), None), gl.zeros(2), np.array([1, 7]))


def test_a_longer_scan_has_no_more_kernels():
    def kernels(length):
        graph = hardware.graph_of(gated(gl.scan), *gated_inputs(length))
        return len(make_plan(graph, hardware.AVX2).kernels)

    assert kernels(200) == kernels(40)


def test_without_a_gradient_nothing_is_saved():
    def last(x, weight):
        return gl.scan(lambda h, item: (gl.tanh(h @ weight + item), None), x[0], x)[0]

    graph = hardware.graph_of(last, normal(1000, 8, 8), normal(8, 8))
    assert sum(make_plan(graph, hardware.AVX2).temporaries) < 2000


@pytest.mark.parametrize(
    ("step", "sequences", "message"),
    [
        (lambda c, x: (F.dropout(c, 0.5), None), np.ones(3), "cannot draw random"),
        (lambda c, x: (gl.stack([c, c]), None), np.ones(3), r"carry changed from .*\(2,\)"),
        (lambda c, x: c, np.ones(3), r"returns \(carry, outputs\)"),
        (lambda c, x: (c, None), (np.ones(3), np.ones(4)), "equally long"),
        (lambda c, x: (c, None), None, "how many steps"),
        (lambda c, x: gl.scan(lambda *both: both, c, c), np.ones(3), "cannot call gl.scan"),
    ],
)
def test_mistakes(step, sequences, message):
    with pytest.raises(gl.GradloomError, match=message):
        gl.scan(step, gl.ones(2), sequences)
    assert gl.random.uniform(size=2).shape == (2,)


def test_a_second_derivative_is_refused():
    x = gl.tensor(normal(3))
    (gradient,) = gl.grad(gl.scan(lambda c, item: (gl.sin(c * item), None), 1.0, x)[0], [x])
    with pytest.raises(gl.GradloomError, match="no second derivative"):
        gl.grad(gradient.sum(), [x])


def test_a_gradient_with_many_paths_takes_linear_time():
    """A walk that followed each of the 2^40 paths would never end."""
    gl.use_device("reference")
    weight = gl.tensor(np.ones((2, 2)))

    def step(total, x):
        h = x + weight
        for _ in range(40):
            h = h + h.T
        return total + h, None

    total, _ = gl.scan(step, gl.zeros((2, 2)), gl.ones((3, 2, 2)))
    assert_close(gl.grad(total.sum(), [weight])[0], np.full((2, 2), 3 * 2.0**40))


@pytest.mark.parametrize("views", [False, True])
def test_a_step_may_be_deeper_than_pythons_stack(views):
    gl.use_device("reference")
    weight, rows = gl.tensor(np.ones((2, 3))), gl.ones((4, 2, 3))

    def step(total, x):
        for _ in range(1200):
            x = x.T.reshape(2, 3) if views else x + weight
        return total + x * weight, None

    total, _ = gl.scan(step, gl.zeros((2, 3)), rows)
    of_weight, of_rows = gl.grad(total.sum(), [weight, rows])
    assert_close(of_weight, np.full((2, 3), 4 if views else 4 * (1 + 2 * 1200)))
    assert_close(of_rows, np.ones((4, 2, 3)))
