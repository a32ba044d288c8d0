"""Readers, named data sets and stored preprocessing."""

import codecs
import gzip
import hashlib
import http.server
import json
import struct
import threading
import tracemalloc
import unicodedata

import numpy as np
import pytest
from sample_data import FASHION_MNIST, SHAKESPEARE, idx_bytes, require, stripes, write_part

import gradloom as gl
from gradloom.data import CharacterTokenizer, ImagePreprocessing
from gradloom.data.arrays import named
from gradloom.data.decoding import read_text
from gradloom.data.preprocessing import preprocessing_from_config

# Preprocessing.


def test_the_tokenizer_numbers_characters_by_code_point_and_back():
    tokenizer = CharacterTokenizer.from_text("b\U0001f600aé a")
    ids = tokenizer.encode("a \U0001f600é")
    assert tokenizer.vocab_size == 5
    assert ids.dtype == np.int32 and ids.tolist() == [1, 0, 4, 3]
    assert tokenizer.decode(ids) == "a \U0001f600é"
    assert tokenizer.decode(tokenizer.encode("")) == tokenizer.decode([]) == ""


@pytest.mark.parametrize("character", ["b", "\0", "z", "\U0001f600"])
def test_an_unknown_character_is_named_with_its_line(character):
    with pytest.raises(gl.GradloomError, match=rf"U\+{ord(character):04X}, on line 2"):
        CharacterTokenizer("ca\n").encode(f"a\nc{character}")


@pytest.mark.parametrize("token", [-1, 2])
def test_an_unknown_token_is_refused(token):
    with pytest.raises(gl.GradloomError, match=f"from 0 to 1, but got {token}"):
        CharacterTokenizer("ab").decode([0, token])


@pytest.mark.parametrize(
    ("config", "expected"),
    [  # Model files hold exactly these, so they may never change.
        ({"kind": "characters", "characters": "b\na"}, CharacterTokenizer("b\na")),
        (
            {"kind": "images", "shape": [2, 3, 1], "labels": [0, 1]},
            ImagePreprocessing((2, 3, 1), range(2)),
        ),
        (
            {"kind": "images", "shape": [2, 3, 3], "labels": ["cat", "dog"]},
            ImagePreprocessing((2, 3, 3), ("cat", "dog")),
        ),
    ],
)
def test_stored_configs(config, expected):
    assert json.loads(json.dumps(expected.to_config())) == config
    assert preprocessing_from_config(config) == expected


@pytest.mark.parametrize(
    "config",
    [
        None,
        [],
        {},
        {"kind": ["characters"]},
        {"kind": "sound"},
        {"kind": "characters"},
        {"kind": "characters", "characters": ""},
        {"kind": "characters", "characters": "aa"},
        {"kind": "characters", "characters": ["a"]},
        {"kind": "characters", "characters": "a", "lower_case": True},
        {"kind": "images", "shape": [2, 2], "labels": [0]},
        {"kind": "images", "shape": [2, 2, 0], "labels": [0]},
        {"kind": "images", "shape": [2, 2, 1.0], "labels": [0]},
        {"kind": "images", "shape": [2, 2, 1], "labels": []},
        {"kind": "images", "shape": [2, 2, 1], "labels": "ab"},
        {"kind": "images", "shape": [2, 2, 1], "labels": [0, "a"]},
        {"kind": "images", "shape": [2, 2, 1], "labels": [[0]]},
    ],
)
def test_a_damaged_config_is_refused(config):
    with pytest.raises(gl.GradloomError):
        preprocessing_from_config(config)


def test_images_are_scaled_once_and_checked():
    preprocessing = ImagePreprocessing((1, 2, 1), [0, 1])
    scaled = preprocessing.inputs(np.array([[[51, 255]]], np.uint8))
    np.testing.assert_array_equal(scaled, np.float32([[[[0.2], [1.0]]]]), strict=True)
    np.testing.assert_array_equal(preprocessing.inputs(scaled), scaled)
    with pytest.raises(gl.GradloomError, match="reach 255"):
        preprocessing.inputs(scaled * 255)
    with pytest.raises(gl.GradloomError, match=r"\[count, 1, 2, 1\].*\(1, 2, 2\)"):
        preprocessing.inputs(np.zeros((1, 2, 2)))


# Text.

STORY = "Zoë paid 5 € at the café.\nIt rained\tall day.\n\n" * 10


def text_of(path):
    data = gl.data.text(path, context=8)
    return data.preprocessing.decode(np.concatenate([data.train.tokens, data.validation.tokens]))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "a.txt").write_bytes(STORY.replace("\n", line_end).encode(encoding))
    assert text_of(tmp_path / "a.txt") == STORY


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("line", ["{}\xa0€", "£{}", "{} °C ±½", "Þórður {} ação"])
def test_text_that_is_no_prose_keeps_its_letters(tmp_path, encoding, line):
    text = "".join(line.format(number) + "\n" for number in range(60))
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert text_of(tmp_path / "a.txt") == text


def test_accents_stored_apart_join_their_letters(tmp_path):
    (tmp_path / "a.txt").write_bytes(unicodedata.normalize("NFD", STORY).encode())
    assert text_of(tmp_path / "a.txt") == STORY


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_in_another_script(tmp_path, encoding):
    story = "Жили-были дед да внучка.\n" * 10
    (tmp_path / "a.txt").write_bytes(story.encode(encoding))
    assert text_of(tmp_path / "a.txt") == story


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"Too short.", "too short: it has 10 characters"),
        (b"Long enough, but not for this context.", "at most 33"),
        (gzip.compress(STORY.encode()), "binary"),
        (np.random.default_rng(0).bytes(5000), "binary"),
        (bytes(1000), "binary"),
        (STORY.encode() + b"\0", "zero byte on line 31"),
        (STORY.encode() + b"\xe2\x82", "damaged"),
        (STORY.encode("utf-16")[:-1], "UTF-16"),
        ("Жили-были дед да внучка.\n".encode("cp1251") * 10, "save it as UTF-8"),
    ],
    ids=range(11),
)
def test_unusable_text_is_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(gl.GradloomError, match=message):
        gl.data.text(tmp_path / "a.txt")


def test_a_missing_text_is_named(tmp_path):
    with pytest.raises(gl.GradloomError, match=r"Cannot read .*absent\.txt"):
        gl.data.text(tmp_path / "absent.txt")


@pytest.fixture
def counting(tmp_path):
    """A text whose tokens are 0 to 199, in order."""
    (tmp_path / "a.txt").write_text("".join(chr(0x4E00 + n) for n in range(200)), "utf-8")
    return tmp_path / "a.txt"


def test_validation_is_consecutive_windows_of_the_last_tenth(counting):
    (((inputs,), targets),) = gl.data.text(counting, context=6).validation.batches(100)
    np.testing.assert_array_equal(inputs, np.arange(180, 198).reshape(3, 6))
    np.testing.assert_array_equal(targets, inputs + 1)


def test_a_held_out_part_shorter_than_the_context_is_one_window(counting):
    (((inputs,), _),) = gl.data.text(counting, context=64).validation.batches(100)
    assert inputs.tolist() == [list(range(180, 199))]


def test_training_windows_start_anywhere_and_never_reach_the_held_out_part(counting):
    gl.seed(0)
    windows = gl.data.text(counting, context=6).train
    starts = set()
    for _ in range(100):
        for (inputs,), targets in windows.batches(8, shuffle=True):
            assert inputs.shape == (8, 6)
            np.testing.assert_array_equal(targets, inputs[:, :1] + np.arange(1, 7))
            starts.update(inputs[:, 0].tolist())
    assert starts == set(range(180 - 6))


def test_a_given_tokenizer_is_kept(tmp_path):
    (tmp_path / "a.txt").write_text("ab" * 50)
    data = gl.data.text(tmp_path / "a.txt", tokenizer=CharacterTokenizer("cba"))
    assert data.train.tokens[:2].tolist() == [2, 1]


@pytest.mark.skipif(not SHAKESPEARE.exists(), reason="It needs shared/data.")
def test_shakespeare():
    data = gl.data.text(SHAKESPEARE)
    assert data.preprocessing.vocab_size == 65
    assert (len(data.train.tokens), len(data.validation.tokens)) == (1_003_854, 111_540)


# IDX files.

IMAGES, LABELS = stripes(6)


def assert_is_the_sample(part):
    np.testing.assert_array_equal(part[0], IMAGES[..., None] / np.float32(255), strict=True)
    np.testing.assert_array_equal(part[1], LABELS.astype(np.int32), strict=True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "pattern",
    [
        "{part}-{role}-idx{axes}-ubyte",
        "{part}-{role}-idx{axes}-ubyte.gz",
        "{part}-{role}.idx{axes}-ubyte",
        "emnist-digits-{part}-{role}-idx{axes}-ubyte.gz",
        "{part}_{role}.IDX",
    ],
)
@pytest.mark.parametrize("test_name", ["t10k", "test"])
def test_idx_files_by_any_usual_name(tmp_path, pack, pattern, test_name):
    for part, count in ("train", 6), (test_name, 2):
        for role, array in ("images", IMAGES), ("labels", LABELS):
            name = pattern.format(part=part, role=role, axes=array.ndim)
            (tmp_path / name).write_bytes(pack(idx_bytes(array[:count])))
    (tmp_path / "labels.txt").write_text("stray")
    (tmp_path / "._train-images-idx3-ubyte").write_text("stray")
    train, test = gl.data.idx(tmp_path)
    assert_is_the_sample(train)
    assert test[0].shape == (2, 8, 8, 1)


def test_idx_without_a_test_part_and_beside_its_own_archives(tmp_path):
    write_part(tmp_path, "train", IMAGES, LABELS)
    train, test = gl.data.idx(write_part(tmp_path, "train", IMAGES, LABELS, ".gz"))
    assert_is_the_sample(train)
    assert test is None


def test_idx_with_channels_floats_and_wide_labels(tmp_path):
    images = np.random.default_rng(0).random((2, 4, 5, 3), np.float32)
    train, _ = gl.data.idx(write_part(tmp_path, "train", images, np.int32([0, 300])))
    np.testing.assert_array_equal(train[0], images, strict=True)
    assert train[1].tolist() == [0, 300]


def declaring(*shape):
    return struct.pack(f">2xBB{len(shape)}I", 8, len(shape), *shape)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file"),
        (b"<html>Not found</html>", "not an IDX file"),
        (b"\0\0\x08\xff", "not an IDX file"),
        (idx_bytes(IMAGES)[:10], "cut short"),
        (idx_bytes(IMAGES)[:-1], "cut short"),
        (gzip.compress(idx_bytes(IMAGES))[:-20], "cut short"),
        (gzip.compress(idx_bytes(IMAGES))[:-8] + bytes(8), "damaged"),
        (idx_bytes(IMAGES) + b"\0", "more than its declared shape"),
        (gzip.compress(idx_bytes(IMAGES) + bytes(10**7)), "more than its declared shape"),
        (declaring(2**32 - 1, 2**32 - 1, 28), "past the limit"),
        (declaring(0, 2**32 - 1, 2**32 - 1), "past the limit"),
        (declaring(2_000_000, 28, 28), "cut short"),
        (gzip.compress(declaring(2_000_000, 28, 28) + bytes(10**7)), "cut short"),
        (declaring(0, 28, 28), r"shape \(0, 28, 28\)"),
        (idx_bytes(LABELS), r"\[count, height, width\]"),
        (idx_bytes(IMAGES[:5]), "each of the 5 images"),
    ],
    ids=range(16),
)
def test_a_bad_idx_file_is_refused_without_much_memory(tmp_path, content, message):
    write_part(tmp_path, "train", IMAGES, LABELS)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(gl.GradloomError, match=message):
            gl.data.idx(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_folders_that_are_no_data_set(tmp_path):
    def refused(folder, message):
        with pytest.raises(gl.GradloomError, match=message):
            gl.data.idx(folder)

    refused(tmp_path / "absent", "Cannot read")
    refused(tmp_path, "no IDX files")
    refused(
        write_part(tmp_path / "a", "train", IMAGES[:1], np.int32([2**30])), "Number the classes"
    )
    refused(write_part(tmp_path, "t10k", *stripes(3, side=6)), "nothing to train on")
    refused(write_part(tmp_path, "train", IMAGES, LABELS), r"\(8, 8, 1\).*\(6, 6, 1\)")
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    refused(tmp_path, "no file of labels")
    refused(write_part(tmp_path, "other-train", IMAGES, LABELS), "two files of train images")


# Named data sets.


def test_fashion_mnist():
    require(FASHION_MNIST)
    (images, labels), test = gl.data.fashion_mnist()
    assert (images.shape, images.dtype) == ((60_000, 28, 28, 1), np.float32)
    assert (images.min(), images.max()) == (0, 1)
    assert np.bincount(labels).tolist() == [6000] * 10
    assert len(test[0]) == len(test[1]) == 10_000


@pytest.fixture
def mirrors(tmp_path, monkeypatch):
    """Points "mnist" at two mirrors on a server of our own, `first` and `second`."""
    published = write_part(tmp_path / "published", "train", IMAGES, LABELS, ".gz")
    write_part(published, "t10k", IMAGES, LABELS, ".gz")
    contents = {name: (published / name).read_bytes() for name in named._FILE_NAMES}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, mirror, name = self.path.split("/")
            server.requests.append(mirror)
            fault, body = server.faults.get(mirror), contents[name]
            if fault == "absent":
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"cut": body[:-5], "changed": body[::-1], None: body}[fault])

        def log_message(self, *arguments):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.faults = [], {}
    server.cache = tmp_path / "cache" / "datasets" / "mnist"
    source = named.Source(
        tuple(f"http://127.0.0.1:{server.server_port}/{name}" for name in ("first", "second")),
        tuple((len(body), hashlib.sha256(body).hexdigest()) for body in contents.values()),
    )
    monkeypatch.setitem(named.SOURCES, "mnist", source)
    monkeypatch.setattr(named, "_SYSTEM_FOLDER", tmp_path / "system")
    monkeypatch.setenv("GRADLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_happens_once_and_a_damaged_copy_is_replaced(mirrors, capsys):
    assert_is_the_sample(gl.data.mnist()[0])
    gl.data.mnist()
    assert mirrors.requests == ["first"] * 4
    (mirrors.cache / "t10k-images-idx3-ubyte.gz").write_bytes(b"damaged")
    assert_is_the_sample(gl.data.mnist()[1])
    assert len(mirrors.requests) == 5
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("fault", ["absent", "cut", "changed"])
def test_a_failed_download_leaves_nothing_and_the_next_mirror_is_tried(mirrors, fault):
    mirrors.faults.update(first=fault, second=fault)
    with pytest.raises(gl.GradloomError, match=r"Cannot download train-images.*put it in"):
        gl.data.mnist()
    assert list(mirrors.cache.iterdir()) == []
    del mirrors.faults["second"]
    assert_is_the_sample(gl.data.mnist()[0])


def test_a_cache_that_cannot_be_written_names_the_setting(mirrors, tmp_path):
    (tmp_path / "cache").write_text("a file, not a folder")
    with pytest.raises(gl.GradloomError, match="GRADLOOM_CACHE"):
        gl.data.mnist()
    assert mirrors.requests == []


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "line",
    [
        "{},{}\n",
        "{}\t{}\r\n",
        "À¡÷÷÷É÷ÀÀ,¿÷Î÷÷÷ÀÉÀ,{}{}\n",
        "東京,{}{}\n",
        "一{}二{}\n",
        "ǅ{}…{} ",
        "A{}|{}\n",
    ],
)
@pytest.mark.parametrize("count", [10, 300])
def test_the_byte_order_of_unmarked_utf_16_is_found(tmp_path, encoding, line, count):
    text = "".join(line.format(number, number * 7) for number in range(count))
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.txt") == text.replace("\r", "")
