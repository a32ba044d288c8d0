"""The command line on IDX files and text, and what all commands share."""

import dataclasses
import json

import numpy as np
import pytest
from command_line import assert_refused, column, predictions, python, results, run, start
from sample_data import FASHION_MNIST, require, stripes, write_part

import gradloom as gl
from gradloom import nn
from gradloom.backends import choice
from gradloom.backends.device import DeviceInfo
from gradloom.recipes.overrides import Overrides

TINY_GPT = "--layers 1 --heads 2 --width 16 --context 8"
RHYME = "[red]one[/] :two: three\n"  # would be markup, if we let it


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    gl.use_device("reference")
    monkeypatch.chdir(tmp_path)
    write_part(tmp_path / "pictures", "train", *stripes(90))
    write_part(tmp_path / "pictures", "t10k", *stripes(30, seed=1), ".gz")
    (tmp_path / "rhyme.txt").write_text(RHYME * 40)


@pytest.mark.parametrize("network", ["mlp", "cnn"])
def test_images_train_save_evaluate_and_predict(network):
    trained = results(f"train pictures --model {network} --epochs 4 --batch-size 16 --out m")
    assert set(trained) == {"device", "loss", "val_loss", "val_accuracy", "seconds"}
    assert (trained["device"], trained["val_accuracy"]) == ("reference", 1.0)
    evaluated = results("evaluate m pictures")
    assert evaluated["loss"] == pytest.approx(trained["val_loss"], rel=1e-5)
    assert evaluated["accuracy"] == 1.0
    images, labels = stripes(9, seed=2)
    np.testing.assert_array_equal(gl.predict(gl.load("m"), images), labels)
    rows = predictions("m pictures")
    assert column(rows, "prediction", int) == stripes(30)[1].tolist()
    assert column(rows, "row", int) == list(range(30))


def test_without_a_test_part_evaluate_finds_the_tenth_that_train_held_out(tmp_path):
    write_part(tmp_path / "alone", "train", *stripes(90))
    trained = results("train alone --model mlp --steps 1 --seed 5 --out m")
    assert results("evaluate m alone")["loss"] == pytest.approx(trained["val_loss"], rel=1e-6)
    assert "the 9 images held out" in run("evaluate m alone").err
    assert "all 90 images" in run("evaluate m alone --all").err


def test_text_trains_saves_evaluates_and_generates():
    trained = results(f"train rhyme.txt {TINY_GPT} --steps 150 --lr 0.02 --dropout 0 --out m")
    assert trained["val_loss"] < 0.3
    assert results("evaluate m rhyme.txt")["loss"] == pytest.approx(trained["val_loss"], rel=1e-5)
    written = run("generate m --max-tokens 30 --temperature 0 --prompt", RHYME[:8])
    assert written == (0, (RHYME * 2)[8:38], "")
    bold = [run(f"generate m --prompt one --temperature 9 --seed {n}").out for n in (1, 1, 2)]
    assert bold[0] == bold[1] != bold[2]


@pytest.mark.parametrize("first", ["pictures --model mlp", f"rhyme.txt {TINY_GPT}"])
def test_training_goes_on_from_a_model_file(first):
    before = results(f"train {first} --steps 5 --out m")
    after = results(f"train {first.split()[0]} --model m --steps 5 --out m")
    assert after["val_loss"] < before["val_loss"]


def test_a_model_saved_from_python_without_preprocessing_is_evaluated():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    gl.save(model, "m")
    expected = gl.evaluate(model, gl.data.idx("pictures")[1], metrics=["accuracy"])
    assert results("evaluate m pictures")["accuracy"] == expected["accuracy"]


def test_the_seed_decides_the_run():
    losses = [
        results(f"train pictures --model mlp --steps 2 --seed {n}")["loss"] for n in (1, 1, 2)
    ]
    assert losses[0] == losses[1] != losses[2]


def test_plain_output_and_progress_go_to_their_own_streams():
    result = run("train pictures --model mlp --epochs 2")
    names = [line.split()[0] for line in result.out.splitlines()]
    assert names == ["device", "loss", "val_loss", "val_accuracy", "seconds"]
    assert "epoch 2/2" in result.err and "add --out" in result.err
    assert "against 0.3333 for always answering 0." in result.err


@pytest.mark.parametrize("tokenizer", ["words", "bpe --vocab-size 270"])
def test_a_text_may_be_tokenized_otherwise(tokenizer):
    line = f"train rhyme.txt --layers 1 --width 16 --tokenizer {tokenizer} --steps 3 --out m"
    trained = results(line)
    assert results("evaluate m rhyme.txt")["loss"] == pytest.approx(trained["val_loss"], rel=1e-5)
    assert len(gl.load("m").preprocessing.encode(RHYME)) < len(RHYME)


def test_a_final_softmax_is_not_applied_twice():
    dense = nn.Linear(64, 3)
    gl.save(nn.Sequential(dense, nn.Softmax()), "raw")
    with_labels = gl.data.ImagePreprocessing((8, 8, 1), ["x", "y", "z"])
    gl.save(nn.Sequential(nn.Flatten(), dense, nn.Softmax()), "labelled", with_labels)
    images, labels = stripes(30, seed=1)
    shares = np.exp(dense(images.reshape(30, 64) / 255).numpy())
    shares /= shares.sum(1, keepdims=True)
    for model in "raw", "labelled":
        loss = results(f"evaluate {model} pictures")["loss"]
        assert loss == pytest.approx(-np.log(shares[np.arange(30), labels]).mean(), rel=1e-5)
        found = column(predictions(f"{model} pictures"), "probability", float)
        np.testing.assert_allclose(found, shares.max(1), atol=2e-6)
    trained = results("train pictures --model raw --steps 1 --lr 1e-9 --out further")
    assert trained["val_loss"] == pytest.approx(loss, rel=1e-5)
    assert isinstance(gl.load("further")[-1], nn.Softmax)


def test_a_model_with_its_own_scaling_and_label_order_is_evaluated_on_idx_files():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    gl.save(model, "m", gl.data.ImagePreprocessing((8, 8, 1), ["2", "0", "1"], [0.4], [0.2]))
    images, labels = gl.data.idx("pictures")[1]
    data = (images - 0.4) / 0.2, (labels + 1) % 3
    expected = gl.evaluate(model, data, loss=nn.functional.cross_entropy)
    assert results("evaluate m pictures")["loss"] == pytest.approx(expected["loss"], rel=1e-5)


def test_a_text_s_model_is_sized_to_the_device_and_has_dropout_if_it_rereads(tmp_path, monkeypatch):
    (tmp_path / "long.txt").write_text(RHYME * 45_000)

    def shape(kind, steps=None, batch_size=None, **more):
        monkeypatch.setattr(choice.current_device(), "info", DeviceInfo("reference", "", kind))
        overrides = Overrides(steps=steps, batch_size=batch_size)
        model = gl.text_recipe("long.txt", **more).job(overrides).model
        return [getattr(model, name) for name in ("layers", "heads", "width", "context", "dropout")]

    assert shape("cpu") == [4, 4, 128, 64, 0.0]
    assert shape("discrete") == [6, 6, 384, 256, 0.1]
    assert shape("discrete", 5000) == [6, 6, 384, 256, 0.2]
    assert shape("discrete", 2000, 12, layers=4, width=128, context=64) == [4, 4, 128, 64, 0.0]


def test_fashion_mnist_by_name():
    require(FASHION_MNIST)
    assert results("train fashion-mnist --model mlp --steps 40 --out m")["val_accuracy"] > 0.65
    assert "10,000 images" in run("evaluate m fashion-mnist").err


def test_demo_prints_a_sample():
    result = run("demo --steps 2")
    assert result.code == 0
    assert result.out.startswith("The ") and len(result.out) > 300


def test_devices_shows_what_was_found_chosen_and_missing(monkeypatch):
    card = DeviceInfo("webgpu:0", "Radeon [/Navi] :smile:", "discrete", 8 * 2**30, "", ("f16",))
    survey = choice.Survey(found=[card], problems={"cuda": "Install [it]."}, chosen="webgpu:0")
    monkeypatch.setattr(choice, "survey", lambda: survey)
    shown = run("devices").out
    for text in (
        "*  webgpu:0",
        "8.0 GiB",
        card.description,
        "f16",
        "cuda cannot start: Install [it]",
    ):
        assert text in shown
    assert results("devices")["chosen"] == "webgpu:0"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train fashion_mnist", "Did you mean fashion-mnist?"),
        ("train [/bold].txt", "no file, folder or data set called [/bold].txt"),
        ("train page", "has no pictures"),
        ("train pictures/train-images-idx3-ubyte", "Name the folder"),
        ("train table.csv", "--target"),
        ("train empty.txt", "is empty"),
        ("train images.model", "binary"),
        ("train pictures --out absent/m", "Cannot write --out absent"),
        ("train pictures --out pictures", "is a folder"),
        (f"train pictures --out {'m' * 300}", "Cannot write --out"),
        ("train rhyme.txt --out ./rhyme.txt", "would overwrite rhyme.txt"),
        ("train pictures --epochs 1 --steps 1", "Leave one out"),
        ("train pictures --epochs 0", "--epochs"),
        ("train pictures --lr nan", "--lr is a number above 0"),
        ("train pictures --seed -1", "--seed"),
        ("train pictures --precision f64", "f64"),
        ("train pictures --device tpu", "tpu"),
        ("train pictures --model gpt", "--model is mlp, cnn or the path"),
        ("train pictures --model resnet", "got resnet"),
        ("train pictures --layers 2", "--layers is for text, but pictures is a set of IDX images"),
        ("train rhyme.txt --no-flip", "--no-flip is for pictures, but rhyme.txt is text"),
        ("train rhyme.txt --task regression", "a NumPy file or a table, but rhyme.txt is text"),
        ("train rhyme.tx", "Did you mean rhyme.txt?"),
        ("train rhyme.txt --tokenizer letters", "characters, words, bpe"),
        ("train pictures --out table.csv", "would overwrite table.csv, which is no model file"),
        ("train pictures --out answers.csv", "gradloom predict MODEL DATA --out answers.csv"),
        ("train rhyme.txt --resume", "--resume needs --out"),
        ("train rhyme.txt --out m --checkpoint-seconds nan", "--checkpoint-seconds"),
        ("train rhyme.txt --port 8000", "--port is for the live page"),
        ("train rhyme.txt --out m --report m", "--report m would overwrite m"),
        ("train rhyme.txt --report absent/r.html", "Cannot write --report"),
        ("predict text.model rhyme.txt", "gradloom generate"),
        ("predict images.model rhyme.txt", "is a model of pictures, but rhyme.txt is text"),
        ("predict images.model pictures --keep a", "--keep is for a table"),
        ("train rhyme.txt --model cnn", "--model is gpt"),
        ("train rhyme.txt --model text.model --width 8", "has its shape already"),
        ("train rhyme.txt --width 10 --heads 4", "4 heads do not divide width 10"),
        ("train rhyme.txt --dropout 1", "--dropout"),
        ("train rhyme.txt --context 5000", "a context of at most"),
        ("train rows.json --target b", "has no column 'b'"),
        ("evaluate weights.pt pictures", "gl.from_torch"),
        ("evaluate page pictures", "an export for the browser"),
        ("evaluate absent pictures", "absent"),
        ("evaluate rhyme.txt pictures", "rhyme.txt"),
        ("evaluate text.model pictures", "is a model of text"),
        ("evaluate images.model rhyme.txt", "not a model of text"),
        ("evaluate images.model pictures", "knows 2 classes, but the data has the label 2"),
        ("evaluate text.model rhyme.txt", "'[' (U+005B, on line 1)"),
        ("generate images.model --prompt a", "not a model of text"),
        ("generate text.model", "--prompt"),
        ("generate text.model --prompt é", "'é'"),
        ("generate text.model --prompt a --temperature -1", "temperature"),
        ("fly", "fly"),
    ],
)
def test_a_mistake_ends_with_code_2_before_any_training(tmp_path, line, message):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n" * 100)
    (tmp_path / "rows.json").write_text('[{"a": 1}, {"a": 2}]')
    (tmp_path / "page").mkdir()
    for name in "empty.txt", "weights.pt", "page/gradloom.js":
        (tmp_path / name).touch()
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    gl.save(classifier, "images.model", gl.data.ImagePreprocessing((8, 8, 1), [0, 1]))
    gl.save(gl.models.GPT(2, 4, 1, 1, 4), "text.model", gl.data.CharacterTokenizer("ab"))
    assert_refused(line, message, tmp_path)


@pytest.mark.parametrize("steps", [1, 5])
def test_a_run_that_diverges_keeps_the_earlier_file(tmp_path, steps):
    gl.save(nn.Linear(1, 1), "m")
    earlier = (tmp_path / "m").read_bytes()
    result = run(f"train pictures --model mlp --steps {steps} --lr 1e30 --out m")
    assert result.code == 2 and ("learning rate" in result.err or "--lr" in result.err)
    assert (tmp_path / "m").read_bytes() == earlier


def test_a_real_process_prints_no_traceback():
    process = python("-m", "gradloom", "train", "absent.txt")
    assert process.code == 2
    assert process.err.startswith("Error: There is no file") and process.err.count("\n") == 1


def test_a_closed_pipe_prints_no_traceback():
    gl.save(nn.Sequential(nn.Linear(64, 3)), "m")
    process = start("-m", "gradloom", "predict", "m", "pictures")
    process.stdout.close()
    told = process.stderr.read()
    assert process.wait() == 1
    assert "Predicting" in told and "Error" not in told and "Exception" not in told


def test_a_pipe_gets_utf8_whatever_the_locale(monkeypatch):
    model = gl.models.GPT(1, 4, 1, 1, 4)
    gl.save(model, "m", preprocessing=gl.data.CharacterTokenizer.from_text("ж"))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as on Windows
    arguments = ["generate", "m", "--prompt", "ж", "--max-tokens", "2"]
    assert python("-m", "gradloom", *arguments, encoding="utf-8").out == "жж"


def test_help_loads_nothing_slow():
    process = python("-X", "importtime", "-m", "gradloom", "train", "--help")
    assert process.code == 0 and "--checkpoint-seconds" in process.out
    loaded = {line.split()[-1] for line in process.err.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"rich", "llvmlite", "wgpu", "PIL", "tokenizers", "http.server", "mpi4py"}


def test_importing_gradloom_loads_nothing_slow():
    process = python("-c", "import sys, gradloom; print(*sys.modules)")
    loaded = set(process.out.split())
    assert "gradloom" in loaded
    slow = {"rich", "typer", "safetensors", "urllib.request", "llvmlite", "wgpu", "pyopencl"}
    assert not loaded & slow


def test_a_profile_is_printed_and_changes_no_result():
    line = "train pictures --model mlp --steps 3 --batch-size 30 --device cpu --json"
    plain, profiled = run(line), run(f"{line} --profile")
    assert "TFLOP/s" in profiled.err and "matmul_" in profiled.err and "TFLOP/s" not in plain.err
    assert json.loads(profiled.out) | {"seconds": 0} == json.loads(plain.out) | {"seconds": 0}


@pytest.mark.parametrize(
    ("line", "offered", "expected"),
    [
        ("train pictures --model cnn", ("bf16",), "bf16"),
        (f"train rhyme.txt {TINY_GPT}", ("bf16",), "bf16"),
        ("demo", ("bf16",), "bf16"),
        ("demo", ("f16", "bf16"), "f16"),
        ("train t.csv --target b --precision mixed", ("f16", "bf16"), "f16"),
        ("train t.csv --target b", ("bf16",), "f32"),
        ("train pictures --model cnn", (), "f32"),
        ("train pictures --model cnn --precision f32", ("bf16",), "f32"),
        ("train t.csv --target b --precision bf16", ("bf16",), "bf16"),
    ],
)
def test_training_takes_bf16_where_it_is_faster(tmp_path, monkeypatch, line, offered, expected):
    def stop_at_fit(*arguments, precision, **keywords):
        raise gl.GradloomError(f"fit got {precision}")

    (tmp_path / "t.csv").write_text("a,b\n" + "1.5,x\n2.5,y\n" * 10)
    device = choice.current_device()
    monkeypatch.setattr(type(device), "precisions", (*offered, "f32"))
    monkeypatch.setattr(device, "info", dataclasses.replace(device.info, kind="discrete"))
    for module in "demo", "job":
        monkeypatch.setattr(f"gradloom.recipes.{module}.fit", stop_at_fit)
    told = run(line).err
    assert f"fit got {expected}" in told
    assert (f"Precision: {expected}" in told) == (expected != "f32" and "--precision" not in line)
