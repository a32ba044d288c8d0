"""Models of transformers through gl.import_torch. benchmarks/architectures.py tries many more."""

import numpy as np
import pytest

import gradloom as gl
from gradloom import optim

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch_twins import output_difference, training_difference  # noqa: E402

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 24, "vocab_size": 30}


def text(rows, length):
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, -1] = 0
    return {"input_ids": torch.randint(3, 30, (rows, length)), "attention_mask": mask}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    gl.seed(0)
    gl.use_device("reference")


def test_a_mixture_of_experts_matches():
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=1, num_local_experts=5)
    module, example = transformers.MixtralForCausalLM(config), text(3, 7)
    example["labels"] = example["input_ids"]
    model = gl.import_torch(module, example)
    error, moved = training_difference(model, module, example)
    assert error < 1e-5 < moved
    assert output_difference(model, module, text(1, 2)) < 1e-5


def test_bert_is_fine_tuned_resumed_saved_and_exported(tmp_path):
    config = transformers.BertConfig(**SMALL, hidden_dropout_prob=0.2, max_position_embeddings=64)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "hub")
    module = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hub")
    data = text(8, 6)
    data["labels"] = data["input_ids"][:, 1] % 2
    rows = [{name: x[row] for name, x in data.items()} for row in range(8)]
    loader = torch.utils.data.DataLoader(rows, batch_size=4)

    def fitted(*epochs, **options):
        for count in epochs:
            gl.seed(0)
            model = gl.import_torch(module, next(iter(loader)))
            optimizer = optim.AdamW(model.parameters(), lr=1e-2)
            gl.fit(model, loader, optimizer=optimizer, epochs=count, progress=False, **options)
        return model

    with pytest.warns(UserWarning, match="Resuming from"):
        model, resumed = fitted(3), fitted(1, 3, checkpoint=tmp_path / "run")
    module.load_state_dict(resumed.state_dict())
    other = text(3, 9)
    assert output_difference(model, module, other) < 1e-5
    expected = module(**other).logits.detach()

    gl.save(model, tmp_path / "bert.safetensors")
    loaded = gl.load(tmp_path / "bert.safetensors")
    np.testing.assert_allclose(gl.predict(loaded, other), expected, atol=1e-5)

    onnxruntime = pytest.importorskip("onnxruntime")
    gl.export_onnx(loaded, tmp_path / "bert.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "bert.onnx")
    (logits,) = session.run(None, {name: x.int().numpy() for name, x in other.items()})
    np.testing.assert_allclose(logits, expected, atol=1e-5)


PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", lambda: text(2, 12)),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        lambda: torch.randn(1, 3, 224, 224),
    ),
    "microsoft/resnet-50": ("AutoModelForImageClassification", lambda: torch.randn(1, 3, 224, 224)),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda: {
            "input_features": torch.randn(1, 80, 3000),
            "decoder_input_ids": torch.tensor([[50258, 50259, 50359]]),
        },
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_weights_match(name, tmp_path):
    gl.use_device("cpu")
    kind, inputs = PUBLISHED[name]
    module, example = getattr(transformers, kind).from_pretrained(name), inputs()
    gl.save(gl.import_torch(module, example), tmp_path / "model.safetensors")
    error = output_difference(gl.load(tmp_path / "model.safetensors"), module, example)
    print(f"{name}: {error:.0e}")
    assert error < 1e-4
