"""Folders that transformers wrote, with seeded weights, and its answers for them."""

import copy
import json

import numpy as np
import pytest
from conftest import DEVICES

import gradloom as gl
from gradloom.models.decoding import decoder_for
from gradloom.models.sampling import Sampling

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}"
    "{{ eos_token + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
START, END = 280, 281

# The context is long enough that prompts are read in chunks.
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 72,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 540,
    "rope_theta": 500.0,
    "pad_token_id": None,
}
TINY = {"gpt2": {"n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": 540}} | dict.fromkeys(
    ["llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "gemma3_text"], _LLAMA
)

# Each such test takes a software GPU ten seconds to compile, so there it is a long one.
_IN_SOFTWARE = ("vulkan", "webgpu", "opencl")
on_fast_devices = pytest.mark.parametrize(
    "device",
    [pytest.param(x, marks=[pytest.mark.long] * (x in _IN_SOFTWARE)) for x in DEVICES],
    indirect=True,
)


def seeded(family, deviation=0.1, **config):
    """No norm or bias keeps its first value, which would hide a mix-up."""
    torch.manual_seed(0)
    config = copy.deepcopy(config)  # transformers changes the rotary settings in place
    ends = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, initializer_range=deviation, **ends | config)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def write_tiny(folder, family, dtype="float32", shard_size="1GB", **config):
    model = seeded(family, **{"vocab_size": 283} | TINY[family] | config)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    text = "the user and the assistant say hello to each other, one two three four five " * 3
    definition = gl.data.SubwordTokenizer.from_text(text, START).definition
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    definition["added_tokens"] = [
        {"id": at, "content": content, "special": True, **flags}
        for at, content in ((START, "<|start|>"), (END, "<|end|>"))
    ]
    settings = {"eos_token": "<|end|>", "chat_template": TEMPLATE}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def theirs(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def their_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor(np.asarray(ids), dtype=torch.long)).logits.numpy()


def decoded(model, prompt, count):
    """Greedy tokens, and the logits that each was chosen from. No card may run ahead."""
    tokens, logits = [], []
    with decoder_for(model, len(prompt) + count, model.vocab_size) as decoder:
        decoder.forget()
        decoder.sampler.start(Sampling(temperature=0), prompt)
        for token in decoder.tokens(prompt, count, ahead=1):
            tokens.append(token)
            logits.append(decoder.sampler.logits.numpy())
    return tokens, np.array(logits)


def worst_decoding_error(ours, oracle, prompt, count):
    """Over every step. The tokens must be those that the oracle finds likeliest."""
    tokens, logits = decoded(ours, prompt, count)
    expected = their_logits(oracle, [[*prompt, *tokens[:-1]]])[0, -count:]
    assert tokens == expected.argmax(-1).tolist()
    return np.abs(logits - expected).max()
