"""GGUF files, against transformers, the `gguf` package and, in long tests, llama.cpp."""

import json
import struct

import gguf
import llama_cpp
import numpy as np
import pytest
from command_line import succeed
from oracle import integers
from published import END, TEMPLATE, their_logits, theirs, transformers, write_tiny
from small_runs import on_reference  # noqa: F401
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import gradloom as gl
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.errors import DataError, UsageError
from gradloom.models.matrices import values_of

ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 2, 2.5, 3]}
LONGROPE["long_factor"] = [1.2, 2.0, 3.5, 8, 11, 16]
YARN = {"rope_type": "yarn", "factor": 4.0}
GEMMA = {"head_dim": 24, "sliding_window": 6, "sliding_window_pattern": 2}
GEMMA |= {"query_pre_attn_scalar": 10, "final_logit_softcapping": 5.0, "rope_local_base_freq": 50.0}
CASES = {
    "gpt2": ("gpt2", {}),
    "llama3": ("llama", {"rope_scaling": LLAMA3 | ORIGINAL, "intermediate_size": 96}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 8}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_scaling": YARN | ORIGINAL}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "phi4": ("phi3", {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.75} | ORIGINAL),
    "gemma3": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
}
TEXT = "It's 1234 o'Clock:\n\n  the user  says héllo (中文) to each other, one two three four five"


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def folder(case):
        if case not in folders:
            family, config = CASES[case]
            folders[case] = write_tiny(tmp_path_factory.mktemp(case), family, **config)
        return folders[case]

    return folder


@pytest.fixture(scope="module")
def file(folder_of, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    gl.export_gguf(gl.load(folder_of("llama3")), path)
    return path


def rewritten(source, target, settings=None, tensors=None):
    """A copy by the `gguf` package. `tensors` maps a name and values to bytes and their type."""
    reader = gguf.GGUFReader(source)
    found = {x: field.contents() for x, field in reader.fields.items() if not x.startswith("GGUF")}
    found |= settings or {}
    writer = gguf.GGUFWriter(target, found.pop("general.architecture"))
    for key, value in found.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for x in reader.tensors:
        data, kind = tensors(x.name, x.data) if tensors and x.data.ndim == 2 else (x.data, None)
        writer.add_tensor(x.name, data, raw_dtype=kind or x.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("case", CASES)
def test_a_family_comes_back_with_transformers_logits(folder_of, tmp_path, case):
    model, ids = gl.load(folder_of(case)), integers(0, 283, 1, 50)
    gl.export_gguf(model, tmp_path / "x.gguf", weights="f32")
    gl.save(gl.load(tmp_path / "x.gguf"), tmp_path / "own")
    again = gl.load(tmp_path / "own")
    np.testing.assert_allclose(again(ids), their_logits(theirs(folder_of(case)), ids), atol=3e-5)
    tokenizer = again.preprocessing
    assert tokenizer.encode(TEXT).tolist() == model.preprocessing.encode(TEXT).tolist()
    assert (tokenizer.chat_template, tokenizer.stop_ids) == (TEMPLATE, (END,))


def test_transformers_reads_our_file(folder_of, tmp_path):
    """It undoes the order of a Llama's rotary features with code of its own."""
    gl.export_gguf(gl.load(folder_of("mistral")), tmp_path / "x.gguf", weights="f32")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="x.gguf")
    ids = integers(0, 283, 1, 20)
    expected = their_logits(theirs(folder_of("mistral")), ids)
    np.testing.assert_allclose(their_logits(oracle, ids), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "type"), [("f16", "F16"), ("bf16", "BF16"), ("q8", "Q8_0"), ("q4", "Q4_0")]
)
def test_each_format_holds_the_numbers_that_we_compute_with(folder_of, tmp_path, weights, type):
    path, rounded = tmp_path / "x.gguf", gl.load(folder_of("llama3"), weights=weights)
    succeed(f"convert {folder_of('llama3')} {path} --weights {weights}")
    stored = next(x for x in gguf.GGUFReader(path).tensors if x.name == "blk.1.ffn_down.weight")
    values = gguf.dequantize(stored.data, stored.tensor_type)
    assert stored.tensor_type.name == type
    np.testing.assert_array_equal(values, values_of(rounded.blocks[1].mlp.output))
    again = gl.load(path)
    assert again.weights == weights
    for name, value in rounded.state_dict().items():
        np.testing.assert_array_equal(again.state_dict()[name], value)
    gl.export_gguf(again, tmp_path / "second.gguf")
    second = next(
        x for x in gguf.GGUFReader(tmp_path / "second.gguf").tensors if x.name == stored.name
    )
    np.testing.assert_array_equal(second.data, stored.data)


@pytest.mark.filterwarnings("ignore:The file has no tokenizer")
@pytest.mark.parametrize(
    ("type", "tolerance"),
    [("Q5_0", 0), ("IQ4_NL", 0), ("Q4_K", 0.0045), ("Q6_K", 0.0045), ("Q2_K", 0.0045)],
)
def test_other_quantisations_are_held_in_8_bits(tmp_path, type, tolerance):
    kind, generator, stored = gguf.GGMLQuantizationType[type], np.random.default_rng(0), {}

    def random_blocks(name, values):
        shape = gguf.quant_shape_to_byte_shape(values.shape, kind)
        stored[name] = generator.integers(0, 64, shape, np.uint8) | 32  # so that scales are finite
        return stored[name], kind

    gl.export_gguf(gl.models.Llama(8, 16, 1, 2, 256, hidden=256), tmp_path / "f16.gguf")
    path = rewritten(tmp_path / "f16.gguf", tmp_path / "x.gguf", tensors=random_blocks)
    expected = gguf.dequantize(stored["blk.0.ffn_up.weight"], kind)
    model, exact = gl.load(path), gl.load(path, weights="f32")
    np.testing.assert_array_equal(values_of(exact.blocks[0].mlp.hidden), expected)
    error = np.abs(values_of(model.blocks[0].mlp.hidden) - expected).reshape(-1, 32).max(1)
    assert model.weights == "q8"
    assert (error <= tolerance * np.abs(expected).reshape(-1, 32).max(1)).all()


def test_adapters_are_merged(folder_of, tmp_path):
    model, ids = gl.lora(gl.load(folder_of("phi4"), weights="q4"), 2), integers(0, 283, 1, 9)
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.assign(parameter + 0.05)
    gl.export_gguf(model, tmp_path / "x.gguf")
    np.testing.assert_allclose(gl.load(tmp_path / "x.gguf")(ids), model(ids), atol=0.01)
    with pytest.warns(UserWarning, match="undoes each change"):
        gl.export_gguf(model, tmp_path / "x.gguf", weights="q4")


def sentencepiece_model():
    """Its tokenizer is built as Llama 2's, and its template uses a token that llama.cpp omits."""
    engine = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    engine.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=special, show_progress=False)
    engine.train_from_iterator([TEXT[23:].replace("中", "")] * 2, trainer)
    marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    engine.pre_tokenizer, engine.normalizer = None, normalizers.Sequence(marks)
    engine.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    definition = json.loads(engine.to_str())
    definition["model"]["byte_fallback"] = True
    del definition["added_tokens"][3:]
    named = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "<unk>"}
    model = gl.models.Llama(340, 64, 1, 2, 32)
    model.preprocessing = PretrainedTokenizer(definition, named, [2, 0], "\n{{ sep_token }}")
    return model


def test_a_sentencepiece_tokenizer_comes_back(tmp_path):
    model, text = sentencepiece_model(), f"{TEXT}</s>three"
    gl.export_gguf(model, tmp_path / "x.gguf")
    before, after = model.preprocessing, gl.load(tmp_path / "x.gguf").preprocessing
    assert after.encode_prompt(text).tolist() == before.encode_prompt(text).tolist()
    assert after.decode(after.encode(TEXT)) == TEXT
    assert (after.vocab_size, after.stop_ids) == (before.vocab_size, (2, 0))
    assert after.chat_text([{"role": "user", "content": ""}], opens_reply=True) == "\n<unk>"


def test_a_split_model_opens_from_its_first_shard(file, tmp_path):
    reader, writer = (
        gguf.GGUFReader(file),
        gguf.GGUFWriter(tmp_path / "x", "llama", split_max_tensors=9),
    )
    for key, field in list(reader.fields.items())[4:]:
        writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second, _ = sorted(tmp_path.iterdir())
    np.testing.assert_array_equal(gl.load(first)([[1, 2]]), gl.load(file)([[1, 2]]))
    second.unlink()
    with pytest.raises(DataError, match=r"00002-of-00003\.gguf is missing"):
        gl.load(first)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"general.architecture": "mamba"}, "architecture is 'mamba'"),
        ({"llama.expert_count": 8}, "expert_count"),
        ({"llama.attention.causal": False}, "causal"),
        ({"llama.rope.dimension_count": 4}, "dimension_count"),
        ({"tokenizer.ggml.pre": "falcon"}, "falcon"),
        ({"llama.block_count": 1}, "has the tensor 'blk.1"),
        ({"llama.block_count": 10**9}, "limit"),
        ({"llama.attention.key_length": 10**8}, "limit"),
        ({"llama.feed_forward_length": 10**7}, "has shape"),
        ({"llama.context_length": "long"}, "context_length is 'long'"),
        ({"llama.embedding_length": None}, "lacks the setting embedding_length"),
        ({"tokenizer.ggml.merges": ["no such"]}, "cannot be read"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type has 1"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(file, tmp_path, change, named):
    with pytest.raises(DataError, match=named):
        gl.load(rewritten(file, tmp_path / "x.gguf", change))


def test_a_count_past_the_end_of_the_file_is_refused(tmp_path):
    start = b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k"
    for kind, count, cause in (0, 2**62, "cut short"), (8, 2**62, "limit"), (9, 1, "arrays"):
        (tmp_path / "x.gguf").write_bytes(start + struct.pack("<IIQ", 9, kind, count))
        with pytest.raises(DataError, match=cause):
            gl.load(tmp_path / "x.gguf")


@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.long)])
def test_a_damaged_header_loads_or_is_refused(file, tmp_path, count):
    data, generator = file.read_bytes(), np.random.default_rng(0)
    end, refused = gguf.GGUFReader(file).data_offset, 0
    for number in range(count):
        damaged = bytearray(data[: generator.integers(len(data))] if number % 10 == 0 else data)
        # The model's settings and the table of tensors lie at the two ends of the header.
        for at in generator.integers(-1200, 1000, 2) % min(end, len(damaged)):
            damaged[at] = generator.choice([0, 1, 9, 127, 255])
        (tmp_path / "x.gguf").write_bytes(damaged)
        try:
            assert gl.load(tmp_path / "x.gguf").width == 64
        except DataError:
            refused += 1
    assert refused > count // 2


def test_what_llama_cpp_would_compute_otherwise_is_refused_or_told(folder_of, tmp_path):
    path, tokenizer = tmp_path / "x.gguf", gl.load(folder_of("gpt2")).preprocessing
    with pytest.raises(UsageError, match="unrotated_layers"):
        gl.export_gguf(gl.models.Decoder(283, 16, 2, 2, 8, unrotated_layers=[0]), path)
    with pytest.raises(UsageError, match="activation"):
        gl.export_gguf(gl.models.Decoder(283, 16, 2, 2, 8, activation="relu2"), path)
    model = gl.models.Decoder(283, 16, 2, 2, 8, window=3, global_layers=[0]).eval()
    model.preprocessing = gl.data.SubwordTokenizer(tokenizer.definition | {"pre_tokenizer": None})
    with (
        pytest.warns(UserWarning, match="past 3 tokens"),
        pytest.raises(UsageError, match="splits"),
    ):
        gl.export_gguf(model, path)
    assert not path.exists()
    model.preprocessing, ids = tokenizer, [[1, 2, 3, 4, 5, 6]]
    with pytest.warns(UserWarning, match="past 3 tokens"):
        gl.export_gguf(model, path, weights="f32")
    np.testing.assert_array_equal(gl.load(path)(ids), model(ids))


def test_only_an_earlier_export_is_replaced(file, tmp_path):
    model, other = gl.load(file), rewritten(file, tmp_path / "x.gguf", {"general.name": "theirs"})
    before = other.read_bytes()
    with pytest.raises(gl.GradloomError, match="force"):
        gl.export_gguf(model, other)
    assert other.read_bytes() == before
    gl.export_gguf(model, other, force=True)
    gl.export_gguf(model, other, weights="q4")
    assert gl.load(other).weights == "q4"


@llama_cpp.needed
@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_transformers_logits(folder_of, tmp_path, case):
    model = gl.load(folder_of(case))
    gl.export_gguf(model, tmp_path / "x.gguf", weights="f32")
    ids, logits = llama_cpp.last_logits(tmp_path / "x.gguf", TEXT, 256)
    assert ids.tolist() == model.preprocessing.encode(TEXT).tolist() and len(ids) > 32
    # llama.cpp looks GELU up in a table of float16.
    expected = their_logits(theirs(folder_of(case)), [ids])[0, -1]
    np.testing.assert_allclose(logits, expected, atol=3e-3 if case in ("gpt2", "gemma3") else 1e-4)


@llama_cpp.needed
@pytest.mark.long
def test_llama_cpp_gives_the_ids_of_a_sentencepiece_tokenizer(tmp_path):
    model, text = sentencepiece_model(), f"{TEXT}</s>three"
    gl.export_gguf(model, tmp_path / "x.gguf")
    assert llama_cpp.ids(tmp_path / "x.gguf", text) == model.preprocessing.encode(text).tolist()
