"""What a new user does, in real processes on `cpu`. New installs and other systems run these."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.long

FILES = Path(__file__).parents[1] / "files"
# The process dies in its third epoch, with no chance to clear up, as in a power cut.
DYING = """
import itertools, os
from gradloom.cli import main
from gradloom.train.display.progress import Progress

epochs = itertools.count(1)
Progress.end_epoch = lambda *_, **__: next(epochs) == 3 and os._exit(9)
main()
"""
RUN_WITHOUT_PYTORCH = """
import json, sys
sys.modules["torch"] = None
import numpy as np
import gradloom as gl

print(gl.predict(gl.load(sys.argv[1]), np.float32(json.loads(sys.argv[2]))).tolist())
"""


def python(*arguments, code=0):
    environment = os.environ | {"GRADLOOM_DEVICE": "cpu"}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True)
    out, err = done.stdout.decode(), done.stderr.decode(errors="replace")
    assert done.returncode == code, err
    return out, err


def gradloom(line):
    return python("-m", "gradloom", *line.split())


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """No single Windows code page has all the letters of these names."""
    (folder := tmp_path / "Zoë's 資料").mkdir()
    monkeypatch.chdir(folder)
    rows = [f"{n}.5,{'petit é' if n < 50 else '大'}" for n in range(100)]
    Path("größe.csv").write_text("\n".join(["metres,size", *rows, ""]), "utf-8")


def test_the_demo_learns_and_writes():
    sample, told = gradloom("demo --steps 12")
    assert sample.startswith("The ") and len(sample) == 404
    # Guessing among its hundred characters has a loss of 4.6, and a space is the commonest.
    assert 0 < float(told.rpartition("loss ")[2].split()[0]) < 4
    assert sample.count(" ") > 20


def test_a_table_is_learnt_and_predicted():
    gradloom("train größe.csv --target size --out модель")
    out, _ = gradloom("predict модель größe.csv")
    answers = [row["prediction"] for row in csv.DictReader(io.StringIO(out))]
    assert (set(answers[:40]), set(answers[60:]), len(answers)) == ({"petit é"}, {"大"}, 100)
    assert "\r" not in out


def test_a_killed_run_resumes_from_its_checkpoint_to_the_same_bytes():
    line = "train größe.csv --target size --validation 0.2 --epochs 6 --batch-size 16"
    gradloom(f"{line} --out whole")
    python("-c", DYING, *f"{line} --out m --checkpoint-seconds 0.000001".split(), code=9)
    assert Path("m.checkpoint").exists() and not Path("m").exists()
    assert "Resuming from" in gradloom(f"{line} --out m --resume")[1]
    assert Path("m").read_bytes() == Path("whole").read_bytes()
    assert sorted(os.listdir()) == ["größe.csv", "m", "whole"]


def test_an_imported_model_gives_pytorchs_answers_without_it():
    example = json.loads((FILES / "imported-v1.json").read_text("utf-8"))
    path, inputs = FILES / "imported-v1.safetensors", json.dumps(example["inputs"])
    out, _ = python("-c", RUN_WITHOUT_PYTORCH, path, inputs)
    np.testing.assert_allclose(json.loads(out), example["outputs"], atol=1e-5)
