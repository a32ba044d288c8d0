"""No default discards a checkpoint, the weights that a run started from, or a finished run."""

import json
import os
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from command_line import results, run, succeed, working_in
from PIL import Image
from sample_data import stripes, write_sums

import gradloom as gl
from gradloom import nn
from gradloom.data.arrays.scaling import ArrayPreprocessing
from gradloom.train.checkpoints import file as checkpoint_file
from gradloom.train.display.progress import Progress

# One step is an epoch. A later --model replaces this one.
TRAIN = "train t.csv --target y --validation 0.2 --batch-size 32 --model mlp"


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    with working_in(tmp_path):
        write_sums("t.csv")
        yield


def interrupted(line, after_epochs):
    end_epoch, epochs = Progress.end_epoch, []

    def end_epoch_and_signal(*arguments, **keywords):
        end_epoch(*arguments, **keywords)
        epochs.append(1)
        if len(epochs) == after_epochs:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "end_epoch", end_epoch_and_signal)
        assert run(line).code == 130


def steps_kept():
    return sorted(checkpoint_file.read(path)["step"] for path in Path().glob("m.*checkpoint*"))


def test_forgetting_resume_twice_loses_nothing_and_resume_takes_the_furthest():
    line = f"{TRAIN} --epochs 12 --out m"
    for epochs in 8, 1, 3:
        interrupted(line, epochs)
    assert steps_kept() == [2, 4, 9]
    assert "after step 9" in succeed(f"{line} --resume").err
    assert steps_kept() == [2, 4]
    succeed(f"{line} --force")
    assert steps_kept() == [2, 4]


def test_resume_takes_the_checkpoint_that_its_own_command_left():
    interrupted(f"{TRAIN} --epochs 12 --out m", 8)
    interrupted(f"{TRAIN} --epochs 12 --out m --seed 1", 1)
    told = succeed(f"{TRAIN} --epochs 12 --out m --seed 1 --resume").err
    assert "after step 2" in told and "m.earlier-checkpoint, at step 9" in told
    interrupted(f"{TRAIN} --epochs 12 --out m --lr 0.5", 1)
    assert "after step 9" in succeed(f"{TRAIN} --epochs 12 --out m --resume").err
    assert steps_kept() == [2]


def test_training_in_place_again_and_again_piles_up_no_checkpoints():
    succeed(f"{TRAIN} --epochs 2 --out m")
    for _ in range(3):
        assert "earlier run" not in succeed(f"{TRAIN} --epochs 2 --model m --out m").err
    assert sorted(os.listdir()) == ["m", "m.checkpoint", "t.csv"]


def weights(path):
    return {name: x.tolist() for name, x in gl.load(path).state_dict().items()}


@pytest.mark.parametrize(
    "data",
    [
        "t.csv --target y --epochs 30",
        "a.npz --epochs 30",
        "pictures --epochs 6 --model mlp",
        "t.txt --steps 10 --layers 1 --width 8 --context 8",
    ],
)
def test_the_starting_weights_compete_for_best(data):
    x = np.random.default_rng(0).normal(size=(40, 2))
    np.savez("a.npz", x=x, y=x.sum(1))
    Path("t.txt").write_text("".join(f"{n} green bottles\n" for n in range(20)))
    for number, (pixels, label) in enumerate(zip(*stripes(24), strict=True)):
        Path(f"pictures/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"pictures/{label}/{number}.png")
    good = results(f"train {data} --out m")
    before = Path("m").read_bytes()
    ruin = f"train {data.split()[0]} --model m --lr 10 --steps 3 --json"
    for out in "m", "other":
        result = succeed(f"{ruin} --out {out}")
        assert "training made them worse" in result.err
        assert json.loads(result.out)["val_loss"] == pytest.approx(good["val_loss"], rel=1e-4)
    assert Path("m").read_bytes() == before and weights("other") == weights("m")

    # The trained weights are not lost either, and having them takes no further step.
    result = succeed(f"{ruin} --out other --resume --keep-trained")
    assert "after step 3" in result.err and weights("other") != weights("m")
    assert json.loads(result.out)["val_loss"] > good["val_loss"]


def test_training_further_keeps_what_it_gains():
    first = results(f"{TRAIN} --epochs 1 --out m")
    further = results(f"{TRAIN} --epochs 30 --model m --out m")
    assert further["val_loss"] < first["val_loss"] / 2
    assert results("evaluate m t.csv")["loss"] == pytest.approx(further["val_loss"], rel=1e-4)


@pytest.mark.skipif(os.name != "posix", reason="It needs a limit on the size of files.")
@pytest.mark.parametrize("pace", ["", "--checkpoint-seconds 0"])
def test_a_run_is_saved_where_its_checkpoint_does_not_fit(pace):
    import resource

    succeed(f"{TRAIN} --epochs 4 --out whole")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("whole").stat().st_size + 100, limits[1]))
    try:
        result = run(f"{TRAIN} --epochs 4 --out m {pace}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.code == 0 and "Cannot write the checkpoint" in result.err
    assert Path("m").read_bytes() == Path("whole").read_bytes()


def test_a_run_whose_out_was_taken_meanwhile_is_kept(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "end_epoch", lambda *_, **__: Path("m").write_text("mine"))
        result = run(f"{TRAIN} --epochs 2 --out m")
    assert result.code == 2 and "--resume" in result.err and Path("m").read_text() == "mine"
    assert "after step 2" in succeed(f"{TRAIN} --epochs 2 --out m --resume --force").err


def test_predict_keeps_no_probability_that_it_does_not_write():
    rows, classes = 8000, 1000
    np.save("x.npy", np.ones((rows, 1), np.float32))
    scaling, labels = {"mean": [0.0], "std": [1.0]}, list(range(classes))
    gl.save(nn.Linear(1, classes), "m", ArrayPreprocessing([1], scaling, labels, None, None))
    tracemalloc.start()
    try:
        succeed("predict m x.npy --out p.csv")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * rows * classes / 3


def test_guessing_does_not_beat_an_accurate_but_overconfident_start():
    y = np.arange(200) % 2
    x = np.where(np.arange(200) % 10 < 2, 1 - y, y)[:, None] * 2.0 - 1  # It is right 80% of times.
    np.savez("a.npz", x_train=x, y_train=y, x_val=x, y_val=y)
    model = nn.Linear(1, 2, bias=False)
    model.weight.assign(np.float32([[-5], [5]]))  # Its loss is 2, and that of guessing is 0.69.
    gl.save(model, "m")

    def forget(self, loss):
        self.parameters()[0].assign(np.zeros((2, 1), np.float32))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gl.optim.AdamW, "minimize", forget)
        assert results("train a.npz --model m --steps 1")["val_accuracy"] == pytest.approx(0.8)
        trained = results("train a.npz --model m --steps 1 --keep-trained")
    assert trained["val_loss"] == pytest.approx(np.log(2))
