"""No picture or array row that a model has learnt validates its further training."""

from pathlib import Path

import numpy as np
import pytest
from command_line import results, run, succeed, working_in
from picture_samples import colour_folder

import gradloom as gl
from gradloom.data.arrays.examples import divide, read_parts


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with working_in(tmp_path):
        yield tmp_path


def contents(pictures):
    return {pixels.tobytes() for pixels in pictures.pixels}


@pytest.mark.parametrize("change", ["one more", "renamed", "a limit", "folders merged"])
def test_pictures(folder, change):
    colour_folder(folder / "in/train", {"red": 30, "blue": 20})
    if change == "folders merged":
        colour_folder(folder / "in/val", {"red": 5, "blue": 5}, seed=1)
    first = gl.data.images("in")
    if change == "one more":
        colour_folder(folder / "new", {"red": 1}, seed=1)
        Path("new/red/0.png").rename("in/train/red/00.png")
    for file in list(Path("in").glob("val/*/*" if change != "renamed" else "train/*/1*")):
        file.rename(Path("in/train", file.parent.name, f"moved-{file.name}"))
    limit = 15 if change == "a limit" else None
    learnt, preprocessing = contents(first.train), first.preprocessing
    for seed in 0, 1:
        again = gl.data.images("in/train", preprocessing=preprocessing, limit=limit, seed=seed)
        assert len(again.validation) >= 3 and not contents(again.validation) & learnt
        learnt, preprocessing = learnt | contents(again.train), again.preprocessing


def test_evaluate_repeats_the_split_of_further_training(folder):
    colour_folder(folder / "in", {"red": 15, "blue": 15})
    succeed("train in --model mlp --steps 1 --out m")
    colour_folder(folder / "new", {"red": 1}, seed=1)
    Path("new/red/0.png").rename("in/red/00.png")
    assert "of these pictures, so the scores flatter it" in succeed("evaluate m in").err
    trained = results("train in --model m --steps 1 --out m2")
    assert results("evaluate m2 in")["loss"] == pytest.approx(trained["val_loss"], abs=1e-5)
    assert "flatter" not in succeed("evaluate m2 in").err


@pytest.mark.parametrize("targets", [lambda x: x.argmax(1), lambda x: x.sum(1)])
def test_arrays(targets):
    x = np.random.default_rng(0).normal(size=(160, 3))
    learnt, start = set(), ""
    # One row more; then more in front, in another type.
    for number, rows in enumerate([x[9:159], x[9:], x.astype("f4")]):
        np.savez("a.npz", x=rows, y=targets(rows))
        trained = results(f"train a.npz {start} --steps 2 --out m{number}")
        assert results(f"evaluate m{number} a.npz")["loss"] == pytest.approx(
            trained["val_loss"], rel=1e-4
        )
        split = gl.load(f"m{number}").preprocessing.split
        train, held_out, _ = divide(read_parts(Path("a.npz"), None), "a.npz", 0, split)
        assert len(held_out.rows) > 20 and not learnt & set(rows[held_out.rows, 0].astype("f4"))
        learnt |= set(rows[train.rows, 0].astype("f4"))
        start = f"--model m{number}"


def test_new_rows_of_a_few_coarse_features_are_not_taken_for_old_ones():
    x = np.random.default_rng(0).integers(2, size=(260, 3))
    np.savez("a.npz", x=x[:200], y=x[:200, 0])
    np.savez("b.npz", x=x[200:], y=x[200:, 0])
    succeed("train a.npz --steps 1 --out m")
    assert "and 12 for validation" in succeed("train b.npz --model m --steps 1").err


def test_nothing_new_is_refused_and_an_unknown_past_is_warned_of():
    x = np.random.default_rng(0).normal(size=(60, 3))
    np.savez("a.npz", x_train=x[:40], y_train=x[:40].sum(1), x_val=x[40:], y_val=x[40:].sum(1))
    np.savez("learnt.npz", x=x[:40], y=x[:40].sum(1))
    succeed("train a.npz --steps 1 --out m")
    assert "none is left to validate on" in run("train learnt.npz --model m --steps 1").err
    assert "about 40 of these rows" in succeed("evaluate m learnt.npz").err
    np.savez("new.npz", x=x + 1, y=x.sum(1))
    assert "flatter" not in succeed("evaluate m new.npz").err
    model = gl.load("m")
    model.preprocessing.split = None
    gl.save(model, "older")
    assert "does not say which examples" in succeed("train learnt.npz --model older --steps 1").err
