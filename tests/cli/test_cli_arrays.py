"""The command line on NumPy files."""

from pathlib import Path

import numpy as np
import pytest
from command_line import assert_refused, column, predictions, results, succeed, working_in
from PIL import Image
from sample_data import stripes

import gradloom as gl
from gradloom import nn
from gradloom.data.arrays import examples as array_examples
from gradloom.data.preprocessing import preprocessing_from_config

X = np.random.default_rng(0).normal(size=(120, 2)) * [1, 1000] + [0, 1.7e9]  # far from scaled
CLASSES = np.where(X[:, 1] > 1.7e9, 7, -3)


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    with working_in(tmp_path):
        np.save("x.npy", X)
        np.savez("classes.npz", x=X, y=CLASSES)
        yield


def test_classes_keep_the_user_s_numbers():
    trained = results("train classes.npz --epochs 12 --seed 4 --out m")
    assert trained["val_accuracy"] > 0.9
    assert results("evaluate m classes.npz")["loss"] == pytest.approx(trained["val_loss"], rel=1e-4)
    found = column(predictions("m x.npy"), "prediction", int)
    assert np.mean(found == CLASSES) == results("evaluate m classes.npz --all")["accuracy"]
    assert gl.predict(gl.load("m"), X).tolist() == found
    np.savez("other.npz", x=X[:50], y=CLASSES[:50])
    assert "all 50 examples" in succeed("evaluate m other.npz").err
    further = results("train classes.npz --model m --steps 1 --lr 1e-9")
    assert further["val_loss"] == pytest.approx(trained["val_loss"], rel=1e-4)


def test_many_classes_may_be_numbered_from_one():
    np.savez("letters.npz", x=X, y=np.arange(120) % 26 + 1)
    assert "classification (outputs: 26)" in succeed("train letters.npz --steps 1").err


def test_regression_of_several_numbers_is_in_the_user_s_units():
    y = np.column_stack([500 * X[:, 0] + 9000, (X[:, 1] - 1.7e9) / 1e6])
    np.save("y.npy", y)
    assert results("train x.npy --target y.npy --epochs 12 --out m")["val_r2"] > 0.9
    rows = predictions("m x.npy")
    errors = np.array([column(rows, f"prediction_{at}", float) for at in (0, 1)]).T - y
    evaluated = results("evaluate m x.npy --target y.npy --all")
    assert evaluated["r2"] == pytest.approx(np.mean(1 - (errors**2).mean(0) / y.var(0)), rel=1e-4)
    assert evaluated["mae"] == pytest.approx(abs(errors).mean(), rel=1e-4)


def test_data_too_large_for_memory_gives_the_same_run(monkeypatch):
    whole = results("train classes.npz --epochs 2")
    monkeypatch.setattr(array_examples, "_VALUES_IN_MEMORY", 10)
    assert results("train classes.npz --epochs 2")["val_loss"] == pytest.approx(whole["val_loss"])


def test_bytes_of_pictures_with_one_hot_targets_give_a_model_that_reads_picture_files():
    (x, y), (x_test, y_test) = stripes(60), stripes(9, seed=1)
    np.savez("p.npz", x_train=x, y_train=np.eye(3)[y], x_test=x_test, y_test=np.eye(3)[y_test])
    assert "Training cnn" in succeed("train p.npz --epochs 10 --lr 0.003 --out m").err
    assert "the 9 examples held out" in succeed("evaluate m p.npz").err
    assert column(predictions("m p.npz"), "prediction", int) == y_test.tolist()
    Image.fromarray(x_test[2]).save("one.png")
    assert column(predictions("m one.png"), "prediction") == ["2"]


def test_a_model_without_preprocessing_gets_the_arrays_as_they_are():
    model = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(6, 1))
    gl.save(model, "m")
    ids, y = np.arange(12).reshape(4, 3) % 5, np.arange(4) / 3
    np.savez("ids.npz", x=ids, y=y)
    expected = model(ids).numpy()[:, 0]
    found = column(predictions("m ids.npz"), "prediction", float)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert results("evaluate m ids.npz")["mae"] == pytest.approx(abs(expected - y).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train x.npy", "Add --target Y.npy"),
        ("train x.npy --target price", "the .npy file of the targets"),
        ("train x.npy --target same.npy", "nothing to learn"),
        ("train x.npy --target same.npy --out same.npy", "would overwrite same.npy"),
        ("train x.npy --target x.npy --task classification", "one whole number a row"),
        ("train hole.npy --target same.npy", "NaN or infinity, first in row 17"),
        ("train classes.npz --model cnn", "Use --model mlp"),
        ("train classes.npz --sheet 1", "a table, but classes.npz is"),
        ("predict m hole.npy", "first in row 17"),
        ("predict m same.npy", "numbers of shape [count, 2]"),
        ("evaluate m x.npy --target same.npy", "the label 1"),
        ("predict plain classes.npz", "takes examples of shape (3,)"),
        ("train classes.npz --model plain", "takes examples of shape (3,)"),
        ("predict x.npy m.safetensors", "MODEL comes before DATA"),
        ("train classes.npz --out m.onnx", "gradloom convert"),
        ("evaluate m x.npy --target x.npy", "2 values a row"),
    ],
)
def test_a_mistake_is_named(line, message):
    succeed("train classes.npz --steps 1 --out m")
    gl.save(nn.Linear(3, 2), "plain")
    np.save("same.npy", np.ones(120))
    np.save("hole.npy", np.where(np.arange(120)[:, None] == 17, np.nan, X))
    assert_refused(line, message, Path())


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [3]},
        {"shape": "2"},
        {"scaling": {"mean": [0.0, 0.0], "std": [1.0, 0.0]}},
        {"scaling": {"mean": [0.0, "a"], "std": [1.0, 1.0]}},
        {"labels": None},
        {"labels": [1, 1]},
        {"split": {"files": 1}},
    ],
)
def test_damaged_stored_preprocessing_is_refused(change):
    scaling = {"mean": [0.0, 1.0], "std": [1.0, 2.0]}
    config = {"kind": "arrays", "shape": [2], "scaling": scaling, "labels": [0, 1]}
    config |= {"target_scaling": None, "split": None}
    assert preprocessing_from_config(config).inputs([[1, 5]]).tolist() == [[1, 2]]
    with pytest.raises(gl.GradloomError, match="Save the model again"):
        preprocessing_from_config(config | change)


@pytest.mark.parametrize("last", [nn.Softmax, nn.Sigmoid, nn.Identity])
@pytest.mark.parametrize("data", ["plain.npz", "plain.csv --target y --ignore id"])
def test_a_model_without_preprocessing_trains_further(last, data):
    x = np.random.default_rng(0).normal(size=(100, 2)).round(3)
    y = x @ [1, -2] if last is nn.Identity else (x[:, 0] > 0).astype(int)
    np.savez("plain.npz", x=x, y=y)
    rows = np.column_stack([np.arange(100), x, y])
    np.savetxt("plain.csv", rows, "%.4f", ",", header="id,a,b,y", comments="")
    gl.save(nn.Sequential(nn.Linear(2, 2 if last is nn.Softmax else 1), last()), "m")
    trained = results(f"train {data} --model m --steps 60 --lr 0.3 --out further")
    score = "r2" if last is nn.Identity else "accuracy"
    assert trained[f"val_{score}"] > 0.9 and results("evaluate further plain.npz")[score] > 0.9
    further = gl.load("further")
    assert isinstance(further[-1], last) and further.preprocessing is None


def test_a_model_without_preprocessing_keeps_a_list_of_columns():
    Path("plain.csv").write_text("id,day,a,b\n7,mon,1,2\n8,tue,3,4\n")
    gl.save(nn.Linear(2, 1), "m")
    succeed("predict m plain.csv --keep id,day --out answers.csv")
    assert Path("answers.csv").read_text().splitlines()[1].startswith("2,7,mon,")
