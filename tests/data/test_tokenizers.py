"""Tokenizers by word and by BPE, and text from a model that has one."""

import copy
import json

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from gradloom.data import SubwordTokenizer, WordTokenizer
from gradloom.data.text import subwords
from gradloom.errors import DataError, RangeError, UsageError

TEXT = "The cat sat on the mat.\nThe dog, too: 12 cafés.\n" * 20
STRANGE = "naïve 日本語 🙂\r\n\t  x\0"


@pytest.fixture(autouse=True)
def _on_reference():
    gl.use_device("reference")


class Scripted(nn.Module):
    """Writes the given ids. Its window is long enough to say how far it has come."""

    context = 64

    def __init__(self, tokenizer, ids):
        self.preprocessing = tokenizer
        self.logits = nn.Buffer(100 * np.eye(tokenizer.vocab_size)[np.resize(ids, self.context)])

    def forward(self, window):
        return self.logits[None]


def test_words():
    tokenizer = WordTokenizer.from_text(["The cat, the DOG.", "the cat"])
    assert tokenizer.words == ("the", "cat", ",", "dog", ".") and tokenizer.vocab_size == 7
    assert tokenizer.encode("THE bird, dog").tolist() == [2, 1, 4, 5]
    assert tokenizer.decode([2, 1, 4, 5, 0, 0]) == "the <unk>, dog"
    assert tokenizer.encode_padded(["cat", "", "the cat dog"], 2).tolist() == [
        [3, 0],
        [0, 0],
        [2, 3],
    ]
    assert tokenizer.inputs(["cat", "the dog"]).tolist() == [[3, 0], [2, 5]]
    assert WordTokenizer.from_text("b a a <unk> c", vocab_size=3).words == ("a",)


def test_what_a_word_is():
    text = "Don\u2019t 'pay' $12.50x <EOS> cafe\u0301\r\nहिन्दी 日本"
    assert WordTokenizer.from_text(text).words == (
        *("'", "don't", "pay", "$", "12", ".", "50", "x", "<eos>", "caf\u00e9", "\n"),
        *("हिन्दी", "日", "本"),
    )


def test_bpe_compresses_and_loses_nothing():
    tokenizer = SubwordTokenizer.from_text(TEXT, vocab_size=280)
    assert tokenizer.vocab_size == 280
    assert len(tokenizer.encode(TEXT)) < len(TEXT) / 2
    for text in TEXT, STRANGE, "":
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert SubwordTokenizer.from_text(TEXT, vocab_size=280) == tokenizer == copy.deepcopy(tokenizer)


def test_a_long_text_is_encoded_as_in_one_piece(monkeypatch):
    import tokenizers

    text = "".join(np.random.default_rng(0).choice(list("ab's1  \n\n.\x1c\xa0"), 5000))
    tokenizer = SubwordTokenizer.from_text(text)
    whole = tokenizers.Tokenizer.from_str(json.dumps(tokenizer.definition)).encode(text).ids
    monkeypatch.setattr(subwords, "_PIECE_LENGTH", 3)
    assert tokenizer.encode(text).tolist() == whole


def test_any_tokenizer_json(tmp_path):
    import tokenizers

    vocabulary = {"[UNK]": 0, "play": 1, "##ing": 2, "we": 3}
    engine = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    engine.decoder = tokenizers.decoders.WordPiece()
    engine.add_special_tokens(["[END]"])
    engine.enable_truncation(2)
    engine.save(str(tmp_path / "tokenizer.json"))
    tokenizer = SubwordTokenizer.from_file(tmp_path / "tokenizer.json")
    assert tokenizer.encode("we playing [END]").tolist() == [3, 1, 2, 4]
    model = Scripted(tokenizer, [1, 2, 4])
    assert list(gl.generate(model, "we", 3, stream=True)) == [" play", "ing", " [END]"]


@pytest.mark.parametrize("kind", ["characters", "words", "bpe"])
def test_a_text_file_trains_saves_and_generates(tmp_path, kind):
    (tmp_path / "a.txt").write_text("one two three four, " * 60, "utf-8")
    gl.seed(0)
    data = gl.data.text(tmp_path / "a.txt", context=8, tokenizer=kind)
    model = gl.models.GPT(data.preprocessing.vocab_size, 8, 1, 1, 16)
    optimizer = gl.optim.AdamW(model.parameters(), lr=0.02)
    loss = nn.functional.cross_entropy
    gl.fit(model, data.train, loss=loss, optimizer=optimizer, steps=60, progress=False)
    gl.save(model, tmp_path / "m", data.preprocessing)
    loaded = gl.load(tmp_path / "m")
    assert loaded.preprocessing == data.preprocessing
    assert gl.generate(loaded, " one two", 12, temperature=0).startswith(" three four,")
    assert gl.predict(loaded, " two")[0, -1].strip() in ("three", "")


def test_streamed_text_has_whole_characters():
    tokenizer = SubwordTokenizer.from_text("", vocab_size=256)
    ids = tokenizer.encode("é🙂!日")
    assert list(gl.generate(Scripted(tokenizer, ids), "a", 10, stream=True)) == list("é🙂!日")
    assert gl.generate(Scripted(tokenizer, ids), "a", 9) == "é🙂!"
    assert gl.generate(Scripted(tokenizer, ids[[3, 6, 0, 6]]), "a", 4) == "!!"


def test_placeholders_are_never_generated():
    model = Scripted(WordTokenizer(["yes"]), [0, 1])
    assert gl.generate(model, "anything", 3) == " yes yes yes"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: WordTokenizer(["a", "a"]), DataError, "distinct"),
        (lambda: WordTokenizer("abc"), DataError, "list"),
        (lambda: WordTokenizer(["a"]).decode([3]), RangeError, "0 to 2"),
        (lambda: SubwordTokenizer({"model": 1}), DataError, "tokenizer.json"),
        (lambda: SubwordTokenizer.from_file(__file__), DataError, "not a tokenizer.json"),
        (lambda: SubwordTokenizer.from_text("a", 100), UsageError, "256"),
        (lambda: SubwordTokenizer.from_text("\udcff"), DataError, "U\\+DCFF"),
        (lambda: gl.data.text(__file__, tokenizer="letters"), UsageError, "words, bpe"),
        (lambda: gl.data.text(__file__, vocab_size=300), UsageError, "every character"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
