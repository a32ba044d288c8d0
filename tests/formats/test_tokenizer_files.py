"""A folder's tokenizer gives transformers' ids, in generation, training and evaluation alike."""

import json

import numpy as np
import pytest
import tokenizers
from command_line import results, succeed, working_in
from published import START, their_logits, theirs, torch, transformers, write_tiny

import gradloom as gl
from gradloom.nn import functional as F

TEXTS = [
    "hello one",
    " the  user é\n",
    "<s>one</s> two<a> three <b> four",
    "<|start|>say 12<|end|>",
]
TEMPLATE = (
    "{{ bos_token }}{% for x in messages %}{{ x.content }}{{ sep_token }}{{ cls_token }}"
    "{{ mask_token }}{{ pad_token }}{{ turn_token }}{{ eos_token }}{% endfor %}"
)


def edit_json(path, **changes):
    fields = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(fields | changes))


def write_sentencepiece(folder):
    """As Llama 2's file, whose normalizer puts a space before every stretch of text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ehlnot"]
    merges = [("▁", "o"), ("n", "e"), ("▁o", "ne"), ("▁", "t"), ("▁", "▁")]
    vocabulary = {x: at for at, x in enumerate(pieces + ["".join(pair) for pair in merges])}
    engine = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    steps = tokenizers.normalizers
    engine.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    engine.add_special_tokens([*pieces[:3], "<a>", "<b>"])
    engine.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    engine.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return folder


def assert_as_in_transformers(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    model = gl.load(folder)
    gl.export_huggingface(model, folder / "again")
    messages = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    for ours in model.preprocessing, gl.load(folder / "again").preprocessing:
        for text in TEXTS:
            ids = oracle(text).input_ids
            assert ours.encode_prompt(text).tolist() == ids
            assert ours.decode(ids) == oracle.decode(ids)
        expected = oracle.apply_chat_template(messages, tokenize=False)
        assert ours.chat_text(messages, opens_reply=False) == expected
        assert list(ours.stop_ids) == [x for x in [oracle.eos_token_id] if x is not None]


@pytest.mark.parametrize(
    ("settings", "token_map"),
    [
        ({}, {}),
        ({"legacy": True}, {}),
        ({"legacy": False, "tokenizer_class": "LlamaTokenizerFast"}, {}),
        ({"add_prefix_space": False, "add_bos_token": False, "add_eos_token": True}, {}),
        ({"legacy": True, "tokenizer_class": "CodeLlamaTokenizer"}, {}),
        ({"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
        ({"tokenizer_class": None}, {}),
        ({"eos_token": "</s>"}, {"eos_token": {"content": "<a>"}, "sep_token": "<b>"}),
        ({"sep_token": "<a>", "cls_token": "<b>", "mask_token": "ne", "bos_token": None}, {}),
        ({"turn_token": "<a>", "pad_token": "<pad>"}, {"turn_token": "<b>"}),
        ({"extra_special_tokens": {"turn_token": "<b>"}}, {"additional_special_tokens": ["ne"]}),
        (
            {"added_tokens_decoder": {"271": {"content": "<a>", "rstrip": True, "special": True}}},
            {"eos_token": "<a>"},
        ),
    ],
)
def test_a_sentencepiece_tokenizer(tmp_path, settings, token_map):
    write_sentencepiece(write_tiny(tmp_path, "llama"))
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    edit_json(tmp_path / "special_tokens_map.json", **token_map)
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"tokenizer_class": None, "add_prefix_space": True}),
        ("gpt2", {"add_prefix_space": True, "add_bos_token": True}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("qwen3", {"tokenizer_class": "Qwen2Tokenizer", "pad_token": "<|start|>"}),
        ("llama", {"added_tokens_decoder": {"280": {"content": "<|start|>", "rstrip": True}}}),
    ],
)
def test_a_byte_level_tokenizer(tmp_path, family, settings):
    edit_json(write_tiny(tmp_path, family) / "tokenizer_config.json", **settings)
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "name"),
    [("phi3", "LlamaTokenizer"), ("mistral", "LlamaTokenizer"), ("gemma3_text", "GemmaTokenizer")],
)
def test_a_family_has_a_say_in_the_class(tmp_path, family, name):
    write_sentencepiece(write_tiny(tmp_path, family))
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=name, **tokens)
    assert_as_in_transformers(tmp_path)


def test_merges_with_a_first_and_a_last_token(tmp_path):
    write_tiny(tmp_path, "gpt2")
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    edit_json(tmp_path / "added_tokens.json", **{"<|start|>": START, "<|end|>": START + 1})
    marks = {"bos_token": "<|start|>", "add_bos_token": True, "add_eos_token": True}
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **marks)
    assert_as_in_transformers(tmp_path)


@pytest.fixture
def llama(tmp_path):
    write_sentencepiece(write_tiny(tmp_path / "llama", "llama"))
    (tmp_path / "notes.txt").write_text("one hello to the hotel, " * 30)
    with working_in(tmp_path):
        yield gl.load("llama")


def test_every_window_opens_with_the_first_token(llama, device):
    data = gl.data.text("notes.txt", context=8, tokenizer=llama.preprocessing)
    for shuffle in True, False:
        (inputs,), targets = next(data.train.batches(5, shuffle))
        assert (inputs[:, 0] == 1).all() and (targets != 1).all()
        np.testing.assert_array_equal(inputs[:, 1:], targets[:, :-1])
    assert llama.preprocessing.decode(targets).startswith("one hello to the hotel, one")
    prompt = transformers.AutoTokenizer.from_pretrained("llama")("one hello to").input_ids
    assert inputs[0].tolist() == prompt[:8]
    assert llama.preprocessing.inputs("one hello to").tolist() == [prompt]

    # A run picks its windows on the device. This model's logits are its input, one-hot.
    echo = gl.nn.Embedding(283, 283)
    echo.weight.assign(np.eye(283) * np.arange(283)[:, None] / 50)
    (inputs,), targets = next(data.validation.batches(999))
    expected = F.cross_entropy(echo(inputs), targets).item()
    assert gl.evaluate(echo, data.validation, loss=F.cross_entropy)["loss"] == pytest.approx(
        expected
    )


def test_the_commands_score_text_after_the_first_token(llama):
    trained = results("train notes.txt --model llama --context 8 --steps 1 --out m")
    succeed("convert m out --to huggingface")
    ids = transformers.AutoTokenizer.from_pretrained("out")("one hello to the hotel, " * 30)
    tokens = np.array(ids.input_ids[1:])
    held_out = tokens[len(tokens) * 9 // 10 :]
    targets = held_out[: (len(held_out) - 1) // 8 * 8].reshape(-1, 8)
    logits = their_logits(theirs("out"), np.insert(targets[:, :-1], 0, 1, axis=1))
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits).mT, torch.tensor(targets)).item()
    assert trained["val_loss"] == pytest.approx(loss, abs=1e-4)
    assert results("evaluate m notes.txt")["loss"] == pytest.approx(loss, abs=1e-4)


def test_the_plain_chat_template_opens_with_the_first_token(llama, tmp_path):
    (tmp_path / "c.jsonl").write_text('{"prompt": "one", "completion": "two"}\n' * 3)
    succeed("train c.jsonl --model llama --steps 1 --out m")
    for inputs, _ in gl.data.chats("c.jsonl", gl.load("m").preprocessing).validation:
        assert inputs[0, 0] == 1 and (inputs[0, 1:] != 1).all()


def test_an_export_adds_no_first_token_that_training_did_not(tmp_path):
    file = write_sentencepiece(tmp_path) / "tokenizer.json"
    model = gl.models.Llama(283, context=8, layers=1, heads=2, width=8)
    model.preprocessing = gl.data.SubwordTokenizer.from_file(file)
    gl.export_huggingface(model, tmp_path / "out")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("hello").input_ids
    assert ids == model.preprocessing.encode("hello").tolist()
