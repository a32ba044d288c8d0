"""What layers do beyond PyTorch's cases: other paddings, statistics, freezing, rules, mistakes."""

import inspect
import itertools
import math

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import assert_matches, channels_first, compare, normal, pair, to_torch, torch

import gradloom as gl
from gradloom import nn, optim
from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError
from gradloom.graph.node import topological_order
from gradloom.models.tracing import trace_calls
from gradloom.nn import functional as F

TF = torch.nn.functional
IMAGES = normal(2, 7, 8, 3)


# Padding.


@pytest.mark.parametrize(
    ("size", "stride", "padding", "sides"),  # sides are (left, right, top, bottom)
    [
        (3, 2, "same", (0, 1, 1, 1)),
        (4, 3, "same", (1, 1, 1, 2)),
        (1, 3, "same", (0, 0, 0, 0)),
        (3, 2, ((0, 2), (1, 0)), (1, 0, 0, 2)),
    ],
)
def test_uneven_padding(size, stride, padding, sides):
    compare(
        lambda x, weight: F.conv2d(x, weight, None, stride, padding),
        channels_first(lambda x, weight: TF.conv2d(TF.pad(x, sides), weight, None, stride)),
        IMAGES,
        normal(2, size, size, 3),
    )
    compare(
        nn.MaxPool2d(size, stride, padding),
        channels_first(lambda x: TF.max_pool2d(TF.pad(x, sides, value=-math.inf), size, stride)),
        IMAGES - 9,
    )


def test_padding_before_alone_makes_a_convolution_causal():
    layer = nn.Conv1d(1, 1, 3, padding=[(2, 0)], bias=False)
    nn.init.ones_(layer.weight)
    assert layer(np.float32([1, 2, 4, 8])[None, :, None]).flatten().tolist() == [1, 3, 7, 14]


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (4, 2), (5, 2), (2, 3)])
def test_same_padding_makes_a_transposed_convolution_multiply_the_size(size, stride):
    weight, cut = normal(2, size, size, 3), max(size - stride, 0) // 2
    full = np.zeros((2, 7 * stride + size, 8 * stride + size, 2))
    for y, x in itertools.product(range(7), range(8)):
        window = np.einsum("bc,oijc->bijo", IMAGES[:, y, x], weight)
        full[:, y * stride : y * stride + size, x * stride : x * stride + size] += window
    expected = full[:, cut : cut + 7 * stride, cut : cut + 8 * stride]
    assert_matches(F.conv_transpose2d(IMAGES, weight, None, stride, "same"), to_torch(expected))


# Batch normalisation.


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("prepare", [lambda model: model, gl.compile])
def test_running_statistics_follow_pytorchs(prepare, momentum):
    ours, theirs = pair("BatchNorm2d", 3, momentum=momentum)
    run = prepare(ours)
    for number, training in enumerate([True, True, False, True, False]):
        x = normal(2, 3, 2, 3, seed=number) * 3 + number
        ours.train(training)
        assert_matches(run(x), channels_first(theirs.train(training))(to_torch(x)))
        for key, value in theirs.state_dict().items():
            assert_matches(ours.state_dict()[key], value, key)


def test_a_large_mean_does_not_drown_the_variance(device):
    x = normal(4096, 3) + np.float32([0, 1e3, -1e4])
    layer = nn.BatchNorm1d(3, momentum=1.0)
    gl.compile(lambda x: (layer(x), None)[1])(x)
    np.testing.assert_allclose(layer.running_var, x.astype(np.float64).var(0, ddof=1), rtol=1e-4)


def test_a_frozen_part_does_not_change_in_training_until_it_is_unfrozen():
    body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    model = nn.Sequential(body, nn.Linear(4, 1))
    optimizer = optim.SGD(model.parameters(), 0.1)
    step = gl.compile(lambda x: optimizer.minimize((model(x) ** 3).sum()))

    def changed_by_a_step():
        before = model.train().state_dict()
        step(normal(5, 3))
        return {key for key, x in model.state_dict().items() if x.tolist() != before[key].tolist()}

    assert "0.1.running_var" in changed_by_a_step()
    body.freeze()
    assert changed_by_a_step() == {"1.weight", "1.bias"}
    assert body(normal(5, 3)).tolist() == body.eval()(normal(5, 3)).tolist()
    body.unfreeze()
    assert changed_by_a_step() >= {"0.0.weight", "0.1.running_var", "0.1.num_batches_tracked"}


# Recurrent layers.


def test_a_longer_sequence_makes_no_larger_graph():
    def size(time):
        calls = trace_calls(nn.LSTM(3, 4, 2), (gl.tensor(normal(2, time, 3)),))
        return len(topological_order(output._node for output in calls[-1].outputs))

    assert size(5) == size(500)


@pytest.mark.parametrize("name", ["sigmoid", "softmax", "linear"])
def test_other_nonlinearities(name):
    layer, x = nn.RNN(3, 4, nonlinearity=name), normal(2, 5, 3)
    weights = {key: to_torch(value.numpy()) for key, value in layer.state_dict().items()}
    activate = {"sigmoid": torch.sigmoid, "softmax": lambda x: x.softmax(-1), "linear": torch.clone}
    hidden = torch.zeros(2, 4).double()
    for item in to_torch(x).unbind(1):
        total = TF.linear(item, weights["weight_ih_l0"], weights["bias_ih_l0"])
        total = total + TF.linear(hidden, weights["weight_hh_l0"], weights["bias_hh_l0"])
        hidden = activate[name](total)
    assert_matches(layer(x)[1][0], hidden)


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_a_sequential_picks_the_steps(name):
    ours, theirs = pair(name, 3, 4, 2, batch_first=True, bidirectional=True)
    x = normal(2, 5, 3)
    output, _ = theirs(to_torch(x))
    assert_matches(nn.Sequential(ours, nn.EveryStep())(x), output)
    ends = torch.cat([output[:, -1, :4], output[:, 0, 4:]], -1)
    assert_matches(nn.Sequential(ours, nn.LastStep())(x), ends)


def test_dropout_between_layers_draws_afresh_and_spares_the_last():
    layer, x = nn.GRU(3, 8, 2, dropout=0.5), normal(2, 5, 3)
    run = gl.compile(lambda x: layer(x)[0])
    assert run(x).tolist() != run(x).tolist()
    assert run(x).numpy().all()


# Losses.


def test_mean_bias_is_signed():
    prediction = gl.tensor([[1.0], [2.0]])
    loss = nn.MeanBiasLoss()(prediction, [4.0, 1.0])
    assert (loss.item(), gl.grad(loss, [prediction])[0].tolist()) == (-1, [[0.5], [0.5]])


def test_binary_cross_entropy_is_finite_where_it_is_sure():
    chances, truths = np.float32([0, 0, 1, 1, 1e-30]), np.float32([0, 1, 0, 1, 0.5])
    ours, theirs = gl.tensor(chances), to_torch(chances)
    losses = F.binary_cross_entropy(ours, truths, reduction="none")
    expected = TF.binary_cross_entropy(theirs, to_torch(truths), reduction="none")
    assert_matches(losses, expected)
    expected.sum().backward()
    np.testing.assert_allclose(gl.grad(losses.sum(), [ours])[0], theirs.grad, rtol=1e-6)
    assert math.isnan(F.binary_cross_entropy([1.5], [1.0]).item())


def test_a_column_of_logits_takes_flat_targets_and_weights():
    logits, truths, weights = normal(4, 1), np.array([0, 1, 1, 0]), np.float32([1, 2, 3, 4])
    expected = TF.binary_cross_entropy_with_logits(
        *(torch.from_numpy(x).double() for x in (logits[:, 0], truths, weights))
    )
    assert_matches(F.binary_cross_entropy_with_logits(logits, truths, weights), expected)


def test_a_masked_class_without_a_share_costs_nothing():
    logits = gl.tensor([[0, -math.inf, 0]])
    loss = F.cross_entropy(logits, [[1.0, 0, 0]])
    assert loss.item() == pytest.approx(math.log(2))
    np.testing.assert_allclose(gl.grad(loss, [logits])[0], [[-0.5, 0, 0.5]], atol=1e-7)


# Initialisers.


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("constant_", (0.3,)),
        ("zeros_", ()),
        ("ones_", ()),
        ("uniform_", ()),
        ("uniform_", (-3, 1)),
        ("normal_", (2, 0.5)),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (0.7,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
    ],
)
def test_initialisers_have_pytorchs_distributions(name, arguments):
    ours, theirs = nn.Conv2d(50, 400, (3, 2)).weight, torch.empty(400, 50, 3, 2)
    assert getattr(nn.init, name)(ours, *arguments) is ours
    getattr(torch.nn.init, name)(theirs, *arguments)
    found, expected = (np.quantile(x.numpy(), [0.02, 0.3, 0.7, 0.98]) for x in (ours, theirs))
    np.testing.assert_allclose(
        found, expected, atol=0.02 * theirs.std().item() + 0.01 * np.ptp(expected)
    )


def test_gains_are_pytorchs():
    for name in "linear", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu":
        assert nn.init.calculate_gain(name) == pytest.approx(torch.nn.init.calculate_gain(name))


def test_apply_reaches_every_module_and_the_padding_row_starts_at_zero():
    model, seen = nn.Sequential(nn.Sequential(nn.ReLU()), nn.Embedding(3, 2, padding_idx=-2)), []
    model.apply(seen.append)
    assert seen == [model[0][0], model[0], model[1], model]
    assert model[1].weight.numpy().all(1).tolist() == [True, False, True]


# Containers and files.


def test_a_sequential_is_edited_as_pytorchs_is():
    def edited(library):
        model = library.Sequential(*(library.Linear(1, size) for size in (1, 2, 3, 4)))
        assert model.pop(-1).out_features == 4
        model.insert(1, library.Linear(1, 5)).insert(-1, library.Linear(1, 6))
        del model[2]
        model += library.Sequential(library.Linear(1, 7))
        del model[:1]
        joined = model[2:] + model[:1]
        return [[(key, len(x)) for key, x in part.state_dict().items()] for part in (model, joined)]

    assert edited(nn) == edited(torch.nn)


def test_given_names_outlast_an_edit():
    model = nn.Sequential({"body": nn.ReLU(), "head": nn.Tanh()}).insert(1, nn.Sigmoid())
    model.pop(0)
    assert [*dict(model.named_children())] == ["0", "head"]


def test_reshape_keeps_the_batch_axis():
    assert nn.Reshape(2, -1, 3)(normal(5, 24)).shape == (5, 2, 4, 3)
    assert nn.Reshape([-1])(normal(0, 2, 3)).shape == (0, 6)


# Every argument differs from its default, so that one which a file forgot would show.
LAYERS = [
    lambda: nn.Conv1d(4, 6, 3, 2, [(2, 0)], 2, 2, False),
    lambda: nn.Conv2d(4, 6, 3, 2, "same", 2, 2, False),
    lambda: nn.ConvTranspose2d(4, 6, 3, 2, ((1, 0), (2, 1)), 1, 2, False, 2),
    lambda: nn.MaxPool1d(3, 2, 1, 2, ceil_mode=True),
    lambda: nn.AvgPool1d(3, 2, 1, True, False),
    lambda: nn.AvgPool2d(3, 2, 1, True, False, 5),
    lambda: nn.AdaptiveMaxPool2d((None, 2)),
    lambda: nn.BatchNorm1d(3, 0.1, None, False, False),
    lambda: nn.BatchNorm2d(3, bias=False),
    lambda: nn.RNN(3, 4, 2, "relu", False, True, 0.1, True),
    lambda: nn.LSTM(3, 4, 2, False, True, 0.1, True),
    lambda: nn.TransformerEncoderLayer(
        4, 2, 5, 0.2, F.gelu, 0.1, True, True, False, is_causal=True
    ),
    lambda: nn.Embedding(3, 2, 1),
    lambda: nn.Reshape(2, -1),
    lambda: nn.LeakyReLU(0.2),
    lambda: nn.LogSoftmax(1),
    lambda: nn.HuberLoss("sum", 2.0),
    lambda: nn.BCEWithLogitsLoss([1, 2], reduction="sum", pos_weight=3),
    lambda: nn.CrossEntropyLoss([0.1, 2], ignore_index=1, reduction="sum", label_smoothing=0.1),
]


def test_layers_come_back_from_a_file_as_they_were(tmp_path):
    def settings(module):
        held = vars(module).items()
        return {key: x for key, x in held if isinstance(x, int | float | str | tuple | None)}

    layers = nn.ModuleList(make() for make in LAYERS)
    gl.save(layers, tmp_path / "layers.safetensors")
    loaded = gl.load(tmp_path / "layers.safetensors")
    for before, after in zip(layers.modules(), loaded.modules(), strict=True):
        assert (type(after), settings(after)) == (type(before), settings(before))
    for key, value in layers.state_dict().items():
        np.testing.assert_array_equal(loaded.state_dict()[key], value)


def test_arguments_have_pytorchs_order_and_defaults():
    # Ours are batch first, take the last axis, and name a function that a file must hold.
    differences = {"batch_first", "dim", "activation"}
    shared = [(nn, torch.nn, name) for name in nn.__all__] + [(F, TF, name) for name in F.__all__]
    checked = set()
    for ours, theirs, name in shared:
        try:
            found, expected = (
                inspect.signature(getattr(x, name)).parameters for x in (ours, theirs)
            )
        except (AttributeError, TypeError, ValueError):
            continue  # it is ours alone, or PyTorch's is written in C++
        if name in ("Parameter", "Buffer") or "args" in expected:
            continue
        placed = [key for key, x in found.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
        assert placed == list(expected)[: len(placed)], name
        for key in (found.keys() & expected.keys()) - differences:
            allowed = found[key].default, inspect.Parameter.empty  # ours may ask for less
            assert expected[key].default in allowed, (name, key)
        checked.add(name)
    assert checked >= {"ConvTranspose2d", "BatchNorm2d", "AvgPool2d", "batch_norm", "huber_loss"}


# A gradient rule of one's own.


@gl.custom_gradient
def rounded(x):
    return gl.round(x), lambda gradient: gradient


@gl.custom_gradient
def scaled_power(x, power, scale):
    def rule(gradient):
        return gradient * scale * power * x ** (power - 1), gradient * x**power

    return x.detach() ** power * scale.detach(), rule


@pytest.mark.parametrize("eager", [False, True])
def test_a_rule_replaces_the_derivative(eager):
    compare(rounded, lambda x: x + (x.round() - x).detach(), normal(5) * 3, eager=eager)
    compare(
        lambda x, scale: scaled_power(x, 3, scale),
        lambda x, scale: x**3 * scale,
        normal(4, 5),
        normal(5),
        second=True,
        eager=eager,
    )


def test_a_rule_works_for_a_method_a_parameter_and_a_step_of_a_scan():
    class Reversal(nn.Module):
        @gl.custom_gradient
        def forward(self, x, unused):
            return x, lambda gradient: (-gradient, None)

    weight, other = nn.Parameter([1.0, 2.0]), nn.Parameter(3.0)
    total, _ = gl.scan(
        lambda total, row: (total + Reversal()(weight * row, other), None), gl.zeros(2), gl.ones(3)
    )
    assert [x.tolist() for x in gl.grad(total.sum(), [weight, other])] == [[-3, -3], 0]


def test_a_captured_parameter_does_not_silently_get_no_gradient():
    weight, x = nn.Parameter(2.0), gl.ones(3)
    loss = gl.custom_gradient(lambda x: (x * weight, lambda gradient: gradient * weight))(x).sum()
    assert gl.grad(loss, [x])[0].tolist() == [2, 2, 2]
    with pytest.raises(UsageError, match="as an argument too"):
        gl.grad(loss, [weight])


def through(rule):
    x = gl.ones((2, 3))
    return gl.grad(gl.custom_gradient(lambda x: (x.sum(0), rule))(x).sum(), [x])


SEQUENCES = normal(2, 5, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gl.custom_gradient(gl.tanh)(IMAGES), UsageError, "tensor and its rule"),
        (lambda: through(lambda gradient: gradient), ShapeError, r"\(3,\).*\(2, 3\)"),
        (lambda: through(lambda gradient: (None, None)), UsageError, "returned 2"),
        (lambda: nn.Conv1d(5, 2, 3)(SEQUENCES), ShapeError, r"transpose\(0, 2, 1\)"),
        (lambda: nn.Conv1d(3, 2, 7)(SEQUENCES), ShapeError, "does not fit"),
        (lambda: nn.Conv1d(3, 2, (3, 3)), UsageError, "kernel_size"),
        (lambda: nn.Conv1d(3, 2, 3, padding=(2, 0)), UsageError, r"\(\(1, 0\),\)"),
        (lambda: nn.Conv2d(3, 2, 3, padding=((1, -1), (0, 0))), UsageError, "from 0 up"),
        (lambda: F.conv2d(IMAGES, normal(4, 1, 1, 1)), ShapeError, "groups=1"),
        (lambda: F.conv2d(IMAGES, normal(4, 1, 1, 1), groups=3), ShapeError, "divide 4"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 0, 2), UsageError, "smaller than the stride"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, 2, "same", 1), UsageError, "leave out"),
        (lambda: nn.ConvTranspose2d(3, 2, 1, 1, 4)(IMAGES), ShapeError, "leaves nothing"),
        (lambda: nn.AvgPool2d(2, padding=((0, 2), (0, 0)))(IMAGES), UsageError, "one side"),
        (lambda: nn.AvgPool1d(2)(IMAGES), ShapeError, "sequences"),
        (lambda: nn.AdaptiveMaxPool1d(10**9), UsageError, "at most 65,536"),
        (lambda: nn.AdaptiveAvgPool2d(0), UsageError, "output_size"),
        (lambda: nn.BatchNorm2d(7)(IMAGES), ShapeError, "Channels come last"),
        (lambda: nn.BatchNorm1d(2)(normal(4, 3)), ShapeError, r"BatchNorm1d\(3\)"),
        (lambda: nn.BatchNorm1d(3)(normal(1, 3)), ShapeError, r"eval\(\)"),
        (lambda: F.batch_norm(IMAGES, *normal(2, 3), training=True), UsageError, "nn.Buffer"),
        (lambda: F.batch_norm(IMAGES, None, None), UsageError, "needs running_mean"),
        (lambda: nn.LSTM(4, 2)(SEQUENCES), ShapeError, r"nn.LSTM\(3, 2\)"),
        (lambda: nn.LSTM(3, 2)(SEQUENCES, normal(1, 2, 2)), ShapeError, "pair"),
        (lambda: nn.GRU(3, 2)(SEQUENCES, normal(2, 1, 2)), ShapeError, r"\(1, 2, 2\)"),
        (lambda: nn.GRU(3, 2)(SEQUENCES, lengths=[1]), ShapeError, "one length"),
        (lambda: nn.GRU(3, 2, batch_first=False), UsageError, "batch_first"),
        (lambda: nn.Sequential(nn.GRU(3, 2), nn.Linear(2, 1))(SEQUENCES), DTypeError, "LastStep"),
        (lambda: nn.LastStep()(SEQUENCES), UsageError, "right after"),
        (lambda: nn.Embedding(3, 2, 3), UsageError, "3 rows"),
        (lambda: nn.Reshape(2, 5, 3)(SEQUENCES), ShapeError, "leave out the batch"),
        (lambda: nn.Reshape(-1, -1), UsageError, "at most one"),
        (lambda: nn.Sequential().pop(), RangeError, "0 layers"),
        (lambda: nn.Sequential() + nn.ReLU(), DTypeError, "append"),
        (lambda: F.l1_loss(normal(4, 1), normal(1, 4)), ShapeError, "l1_loss"),
        (lambda: F.huber_loss([1.0], [1.0], delta=0), UsageError, "above 0"),
        (lambda: F.binary_cross_entropy([0.5], [1], normal(3)), ShapeError, "weight"),
        (lambda: F.cross_entropy(normal(2, 3), [0, 1], normal(2)), ShapeError, "3 classes"),
        (lambda: F.cross_entropy(normal(2, 3), [0, 3], normal(3)), RangeError, "label 3"),
        (lambda: F.cross_entropy(*normal(2, 2, 3), ignore_index=0), UsageError, "class ids"),
        (lambda: F.cross_entropy(normal(1, 3), [0], label_smoothing=2), UsageError, "0 to 1"),
        (lambda: nn.init.zeros_(gl.ones(2)), DTypeError, "Parameter"),
        (lambda: nn.init.xavier_normal_(nn.Parameter([1.0])), ShapeError, "zeros_"),
        (lambda: gl.compile(nn.init.normal_)(nn.Parameter([1.0])), UsageError, "one draw"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()
