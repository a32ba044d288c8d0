"""`gradloom train` when it is stopped, watched, or spread over processes."""

import json
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from command_line import assert_refused, python, results, run, start, succeed, working_in
from PIL import Image
from sample_data import stripes

import gradloom as gl
from gradloom.train.display.progress import Progress

TRAIN = "train t.csv --target y --validation 0.2 --epochs 6 --batch-size 16"  # 24 steps
train_module = sys.modules["gradloom.cli.train"]


class Killed(BaseException):
    """Stands for SIGKILL: nothing of ours catches it."""


def kill(*_, **__):
    raise Killed


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    with working_in(tmp_path):
        x = np.random.default_rng(0).normal(size=(80, 2))
        table = np.column_stack([x, x[:, 0] * x[:, 1]])
        np.savetxt("t.csv", table, "%.4f", ",", header="a,b,y", comments="")
        yield


def interrupted(line, number=signal.SIGINT):
    """The signal comes at the end of the second epoch."""
    end_epoch, epochs = Progress.end_epoch, []

    def end_epoch_and_signal(*arguments, **keywords):
        end_epoch(*arguments, **keywords)
        epochs.append(1)
        if len(epochs) == 2:
            signal.raise_signal(number)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Progress, "end_epoch", end_epoch_and_signal)
        return run(line)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_and_resuming_gives_the_same_bytes(number, code):
    expected = results(f"{TRAIN} --out whole")
    stopped = interrupted(f"{TRAIN} --out m", number)
    assert (stopped.code, stopped.out) == (code, "") and "--resume" in stopped.err
    assert files() == ["m.checkpoint", "t.csv", "whole"]
    resumed = succeed(f"{TRAIN} --out m --resume --json")
    assert "epoch 1/6" not in resumed.err and "epoch 6/6" in resumed.err
    assert json.loads(resumed.out) | {"seconds": 0} == expected | {"seconds": 0}
    assert Path("m").read_bytes() == Path("whole").read_bytes()
    assert files() == ["m", "t.csv", "whole"]


@pytest.mark.parametrize(
    "line",
    [
        "train pictures --epochs 4 --batch-size 8",
        "train t.txt --epochs 4 --layers 1 --width 8 --context 8 --dropout 0.1 --tokenizer bpe",
    ],
)
def test_flipped_pictures_and_text_resume_to_the_same_bytes(line):
    Path("t.txt").write_text("".join(f"{n} green bottles\n" for n in range(40)))
    for number, (pixels, label) in enumerate(zip(*stripes(18), strict=True)):
        Path(f"pictures/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"pictures/{label}/{number}.png")
    succeed(f"{line} --out whole")
    assert interrupted(f"{line} --out m").code == 130
    assert "Resuming from" in succeed(f"{line} --out m --resume").err
    assert Path("m").read_bytes() == Path("whole").read_bytes()


def test_a_text_run_of_the_first_release_goes_on_with_its_own_model_and_optimizer():
    line = "train t.txt --epochs 4 --layers 1 --width 8 --heads 2 --context 8"
    Path("t.txt").write_text("".join(f"{n} green bottles\n" for n in range(20)))
    with pytest.MonkeyPatch.context() as patch:
        # The settings of that release's checkpoints do not name a recipe.
        patch.setattr("gradloom.cli.kinds.text.resumed_settings", lambda flags: {})
        succeed(f"{line} --out whole")
        assert interrupted(f"{line} --out m").code == 130
    assert "Resuming from" in succeed(f"{line} --out m --resume").err
    assert Path("m").read_bytes() == Path("whole").read_bytes()
    assert type(gl.load("m")) is gl.models.GPT


@pytest.mark.parametrize("moment", ["save", "print_results"])
def test_a_run_killed_while_or_after_its_model_is_saved_takes_no_more_steps(moment):
    expected = results(f"{TRAIN} --out whole")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(train_module, moment, kill)
        run(f"{TRAIN} --out m")
    resumed = succeed(f"{TRAIN} --out m --resume --json")
    assert "after step 24" in resumed.err
    assert json.loads(resumed.out) | {"seconds": 0} == expected | {"seconds": 0}
    assert Path("m").read_bytes() == Path("whole").read_bytes()


def test_resuming_never_trains_a_model_in_place_twice():
    assert "starts afresh" in succeed(f"{TRAIN} --out m --resume").err
    succeed(f"{TRAIN} --model m --out m")
    once = Path("m").read_bytes()
    succeed(f"{TRAIN} --model m --out m --resume")
    assert Path("m").read_bytes() == once


def test_what_has_changed_is_named():
    interrupted(f"{TRAIN} --out m")
    before = Path("m.checkpoint").read_bytes()
    for change, name in ("--lr 0.5", "--lr"), ("--ignore a", "--ignore"), ("--seed 1", "seed"):
        result = run(f"{TRAIN} --out m --resume {change}")
        assert result.code == 2 and name in result.err.splitlines()[-1]
    Path("t.csv").write_text(Path("t.csv").read_text().replace("7", "8"))
    result = run(f"{TRAIN} --out m --resume")
    assert result.code == 2 and "data" in result.err.splitlines()[-1]
    assert Path("m.checkpoint").read_bytes() == before


def test_forgetting_resume_loses_nothing():
    interrupted(f"{TRAIN} --out m")
    before = Path("m.checkpoint").read_bytes()
    assert "An earlier run left" in interrupted(f"{TRAIN} --out m --seed 1").err
    assert Path("m.earlier-checkpoint").read_bytes() == before
    succeed(f"{TRAIN} --out m --seed 1 --resume")
    assert files() == ["m", "m.earlier-checkpoint", "t.csv"]


def test_a_checkpoint_that_cannot_be_written_is_found_before_training():
    Path("m.checkpoint").mkdir()
    assert_refused(f"{TRAIN} --out m", "m.checkpoint is a folder", Path())


def test_watching_and_reporting_change_no_weight():
    succeed(f"{TRAIN} --out plain")
    told = succeed(f"{TRAIN} --out m --watch --report report.html").err
    assert "http://127.0.0.1:" in told
    assert "t.csv" in Path("report.html").read_text("utf-8")
    assert Path("m").read_bytes() == Path("plain").read_bytes()


def test_under_mpiexec_only_the_first_process_prints_and_saves():
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        pytest.skip("There is no mpiexec.")
    alone = results(f"{TRAIN} --out alone")
    line = f"-m gradloom {TRAIN} --out m --json".split()
    together = python(*line, launcher=[mpiexec, "-n", "2"])
    assert together.code == 0, together.err
    assert json.loads(together.out)["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-3)
    assert together.err.count("Training an ensemble") == together.err.count("Saved the model") == 1
    assert files() == ["alone", "m", "t.csv"]
    assert gl.load("m").preprocessing.split == gl.load("alone").preprocessing.split

    # Only the first process checks the path, and the other must not wait for it for ever.
    failed = python(*line, "--report", "absent/r.html", launcher=[mpiexec, "-n", "2"])
    assert failed.code != 0 and "Cannot write --report" in failed.err


@pytest.mark.long
def test_real_runs_that_are_killed_at_any_moment_end_with_the_same_bytes():
    line = "-m gradloom train t.csv --target y --epochs 150 --device cpu --checkpoint-seconds 0"

    def after_first_checkpoint(name):
        process = start(*line.split(), "--out", name)
        while not Path(f"{name}.checkpoint").exists() and process.poll() is None:
            time.sleep(0.005)
        return process

    whole = after_first_checkpoint("whole")
    began = time.monotonic()
    whole.communicate()
    seconds = time.monotonic() - began
    resumed = 0
    for number, share in enumerate(np.linspace(0, 1, 12)):
        process = after_first_checkpoint(f"m{number}")
        time.sleep(share * seconds)
        process.kill()
        process.communicate()
        result = python(*line.split(), "--out", f"m{number}", "--resume")
        assert result.code == 0, result.err
        assert Path(f"m{number}").read_bytes() == Path("whole").read_bytes()
        resumed += "Resuming from" in result.err
    assert resumed  # the others had finished, and started afresh
