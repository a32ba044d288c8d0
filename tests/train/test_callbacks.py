"""Callbacks, and the history by step."""

import copy
import pickle

import numpy as np
import pytest
from conftest import require
from small_runs import fit, network, on_reference, problem, weights  # noqa: F401

import gradloom as gl
from gradloom import nn, optim
from gradloom.callbacks import Callback, EarlyStopping, StepScheduler, StopAt, SwitchOptimizer
from gradloom.nn import functional as F
from gradloom.train import epochs

DATA = problem()


class Recorder(Callback):
    def __init__(self):
        self.events, self.losses, self.rates, self.weights = [], [], [], []

    def on_start(self, run):
        self.events.append(("start", run.total_steps, run.total_epochs))

    def on_steps(self, run, steps):
        assert steps.speed > 0
        self.losses.extend(steps.losses)
        self.rates.extend(steps.learning_rates)
        assert run.step == len(self.losses)

    def on_epoch_end(self, run, results):
        assert results == {name: values[-1] for name, values in run.history.items()}
        self.events.append(("epoch", run.epoch, run.step))
        self.weights.append(weights(run.model))

    def on_end(self, run):
        self.events.append(("end", type(run.error)))


def scripted(values, **options):
    """A run of one step an epoch, whose losses are `values` and whose bias counts the steps."""
    model = nn.Linear(1, 1)
    model.bias.assign(0)

    def loss(*_):
        bias = model.bias.sum()
        return gl.tensor(values)[bias.astype("int32")] - (bias - bias.detach())

    history = fit(model, (np.ones((1, 1)), None), 1.0, loss=loss, epochs=len(values), **options)
    return len(history["loss"]), model.bias.item()


def test_a_callback_sees_every_step_and_epoch_and_changes_nothing():
    recorder = Recorder()
    history = fit(network(0.5), DATA, epochs=2, validation=DATA, callbacks=[recorder])
    assert recorder.events == [
        ("start", 8, 2),
        ("epoch", 1, 4),
        ("epoch", 2, 8),
        ("end", type(None)),
    ]
    np.testing.assert_array_equal(np.float32(recorder.losses), history.steps["loss"])
    assert history == fit(network(0.5), DATA, epochs=2, validation=DATA)


def test_history_has_the_loss_and_the_rate_of_each_step():
    (x, y), model = DATA, network()
    history = fit(model, DATA, lambda step: 0.5 / (step + 1), shuffle=False, epochs=2)
    model, losses = network(), []
    optimizer = optim.SGD(model.parameters())
    for step in range(8):
        rows = slice(step % 4 * 16, step % 4 * 16 + 16)
        optimizer.lr = 0.5 / (step + 1)
        optimizer.minimize(loss := F.cross_entropy(model(x[rows]), y[rows]))
        losses.append(loss.item())
    for kept in history, copy.deepcopy(history), pickle.loads(pickle.dumps(history)):
        assert kept == history
        np.testing.assert_allclose(kept.steps["loss"], losses, rtol=1e-6)
        np.testing.assert_allclose(kept.steps["lr"], 0.5 / np.arange(1, 9), rtol=1e-6)


def test_a_callback_stops_the_run_inside_an_epoch(monkeypatch, capsys):
    class Impatient(Callback):
        def on_steps(self, run, steps):
            if run.step == 6:
                run.stop("Enough.")

    monkeypatch.setattr(epochs, "_SECONDS_BETWEEN_READS", 0)
    history = fit(network(), DATA, epochs=9, validation=DATA, callbacks=Impatient(), progress=True)
    assert history == fit(network(), DATA, steps=6, validation=DATA)
    assert capsys.readouterr().err.endswith("Enough.\n")


def test_every_callback_hears_of_an_error():
    class Failing(Callback):
        def on_epoch_end(self, run, results):
            raise KeyError("mine")

        def on_end(self, run):
            raise OSError("mine too")

    recorder = Recorder()
    with pytest.raises(OSError, match="mine too"):
        fit(network(), DATA, callbacks=[Failing(), recorder])
    assert recorder.events[-1] == ("end", KeyError)


@pytest.mark.parametrize(
    ("values", "options", "epochs_run", "best_epoch"),
    [
        ([5, 4, 3, 3, 4, 1], {}, 5, 3),
        ([5, 6, 4, 6, 3, 6], {}, 6, 5),  # it never stops, and still ends with the best
        ([5, 4.9, 4.8, 1], {"min_delta": 0.5}, 3, 3),
        ([5, 4.7, 4.4, 4.1, 4.0, 1], {"min_delta": 0.5}, 5, 5),  # small gains add up
        ([1, 2, 1, 1, 9], {"mode": "max"}, 4, 2),
    ],
)
def test_early_stopping(values, options, epochs_run, best_epoch):
    stopping = EarlyStopping(patience=2, **options)
    for _ in range(2):  # a second run starts afresh
        assert scripted(np.float32(values), callbacks=[stopping]) == (epochs_run, best_epoch)
        assert (stopping.best_epoch, stopping.best) == (
            best_epoch,
            np.float32(values[best_epoch - 1]),
        )
    stopping.restore_best = False
    assert scripted(np.float32(values), callbacks=[stopping]) == (epochs_run, epochs_run)


def test_early_stopping_restores_the_best_weights():
    require("cpu")  # whose steps overwrite the weights in place
    x, y = problem(32)
    model, recorder, stopping = network(), Recorder(), EarlyStopping(patience=2)
    history = fit(
        model,
        (x, y),
        epochs=50,
        validation=(x, (y + 1) % 3),  # which gets worse as the model learns
        metrics=["accuracy"],
        callbacks=[stopping, recorder],
    )
    best = int(np.argmin(history["val_loss"]))
    assert len(history["loss"]) == best + 3 < 50
    np.testing.assert_array_equal(weights(model), recorder.weights[best])
    assert not np.array_equal(weights(model), recorder.weights[-1])


def test_stopping_at_a_target():
    assert scripted(np.float32([3, 2, 1, 0]), callbacks=[StopAt(loss=2)]) == (2, 2)
    options = {"epochs": 50, "validation": DATA, "metrics": ["accuracy"]}
    history = fit(network(), DATA, 0.5, callbacks=[StopAt(val_accuracy=0.9)], **options)
    assert max(history["val_accuracy"][:-1]) < 0.9 <= history["val_accuracy"][-1]


def test_switching_the_optimizer_is_like_a_second_run():
    switched, model = network(), network()
    adam = optim.Adam(switched.parameters(), lr=0.01)
    halving = optim.lr_scheduler.ExponentialLR(adam, 0.5)
    gl.seed(2)
    history = fit(
        switched, DATA, epochs=4, callbacks=[SwitchOptimizer(adam, after_epoch=2), halving]
    )
    np.testing.assert_allclose(history.steps["lr"][::4], [0.1, 0.1, 0.01, 0.005], rtol=1e-6)
    gl.seed(2)
    fit(model, DATA, epochs=2)
    adam = optim.Adam(model.parameters(), lr=0.01)
    for adam.lr in 0.01, 0.005:
        fit(model, DATA, optimizer=adam)
    np.testing.assert_array_equal(weights(switched), weights(model))


def test_a_plateau_lowers_the_rate_as_pytorch_does():
    torch = pytest.importorskip("torch")
    x, y = DATA
    model = network()
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    options = {"optimizer": optimizer, "validation": (x, (y + 1) % 3), "epochs": 8}
    history = fit(model, DATA, callbacks=[plateau], **options)
    theirs = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    rule, rates = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, factor=0.5, patience=1), []
    for value in history["val_loss"]:
        rates.append(theirs.param_groups[0]["lr"])
        rule.step(value)
    assert history.steps["lr"][::4].tolist() == rates and rates[-1] < 0.5


def test_a_mistake_in_a_callback_is_named_before_any_weight_moves():
    def own(output, target):
        return output.mean()

    model = network()
    plateau = optim.lr_scheduler.ReduceLROnPlateau(optim.SGD(model.parameters()))
    for make, message in [
        (lambda: EarlyStopping, "callbacks is a list"),
        (lambda: EarlyStopping("val_loss"), "measures loss, accuracy, own"),
        (lambda: EarlyStopping("own"), "mode='max'"),
        (lambda: EarlyStopping(mode="best"), "'best'"),
        (lambda: EarlyStopping(patience=-1), "patience"),
        (lambda: EarlyStopping(min_delta=-1), "min_delta"),
        (StopAt, r"StopAt\(loss"),
        (lambda: StopAt(acuracy=1), "'acuracy'"),
        (lambda: SwitchOptimizer("adam", after_epoch=1), "optim.AdamW"),
        (lambda: StepScheduler(plateau, "accuracy"), "mode='max'"),
    ]:
        with pytest.raises(gl.GradloomError, match=message):
            fit(model, DATA, metrics=["accuracy", own], callbacks=[make()])
    np.testing.assert_array_equal(weights(model), weights(network()))
