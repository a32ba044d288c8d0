"""Exported models, run by onnxruntime."""

import json

import numpy as np
import pytest
from predecessor_files import Neurex, Tensorloop
from small_runs import on_reference  # noqa: F401

import gradloom as gl
from gradloom import models, nn
from gradloom.data import ImagePreprocessing
from gradloom.errors import DataError, DTypeError, ShapeError, UsageError
from gradloom.formats.exporting import export_onnx
from gradloom.nn import functional as F

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def floats(*shape):
    return lambda batch: np.random.default_rng(batch).normal(size=(batch, *shape)).astype("f4")


def integers(low, high, *shape, dtype=np.int32):
    return lambda batch: np.random.default_rng(batch).integers(low, high, (batch, *shape), dtype)


def session_of(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def assert_same(session, model, *inputs):
    names = [given.name for given in session.get_inputs()]
    results = session.run(None, dict(zip(names, inputs, strict=True)))
    expected = model(*map(gl.tensor, inputs))
    expected = expected if isinstance(expected, list) else [expected]
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        wanted = wanted.numpy()
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), number
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4, err_msg=f"output {number}")


def assert_exports(path, model, *makers, **options):
    export_onnx(model, path, tuple(make(4) for make in makers), **options)
    session = session_of(path)
    for batch in 1, 6:
        assert_same(session, model, *(make(batch) for make in makers))
    return session


def trained_a_little(model, inputs):
    """Running statistics that are not 0 and 1."""
    model.train()(inputs * 2 + 1 if inputs.dtype == np.float32 else inputs)
    return model.eval()


MODELS = {
    "mlp": (lambda: models.MLP(12, 3, (16, 8), dropout=0.5), floats(12)),
    "cnn": (lambda: models.CNN((12, 12, 1), 5, (4, 8), 16, batch_norm=True), floats(12, 12, 1)),
    "resnet": (lambda: models.ResNet18(10), floats(32, 32, 3)),
    "gpt": (lambda: models.GPT(20, 8, 2, 2, 16, dropout=0.1), integers(0, 20, 8)),
    "later layers": (
        lambda: nn.Sequential(
            *(nn.GroupNorm(2, 4), nn.ELU(), nn.Upsample(None, 2), nn.Upsample(5, mode="bilinear"))
        ),
        floats(3, 4, 4),
    ),
    "autoencoder": (lambda: models.Autoencoder((4, 4, 1), 3, (8,), True), floats(4, 4, 1)),
    **{
        cell: (
            lambda cell=cell: models.RNNClassifier(4, 3, 4, 5, 2, cell, bidirectional=True),
            integers(0, 4, 7),
        )
        for cell in ("rnn", "lstm", "gru")
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_a_ready_made_model_gives_our_outputs_at_two_batch_sizes(name, path):
    make, inputs = MODELS[name]
    assert_exports(path, trained_a_little(make(), inputs(3)), inputs)


def test_the_device_and_the_mode_leave_the_file_as_it_is(device, path, tmp_path):
    model = models.GPT(20, 1024, 1, 1, 64, dropout=0.5)  # long enough for fused attention
    export_onnx(model, path)
    assert model.training
    gl.use_device("reference")
    export_onnx(model.eval(), tmp_path / "again.onnx")
    assert path.read_bytes() == (tmp_path / "again.onnx").read_bytes()


def test_maps_of_floats(path):
    def maps(x, y):
        positive = abs(x) + 0.1
        plain = [gl.exp, gl.expm1, gl.sin, gl.cos, gl.tanh, gl.erf, gl.floor, gl.ceil, gl.sign]
        return [
            *(function(x) for function in [*plain, gl.negative, F.relu, F.gelu, F.softmax]),
            *(function(positive) for function in [gl.log, gl.log1p, gl.sqrt]),
            *(gl.log1p(x * 1e-8) * 1e8, gl.expm1(x * 1e-8) * 1e8, gl.round(gl.floor(x * 9) / 2)),
            *(x + y, x - y, x * y, x / positive, positive**y, x // 0.75, x % -0.75, x // 0, x % 0),
            *(gl.maximum(x, y), gl.minimum(x, y), x < y, x >= y, x == y, gl.isnan(gl.log(x))),
            *(gl.where(x > 0, x, y), gl.where(x <= 0, 0, y), gl.isinf(x / 0), x.astype(bool)),
            *(z.astype("int32") for z in (x * 9, x * 1e20, gl.log(x))),
        ]

    assert_exports(path, maps, floats(3, 4), floats(1, 4))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool_])
def test_operations_on_other_types(dtype, path):
    def operations(a):
        b = gl.flip(a, 1)
        results = [a + b, a * b, a & b, a | b, a ^ b, ~a, a < b, a <= b, a == b, a.T]
        results += [gl.maximum(a, b), gl.minimum(a, b), gl.where(a > b, a, b), gl.pad(a, 1)]
        results += [a.sum(1), a.max(0), a.min(), a.argmax(1), a.astype("float32"), a[:, [2, -1]]]
        results += [gl.concatenate([a, b]), gl.broadcast_to(a[:, :1], a.shape), a.astype("uint8")]
        if dtype is not np.bool_:
            results += [a - b, a // b, a % b, -a, abs(a), a ** (b % 3), a // (b * 0)]
            results.append((a % 5) @ (b % 5).T)  # small enough for uint8
        return results

    low, high = {np.int32: (-9, 9), np.uint8: (0, 256), np.bool_: (0, 2)}[dtype]
    assert_exports(path, operations, integers(low, high, 9, dtype=dtype))


def test_views_and_numbers_that_follow_the_batch_size(path):
    table = np.arange(12.0).reshape(4, 3)

    def views(x):
        batch = len(x)
        return [
            *(x[::-1], x[:, ::-2], x[:, 1:, 3:0:-1], x[-1], x[:, :0], x[:, :0].sum(1), x, x),
            *(x.transpose(2, 0, 1), x.reshape(2, -1), x.reshape(batch * 3, 4) @ table),
            *(gl.concatenate([x, x + 1, x[:1]]), gl.pad(x, ((1, 2), (0, 0), (2, 0)))),
            *(x.mean(0), x.sum((0, 2)), x.max(), x[:, 0] @ x[:, 1].T, gl.eye(batch)),
            *(x[np.arange(batch), x[:, :, 0].argmax(1)], x + np.ones((batch, 1, 1)), x * batch),
            *(gl.zeros((batch, 2)), gl.arange(batch), gl.cumsum(x, 1), gl.tril(x), gl.ones(())),
        ]

    assert_exports(path, views, floats(3, 4))


def test_windows(path):
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 6, (3, 2), (2, 1), ((2, 0), (1, 3)), (1, 2), groups=2),
            nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=(2, 1)),
            nn.ConvTranspose2d(4, 2, (1, 4), 3, "same"),
            nn.MaxPool2d(3, 2, ((0, 2), (1, 1))),
            nn.MaxPool2d(2, 1, dilation=2),
            nn.AvgPool2d(3, 2, 1),
            nn.AdaptiveAvgPool2d((3, 2)),
            nn.AdaptiveMaxPool2d(1),
        ]
    )
    along_rows = nn.Sequential(nn.Conv1d(4, 3, 3, 2, 1), nn.MaxPool1d(2), nn.AvgPool1d(2, 1, 1))
    assert_exports(
        path, lambda x: [along_rows(x[:, 0]), *(layer(x) for layer in layers)], floats(7, 8, 4)
    )


def test_scans_and_gradients(path):
    weight = nn.Parameter(np.linspace(-1, 1, 9).reshape(3, 3))

    def loops(x):
        def step(state, row):
            return gl.tanh(state @ weight + row), state

        start, rows = gl.zeros((len(x), 3)), x.swapaxes(0, 1)
        counted, _ = gl.scan(lambda state, _: (state * 0.5 + 1, None), x, gl.arange(4))
        over_batch, _ = gl.scan(lambda total, row: (total + row, None), x[0], x)
        picked = (x[:, [0, 0, 2]] ** 2).sum()
        forwards, backwards = (gl.scan(step, start, rows, reverse=back) for back in (False, True))
        return [*forwards, *backwards, counted, over_batch, *gl.grad(picked, [x])]

    export_onnx(loops, path, floats(5, 3)(2))
    for batch in 1, 6:
        assert_same(session_of(path), loops, floats(5, 3)(batch))


@pytest.mark.parametrize("name", ["gpt", "lstm"])
def test_a_model_of_sequences_takes_any_length(name, path):
    model = MODELS[name][0]().eval()
    export_onnx(model, path)
    session = session_of(path)
    assert session.get_inputs()[0].shape == ["batch", "length"]
    for batch, length in (1, 1), (5, 3), (2, 8):
        assert_same(session, model, integers(0, 4, length)(batch))
    for wrong in -1, 20:
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"input": np.int32([[wrong]])})


def test_a_functions_length_is_free_if_asked(path):
    def pooled(x, mask):
        return (x * mask[..., None]).mean(1) + x[:, -1]

    session = assert_exports(path, pooled, floats(9, 2), floats(9), free_length=True)
    assert_same(session, pooled, floats(30, 2)(3), floats(30)(3))


def test_imported_models_need_no_example(path, tmp_path):
    pictures = (
        Neurex(5, 4, 2).pool((3, 3), 2, "same").convolution(2, (3, 3), 2, "same", "relu", True)
    )
    words = Neurex(1, 1, 4).embedding(7, 3).recurrent(2, "softmax", True)
    (tmp_path / "pictures").write_bytes(pictures.file())
    (tmp_path / "words").write_bytes(words.file())
    Tensorloop("2.1.78").write(tmp_path / "text")
    inputs = {"pictures": floats(40), "words": integers(0, 7, 4), "text": integers(0, 11, 5)}
    for name, make in inputs.items():
        model = gl.load(tmp_path / name)
        export_onnx(model, path)
        assert_same(session_of(path), model, make(3))


def test_a_guess_at_the_size_of_pictures_is_said(path):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(338, 3))
    with pytest.warns(UserWarning, match=r"\(28, 28, 1\)"):
        export_onnx(model, path)
    assert_same(session_of(path), model, floats(28, 28, 1)(2))


def test_names_labels_and_preprocessing_come_along(path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2), nn.ReLU())
    model.preprocessing, model.metadata = ImagePreprocessing((2, 2, 1), ["<b>", "é"]), {"by": "me"}
    export_onnx(model, path)
    session = session_of(path)
    notes = {key: json.loads(x) for key, x in session.get_modelmeta().custom_metadata_map.items()}
    config = model.preprocessing.to_config()
    assert notes == {"labels": ["<b>", "é"], "preprocessing": config, "metadata": {"by": "me"}}
    ends = [(x.name, x.shape) for x in session.get_inputs() + session.get_outputs()]
    assert ends == [("input", ["batch", 2, 2, 1]), ("output", ["batch", 2])]
    graph = onnx.load(path).graph
    assert {"1.weight", "1.bias"} <= {weight.name for weight in graph.initializer}
    assert "Relu" in {node.op_type for node in graph.node}
    export_onnx(lambda x: {"add": x + 1, "twice": x * 2}, path, [[1.0]])
    assert [x.name for x in session_of(path).get_outputs()] == ["add", "twice"]


def test_a_tables_preprocessing_gives_the_inputs_width(path):
    table = gl.data.table({"a": [0.5, 1.5, 4.0, 2.5] * 3, "kind": ["x", "y"] * 6}, "kind")

    class Net(nn.Linear):
        pass

    model = Net(table.preprocessing.features, 2)
    model.preprocessing = table.preprocessing
    export_onnx(model, path)
    session = session_of(path)
    assert_same(session, model, floats(model.in_features)(3))
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == ["x", "y"]


def counting(x):
    counting.calls += 1
    return x


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lambda x: F.dropout(x), UsageError, "'random'"),
        (counting, UsageError, "'assign'"),
        (lambda x: gl.grad(F.max_pool2d(x, 2).sum(), [x]), UsageError, "'max_pool_gradient'"),
        (lambda x: x[::2], UsageError, "free batch size, because one slice"),
        (lambda x: x[:10], UsageError, "free batch size"),
        (lambda x: x * len(x) ** -0.5, UsageError, "one constant"),
        (lambda x: gl.stack(list(x)), UsageError, "different operations"),
        (lambda x: x + np.linspace(0, 1, len(x))[:, None, None, None], UsageError, "one array"),
        (lambda x: x.reshape(4, 4), UsageError, r"fails on an input of shape \(2, 2, 2, 1\)"),
        (lambda x: 3, DTypeError, "returns int"),
        ("model.safetensors", DTypeError, "takes a model"),
    ],
)
def test_what_onnx_cannot_express_is_refused_by_name(model, error, message, path):
    counting.calls = nn.Buffer(0)
    with pytest.raises(error, match=message):
        export_onnx(model, path, floats(2, 2, 1)(4))
    assert not list(path.parent.iterdir())


def test_mistakes_in_the_call_are_named(path):
    with pytest.raises(UsageError, match="example="):
        export_onnx(gl.tanh, path)
    with pytest.raises(ShapeError, match="equally many rows"):
        export_onnx(gl.add, path, (np.ones(2), np.ones(3)))
    with pytest.raises(DataError, match="folder exists"):
        export_onnx(nn.Linear(2, 2), path / "deeper")


def test_int8_is_exported_and_16_bit_floats_are_refused(path):
    def wrapping(x):
        small = (x * 100).astype("int8")
        return [small * small + 100, gl.maximum(small, 0).T, small.sum(1), abs(small) / 3]

    assert_exports(path, wrapping, floats(5))
    quantised = models.Llama(20, 8, 1, 2, 16, hidden=128, weights="int8")
    assert_exports(path, quantised, integers(0, 20, 8))
    for model, example, message in [
        (lambda x: x.astype("bfloat16") * 2, gl.ones((2, 3)), "bfloat16 tensors"),
        (lambda x: x * 2, gl.ones((2, 3), "float16"), "float16 tensors"),
        (models.GPT(20, 8, 1, 2, 16, weights="f16"), gl.ones((2, 8), int), "weights='f32'"),
    ]:
        with pytest.raises(UsageError, match=message):
            export_onnx(model, path, example)
