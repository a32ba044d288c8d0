"""Where Windows and macOS differ from Linux. `make test-windows` runs these under Wine."""

import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from command_line import python, run, start, succeed, working_in
from PIL import Image

import gradloom as gl
from gradloom import nn
from gradloom.data.tables.wording import option
from gradloom.train.display.progress import Progress

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="Only Windows behaves so.")
TRAIN = "train t.csv --validation 0.2 --epochs 2 --model mlp"
TEXT = "--steps 1 --layers 1 --width 8 --context 8"


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    with working_in(tmp_path):
        write_table("y")
        yield


def write_table(target):
    rows = "".join(f"{n % 7}.5,{n % 7 * 2}.25\n" for n in range(40))
    Path("t.csv").write_text(f"x,{target}\n{rows}", "utf-8")


def test_patterns_and_the_home_folder_need_no_shell(monkeypatch):
    Path("home").mkdir()
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, os.path.abspath("home"))
    for name, letter in ("home/1.txt", "a"), ("home/2.txt", "b"), ("~3.txt", "c"):
        Path(name).write_text(f"{letter} " * 100, "utf-8")
    succeed(f"train ~/*.txt ~3.txt {TEXT} --out ~/m")
    assert gl.load("home/m").preprocessing.encode("abc").size == 3
    succeed("train ~/?.txt --steps 1 --model ~/m")
    assert "no file, folder or data set called *.md" in run("train *.md").err


@windows_only
def test_an_argument_that_is_no_path_arrives_as_typed():
    write_table("$$ in 100%%")
    result = python("-m", "gradloom", *TRAIN.split(), "--target", "$$ in 100%%")
    assert result.code == 0, result.err


def test_a_reader_that_leaves_early_gets_no_error():
    gl.save(nn.Linear(1, 1), "m")
    np.save("x.npy", np.arange(50_000, dtype=np.float32)[:, None])
    with start("-m", "gradloom", "predict", "m", "x.npy") as process:
        assert "prediction" in process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 1)


def test_messages_in_a_file_are_utf_8(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as on Windows in Western Europe
    command = [sys.executable, "-m", "gradloom", "inspect", "größe 大.csv"]
    assert "größe 大.csv" in subprocess.run(command, capture_output=True).stderr.decode()


def test_labels_that_differ_in_case_are_sorted_apart():
    Image.new("L", (2, 2)).save("p.png")
    labels = ["cat", "Cat", "CAT", "Cat"]
    first, again = (gl.data.sort_images(["p.png"] * 4, labels, "out") for _ in range(2))
    assert first == again and first[1].parent == first[3].parent
    assert sorted(len(os.listdir(folder)) for folder in Path("out").iterdir()) == [1, 1, 2]


@pytest.mark.filterwarnings("ignore:The folder has no tokenizer")
def test_force_replaces_read_only_files_and_leaves_no_litter():
    gl.save(nn.Linear(1, 1), "m")
    gl.export_huggingface(gl.models.GPT(3, 2, 1, 1, 2), "folder")
    for path in "m", "folder/config.json":
        os.chmod(path, stat.S_IREAD)
    gl.save(nn.Linear(1, 2), "m", force=True)
    gl.export_huggingface(gl.models.GPT(5, 2, 1, 1, 2), "folder", force=True)
    assert gl.load("m").weight.shape == (2, 1) and not os.stat("m").st_mode & stat.S_IWRITE
    assert '"vocab_size": 5' in Path("folder/config.json").read_text("utf-8")
    assert sorted(os.listdir()) == ["folder", "m", "t.csv"]


@windows_only
def test_a_file_that_a_scanner_has_open_is_waited_for(monkeypatch):
    command = sys.modules["gradloom.cli.train"]
    print_results = command.print_results

    def scan(name):
        threading.Timer(0.5, Path(name).open("rb").close).start()  # noqa: SIM115

    def scan_and_print(*arguments, **keywords):
        scan("m.checkpoint")
        print_results(*arguments, **keywords)

    monkeypatch.setattr(command, "print_results", scan_and_print)
    succeed(f"{TRAIN} --target y --out m")
    scan("m")
    gl.save(nn.Linear(1, 2), "m")
    assert gl.load("m").weight.shape == (2, 1) and sorted(os.listdir()) == ["m", "t.csv"]


@windows_only
def test_ctrl_break_saves_a_checkpoint(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "end_epoch", lambda *_, **__: signal.raise_signal(signal.SIGBREAK))
        assert run(f"{TRAIN} --target y --epochs 9 --out m").code == 149
    assert sorted(os.listdir()) == ["m.checkpoint", "t.csv"]


@pytest.mark.parametrize("name", ["unit price", 'a "b" c\\', "it's"])
def test_a_suggested_flag_is_quoted_for_this_systems_shell(name):
    flag = option("ignore", [name]).partition(" (in Python")[0]
    Path("show.py").write_text("import sys; print(sys.argv[2])", "utf-8")
    command = f'"{sys.executable}" show.py {flag}'
    assert subprocess.run(command, shell=True, capture_output=True, text=True).stdout == f"{name}\n"
