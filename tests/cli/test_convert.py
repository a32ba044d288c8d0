"""`gradloom convert` and `gradloom inspect`."""

import json

import command_line
import numpy as np
import pytest
from predecessor_files import Neurex, Tensorloop

import gradloom as gl
from gradloom import nn
from gradloom.data import ImagePreprocessing

NETWORK = Neurex(4, 4, 1).convolution(2, (3, 3), 1, "valid", "relu").dense(3, "softmax")
ROWS = np.linspace(-1, 1, 32, dtype=np.float32).reshape(2, 16)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gl.use_device("reference")
    (tmp_path / "old.nrx").write_bytes(NETWORK.file(miscellaneous="\x1b[2J\x9b"))

    def run_command(line, code=0):
        printed = command_line.run(line)
        assert printed.code == code, printed.err
        return printed.out or printed.err

    return run_command


def test_a_predecessors_file_becomes_ours_onnx_and_a_page(run, tmp_path):
    assert "neurex NRX4" in run("convert old.nrx new.safetensors")
    np.testing.assert_allclose(gl.load("new.safetensors")(ROWS), NETWORK.outputs(ROWS), atol=1e-5)
    assert "index.html" in run("convert new.safetensors page --to web")
    assert (tmp_path / "page" / "index.html").exists()
    onnxruntime = pytest.importorskip("onnxruntime")
    run("convert new.safetensors new.onnx")
    (outputs,) = onnxruntime.InferenceSession("new.onnx").run(None, {"input": ROWS})
    np.testing.assert_allclose(outputs, NETWORK.outputs(ROWS), atol=1e-5)
    run("convert old.nrx square.onnx --input-shape 4,4,1")
    assert onnxruntime.InferenceSession("square.onnx").get_inputs()[0].shape == ["batch", 4, 4, 1]


@pytest.mark.filterwarnings("ignore:The folder has no tokenizer")
def test_a_model_replaces_one_of_ours_but_not_published_weights(run):
    gl.save(gl.models.GPT(2, 4, 1, 1, 4), "ours.safetensors")
    gl.export_huggingface(gl.load("ours.safetensors"), "theirs")
    assert "would overwrite" in run("convert theirs theirs/model.safetensors", code=2)
    run("convert theirs ours.safetensors")


def test_a_tensorloop_folder_takes_hints(run, tmp_path):
    network = Tensorloop("1.4", vocab_size=3)
    network.write(tmp_path / "old", tables=["a", "b", "c", "d"])
    (tmp_path / "words.json").write_text('["x", "y", "z"]')
    assert "--file tokens=" in run("convert old new.safetensors", code=2)
    hints = "--file tokens=a.bin --tensorloop-version 1.4.3 --vocabulary words.json"
    run(f"convert old new.safetensors {hints}")
    model, ids = gl.load("new.safetensors"), np.array([[2, 1]])
    np.testing.assert_allclose(model(ids), network.logits(ids), atol=1e-5)
    assert model.preprocessing.decode(ids) == "Z y"
    assert "(1, 6, 3)" in run(f"inspect old {hints}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert absent.nrx new.onnx", "does not exist"),
        ("convert old.nrx new.txt", "which format"),
        ("convert old.nrx old.nrx --to onnx", "would overwrite"),
        ("convert old.nrx absent/new.onnx", "Cannot write"),
        ("convert old.nrx new.onnx --input-shape 4,0", "--input-shape is"),
        ("convert old.nrx new.safetensors --input-shape 16", "Leave it out"),
        ("convert old.nrx new.safetensors --file tokens", "ROLE=NAME"),
        ("inspect old.nrx --input-shape 5", "(1, 5)"),
        ("inspect .", "no .bin files"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(line, message, run, tmp_path):
    assert message in run(line, code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["old.nrx"]


def test_inspect_shows_layers_shapes_and_notes_as_text(run):
    text = run("inspect old.nrx")
    assert all(part in text for part in ("Conv2d", "(1, 2, 2, 2)", "47 parameters", "NRX4"))
    assert "\x1b" not in text and "\x9b" not in text
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    gl.save(model, "new.safetensors", ImagePreprocessing((2, 2, 1), ["cat", "dog"]))
    found = json.loads(run("inspect new.safetensors --json"))
    assert (found["parameters"], found["labels"]) == (10, ["cat", "dog"])
    assert [layer["output_shape"] for layer in found["layers"]] == [[1, 2], [1, 4], [1, 2]]


def test_inspect_does_not_trace_a_huge_input_unasked(run):
    pooling = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
    gl.save(nn.Sequential(nn.Reshape(3000, 3000, 1), pooling), "huge.safetensors")
    assert json.loads(run("inspect huge.safetensors --json"))["input_shape"] is None


def test_inspect_lists_the_tensors_of_a_users_own_class(run):
    class Net(nn.Linear):
        pass

    gl.save(Net(4, 2), "net.safetensors")
    text = run("inspect net.safetensors")
    assert all(part in text for part in ("weight  (2, 4)", "10 values", "class Net"))
