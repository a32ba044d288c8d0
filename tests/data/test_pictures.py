"""Folders of pictures: decoding, classes and parts, flips and shifts, predicting and sorting."""

import json
import os
import shutil
import struct
import zlib

import numpy as np
import pytest
from picture_samples import colour_folder, write
from PIL import Image

import gradloom as gl
from gradloom import nn, optim
from gradloom.data import ImagePreprocessing
from gradloom.data.images.examples import Pictures
from gradloom.data.images.folder import pictures_to_evaluate
from gradloom.data.images.sorting import require_outside
from gradloom.data.preprocessing import preprocessing_from_config
from gradloom.data.splitting import stratified_split
from gradloom.errors import DataError, UsageError
from gradloom.nn import functional as F

# Six flat blocks, so that every turn differs and JPEG changes little.
BLOCKS = [[[250, 0, 0], [0, 250, 0], [0, 0, 250]], [[250, 250, 0], [20, 20, 20], [130, 130, 130]]]
SCENE = np.array(BLOCKS, np.uint8).repeat(16, 0).repeat(16, 1)
GREY = np.rint(SCENE @ [0.299, 0.587, 0.114]).astype(np.uint8)


def seen(picture, shape=SCENE.shape):
    return np.rint(ImagePreprocessing(shape, ["a"]).inputs(picture)[0] * 255)


def png(width, height, depth, colour_type, rows=b""):
    def chunk(kind, data):
        body = kind + data
        return struct.pack(">I", len(data)) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.png", "RGB", {}, 0),
        ("a.png", "RGBA", {}, 0),
        ("a.png", "P", {}, 0),
        ("a.gif", "P", {}, 0),
        ("a.bmp", "RGB", {}, 0),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("a.tif", "CMYK", {}, 0),
        ("a.jpg", "CMYK", {"quality": 100}, 2),
        ("a.JPG", "RGB", {"quality": 100, "subsampling": 0, "progressive": True}, 2),
        ("misnamed.jpg", "RGB", {"format": "PNG"}, 0),
    ],
)
def test_formats_and_modes_give_the_same_pixels(tmp_path, name, mode, options, tolerance):
    image = Image.fromarray(SCENE).convert(mode, palette=Image.Palette.ADAPTIVE)
    path = write(tmp_path / name, image, **options)
    assert np.abs(seen(path) - SCENE).max() <= tolerance
    assert np.abs(seen(path, (32, 48, 1))[..., 0] - GREY).max() <= tolerance


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", GREY),
        ("a.png", GREY.astype(np.uint16) * 257),
        ("a.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("a.pgm", GREY.astype(np.uint16) * 257),
        ("a.tif", GREY.astype(np.int32)),
        ("a.tif", GREY.astype(np.float32) / 255),
    ],
)
def test_grey_of_any_depth(tmp_path, values, name):
    np.testing.assert_array_equal(seen(write(tmp_path / name, values)), np.dstack([GREY] * 3))


def test_sixteen_bit_colour(tmp_path):
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in SCENE)
    (tmp_path / "a.png").write_bytes(png(48, 32, 16, 2, rows))
    np.testing.assert_array_equal(seen(tmp_path / "a.png"), SCENE)


def test_transparency_shows_white(tmp_path):
    alpha = np.random.default_rng(0).integers(0, 256, (32, 48, 1), np.uint8)
    for name, colour in ("rgba", SCENE), ("la", GREY[..., None]):
        path = write(tmp_path / f"{name}.png", np.dstack([colour, alpha]))
        expected = np.rint(colour * (alpha / 255) + (255 - alpha))
        np.testing.assert_array_equal(seen(path), np.broadcast_to(expected, SCENE.shape))
    palette = Image.fromarray(SCENE).convert("P", palette=Image.Palette.ADAPTIVE)
    pixels = seen(write(tmp_path / "a.gif", palette, transparency=palette.getpixel((0, 0))))
    assert (pixels[:16, :16] == 255).all() and (pixels[16:] == SCENE[16:]).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_exif_orientation(tmp_path, suffix):
    # From the EXIF standard: which sides of the scene the stored first row and column are.
    transposed = SCENE.swapaxes(0, 1)
    stored = [SCENE, SCENE[:, ::-1], SCENE[::-1, ::-1], SCENE[::-1]]
    stored += [transposed, transposed[::-1], transposed[::-1, ::-1], transposed[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        options = {"quality": 100, "subsampling": 0} if suffix == "jpg" else {}
        path = tmp_path / "ab"[orientation % 2] / f"{orientation}.{suffix}"
        write(path, pixels, exif=exif, **options)
        assert np.abs(seen(path) - SCENE).max() <= 2, orientation
    assert gl.data.images(tmp_path).preprocessing.shape == SCENE.shape


def test_resizing_averages_as_pytorch_does():
    torch = pytest.importorskip("torch")
    pixels = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    expected = torch.nn.functional.interpolate(
        torch.tensor(pixels).permute(2, 0, 1)[None].float(),
        (9, 11),
        mode="bilinear",
        antialias=True,
    )
    found = seen(Image.fromarray(pixels), (9, 11, 3))
    np.testing.assert_allclose(found, expected[0].permute(1, 2, 0), atol=1)  # two roundings


def test_classes_split_and_batches(tmp_path):
    data = gl.data.images(colour_folder(tmp_path))
    assert data.preprocessing.labels == ("blue", "red")
    assert np.bincount(data.train.labels).tolist() == [4, 8]
    assert np.bincount(data.validation.labels).tolist() == [1, 2]
    assert not set(data.train.files) & set(data.validation.files)
    assert data.train.pixels.dtype == np.uint8
    assert "blue (4), red (8)" in data.description
    (images,), labels = next(data.train.batches(100))
    assert [file.parent.name == "red" for file in data.train.files] == labels.tolist()
    stored = np.stack([Image.open(file) for file in data.train.files]) / 255
    expected = (stored - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(images, expected, atol=1e-6)
    np.testing.assert_array_equal(images, data.preprocessing.inputs(data.train.files))
    assert gl.data.images(tmp_path).validation.files == data.validation.files
    assert gl.data.images(tmp_path, seed=1).validation.files != data.validation.files
    limited = gl.data.images(tmp_path, limit=4, size=(3, 5))
    assert np.bincount([*limited.train.labels, *limited.validation.labels]).tolist() == [4, 4]
    assert limited.train.pixels.shape[1:] == (3, 5, 3)


def test_the_split_is_stratified_and_never_changes():
    labels = np.repeat([0, 1, 2], [100, 10, 1])
    kept, held_out = stratified_split(labels, 0.2, 0)
    assert np.bincount(labels[held_out]).tolist() == [20, 2]
    assert sorted([*kept, *held_out]) == list(range(111))
    assert len(stratified_split(np.arange(100) // 2, 0.2, 0)[1]) == 20
    # RandomState(0).permutation(10) begins with 2 and 8.
    assert stratified_split(np.zeros(10), 0.2, 0)[1].tolist() == [2, 8]


def test_default_size_and_colour(tmp_path):
    def shape(name, *sizes):
        for number, size in enumerate(sizes * 2):
            for label in "ab":
                write(tmp_path / name / label / f"{number}.png", Image.new("RGB", size, name))
        return gl.data.images(tmp_path / name).preprocessing.shape

    assert shape("grey", (30, 20)) == (20, 30, 1)
    assert shape("red", (640, 160)) == (80, 320, 3)
    assert shape("blue", (400, 300), (300, 400)) == (160, 160, 3)
    assert gl.data.images(tmp_path / "grey", channels=3).train.pixels.shape[-1] == 3
    as_grey = gl.data.images(tmp_path / "red", channels=1, size=1)
    assert as_grey.train.pixels.shape[-1] == 1 and (as_grey.train.pixels == 76).all()
    with pytest.raises(UsageError, match="Leave out"):
        gl.data.images(tmp_path / "red", size=2, preprocessing=as_grey.preprocessing)


def test_stray_files_are_ignored_and_unreadable_pictures_named(tmp_path):
    clean = gl.data.images(colour_folder(tmp_path))
    for name in "red/Thumbs.db", "red/._0.png", "red/notes", "__MACOSX/red/0.png", "docs/a.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("stray")
    write(tmp_path / "cover.png", SCENE)
    whole = write(tmp_path / "red/cut.jpg", SCENE, quality=100).read_bytes()
    bad = {
        "cut.jpg": (whole[:-100], "truncated"),
        "empty.png": (b"", "damaged"),
        "new.jxl": (b"\xff\x0a" + bytes(20), "JPEG XL"),
        "bomb.png": (png(100_000, 100_000, 1, 0), "128,000,000 pixels"),
        "large.png": (png(12_000, 12_000, 1, 0), "128,000,000 pixels"),
    }
    for name, (content, _) in bad.items():
        (tmp_path / "red" / name).write_bytes(content)
    with pytest.warns(UserWarning, match="5 pictures(.|\n)*cut.jpg") as caught:
        data = gl.data.images(tmp_path, size=8)
    assert len(caught) == 1
    assert all(
        bad[file.name][1].lower() in reason.lower() for file, reason in data.unreadable.items()
    )
    assert "cover.png" in data.description and "bomb.png" in data.description
    np.testing.assert_array_equal(
        np.bincount(data.train.labels), np.bincount(clean.train.labels), strict=True
    )


@pytest.mark.skipif(os.name != "posix", reason="It makes links and a pipe.")
def test_links_pipes_deep_folders_and_missing_suffixes(tmp_path):
    colour_folder(tmp_path)
    (tmp_path / "red/up").symlink_to(tmp_path)
    (tmp_path / "red/gone.png").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "red/pipe.png")
    write(tmp_path / "blue/2024/may/download", SCENE, format="JPEG")
    with pytest.warns(UserWarning, match="2 pictures"):
        data = gl.data.images(tmp_path)
    assert len(data.train) + len(data.validation) == 16


@pytest.mark.parametrize(
    ("train", "held_out", "unused"),
    [
        ("train", "test", None),
        ("Train", "val", "test"),
        ("archive/training_set", "archive/test_set", None),
        ("seg_train/seg_train", "seg_test/seg_test", None),
    ],
)
def test_parts_above_the_classes(tmp_path, train, held_out, unused):
    colour_folder(tmp_path / train)
    colour_folder(tmp_path / held_out, {"Red": 2})
    if unused:
        colour_folder(tmp_path / unused, {"blue": 3})
    data = gl.data.images(tmp_path)
    assert len(data.train) == 15 and data.validation.labels.tolist() == [1, 1]
    scored, _, _ = pictures_to_evaluate(tmp_path, data.preprocessing)
    assert scored.labels.tolist() == ([0, 0, 0] if unused else [1, 1])


def test_class_names(tmp_path):
    colour_folder(tmp_path, {"train": 3, "test tube": 3, "cafe\u0301": 3})
    assert gl.data.images(tmp_path).preprocessing.labels == ("caf\u00e9", "test tube", "train")


def test_evaluation_finds_the_held_out_part_again(tmp_path):
    data = gl.data.images(colour_folder(tmp_path / "old"), seed=3, limit=8)
    stored = preprocessing_from_config(json.loads(json.dumps(data.preprocessing.to_config())))
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    scored, description, _ = pictures_to_evaluate(moved, stored)
    np.testing.assert_array_equal(scored.pixels, data.validation.pixels)
    assert "held out" in description
    assert len(pictures_to_evaluate(moved, stored, everything=True)[0]) == 15
    assert len(pictures_to_evaluate(colour_folder(tmp_path / "b", {"red": 4}), stored)[0]) == 4
    for limit in None, 8:  # training further keeps the split
        further = gl.data.images(moved, preprocessing=stored, limit=limit)
        np.testing.assert_array_equal(further.validation.pixels, data.validation.pixels)


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ({}, {}, "no pictures"),
        ({"red": 3}, {}, "one class only, 'red'"),
        ({".": 3}, {}, "have no classes"),
        ({"train": 3, "test": 3}, {}, "have no classes"),
        ({"red": 1, "blue": 1}, {}, "none to validate"),
        ({"train/red": 2, "train/blue": 2, "test/green": 1}, {}, "class 'green'"),
        ({"train/red": 2, "train/blue": 2, "bus": 2}, {}, "may be the training part"),
        ({"train/red": 2, "val/red": 2, "valid/red": 2}, {}, "Both"),
        ({"red": 2, "blue": 2}, {"size": 0}, "image size"),
        ({"red": 2, "blue": 2}, {"size": 10**6}, "4096"),
        ({"red": 2, "blue": 2}, {"limit": 0}, "limit"),
    ],
)
def test_folders_that_cannot_train(tmp_path, layout, options, message):
    if layout:
        colour_folder(tmp_path, layout)
    with pytest.raises(gl.GradloomError, match=message):
        gl.data.images(tmp_path, **options)


def test_stored_preprocessing():
    first_form = {"kind": "images", "shape": [2, 2, 1], "labels": [0, 1]}
    assert preprocessing_from_config(first_form).to_config() == first_form
    for change in {"mean": [0, 0]}, {"std": [0]}, {"mean": [float("nan")]}, {"split": {"seed": 1}}:
        with pytest.raises(DataError):
            preprocessing_from_config(first_form | change)


def test_flips_and_shifts(device):
    count, side = 60, 16
    pixels = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    preprocessing = ImagePreprocessing((side, side, 3), ["a"])
    data = Pictures(pixels, np.zeros(count, "i4"), [], preprocessing, flip=True, shift=True)

    @gl.compile
    def augmented(pixels, labels):
        return data.augment(data.pick([pixels, labels], gl.arange(count))[0])[0]

    def changes():
        found = []
        for before, after in zip(pixels, augmented(*data.arrays).numpy(), strict=True):
            padded = np.pad(before, [(1, 1), (1, 1), (0, 0)], "edge") / 255
            (change,) = [
                (y, x, step)
                for y, x in np.ndindex(3, 3)
                for step in (1, -1)
                if np.allclose(padded[:, ::step][y : y + side, x : x + side], after, atol=1e-6)
            ]
            found.append(change)
        return found

    first = changes()
    assert [len(set(values)) for values in zip(*first, strict=True)] == [3, 3, 2]
    assert changes() != first
    gl.seed(0)
    assert changes() == first


def test_only_training_steps_are_augmented(tmp_path):
    gl.use_device("reference")
    for label in "ab":
        for number in range(10):
            write(tmp_path / label / f"{number}.png", np.array([[0, 255]], np.uint8))
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2))
    frozen = optim.SGD(model.parameters(), lr=0.0)
    for flip in True, False:
        gl.seed(0)
        data = gl.data.images(tmp_path, flip=flip)
        plain = gl.evaluate(model, next(data.train.batches(99)), loss=F.cross_entropy)["loss"]
        assert gl.evaluate(model, data.train, loss=F.cross_entropy)["loss"] == pytest.approx(plain)
        history = gl.fit(model, data.train, loss=F.cross_entropy, optimizer=frozen, progress=False)
        assert (history["loss"][0] != pytest.approx(plain)) == flip


def test_predicting_files_and_folders(tmp_path):
    gl.use_device("reference")
    folder = colour_folder(tmp_path / "new", {"blue": 2, "red": 2}, shape=(5, 9))
    model = nn.Sequential(nn.Flatten(), nn.Linear(3, 3))
    model[1].load_state_dict({"weight": np.eye(3), "bias": np.zeros(3)})
    gl.save(model, tmp_path / "m", ImagePreprocessing((1, 1, 3), ["red", "green", "blue"]))
    model = gl.load(tmp_path / "m")
    assert gl.predict(model, folder, batch_size=3).tolist() == ["blue", "blue", "red", "red"]
    assert gl.predict(model, str(folder / "red/0.png")).tolist() == ["red"]
    green = Image.new("RGB", (4, 4), (0, 255, 0))
    result = gl.predict(model, [green, folder / "red/0.png"], details=True)
    assert result.answers.tolist() == ["green", "red"] and result.files is None
    np.testing.assert_allclose(result.probabilities[0], np.exp([0, 1, 0]) / (2 + np.e), 1e-6)

    (folder / "red/00.png").write_text("no picture")
    result = gl.predict(model, folder, batch_size=2, details=True)
    assert result.answers.tolist() == ["blue", "blue", "red", None, "red"]
    assert list(result.unreadable) == [3] and result.files[3].name == "00.png"
    assert np.isnan(result.probabilities).all(1).tolist() == [False, False, False, True, False]
    assert result.labels == ("red", "green", "blue")
    with pytest.warns(UserWarning, match="00.png"):
        assert gl.predict(model, folder)[3] is None
    with pytest.raises(DataError, match=r"00\.png"):
        gl.predict(model, folder / "red/00.png")
    with pytest.raises(DataError, match="no picture or folder"):
        gl.predict(model, folder / "absent.png")
    with pytest.raises(UsageError, match="reads files"):
        gl.predict(nn.Flatten(), folder)


def test_sorting_loses_and_overwrites_nothing(tmp_path):
    files = sorted(colour_folder(tmp_path / "in", {"red": 2, "blue": 1}).glob("*/*"))
    (tmp_path / "out/x").mkdir(parents=True)
    (tmp_path / "out/x/0.png").write_text("mine")
    for _ in range(2):  # the second run finds its copies
        copies = gl.data.sort_images(files, ["x", "x", None], tmp_path / "out")
        assert [copy and copy.name for copy in copies] == ["0 (2).png", "0 (3).png", None]
    assert [copy.read_bytes() for copy in copies[:2]] == [file.read_bytes() for file in files[:2]]
    assert (tmp_path / "out/x/0.png").read_text() == "mine"
    with pytest.raises(DataError, match="Cannot copy"):
        gl.data.sort_images([tmp_path / "absent.png"], ["x"], tmp_path / "out")
    assert len(list((tmp_path / "out/x").iterdir())) == 3
    with pytest.raises(UsageError, match="inside"):
        require_outside(tmp_path / "in", tmp_path / "in/sorted")


def test_a_label_is_never_a_path(tmp_path):
    file = write(tmp_path / "a.png", SCENE)
    out = tmp_path / "deep/out"
    labels = ["..", ".", "", "../up", str(tmp_path), "a/b", "a\\b", "C:", "NUL", "\0", "é" * 300, 7]
    copies = gl.data.sort_images([file] * len(labels), labels, out)
    assert {copy.resolve().parent.parent for copy in copies} == {out.resolve()}
    assert len({copy.parent for copy in copies}) == len(labels)
