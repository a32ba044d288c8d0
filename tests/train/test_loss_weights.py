"""Loss, metrics and update are those of the whole data, however its rows are divided."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import loss_cases
import numpy as np
import pytest
from loss_cases import ROWS, SGD, SPELLINGS, UPDATES, Case
from small_runs import fit, leave_no_room, network, on_reference, problem, weights  # noqa: F401
from test_distributed import MPIEXEC, needs_mpi
from torch_oracle import torch

import gradloom as gl
from gradloom import nn, optim
from gradloom.callbacks import Callback, EarlyStopping, StopAt, SwitchOptimizer
from gradloom.nn import functional as F
from gradloom.train import epochs

X, Y = DATA = problem(48)


@functools.cache
def by_pytorch(seed):
    """The history and the weights of updates on all rows at once, in float64."""
    case = Case(seed)
    x, y = torch.tensor(case.x).double().flatten(0, 1), torch.tensor(case.y).flatten()
    weight = torch.tensor(case.start).double().requires_grad_()
    loss = case.loss(torch.nn.functional, lambda values: torch.tensor(values).double())
    optimizer, losses, accuracies = torch.optim.SGD([weight], **SGD), [], []
    for update in range(UPDATES + 1):
        optimizer.zero_grad()
        value = loss(x @ weight.T, y)
        losses.append(value.item())
        is_right = (x @ weight.T).argmax(1) == y
        accuracies.append(is_right[y != case.ignore_index].double().mean().item())
        if update < UPDATES:
            value.backward()
            optimizer.step()
    return {
        "loss": losses[:-1],
        "accuracy": accuracies[:-1],
        "val_loss": losses[1:],
        "val_accuracy": accuracies[1:],
        "weight": weight.tolist(),
    }


def assert_as_pytorch(results, seed):
    for name, values in results.items():
        np.testing.assert_allclose(values, by_pytorch(seed)[name], 2e-5, 2e-5, err_msg=name)


@pytest.mark.parametrize("seed", range(20))
def test_results_do_not_depend_on_how_rows_are_divided(seed):
    case = Case(seed)
    batches, size = case.random_batches(), int(case.random.integers(1, ROWS))
    assert_as_pytorch(case.fit(batches, len(batches)), seed)
    assert_as_pytorch(case.fit((case.x, case.y), math.ceil(ROWS / size), batch_size=size), seed)
    results = gl.evaluate(case.model(), batches, loss=case.loss(), metrics=["accuracy"])
    expected = {name: by_pytorch(seed)[name][0] for name in ("loss", "accuracy")}
    assert results == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("seed", [1, 4], ids=["mean", "sum"])
def test_divided_rows_on_the_device(device, seed):
    case = Case(seed)
    assert_as_pytorch(case.fit(case.batches([6, 12]), 3), seed)
    assert_as_pytorch(case.fit([(case.x[4:10], case.y[4:10]), *case.batches([])], 1), seed)


@needs_mpi
def test_results_do_not_depend_on_the_processes(tmp_path):
    """Of three processes, the second has mostly no label."""
    command = [MPIEXEC, "-n", "3", sys.executable, loss_cases.__file__, tmp_path / "out"]
    environment = os.environ | {"GRADLOOM_DEVICE": "reference"}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert finished.returncode == 0, finished.stderr
    for rank in range(3):
        by_seed = json.loads((tmp_path / f"out.{rank}.json").read_text())
        assert len(by_seed) == len(SPELLINGS)
        for seed, runs in enumerate(by_seed):
            for results in runs:
                assert_as_pytorch(results, seed)


@pytest.mark.parametrize("prepare", [lambda step: step, gl.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("by_gradients", [False, True], ids=["minimize", "step"])
@pytest.mark.parametrize("seed", range(len(SPELLINGS)))
def test_accumulation_in_a_loop_of_ones_own(seed, by_gradients, prepare):
    case = Case(seed)
    model, batches = case.model(), case.random_batches()
    optimizer = optim.SGD(model.parameters(), **SGD, accumulation_steps=len(batches))

    @prepare
    def step(x, y):
        loss = case.loss()(model(x), y)
        if by_gradients:
            optimizer.step(optim.clip_grad_value(gl.grad(loss, model.parameters()), 1e9))
        else:
            optimizer.minimize(loss)

    for batch in batches * UPDATES:
        step(*batch)
    assert_as_pytorch({"weight": model.weight.numpy()}, seed)


@pytest.mark.parametrize("batch_size", [7, 128, 1000])
def test_class_weights_on_sorted_rows(batch_size):
    logits, labels = np.tile([[3.3, 0]], (1000, 1)), np.repeat([0, 1], [950, 50])
    expected = np.logaddexp(0, -3.3) / 2 + np.logaddexp(0, 3.3) / 2
    loss = nn.CrossEntropyLoss([1, 19])
    options = {"loss": loss, "metrics": [loss], "batch_size": batch_size}
    results = gl.evaluate(lambda x: x, (logits, labels), **options)
    assert results == pytest.approx({"loss": expected, "CrossEntropyLoss": expected}, rel=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    "name", ["MSELoss", "L1Loss", "HuberLoss", "BCELoss", "BCEWithLogitsLoss", "CrossEntropyLoss"]
)
def test_losses_of_numbers_count_the_elements_of_batches_of_unlike_length(name, reduction):
    random = np.random.default_rng(0)
    batches = [tuple(random.random((2, rows, time, 3))) for rows, time in [(2, 9), (5, 1)]]
    whole = [torch.tensor(np.vstack([x[at].reshape(-1, 3) for x in batches])) for at in (0, 1)]
    expected = getattr(torch.nn, name)(reduction=reduction)(*whole).item()
    results = gl.evaluate(lambda x: x, batches, loss=getattr(nn, name)(reduction=reduction))
    assert results["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y, reduction="sum") / len(y),
        lambda x, y: F.cross_entropy(x, y, reduction="none").mean(),
    ],
    ids=["batchmean", "own"],
)
def test_a_loss_of_ones_own_is_weighted_by_rows(loss):
    whole, parts = network(), network()
    expected = fit(whole, DATA, batch_size=48)
    optimizer = optim.SGD(parts.parameters(), lr=0.1, accumulation_steps=2)
    history = fit(parts, DATA, loss=loss, optimizer=optimizer, batch_size=45)
    assert history["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    np.testing.assert_allclose(weights(parts), weights(whole), atol=1e-6)


# Batches without labels.


@pytest.mark.parametrize("form", ["resident", "uploaded", "batches", "tensors"])
@pytest.mark.parametrize("ignored", [-100, 3])
@pytest.mark.parametrize("accumulation_steps", [1, 2])
def test_batches_without_labels_move_nothing(form, ignored, accumulation_steps, monkeypatch):
    """Not by momentum, weight decay or a schedule either, and not as a run's first batches."""

    def run(x, y):
        data, model = (x, y), network()
        if form in ("batches", "tensors"):
            convert = gl.tensor if form == "tensors" else np.asarray
            data = [(x[at : at + 8], convert(y[at : at + 8])) for at in range(0, len(x), 8)]
        optimizer = optim.AdamW(
            model.parameters(), optim.warmup_cosine(0.1, 9), accumulation_steps=accumulation_steps
        )
        history = fit(
            model,
            data,
            loss=lambda x, y: F.cross_entropy(x, y, ignore_index=ignored),
            optimizer=optimizer,
            validation=data,
            metrics=["f1"],
            batch_size=8,
            shuffle=False,
        )
        assert np.isfinite(history.steps["loss"]).all()
        return history, weights(model).tolist()

    if form == "uploaded":
        leave_no_room(monkeypatch)
    places = [0] * 16 + [32] * 16
    assert run(np.insert(X, places, 1, axis=0), np.insert(Y, places, ignored)) == run(X, Y)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: F.cross_entropy(x, y, gl.tensor([1, 0, 2])),
        lambda x, y: F.nll_loss(x, y, [1, 0, 2], reduction="sum"),
        nn.CrossEntropyLoss([1, 0, 2]),
    ],
)
def test_a_batch_whose_classes_have_the_weight_zero_moves_nothing(loss):
    def run(*batches):
        model = network()
        fit(model, list(batches), loss=loss, optimizer=optim.AdamW(model.parameters()))
        return weights(model).tolist()

    weightless = (X, np.ones_like(Y))
    assert run(weightless, DATA, weightless, DATA) == run(DATA, DATA)


def test_a_batch_without_labels_does_not_spoil_a_loss_with_more_terms():
    def loss(logits, labels):
        return F.cross_entropy(logits, labels) + 0.01 * (logits**2).mean()

    batches, model = [DATA, (X, np.full(48, -100))], network()
    history = fit(model, batches, loss=loss, validation=batches)
    assert np.isfinite([*history["loss"], *history["val_loss"], *weights(model)]).all()


@pytest.mark.parametrize("options", [{"ignore_index": 1}, {"weight": [1, 0, 1]}])
def test_by_itself_a_mean_over_no_labels_is_nan_with_a_gradient_of_zero(device, options):
    logits = gl.tensor(X[:4, :3])
    loss = F.cross_entropy(logits, [1] * 4, **options)
    assert repr(loss) == "Tensor(nan, dtype=float32)"
    assert not gl.grad(loss, [logits])[0].numpy().any()


def test_data_without_any_label_gets_a_warning():
    with pytest.warns(UserWarning, match="every label .* is ignored"):
        results = gl.evaluate(network(), (X, np.full(48, -100)), loss=F.cross_entropy)
    assert math.isnan(results["loss"])


# Gradients that are left over.


def accumulating(model, steps=8):
    return optim.SGD(model.parameters(), lr=0.1, momentum=0.5, accumulation_steps=steps)


def test_fit_applies_what_is_left_over_before_its_last_validation(device):
    whole, parts = network(), network()
    expected = fit(whole, DATA, batch_size=48, validation=DATA)
    history = fit(parts, DATA, optimizer=accumulating(parts), batch_size=8, validation=DATA)
    np.testing.assert_allclose(weights(parts), weights(whole), atol=1e-6)
    assert history["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-5)


class Pause(Callback):
    def on_steps(self, run, steps):
        if run.step == 6:
            run.stop()


@pytest.mark.parametrize("ending", ["target", "pause", "switch"])
def test_what_is_left_over_is_applied_however_an_optimizers_turn_ends(ending, monkeypatch):
    monkeypatch.setattr(epochs, "_SECONDS_BETWEEN_READS", 0)
    whole, parts = network(), network()
    still = SwitchOptimizer(optim.SGD(parts.parameters(), lr=0), after_epoch=1)
    callback = {"target": StopAt(loss=9), "pause": Pause(), "switch": still}[ending]
    fit(whole, DATA, batch_size=48)
    fit(parts, DATA, optimizer=accumulating(parts), batch_size=8, epochs=2, callbacks=[callback])
    np.testing.assert_allclose(weights(parts), weights(whole), atol=1e-6)


def test_early_stopping_still_ends_with_the_weights_that_it_measured():
    model, stopping, opposite = network(), EarlyStopping(patience=1), (X, (Y + 1) % 3)
    options = {"batch_size": 8, "epochs": 9, "validation": opposite, "callbacks": [stopping]}
    history = fit(model, DATA, optimizer=accumulating(model, 5), **options)
    assert len(history["loss"]) * 6 % 5 and len(history["loss"]) < 9
    assert gl.evaluate(model, opposite, loss=F.cross_entropy)["loss"] == pytest.approx(
        stopping.best
    )


def test_finishing_an_accumulation_by_hand():
    weight = nn.Parameter(0.0)
    optimizer = optim.SGD([weight], lr=1, momentum=0.5, accumulation_steps=4)
    for gradient in 1.0, 5.0:
        optimizer.step([gradient])
    for _ in range(2):  # the second finds nothing
        optimizer.finish_accumulation()
        assert (weight.item(), optimizer.state_dict()["steps"]) == (-3, 1)


# Checkpoints.

PADDED = np.where(np.arange(48) % 7 < 3, -100, Y)


def checkpointed_run(labels=PADDED, **options):
    model = network()
    history = fit(model, (X, labels), optimizer=accumulating(model, 4), batch_size=8, **options)
    return history, weights(model).tolist()


@pytest.mark.filterwarnings("ignore:Resuming from")
def test_a_run_that_ended_inside_an_accumulation_resumes_bit_for_bit(tmp_path):
    for steps in 3, 3, 6, 9, 9, 12:
        resumed = checkpointed_run(steps=steps, checkpoint=tmp_path / "run")
        assert resumed == checkpointed_run(steps=steps)


def test_a_run_that_stopped_inside_an_accumulation_ends_the_same_again(tmp_path):
    options = {"epochs": 5, "callbacks": [StopAt(loss=9)]}
    first, second = (checkpointed_run(**options, checkpoint=tmp_path / "run") for _ in range(2))
    assert first == second == checkpointed_run(**options)


@pytest.mark.filterwarnings("ignore:Resuming from")
def test_a_first_layout_checkpoint_from_inside_an_accumulation_resumes(tmp_path):
    """It is of this run after two steps, and weighs batches by rows and not by their 24 values."""

    def run(**options):
        model, data = network(), (X, np.eye(3, dtype=np.float32)[Y])
        options |= {"loss": F.mse_loss, "metrics": [F.l1_loss], "batch_size": 8}
        history = fit(model, data, optimizer=accumulating(model, 4), **options)
        return [*history["loss"], *history["l1_loss"], *weights(model)]

    stored = Path(__file__).parents[1] / "files" / "checkpoint-v1-accumulating.safetensors"
    path = shutil.copy(stored, tmp_path / "run")
    assert run(steps=6, checkpoint=path) == pytest.approx(run(steps=6), abs=1e-6)
