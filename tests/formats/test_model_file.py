"""Saving and loading models, and refusing files that are not sound."""

import contextlib
import errno
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from small_runs import on_reference  # noqa: F401
from stored_examples import later_layers, small_layers

import gradloom as gl
from gradloom import nn
from gradloom.data import CharacterTokenizer, ImagePreprocessing
from gradloom.errors import DataError, DTypeError, ShapeError, UsageError
from gradloom.formats import architecture
from gradloom.formats.loading import load
from gradloom.formats.model_file import MODEL_FILE, save
from gradloom.models import GPT
from gradloom.nn import initial
from gradloom.outputs import writing

FILES = Path(__file__).parents[1] / "files"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def values(model):
    return {name: value.tolist() for name, value in model.state_dict().items()}


def every_layer():
    """The model in files/layers-v1.safetensors."""
    shared = nn.Linear(4, 4)
    images = nn.Sequential(
        nn.Conv2d(1, 2, (3, 2), stride=(1, 2), padding=1, dilation=(2, 1), bias=False),
        nn.ReLU(),
        nn.Conv2d(2, 1, 3, padding="same"),
        nn.MaxPool2d(2, padding=1),
        nn.Flatten(),
        nn.Sequential({"first": shared, "gelu": nn.GELU("tanh"), "again": shared}),
        nn.Dropout(0.25),
        nn.LayerNorm(4, eps=0.01, bias=False),
        nn.RMSNorm([4]),
    )
    images[0].weight.requires_grad = False
    return nn.ModuleList(
        [
            images,
            nn.Embedding(3, 4),
            nn.MultiheadAttention(4, 2, 0.1, kdim=3),
            nn.CrossEntropyLoss(ignore_index=2),
            nn.MSELoss(reduction="sum"),
        ]
    )


class Net(nn.Module):
    def __init__(self, width=3):
        self.embedding = nn.Embedding(4, width)
        self.head = nn.Linear(width, 4)
        self.head.weight = self.embedding.weight
        self.count, self.pixels = nn.Buffer(0), nn.Buffer(np.zeros(2, np.uint8))
        self.mask, self.nothing = nn.Buffer([False, False]), nn.Buffer(np.zeros((0, 2)))


def test_a_model_of_built_in_layers_comes_back_by_itself(path):
    model = every_layer()
    save(model, path)
    loaded = load(str(path))
    assert (repr(loaded), values(loaded)) == (repr(model), values(model))
    assert loaded[0][5].first is loaded[0][5].again
    assert [name for name, x in loaded.named_parameters() if not x.requires_grad] == ["0.0.weight"]
    assert model.training and not any(module.training for module in loaded.modules())
    assert loaded.preprocessing is None


def test_every_stored_type_comes_back_and_none_has_vanished(path):
    """Files hold the names of these types and their arguments, so the lists only grow."""
    model = nn.ModuleList(small_layers())
    save(model, path)
    for loaded in load(path), load(FILES / "every-type-v1.safetensors"):
        assert repr(loaded) == repr(model)
        assert [name for name, _ in loaded.named_buffers()] == list(dict(model.named_buffers()))
    assert values(load(path)) == values(model)
    save(nn.ModuleList(later_layers()), path)
    assert repr(load(path)) == repr(nn.ModuleList(later_layers()))
    assert {"ResNet18", "VGG16"} <= set(architecture.stored_types())  # too large to keep in a file


def test_no_argument_makes_a_layer_take_memory_or_go_on_for_ever(monkeypatch):
    monkeypatch.setattr(architecture, "MOST_PARTS", 300)
    with initial.shapes_only():
        layers = [*small_layers(), *later_layers(), gl.models.ResNet18(), gl.models.VGG16()]
    descriptions = [architecture.describe(layer) for layer in layers]
    tracemalloc.start()
    try:
        for description in descriptions:
            for name, value in description.get("arguments", {}).items():
                if type(value) in (int, list):
                    huge = 2**24 if type(value) is int else [2**24, *value[1:]]
                    arguments = description["arguments"] | {name: huge}
                    with contextlib.suppress(DataError):
                        architecture.build(description | {"arguments": arguments})
                    assert tracemalloc.get_traced_memory()[1] < 2**22, (description, name)
    finally:
        tracemalloc.stop()


def test_running_statistics_stay_buffers_and_stay_frozen(path):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    model(np.float32([[1, 2], [3, 8]]))
    model[0].freeze()
    save(model, path)
    loaded = load(path).train()
    assert values(loaded) == values(model) and len(loaded.buffers()) == 6
    loaded(np.float32([[0, 0], [5, 1]]))
    assert values(loaded[0]) == values(model[0]) and values(loaded[1]) != values(model[1])


def test_metadata_comes_back_and_never_costs_the_model(path):
    model = nn.Linear(1, 1)
    model.metadata = {"author": "é", "scores": [0.5, None]}
    save(model, path)
    assert load(path).metadata == model.metadata
    model.metadata = {"when": object()}
    with pytest.warns(UserWarning, match="left out"):
        save(model, path)
    assert (load(path).metadata, values(load(path))) == (None, values(model))


def test_weights_changed_on_a_device_are_saved(device, path):
    model = nn.Linear(3, 3)
    expected = model.weight.numpy().T
    gl.compile(lambda: model.weight.assign(model.weight.T))()
    save(model, path)
    np.testing.assert_array_equal(load(path).weight, expected)


def test_files_of_format_version_1_still_open():
    """These files are never written again: they stand for those that users have."""
    expected = json.loads((FILES / "outputs-v1.json").read_text())
    layers = load(FILES / "layers-v1.safetensors")
    assert repr(layers) == repr(every_layer())
    assert layers.preprocessing == ImagePreprocessing((4, 4, 1), ["a", "b", "c", "d"])
    assert layers[0][5].first is layers[0][5].again and not layers[0][0].weight.requires_grad
    images = np.linspace(-3, 3, 16).reshape(1, 4, 4, 1)
    np.testing.assert_allclose(layers[0](images), expected["layers"], atol=1e-5)
    gpt = load(FILES / "gpt-v1.safetensors")
    assert gpt.head.weight is gpt.token_embedding.weight
    np.testing.assert_allclose(
        gpt(gpt.preprocessing.encode("aé\n")[None]), expected["gpt"], atol=1e-5
    )


def test_ties_are_those_of_the_saved_model(path):
    model = nn.Sequential(GPT(5, 4, 1, 1, 4), nn.Linear(4, 5), GPT(5, 4, 1, 1, 4))
    model[1].weight = model[0].head.weight
    model[2].head.weight = nn.Parameter(np.ones((5, 4)))
    model.append(model[0].final_norm)
    save(model, path)
    loaded = load(path)
    assert values(loaded) == values(model)
    assert loaded[1].weight is loaded[0].head.weight is loaded[0].token_embedding.weight
    assert loaded[2].head.weight is not loaded[2].token_embedding.weight
    assert loaded[3] is loaded[0].final_norm
    assert len(safetensors.numpy.load_file(path)) == len(model.parameters())


def test_preprocessing_is_the_argument_or_else_the_models_own(path):
    model = nn.ReLU()
    model.preprocessing = CharacterTokenizer("ab\ud800")
    save(model, path)
    assert load(path).preprocessing == model.preprocessing
    save(model, path, preprocessing=CharacterTokenizer("xyz"))
    assert load(path, into=nn.ReLU()).preprocessing == CharacterTokenizer("xyz")
    assert model.preprocessing == CharacterTokenizer("ab\ud800")


def test_equal_models_give_equal_bytes_and_loading_draws_nothing(path, tmp_path):
    save(every_layer(), path)
    gl.seed(1)
    save(load(path), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    after_loading = values(nn.Linear(2, 2))
    gl.seed(1)
    assert values(nn.Linear(2, 2)) == after_loading


def test_a_users_class_loads_into_a_model(path):
    model, target = Net(), Net()
    model.count += 7
    model.pixels += 200
    model.mask.assign([True, False])
    model.head.bias.requires_grad = False
    save(model, path)
    weight = target.head.weight
    assert load(path, into=target) is target
    assert values(target) == values(model)
    assert target.head.weight is weight is target.embedding.weight
    assert weight.requires_grad and not target.head.bias.requires_grad and not target.training


def test_loading_tied_weights_into_an_untied_model_warns(path):
    save(Net(), path)
    target = Net()
    target.head = nn.Linear(3, 4)
    with pytest.warns(UserWarning, match="Tie them"):
        load(path, into=target)
    assert target.head.weight.tolist() == target.embedding.weight.tolist()


def changed(model, name, value):
    setattr(model, name, value)
    return model


def nested(depth):
    return nn.Sequential(nested(depth - 1)) if depth else nn.ReLU()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Net, "class Net"),
        (lambda: nn.Sequential(nn.ReLU(), Net()), "class Net"),
        (lambda: type("Linear", (nn.Linear,), {"__module__": "mine"})(2, 2), "class Linear"),
        (lambda: changed(GPT(5, 4, 1, 1, 4), "head", nn.Linear(4, 2)), "changed"),
        (lambda: changed(GPT(5, 4, 1, 1, 4), "drop", nn.Dropout(0.5)), "changed"),
        (lambda: changed(nn.Linear(2, 2), "weight", nn.Parameter(np.ones((2, 3)))), "changed"),
        (lambda: changed(nn.ReLU(), "scale", nn.Buffer(1.0)), "changed"),
        (lambda: changed(nn.ReLU(), "forward", gl.tanh), "changed"),
        (lambda: changed(nn.Dropout(), "p", np.float32(0.1)), "no file can describe"),
        (lambda: GPT(5, 4, 1, 1, 4).blocks, "Block"),
        (lambda: nested(40), "nested"),
    ],
)
def test_a_model_that_would_not_come_back_the_same_needs_into(path, make, reason):
    model = make()
    save(model, path)
    with pytest.raises(UsageError, match=f"{reason}.*into=model"):
        load(path)
    assert values(load(path, into=make())) == values(model)


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: Net(width=2), r"\(4, 2\) in the model.*\(4, 3\)"), (every_layer, "no value for")],
)
def test_a_model_that_does_not_fit_is_left_alone(path, make, message):
    save(Net(), path, CharacterTokenizer("a"))
    target = make()
    before = values(target)
    with pytest.raises(ShapeError, match=message):
        load(path, into=target)
    assert (values(target), target.training, target.preprocessing) == (before, True, None)


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(path, monkeypatch):
    def fill_the_disk(arrays, temporary, metadata):
        temporary.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save(nn.Linear(2, 2), path)
    before = path.read_bytes()
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(DataError, match="No space left"):
        save(nn.Linear(2, 2), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_clears_away_what_a_killed_process_left(path):
    script = (
        "import os, pathlib, sys; from gradloom.outputs import Kind, writing\n"
        "with writing(pathlib.Path(sys.argv[1]), Kind(name='note')): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    left = list(path.parent.iterdir())
    with writing(path.with_name("other"), MODEL_FILE) as in_use:
        in_use.touch()
        save(nn.ReLU(), path.with_name("third"))
        assert in_use.exists() and left and not any(x.exists() for x in left)


@pytest.mark.skipif(os.name != "posix", reason="only there can a folder be synced")
def test_the_file_and_then_its_folder_are_synced(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file), path.exists())))
    save(nn.ReLU(), path)
    expected = [(path.stat().st_ino, False), (path.parent.stat().st_ino, True)]
    assert [(status.st_ino, renamed) for status, renamed in synced] == expected


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_saving_respects_permissions_and_links(path, tmp_path):
    plain, link = tmp_path / "plain", tmp_path / "link"
    plain.touch()
    save(nn.ReLU(), path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    save(nn.GELU(), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert isinstance(load(path), nn.GELU)


class OwnTokenizer(CharacterTokenizer):
    pass


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda path: save(Net().state_dict(), path), DTypeError, "model itself"),
        (lambda path: save(Net(), None), DTypeError, "path"),
        (lambda path: save(Net(), path, {"a": 1}), DTypeError, "preprocessing.*dict"),
        (lambda path: save(Net(), path, OwnTokenizer("a")), DTypeError, "OwnTokenizer"),
        (lambda path: save(Net(), path.parent), DataError, "folder"),
        (lambda path: save(Net(), path / "deeper"), DataError, "folder exists"),
        (lambda path: load(path), DataError, "does not exist"),
        (lambda path: load(path.parent), UsageError, "no .bin files"),
        (lambda path: load(path, into=Net), DTypeError, r"into=Net\(\)"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(path, call, error, message):
    with pytest.raises(error, match=message):
        call(path)
    assert not list(path.parent.iterdir())


def test_a_file_cut_anywhere_is_refused(path):
    save(nn.Linear(2, 2), path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(DataError, match=r"truncated|not a model file"):
            load(path)


def test_foreign_files_are_told_apart(path):
    path.write_text("sepal,petal\n1,2\n")
    with pytest.raises(DataError, match="not safetensors"):
        load(path)
    safetensors.numpy.save_file({"weight": np.ones(1)}, path)
    with pytest.raises(DataError, match="load_state_dict"):
        load(path)


def layer(name, **arguments):
    return {"type": name, "arguments": arguments}


def sequence(*layers):
    return {"type": "Sequential", "layers": dict(enumerate(layers))}


def doubling(times):
    """A few lines that stand for 2 ** times layers."""
    twice = [sequence(*[{"same_as": str(number)}] * 2) for number in range(times)]
    return sequence(layer("ReLU"), *twice)


def write(path, weight=None, **fields):
    header = {
        "format_version": 1,
        "architecture": layer("Linear", in_features=2, out_features=1, bias=False),
        "ties": {},
        "frozen": [],
        "preprocessing": None,
        **fields,
    }
    arrays = {"weight": np.float32([[1, 2]]) if weight is None else weight}
    safetensors.numpy.save_file(arrays, path, {"gradloom": json.dumps(header)})


def test_notes_from_a_later_version_are_passed_over(path):
    write(path, trained_for="a night")
    assert load(path)([3.0, 4.0]).item() == 11


def huge_gpt(layers):
    return layer("GPT", vocab_size=9999, context=9999, layers=layers, heads=1, width=9999)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format_version": 2, "ties": 0}, "version 2.*Upgrade"),
        ({"format_version": "1"}, "format version is '1'"),
        ({"ties": []}, "needs the fields"),
        ({"ties": {"other": "absent"}}, "'absent'"),
        ({"ties": {"weight": "weight"}}, "both stored and tied"),
        ({"ties": {"__class__": "weight"}}, "has no '__class__'"),
        ({"frozen": [[]]}, "does not hold"),
        ({"preprocessing": {"kind": "audio"}}, "'audio'"),
        ({"weight": np.ones((1, 2))}, "F64"),
        ({"weight": np.ones((1, 2), np.int32)}, "int32"),
        ({"architecture": layer("os.system")}, "unknown type 'os.system'"),
        ({"architecture": layer("ReLU", slope=0.1)}, r"\['slope'\].*Upgrade"),
        ({"architecture": {**layer("ReLU"), "adapter": 1}}, r"\['adapter'\]"),
        ({"architecture": layer("Linear")}, "Linear cannot be built"),
        ({"architecture": layer("Dropout", p=2)}, "Dropout cannot be built"),
        ({"architecture": layer("LayerNorm", normalized_shape=[9] * 9999)}, "normalized_shape"),
        ({"architecture": layer("Embedding", num_embeddings=40000, embedding_dim=40000)}, "40000"),
        ({"architecture": huge_gpt(2)}, "no value for"),
        ({"metadata": json.loads("[" * 40 + "]" * 40)}, "nested past"),
        ({"frozen_statistics": 1}, "frozen statistics"),
        ({"architecture": sequence({"same_as": ""})}, "does not describe"),
        ({"architecture": {"type": "Sequential", "layers": {"eval": layer("ReLU")}}}, "'eval'"),
        ({"architecture": {"type": "Sequential", "layers": {"x" * 999: layer("ReLU")}}}, "longer"),
    ],
)
def test_an_unsound_description_is_refused_before_memory_is_taken(path, fields, message):
    write(path, **fields)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=message):
            load(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * 2**20


@pytest.mark.parametrize(
    "description",
    [
        huge_gpt(10**9),
        layer("LSTM", input_size=1, hidden_size=1, num_layers=10**9),
        doubling(30),
        sequence(
            layer("RNN", input_size=1, hidden_size=1, num_layers=99), *[{"same_as": "0"}] * 99
        ),
    ],
)
def test_too_many_parts_are_refused_however_they_come_about(path, description):
    write(path, architecture=description)
    with pytest.raises(DataError, match="limit of 30,000"):
        load(path)


@pytest.mark.parametrize("text", ["{", "[" * 100_000, "1" * 10_000])
def test_a_description_that_is_not_json_is_refused(path, text):
    safetensors.numpy.save_file({}, path, {"gradloom": text})
    with pytest.raises(DataError, match="not JSON"):
        load(path)


def test_saving_waits_for_a_file_that_windows_has_in_use(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, Path.replace

    def reluctant(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", reluctant)
    monkeypatch.setattr("gradloom.outputs.atomic._PAUSES_WHILE_IN_USE", (0, 0))
    gl.save(nn.Linear(2, 3), tmp_path / "model")
    assert gl.load(tmp_path / "model").out_features == 3
