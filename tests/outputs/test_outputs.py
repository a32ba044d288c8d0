"""Every output is whole, has one writer, and replaces nothing but an unchanged earlier output."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from command_line import assert_refused, python, run, start, succeed, working_in
from PIL import Image
from sample_data import write_sums

import gradloom as gl
from gradloom import nn
from gradloom.backends import cache
from gradloom.data import download
from gradloom.formats.table_file import write_table
from gradloom.outputs import atomic
from gradloom.train.checkpoints import file as checkpoint_file
from gradloom.watch.report_file import write_report

pytestmark = pytest.mark.filterwarnings("ignore:The folder has no tokenizer")
posix_only = pytest.mark.skipif(os.name != "posix", reason="It needs fork, signals or limits.")
FILES = Path(__file__).parents[1] / "files"
TRAIN = "train t.csv --target y --validation 0.2 --steps 2"


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    with working_in(tmp_path):
        write_sums("t.csv")
        yield


def contents(root=Path()):
    """A workbook stands for its sheet, since it also records the time."""
    return {
        str(path.relative_to(root)): zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")
        if path.suffix == ".xlsx"
        else path.read_bytes()
        for path in root.rglob("*")
        if path.is_file()
    }


def linear(version):
    gl.seed(version)
    return nn.Linear(2, version + 1)


def gpt(version):
    gl.seed(version)
    return gl.models.GPT(4 + version, 4, 1, 1, 4)


def beside_a_readme(version, folder):
    (folder / "hf").mkdir(exist_ok=True)
    gl.export_huggingface(gpt(version), folder / "hf")
    if not version:
        (folder / "hf/README.md").write_text("mine")


def fetched(version, folder):
    source = Path(f"mirror{version}/d.gz").absolute()
    download.fetch(folder / "d.gz", [source.parent.as_uri()], 9, download._checksum(source))


# Each writes its version 0 or 1 into a folder.
WRITERS = {
    "model": lambda n, at: gl.save(linear(n), at / "m"),
    "checkpoint": lambda n, at: checkpoint_file.write(
        at / "c", checkpoint_file.take_snapshot({"weights": np.full(3, n)})
    ),
    "onnx": lambda n, at: gl.export_onnx(linear(n), at / "m.onnx"),
    "web": lambda n, at: gl.export_web(linear(n), at / "web"),
    "huggingface": lambda n, at: gl.export_huggingface(gpt(n), at / "hf"),
    "shared folder": beside_a_readme,
    "csv": lambda n, at: write_table({"prediction": [n, 2]}, at / "p.csv"),
    "xlsx": lambda n, at: write_table({"prediction": [n, 2]}, at / "p.xlsx"),
    "report": lambda n, at: write_report(at / "r.html", b"<!doctype html>%d" % n),
    "sorting": lambda n, at: gl.data.sort_images([f"mirror{n}/d.gz"], ["x"], at / "sorted"),
    "download": fetched,
    "cache": lambda n, at: cache.write_entry("kernels", "key", b"%d" % n),
}


class Saboteur:
    """Calls `strike` just before the nth change that Python makes to the file system."""

    EVENTS = ("os.rename", "os.mkdir", "os.chmod", "shutil.copyfile")
    countdown, strike, is_installed = 0, None, False

    @classmethod
    def arm(cls, count, strike):
        if not cls.is_installed:  # An audit hook cannot be removed.
            cls.is_installed = True
            sys.addaudithook(cls.audit)
        cls.countdown, cls.strike = count, strike

    @classmethod
    def audit(cls, event, arguments):
        if not cls.countdown:
            return
        opens_to_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in cls.EVENTS or opens_to_write:
            cls.countdown -= 1
            if not cls.countdown:
                cls.strike()


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.fixture(params=WRITERS)
def writer(request, monkeypatch):
    """A function that writes the new version, one that restores the old, and both's files."""
    if request.param == "onnx":
        pytest.importorskip("onnx")
    write, folder = WRITERS[request.param], Path("out").absolute()
    if request.param == "cache":
        monkeypatch.setenv("GRADLOOM_CACHE", str(folder))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # It would take most of the time.
    for version in 0, 1:
        Path(f"mirror{version}").mkdir()
        Path(f"mirror{version}/d.gz").write_text(f"version {version}")
    folder.mkdir()
    write(0, folder)
    shutil.copytree(folder, "old")
    write(1, folder)
    old, new = contents(Path("old")), contents(folder)
    assert old != new

    def restore():
        shutil.rmtree(folder)
        shutil.copytree("old", folder)

    return (lambda: write(1, folder)), restore, old, new


@pytest.mark.parametrize("strike", [fill_the_disk, press_ctrl_c])
def test_a_failure_at_any_write_leaves_the_old_output_or_the_new(writer, strike):
    write, restore, old, new = writer
    outcomes = []
    for count in range(1, 200):
        restore()
        Saboteur.arm(count, strike)
        try:
            write()
        except (gl.GradloomError, KeyboardInterrupt):
            pass
        finally:
            was_spared, Saboteur.countdown = Saboteur.countdown, 0
        outcomes.append(contents(Path("out")))
        assert outcomes[-1] in (old, new), count
        if was_spared:
            break
    assert old in outcomes and outcomes[-1] == new


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_write_leaves_one_whole_output_and_blocks_nothing(writer, request):
    write, restore, old, new = writer
    name = request.node.callspec.params["writer"]
    for count in range(1, 200):
        restore()
        if not (child := os.fork()):
            try:
                Saboteur.arm(count, lambda: os._exit(9))
                write()
            finally:
                os._exit(0)
        was_killed = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
        found = contents(Path("out"))
        visible = {path: x for path, x in found.items() if "/." not in f"/{path}"}
        # Files that share a folder move one by one, and meanwhile no reader opens it.
        is_closed = name == "shared folder" and "hf/config.json" not in visible
        assert visible in (old, new) or (is_closed and visible["hf/README.md"] == b"mine"), count
        write()
        if name not in ("download", "cache"):  # These take no lock, so they cannot tell litter.
            assert contents(Path("out")) == new
        if not was_killed:
            break
    assert count > 2 and not was_killed


@posix_only
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_disk_that_fills_inside_a_write_leaves_the_old_output_or_the_new(writer):
    import resource

    write, restore, old, new = writer
    limits, outcomes = resource.getrlimit(resource.RLIMIT_FSIZE), []
    for size in 1, 40, 300, 1500, 4000, 20_000, 10**7:
        restore()
        with open(os.devnull, "w") as nowhere, pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "stderr", nowhere)  # pytest captures it in a file.
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
            try:
                write()
            except gl.GradloomError as error:
                assert "too large" in str(error)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        outcomes.append(contents(Path("out")))
        assert outcomes[-1] in (old, new), size
    assert (outcomes[0], outcomes[-1]) == (old, new)


@pytest.mark.parametrize("place", ["without an exchange", "the working directory"])
def test_a_folder_that_cannot_be_swapped_is_replaced_file_by_file(place, monkeypatch):
    gl.export_huggingface(gpt(0), "hf")
    if place == "without an exchange":
        monkeypatch.setattr(atomic, "_swap", lambda new, target: False)
    else:
        monkeypatch.chdir("hf")
    folder = "hf" if Path("hf").exists() else "."
    gl.export_huggingface(gpt(1), folder)
    assert gl.load(folder).vocab_size == 5 and len(os.listdir(folder)) == 3


# What is replaced.


def test_each_command_replaces_its_own_output_and_leaves_no_litter():
    pytest.importorskip("onnx")
    for seed in 0, 1:
        succeed(f"{TRAIN} --out m --report r.html --seed {seed}")
        for line in "m.onnx", "copy.safetensors", "site/web --to web":
            succeed(f"convert m {line}")
        for name in "p.csv", "p.xlsx":
            succeed(f"predict m t.csv --out {name}")
    names = ["copy.safetensors", "m", "m.onnx", "p.csv", "p.xlsx", "r.html", "site", "t.csv"]
    assert sorted(os.listdir()) == names and os.listdir("site") == ["web"]


def test_an_equal_output_needs_no_receipt(monkeypatch):
    pytest.importorskip("onnx")
    monkeypatch.setenv("GRADLOOM_CACHE", "t.csv/no folder")
    for name in "model", "onnx", "web", "huggingface", "csv", "xlsx", "report":
        for _ in range(2):
            WRITERS[name](0, Path())
    with pytest.raises(gl.GradloomError, match="--force"):
        WRITERS["csv"](1, Path())


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("convert m other.safetensors --to onnx", "other.safetensors"),
        ("convert m page.html --to safetensors", "page.html"),
        ("predict m t.csv --out training.csv", "training.csv"),
        (f"{TRAIN} --report page.html", "page.html"),
        (f"{TRAIN} --out page.html", "page.html"),
    ],
)
def test_someones_file_is_replaced_only_by_force(line, victim):
    pytest.importorskip("onnx")
    succeed(f"{TRAIN} --out m")
    shutil.copy("m", "other.safetensors")
    shutil.copy("t.csv", "training.csv")
    Path("page.html").write_text("<!doctype html><title>gradloom</title>")
    assert_refused(line, "--force", Path())
    before = Path(victim).read_bytes()
    succeed(f"{line} --force")
    assert Path(victim).read_bytes() != before
    assert_refused("predict m t.csv --out t.csv --force", "would overwrite t.csv", Path())


def edit_text(path, old, new):
    text = Path(path).read_text("utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new, 1), "utf-8")


def edit_weights():
    with safetensors.safe_open("m", "numpy") as file:
        metadata = file.metadata()
    arrays = {name: x * 2 for name, x in safetensors.numpy.load_file("m").items()}
    safetensors.numpy.save_file(arrays, "m", metadata)


def edit_onnx():
    onnx = pytest.importorskip("onnx")
    model = onnx.load("m.onnx")
    model.graph.doc_string = "mine"
    onnx.save(model, "m.onnx")


def edit_workbook():
    workbook = pytest.importorskip("openpyxl").load_workbook("p.xlsx")
    workbook.active["B1"] = "checked"
    workbook.save("p.xlsx")


def save_weights_as_transformers_does():
    arrays = safetensors.numpy.load_file("hf/model.safetensors")
    tuned = {name: x + 1 for name, x in arrays.items()}
    safetensors.numpy.save_file(tuned, "hf/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("model", edit_weights),
        ("onnx", edit_onnx),
        ("csv", lambda: edit_text("p.csv", "2", "3")),
        ("xlsx", edit_workbook),
        ("report", lambda: edit_text("r.html", ">0", "><p>My notes</p>0")),
        ("web", lambda: edit_text("web/index.html", "<body>", "<body><p>My shop</p>")),
        ("huggingface", save_weights_as_transformers_does),
        ("huggingface", lambda: edit_text("hf/generation_config.json", "null", "1")),
        ("huggingface", lambda: Path("hf/chat_template.jinja").write_text("mine")),
    ],
)
def test_an_output_that_was_edited_is_someones_work(name, edit):
    if name == "onnx":
        pytest.importorskip("onnx")
    WRITERS[name](0, Path())
    edit()
    before = contents()
    for version in 0, 1:
        with pytest.raises(gl.GradloomError, match=r"changed since.*force=True"):
            WRITERS[name](version, Path())
    assert contents() == before


def test_force_removes_what_would_be_read_with_an_export_but_no_other_file():
    gl.export_huggingface(gpt(0), "hf")
    for name in "tokenizer.json", "model-00001-of-00002.safetensors", "notes.txt":
        Path("hf", name).write_text("{}")
    gl.export_huggingface(gpt(1), "hf", force=True)
    names = ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
    assert sorted(os.listdir("hf")) == names


def test_fit_replaces_no_other_file_with_its_checkpoint():
    model, before = linear(0), contents()
    with pytest.raises(gl.GradloomError, match="no checkpoint"):
        gl.fit(
            model,
            (np.ones((2, 2)), np.ones((2, 1))),
            loss=nn.MSELoss(),
            optimizer=gl.optim.SGD(model.parameters(), 0.1),
            checkpoint=gl.Checkpoint("t.csv", resume=False),
        )
    assert contents() == before


def test_outputs_of_the_first_release_are_replaced_unless_edited():
    with zipfile.ZipFile(FILES / "outputs-v1.zip") as archive:
        archive.extractall("kept")
        archive.extractall("edited")
    shutil.copy(FILES / "layers-v1.safetensors", "kept/m")
    for name in "model", "web", "report":
        WRITERS[name](1, Path("kept"))
    gl.export_huggingface(gpt(0), "kept/hf")
    edit_text("edited/r.html", "<main>", "<main><p>My notes</p>")
    edit_text("edited/web/model.json", '"parameters":', '"mine":1,"parameters":')
    edit_text("edited/hf/generation_config.json", "null", "1")
    for name in "web", "report", "huggingface":
        with pytest.raises(gl.GradloomError, match="changed since"):
            WRITERS[name](0, Path("edited"))


# Real processes.


@posix_only
def test_a_second_run_is_refused_and_a_hang_up_leaves_a_checkpoint():
    line = "train t.csv --target y --validation 0.2 --steps 1000000 --out m --report r.html"
    first = start("-m", "gradloom", *line.split())
    try:
        assert any("epoch" in told for told in first.stderr)
        for second in f"{TRAIN} --out m --force", f"{TRAIN} --out ./m", f"{TRAIN} --report r.html":
            result = run(second)
            assert result.code == 2 and "Another run is writing" in result.err
        first.send_signal(signal.SIGHUP)
        told = first.communicate(timeout=120)[1]
    finally:
        first.kill()
    assert first.returncode == 129 and "Traceback" not in told
    assert sorted(os.listdir()) == ["m.checkpoint", "r.html", "t.csv"]
    assert checkpoint_file.read(Path("m.checkpoint"))["step"] > 0


@posix_only
def test_ctrl_c_while_starting_is_a_message():
    Path("hooks").mkdir()
    Path("hooks/sitecustomize.py").write_text(
        "import signal, sys\n"
        "sys.addaudithook(lambda event, given: event == 'import' and given[0] == 'numpy'"
        " and signal.raise_signal(signal.SIGINT))"
    )
    paths = os.pathsep.join([str(Path("hooks").absolute()), *sys.path])
    options = {"env": os.environ | {"PYTHONPATH": paths}, "capture_output": True, "text": True}
    command = subprocess.run([sys.executable, "-m", "gradloom", "devices"], **options)
    assert (command.returncode, command.stderr) == (130, "Interrupted.\n")
    library = subprocess.run([sys.executable, "-c", "import gradloom"], **options)
    assert "KeyboardInterrupt" in library.stderr


@posix_only
def test_a_closed_standard_output_is_a_message_and_the_model_is_saved():
    result = python("-m", "gradloom", *TRAIN.split(), "--out", "m", preexec_fn=lambda: os.close(1))
    assert result.code == 2 and result.err.endswith("or to /dev/null.\n")
    assert gl.load("m").preprocessing is not None


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, names are always Unicode.")
def test_sorting_by_accented_labels_in_an_ascii_locale(monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    gl.save(model, "m", gl.data.ImagePreprocessing((2, 2, 1), ["crème", "猫"]))
    Path("in").mkdir()
    Image.new("L", (2, 2)).save("in/été.png")
    for name, value in ("LC_ALL", "C"), ("PYTHONUTF8", "0"), ("PYTHONCOERCECLOCALE", "0"):
        monkeypatch.setenv(name, value)
    line = "-m gradloom predict m in --sort-into triées --out réponses.csv"
    result = python(*line.split(), encoding="utf-8")
    assert result.code == 0, result.err
    (copy,) = Path("triées").glob("*/été.png")
    assert f"in/été.png,{copy.parent.name}," in Path("réponses.csv").read_text("utf-8")


# Checksums.


@pytest.mark.parametrize("filling", [b"\0", b"\xff"])
def test_a_damaged_model_gives_no_answers(filling):
    succeed(f"{TRAIN} --out m")
    Path("m").write_bytes(Path("m").read_bytes()[:-1024] + filling * 1024)
    assert_refused("predict m t.csv", "damaged", Path())


def test_a_change_of_any_byte_is_found_or_changes_nothing():
    model = linear(1)
    model.metadata = {"scale": 1.25}
    gl.save(model, "m")
    whole, into = Path("m").read_bytes(), linear(1)
    for at in range(len(whole)):
        Path("m").write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        for target in None, into:
            try:
                gl.load("m", target)
            except gl.GradloomError:
                continue
            # A checksum whose own name is damaged is passed over, as any unknown note is.
            assert 0 <= at - whole.index(b"checksum") < len("checksum")
    np.testing.assert_array_equal(into.weight.numpy(), model.weight.numpy())


# The shape that a model was trained on.


class TwoInputs(nn.Module):
    def __init__(self):
        self.ids, self.numbers = nn.Embedding(4, 2), nn.Linear(3, 2)

    def forward(self, ids, numbers):
        return self.ids(ids).mean(1) + self.numbers(numbers)


def cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(30, 2))


@pytest.mark.parametrize(
    ("make", "inputs", "form", "shapes"),
    [
        (cnn, [np.ones((4, 13, 9, 1))], tuple, [[13, 9, 1]]),
        (cnn, [np.ones((4, 9, 13, 1))], lambda batch: iter([batch]), [[9, 13, 1]]),
        (
            lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, 2)),
            [np.ones((4, 2, 3))],
            tuple,
            [[2, 3]],
        ),
        (TwoInputs, [np.ones((4, 5), int), np.ones((4, 3))], tuple, [[5], [3]]),
    ],
)
def test_a_file_remembers_the_shape_that_it_was_trained_on(make, inputs, form, shapes):
    onnx = pytest.importorskip("onnx")
    model = make()
    optimizer = gl.optim.SGD(model.parameters(), 0.1)
    data = form((tuple(inputs), np.zeros(4, int)))
    gl.fit(model, data, loss=nn.CrossEntropyLoss(), optimizer=optimizer, progress=False)
    gl.save(model, "m")
    if make is TwoInputs:
        gl.export_onnx(gl.load("m", into=make()), "m.onnx")
    else:
        assert "Warning" not in succeed("convert m m.onnx").err
        assert json.loads(succeed("inspect m --json").out)["input_shape"] == shapes[0]
    declared = [x.type.tensor_type.shape.dim[1:] for x in onnx.load("m.onnx").graph.input]
    assert [[axis.dim_value for axis in axes] for axes in declared] == shapes


def test_a_model_trained_on_short_sequences_still_exports_a_free_length():
    onnx = pytest.importorskip("onnx")
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1)), np.ones((4, 3, 2))
    optimizer = gl.optim.SGD(model.parameters(), 0.1)
    gl.fit(model, (x, x), loss=nn.MSELoss(), optimizer=optimizer, progress=False)
    gl.export_onnx(model, "m.onnx")
    assert onnx.load("m.onnx").graph.input[0].type.tensor_type.shape.dim[1].dim_param
