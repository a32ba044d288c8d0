"""Checkpoints: resuming bit for bit, whatever ended the run."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import training_script
from small_runs import fit, leave_no_room, network, on_reference, problem, weights  # noqa: F401

import gradloom as gl
from gradloom import nn, optim
from gradloom.callbacks import Callback, EarlyStopping, StopAt, SwitchOptimizer
from gradloom.data.examples import Rows, TokenWindows
from gradloom.nn import functional as F
from gradloom.train import epochs
from gradloom.train.checkpoints import file as checkpoint_file
from gradloom.train.checkpoints.keeper import Checkpoint

X, Y = DATA = problem()
FILES = Path(__file__).parents[1] / "files"
posix_only = pytest.mark.skipif(os.name != "posix", reason="It needs POSIX signals and limits.")


@pytest.fixture(autouse=True)
def read_after_every_step(monkeypatch):
    monkeypatch.setattr(epochs, "_SECONDS_BETWEEN_READS", 0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


class At(Callback):
    """Calls `action` after a step; by default it presses Ctrl-C."""

    def __init__(self, step=None, action=lambda run: signal.raise_signal(signal.SIGINT)):
        self.step, self.action = step, action

    def on_start(self, run):
        self.first_step = run.step

    def on_steps(self, run, steps):
        if run.step == self.step:
            self.action(run)


class Noise(nn.Module):
    """Draws in validation too."""

    def forward(self, x):
        return x + gl.random.uniform(size=x.shape) / 10


class Thaw(Callback):
    def on_epoch_end(self, run, results):
        run.model.requires_grad_(True)


def rich_run(data=DATA, callbacks=(), **options):
    """Everything that has a state. It gives all that the run leaves behind."""
    model = nn.Sequential(network(dropout=0.3), Noise(), nn.BatchNorm1d(3))
    model[0][0].requires_grad_(False)
    first = optim.SGD(model.parameters(), lr=optim.warmup_cosine(0.1, 9), momentum=0.9)
    second = optim.Adam(model.parameters(), lr=0.05, accumulation_steps=3)
    plateau = optim.lr_scheduler.ReduceLROnPlateau(second, patience=0)
    switch, stopping = SwitchOptimizer(second, after_epoch=1), EarlyStopping(patience=3)
    history = fit(
        model,
        data,
        optimizer=first,
        validation=(X[:32], (Y[:32] + 1) % 3),
        metrics=["f1"],
        callbacks=[switch, plateau, stopping, Thaw(), *callbacks],
        **{"epochs": 9} | options,
    )
    states = {name: value.tolist() for name, value in model.state_dict().items()}
    by_step = {name: values.tolist() for name, values in history.steps.items()}
    return dict(history), by_step, states, stopping.best_epoch, gl.random.uniform().item()


class Reshuffled:
    def __iter__(self):
        return Rows([X[:48]], Y[:48]).batches(12, shuffle=True)


@pytest.mark.parametrize("form", ["resident", "uploaded", "iterable"])
def test_a_run_that_is_interrupted_again_and_again_ends_as_one_that_is_not(form, path, monkeypatch):
    data = Reshuffled() if form == "iterable" else (X[:49], Y[:49])
    if form == "uploaded":
        leave_no_room(monkeypatch)
    expected = rich_run(data)
    steps, first_step = len(expected[1]["loss"]), 0
    assert 12 <= steps < 27 and len(set(expected[1]["lr"][4:])) > 1  # it stops early, and plateaus
    for step in 1, 3, 4, 6, 8, 11, steps:
        with pytest.raises(KeyboardInterrupt):
            rich_run(data, [interrupt := At(step)], checkpoint=path)
        assert interrupt.first_step == first_step
        first_step = step
    for _ in range(2):  # the second finds a run that has stopped early
        assert rich_run(data, [watcher := At()], checkpoint=path) == expected
        assert watcher.first_step == steps
    assert os.listdir(path.parent) == [path.name]


def test_resuming_on_the_device(device, path):
    def run(**options):
        model = network(dropout=0.5)
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        history = fit(model, problem(48), optimizer=optimizer, epochs=2, **options)
        return history, weights(model).tobytes()

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=path, callbacks=[At(2)])
    assert run(checkpoint=path) == run()


def test_an_interruption_during_validation(path):
    class Validation:
        def __init__(self, interrupts):
            self.interrupts = interrupts

        def __iter__(self):
            yield X[:16], Y[:16]
            if self.interrupts:
                signal.raise_signal(signal.SIGTERM)
            yield from [(X[16:32], Y[16:32])] * 2

    def run(interrupts, **options):
        model = nn.Sequential(network(), Noise())
        return fit(model, DATA, epochs=2, validation=Validation(interrupts), **options)

    with pytest.raises(SystemExit, match="143"):
        run(True, checkpoint=path)
    assert checkpoint_file.read(path)["step"] == 4
    assert run(False, checkpoint=path) == run(False)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_second_ctrl_c_does_not_wait(path):
    def press_twice(run):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(network(), DATA, checkpoint=path, callbacks=[At(1, press_twice)])
    finally:
        signal.signal(signal.SIGINT, usual)
    assert not path.exists()


@pytest.mark.filterwarnings("ignore:Resuming from")
def test_a_finished_run_can_be_made_longer(path):
    def run(steps, **options):
        gl.seed(0)
        model = gl.models.GPT(3, 4, layers=1, heads=1, width=4, dropout=0.5)
        history = fit(model, TokenWindows(Y, 4), batch_size=4, steps=steps, **options)
        return history, history.steps["loss"].tolist(), weights(model).tolist()

    run(2, checkpoint=path)
    with pytest.warns(UserWarning, match="length of the run was 2 steps and is now 3 steps"):
        run(3, checkpoint=path)  # to the end of an epoch
    assert run(7, checkpoint=path) == run(7)


@pytest.mark.filterwarnings("ignore:Resuming from")
def test_the_same_objects_go_on_although_the_run_has_changed_their_rate(path):
    def objects():
        model = network(0.5)
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        halving = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"model": model, "data": DATA, "optimizer": optimizer, "callbacks": [halving]}

    expected, same = fit(**objects(), epochs=4), objects()
    for count in 1, 2, 4:
        history = fit(**same, epochs=count, checkpoint=path)
    assert history == expected
    same["optimizer"].lr = 0.3
    with pytest.raises(gl.GradloomError, match=r"lr of the optimizer was 0\.1 and is now 0\.3"):
        fit(**same, epochs=4, checkpoint=path)


def test_a_stop_inside_an_epoch_is_a_pause_and_one_at_its_end_is_final(path, capsys):
    fit(network(), DATA, epochs=3, checkpoint=path, callbacks=[At(5, lambda run: run.stop())])
    options = {"epochs": 3, "checkpoint": path, "progress": True}
    history = fit(network(), DATA, callbacks=[StopAt(loss=9)], **options)
    assert history == fit(network(), DATA, epochs=2) == fit(network(), DATA, **options)
    assert f"Resuming from {path} after step 5." in capsys.readouterr().err
    afresh = fit(network(), DATA, 0.2, **options | {"checkpoint": Checkpoint(path, resume=False)})
    assert afresh == fit(network(), DATA, 0.2, epochs=3)
    assert "will replace the checkpoint" in capsys.readouterr().err


def test_a_difference_is_named_and_nothing_is_touched(path):
    def run(model, data=DATA, peak=0.1, momentum=0.5, flags=None, seed=1, **options):
        gl.seed(seed)
        optimizer = optim.SGD(model.parameters(), optim.warmup_cosine(peak, 4), momentum)
        checkpoint = Checkpoint(path, settings=flags or {"--target": "price"})
        fit(model, data, optimizer=optimizer, checkpoint=checkpoint, **options)

    run(network())
    saved, other = path.read_bytes(), X.copy()
    other[49, 3] += 1
    for model, options, message in [
        (network(), {"data": (other, Y)}, "checksum of the data was"),
        (network(), {"data": (X[:49], Y[:49])}, r"shape of the data was float32 \[50, 4\]"),
        (network(), {"validation": DATA}, "validation data was none"),
        (network(), {"batch_size": 8}, "batch size was 16 and is now 8"),
        (network(), {"shuffle": False}, "shuffle was True"),
        (network(), {"seed": 2}, "seed was 1 and is now 2"),
        (network(), {"peak": 0.2}, "learning-rate schedule"),
        (network(), {"momentum": 0.9}, "momentum of the optimizer was 0.5 and is now 0.9"),
        (network(), {"metrics": "f1"}, "list of results"),
        (network(), {"loss": F.nll_loss}, "loss was cross_entropy and is now nll_loss"),
        (network(), {"callbacks": EarlyStopping()}, "callbacks that keep a state"),
        (network(), {"flags": {"--ignore": "id"}}, "--ignore was None and is now id; --target"),
        (network(0.5), {}, "p of layer 2 of the model was 0.0 and is now 0.5"),
        (network().requires_grad_(False), {}, "frozen"),
        (nn.Linear(4, 3), {}, "model was Sequential and is now Linear"),
    ]:
        before = weights(model)
        with pytest.raises(gl.GradloomError, match=f"Cannot resume.*{message}"):
            run(model, **options)
        np.testing.assert_array_equal(weights(model), before)
    assert path.read_bytes() == saved


def test_checkpoints_come_by_time_and_the_steps_do_not_wait_for_the_disk(path, monkeypatch):
    write, saved_steps, may_write = checkpoint_file.write, [], threading.Event()

    def slow_write(path, snapshot):
        assert may_write.wait(600)
        saved_steps.append(snapshot.state()["step"])
        write(path, snapshot)

    monkeypatch.setattr(checkpoint_file, "write", slow_write)
    release = At(8, lambda run: may_write.set())
    fit(network(), DATA, epochs=2, checkpoint=Checkpoint(path, seconds=0), callbacks=[release])
    fit(network(), DATA, epochs=2, checkpoint=Checkpoint(path, seconds=1e6, resume=False))
    assert saved_steps == [1, 8, 8]


def test_fit_keeps_a_checkpoint_outside_the_main_thread(path):
    thread = threading.Thread(target=fit, args=(network(), DATA), kwargs={"checkpoint": path})
    thread.start()
    thread.join()
    assert checkpoint_file.read(path)["step"] == 4


# What goes wrong.


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Resuming from")
@pytest.mark.parametrize("seconds", [0, 60])
def test_a_run_that_diverges_leaves_the_last_good_checkpoint(seconds, path):
    def spoil(run):
        run.model[3].bias.assign(np.full(3, np.nan))

    fit(good := network(), DATA, steps=2, checkpoint=path)
    checkpoint, model = Checkpoint(path, seconds=seconds), network()
    with pytest.raises(gl.GradloomError, match=r"step [34]\b.*from step 2, is intact"):
        fit(model, DATA, steps=8, checkpoint=checkpoint, callbacks=[At(3, spoil)])
    checkpoint.load_weights(model)
    np.testing.assert_array_equal(weights(model), weights(good))


@posix_only
@pytest.mark.filterwarnings("ignore:Resuming from")
def test_a_full_disk_is_a_clear_error_that_leaves_the_earlier_checkpoint(path):
    import resource

    fit(network(), DATA, steps=2, checkpoint=path)
    saved, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # writes fail halfway
    try:
        with pytest.raises(gl.GradloomError, match=r"Cannot write the checkpoint.*has room"):
            fit(network(), DATA, steps=8, checkpoint=Checkpoint(path, seconds=0))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == saved and os.listdir(path.parent) == [path.name]
    assert fit(network(), DATA, steps=8, checkpoint=path) == fit(network(), DATA, steps=8)


def test_a_checkpoint_that_cannot_work_is_refused_before_the_first_step(path, tmp_path):
    class Unsavable(Callback):
        def state_dict(self):
            return {"log": sys.stderr}

    def variant(name, contents):
        (tmp_path / name).write_bytes(contents)
        return tmp_path / name

    def rewritten(name, **fields):
        fields = {"format_version": 1, "crc32": 0, "state": None} | fields
        metadata = {checkpoint_file.METADATA_KEY: json.dumps(fields)}
        return variant(name, safetensors.numpy.save({}, metadata))

    fit(network(), DATA, checkpoint=path)
    whole, model = path.read_bytes(), network()
    gl.save(model, tmp_path / "model")
    checkpoint_file.write(tmp_path / "hollow", checkpoint_file.take_snapshot({"step": 1}))
    for checkpoint, message in [
        (tmp_path / "missing" / "run", "Cannot write.*folder exists"),
        (tmp_path, "it is a folder"),
        (True, "a path or a gl.Checkpoint"),
        (tmp_path / "model", "is not a checkpoint"),
        (tmp_path / "hollow", "damaged"),
        (variant("empty", b""), "damaged"),
        (variant("truncated", whole[:-9]), "damaged"),
        (variant("flipped", whole[:-1] + bytes([whole[-1] ^ 1])), "checksum is wrong"),
        (variant("edited", whole.replace(b'\\"step\\", 4', b'\\"step\\", 3')), "checksum is wrong"),
        (rewritten("newer", format_version=2), "Upgrade"),
        (rewritten("odd", format_version="1"), "damaged"),
    ]:
        with pytest.raises(gl.GradloomError, match=message):
            fit(model, DATA, checkpoint=checkpoint)
    with pytest.raises(gl.GradloomError, match="Unsavable/log is a"):
        fit(model, DATA, checkpoint=tmp_path / "new", callbacks=[Unsavable()])
    np.testing.assert_array_equal(weights(model), weights(network()))


def test_a_state_comes_back_as_it_was(path):
    plain = {1: (None, True, -np.inf, 2**100), "1": {"tensor": "x", (2, "a"): []}}
    arrays = {1: np.arange(6).reshape(2, 3).T, "1": np.zeros((0, 2), bool), 2: np.array(0.1)}
    checkpoint_file.write(path, checkpoint_file.take_snapshot([plain, arrays]))
    plain_again, arrays_again = checkpoint_file.read(path)
    assert plain_again == plain
    for key, array in arrays.items():
        np.testing.assert_array_equal(arrays_again[key], array, strict=True)


def test_a_checkpoint_of_format_version_1_resumes(path, monkeypatch):
    """The file is of `rich_run` after step 8, and is never written again."""
    # The stored results are of accumulated batches that count the same, whatever their rows.
    monkeypatch.setattr("gradloom.optim.optimizer.weight_of", lambda _: None)
    # They also depend on how a batch's mean is rounded: the gradient of the bias before the batch
    # norm is only rounding noise, which Adam scales up. The mean was then summed without a shift.
    monkeypatch.setattr(
        "gradloom.nn.functional.norms.first_along", lambda x, _: gl.zeros_like(x[0])
    )
    shutil.copy(FILES / "checkpoint-v1.safetensors", path)
    data = json.loads((FILES / "checkpoint-v1.json").read_text())
    history, by_step, states, best_epoch, _ = rich_run(callbacks=[at := At()], checkpoint=path)
    assert (at.first_step, best_epoch) == (8, data["best_epoch"])
    for found, kept in (history, "history"), (by_step, "steps"), (states, "weights"):
        assert found.keys() == data[kept].keys()
        for name, values in found.items():
            np.testing.assert_allclose(values, data[kept][name], rtol=1e-5, atol=1e-6)


# Kills.


def kill_and_resume(folder, runs, steps):
    """The step from which each killed run went on, and how many were killed inside a save."""
    environment = os.environ | {"GRADLOOM_DEVICE": "cpu", "GRADLOOM_THREADS": "1"}
    options = {"rows": 48, "steps": steps, "best": True, "out": folder / "out"}

    def finish(**more):
        subprocess.run(training_script.command(options | more), env=environment, check=True)
        return training_script.result(folder / "out")

    expected, chance, first_steps, inside_saves = finish(), random.Random(0), [], 0
    for number in range(runs):
        kept = {"checkpoint": folder / f"{number}.checkpoint"}
        step = chance.randrange(2, steps)
        # Every fifth waits for a save to be half done. The others come wherever they come.
        cue = {"at": step, "does": "die_in_a_save"} if number % 5 == 0 else {}
        command = training_script.command(options | kept | cue | {"reports": True})
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            for line in process.stdout:
                if not cue and int(line) >= step:
                    time.sleep(chance.uniform(0, 0.005))
                    process.kill()
        assert process.returncode == -signal.SIGKILL
        inside_saves += any(folder.glob(".*.gradloom-*.partial"))
        found = finish(**kept)
        first_steps.append(found["first_step"])
        assert found | {"first_step": 0} == expected
        assert not any(folder.glob(".*.gradloom-*.partial"))
    return first_steps, inside_saves


@posix_only
def test_killed_runs_end_with_the_same_weights(tmp_path):
    first_steps, inside_saves = kill_and_resume(tmp_path, runs=2, steps=60)
    assert any(first_steps) and inside_saves


@posix_only
def test_a_killed_run_in_f16_ends_with_the_same_weights_and_loss_scale(tmp_path):
    environment = os.environ | {"GRADLOOM_DEVICE": "cpu", "GRADLOOM_THREADS": "1"}
    # The first batch overflows in each epoch, so every checkpoint has a scale that has fallen.
    options = {"f16": [7], "rows": 48, "batches": True, "steps": 24, "batch_norm": True}
    whole = options | {"out": tmp_path / "whole"}
    kept = options | {"out": tmp_path / "resumed", "checkpoint": tmp_path / "checkpoint"}
    command = training_script.command(whole, kept | {"at": 9, "does": "die_in_a_save"})
    assert subprocess.run(command, env=environment, check=False).returncode == -signal.SIGKILL
    subprocess.run(training_script.command(kept), env=environment, check=True)
    expected, found = (training_script.result(x["out"]) for x in (whole, kept))
    assert expected["updates"] == 16 and expected["loss_scale"] == 64 / 4**8
    assert 0 < found["first_step"] < 24
    assert found | {"first_step": 0} == expected


@posix_only
@pytest.mark.long
def test_fifty_killed_runs_end_with_the_same_weights(tmp_path):
    first_steps, inside_saves = kill_and_resume(tmp_path, runs=50, steps=150)
    print(f"{sum(map(bool, first_steps))} resumed, {inside_saves} killed in a save: {first_steps}")
    assert sum(map(bool, first_steps)) >= 40 and inside_saves >= 10
