"""The command line on folders of pictures."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from command_line import assert_refused, column, predictions, results, succeed, working_in
from PIL import Image
from sample_data import stripes

import gradloom as gl
from gradloom import nn

LABELS = ["top", "upper", "middle"]


def write_folder(folder, count, seed):
    for number, (pixels, label) in enumerate(zip(*stripes(count, seed), strict=True)):
        path = Path(folder, LABELS[label], f"{seed}-{number:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with working_in(tmp_path_factory.mktemp("pictures")) as folder:
        write_folder("known", 60, 0)
        write_folder("new", 9, 1)
        return folder, results("train known --epochs 8 --seed 2 --out m")


@pytest.fixture(autouse=True)
def workplace(trained, tmp_path):
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    with working_in(tmp_path):
        yield


def test_evaluate_takes_what_was_held_out_of_the_same_folder_and_all_of_another(trained):
    assert trained[1]["val_accuracy"] == 1.0
    evaluated = results("evaluate m known")
    assert evaluated["loss"] == pytest.approx(trained[1]["val_loss"], rel=1e-3)
    assert sum(entry["support"] for entry in evaluated["classes"]) == 12
    assert "60 pictures" in succeed("evaluate m known --all").err
    shown = succeed("evaluate m new")
    assert "9 pictures: all of new" in shown.err and "middle" in shown.out


def test_predict_keeps_an_empty_row_for_an_unreadable_picture_and_sorts_the_others():
    Path("new/broken.jpg").write_text("no picture")
    Path("new/search.idx").touch()
    Path("new/notes.txt").write_text("stray")
    assert "broken.jpg" in succeed("predict m new").err
    broken, *rows = predictions("m new --sort-into sorted")
    assert broken == {"file": str(Path("new/broken.jpg")), "prediction": "", "probability": ""}
    files = [Path(file) for file in column(rows, "file")]
    assert len(files) == 9 and column(rows, "prediction") == [file.parent.name for file in files]
    assert sorted(Path("sorted").rglob("*.*")) == [Path("sorted", *x.parts[1:]) for x in files]
    (alone,) = predictions(f"m {files[4]}")
    assert alone["prediction"] == rows[4]["prediction"]
    assert float(alone["probability"]) == pytest.approx(float(rows[4]["probability"]), abs=1e-5)


def test_the_size_is_width_by_height_and_flips_can_be_turned_off():
    line = "train known --model mlp --image-size 12x6 --channels 3 --steps 2 --out small"
    assert results(line)["loss"] != results(f"{line} --no-flip")["loss"]
    assert gl.load("small").preprocessing.shape == (6, 12, 3)


def test_a_saved_model_trains_further_on_the_same_split():
    further = succeed("train known --model m --steps 1 --out further")
    assert "Training m (" in further.err
    assert gl.load("further").preprocessing == gl.load("m").preprocessing


def test_a_model_without_preprocessing_needs_the_size_and_gives_its_outputs():
    model = nn.Sequential(nn.Linear(64, 3))
    gl.save(model, "raw")
    assert_refused("predict raw new", "Add --image-size", Path())
    Path("new/top/0.png").touch()
    broken, *rows = predictions("raw new/top --image-size 8")
    assert broken["prediction"] == broken["output_0"] == ""
    expected = model(stripes(9, 1)[0][::3].reshape(3, 64) / 255).numpy()
    assert column(rows, "prediction", int) == expected.argmax(1).tolist()
    np.testing.assert_allclose(column(rows, "output_2", float), expected[:, 2], atol=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train known/top", "no classes"),
        ("train known/top/0-00.png", "is one picture"),
        ("train known --image-size big", "--image-size is a side"),
        ("train known --target kind", "--target is for a NumPy file or a table"),
        ("train known --out known/top/0-00.png", "which is no model file"),
        ("train known --model gpt", "resnet18, cnn, mlp"),
        ("predict m new --image-size 8", "does not know its size"),
        ("predict m new --sort-into new/sorted", "inside new"),
        ("predict m new --sort-into m/sorted", "Cannot write --sort-into"),
        ("predict m new --out new/top/1-00.png", ".csv, .tsv or .xlsx"),
    ],
)
def test_a_mistake_is_named(line, message):
    assert_refused(line, message, Path())
