"""Frozen matrices of 16, 8 and 4 bits: their values, their memory, and their files."""

import json
import zipfile
from pathlib import Path

import hardware
import numpy as np
import pytest
import safetensors.numpy
from oracle import assert_close, integers, normal
from packed_run import IDS, small_llama, train
from simulator import Simulator

import gradloom as gl
from gradloom import nn
from gradloom.backends import choice
from gradloom.compiler.passes import frozen_matrices
from gradloom.compiler.pipeline import make_plan
from gradloom.models.language_model import repack
from gradloom.models.matrices import PackedEmbedding, PackedLinear

each_format = pytest.mark.parametrize("format", ["bf16", "f16", "int8"])


def filled(kind, weights, format):
    layer = kind(weights.shape, format)
    layer.fill(weights)
    return layer


def expected_weights(weights, format):
    if format != "int8":
        return weights.astype({"bf16": "bfloat16", "f16": "float16"}[format]).astype(np.float32)
    groups = weights.reshape(-1, weights.shape[1] if weights.shape[1] % 64 else 64)
    steps = np.abs(groups).max(1, keepdims=True) / 127
    return (np.rint(groups / steps) * steps).reshape(weights.shape)


@each_format
@pytest.mark.parametrize("width", [192, 67])
def test_products_gradients_and_lookups(device, format, width):
    given, x, ids = normal(37, width), normal(5, width), integers(0, 37, 4)
    linear, embedding = (filled(kind, given, format) for kind in (PackedLinear, PackedEmbedding))
    weights = expected_weights(given, format)

    @gl.compile
    def results(x, ids):
        product = linear(x)
        return linear(x[:1] * 2), product, *gl.grad((product**2).sum(), [x]), embedding(ids)

    expected = 2 * x[:1] @ weights.T, x @ weights.T, 2 * x @ weights.T @ weights, weights[ids]
    for found, wanted in zip(results(x, ids), expected, strict=True):
        assert_close(found.numpy(), wanted, 1e-5)
    np.testing.assert_array_equal(linear.values(), weights)


@each_format
@pytest.mark.parametrize("rows", [1, 70])
def test_mixed_precision_multiplies_them_on_matrix_units(monkeypatch, format, rows):
    monkeypatch.setattr(choice, "_current", Simulator(has_warpgroups=False))
    given, x = normal(72, 128), normal(rows, 128)
    layer, weights = filled(PackedLinear, given, format), expected_weights(given, format)

    @gl.compile(precision="bf16")
    def results(x):
        product = layer(x)
        return product, *gl.grad((product**2).sum(), [x])

    for found, wanted in zip(results(x), [x @ weights.T, 2 * x @ weights.T @ weights], strict=True):
        assert np.linalg.norm(found.numpy() - wanted) < 2**-7 * np.linalg.norm(wanted)


def test_4_bit_products_gradients_and_lookups(device):
    given, x, ids = normal(37, 160), normal(5, 160), integers(0, 37, 4)
    linear, embedding = (filled(kind, given, "q4") for kind in (PackedLinear, PackedEmbedding))
    words = linear.elements.numpy().astype(np.int64)
    levels = (words[..., None] >> 4 * np.arange(8) & 15) - 8
    weights = levels.reshape(37, 160) * linear.group_scales.numpy().repeat(32, 1).astype(float)

    @gl.compile
    def results(x, ids):
        product = linear(x)
        return linear(x[:1] * 2), product, *gl.grad((product**2).sum(), [x]), embedding(ids)

    expected = 2 * x[:1] @ weights.T, x @ weights.T, 2 * x @ weights.T @ weights, weights[ids]
    for found, wanted in zip(results(x, ids), expected, strict=True):
        assert_close(found.numpy(), wanted, 1e-5)
    np.testing.assert_array_equal(linear.values(), weights)


def test_4_bits_round_better_than_by_the_largest_magnitude_alone():
    weights = normal(64, 256)
    weights[0, :32], weights[1, :32] = 0, 1e-12
    groups = weights.reshape(-1, 32)[16:]
    steps = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1) / -8
    plain = np.rint(groups / steps).clip(-8, 7) * steps
    found = filled(PackedLinear, weights, "q4").values()
    assert np.square(found[2:] - weights[2:]).sum() < 0.95 * np.square(plain - groups).sum()
    assert not found[:2, :32].any()
    for wrong in np.nan, 1e7:
        with pytest.raises(gl.errors.UsageError, match="too large to be quantised"):
            filled(PackedLinear, np.full((1, 32), wrong, np.float32), "q4")


def test_adapters_train_over_4_bits_and_stay_with_them_in_a_file(tmp_path):
    gl.use_device("reference")
    model = gl.lora(gl.models.Llama(11, 8, 1, 2, 32, hidden=40, weights="q4"), 2)
    formats = [x.format for x in model.modules() if hasattr(x, "format")]
    assert formats == ["q8", "q4", "q4", "q4", "q4", "int8", "q8"]
    ids, optimizer = integers(0, 11, 4, 8), gl.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for _ in range(8):
        losses.append(nn.functional.cross_entropy(model(ids[:, :-1]), ids[:, 1:]))
        optimizer.minimize(losses[-1])
    assert losses[-1].item() < losses[0].item() - 0.05
    gl.save(model, tmp_path / "model")
    assert gl.load(tmp_path / "model")(ids).tolist() == model(ids).tolist()


def test_a_large_matrix_is_converted_for_matrix_units_a_slab_at_a_time(monkeypatch):
    monkeypatch.setattr(choice, "_current", Simulator(has_warpgroups=False))
    monkeypatch.setattr(frozen_matrices, "_LARGEST_COPY", 256 * 64)
    layer, x = filled(PackedLinear, normal(600, 64), "q4"), normal(20, 64)

    def results(x):
        product = layer(x)
        return product, *gl.grad((product**2).sum(), [x])

    product = x @ layer.values().T
    expected = product, 2 * product @ layer.values()
    for found, wanted in zip(gl.compile(results, precision="bf16")(x), expected, strict=True):
        assert np.linalg.norm(found.numpy() - wanted) < 2**-7 * np.linalg.norm(wanted)
    plan = make_plan(hardware.graph_of(results, x, precision="bf16"), hardware.AMPERE, "bf16")
    assert max(plan.temporaries) < 600 * 64 * 2


def test_an_outlier_coarsens_only_its_own_group():
    weights = normal(3, 256)
    weights[:, 5], weights[2, 128:] = 1000, 0
    errors = np.abs(filled(PackedLinear, weights, "int8").values() - weights)
    assert errors[:, 64:].max() < 0.02 and errors[:, :64].max() > 1


@pytest.mark.parametrize("format", ["bf16", "f16", "int8", "q4"])
@pytest.mark.parametrize("rows", [1, 50])
def test_the_float32_weights_are_never_stored(format, rows):
    layer = filled(PackedLinear, normal(512, 512), format)

    def step(x):
        return gl.grad((layer(x) ** 2).sum(), [x])

    graph = hardware.graph_of(step, normal(rows, 512))
    for capabilities in hardware.AVX2, hardware.SMALLEST_WEBGPU:
        assert sum(make_plan(graph, capabilities).temporaries) < 512 * 512 * 3
        assert capabilities.item_size(layer.elements._node.dtype) * layer.elements.size == (
            512 * 512 * {"q4": 4, "int8": 8}.get(format, 16) // 8
        )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_a_narrow_buffer_survives_files_and_state_dicts(tmp_path, dtype):
    gl.use_device("reference")

    def built(*values):
        model = nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1))
        model[0].table = nn.Buffer(values, dtype)
        return model

    model, x, checkpoint = built(1, -2, 3), normal(4, 3), tmp_path / "checkpoint"
    optimizer = gl.optim.SGD(model.parameters(), lr=0.1)
    gl.fit(model, (x, x[:, :1]), loss=nn.MSELoss(), optimizer=optimizer, checkpoint=checkpoint)
    gl.save(model, tmp_path / "model")
    arrays = {name: value.numpy() for name, value in model.state_dict().items()}
    for load in [
        lambda other: gl.load(tmp_path / "model", into=other),
        lambda other: other.load_state_dict(model.state_dict()),
        lambda other: other.load_state_dict(arrays),
        gl.Checkpoint(checkpoint).load_weights,
    ]:
        load(other := built(0, 0, 0))
        assert (other[0].table.dtype, other[0].table.tolist()) == (dtype, [1, -2, 3])


# The files of the first release, which hold int32 words and one scale for each row.


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    with zipfile.ZipFile(Path(__file__).parents[1] / "files" / "packed-v1.zip") as archive:
        archive.extractall(folder)
    return folder


@each_format
def test_an_old_model_file_gives_the_same_answers(old, tmp_path, format):
    gl.use_device("reference")
    expected = json.loads((old / "answers.json").read_text())[format]["logits"]
    path, from_arrays = old / f"{format}.model", small_llama(format)
    arrays = safetensors.numpy.load_file(path)
    assert arrays["token_embedding.words"].dtype == np.int32
    from_arrays.load_state_dict(arrays, strict=False)  # the head's tied names are not among them
    gl.save(gl.load(path), tmp_path / "again")
    loaded = [gl.load(path), gl.load(path, into=small_llama(format)), gl.load(tmp_path / "again")]
    for model in *loaded, from_arrays:
        np.testing.assert_allclose(model(IDS[:1]), expected, atol=1e-6)
        assert model.head.elements is model.token_embedding.elements


@each_format
def test_an_old_checkpoint_resumes_with_its_own_weights(old, format):
    gl.use_device("reference")
    path, model, other = old / f"{format}.checkpoint", small_llama(format), small_llama(format)
    gl.Checkpoint(path).load_weights(other)
    for part in model.modules():
        if isinstance(part, PackedLinear):
            part.elements.assign(0)
    expected = json.loads((old / "answers.json").read_text())[format]["losses"]
    np.testing.assert_allclose(train(model, path), expected, rtol=1e-5)
    assert model.head.elements.tolist() == other.head.elements.tolist()


@pytest.mark.filterwarnings("ignore:The file has no tokenizer")
def test_q4_spares_the_columns_that_a_norm_amplifies(tmp_path):
    def error_in_every_eighth_column(gain):
        gl.seed(0)
        model = gl.models.Llama(11, 8, 1, 2, 64)
        block = model.blocks[0]
        block.mlp_norm.weight.assign(np.where(np.arange(64) % 8, 1, gain))
        before = block.mlp.hidden.weight.numpy()
        gl.export_gguf(model, tmp_path / "x.gguf", weights="q4")
        after = gl.load(tmp_path / "x.gguf").blocks[0].mlp.hidden.values()
        repack(model, "q4")
        np.testing.assert_array_equal(block.mlp.hidden.values(), after)
        return np.square(after - before)[:, ::8].mean()

    assert error_in_every_eighth_column(10.0) < 0.8 * error_in_every_eighth_column(1.0)
