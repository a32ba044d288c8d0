"""The ready-made models, and gl.summary."""

from collections import OrderedDict

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import assert_matches, integers, normal, our_layout, torch

import gradloom as gl
from gradloom import models, nn, optim
from gradloom.errors import ShapeError, UsageError
from gradloom.nn import functional as F
from gradloom.nn import initial

TN = torch.nn


def named(**layers):
    return TN.Sequential(OrderedDict(layers))


class TorchBlock(TN.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = TN.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = TN.BatchNorm2d(outputs)
        self.conv2 = TN.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = TN.BatchNorm2d(outputs)
        shortcut = TN.Conv2d(inputs, outputs, 1, stride, bias=False), TN.BatchNorm2d(outputs)
        self.downsample = TN.Sequential(*shortcut[: 2 * (stride - 1)])

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def torch_resnet(small):
    widths = [(64, 64), (64, 128), (128, 256), (256, 512)]
    return named(
        conv1=TN.Conv2d(3, 64, *((3, 1, 1) if small else (7, 2, 3)), bias=False),
        bn1=TN.BatchNorm2d(64),
        relu=TN.ReLU(),
        maxpool=TN.Identity() if small else TN.MaxPool2d(3, 2, 1),
        **{
            f"layer{number}": TN.Sequential(TorchBlock(before, after), TorchBlock(after, after))
            for number, (before, after) in enumerate(widths, 1)
        },
        avgpool=TN.AdaptiveAvgPool2d(1),
        flatten=TN.Flatten(),
        fc=TN.Linear(512, 5),
    )


def assert_resnets_alike(small, size):
    """Outputs, running statistics and every gradient of a step in train mode."""
    theirs, images, labels = torch_resnet(small), normal(4, size, size, 3), integers(5, 4)
    ours = gl.from_torch(models.ResNet18(5, small_images=small), theirs.state_dict(), images)
    assert list(ours.state_dict()) == list(theirs.state_dict())

    @gl.compile
    def step(x, y):
        logits = ours(x)
        return logits, gl.grad(F.cross_entropy(logits, y), ours.parameters())

    logits, gradients = step(images, labels)
    expected = theirs.double()(torch.from_numpy(images).double().movedim(-1, 1))
    TN.functional.cross_entropy(expected, torch.from_numpy(labels)).backward()
    assert_matches(logits, expected)
    for (name, buffer), their_buffer in zip(ours.named_buffers(), theirs.buffers(), strict=True):
        assert_matches(buffer, their_buffer, name)
    for gradient, (name, parameter) in zip(gradients, theirs.named_parameters(), strict=True):
        wanted = our_layout(None, parameter.grad).numpy()
        assert np.linalg.norm(gradient.numpy() - wanted) < 1e-4 * np.linalg.norm(wanted), name


@pytest.mark.parametrize(("small", "size"), [(True, 10), (False, 36)])
def test_resnet_matches_pytorch(small, size):
    assert_resnets_alike(small, size)


@pytest.mark.long
def test_resnet_matches_pytorch_on_every_device(device):
    assert_resnets_alike(True, 10)


def torch_vgg():
    layers, depth = [], 3
    for width, count in (64, 2), (128, 2), (256, 3), (512, 3), (512, 3):
        for _ in range(count):
            layers += [TN.Conv2d(depth, width, 3, padding=1), TN.ReLU()]
            depth = width
        layers.append(TN.MaxPool2d(2))
    return named(
        features=TN.Sequential(*layers),
        avgpool=TN.AdaptiveAvgPool2d(7),
        flatten=TN.Flatten(),
        classifier=TN.Sequential(
            *(TN.Linear(25088, 4096), TN.ReLU(), TN.Dropout()),
            *(TN.Linear(4096, 4096), TN.ReLU(), TN.Dropout()),
            TN.Linear(4096, 1000),
        ),
    )


def test_the_large_models_have_the_published_sizes_and_keys():
    with initial.shapes_only(), torch.device("meta"):
        resnet, vgg, theirs = models.ResNet18(), models.VGG16(), torch_vgg()
    for model, count in (resnet, 11_689_512), (vgg, 138_357_544):
        found = gl.summary(model, input_shape=(2, 224, 224, 3))
        assert (found.parameters, found.rows[0].output_shape) == (count, (2, 1000))
    assert [name for name, _ in vgg.named_parameters()] == list(theirs.state_dict())


@pytest.mark.long
def test_vgg_matches_pytorch_and_loads_by_itself(tmp_path):
    theirs, images = torch_vgg().eval().requires_grad_(False), normal(2, 70, 100, 3)
    for parameter in theirs.parameters():
        if parameter.ndim > 1:
            TN.init.kaiming_normal_(parameter)  # or the images would hardly reach the output
    gl.save(gl.from_torch(models.VGG16(), theirs.state_dict(), images), tmp_path / "vgg")
    expected = theirs(torch.from_numpy(images).movedim(-1, 1))
    assert_matches(gl.load(tmp_path / "vgg")(images), expected)


PICTURES, TEXT = normal(16, 8, 6, 2), integers(7, 16, 5)
SMALL = {
    "MLP": (lambda: models.MLP(96, 3, (20, 9), 0.1, "gelu"), PICTURES),
    "linear": (lambda: models.MLP(96, 3, ()), PICTURES),
    "CNN": (lambda: models.CNN((8, 6, 2), 3, (4, 5), 16, 0.1, True), PICTURES),
    "text": (lambda: models.RNNClassifier(7, 3, 8, 16, 2, "gru", True, 0.1, -1), TEXT),
    "signals": (lambda: models.RNNClassifier(None, 3, 2, 16), PICTURES[:, 0]),
    "Autoencoder": (lambda: models.Autoencoder((8, 6, 2), 16, (40, 30), True), PICTURES),
}


@pytest.mark.parametrize("name", SMALL)
def test_a_small_model_learns_and_loads_by_itself(name, tmp_path):
    make, inputs = SMALL[name]
    model, loss, targets = make(), F.cross_entropy, integers(3, 16)
    if name == "Autoencoder":
        loss, targets = F.binary_cross_entropy, inputs > 0
    optimizer = optim.Adam(model.parameters(), 0.02)
    step = gl.compile(lambda: optimizer.minimize(loss(model.train()(inputs), targets)))
    before = loss(model.eval()(inputs), targets).item()
    for _ in range(40):
        step()
    assert loss(model.eval()(inputs), targets).item() < before / 2
    gl.save(model, tmp_path / "model")
    loaded = gl.load(tmp_path / "model")
    assert repr(loaded) == repr(model)
    np.testing.assert_array_equal(loaded(inputs), model(inputs))


def test_a_resnet_with_a_new_head_loads_by_itself(tmp_path):
    model = models.ResNet18(in_channels=2).freeze().eval()
    model.fc = nn.Linear(512, 3)
    gl.save(model, tmp_path / "model")
    loaded = gl.load(tmp_path / "model")
    assert (loaded.num_classes, gl.summary(loaded).trainable) == (3, 513 * 3)
    np.testing.assert_array_equal(loaded(PICTURES[:1]), model(PICTURES[:1]))


def test_the_classifier_does_not_read_padding_at_the_end():
    model = models.RNNClassifier(5, 2, 3, 4, bidirectional=True)
    padded = model([[1, 0, 2, 0, 0], [3, 4, 4, 4, 1]]).numpy()
    np.testing.assert_allclose(padded[:1], model([[1, 0, 2]]), atol=1e-6)
    assert np.abs(padded[:1] - model([[1, 0]]).numpy()).max() > 1e-3


def test_a_summary_has_shapes_and_counts_and_changes_nothing():
    model = nn.Sequential(
        nn.Embedding(9, 4).freeze(),
        nn.Sequential(nn.BatchNorm1d(4), nn.GRU(4, 2)),
        nn.LastStep(),
    )
    assert str(gl.summary(model, input_shape=(3, 5))).splitlines() == [
        "Layer    Type         Output shape  Parameters  Trainable",
        "-------  -----------  ------------  ----------  ---------",
        "(model)  Sequential   (3, 2)                92         56",
        "  0      Embedding    (3, 5, 4)             36          0",
        "  1      Sequential   (3, 5, 2)             56         56",
        "    1.0  BatchNorm1d  (3, 5, 4)              8          8",
        "    1.1  GRU          (3, 5, 2)             48         48",
        "  2      LastStep     (3, 2)                 0          0",
        "",
        "92 parameters (56 trainable), 9 values in buffers: 404 bytes",
    ]
    assert gl.summary(model, integers(9, 3, 5)) == gl.summary(model, input_shape=(3, 5))
    assert model.training and model[1][0].num_batches_tracked.item() == 0


def test_a_summary_needs_no_input_and_counts_a_tie_once():
    found = gl.summary(models.GPT(10, 4, 1, 1, 2))
    rows = {row.name: row for row in found.rows}
    assert found.parameters == sum(row.parameters for row in found.rows if row.depth == 1) - 20
    assert (rows["head"].arguments["bias"], rows["blocks.0.mlp.hidden"].depth) == (False, 4)
    assert "shape" not in str(found)


def test_a_summary_takes_several_inputs():
    x = normal(2, 5, 4)
    assert gl.summary(nn.MultiheadAttention(4, 2), (x[:, :3], x, x)).rows[0].output_shape == (
        2,
        3,
        4,
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gl.summary(nn.Linear(2, 2), (1, 2)), UsageError, "input_shape="),
        (lambda: gl.summary(nn.Linear(2, 2), input_shape=(1, 3)), ShapeError, "2 input features"),
        (lambda: models.CNN((1, 28, 28)), UsageError, "channels last"),
        (lambda: models.CNN()(PICTURES), ShapeError, r"\(28, 28, 1\)"),
        (lambda: models.MLP(2, 2, [4, 0]), UsageError, "hidden"),
        (lambda: models.RNNClassifier(5, 2, cell="LSTM"), UsageError, "'lstm'"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
