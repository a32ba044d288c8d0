"""Pictures of more than 8 bits share one scale, and copies stay on one side of the split."""

import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
from browser import chromium, page  # noqa: F401
from command_line import column, predictions, results, working_in
from picture_samples import colour_folder, write
from PIL import Image

import gradloom as gl
from gradloom import nn
from gradloom.data import ImagePreprocessing
from gradloom.data.images.folder import _Decoded
from gradloom.errors import DataError

# ruff: noqa: F811 (a fixture's name is repeated by the tests that take it)

ADAM7 = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]


def write_png(path, values, interlaced=False):
    """Pillow writes no 16-bit colour. The rows take turns with the first four filters."""
    height, width, channels = values.shape
    stored = b""
    for left, top, across, down in ADAM7 if interlaced else [(0, 0, 1, 1)]:
        part = np.ascontiguousarray(values[top::down, left::across], ">u2")
        rows = part.view(np.uint8).reshape(len(part), -1).astype(int)
        before, above = np.pad(rows, [(0, 0), (2 * channels, 0)]), np.pad(rows, [(1, 0), (0, 0)])
        for y, row in enumerate(rows):
            a, b = before[y, : len(row)], above[y]
            stored += bytes([y % 4, *(row - [0, a, b, (a + b) // 2][y % 4]) % 256])
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, interlaced)
    content = b"\x89PNG\r\n\x1a\n"
    for body in b"IHDR" + header, b"IDAT" + zlib.compress(stored), b"IEND":
        content += struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write_tiff(path, values, order, is_compressed):
    height, width, _ = values.shape
    strip = values.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 262: 2}
    tags |= {273: 8 + 2 + 9 * 12 + 4, 277: 3, 278: height, 279: len(strip)}
    content = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    content += b"".join(struct.pack(f"{order}HHIHH", x, 3, 1, y, 0) for x, y in tags.items())
    path.write_bytes(content + bytes(4) + strip)
    return path


def scenes(count=6):
    """Bytes by file name. The classes differ in brightness alone, and "dark" reaches only 1."""
    generator = np.random.default_rng(0)
    made = {}
    for name, most in ("dark", 1), ("dim", 60), ("light", 255):
        for number in range(count):
            made[f"{name}/{number}"] = generator.integers(0, most + 1, (8, 8))
            made[f"{name}/{number}"][0, :2] = 0, most
    return made


def seen(preprocessing, raw):
    standardized = preprocessing.inputs(raw)
    return np.rint((standardized * (preprocessing.std or 1) + (preprocessing.mean or 0)) * 255)


@pytest.mark.parametrize(
    ("suffix", "dtype", "factor", "offset"),
    [
        ("png", "u2", 1, 0),
        ("png", "u2", 4, 0),
        ("png", "u2", 16, 0),
        ("png", "u2", 257, 0),
        ("tif", ">u2", 16, 0),
        ("pgm", "u2", 16, 0),
        ("tif", "u2", 1, 29000),  # a thermal camera
        ("tif", "i4", 16, 0),
        ("tif", "i4", 12, -1024),  # a CT scanner
        ("tif", "i4", 10**6, 0),
        ("tif", "f4", 1 / 255, 0),
        ("tif", "f4", 1, 0),
        ("tif", "f4", 1e-6, -1e-4),
    ],
)
def test_every_picture_is_on_one_scale_in_training_and_in_use(
    tmp_path, suffix, dtype, factor, offset
):
    truth = scenes()
    for name, pixels in truth.items():
        write(tmp_path / f"in/{name}.{suffix}", (pixels * factor + offset).astype(dtype))
    data = gl.data.images(tmp_path / "in")
    gl.save(nn.Linear(1, 1), tmp_path / "model", preprocessing=data.preprocessing)
    stored = gl.load(tmp_path / "model").preprocessing
    assert len(data.train) + len(data.validation) == len(truth)
    for part in data.train, data.validation:
        for file, pixels in zip(part.files, part.pixels, strict=True):
            expected = truth[f"{file.parent.name}/{file.stem}"]
            np.testing.assert_array_equal(pixels[..., 0], expected)
            with Image.open(file) as image:
                for raw in file, image, np.asarray(image)[None]:
                    np.testing.assert_array_equal(seen(stored, raw)[0], pixels)

    shutil.rmtree(tmp_path / "in/light")
    further = gl.data.images(tmp_path / "in", preprocessing=stored)
    assert further.preprocessing.value_ranges == stored.value_ranges
    assert further.train.pixels.max() == 60


def test_deep_colour_keeps_its_low_bits(tmp_path):
    truth = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3))
    deep, opaque = truth * 16 + 5, np.full((8, 8, 1), 65535)
    files = [
        write_png(tmp_path / "a/0.png", deep[0]),
        write_png(tmp_path / "a/1.png", deep[1], interlaced=True),
        write_png(tmp_path / "a/2.png", np.dstack([deep[2], opaque])),
        write_png(tmp_path / "b/3.png", np.dstack([deep[3, ..., :1], opaque])),
        write_tiff(tmp_path / "b/4.tif", deep[4], "<", False),
        write_tiff(tmp_path / "b/5.tif", deep[5], ">", False),
        write_tiff(tmp_path / "b/6.tif", deep[6], "<", True),
        write_tiff(tmp_path / "b/7.tif", deep[7], ">", True),
    ]
    truth[3] = truth[3, ..., :1]
    preprocessing = gl.data.images(tmp_path).preprocessing
    np.testing.assert_array_equal(seen(preprocessing, files), truth)
    with Image.open(files[0]) as image:
        for _ in range(2):  # the second time, Pillow has loaded it
            np.testing.assert_array_equal(seen(preprocessing, image)[0], truth[0])


def test_depths_mix_and_a_hot_pixel_flattens_nothing(tmp_path):
    truth = scenes(15)
    for at, (name, pixels) in enumerate(truth.items()):
        values = [(pixels * 16).astype("u2"), pixels.astype("u1"), (pixels / 255).astype("f4")]
        write(tmp_path / f"{name}.tif", values[0 if at % 5 > 1 else at % 5 + 1])
    write(tmp_path / "light/hot.png", np.where(np.eye(8), 65535, 800).astype("u2"))
    preprocessing = gl.data.images(tmp_path).preprocessing
    files = [tmp_path / f"{name}.tif" for name in truth]
    np.testing.assert_array_equal(seen(preprocessing, files)[..., 0], list(truth.values()))
    hot = seen(preprocessing, tmp_path / "light/hot.png")[0, ..., 0]
    np.testing.assert_array_equal(hot, np.where(np.eye(8), 255, 50))


def test_arrays_of_other_types_and_a_model_without_ranges(tmp_path):
    pixels = scenes()["light/0"][None, ..., None]
    deep = ImagePreprocessing((8, 8, 1), ["a"], value_ranges={"integer": (0, 4095)})
    for raw in pixels.astype("u1"), pixels * 16, pixels * 16.0, pixels / 255:
        np.testing.assert_array_equal(seen(deep, raw), pixels)
    file = write(tmp_path / "a.png", (pixels[0, ..., 0] * 16).astype("u2"))
    np.testing.assert_array_equal(seen(ImagePreprocessing((8, 8, 1), ["a"]), file), pixels >> 4)
    for ranges in {"integer": (1, 1)}, {"deep": (0, 1)}, {"float": (0, np.nan)}, (0, 1):
        with pytest.raises(DataError, match="value_ranges"):
            ImagePreprocessing((8, 8, 1), ["a"], value_ranges=ranges)


def test_the_commands_learn_8_bit_values_in_16_bit_files(tmp_path):
    for name, pixels in scenes(10).items():
        write(tmp_path / f"in/{name}.png", pixels.astype("u2"))
    shutil.copy(tmp_path / "in/dim/0.png", tmp_path / "in/dim/copy.png")
    with working_in(tmp_path):
        trained = results("train in --model mlp --epochs 25 --out m")
        assert trained["val_accuracy"] == 1
        assert results("evaluate m in")["loss"] == pytest.approx(trained["val_loss"], abs=1e-5)
        assert set(column(predictions("m in/dim"), "prediction")) == {"dim"}


@pytest.mark.parametrize("black_and_white", [(0, 4095), (1000, 1200)])
def test_the_web_page_sees_the_same_pixels(page, tmp_path, black_and_white):
    gl.use_device("reference")
    model = nn.Sequential(nn.Flatten(), nn.Linear(6 * 7 * 3, 3))
    ranges = {"integer": black_and_white}
    model.preprocessing = ImagePreprocessing((6, 7, 3), ["a", "b", "c"], value_ranges=ranges)
    gl.export_web(model, tmp_path / "web")
    page.goto((tmp_path / "web/index.html").as_uri())
    page.wait_for_selector("#main:visible")
    black, white = black_and_white
    values = np.random.default_rng(0).integers(black, white + 50, (11, 13, 3))
    exif = Image.Exif()
    exif[0x0112] = 6
    for file in (
        write(tmp_path / "turned.png", np.sort(values[..., 0]).astype("u2"), exif=exif),
        write_png(tmp_path / "colour.png", values, interlaced=True),
        write_png(tmp_path / "alpha.png", np.dstack([values, (values[..., 0] % 2) * 65535])),
        write(tmp_path / "bytes.png", values.astype("u1")),
    ):
        page.set_input_files("input", file)
        page.wait_for_selector(f"figcaption:text-is('{file.name}')")
        outputs = page.evaluate(
            "model.predict(document.querySelector('input').files[0]).then((x) => [...x.outputs])"
        )
        np.testing.assert_allclose(outputs, model(model.preprocessing.inputs(file))[0], atol=1e-4)


def test_a_model_without_a_range_gets_one_from_a_new_folder(tmp_path):
    for name, pixels in scenes().items():
        write(tmp_path / f"bytes/{name}.png", pixels.astype("u1"))
        write(tmp_path / f"deep/{name}.tif", (pixels * 16).astype("u2"))
    with working_in(tmp_path):
        results("train bytes --model mlp --steps 1 --out m")
        results("train deep --model m --steps 1 --out further --keep-trained")
    assert gl.load(tmp_path / "further").preprocessing.value_ranges == {"integer": (0, 4095)}


def test_a_checkpoint_resumes_with_the_first_releases_scale_and_split(tmp_path, monkeypatch):
    for name, pixels in scenes().items():
        for ending in "", "-copy":
            write(tmp_path / f"in/{name}{ending}.png", (pixels * 16).astype("u2"))
    line = "train in --model mlp --steps 4 --out m"
    with working_in(tmp_path):
        with monkeypatch.context() as patch:
            # The first release measured no range and knew no copies. Its checkpoint is left behind.
            decoding = sys.modules["gradloom.data.images.decoding"]
            patch.setattr(decoding, "measured_ranges", lambda _: {})
            patch.setattr(_Decoded, "originals", lambda self: np.arange(len(self.files)))
            patch.setattr(
                sys.modules["gradloom.cli.train"], "end_checkpoint", lambda *_, **__: None
            )
            first = results(line)
        (tmp_path / "m").unlink()
        assert results(f"{line} --resume")["val_loss"] == first["val_loss"]
        assert results("evaluate m in")["loss"] == pytest.approx(first["val_loss"], abs=1e-5)


def contents(part):
    return {pixels.tobytes() for pixels in part.pixels}


@pytest.mark.parametrize("seed", range(3))
def test_copies_stay_on_one_side_whatever_their_format(tmp_path, seed):
    for file in list(colour_folder(tmp_path).glob("*/*.png")):
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
        with Image.open(file) as image:
            image.save(file.with_suffix(".bmp"))
    data = gl.data.images(tmp_path, seed=seed)
    assert (len(data.train), len(data.validation)) == (36, 9)
    assert not contents(data.train) & contents(data.validation)
    further = gl.data.images(tmp_path, preprocessing=data.preprocessing, seed=9)
    assert further.validation.files == data.validation.files


def test_copies_across_the_users_own_split_are_counted(tmp_path):
    colour_folder(tmp_path / "train")
    colour_folder(tmp_path / "val", {"red": 2, "blue": 2}, seed=1)
    shutil.copy(tmp_path / "val/red/0.png", tmp_path / "train/red/leak.png")
    data = gl.data.images(tmp_path)
    assert (len(data.train), len(data.validation)) == (16, 4)
    assert "1 are also among the training pictures" in data.description
