"""A table's sentences, read by a pretrained encoder: here a tiny random BERT in a folder."""

import json
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from command_line import assert_refused, column, predictions, results, run, succeed, working_in

import gradloom as gl
from gradloom.data.text.published_encoder import published_encoder
from gradloom.errors import DataError, UsageError
from gradloom.train.display.progress import Progress

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WIDTH = 16
# Each of these words comes once in a table, so only the encoder can know the class of a new one.
RARE = [chr(0x4E00 + at) for at in range(400)]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "it", "was", "so", "very", "good", "bad", *RARE]
TEXTS = ["it was good", "", "Unknown wörds, 一 and ☃", "so very bad " * 8, "very " * 600]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("bert"), np.random.default_rng(0)
    config = {
        "model_type": "bert",
        "vocab_size": len(WORDS),
        "hidden_size": WIDTH,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
        "layer_norm_eps": 1e-12,
    }
    parts = {"embeddings.LayerNorm": (WIDTH,)}
    for at in range(2):
        own = {f"attention.self.{x}": (WIDTH, WIDTH) for x in ("query", "key", "value")} | {
            "attention.output.dense": (WIDTH, WIDTH),
            "attention.output.LayerNorm": (WIDTH,),
            "intermediate.dense": (24, WIDTH),
            "output.dense": (WIDTH, 24),
            "output.LayerNorm": (WIDTH,),
        }
        parts |= {f"encoder.layer.{at}.{name}": shape for name, shape in own.items()}
    weights = {}
    for name, shape in parts.items():
        weights[f"{name}.weight"] = random.normal(len(shape) == 1, 0.15, shape)
        weights[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
    for name, count in ("word", len(WORDS)), ("position", 512), ("token_type", 2):
        weights[f"embeddings.{name}_embeddings.weight"] = random.normal(0, 0.3, (count, WIDTH))
    weights["embeddings.word_embeddings.weight"][-400:, 0] = np.resize([2, -2], 400)
    arrays = {name: x.astype(np.float32) for name, x in weights.items()}
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    ids = {word: at for at, word in enumerate(WORDS)}
    tokenizers.BertWordPieceTokenizer(ids).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(autouse=True)
def workplace(tmp_path, bert, monkeypatch):
    gl.seed(0)
    monkeypatch.setenv("GRADLOOM_ENCODER", str(bert))
    with working_in(tmp_path):
        yield


def reviews(start, stop, path=None):
    rows = [
        {"review": f"it was {RARE[n]}", "mood": ["up", "down"][n % 2]} for n in range(start, stop)
    ]
    for n, row in enumerate(rows):  # so that the terms tell the rows apart
        row["review"] += "".join(f" w{n // 2 // 3**k % 3}{k}" for k in range(4))
    if path:
        lines = ["review,mood", *(",".join(row.values()) for row in rows)]
        path.write_text("\n".join(lines), encoding="utf-8")
    return rows


def trained(**options):
    recipe = gl.table_recipe(gl.data.table(reviews(0, 80), "mood", **options))
    recipe.fit(steps=10, progress=False)
    return recipe.model


def assert_as_transformers(source, texts):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.no_grad():
        states = transformers.BertModel.from_pretrained(source).eval()(**batch).last_hidden_state
    sums = (states * batch["attention_mask"][..., None]).sum(1)
    expected = torch.nn.functional.normalize(sums).numpy()
    # The weights are rounded to float16, which has 11 bits.
    np.testing.assert_allclose(published_encoder(source)(texts), expected, atol=1e-3)


def test_vectors_are_those_of_transformers(bert):
    assert_as_transformers(str(bert), TEXTS)


@pytest.mark.long
def test_the_published_encoder_gives_the_vectors_of_transformers():
    gl.use_device("cpu")
    assert_as_transformers(MINILM, [*TEXTS, "My card still hasn't arrived. Where is it?"])


def test_the_model_file_stands_alone(tmp_path, bert, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ENCODER", str(shutil.copytree(bert, tmp_path / "copy")))
    reviews(0, 120, tmp_path / "a.csv")
    new = reviews(200, 260, tmp_path / "b.csv")
    out = succeed("train a.csv --target mood --steps 100 --out m.safetensors")
    assert "and a pretrained encoder" in out.out + out.err
    shutil.rmtree(tmp_path / "copy")
    monkeypatch.setenv("GRADLOOM_ENCODER", "0")

    assert column(predictions("m.safetensors b.csv"), "prediction") == [row["mood"] for row in new]
    assert results("evaluate m.safetensors b.csv")["accuracy"] == 1
    assert "review" in succeed("explain m.safetensors b.csv").out
    succeed("train b.csv --model m.safetensors --steps 5 --out n.safetensors")
    assert gl.load("n.safetensors").preprocessing.encoder is not None
    line = "train b.csv --model m.safetensors --no-encoder --out o.safetensors"
    assert_refused(line, "is settled", tmp_path)


def test_the_encoder_is_left_out_where_the_terms_say_all():
    random = np.random.default_rng(0)
    rows = [
        {"review": f"it was {mood} {' '.join(random.choice(RARE[:12], 4))}", "mood": mood}
        for mood in ["fine", "poor"] * 50
    ]
    data = gl.data.table(rows, "mood")
    assert "did not help" in data.description
    assert data.preprocessing == gl.data.table(rows, "mood", encoder=False).preprocessing
    forced = gl.data.table(rows, "mood", encoder=True, folds=2)
    assert forced.preprocessing.features == data.preprocessing.features + WIDTH
    assert all(fold.preprocessing.encoder for fold in forced.folds())


def test_without_a_network_the_terms_do(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.delenv("GRADLOOM_ENCODER")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    data = gl.data.table(reviews(0, 80), "mood")
    assert f"Cannot download the sentence encoder {MINILM}" in data.description
    assert data.preprocessing == gl.data.table(reviews(0, 80), "mood", encoder=False).preprocessing
    with pytest.raises(DataError, match="Cannot download"):
        gl.data.table(reviews(0, 80), "mood", encoder=True)


@pytest.mark.parametrize("had_encoder", [True, False])
def test_a_run_resumes_with_the_features_that_it_began_with(tmp_path, monkeypatch, had_encoder):
    reviews(0, 80, tmp_path / "a.csv")
    line = "train a.csv --target mood --steps 12"
    with monkeypatch.context() as patch:
        if not had_encoder:
            patch.setenv("GRADLOOM_ENCODER", "0")
        succeed(f"{line} --out whole.safetensors")
        patch.setattr(Progress, "end_epoch", lambda *_, **__: signal.raise_signal(signal.SIGINT))
        assert run(f"{line} --out m.safetensors").code == 130
    succeed(f"{line} --out m.safetensors --resume")
    whole, resumed = gl.load("whole.safetensors"), gl.load("m.safetensors")
    assert (resumed.preprocessing.encoder is not None) == had_encoder
    for one, other in zip(whole.parameters(), resumed.parameters(), strict=True):
        np.testing.assert_array_equal(one.numpy(), other.numpy())


def test_exports_name_the_flag(tmp_path):
    model = trained()
    for export, name in (gl.export_onnx, "m.onnx"), (gl.export_web, "site"):
        with pytest.raises(UsageError, match=r"'review'.*--no-encoder"):
            export(model, name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("words", lambda x: x + 1, "checksum"),
        ("1.up.bias", lambda x: x[1:], "does not fit"),
        ("1.up.bias", lambda x: x.astype(np.float32), "does not fit"),
        ("words", np.ravel, "lacks its weights"),
    ],
)
def test_a_changed_encoder_is_refused(name, change, message):
    gl.save(trained(), "m.safetensors")
    with safetensors.safe_open("m.safetensors", "numpy") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load_file("m.safetensors")
    arrays[f".preprocessing.{name}"] = change(arrays[f".preprocessing.{name}"])
    safetensors.numpy.save_file(arrays, "changed.safetensors", metadata)
    with pytest.raises(DataError, match=message):
        gl.load("changed.safetensors")
