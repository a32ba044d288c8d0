"""Pictures as phones save them, and answers from a table of file names."""

import numpy as np
import pandas as pd
import pillow_heif
import pytest
from command_line import predictions, results, run
from PIL import Image

import gradloom as gl

COUNT = 60


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Picture n has the brightness 4n."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for n in range(COUNT):
        Image.new("L", (4, 4), 4 * n).save(tmp_path / "photos" / f"IMG_{n}.png")
    return tmp_path / "photos"


def test_a_heic_photograph_stands_upright(tmp_path):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32, :, 0] = upright[32:, :16, 2] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone that was held upright stores the picture on its side
    stored = pillow_heif.from_pillow(Image.fromarray(np.rot90(upright)))
    stored.save(tmp_path / "IMG_1.HEIC", quality=-1, chroma=444, exif=exif.tobytes())
    preprocessing = gl.data.ImagePreprocessing((64, 32, 3), ["a", "b"])
    np.testing.assert_allclose(preprocessing.inputs(tmp_path)[0], upright / 255, atol=0.02)


@pytest.mark.parametrize("name", ["IMG_{}.png", "img_{}", "photos\\IMG_{}.PNG"])
def test_each_picture_gets_its_own_row_s_class(folder, name):
    order = np.random.default_rng(0).permutation(COUNT + 2)[1:]
    table = {"shade": np.where(order < 30, "dark", "light"), "file": [*map(name.format, order)]}
    data = gl.data.images(folder, labels=table)
    assert data.preprocessing.labels == ("dark", "light")
    for part in data.train, data.validation:
        np.testing.assert_array_equal(part.labels, part.pixels[:, 0, 0, 0] >= 120)
    assert "2 rows whose picture is not in" in data.description
    assert "Left out, as in no class: 1," in data.description


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"file": ["IMG_1", "IMG_1", "IMG_2"], "is": ["a", "b", "a"]}, "one row for each"),
        ({"file": ["IMG_0", "IMG_2"], "is": ["a", "b"]}, "IMG_0.png or"),
        ({"file": ["x.png", "y.png"], "is": ["a", "b"]}, "names any of the pictures"),
        ({"file": ["IMG_1", "IMG_2"], "is": ["a", "b"], "age": [3, 4]}, "--target"),
    ],
)
def test_what_a_table_leaves_open_is_named(folder, table, cause):
    Image.new("L", (4, 4)).save(folder / "IMG_0.tif")
    with pytest.raises(gl.GradloomError, match=cause):
        gl.data.images(folder, labels=table)


def test_a_number_is_predicted_in_its_own_units(folder):
    numbers = 1000 + 2.5 * np.arange(COUNT)
    names = [f"IMG_{n}.png" for n in range(COUNT)]
    pd.DataFrame({"file": names, "lux": numbers}).to_csv("lux.csv", index=False)
    model = "lux.safetensors"
    trained = results(f"train photos --labels lux.csv --model mlp --device reference --out {model}")
    scores = results(f"evaluate {model} photos --labels lux.csv --device reference")
    assert scores["r2"] == pytest.approx(trained["val_r2"], abs=1e-4) and scores["r2"] > 0.95
    found = predictions(f"{model} photos/IMG_30.png --device reference")
    assert float(found[0]["prediction"]) == pytest.approx(1075, abs=8)
    assert "--labels" in run(f"evaluate {model} photos").err
