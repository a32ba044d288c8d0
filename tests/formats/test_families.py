"""Each family of language models, against transformers."""

import copy
import json

import numpy as np
import pytest
from oracle import integers
from published import (
    TINY,
    on_fast_devices,
    seeded,
    their_logits,
    theirs,
    torch,
    transformers,
    write_tiny,
)
from published import decoded as greedy
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom.backends.choice import current_device
from gradloom.errors import DataError, UsageError
from gradloom.models import decoding

ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 2, 2.5, 3]}
LONGROPE["long_factor"] = [1.2, 2.0, 3.5, 8, 11, 16]
# Every window and every original context is shorter than the texts below.
CASES = {
    "llama3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": 7, "head_dim": 8}),
    "qwen2": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen3": (
        "qwen3",
        {"head_dim": 32, "rope_scaling": {"rope_type": "yarn", "factor": 4.0} | ORIGINAL},
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "phi3": ("phi3", {"sliding_window": 11}),
    "phi4": (
        "phi3",
        {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.75, "tie_word_embeddings": True}
        | ORIGINAL,
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 24,
            "sliding_window": 6,
            "sliding_window_pattern": 2,
            "query_pre_attn_scalar": 10,
            "final_logit_softcapping": 5.0,
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def folder(case):
        if case not in folders:
            family, config = CASES[case]
            folders[case] = write_tiny(
                tmp_path_factory.mktemp(family), family, "bfloat16", **config
            )
        return folders[case]

    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_family_loads_saves_and_exports_with_transformers_logits(folder_of, tmp_path, case):
    oracle, model = theirs(folder_of(case)), gl.load(folder_of(case))
    gl.save(model, tmp_path / "own")
    again = gl.load(tmp_path / "own")
    gl.export_huggingface(again, tmp_path / "out")
    exported = theirs(tmp_path / "out")
    assert type(exported) is type(oracle) and repr(gl.load(tmp_path / "out")) == repr(model)
    for ids in integers(0, 283, 2, 20), integers(0, 283, 1, 50):
        expected = their_logits(oracle, ids)
        np.testing.assert_allclose(again(ids), expected, atol=3e-5)
        np.testing.assert_allclose(their_logits(exported, ids), expected, atol=1e-6)


def check_decoding(folder, weights, tolerance):
    """The first text grows past the original context, and the second is read in chunks."""
    model, oracle = gl.load(folder, weights=weights), theirs(folder)
    for length, count in (29, 6), (80, 3):
        text = integers(0, 283, length).tolist()
        for token, logits in zip(*greedy(model, text, count), strict=True):
            expected = their_logits(oracle, [text])[0, -1]
            assert token == expected.argmax() and np.abs(logits - expected).max() < tolerance
            text = [*text, token]


@pytest.mark.parametrize("case", CASES)
def test_a_family_decodes_through_the_cache(folder_of, case):
    check_decoding(folder_of(case), "f32", 1e-4)


@on_fast_devices
def test_a_16_bit_cache_with_a_window_keeps_the_tokens(device, folder_of):
    check_decoding(folder_of("gemma3"), "bf16", 2**-8)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_every_family_on_every_device(device, folder_of, case):
    ids = integers(0, 283, 1, 50)
    logits = gl.compile(gl.load(folder_of(case)))(ids)
    np.testing.assert_allclose(logits, their_logits(theirs(folder_of(case)), ids), atol=1e-4)
    check_decoding(folder_of(case), "f32", 1e-4)
    check_decoding(folder_of(case), "bf16", 2**-8)


def check_long_prompt(monkeypatch, folder, precision, tolerance):
    """The prompt takes a first chunk without the cache, and two with a mask over it."""
    monkeypatch.setattr(decoding, "_prompt_precision", lambda model: precision)
    monkeypatch.setattr(decoding, "_CARD_CHUNK", 32)
    monkeypatch.setattr(decoding, "_LONGEST_CHUNK", 64)
    text = integers(0, 283, 150).tolist()
    _, logits = greedy(gl.load(folder), text, 1)
    expected = their_logits(theirs(folder), [text])[0, -1]
    assert np.abs(logits[0] - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.filterwarnings("ignore:.*gains nothing from 16 bits")
@pytest.mark.parametrize("case", ["qwen2", "phi4"])
def test_a_prompt_in_chunks_for_matrix_units(monkeypatch, folder_of, case):
    check_long_prompt(monkeypatch, folder_of(case), "bf16", 2**-9)


@pytest.mark.long
@pytest.mark.parametrize("case", ["qwen2", "gemma3"])
def test_a_prompt_in_each_precision_of_a_device(device, monkeypatch, folder_of, case):
    for precision in current_device().precisions:
        tolerance = 2**-5 if precision == "bf16" else 2**-7
        check_long_prompt(monkeypatch, folder_of(case), precision, tolerance)


@pytest.mark.long
def test_a_prompt_that_overflows_f16_is_read_again(device, monkeypatch, folder_of):
    if "f16" not in current_device().precisions:
        pytest.skip("It has no f16.")
    model, text = gl.load(folder_of("gemma3")), integers(0, 283, 100).tolist()
    norm = model.blocks[0].mlp_norm
    norm.weight.assign(norm.weight * 1000)
    expected = greedy(copy.deepcopy(model), text, 3)
    monkeypatch.setattr(decoding, "_prompt_precision", lambda model: "f16")
    np.testing.assert_array_equal(greedy(model, text, 3)[1], expected[1])


@pytest.mark.parametrize("case", ["phi4", "gemma3", "gpt2"])
def test_packed_texts_do_not_see_each_other(folder_of, tmp_path, case):
    folder = write_tiny(tmp_path, "gpt2") if case == "gpt2" else folder_of(case)
    ids, lengths = integers(0, 283, 1, 55), [10, 40, 5]
    texts = np.split(ids, np.cumsum(lengths)[:-1], axis=1)
    expected = np.concatenate([their_logits(theirs(folder), text) for text in texts], axis=1)
    segments = np.repeat([3, 0, 7], lengths)[None]
    np.testing.assert_allclose(gl.load(folder)(ids, segments), expected, atol=3e-5)


def test_a_gemma_that_reads_pictures_loads_as_its_language_model(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}
    text = TINY["gemma3_text"] | CASES["gemma3"][1] | {"vocab_size": 283}
    del text["final_logit_softcapping"]
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"num_attention_heads": 1, "patch_size": 14}
    )
    torch.manual_seed(0)
    oracle, ids = transformers.Gemma3ForConditionalGeneration(config).eval(), [[5, 9, 2] * 4]
    oracle.save_pretrained(tmp_path)
    np.testing.assert_allclose(gl.load(tmp_path)(ids), their_logits(oracle, ids), atol=3e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"use_bidirectional_attention": True},
        {"attn_logit_softcapping": 50.0},
        {"hidden_activation": "relu"},
        {"layer_types": ["linear_attention", "full_attention"]},
    ],
)
def test_a_setting_that_changes_the_logits_is_refused_by_name(tmp_path, change):
    config = seeded("gemma3_text", vocab_size=9, **TINY["gemma3_text"]).config.to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(DataError, match=f"{next(iter(change))}.*does not implement"):
        gl.load(tmp_path)


@pytest.mark.filterwarnings("ignore:The folder has no tokenizer")
def test_a_decoder_of_your_own_exports_as_the_family_that_can_describe_it(tmp_path):
    model, ids = (
        gl.models.Decoder(11, 16, 2, 2, 8, qk_norm=True, window=3).eval(),
        [[1, 5, 2, 7, 3]],
    )
    gl.export_huggingface(model, tmp_path)
    assert theirs(tmp_path).config.model_type == "qwen3"
    np.testing.assert_allclose(their_logits(theirs(tmp_path), ids), model(ids), atol=1e-6)
    with pytest.raises(UsageError, match="combination of settings"):
        gl.export_huggingface(gl.models.Decoder(11, 16, 2, 2, 8, activation="relu2"), tmp_path)
