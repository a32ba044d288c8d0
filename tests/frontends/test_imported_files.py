"""An imported PyTorch model in a model file."""

import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import gradloom as gl
from gradloom.formats import architecture

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch_twins import output_difference, training_difference  # noqa: E402


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 4), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 9)
        self.head.weight = self.embedding.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("places", torch.randn(12, 4), persistent=False)
        self.gain = torch.rand(4)

    def forward(self, ids, scale=1):
        x = self.embedding(ids) + self.places[: ids.shape[1]]
        if len(ids) == 1:
            x = -x
        return {"logits": self.head(self.norm(x.mT).mT * self.gain) * scale, "length": x.shape[1]}


def ids(*shape):
    return torch.randint(9, shape)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("imported") / "model.safetensors"
    gl.save(gl.import_torch(Tagger().eval(), ids(2, 5)), path)
    return path


@pytest.fixture
def saved(path):
    torch.manual_seed(0)
    gl.use_device("reference")
    return Tagger().eval(), path


def test_a_file_runs_and_trains_at_other_sizes(saved, tmp_path):
    module, path = saved
    model = gl.load(path)
    for shape in (2, 5), (1, 12), (1, 1), (7, 3):
        assert output_difference(model, module, ids(*shape)) < 1e-5
    assert model(ids(2, 3))["length"] == 3
    error, moved = training_difference(model.train(), module.train(), ids(3, 4))
    assert error < 1e-5 < moved
    assert model.head.weight is model.embedding.weight
    gl.save(model, path := tmp_path / "trained.safetensors")
    for twin in gl.load(path), copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert output_difference(twin.eval(), module.eval(), ids(4, 2)) < 1e-5


def test_a_file_needs_no_pytorch(saved):
    module, path = saved
    program = (
        "import sys; sys.modules['torch'] = None; import gradloom as gl, numpy as np;"
        "gl.use_device('reference');"
        f"print(gl.load({str(path)!r})(np.array([[1, 2, 3]]))['logits'].tolist())"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    expected = module(torch.tensor([[1, 2, 3]]))["logits"].detach()
    np.testing.assert_allclose(json.loads(output.stdout), expected, atol=1e-5)


def test_a_call_that_the_file_lacks_is_refused(saved):
    model = gl.load(saved[1])
    with pytest.raises(gl.GradloomError, match=r"needs .*ids.shape\[1\].*\(2, 13\)"):
        model(ids(2, 13))
    with pytest.raises(gl.GradloomError, match=r"takes \(ids: int32 with 2 axes\).*scale: 2"):
        model(ids(2, 3), 2)


def test_frozen_statistics_stay_in_a_loaded_model(saved):
    module, path = saved
    model = gl.load(path).train()
    model.norm.freeze()
    assert output_difference(model, module, ids(3, 4)) < 1e-5
    assert model.norm.num_batches_tracked.item() == 0


def test_a_recurrent_layers_file_takes_any_length(tmp_path):
    gl.use_device("reference")
    module = nn.GRU(3, 4, bidirectional=True).eval()
    gl.save(gl.import_torch(module, torch.ones(5, 2, 3)), tmp_path / "gru.safetensors")
    model = gl.load(tmp_path / "gru.safetensors")
    assert output_difference(model, module, torch.randn(9, 4, 3)) < 1e-5


def test_an_imported_model_can_be_a_layer(tmp_path):
    model = gl.nn.Sequential(gl.import_torch(nn.Linear(3, 4), torch.ones(2, 3)), gl.nn.Linear(4, 2))
    gl.save(model, tmp_path / "m.safetensors")
    x = np.ones((5, 3))
    np.testing.assert_array_equal(gl.load(tmp_path / "m.safetensors")(x), model(x))


def _places(nest):
    for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
        yield nest, key
        if isinstance(item, dict | list):
            yield from _places(item)


def test_a_damaged_graph_gives_only_our_own_errors(saved):
    description = architecture.describe(gl.load(saved[1]))
    description["graph"]["programs"] = description["graph"]["programs"][:1]
    others = [None, -1, 10**30, "forward", "", [], {}, [[]], {"value": 999}, {"state": "x"}, 1.5]
    generator, refused = np.random.default_rng(0), 0
    for holder, key in list(_places(description["graph"])):
        original, holder[key] = holder[key], others[generator.integers(len(others))]
        try:
            model = architecture.build(description).eval()
            gl.summary(model, np.ones((2, 5), np.int32))
        except gl.GradloomError:
            refused += 1
        holder[key] = original
    assert refused > 200


def test_a_cnn_is_exported_and_its_file_takes_other_sizes(tmp_path):
    gl.use_device("reference")
    pool = nn.Sequential(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), pool).eval()
    gl.save(gl.import_torch(module, torch.ones(1, 3, 9, 9)), tmp_path / "cnn.safetensors")
    model = gl.load(tmp_path / "cnn.safetensors")
    assert output_difference(model, module, torch.randn(5, 3, 14, 7)) < 1e-5
    gl.export_web(model, tmp_path / "web")
    assert (tmp_path / "web" / "weights.bin").stat().st_size >= 4 * module[0].weight.numel()
    onnxruntime = pytest.importorskip("onnxruntime")
    gl.export_onnx(model, tmp_path / "cnn.onnx")
    x = torch.randn(4, 3, 9, 9)
    (output,) = onnxruntime.InferenceSession(tmp_path / "cnn.onnx").run(None, {"input": x.numpy()})
    np.testing.assert_allclose(output, module(x).detach(), atol=1e-5)
