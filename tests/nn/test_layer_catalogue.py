"""Layers for volumes, patches, cells and stacks: PyTorch's numbers, model files and ONNX."""

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import (
    assert_matches,
    compare,
    compare_layers,
    integers,
    normal,
    pair,
    torch,
    with_channels_last,
)

import gradloom as gl
from gradloom import nn
from gradloom.errors import RangeError, ShapeError
from gradloom.nn import functional as F

SEQUENCES, IMAGES, VOLUMES = normal(2, 7, 4) * 3, normal(2, 6, 4, 4) * 3, normal(2, 4, 5, 3, 4)
CASES = [
    ("Conv3d", (4, 6, (2, 3, 1), (1, 2, 1), 1, 1, 2), VOLUMES),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2), SEQUENCES),
    ("ConvTranspose3d", (4, 2, 2, 2), VOLUMES),
    ("MaxPool3d", (2, 1, 1), VOLUMES),
    ("AvgPool3d", (2, 2, 1, True, False), VOLUMES),
    ("AdaptiveAvgPool3d", ((3, 1, 2),), VOLUMES),
    ("AdaptiveMaxPool3d", (1,), VOLUMES),
    ("BatchNorm3d", (4,), VOLUMES),
    ("InstanceNorm1d", (4,), SEQUENCES),
    ("InstanceNorm2d", (4, 0.1, 0.3, True, True), IMAGES),
    ("InstanceNorm3d", (4, 0.1, 0.1, True), VOLUMES),
    ("PReLU", (4,), IMAGES),
    *[(name, (), IMAGES * 2) for name in ("PReLU", "ReLU6", "Hardswish", "Hardsigmoid", "Mish")],
    ("Softplus", (2, 4), IMAGES),
    *[(f"Dropout{x.ndim - 2}d", (0,), x) for x in (SEQUENCES, IMAGES, VOLUMES)],
    ("ReflectionPad1d", (2,), SEQUENCES),
    ("ReflectionPad2d", ((1, 2, 3, 0),), IMAGES),
    ("PixelShuffle", (2,), normal(2, 3, 2, 8)),
    ("PixelUnshuffle", (2,), IMAGES),
    ("Unfold", ((3, 2), (1, 2), 1, 2), IMAGES),
    ("RNNCell", (4, 3, False, "relu"), SEQUENCES[0]),
    ("GRUCell", (4, 3), SEQUENCES[0]),
]
each_case = pytest.mark.parametrize(("name", "arguments", "x"), CASES, ids=[c[0] for c in CASES])


@each_case
def test_a_layer_is_pytorchs(name, arguments, x):
    ours, theirs = pair(name, *arguments)
    for mode in True, False:
        compare_layers(ours.train(mode), theirs.train(mode), x, call=with_channels_last)
    for own, other in zip(ours.buffers(), theirs.buffers(), strict=True):
        assert_matches(own, other)


def assert_saves_and_exports(model, folder, x):
    runtime = pytest.importorskip("onnxruntime")
    gl.save(model.eval(), folder / "model.safetensors")
    loaded = gl.load(folder / "model.safetensors").eval()
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(loaded(x), model(x))
    gl.export_onnx(model, folder / "model.onnx", x[:1])
    (exported,) = runtime.InferenceSession(folder / "model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(exported, model(x), atol=2e-5)


@each_case
def test_a_layer_saves_and_exports(name, arguments, x, tmp_path):
    assert_saves_and_exports(pair(name, *arguments)[0], tmp_path, x)


def test_sorts_scatters_and_transforms_export(tmp_path):
    class Mixture(nn.Module):
        def forward(self, x):
            values, places = gl.topk(x, 2)
            gates = gl.put_along_axis(gl.zeros_like(x), places, values, reduce="sum")
            mixed = gl.einsum("bti,btj->bij", gates, gl.sort(x, 1))
            return abs(gl.fft.rfft(gl.scatter(mixed, [2, 0, 2], mixed[:, :3], 1)))

    runtime = pytest.importorskip("onnxruntime")
    gl.export_onnx(Mixture(), tmp_path / "model.onnx", SEQUENCES[:1])
    (exported,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": SEQUENCES})
    np.testing.assert_allclose(exported, Mixture()(SEQUENCES), rtol=1e-4)


@pytest.mark.long
def test_a_convolution_of_volumes_on_every_device(device):
    compare_layers(*pair("Conv3d", 4, 3, 3, (1, 2, 1), 1), VOLUMES, call=with_channels_last)


def test_weights_for_volumes_and_transposed_convolutions_come_from_pytorch():
    for name, width, x in ("Conv3d", 72, VOLUMES), ("ConvTranspose1d", 24, SEQUENCES):
        ours, theirs = (
            n.Sequential(getattr(n, name)(4, 3, 2), n.PReLU(3), n.Flatten(), n.Linear(width, 2))
            for n in (nn, torch.nn)
        )
        gl.from_torch(ours, theirs.state_dict(), x)
        assert_matches(ours(x), theirs(torch.tensor(x).movedim(-1, 1)))


def test_channel_dropout_keeps_or_drops_whole_channels():
    kept = nn.Dropout2d(0.25)(np.ones((40, 2, 3, 50))).numpy()
    assert (kept == kept[:, :1, :1]).all() and set(kept.flat) == {0, np.float32(4 / 3)}
    assert abs(kept.mean() - 1) < 0.05


def test_an_lstm_cell_carries_its_state():
    def two_steps(cell, x):
        return cell(x[1], cell(x[0]))

    compare_layers(*pair("LSTMCell", 4, 3), SEQUENCES, call=two_steps)
    with pytest.raises(ShapeError, match=r"a pair \(hidden, cell\)"):
        nn.LSTMCell(4, 3)(SEQUENCES[0], normal(7, 3))


def stacks(kind, **options):
    ours, theirs = (
        getattr(n, kind)(
            getattr(n, f"{kind}Layer")(4, 2, 6, 0.0, batch_first=True, **options), 2, n.LayerNorm(4)
        )
        for n in (nn, torch.nn)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def test_encoder_and_decoder_stacks():
    padding, later = np.arange(7) >= [[7], [4]], np.triu(np.ones((3, 3), bool), 1)
    compare_layers(
        *stacks("TransformerEncoder"),
        SEQUENCES,
        padding,
        call=lambda stack, x, padding: stack(x, src_key_padding_mask=padding),
    )
    for norm_first in False, True:
        compare_layers(
            *stacks("TransformerDecoder", norm_first=norm_first),
            *(normal(2, 3, 4), SEQUENCES, later, padding),
            call=lambda stack, *x: stack(*x[:3], memory_key_padding_mask=x[3]),
        )


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample(mode, padding, align_corners):
    options = mode, padding, align_corners

    def theirs(x, grid):
        return torch.nn.functional.grid_sample(x.movedim(-1, 1), grid, *options).movedim(1, -1)

    compare(lambda *x: F.grid_sample(*x, *options), theirs, IMAGES, normal(2, 3, 5, 2) * 1.5)
    if mode != "bicubic":
        compare(lambda *x: F.grid_sample(*x, *options), theirs, VOLUMES, normal(2, 2, 3, 2, 3))


@pytest.mark.long
def test_a_spatial_transformer_on_every_device(device):
    def theirs(x, theta):
        grid = torch.nn.functional.affine_grid(theta, (2, 4, 3, 5), False)
        return torch.nn.functional.grid_sample(x.movedim(-1, 1), grid, align_corners=False)

    compare(
        lambda x, theta: F.grid_sample(x, F.affine_grid(theta, (2, 3, 5, 4))).transpose(0, 3, 1, 2),
        *(theirs, IMAGES, normal(2, 2, 3)),
    )


def test_fold_adds_patches_up():
    window = (3, 2), (1, 2), 1, 2
    compare(
        lambda x: F.fold(x, (6, 4), *window),
        lambda x: torch.nn.functional.fold(x.mT, (6, 4), *window).movedim(1, -1),
        normal(2, 6, 12),
    )


def test_unit_vectors_and_cosines():
    x = np.concatenate([SEQUENCES[0], np.zeros((1, 4), np.float32)])
    compare(F.normalize, torch.nn.functional.normalize, x)
    compare(nn.CosineSimilarity(), torch.nn.CosineSimilarity(), x, normal(1, 4))


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_smooth_l1_and_kl_divergence(reduction):
    x, y = normal(5, 3), normal(5, 3, seed=1)
    for beta in 0, 0.7:
        compare_layers(*pair("SmoothL1Loss", reduction=reduction, beta=beta), x, y)
    compare_layers(*pair("KLDivLoss", reduction=reduction, log_target=True), x, y)
    compare_layers(*pair("KLDivLoss", reduction=reduction.replace("mean", "batchmean")), x, abs(y))
    assert F.kl_div([-np.inf, 0], [0, 1], reduction=reduction).sum().item() == 0


def their_ctc(logits, *given, **options):
    return torch.nn.functional.ctc_loss(logits.log_softmax(-1).transpose(0, 1), *given, **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ctc(reduction):
    """The targets have a repeat, no label at all, and too many labels for their input."""
    targets = np.array([[1, 1, 2, 3], [3, 2, -100, -100], [1, 1, 1, 1], [2, 2, 2, 2]])
    lengths = np.array([9, 5, 4, 6]), np.array([4, 2, 0, 4])
    options = {"reduction": reduction, "zero_infinity": True}
    joined = [1, 1, 2, 3, 3, 2, 2, 2, 2, 2]
    for labels in targets, np.array(joined):
        compare(
            lambda logits, *given: nn.CTCLoss(**options)(F.log_softmax(logits), *given),
            lambda *given: their_ctc(*given, **options),
            *(normal(4, 9, 4), labels, *lengths),
        )
    assert F.ctc_loss(normal(4, 9, 4), joined, *lengths).item() == np.inf
    with pytest.raises(RangeError, match="input_lengths from 0 to 4"):
        F.ctc_loss(normal(4, 4, 4), targets, *lengths)


@pytest.mark.long
def test_ctc_on_every_device(device):
    logits, targets = normal(2, 6, 5), integers(4, 2, 3)
    compare(
        lambda logits, targets: F.ctc_loss(F.log_softmax(logits), targets, blank=4),
        lambda logits, targets: their_ctc(logits, targets, [6, 6], [3, 3], blank=4),
        *(logits, targets),
    )


@pytest.mark.parametrize("limits", [(-2, 2), (0.4, 0.41), (3, np.inf), (-9, -5), (-0.3, 40)])
def test_truncated_normal_weights(limits):
    stats = pytest.importorskip("scipy.stats")
    draws = nn.init.trunc_normal_(nn.Parameter(np.zeros((100, 100))), 0.1, 0.5, *limits)
    expected = stats.truncnorm(*(np.array(limits) - 0.1) / 0.5, 0.1, 0.5)
    assert stats.kstest(draws.numpy().ravel(), expected.cdf).pvalue > 1e-3


def test_orthogonal_weights():
    wide = nn.init.orthogonal_(nn.Conv2d(2, 3, 2).weight, 2).numpy().reshape(3, 8)
    tall = nn.init.orthogonal_(nn.Linear(3, 7).weight).numpy()
    np.testing.assert_allclose([wide @ wide.T / 4, tall.T @ tall], [np.eye(3)] * 2, atol=1e-6)


def test_stacks_save_and_export(tmp_path):
    assert_saves_and_exports(stacks("TransformerEncoder")[0], tmp_path, SEQUENCES)
    layer = nn.TransformerDecoderLayer(4, 2, 6, activation="gelu", is_causal=True)
    others = [nn.LSTMCell(2, 3), nn.CTCLoss(1), nn.KLDivLoss(log_target=True)]
    others += [nn.SmoothL1Loss(beta=2), nn.CosineSimilarity(0), nn.Dropout2d(0.3)]
    model = nn.ModuleList([nn.TransformerDecoder(layer, 2), *others]).eval()
    gl.save(model, tmp_path / "decoder.safetensors")
    loaded = gl.load(tmp_path / "decoder.safetensors").eval()
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(loaded[0](SEQUENCES, SEQUENCES), model[0](SEQUENCES, SEQUENCES))
