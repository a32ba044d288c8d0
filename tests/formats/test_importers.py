"""Opening the models of neurex, intricate and tensorloop."""

import bz2
import itertools
import json
import math
import os
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from predecessor_files import (
    ACTIVATIONS,
    FLOAT,
    LIST,
    SAVEFILE,
    Intricate,
    Neurex,
    Tensorloop,
    listed,
    struct_schema,
    u64,
)
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom import optim
from gradloom.errors import DataError, RangeError, UsageError
from gradloom.formats.predecessors.tensorloop_tokenizer import TensorloopTokenizer
from gradloom.nn import functional as F

FIXTURES = Path(__file__).parents[1] / "files" / "predecessors"
# The vocabulary is tensorloop's own data, so the repository has no copy of it.
VOCABULARY = Path(__file__).parents[3] / "shared/fixtures/tensorloop/v154_vocabulary.json"


@pytest.fixture
def opened(tmp_path):
    numbers = itertools.count()

    def load(data):
        path = tmp_path / str(next(numbers))  # writing over a file would wait for the disk
        path.write_bytes(data)
        return gl.load(path)

    return load


def assert_close(got, expected):
    assert got.shape == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)


def rows_for(width, seed=1):
    return np.random.default_rng(seed).uniform(-1, 1, (3, width)).astype(np.float32)


def assert_ordinary(model, inputs, expected, folder):
    """It gives the outputs, comes back from our own file, and learns."""
    assert_close(gl.predict(model, inputs), expected)
    gl.save(model, folder / "ours.safetensors")
    again = gl.load(folder / "ours.safetensors")
    assert (repr(again), again.metadata) == (repr(model), model.metadata)
    assert_close(gl.predict(again, inputs), expected)
    optimizer = optim.SGD(again.parameters(), lr=0.01)
    target = np.roll(expected, 1, -1) - 0.5
    before = F.mse_loss(again(inputs), target)
    optimizer.minimize(before)
    assert F.mse_loss(again(inputs), target).item() < before.item()


def test_files_that_neurex_and_intricate_wrote_give_their_outputs(device):
    records = sorted([*FIXTURES.glob("neurex/*.json"), *FIXTURES.glob("intricate/*.json")])
    assert len(records) >= 10
    for path in records:
        record = json.loads(path.read_text())
        model = gl.load(path.with_name(record["model"]))
        assert_close(gl.predict(model, np.array(record["inputs"])), record["outputs"])


def test_a_folder_that_tensorloop_wrote_gives_its_outputs(device):
    folder = FIXTURES / "tensorloop" / "v153_transformer"
    model = gl.load(folder)
    for case in json.loads((folder / "expected.json").read_text())["cases"]:
        logits = gl.predict(model, np.array([case["token_ids"]]))[0]
        # Logits reach 50, where float32 numbers are 4e-6 apart, and tensorloop sums in float64.
        # So their bound follows their size; the probabilities have the usual one.
        assert np.abs(logits - case["logits"]).max() < 1e-6 * np.abs(case["logits"]).max()
        assert_close(ACTIVATIONS["softmax"](logits), case["probs"])


@pytest.mark.skipif(not VOCABULARY.exists(), reason="It needs tensorloop's vocabulary.")
def test_the_tokenizer_repeats_tensorloops():
    record = json.loads((FIXTURES / "tensorloop" / "v154_tokenizer_cases.json").read_bytes())
    vocabulary = json.loads(VOCABULARY.read_bytes())
    tokenizer = TensorloopTokenizer(vocabulary, 1)
    for case in record["cases"]:
        assert tokenizer.encode(case["text"]).tolist() == case["tokenIDs"]
        assert tokenizer.decode(case["tokenIDs"]) == case["decoded"]


def dense_neurex():
    return Neurex(1, 1, 4, 1).dense(5, "relu").dense(4, "softmax").dense(2, "linear")


def pictures_neurex():
    network = Neurex(7, 6, 2).convolution(3, (2, 3), 2, "same", "tanh").pool((3, 2), 1, "same")
    return network.convolution(2, (2, 1), 1, "valid", "sigmoid").dense(3, "softmax")


NEUREX_MODELS = {
    "NRX1": (1, dense_neurex),
    "NRX2": (2, dense_neurex),
    "NRX2 pictures": (2, pictures_neurex),
    "NRX3 pictures": (3, pictures_neurex),
    "NRX4 pictures": (4, pictures_neurex),
    "softmax over a picture": (
        4,
        lambda: (
            Neurex(4, 3, 1).convolution(2, (2, 2), 1, "same", "softmax").pool((2, 2), 2, "same")
        ),
    ),
    "decoder": (
        4,
        lambda: (
            Neurex(1, 1, 3, 1)
            .dense(12, "tanh")
            .reshape(3, 2, 2)
            .convolution(2, (3, 2), 2, "same", "relu", transposed=True)
            .reshape(4, 4, 3)
            .convolution(1, (2, 2), 1, "valid", "linear")
        ),
    ),
    "rnn first": (4, lambda: Neurex(1, 1, 2, 3).recurrent(4, "tanh", True).dense(2, "linear")),
    "rnn on its first step": (4, lambda: Neurex(1, 1, 2, 3).recurrent(4, "tanh", False)),
    "rnn over pixels": (
        4,
        lambda: (
            Neurex(3, 3, 1).convolution(2, (2, 2), 1, "valid", "relu").recurrent(3, "relu", True)
        ),
    ),
    "stacked rnns": (
        4,
        lambda: Neurex(1, 1, 2, 3).recurrent(4, "sigmoid", True).recurrent(3, "softmax", True),
    ),
    "pooling that drops values": (
        4,
        lambda: Neurex(1, 1, 2, 3).pool((1, 1), 1, "same").dense(2, "tanh"),
    ),
}


@pytest.mark.parametrize("name", NEUREX_MODELS)
def test_a_neurex_model_becomes_an_ordinary_one(name, opened, tmp_path):
    version, make = NEUREX_MODELS[name]
    network = make()
    rows = rows_for(math.prod(network.input_shape))
    assert_ordinary(opened(network.file(version)), rows, network.outputs(rows), tmp_path)


@pytest.mark.parametrize("kind", ["convolution", "transposed", "pool"])
def test_every_window_of_neurex(kind, opened):
    rows = rows_for(40) - 1  # negative, so that padding with zeros would show in a maximum
    sizes = [(1, 1), (2, 3), (3, 2), (4, 4), (5, 1), (9, 6)]
    for size, stride, padding in itertools.product(sizes, (1, 2, 3, 7), ("same", "valid", "Same")):
        if padding != "same" and size == (9, 6) and kind != "transposed":
            continue  # it does not fit
        network = Neurex(5, 4, 2)
        if kind == "pool":
            network.pool(size, stride, padding)
        else:
            network.convolution(2, size, stride, padding.lower(), "linear", kind == "transposed")
        assert_close(opened(network.file())(rows), network.outputs(rows))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_neurexs_token_ids_may_be_integers_or_floats(activation, opened, tmp_path):
    network = Neurex(1, 1, 4).embedding(7, 3).recurrent(2, activation, True).dense(2, "sigmoid")
    model, ids = opened(network.file()), np.array([[0, 6, 2, 2], [3, 1, 0, 5]])
    assert_ordinary(model, ids, network.outputs(ids), tmp_path)
    assert_close(model(ids.astype(float)), network.outputs(ids))
    with pytest.raises(RangeError):
        model(ids + 0.5)


def test_neurexs_notes_are_kept_and_importing_draws_nothing(opened):
    gl.seed(0)
    model = opened(dense_neurex().file(task="regression", miscellaneous={"classes": ["é", 2]}))
    notes = {"task": "regression", "miscellaneous": {"classes": ["é", 2]}}
    assert model.metadata == {"imported_from": "neurex NRX4", **notes}
    after_importing = gl.nn.Linear(2, 2).weight.tolist()
    gl.seed(0)
    assert gl.nn.Linear(2, 2).weight.tolist() == after_importing


def test_a_dense_layer_of_neurex_reads_as_many_values_as_it_has_weights_for(opened):
    network, rows = Neurex(1, 1, 2).dense(3, "tanh"), rows_for(8)
    network.layers[0]["weightShape"] = [2, 3]
    model = opened(network.file(input_shape=[1, 1, 2, 4], input_size=8))
    assert_close(model(rows), network.outputs(rows[:, :2]))


def pictures_intricate():
    network = Intricate(20).convolution(5, 4, 3, 2).activation("ReLU").convolution(3, 3, 1, 2)
    return network.activation("SoftMax").dense(3).activation("Sigmoid")


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (pictures_intricate, {}),
        (pictures_intricate, {"compressed": True}),
        (pictures_intricate, {"with_schema": False}),
        (lambda: Intricate(20).dense(1), {"with_schema": False}),
        (lambda: Intricate(20).activation("TanH").convolution(4, 5, 2, 2), {}),
        (lambda: Intricate(20, old=True).dense(4).activation("TanH").activation("SoftMax"), {}),
    ],
)
def test_an_intricate_model_becomes_an_ordinary_one(make, options, opened, tmp_path):
    network, rows = make(), rows_for(20)
    assert_ordinary(opened(network.file(**options)), rows, network.outputs(rows), tmp_path)


def test_intricates_fields_go_by_their_order_and_not_their_names(opened):
    network, rows = pictures_intricate(), rows_for(20)
    renamed = network.file().replace(b"_amount", b"_number").replace(b"_size", b"_span")
    assert_close(opened(renamed)(rows), network.outputs(rows))


IDS = np.array([[1, 10, 3, 3, 0], [4, 2, 7, 9, 8]])


@pytest.mark.parametrize(
    ("written_by", "version"),
    [("1.4", "1.4.5"), ("1.5", None), ("2.1.68", "2.1.68"), ("2.1.69", "2.1.70"), ("2.1.78", None)],
)
def test_a_tensorloop_model_becomes_an_ordinary_one(written_by, version, tmp_path):
    network = Tensorloop(written_by)
    model = gl.load(network.write(tmp_path / "model"), tensorloop_version=version)
    assert_ordinary(model, IDS, network.logits(IDS), tmp_path)


@pytest.mark.parametrize(
    ("sizes", "names", "files"),
    [
        ({"blocks": 3}, {"blocks": ["block8", "block9", "block10"]}, None),
        ({"blocks": 1}, {"blocks": ["transformer_layers"]}, None),
        ({"blocks": 1}, {"blocks": ["."]}, None),
        ({"blocks": 0}, {}, None),
        ({"context": 0}, {"tables": ["vec", "bias", "weights"]}, None),
        ({"context": 11}, {}, None),
        ({"vocab_size": 24}, {}, None),  # its bias is as large as its positions
        ({}, {"tables": ["embedding", "a", "b", "c"]}, None),
        ({}, {"tables": ["a", "b", "c", "d"]}, {"tokens": "a.bin"}),
        ({}, {"blocks": ["low", "high"]}, {"blocks": "low,high"}),
    ],
)
def test_tensorloops_files_are_found_by_size_and_name(sizes, names, files, tmp_path):
    network = Tensorloop("2.1.78", **sizes)
    network.write(tmp_path, **names)
    (tmp_path / "._vec.bin").write_bytes(b"from macOS")
    assert_close(gl.load(tmp_path, files=files)(IDS), network.logits(IDS))
    if files:
        with pytest.raises(UsageError, match="files="):
            gl.load(tmp_path)


def test_a_guess_between_two_versions_is_said_and_a_wrong_version_refused(tmp_path):
    network = Tensorloop("2.1.68")
    with pytest.warns(UserWarning, match="2.1.69"):
        assert_close(gl.load(network.write(tmp_path))(IDS), network.logits(IDS))
    for version in "1.5", "2.1.56", "3.0", "new", 2:
        with pytest.raises(UsageError, match="version"):
            gl.load(tmp_path, tensorloop_version=version)
    with pytest.raises(DataError, match=r"LAYERNORM-1\.bin is missing"):
        gl.load(tmp_path, tensorloop_version="2.2.7")


def test_a_gap_among_the_blocks_is_not_passed_over_in_silence(tmp_path):
    network = Tensorloop("2.1.78")
    network.write(tmp_path, blocks=["block-0", "block-2"])
    with pytest.warns(UserWarning, match="gap: block-0, block-2"):
        assert_close(gl.load(tmp_path)(IDS), network.logits(IDS))


def test_a_stray_file_is_not_passed_over_in_silence(tmp_path):
    network = Tensorloop("2.1.78")
    np.ones(4, np.float32).tofile(network.write(tmp_path) / "final_norm.bin")
    with pytest.raises(UsageError, match="final_norm"):
        gl.load(tmp_path)
    files = {"tokens": "vec.bin", "head_weight": "weights.bin", "head_bias": "bias.bin"}
    assert_close(gl.load(tmp_path, files=files)(IDS), network.logits(IDS))


WORDS = ["zero", "$12", "$130", "<unk>", "ab", "c", ".", "\ud83d", "\ude00", "a", "ab"]


@pytest.mark.parametrize(
    ("version", "text", "ids", "decoded"),
    [
        (1, "AB.c", [10, 6, 5], "Ab. C"),
        (2, "AB.c", [10, 6, 5], "ab. c"),
        (1, "zero", [1, 2], ""),
        (2, "zero\ufeffx", [0, 1, 3, 2], "zero <unk>"),
        (2, "ababc cab", [1, 10, 10, 5, 2, 1, 3, 2], "ababc <unk>"),
        (2, "a😀", [1, 9, 7, 8, 2], "a😀"),
    ],
)
def test_the_tokenizer_follows_each_versions_rules(version, text, ids, decoded):
    tokenizer = TensorloopTokenizer(WORDS, version)
    assert (tokenizer.encode(text).tolist(), tokenizer.decode(ids)) == (ids, decoded)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_vocabulary_becomes_the_models_preprocessing(encoding, tmp_path):
    network, vocabulary = Tensorloop("2.1.78"), tmp_path / "vocabs.json"
    vocabulary.write_text(json.dumps(WORDS), encoding)
    gl.save(gl.load(network.write(tmp_path / "model"), vocabulary=vocabulary), tmp_path / "ours")
    model = gl.load(tmp_path / "ours")
    likeliest = network.logits(np.array([[10, 5]])).argmax(-1)[0]
    assert gl.predict(model, ["ab c"]).tolist() == [[WORDS[number] for number in likeliest]]
    assert isinstance(gl.generate(model, "ab c", max_tokens=8), str)
    vocabulary.write_text(json.dumps([*WORDS, "more"]))
    with pytest.raises(UsageError, match=r"11 tokens.*has 12"):
        gl.load(tmp_path / "model", vocabulary=vocabulary)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dense_neurex().file(2),
        lambda: dense_neurex().file(4),
        lambda: Intricate(2).dense(2).file(),
        lambda: Intricate(2).dense(2).file(compressed=True),
    ],
)
def test_a_file_cut_anywhere_or_lengthened_is_refused(make, opened):
    whole = make()
    for length in range(9, len(whole), 1 if len(whole) < 1000 else 3):
        with pytest.raises(DataError, match="cut short"):
            opened(whole[:length])
    with pytest.raises(DataError, match="other bytes follow"):
        opened(whole + b"\0")


def test_a_folder_with_any_file_cut_or_missing_is_refused(tmp_path):
    for path in list(Tensorloop("2.1.78", blocks=1).write(tmp_path).rglob("*.bin")):
        whole = path.read_bytes()
        for length in 0, len(whole) - 1, len(whole) - 4:
            path.write_bytes(whole[:length])
            with pytest.raises(DataError, match="Cannot import"):
                gl.load(tmp_path)
        path.unlink()
        if path.name != "posVec.bin":  # a model need not have one
            with pytest.raises(DataError, match="Cannot import"):
                gl.load(tmp_path)
        path.write_bytes(whole)


@pytest.mark.skipif(os.name != "posix", reason="needs links")
def test_no_path_leads_out_of_a_tensorloop_folder(tmp_path):
    folder = Tensorloop("1.5").write(tmp_path / "model")
    for name in "vectors.bin", "block-1":
        (folder / name).rename(tmp_path / name)
        (folder / name).symlink_to(tmp_path / name)
        with pytest.raises(DataError, match="leads out of the folder"):
            gl.load(folder)
        (folder / name).unlink()
        if name == "vectors.bin":
            with pytest.raises(DataError, match="leads out of the folder"):
                gl.load(folder, files={"tokens": "../vectors.bin"})
        (tmp_path / name).rename(folder / name)


def with_layer(network, number, **changes):
    network.layers[number] |= changes
    return network.file()


def zeros_packed(megabytes):
    packer = zlib.compressobj(1)
    return b"".join([*(packer.compress(bytes(2**20)) for _ in range(megabytes)), packer.flush()])


def with_tensors(data, tensors):
    return data[: 9 + struct.unpack("<I", data[5:9])[0]] + tensors


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def savefile(body):
    return SAVEFILE + b"\0" + body


UNSOUND = {
    "only NRX1 to NRX4": lambda: b"NRX5\5" + bytes(9),
    "marked both": lambda: b"NRX4\3" + bytes(9),
    "zlib data is corrupt": lambda: b"NRX2\2" + bytes(9),
    "not JSON": lambda: b"NRX2\2" + zlib.compress(b"[" * 100_000),
    "not an object": lambda: b"NRX2\2" + zlib.compress(b"[]"),
    "unpacks to more than its limit of 33,554,432": lambda: b"NRX3\3" + zeros_packed(40),
    "lists and strings.*limit is 4,000,000": lambda: b"NRX3\3" + zlib.compress(b"[" * 4_000_001),
    "description alone needs": lambda: b"NRX4\4\xff\xff\xff\xff" + bytes(9),
    "declared size": lambda: dense_neurex().file(weightLengths=[10**9]),
    "lengths of its tensors": lambda: dense_neurex().file(weightLengths=[-1]),
    "unpacks to more than its limit of 236": lambda: with_tensors(
        dense_neurex().file(), zeros_packed(3)
    ),
    "but it declares": lambda: dense_neurex().file(biasLengths=[5, 4, 3]),
    "had diverged": lambda: dense_neurex().file(2, biases=[[None] * 5, [0] * 4, [0] * 2]),
    "not lists of numbers": lambda: dense_neurex().file(2, weights=[[[1], [1, 2]]]),
    "no layers": lambda: dense_neurex().file(layers=[]),
    "more weights than layers": lambda: dense_neurex().file(layers=dense_neurex().layers[:2]),
    "limit is 1,000": lambda: dense_neurex().file(layers=[{}] * 1001),
    "nested past": lambda: dense_neurex().file(miscellaneous=nested(40)),
    "layer 2.*'flatten_layer'": lambda: with_layer(dense_neurex(), 1, layer_name="flatten_layer"),
    "'swish'": lambda: with_layer(dense_neurex(), 0, activation_function_name="swish"),
    r"needs weights of shape \(4, 99999\)": lambda: with_layer(dense_neurex(), 0, layer_size=99999),
    "layer_size is 5.0": lambda: with_layer(dense_neurex(), 0, layer_size=5.0),
    "no pooling": lambda: with_layer(pictures_neurex(), 1, outputShape=[9, 9, 3]),
    "takes 72 values": lambda: with_layer(pictures_neurex(), 0, inputShape=[6, 6, 2]),
    "larger than its input": lambda: (
        Neurex(2, 2, 1).convolution(1, (3, 3), 1, "valid", "relu").file()
    ),
    "size of its result": lambda: (
        Neurex(9, 9, 1).convolution(1, (1, 1), 10**6, "same", "relu", transposed=True).file()
    ),
    "container version 1": lambda: b"savefile\0\1" + bytes(9),
    "holds no model": lambda: savefile(struct_schema("Game", score=FLOAT) + bytes(4)),
    "depth of its schema": lambda: savefile(struct_schema("Model", layers=LIST * 5000)),
    "more items than": lambda: savefile(struct_schema("Model", layers=LIST + b"\6") + u64(2**60)),
    "declares 4,398,046,511,104 bytes": lambda: savefile(
        struct_schema("Model", layers=LIST + FLOAT) + u64(2**40)
    ),
    "before init": lambda: savefile(listed([b"\0" + u64(2, 2, 0, 0, 0)])),
    "not 9,999 rows": lambda: savefile(listed([b"\0" + u64(9999, 9999, 1, 0, 0, 0)])),
    "layer 2.*takes 4 values": lambda: savefile(listed([b"\2" + u64(3), b"\2" + u64(4)])),
    "variant 9": lambda: savefile(listed([b"\x09"])),
    "unpacks to more": lambda: SAVEFILE + b"\1" + bz2.compress(bytes(2**25 + 1)),
}


@pytest.mark.parametrize("message", UNSOUND)
def test_an_unsound_file_is_refused_before_memory_is_taken(message, opened):
    data = UNSOUND[message]()
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"Cannot import .*{message}"):
            opened(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 12 * 2**20


def test_options_that_do_not_apply_are_refused(tmp_path):
    (tmp_path / "model.nrx").write_bytes(dense_neurex().file())
    with pytest.raises(UsageError, match="for tensorloop's folders"):
        gl.load(tmp_path / "model.nrx", tensorloop_version="1.5")
    with pytest.raises(UsageError, match="into= is for"):
        gl.load(tmp_path / "model.nrx", into=gl.nn.ReLU())
    with pytest.raises(UsageError, match="The roles are"):
        gl.load(tmp_path, files={"token": "a.bin"})
