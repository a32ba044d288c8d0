"""Sampling, stopping, the key-value cache's life, and chat templates."""

import copy
import gc
import weakref

import numpy as np
import pytest
from oracle import integers
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom.data import CharacterTokenizer, SubwordTokenizer
from gradloom.data.text.pretrained_tokenizer import PretrainedTokenizer
from gradloom.errors import DataError, UsageError
from gradloom.formats.predecessors.tensorloop_tokenizer import TensorloopTokenizer
from gradloom.models import GPT, Llama, decoding
from gradloom.models.generation import _pieces, chat, generate
from gradloom.models.language_model import lora
from gradloom.models.sampling import Sampler, Sampling

HELLO = [{"role": "user", "content": "hello"}]


def lively(model):
    """Weights large enough that every token of the context matters."""
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.assign(gl.random.normal(0, 0.5, parameter.shape))
    model.preprocessing = CharacterTokenizer("abcdefghijk")
    return model.eval()


def chatty(template="{{ messages[0].content }}", stop_ids=()):
    model = Llama(256, 16, 1, 1, 4)
    definition = SubwordTokenizer.from_text("a", 256).definition
    model.preprocessing = PretrainedTokenizer(definition, {}, stop_ids, template)
    return model


def shares(sampler, count, prompt=(), **settings):
    sampler.start(Sampling(**settings), prompt)
    tokens = []
    for _ in range(count // 8):
        for _ in range(8):
            sampler.draw()
        tokens += sampler.read(8)
    return np.bincount(tokens, minlength=sampler.logits.size) / len(tokens), tokens


def test_top_k_and_then_top_p_keep_the_likeliest_tokens(device):
    probabilities = np.float32([0.05, 0.4, 1e-30, 0.3, 0.1, 0.15])
    sampler = Sampler(6)
    sampler.logits.assign(np.log(probabilities) + 70)
    for top_k, top_p, kept in (4, 0.99, [1, 3, 4, 5]), (3, 0.8, [1, 3]), (5, 1e-9, [1]):
        expected = np.where(np.isin(range(6), kept), probabilities, 0)
        found, _ = shares(sampler, 400, top_k=top_k, top_p=top_p)
        assert np.flatnonzero(found).tolist() == kept
        np.testing.assert_allclose(found, expected / expected.sum(), atol=0.07)
    sampler.logits.assign(np.float32([1, 1.00001, -np.inf, 0.99999, -3e4, 1.00002]))
    found, _ = shares(sampler, 80, temperature=1e6, top_k=3, top_p=0.999)
    assert np.flatnonzero(found).tolist() == [0, 1, 5]
    for broken in np.nan, np.inf:
        sampler.logits.assign(np.float32([0, 0, broken, 0, 0, 0]))
        with pytest.raises(UsageError, match="diverged"):
            shares(sampler, 8, top_k=3, top_p=0.5)


def test_the_penalty_counts_the_prompt_and_what_was_drawn():
    sampler = Sampler(4)
    for logits, expected in ([4, 3, 2.5, 1], [1, 2, 0, 0]), ([-2, -3, -3.5, -9], [1, 2, 0, 0]):
        sampler.logits.assign(np.float32(logits))
        assert shares(sampler, 8, [0], temperature=0, repetition_penalty=2)[1][:4] == expected


def test_a_seed_argument_repeats_the_text_and_leaves_other_draws_alone():
    model = lively(GPT(11, 8, 1, 1, 8))
    texts = [generate(model, "a", 30, 5, seed=seed) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]
    gl.seed(3)
    expected = generate(model, "a", 30, 5)
    gl.seed(3)
    generate(model, "a", 3, seed=1)
    assert generate(model, "a", 30, 5) == expected


@pytest.mark.parametrize("ahead", [1, 8])
@pytest.mark.parametrize("slides", [True, False])
@pytest.mark.parametrize("kind", [GPT, Llama])
def test_the_rule_past_the_context(monkeypatch, kind, slides, ahead):
    monkeypatch.setattr(decoding, "LONGEST_SLIDING_CONTEXT", 12 if slides else 11)
    monkeypatch.setattr(decoding, "_CHUNK", 5)
    model, prompt = lively(kind(11, 12, 2, 2, 8)), integers(0, 11, 3).tolist()
    text, expected = list(prompt), []
    for _ in range(30):
        if len(text) > 12:
            text = text[-12:] if slides else text[-6:]
        expected.append(int(model([text])[0, -1].argmax().item()))
        text.append(expected[-1])
    with decoding.decoder_for(model, 33, 11) as decoder:
        decoder.sampler.start(Sampling(0), prompt)
        assert list(decoder.tokens(prompt, 30, ahead)) == expected


def test_two_plans_serve_every_text_and_follow_the_model(monkeypatch):
    model, traces, read = lively(Llama(11, 600, 1, 2, 8)), [], Llama.read
    monkeypatch.setattr(Llama, "read", lambda *given: traces.append(1) or read(*given))
    generate(model, "abc", 2)
    assert len(traces) == 1  # a short prompt needs no plan for chunks
    text = generate(model, "abc" * 30, 40, 0)
    generate(model, "cab", 20, 0.5, top_k=3)
    assert len(traces) == 2
    streams = [generate(model, "abc" * 30, 40, 0, stream=True) for _ in range(2)]
    assert list(zip(*streams, strict=True)) == list(zip(text, text, strict=True))

    for change in lively, lambda model: lively(lora(model, 2)):
        change(model)
        changed = generate(model, "abc" * 30, 40, 0)
        assert text != changed == generate(copy.deepcopy(model), "abc" * 30, 40, 0)
        text = changed
    alive = weakref.ref(model)
    del model, streams
    gc.collect()
    assert alive() is None


def test_what_a_conversation_shares_with_its_last_turn_is_not_read_again():
    model, first = lively(Llama(11, 600, 2, 2, 8)), integers(0, 11, 70).tolist()
    answer = list(decoding.continuation(model, first, 9, Sampling(0), 11))
    for second in [*first, *answer, 3, 1], [*first[:50], 7, 7, 7], first[:20]:
        expected = list(decoding.continuation(copy.deepcopy(model), second, 9, Sampling(0), 11))
        found = decoding.continuation(model, second, 9, Sampling(0), 11, is_unchanged=True)
        assert list(found) == expected


def test_a_subclass_keeps_its_say():
    class Stubborn(GPT):
        def forward(self, tokens):
            return super().forward(tokens) + 1000 * (gl.arange(11) == 2)

    assert generate(lively(Stubborn(11, 4, 1, 1, 4)), "a", 3) == "ccc"


def test_text_ends_before_a_stop_string_or_a_stop_token():
    model = lively(GPT(11, 8, 1, 1, 8))
    text = generate(model, "a", 40, 9, seed=0)
    stop = text[20:23]
    pieces = list(generate(model, "a", 40, 9, seed=0, stop=["zz", stop], stream=True))
    assert "".join(pieces) == text[: text.index(stop)] and len(pieces) > 3
    assert generate(model, "a", 40, 9, seed=0, stop=text[-2:] + "z") == text
    assert chat(chatty(), HELLO, 50) != ""
    assert chat(chatty(stop_ids=range(256)), HELLO) == ""


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "__class__"),
        ("{{ cycler.__init__.__globals__ }}", "not allowed"),
        ("{{ messages.pop() }}", "pop"),
        ("{% include 'notes.txt' %}", "no loader"),
        ("{{ 'a' * 10**10 }}", "limit"),
        ("{{ 9 ** (9 ** 9) }}", "limit"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, message):
    with pytest.raises(DataError, match=message):
        chat(chatty(template), HELLO)


def test_a_word_that_is_spelled_in_many_tokens_stays_one_word():
    tokenizer = TensorloopTokenizer(["<unk>", "a", "b", "c", ".", "$12", "$130", "the", "cat"], 1)
    ids = tokenizer.encode("the cat abc . the").tolist()
    assert "".join(_pieces(tokenizer, ids[:1], ids[1:])) == " cat abc. The"


def test_a_template_has_what_transformers_gives_it():
    template = "{%- generation %}{{ {'é': 2 * 3} | tojson }}{% endgeneration -%} {{ '-' * 2 }}"
    text = chatty(template).preprocessing.chat_text(HELLO, opens_reply=True)
    assert text == '{"é": 6}--'


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chat(chatty(None), HELLO), "no chat template"),
        (lambda: chat(chatty(), "hello"), "not a list"),
        (lambda: chat(chatty(), [{"role": "user"}]), 'message 1 has no text under "content"'),
        (lambda: generate(chatty(), "a", top_k=0, stream=True), "top_k"),
        (lambda: generate(chatty(), "a", top_p=0), "top_p"),
        (lambda: generate(chatty(), "a", repetition_penalty=0), "repetition_penalty"),
        (lambda: generate(chatty(), "a", seed=-1), "seed"),
        (lambda: generate(chatty(), "a", stop=[""]), "stop"),
        (lambda: Llama(5, 4, 1, 4, 8, key_heads=3), "3 key heads"),
        (lambda: Llama(5, 4, 1, 2, 6), "pairs"),
        (lambda: Llama(5, 4, 1, 2, 8, weights="int4"), "int4"),
        (lambda: lora(chatty(), 0), "rank"),
        (lambda: lora(lora(chatty(), 1), 1), "already"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()
