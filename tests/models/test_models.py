"""GPT, and generating text with it."""

import math

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom import nn, optim
from gradloom.data import CharacterTokenizer
from gradloom.dtypes import DType
from gradloom.errors import DataError, RangeError, ShapeError, UsageError
from gradloom.graph import build
from gradloom.models import GPT
from gradloom.models.generation import generate
from gradloom.nn import functional as F

TOKENIZER = CharacterTokenizer("abcde")


def small_gpt(dropout=0.0):
    model = GPT(vocab_size=5, context=6, layers=2, heads=2, width=16, dropout=dropout)
    model.preprocessing = TOKENIZER
    return model


class FixedLogits(nn.Module):
    """A language model that always expects the same, and counts how often Python runs it."""

    context, preprocessing = 4, TOKENIZER

    def __init__(self, logits):
        self.logits, self.runs = np.float32(logits), 0

    def forward(self, ids):
        self.runs += 1
        return gl.broadcast_to(self.logits, (*ids.shape, len(self.logits)))


def test_gpt_has_gpt2s_parameters_and_start():
    model = GPT(vocab_size=65, context=256, layers=2, heads=6, width=384)
    each_block = 12 * 384**2 + 13 * 384
    assert sum(x.size for x in model.parameters()) == (65 + 256 + 2) * 384 + 2 * each_block
    assert model.head.weight is model.token_embedding.weight
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            deviation = 0.01 if "output" in name else 0.02
            assert parameter.numpy().std() == pytest.approx(deviation, rel=0.03), name
        else:
            assert set(parameter.tolist()) == {1 if "norm.weight" in name else 0}, name


def test_gpt_sees_only_earlier_tokens():
    model = small_gpt()
    whole = model([[0, 1, 2, 3, 4, 0], [0, 1, 2, 4, 4, 4]]).numpy()
    assert whole.shape == (2, 6, 5)
    np.testing.assert_allclose(whole[1, :3], whole[0, :3], atol=1e-6)
    np.testing.assert_allclose(model([[0, 1, 2]]), whole[:1, :3], atol=1e-6)


def test_gpt_drops_out_only_in_train_mode():
    model, ids = small_gpt(dropout=0.3), [[0, 1, 2]]
    assert model(ids).tolist() != model(ids).tolist()
    model.eval()
    assert model(ids).tolist() == model(ids).tolist()


def test_a_trained_gpt_continues_its_text_past_its_context(device):
    # Trained on `reference`, so that the device under test compiles only the generation.
    gl.use_device("reference")
    model = small_gpt()
    optimizer = optim.AdamW(model.parameters(), 1e-2)
    rows = (np.arange(5)[:, None] + np.arange(7)) % 5
    step = gl.compile(lambda: optimizer.minimize(F.cross_entropy(model(rows[:, :-1]), rows[:, 1:])))
    for _ in range(60):
        step()
    gl.use_device(device)
    assert generate(model, "ab", max_tokens=11, temperature=0) == "cdeabcdeabc"
    assert generate(model, "eeeeeabcdeab", max_tokens=3, temperature=0) == "cde"


def test_a_seed_repeats_the_text_streamed_or_not():
    model = small_gpt(dropout=0.5)
    gl.seed(1)
    text = generate(model, "a", max_tokens=20)
    assert generate(model, "a", max_tokens=20) != text
    gl.seed(1)
    assert list(generate(model, "a", max_tokens=20, stream=True)) == list(text)
    assert generate(model, "a", max_tokens=0) == ""


def test_modes_are_restored_even_in_the_middle_of_a_stream():
    model = small_gpt(dropout=0.5)
    model.blocks[0].eval()
    modes = [module.training for module in model.modules()]
    pieces = generate(model, "a", stream=True)
    next(pieces)
    assert [module.training for module in model.modules()] == modes
    assert len({generate(model, "a", max_tokens=9, temperature=0) for _ in range(3)}) == 1


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.75), (0.5, 0.9), (1e-300, 1), (1e9, 0.5)])
def test_tokens_are_drawn_by_their_probability_from_one_trace(temperature, share):
    # The sixth logit pads the vocabulary: the tokenizer has no such token.
    model = FixedLogits([-math.inf, 0, -math.inf, math.log(3), -math.inf, 50])
    text = generate(model, "a", max_tokens=1000, temperature=temperature)
    assert set(text) <= {"b", "d"}
    assert text.count("d") / 1000 == pytest.approx(share, abs=0.05)
    assert model.runs == 1


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-24])
def test_the_most_extreme_draws_never_pick_an_impossible_token(monkeypatch, draw):
    def extreme(key, shape):
        return build.constant(draw, shape, DType.FLOAT32)

    monkeypatch.setattr(build, "random", extreme)
    assert generate(FixedLogits([-math.inf, 0, -math.inf]), "a", max_tokens=1) == "b"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GPT(5, 6, 1, heads=3, width=8), UsageError, "3 heads.*width 8"),
        (lambda: GPT(5, 6, 0, 1, 8), UsageError, "layers"),
        (lambda: small_gpt()([[0] * 7]), ShapeError, r"context, 6.*\(1, 7\)"),
        (lambda: small_gpt()([0, 1]), ShapeError, r"ids\[None\]"),
        (lambda: small_gpt()([[5]]), RangeError, "got id 5"),
        (lambda: generate(GPT(5, 6, 1, 1, 8), "a"), UsageError, "tokenizer"),
        (lambda: generate(nn.Linear(1, 1), "a"), UsageError, "language model"),
        (lambda: generate(small_gpt(), "", stream=True), UsageError, "empty"),
        (lambda: generate(small_gpt(), "z"), DataError, "'z'"),
        (lambda: generate(small_gpt(), "a", max_tokens=-1), UsageError, "max_tokens"),
        (lambda: generate(small_gpt(), "a", temperature=math.nan), UsageError, "temperature"),
        (lambda: generate(FixedLogits([0, math.nan]), "a"), UsageError, "diverged"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()
