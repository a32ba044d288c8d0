"""gl.fit, gl.evaluate and gl.predict. Only the tests that take `device` depend on it."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from small_runs import fit, leave_no_room, network, on_reference, problem, row_losses, weights  # noqa: F401

import gradloom as gl
from gradloom import nn, optim
from gradloom.backends.choice import current_device
from gradloom.data.examples import Rows, TokenWindows
from gradloom.nn import functional as F
from gradloom.train import epochs, step_log


class TwoInputs(nn.Module):
    def __init__(self):
        self.inner = network()

    def forward(self, a, b):
        return self.inner(gl.concatenate([a, b], axis=1))


class Spy(nn.Module):
    """Notes the shape and the mode of each trace."""

    def __init__(self):
        self.inner, self.calls = network(), []

    def forward(self, x):
        self.calls.append((len(x), self.training))
        return self.inner(x)


# On every device. These share their shapes, and so their kernels.


def test_fit_takes_the_steps_of_a_plain_loop(device):
    x, y = problem(40)
    model = network()
    history = fit(model, (x, y), epochs=2, shuffle=False, metrics=["accuracy"])
    trained = weights(model)

    gl.use_device("reference")
    model = network()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        losses, hits = [], []
        for rows in slice(0, 16), slice(16, 32), slice(32, 40):
            losses.extend(row_losses(model, x[rows], y[rows]))
            hits.extend(model(x[rows]).numpy().argmax(1) == y[rows])
            optimizer.minimize(F.cross_entropy(model(x[rows]), y[rows]))
        assert history["loss"][epoch] == pytest.approx(np.mean(losses), rel=1e-5)
        assert history["accuracy"][epoch] == np.mean(hits)
    np.testing.assert_allclose(trained, weights(model), atol=1e-5)


def test_data_that_does_not_fit_on_the_device_gives_the_same_run(device, monkeypatch):
    def run():
        model = network()
        return fit(model, problem(32), epochs=3, metrics=["accuracy"]), weights(model)

    resident_history, resident_weights = run()
    leave_no_room(monkeypatch)
    uploaded_history, uploaded_weights = run()
    assert uploaded_history == resident_history
    np.testing.assert_array_equal(uploaded_weights, resident_weights)


def test_a_bad_label_is_reported_in_the_first_epoch(device):
    x, y = problem(32)
    y[20] = 5
    with pytest.raises(gl.GradloomError, match=r"(?s)(?=.*\b5\b)(?=.*\b3\b)"):
        fit(network(), (x, y), epochs=1_000_000, metrics=["accuracy"])
    assert np.isfinite(fit(network(), problem(32), metrics=["accuracy"])["loss"]).all()


def test_a_loss_that_is_not_finite_names_its_step(device):
    x, y = problem(32)
    x[20, 1] = np.inf
    model = nn.Linear(4, 3)
    with pytest.raises(gl.GradloomError, match=r"nan at step 2, in epoch 1.*infinite at \[20, 1"):
        fit(model, (x, y), epochs=1_000_000, shuffle=False)


# Results.


def test_training_learns_and_keeps_one_value_an_epoch():
    history = fit(
        network(), problem(300), 0.5, epochs=8, validation=problem(90, 1), metrics=["accuracy"]
    )
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert {len(values) for values in history.values()} == {8}
    assert history["val_accuracy"][-1] > 0.9


@pytest.mark.parametrize("batch_size", [1, 7, 50, 64])
def test_means_weigh_each_row_equally(batch_size):
    x, y = problem()
    model = network()

    def first_logit(output, target):
        return output[:, 0].mean()

    results = gl.evaluate(
        model,
        (x, y),
        loss=F.cross_entropy,
        metrics=["accuracy", first_logit],
        batch_size=batch_size,
    )
    assert results["loss"] == pytest.approx(row_losses(model, x, y).mean(), rel=1e-6)
    assert results["accuracy"] == (model(x).numpy().argmax(1) == y).mean()
    assert results["first_logit"] == pytest.approx(model(x).numpy()[:, 0].mean(), abs=1e-6)


def test_an_epoch_longer_than_the_log_loses_no_step_and_no_small_term():
    values = np.ones((2 * step_log.CAPACITY + 5, 1), np.float32)
    values[0] = 2.0**26  # float32 cannot add 1 to this
    results = gl.evaluate(lambda x: x, (values, None), loss=lambda x: x.mean(), batch_size=1)
    assert results["loss"] == values.astype(np.float64).mean()


def test_history_does_not_depend_on_when_the_device_is_read(monkeypatch):
    seldom = fit(network(), problem(300), batch_size=7)
    monkeypatch.setattr(epochs, "_SECONDS_BETWEEN_READS", 0)
    assert fit(network(), problem(300), batch_size=7) == seldom


def test_accuracy_leaves_padding_out_and_takes_one_hot_targets():
    logits = np.eye(3)[[[0, 1], [2, 0], [1, 1]]]
    padded = np.array([[0, -100], [2, 1], [1, -100]])
    assert gl.evaluate(lambda x: x, (logits, padded), metrics="accuracy", batch_size=2) == {
        "accuracy": 0.75
    }
    assert gl.evaluate(lambda x: x, (logits, logits), metrics=["accuracy"]) == {"accuracy": 1.0}


def test_each_epoch_is_a_new_permutation_that_the_seed_repeats():
    def orders():
        seen = nn.Buffer(np.zeros(36, np.int32))
        model = nn.Linear(1, 1)

        def loss(output, rows):
            seen.assign(gl.concatenate([seen[len(rows) :], rows]))
            return output.mean()

        gl.seed(3)
        fit(model, (np.ones((18, 1)), np.arange(18)), loss=loss, epochs=2, batch_size=5)
        return seen.numpy().reshape(2, 18).tolist()

    first, second = orders()
    assert sorted(first) == sorted(second) == list(range(18))
    assert first != second and first != sorted(first)
    assert orders() == [first, second]


@pytest.mark.parametrize("fits", [True, False])
def test_two_short_runs_make_one_long_run(fits, monkeypatch):
    long = fit(network(dropout=0.5), problem(), epochs=4)["loss"]
    if not fits:
        leave_no_room(monkeypatch)
    model = network(dropout=0.5)
    assert [loss for _ in range(2) for loss in fit(model, problem(), epochs=2)["loss"]] == long


@pytest.mark.parametrize(("steps", "epoch_count"), [(1, 1), (4, 1), (5, 2), (9, 3)])
def test_steps_may_end_inside_an_epoch(steps, epoch_count):
    model = nn.Linear(4, 1)
    model.bias.assign(0)
    history = fit(model, problem(), 1.0, loss=lambda *_: model.bias.sum(), steps=steps)
    assert model.bias.item() == -steps
    assert len(history["loss"]) == epoch_count


def test_dropout_and_text_windows_agree_on_both_paths(monkeypatch):
    tokens = np.random.default_rng(0).integers(5, size=200).astype(np.int32)

    def run():
        gl.seed(0)
        model = gl.models.GPT(5, 8, layers=1, heads=1, width=8, dropout=0.5)
        windows = TokenWindows(tokens, 8)
        return fit(model, windows, epochs=2, validation=windows, metrics=["accuracy"])

    resident = run()
    leave_no_room(monkeypatch)
    assert run() == resident


def test_the_eager_switch_gives_the_same_run(monkeypatch):
    compiled = fit(network(0.5), problem(), epochs=2)
    monkeypatch.setenv("GRADLOOM_EAGER", "1")
    assert fit(network(0.5), problem(), epochs=2) == compiled


# Forms of data.


def in_batches(x, y):
    return [(x[start : start + 16], y[start : start + 16]) for start in range(0, len(x), 16)]


@pytest.mark.parametrize("rows", [32, 50])  # 32 makes two batches, which is not a pair
@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: [x, y],
        lambda x, y: (x.astype(np.float64), y.astype(np.uint8)),
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (gl.tensor(x), gl.tensor(y)),
        lambda x, y: (gl.tensor(x), y),
        lambda x, y: (np.asfortranarray(x), y[::-1].copy()[::-1]),
        in_batches,
        lambda x, y: tuple(in_batches(x, y)),
        lambda x, y: iter(in_batches(x, y)),
        lambda x, y: [(a.tolist(), b.tolist()) for a, b in in_batches(x, y)],
    ],
)
def test_every_form_of_data_gives_the_same_run(form, rows):
    x, y = problem(rows)
    assert fit(network(), form(x, y), shuffle=False) == fit(network(), (x, y), shuffle=False)


def test_pytorch_tensors_and_loaders():
    torch = pytest.importorskip("torch")
    x, y = problem()
    expected = fit(network(), (x, y), epochs=2, shuffle=False)
    tensors = torch.tensor(x), torch.tensor(y)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*tensors), batch_size=16)
    halves = [((row[:1], row[1:]), label) for row, label in zip(*tensors, strict=True)]
    halves_loader = torch.utils.data.DataLoader(halves, batch_size=16)
    assert fit(network(), tensors, epochs=2, shuffle=False) == expected
    assert fit(network(), loader, epochs=2) == expected
    assert fit(TwoInputs(), halves_loader, epochs=2) == expected
    outputs = gl.predict(network(), x, batch_size=16)
    np.testing.assert_array_equal(gl.predict(network(), loader), outputs)
    np.testing.assert_array_equal(gl.predict(TwoInputs(), halves_loader), outputs)


def test_several_inputs():
    x, y = problem()
    halves = x[:, :1], x[:, 1:]
    assert fit(TwoInputs(), (halves, y)) == fit(network(), (x, y))
    for data in halves, (halves, None), (halves, y):
        np.testing.assert_array_equal(gl.predict(TwoInputs(), data), gl.predict(network(), x))


@pytest.mark.parametrize("loss", [lambda out: (out * out).mean(), lambda out, _: (out**2).mean()])
def test_a_loss_without_targets(loss):
    history = fit(network(), (problem()[0], None), loss=loss, epochs=5)
    assert history["loss"][-1] < history["loss"][0] / 2


def test_an_endless_stream_is_read_only_as_far_as_the_steps_go():
    drawn = []

    def stream():
        while True:
            drawn.append(None)
            yield problem(8)

    assert len(fit(network(), stream(), steps=7)["loss"]) == 1
    assert len(drawn) == 7


def test_a_memory_mapped_array_streams_through_without_being_loaded_whole(tmp_path):
    x, y = problem(8192)
    mapped = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (8192, 1024))
    mapped[:, :4] = x

    def run(inputs):
        inner = network()
        optimizer = optim.SGD(inner.parameters(), lr=0.1)
        return fit(lambda x: inner(x[:, :4]), (inputs, y), optimizer=optimizer, batch_size=256)

    tracemalloc.start()
    history = run(np.asarray(mapped)[:])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < mapped.nbytes / 4
    assert history == run(x)


@pytest.mark.parametrize("fits", [True, False])
def test_examples_are_augmented_in_training_alone(fits, monkeypatch):
    class Negated(Rows):
        def augment(self, inputs):
            return (-inputs[0],)

    if not fits:
        leave_no_room(monkeypatch)
    x, y = problem()
    augmented = fit(network(), Negated([x], y), validation=Negated([x], y))
    assert augmented == fit(network(), (-x, y), validation=(x, y))


@pytest.mark.parametrize("fits", [True, False])
def test_batch_norm_gets_no_batch_of_one_row(fits, monkeypatch):
    def model():
        return nn.Sequential(network(), nn.BatchNorm1d(3))

    if not fits:
        leave_no_room(monkeypatch)
    x, y = problem(33)
    batches = [(x[:16], y[:16]), (x[16:], y[16:])]
    assert fit(model(), (x, y), epochs=2, shuffle=False) == fit(model(), batches, epochs=2)


# Numbers that are not finite.


def test_nan_in_the_data_is_named_before_training():
    x, y = problem()
    spoiled, model = x.copy(), network()
    spoiled[37, 2] = np.nan
    for data, options, message in [
        ((spoiled, y), {}, r"The data has NaN in x, first at \[37, 2\]"),
        ((x, spoiled[:, 2]), {}, r"NaN in y, first at \[37\]"),
        ((gl.tensor(spoiled), y), {}, r"NaN in x, first at \[37, 2\]"),
        ((spoiled.astype(ml_dtypes.bfloat16), y), {}, r"NaN in x, first at \[37, 2\]"),
        ((gl.tensor(spoiled).astype("bfloat16"), y), {}, r"NaN in x, first at \[37, 2\]"),
        (((x, spoiled), y), {}, r"NaN in x\[1\]"),
        (in_batches(spoiled, y), {}, r"NaN in x of batch 2, first at \[5, 2\]"),
        (iter([(spoiled, y)]), {}, r"NaN in x, first at \[37, 2\]"),
        ((x, y), {"validation": (spoiled, y)}, "The validation data has NaN"),
    ]:
        with pytest.raises(gl.GradloomError, match=message):
            fit(model, data, **options)
    np.testing.assert_array_equal(weights(model), weights(network()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_loss_that_is_not_finite_names_its_likely_cause():
    x, _ = problem()
    for scale, lr, loss, cause in [
        (1, 10.0, F.mse_loss, "had grown.*learning rate below 10"),
        (1e5, 0.1, F.mse_loss, "unscaled data"),
        (1, 0.1, lambda output, _: gl.log(output).mean(), "step 1,.*logarithm"),
    ]:
        with pytest.raises(gl.GradloomError, match=cause):
            fit(nn.Linear(4, 4), (x * scale, x), lr, loss=loss, epochs=100)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_weights_that_the_last_step_spoils_are_an_error():
    with pytest.raises(gl.GradloomError, match="'weight' has become NaN or infinite by step 1"):
        fit(nn.Linear(4, 1), problem(), loss=lambda y, _: gl.sqrt(y - y).mean(), steps=1)


# Modes and costs.


def test_validation_runs_in_eval_mode_and_nothing_is_traced_twice():
    model = Spy().eval()
    fit(model, problem(50), epochs=3, validation=problem(20))
    assert model.calls == [(16, True), (2, True), (16, False), (4, False)]
    assert not any(module.training for module in model.modules())


def test_later_epochs_upload_only_the_order(monkeypatch):
    uploaded = []
    upload = type(current_device()).upload
    monkeypatch.setattr(
        type(current_device()),
        "upload",
        lambda self, array: uploaded.append(array.shape) or upload(self, array),
    )
    fit(network(), problem(50), epochs=4, validation=problem(20))
    assert [shape for shape in uploaded if shape[-1:] == (4,) and shape != (8, 4)] == [
        (50, 4),
        (20, 4),
    ]


def test_each_layer_gets_its_own_mode_back_even_after_an_error():
    x, y = problem()
    model = network(dropout=0.9)
    model[0].eval()
    modes = [module.training for module in model.modules()]
    np.testing.assert_allclose(gl.predict(model, x), network()(x).numpy(), atol=1e-6)
    assert gl.evaluate(model, (x, y), loss=F.cross_entropy) == gl.evaluate(
        network(), (x, y), loss=F.cross_entropy
    )
    with pytest.raises(gl.GradloomError):
        gl.predict(model, x[:, :3])
    assert [module.training for module in model.modules()] == modes


def test_a_layer_put_in_eval_mode_stays_there_during_fit():
    model = network(dropout=0.9)
    model[2].eval()
    assert fit(model, problem(), shuffle=False) == fit(network(), problem(), shuffle=False)


# Prediction.


@pytest.mark.parametrize("rows", [1, 2, 32, 50])
@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: x,
        lambda x, y: x.tolist(),
        lambda x, y: list(x),
        lambda x, y: gl.tensor(x),
        lambda x, y: (x, y),
        lambda x, y: (x, None),
        in_batches,
        lambda x, y: (inputs for inputs, _ in in_batches(x, y)),
    ],
)
def test_predict_keeps_the_rows_in_order(form, rows):
    x, y = problem(rows)
    outputs = gl.predict(network(), form(x, y), batch_size=16)
    assert isinstance(outputs, np.ndarray)
    np.testing.assert_allclose(outputs, network()(x).numpy(), atol=1e-6)


def test_predict_applies_stored_preprocessing_and_labels(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 2, 2), dtype=np.uint8)
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 3, bias=False))
    model[1].weight.assign(np.eye(3, 4))
    labels = np.array(["cat", "dog", "owl"])
    preprocessing = gl.data.ImagePreprocessing((2, 2, 1), labels.tolist())
    gl.save(model, tmp_path / "model.safetensors", preprocessing=preprocessing)
    loaded = gl.load(tmp_path / "model.safetensors")
    expected = labels[pixels.reshape(40, 4)[:, :3].argmax(1)]
    for images in pixels, pixels[..., None] / 255, pixels.reshape(40, 4):
        np.testing.assert_array_equal(gl.predict(loaded, images), expected)
    assert loaded(pixels[..., None] / 255).shape == (40, 3)


def test_predict_takes_text_for_a_model_with_a_tokenizer():
    model = nn.Embedding(3, 3)
    model.weight.assign(np.eye(3)[[1, 2, 0]])
    model.preprocessing = gl.data.CharacterTokenizer("abc")
    assert gl.predict(model, "abc").tolist() == [["b", "c", "a"]]
    assert gl.predict(model, ["aa", "cb"]).tolist() == [["b", "b"], ["a", "c"]]


# Mistakes.

X, Y = problem()


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (X, {}, r"Data is \(x, y\).*ndarray of shape \(50, 4\)"),
        ("data.csv", {}, "Data is"),
        ((X, Y, Y), {}, "A batch is"),
        ((X, Y[:49]), {}, r"\(50, 4\), \(49,\)"),
        ((X[:0], Y[:0]), {}, "no rows"),
        ([], {}, "no batches"),
        ((X, Y.astype(str)), {}, "Convert the values to numbers"),
        ((X, Y), {"validation": (X, Y[:3])}, r"\(3,\)"),
        ((X, Y), {"epochs": 0}, "epochs is a whole number"),
        ((X, Y), {"steps": 2.5}, "steps is a whole number"),
        ((X, Y), {"epochs": 1, "steps": 1}, "Leave one out"),
        ((X, Y), {"batch_size": -1}, "batch_size"),
        ((X, Y), {"metrics": ["acuracy"]}, "'accuracy'.*'acuracy'"),
        ((X, Y), {"metrics": ["accuracy", "accuracy"]}, "Two results"),
        ((X, Y), {"loss": "cross_entropy"}, "F.cross_entropy"),
        ((X, Y), {"loss": lambda output, target: output}, r"shape \(16, 3\)"),
        ((X, Y), {"precision": "f64"}, "f64"),
        ((X, None), {"metrics": ["accuracy"]}, "needs targets"),
        (iter([(X, Y)]), {"epochs": 2}, "used up"),
        ((X, Y), {"epochs": 2, "validation": iter([(X, Y)])}, "used up"),
    ],
)
def test_a_mistake_is_named_before_any_weight_moves(data, options, message):
    model = network()
    with pytest.raises(gl.GradloomError, match=message):
        fit(model, data, **options)
    np.testing.assert_array_equal(weights(model), weights(network()))


def test_other_mistakes():
    with pytest.raises(gl.GradloomError, match=r"optim\.AdamW"):
        gl.fit(network(), (X, Y), loss=F.cross_entropy, optimizer="adam")
    with pytest.raises(gl.GradloomError, match="nothing to measure"):
        gl.evaluate(network(), (X, Y))
    with pytest.raises(gl.GradloomError, match=r"(?s)(?=.*[Ll]abel)(?=.*\b2\b)"):
        gl.evaluate(nn.Linear(4, 1), (X, Y), metrics=["accuracy"])
    with pytest.raises(gl.GradloomError, match=r"gl\.load"):
        gl.predict("model.safetensors", X)
    with pytest.raises(gl.GradloomError, match="returns a tuple"):
        gl.predict(lambda x: (x, x), X)
    with pytest.raises(gl.GradloomError, match="no rows"):
        gl.predict(network(), X[:0])


# Progress.


def test_progress_is_plain_lines_on_standard_error(capsys):
    history = fit(network(), (X, Y), epochs=2, validation=(X, Y), progress=True)
    printed = capsys.readouterr()
    assert printed.out == "" and "\r" not in printed.err
    last = f"epoch 2/2  step 8/8  loss {history['loss'][1]:.4f}  val_loss "
    assert printed.err.splitlines()[-1].startswith(last)
    fit(network(), (X, Y), progress=False)
    assert capsys.readouterr().err == ""


def test_a_last_softmax_gives_the_probabilities_and_warns_under_cross_entropy():
    model = nn.Sequential(nn.Flatten(), nn.Sequential(nn.Linear(4, 2), nn.Softmax()))
    model.preprocessing = gl.data.ImagePreprocessing((2, 2, 1), ["cat", "dog"])
    x = np.eye(4).reshape(4, 2, 2, 1)
    np.testing.assert_allclose(gl.predict(model, x, details=True).probabilities, model(x).numpy())
    optimizer = optim.SGD(model.parameters())
    with pytest.warns(UserWarning, match="ends in Softmax, but cross_entropy takes logits"):
        gl.fit(model, (x, np.zeros(4, int)), loss=F.cross_entropy, optimizer=optimizer)
