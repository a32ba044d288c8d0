"""Published models, in and out, against transformers."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from command_line import python
from oracle import integers
from published import (
    END,
    START,
    on_fast_devices,
    seeded,
    their_logits,
    theirs,
    torch,
    transformers,
    worst_decoding_error,
    write_tiny,
)
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom.errors import DataError, UsageError
from gradloom.formats.huggingface.sources import is_hub_name
from gradloom.formats.huggingface.writing import export_huggingface
from gradloom.models import matrices
from gradloom.models.generation import chat
from gradloom.models.language_model import lora

IDS = integers(0, 283, 2, 9)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = ["openai-community/gpt2", SMOL]
OTHER_SIZES = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llama"), "llama", "bfloat16", "40KB")


def edited(folder, target, name, change):
    shutil.copytree(folder, target)
    fields = json.loads((target / name).read_text())
    (target / name).write_text(json.dumps(change(fields)))
    return target


@pytest.mark.parametrize(
    ("family", "dtype", "config"),
    [
        ("gpt2", "float32", {}),
        ("gpt2", "float16", {"n_inner": 21, "layer_norm_epsilon": 0.1}),
        ("gpt2", "bfloat16", {"tie_word_embeddings": False}),
        ("llama", "bfloat16", {"tie_word_embeddings": True, "rms_norm_eps": 0.01}),
        ("llama", "float32", {"head_dim": 6, "num_key_value_heads": 1}),
        ("llama", "float16", {"head_dim": 24, "num_key_value_heads": 4}),
    ],
)
def test_a_folder_loads_saves_and_exports_with_the_same_logits(tmp_path, family, dtype, config):
    folder = write_tiny(tmp_path / "in", family, dtype, "50KB", **config)
    expected = their_logits(theirs(folder), IDS)
    model = gl.load(folder)
    assert model.weights == {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[dtype]
    np.testing.assert_allclose(model(IDS), expected, atol=2e-5)

    gl.save(model, tmp_path / "own")
    again = gl.load(tmp_path / "own")
    assert again(IDS).tolist() == model(IDS).tolist()
    assert (repr(again), again.preprocessing) == (repr(model), model.preprocessing)

    export_huggingface(again, tmp_path / "out")
    np.testing.assert_array_equal(their_logits(theirs(tmp_path / "out"), IDS), expected)
    sizes = [
        sum(x.stat().st_size for x in (tmp_path / to).glob("*.safetensors")) for to in ("in", "out")
    ]
    assert sizes[1] < sizes[0] + 1000 and (tmp_path / "own").stat().st_size < sizes[0] + 90_000
    assert gl.load(tmp_path / "out").preprocessing == model.preprocessing


def test_every_decoding_step_of_a_llama_has_transformers_logits(device, tmp_path):
    check_decoding(tmp_path, "llama", "bfloat16")


@on_fast_devices
def test_every_decoding_step_of_a_gpt_has_transformers_logits(device, tmp_path):
    check_decoding(tmp_path, "gpt2", "float32")


def check_decoding(tmp_path, family, dtype):
    folder = write_tiny(tmp_path, family, dtype)
    # With float32 weights the cache is float32 too. test_families.py has the 16-bit cache.
    model, oracle = gl.load(folder, weights="f32"), theirs(folder)
    # The first prompt's padding reaches past the context. The second ends in single tokens.
    for length, count in (535, 5), (70, 12), (1, 3):
        assert worst_decoding_error(model, oracle, integers(0, 283, length).tolist(), count) < 1e-4


def test_a_config_from_before_transformers_5_has_its_rotary_base_at_the_top(llama, tmp_path):
    def older(config):
        for key in "rope_parameters", "head_dim", "mlp_bias", "rms_norm_eps":
            config.pop(key, None)
        return config | {"rope_theta": 20.0, "rope_scaling": None, "pretraining_tp": 1}

    folder = edited(llama, tmp_path / "copy", "config.json", older)
    expected = their_logits(theirs(folder), IDS)
    np.testing.assert_allclose(gl.load(folder)(IDS), expected, atol=2e-5)
    assert np.abs(expected - their_logits(theirs(llama), IDS)).max() > 0.01


def test_any_of_several_end_tokens_ends_the_text_as_in_transformers(llama, tmp_path):
    prompt = gl.load(llama).preprocessing.encode_prompt("hello").tolist()

    def written(folder):
        text = theirs(folder).generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        return text[0, len(prompt) :].tolist()

    ends = {"eos_token_id": [START, written(llama)[4]]}
    folder = edited(llama, tmp_path / "copy", "generation_config.json", lambda _: ends)
    model, (*expected, last) = gl.load(folder), written(folder)
    assert expected and last == ends["eos_token_id"][1]
    text = model.preprocessing.decode(np.array(expected)).replace("\ufffd", "")
    assert gl.generate(model, "hello", 8, temperature=0) == text
    export_huggingface(model, tmp_path / "out")
    assert written(tmp_path / "out") == [*expected, last]


def test_other_formats_round_as_pytorch_does_and_int8_stays_close(llama, tmp_path):
    values = np.float32(
        [1 + 2**-8, 1 + 3 * 2**-8, -3e-41, 0.1, *np.random.default_rng(0).normal(size=99)]
    )
    for format, dtype in ("bf16", torch.bfloat16), ("f16", torch.float16):
        rounded = matrices.rounded(values, format).astype(np.float32)
        np.testing.assert_array_equal(rounded, torch.tensor(values).to(dtype).float())
    with pytest.raises(UsageError, match="too large for f16"):
        matrices.rounded(np.float32([1e5]), "f16")

    exact, small = gl.load(llama, weights="f32"), gl.load(llama, weights="int8")
    assert exact(IDS).tolist() == gl.load(llama)(IDS).tolist()
    weights = exact.head.weight.numpy()
    half_steps = np.abs(weights).max(1, keepdims=True) / 254
    assert (np.abs(small.head.values() - weights) <= half_steps * 1.001).all()
    export_huggingface(small, tmp_path / "out")
    np.testing.assert_allclose(small(IDS), their_logits(theirs(tmp_path / "out"), IDS), atol=2e-5)
    gl.save(exact, tmp_path / "own")
    assert gl.load(tmp_path / "own", weights="int8")(IDS).tolist() == small(IDS).tolist()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_adapters_start_at_zero_stand_alone_in_a_file_and_merge(tmp_path, family):
    model = gl.load(write_tiny(tmp_path / "in", family, "bfloat16"))
    before = model(IDS).numpy()
    assert lora(model, 3, alpha=5)(IDS).tolist() == before.tolist()
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    assert {name.rpartition(".")[2] for name in trained} == {"down", "up"}
    for parameter in trained.values():
        parameter.assign(gl.random.normal(0, 0.1, parameter.shape))
    assert np.abs(model(IDS).numpy() - before).max() > 0.1

    gl.save(model, tmp_path / "own")
    shutil.rmtree(tmp_path / "in")
    again = gl.load(tmp_path / "own")
    assert [name for name, x in again.named_parameters() if x.requires_grad] == list(trained)
    export_huggingface(again, tmp_path / "out")
    np.testing.assert_allclose(their_logits(theirs(tmp_path / "out"), IDS), model(IDS), atol=3e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"eos_token": "the", "additional_special_tokens": ["er"]},
        {"added_tokens_decoder": {"280": {"content": "<new>", "lstrip": True}}},
        {"add_prefix_space": True, "add_bos_token": True, "bos_token": "the"},
    ],
)
def test_vocabulary_and_merges_follow_the_tokenizers_config(tmp_path, settings):
    folder = write_tiny(tmp_path / "in", "gpt2")
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    text = "hello other user <new> one"
    expected = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    gl.save(gl.load(folder), tmp_path / "own")
    assert gl.load(tmp_path / "own").preprocessing.encode_prompt(text).tolist() == expected


def test_a_chat_is_laid_out_and_answered_as_by_transformers(llama, tmp_path):
    messages = [{"role": "system", "content": "é {{ 1 }}"}, {"role": "user", "content": "hello"}]
    model = gl.load(llama)
    export_huggingface(model, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    answer = theirs(llama).generate(
        **given, max_new_tokens=12, do_sample=False, repetition_penalty=1.5, suppress_tokens=[282]
    )[0, given["input_ids"].shape[1] :]
    assert END not in answer
    expected = tokenizer.decode(answer).replace("\ufffd", "")
    assert chat(model, messages, 12, temperature=0, repetition_penalty=1.5) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'.*does not implement"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling's type is 'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "llama3"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"attention_bias": True}, "lacks the tensor layers.0.self_attn.q_proj.bias"),
        ({"sliding_window": 5}, "sliding_window"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "tilt": 1}}, "rope_scaling's tilt"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "factor is a positive number"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 1}, "the tensor 'layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ({"num_hidden_layers": 10**9}, "limit"),
        ({"intermediate_size": 10**6}, r"shape \(72, 64\)"),
        ({"hidden_size": "64"}, "width"),
    ],
)
def test_a_configuration_is_refused_by_name(llama, tmp_path, change, message):
    with pytest.raises(DataError, match=message):
        gl.load(edited(llama, tmp_path / "copy", "config.json", lambda config: config | change))


@pytest.mark.parametrize("shard", ["../beside.safetensors", "{}/beside.safetensors", "..\\x", ".."])
def test_no_shard_lies_outside_the_folder(llama, tmp_path, shard):
    def change(index):
        shutil.copy(llama / index["weight_map"]["lm_head.weight"], tmp_path / "beside.safetensors")
        index["weight_map"]["lm_head.weight"] = shard.format(tmp_path)
        return index

    with pytest.raises(DataError, match="outside its folder"):
        gl.load(edited(llama, tmp_path / "copy", "model.safetensors.index.json", change))


def test_missing_and_damaged_files_are_named(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy")
    shard = min(folder.glob("*.safetensors"))
    for damage, message in (
        (lambda: shard.write_bytes(shard.read_bytes()[:-2]), "Download it again"),
        (shard.unlink, f"{shard.name} is missing"),
        ((folder / "model.safetensors.index.json").unlink, "never opened"),
        (lambda: (folder / "tokenizer.json").write_text("[1]"), "tokenizer.json"),
        (lambda: (folder / "config.json").write_text("{"), "config.json is not JSON"),
    ):
        damage()
        with pytest.raises(DataError, match=message):
            gl.load(folder)


def test_a_head_that_differs_from_the_embedding_is_not_tied(llama, tmp_path):
    tie = {"tie_word_embeddings": True}
    model = gl.load(edited(llama, tmp_path / "copy", "config.json", lambda config: config | tie))
    assert model(IDS).tolist() == gl.load(llama)(IDS).tolist()


def test_an_export_replaces_only_an_earlier_export(llama, tmp_path):
    model = gl.load(llama)
    export_huggingface(model, tmp_path)
    export_huggingface(model, tmp_path)
    with pytest.raises(UsageError, match="other files"):
        export_huggingface(model, llama)
    with pytest.raises(UsageError, match="Linear"):
        export_huggingface(gl.nn.Linear(1, 1), tmp_path)


def test_a_mistyped_path_is_no_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert all(map(is_hub_name, PUBLISHED))
    assert not any(
        map(is_hub_name, ["gpt2", "models/x", "a/b.safetensors", "/a/b", "../a", "a/b/c"])
    )
    with pytest.raises(DataError, match="hub name with its owner"):
        gl.load("gpt2")


def test_a_hub_name_fetches_only_what_it_needs(llama, monkeypatch):
    asked = []

    def download(repository, name, revision):
        asked.append(name)
        if repository != "owner/model":
            raise ConnectionError
        if not (llama / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return str(llama / name)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert gl.load("owner/model")(IDS).tolist() == gl.load(llama)(IDS).tolist()
    assert asked[0] == "config.json" and not any(name.endswith((".bin", ".py")) for name in asked)
    with pytest.raises(DataError, match="owner/typo is no file or folder"):
        gl.load("owner/typo")


def test_a_mirrors_404_means_absent_and_its_other_errors_do_not(llama, monkeypatch):
    answer = OSError()

    def download(repository, name, revision):
        if not (llama / name).exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(name) from answer
        return str(llama / name)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    answer.response = SimpleNamespace(status_code=404)
    assert gl.load("owner/model")(IDS).tolist() == gl.load(llama)(IDS).tolist()
    answer.response = SimpleNamespace(status_code=503)
    with pytest.raises(DataError, match="does not give its"):
        gl.load("owner/model")


def test_a_file_of_the_first_release_keeps_its_answers():
    """Its metadata has the logits that transformers gave for each model's export."""
    models = gl.load(Path(__file__).parents[1] / "files/language-v1.safetensors")
    for model, expected in zip(models, models.metadata, strict=True):
        np.testing.assert_allclose(model([[1, 4, 2]])[0, -1], expected, atol=1e-5)
    assert (
        models.preprocessing.chat_text([{"role": "user", "content": "a"}], opens_reply=True) == "ab"
    )


@pytest.mark.long
@pytest.mark.parametrize("name", PUBLISHED + OTHER_SIZES)
def test_a_published_model_writes_what_transformers_does(device, name):
    if device == "reference":
        pytest.skip("It would unpack every matrix for each token.")
    model, oracle = gl.load(name), theirs(name)
    text = "The old lighthouse keeper climbed the stairs, and"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert model.preprocessing.encode_prompt(text).tolist() == prompt
    whole = np.abs(gl.compile(model)(np.array([prompt])).numpy() - their_logits(oracle, [prompt]))
    # With 16-bit weights the cache is rounded, and only the tokens must stay the same.
    rounded = worst_decoding_error(model, oracle, prompt, 50)
    by_step = worst_decoding_error(gl.load(name, weights="f32"), oracle, prompt, 50)
    print(f"{name} on {device}: logits differ by {whole.max():.1e}, and {by_step:.1e} by step")
    print(f"With {model.weights} weights and their cache, by {rounded:.1e}")
    assert max(whole.max(), by_step) < 1e-3


SMOL_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "max_position_embeddings": 8192,
    "rope_theta": 100_000.0,
    "tie_word_embeddings": True,
}


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "dtype", "config"), [("gpt2", "float32", {}), ("llama", "bfloat16", SMOL_SHAPE)]
)
def test_seeded_weights_of_the_published_shapes_need_no_network(
    device, tmp_path, family, dtype, config
):
    if device == "reference":
        pytest.skip("It would unpack every matrix for each token.")
    seeded(family, 0.04, **config).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    prompt = integers(0, 49152, 300).tolist()
    worst = worst_decoding_error(gl.load(tmp_path, weights="f32"), theirs(tmp_path), prompt, 50)
    print(f"{family} on {device}: logits differ by {worst:.1e}")
    assert worst < 1e-3


_PEAK = """
import sys, gradloom as gl, huggingface_hub, tokenizers, gradloom.formats.loading
def peak():
    status = open("/proc/self/status").read()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024
gl.use_device("cpu")
(gl.ones(3) + 1).numpy()
bare = peak()
model = gl.load(sys.argv[1])
print((peak() - bare) / gl.summary(model).bytes)
"""


@pytest.mark.long
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="It asks Linux.")
@pytest.mark.parametrize("name", PUBLISHED)
def test_loading_takes_little_more_memory_than_the_weights(name, tmp_path):
    gl.save(gl.load(name), tmp_path / "own")
    ratios = [float(python("-c", _PEAK, str(source)).out) for source in (name, tmp_path / "own")]
    print(f"{name}: {ratios[0]:.2f} times the weights, and {ratios[1]:.2f} from a model file")
    assert max(ratios) <= 1.5
