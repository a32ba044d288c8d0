"""ONNX files as models, against onnxruntime and against the PyTorch modules that they came from."""

import contextlib
import copy
import json
import os

import command_line
import numpy as np
import pytest
from conftest import require
from onnx_files import (
    assert_matches_runtime,
    exported,
    numbers,
    onnx,
    parsed,
    runtime_outputs,
    written,
)

import gradloom as gl
from gradloom import nn, optim
from gradloom.data import ImagePreprocessing
from gradloom.errors import DataError, DTypeError, ShapeError, UsageError
from gradloom.nn import functional as F

torch = pytest.importorskip("torch")

BATCH, BOTH = {0: "batch"}, {0: "batch", 1: "length"}
DENSE = "g (float[n,3] x) => (float[n,2] y) { y = Gemm(x, w, b) }"
DENSE_WEIGHTS = {"w": numbers(3, 2), "b": numbers(2)}


@pytest.fixture(autouse=True)
def _reference():
    gl.use_device("reference")
    torch.manual_seed(0)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(20, 8), torch.nn.Embedding(40, 8)
        self.first, self.second = torch.nn.LayerNorm(8), torch.nn.LayerNorm(8)
        self.mix, self.head = torch.nn.Linear(8, 24), torch.nn.Linear(8, 1)

    def forward(self, ids, mask):
        batch, length = ids.shape
        x = self.first(self.tokens(ids) + self.places(torch.arange(length)))
        q, k, v = self.mix(x).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        hidden = (1.0 - mask[:, None, None].expand(batch, 1, length, length).float()) * -1e9
        mixed = (q @ k.transpose(2, 3) / 2 + hidden).softmax(-1) @ v
        x = self.second(x + torch.nn.functional.gelu(mixed.transpose(1, 2).flatten(2)))
        return self.head(x).mean(1)


class Recurrent(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(3, 4, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        return self.layer(x)[0][:, -1]


def convolutional():
    norm = torch.nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    norm.running_var.uniform_(1, 2)
    return torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        torch.nn.ReLU6(),
        norm,
        torch.nn.MaxPool2d(3, 2, ceil_mode=True),
        torch.nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, groups=2),
        torch.nn.Upsample(scale_factor=2),
        torch.nn.AvgPool2d(4),
        torch.nn.Flatten(),
        torch.nn.Linear(32, 3),
    )


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(20, size=(batch, length))
    return ids, (np.arange(length) < length - np.arange(batch)[:, None] % 3).astype(np.int64)


@pytest.mark.parametrize("opset", [9, 12, 17])
def test_a_transformer_traces_at_any_batch_size_and_length(opset, tmp_path):
    path = exported(tmp_path, Encoder(), *tokens(2, 5), free=BOTH, opset=opset)
    compiled = gl.compile(gl.load(path))
    for size in (1, 3), (4, 9):
        assert_matches_runtime(compiled, path, *tokens(*size))


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 20])
def test_a_convolutional_network_of_each_opset(opset, tmp_path):
    network = convolutional()
    if opset < 10:  # which has no ceil_mode
        network[3] = torch.nn.MaxPool2d(2)
    if opset < 9:  # to which PyTorch exports no Upsample
        network[5], network[6] = torch.nn.Identity(), torch.nn.AvgPool2d(2)
    path = exported(tmp_path, network, numbers(1, 2, 8, 8), free=BATCH, opset=opset)
    assert_matches_runtime(gl.compile(gl.load(path)), path, numbers(3, 2, 8, 8))


CASES = {
    "transformer": (Encoder, lambda n: tokens(n, 6), BOTH),
    "convolutional": (convolutional, lambda n: [numbers(n, 2, 8, 8)], BATCH),
    "lstm": (lambda: Recurrent(torch.nn.LSTM), lambda n: [numbers(n, 6, 3)], BOTH),
    "gru": (lambda: Recurrent(torch.nn.GRU), lambda n: [numbers(n, 6, 3)], BOTH),
    "transformer for one example": (Encoder, lambda n: tokens(n, 6), None),
    "lstm for one example": (lambda: Recurrent(torch.nn.LSTM), lambda n: [numbers(n, 6, 3)], None),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_the_original_does_and_saves_and_exports(name, tmp_path):
    build, make_inputs, free = CASES[name]
    original, inputs = build(), make_inputs(4)
    model = gl.load(exported(tmp_path, original, *make_inputs(1), free=free))
    if free:  # For a fixed length, the exporter keeps only the positions that it needs.
        assert sum(x.size for x in model.parameters()) == sum(
            map(torch.numel, original.parameters())
        )

    given = [torch.as_tensor(x) for x in inputs]
    targets = numbers(*original(*given).shape)
    theirs = torch.optim.SGD(original.parameters(), 0.1)
    for _ in range(3):
        theirs.zero_grad()
        torch.nn.functional.mse_loss(original(*given), torch.as_tensor(targets)).backward()
        theirs.step()
    ours = optim.SGD(model.parameters(), 0.1)
    gl.fit(model, (tuple(inputs), targets), loss=F.mse_loss, optimizer=ours, epochs=3, batch_size=4)
    expected = original(*given).detach().numpy()
    np.testing.assert_allclose(gl.predict(model, tuple(inputs)), expected, atol=1e-5)

    gl.save(model, tmp_path / "saved.safetensors")
    again = gl.load(tmp_path / "saved.safetensors")
    np.testing.assert_array_equal(again(*inputs), copy.deepcopy(model)(*inputs))
    assert [x for x, _ in again.named_parameters()] == [x for x, _ in model.named_parameters()]
    if name != "lstm for one example":
        gl.export_onnx(again, tmp_path / "again.onnx")
        (outputs,) = runtime_outputs(tmp_path / "again.onnx", *inputs)
        np.testing.assert_allclose(outputs, expected, atol=1e-5)
        assert list(gl.load(tmp_path / "again.onnx").inputs) == list(model.inputs)


def test_a_training_step_on_the_cpu_is_the_references(tmp_path):
    path, results = exported(tmp_path, Encoder(), *tokens(2, 5), free=BOTH), []
    for name in "reference", "cpu":
        require(name)
        model = gl.load(path)
        step = gl.compile(lambda *x, m=model: gl.grad(m(*x).sum(), m.parameters()))
        results.append([x.numpy() for x in step(*tokens(3, 6))])
    for expected, found in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_only_what_was_trained_is_a_parameter(tmp_path):
    """As tf2onnx writes a graph: channels last, and every constant an initialiser."""
    weights = {"kernel": numbers(4, 3, 1, 1), "scale": numbers(4), "shift": numbers(4, seed=1)}
    weights |= {"dense": numbers(4, 1), "bias": numbers(1)}
    fixed = {"mean": numbers(3), "deviation": numbers(3) + 5, "average": numbers(4, seed=2)}
    fixed |= {"variance": numbers(4) ** 2, "mask": np.float32([0, 0, 0, -1e9])}
    constants = {"epsilon": np.float32([1e-3]), "scales": np.float32([1, 1, 2, 2])}
    text = """g (float[n,5,5,3] x) => (float[n,1] y) {
        a = Sub(x, mean)  b = Div(a, deviation)  c = Transpose<perm=[0,3,1,2]>(b)
        d = Conv(c, kernel)  e = BatchNormalization(d, scale, shift, average, variance)
        f = Resize(e, "", scales)  h = ReduceMean<axes=[2,3], keepdims=0>(f)  i = Add(h, epsilon)
        j = Add(i, mask)  k = Softmax(j)  l = MatMul(k, dense)  y = Add(l, bias) }"""
    path = written(tmp_path, text, 13, **weights, **fixed, **constants)
    model = gl.load(path)
    assert dict(model.named_parameters()).keys() == weights.keys()
    assert dict(model.named_buffers()).keys() == fixed.keys()
    assert_matches_runtime(gl.compile(model.train()), path, numbers(2, 5, 5, 3))


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (7, "a = Slice<starts=[1], ends=[9223372036854775807], axes=[2]>(x) y = Clip<min=0.0>(a)"),
        (7, "y = Pad<pads=[0,0,1,-1,0,0,0,2], value=2.0>(x)"),
        (7, 'y = Upsample<scales=[1.0,1.0,2.0,1.5], mode="linear">(x)'),
        (7, "a = Dropout<ratio=0.2>(x) y, b = Split<axis=1, split=[2,1]>(a)"),
        (9, "a, b = TopK<k=2>(x) c = Unsqueeze<axes=[0]>(a) y = ReduceSum<axes=[1]>(c)"),
        (10, "s = Constant<value=float[4]{1,1,0.6,2}>() y = Resize(x, s)"),
        (17, "y = MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[1,0,1,1], ceil_mode=1>(x)"),
    ],
)
def test_operators_mean_what_they_did_in_their_opset(opset, nodes, tmp_path):
    path = written(tmp_path, f"g (float[n,3,5,4] x) => (float[a,b,c,d] y) {{ {nodes} }}", opset)
    assert_matches_runtime(gl.load(path), path, numbers(2, 3, 5, 4))


def test_functions_branches_and_loops_trace_and_save(tmp_path):
    text = """g (float[n,3] x) => (float[n,3] y) {
        a = own.Leak<by=0.3>(x)  b = own.Leak(a)
        s = Shape<end=1>(x)  one = Constant<value=int64[1]{1}>()  alone = Equal(s, one)
        c = If(alone) <then_branch=t () => (float[n,3] r) { r = Neg(b) },
                       else_branch=e () => (float[n,3] r) { r = Mul(b, w) }>
        y = Loop(s, "", c) <body=l (int64 i, bool on, float[n,3] v) => (bool go, float[n,3] r) {
            go = Identity(on)  r = Sin(v) }> }
        <domain: "own", opset_import: ["": 17]>
        Leak <by: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @by>(x) }"""
    path = written(tmp_path, text, w=numbers(3))
    gl.save(gl.load(path), tmp_path / "saved.safetensors")
    for batch in 1, 3:
        assert_matches_runtime(
            gl.compile(gl.load(tmp_path / "saved.safetensors")), path, numbers(batch, 3)
        )


def test_a_file_for_one_batch_size_never_mixes_examples(tmp_path):
    text = """g (float[{0},4] x) => (float[{0},4] y) {{
        a = Reshape(x, halves)  b = Softmax<axis=1>(a)  y = Reshape(b, rows) }}"""
    path = written(tmp_path, text.format(1), halves=[1, -1, 2], rows=[-1, 4])
    x = numbers(3, 4)
    expected = np.concatenate([runtime_outputs(path, row[None])[0] for row in x])
    np.testing.assert_allclose(gl.load(path)(x), expected, atol=1e-6)
    path = written(tmp_path, text.format(2), halves=[2, -1, 2], rows=[-1, 4])
    with pytest.raises(ShapeError, match="exactly 2, but got 4"):
        gl.load(path)(numbers(4, 4))


def test_wrong_calls_are_explained(tmp_path):
    model = gl.load(exported(tmp_path, Encoder(), *tokens(2, 5), free=BOTH))
    ids, mask = tokens(2, 4)
    np.testing.assert_array_equal(model(x1=mask, x0=ids), model(ids, mask))
    with pytest.raises(UsageError, match="takes x0, x1"):
        model(ids)
    with pytest.raises(DTypeError, match="'x0' takes int64"):
        model(ids * 0.5, mask)
    with pytest.raises(IndexError, match=r"In the Gather node.*40"):
        model(ids * 0 + 40, mask)
    model = gl.load(exported(tmp_path, convolutional(), numbers(1, 2, 8, 8), free=BATCH))
    with pytest.raises(ShapeError, match="channels first"):
        model(numbers(1, 8, 8, 2))
    model = gl.load(written(tmp_path, "g (float[n] x) => (int64[1,m] y) { y = NonZero(x) }"))
    assert model([0.0, 2.0]).tolist() == [[1]]
    with pytest.raises(UsageError, match=r"NonZero.*depends on the data"):
        gl.compile(model)(np.ones(2))


def test_an_inner_value_takes_a_new_head(tmp_path):
    text = "g (float[n,3] x) => (float[n,2] y) { h = Gemm(x, w, b)  y = Gemm(h, v) }"
    model = gl.load(written(tmp_path, text, **DENSE_WEIGHTS, v=numbers(2, 2)))
    whole = nn.Sequential(model.with_outputs("h"), nn.Linear(2, 5))
    assert whole[0].w is model.w and len(whole.parameters()) == 4
    gl.save(whole, tmp_path / "whole.safetensors")
    x = numbers(2, 3)
    np.testing.assert_array_equal(gl.load(tmp_path / "whole.safetensors")(x), whole(x))


# Files that are refused.


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("a = Det(x) y = own.Mystery(a)", 17, "operators Det, own.Mystery"),
        ("y = Relu(x)", 6, "opset 6"),
        ("y = Relu<leak=1.0>(x)", 17, "Relu's attribute 'leak'"),
        ('y = Gelu<approximate="fast">(x)', 20, "approximate='fast'"),
        ("y = Cast<to=5>(x)", 17, "int16"),
        ("y = Add(x)", 17, "Add node is malformed"),
        ("a = Neg(y) y = Neg(a)", 17, "no earlier node"),
        ('y = own.F(x) } <domain: "own"> F (x) => (y) { y = own.F(x)', 17, "nested"),
    ],
)
def test_what_cannot_run_is_refused_at_load(nodes, opset, message, tmp_path):
    with pytest.raises(DataError, match=message):
        gl.load(written(tmp_path, f"g (float[2,2] x) => (float[2,2] y) {{ {nodes} }}", opset))


def test_a_damaged_file_gives_an_error_of_ours(tmp_path):
    path = exported(tmp_path, convolutional(), numbers(1, 2, 8, 8), free=BATCH)
    sound, generator = path.read_bytes(), np.random.default_rng(0)
    for length in 0, 1, 100, len(sound) - 20:
        path.write_bytes(sound[:length])
        with pytest.raises(DataError, match="cut short"):
            gl.load(path)
    for _ in range(100):
        changed = bytearray(sound)
        changed[generator.integers(len(sound))] = generator.integers(256)
        path.write_bytes(changed)
        with contextlib.suppress(gl.GradloomError):
            gl.summary(gl.load(path), input_shape=(2, 2, 8, 8))


def with_external_data(folder, location, **entries):
    model = parsed(DENSE, **DENSE_WEIGHTS)
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_from_the_models_folder(tmp_path):
    path = with_external_data(tmp_path / "model", "w.bin", offset=4, length=24)
    (tmp_path / "model" / "w.bin").write_bytes(bytes(4) + DENSE_WEIGHTS["w"].tobytes())
    assert_matches_runtime(gl.load(path), path, numbers(2, 3))
    (tmp_path / "snapshot").mkdir()  # A hub's cache links each name to a folder of contents.
    for name in "model.onnx", "w.bin":
        os.symlink(tmp_path / "model" / name, tmp_path / "snapshot" / name)
    assert_matches_runtime(gl.load(tmp_path / "snapshot" / "model.onnx"), path, numbers(2, 3))
    with pytest.raises(DataError, match="cut short"):
        gl.load(with_external_data(tmp_path / "model", "w.bin", offset=8))
    with pytest.raises(DataError, match=r"'gone\.bin' is not a file"):
        gl.load(with_external_data(tmp_path / "model", "gone.bin"))


@pytest.mark.parametrize("location", ["../private", "{}/private", "link", "up/private", r"..\x"])
def test_external_data_elsewhere_is_refused(location, tmp_path):
    (tmp_path / "private").write_bytes(bytes(24))
    path = with_external_data(tmp_path / "model", location.format(tmp_path))
    os.symlink(tmp_path / "private", tmp_path / "model" / "link")
    os.symlink(tmp_path, tmp_path / "model" / "up")
    with pytest.raises(DataError, match="outside the model's folder"):
        gl.load(path)


def test_a_weights_name_cannot_replace_a_part_of_the_model(tmp_path):
    names = ["forward", "__class__", "a", "a.b", "training.weight", "..", "_onnx"]
    model = parsed("g (float[n,2] x) => (float[n,2] y) { y = Sum(x) }")
    model.graph.node[0].input.extend(names)
    for seed, name in enumerate(names):
        model.graph.initializer.append(onnx.numpy_helper.from_array(numbers(2, seed=seed), name))
    onnx.save(model, path := tmp_path / "model.onnx")
    gl.save(gl.load(path), tmp_path / "saved.safetensors")
    assert_matches_runtime(gl.load(tmp_path / "saved.safetensors"), path, numbers(3, 2))


@pytest.mark.parametrize(
    ("old", "new"),
    [('"Gemm"', '"eval"'), ('"key": "w"', '"key": "forward"'), ('["x", "w"', '["x", "z"')],
)
def test_a_stored_graph_is_not_trusted(old, new, tmp_path):
    from safetensors import safe_open
    from safetensors.numpy import load_file, save_file

    gl.save(gl.load(written(tmp_path, DENSE, **DENSE_WEIGHTS)), path := tmp_path / "m.safetensors")
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["gradloom"]) | {"checksum": None}
    assert old in json.dumps(header)
    save_file(load_file(path), path, {"gradloom": json.dumps(header).replace(old, new)})
    with pytest.raises(DataError, match=r"eval|forward|'z'"):
        gl.load(path)


# Our own exports, and the command line.


@pytest.mark.parametrize("ending", [[], [nn.Softmax()]])
def test_our_export_comes_back_with_its_preprocessing(ending, tmp_path):
    layers = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3), *ending]
    model = nn.Sequential(*layers)
    model.preprocessing, model.metadata = ImagePreprocessing((4, 4, 1), list("abc")), {"note": 1}
    gl.export_onnx(model, tmp_path / "model.onnx")
    again = gl.load(tmp_path / "model.onnx")
    pixels = np.random.default_rng(0).integers(256, size=(5, 4, 4, 1), dtype=np.uint8)
    expected, found = (gl.predict(x, pixels, details=True) for x in (model, again))
    assert list(found.answers) == list(expected.answers) and again.metadata == {"note": 1}
    np.testing.assert_allclose(found.probabilities, expected.probabilities, atol=1e-6)
    assert len(again.parameters()) == len(model.parameters())


def test_the_command_line_takes_a_classifier_from_scikit_learn(tmp_path, monkeypatch):
    """The graph is what skl2onnx writes for a scaler and an MLPClassifier."""
    text = """g (float[n,3] X) => (string[n] label, seq(map(string, float)) shares) {
        s = ai.onnx.ml.Scaler<offset=[1.0,0.0,0.0], scale=[2.0,1.0,1.0]>(X)
        m = MatMul(s, w)  a = Add(m, b)  p = Softmax(a)  i = ArgMax<axis=1>(p)
        shares = ai.onnx.ml.ZipMap<classlabels_strings=["no","yes"]>(p)
        c = ai.onnx.ml.ArrayFeatureExtractor(classes, i)  label = Reshape(c, flat) }"""
    classes = np.array(["no", "yes"], object)
    path = written(tmp_path, text, **DENSE_WEIGHTS, classes=classes, flat=[-1])
    monkeypatch.chdir(tmp_path)
    np.savetxt("rows.csv", x := numbers(8, 3), delimiter=",", header="a,b,c", comments="")
    labels, shares = runtime_outputs(path, x)
    command_line.succeed("convert model.onnx model.safetensors")
    for name in "model.onnx", "model.safetensors":
        rows = command_line.predictions(f"{name} rows.csv --device reference")
        assert command_line.column(rows, "prediction") == list(labels)
        found = command_line.column(rows, "probability", float)
        np.testing.assert_allclose(list(found), [max(x.values()) for x in shares], atol=1e-5)
    described = command_line.results("inspect model.onnx")
    assert described["parameters"] == 8 and described["inputs"]["X"]["shape"] == ["n", 3]


def test_predict_takes_several_inputs_by_name(tmp_path, monkeypatch):
    path, (ids, mask) = exported(tmp_path, Encoder(), *tokens(2, 5), free=BOTH), tokens(3, 7)
    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", x1=mask, x0=ids)
    rows = command_line.predictions("torch.onnx rows.npz --device reference")
    found = list(command_line.column(rows, "prediction", float))
    np.testing.assert_allclose(found, runtime_outputs(path, ids, mask)[0][:, 0], atol=1e-5)
    np.savez("ids.npz", x0=ids)
    command_line.assert_refused("predict torch.onnx ids.npz", "x0, x1", tmp_path)


@pytest.mark.long
def test_the_published_minilm_matches_onnxruntime(device):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    compiled = gl.compile(gl.load(path))
    for size in (1, 7), (3, 20):
        ids, mask = tokens(*size)
        assert_matches_runtime(compiled, path, ids * 997, mask, ids * 0, tolerance=1e-4)
