"""nn.functional against PyTorch: values and gradients on every device, the rest on `reference`."""

import math
from functools import partial

import numpy as np
import pytest
from small_runs import on_reference  # noqa: F401
from torch_oracle import assert_matches, channels_first, compare, integers, normal, to_torch, torch

import gradloom as gl
from gradloom.errors import DTypeError, RangeError, ShapeError, UsageError
from gradloom.nn import functional as F

TF = torch.nn.functional


def both(name, **keywords):
    """Our function of this name, and PyTorch's."""
    pair = partial(getattr(F, name), **keywords), partial(getattr(TF, name), **keywords)
    return (pair[0], channels_first(pair[1])) if name.endswith("2d") else pair


def norm(name, shape, **keywords):
    return [
        lambda x, *rest, library=library: getattr(library, name)(x, shape, *rest, **keywords)
        for library in (F, TF)
    ]


def cross_entropy(**keywords):
    def theirs(logits, labels):
        return TF.cross_entropy(logits.movedim(-1, 1), labels, **keywords)

    return partial(F.cross_entropy, **keywords), theirs


def sequences(queries, keys, size=5, out=5):
    return normal(2, 3, queries, size), normal(2, 3, keys, size, seed=1), normal(2, 3, keys, out)


def attention(**keywords):
    return both("scaled_dot_product_attention", **keywords)


WIDE = np.concatenate([normal(61) * 3, np.float32([-90, -20, 0, 20, 90, 1e-6])])
LABELS = integers(11, 3, 5)
PARTLY_IGNORED = np.where(integers(3, 3, 5) == 0, -100, LABELS)
MAY_LOOK = (integers(2, 7, 9) == 1) | np.eye(7, 9, dtype=bool)
IMAGES = normal(2, 9, 7, 3)

# These reach kernels of their own, so they run on every device.
ON_EVERY_DEVICE = {
    "relu": (*both("relu"), WIDE),
    "sigmoid": (*both("sigmoid"), WIDE),
    "gelu": (*both("gelu"), WIDE),
    "gelu tanh": (*both("gelu", approximate="tanh"), WIDE),
    "softmax of large values": (*both("softmax", dim=-1), normal(5, 131) + 500),
    "log_softmax down columns": (*both("log_softmax", dim=0), normal(33, 7) * 20),
    "linear": (*both("linear"), normal(3, 11, 37), normal(17, 37), normal(17)),
    "embedding with repeats": (*both("embedding"), integers(7, 3, 13), normal(7, 19)),
    "layer_norm": (*norm("layer_norm", [67]), normal(3, 5, 67) + 4, normal(67), normal(67, seed=1)),
    "rms_norm": (*norm("rms_norm", [33], eps=1e-6), normal(7, 33), normal(33)),
    "cross_entropy": (*cross_entropy(), normal(3, 5, 11) * 30, PARTLY_IGNORED),
    "mse_loss": (*both("mse_loss"), normal(13, 3), normal(13, 3, seed=1)),
    "conv2d": (*both("conv2d", padding=1), IMAGES, normal(17, 3, 3, 3), normal(17)),
    "conv2d strided and dilated": (
        *both("conv2d", stride=(2, 3), padding=(2, 1), dilation=(2, 1)),
        normal(3, 11, 13, 5),
        normal(7, 3, 2, 5),
    ),
    "max_pool2d with a remainder": (*both("max_pool2d", kernel_size=2), IMAGES),
    "max_pool2d overlapping ties": (
        *both("max_pool2d", kernel_size=3, stride=2, padding=1),
        np.round(IMAGES) - 9,
    ),
    "attention causal": (*attention(is_causal=True), *sequences(17, 17)),
    "attention masked": (*attention(), *sequences(7, 9, out=3), MAY_LOOK),
}

ON_REFERENCE = {
    "softmax of one": (*both("softmax", dim=1), normal(3, 1)),
    "softmax in the middle": (*both("softmax", dim=1), normal(2, 5, 3)),
    "linear of a vector": (*both("linear"), normal(5), normal(1, 5)),
    "linear of no rows": (*both("linear"), normal(0, 5), normal(3, 5), normal(3)),
    "embedding of one id": (*both("embedding"), np.array(2), normal(3, 4)),
    "layer_norm over two axes": (*norm("layer_norm", [3, 5], eps=0.1), normal(2, 3, 5)),
    "layer_norm of one": (*norm("layer_norm", [1]), normal(4, 1)),
    "rms_norm over two axes": (*norm("rms_norm", [3, 5], eps=0.1), normal(2, 3, 5), normal(3, 5)),
    "cross_entropy sum": (*cross_entropy(reduction="sum"), normal(3, 5, 11), PARTLY_IGNORED),
    "cross_entropy none": (*cross_entropy(reduction="none"), normal(3, 5, 11), PARTLY_IGNORED),
    "cross_entropy ignoring a class": (*cross_entropy(ignore_index=3), normal(3, 5, 11), LABELS),
    "cross_entropy of one class": (*cross_entropy(), normal(4, 1), integers(1, 4)),
    "mse_loss sum": (*both("mse_loss", reduction="sum"), normal(5), normal(5, seed=1)),
    "mse_loss none": (*both("mse_loss", reduction="none"), normal(5, 2), normal(5, 2, seed=1)),
    "conv2d pointwise": (*both("conv2d", stride=2), IMAGES, normal(1, 1, 1, 3)),
    "conv2d whole image": (*both("conv2d", padding="valid"), IMAGES, normal(2, 9, 7, 3)),
    "conv2d same": (*both("conv2d", padding="same", dilation=2), IMAGES, normal(2, 4, 3, 3)),
    "conv2d same uneven": (*both("conv2d", padding="same"), IMAGES, normal(2, 2, 4, 3)),
    "conv2d wide padding": (*both("conv2d", padding=4, stride=5), IMAGES, normal(2, 2, 2, 3)),
    "max_pool2d dilated": (*both("max_pool2d", kernel_size=(3, 2), stride=1, dilation=2), IMAGES),
    "max_pool2d with gaps": (*both("max_pool2d", kernel_size=2, stride=3), IMAGES),
    "attention causal, more keys": (*attention(is_causal=True), *sequences(3, 8)),
    "attention causal, fewer keys": (*attention(is_causal=True), *sequences(8, 3)),
    "attention with a float mask": (*attention(scale=0.3), *sequences(7, 9), normal(3, 7, 9)),
    "attention of one": (*attention(), normal(1, 4), normal(1, 4, seed=1), normal(1, 2)),
}

CASES = ON_EVERY_DEVICE | ON_REFERENCE
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.mark.parametrize("name", ON_EVERY_DEVICE)
def test_values_and_gradients(device, name):
    compare(*CASES[name])


@pytest.mark.parametrize("name", ON_REFERENCE)
def test_values_and_gradients_of_other_arguments(name):
    compare(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_eager_values(name):
    ours, theirs, *arrays = CASES[name]
    assert_matches(ours(*arrays), theirs(*map(to_torch, arrays)))


@pytest.mark.parametrize(
    "name",
    [
        "sigmoid",
        "gelu",
        "gelu tanh",
        "softmax in the middle",
        "log_softmax down columns",
        "linear",
        "layer_norm",
        "rms_norm",
        "cross_entropy sum",
        "mse_loss",
        "conv2d strided and dilated",
        "attention causal",
        "attention masked",
    ],
)
def test_second_derivatives(name):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        compare(*CASES[name], second=True)


def test_max_pool_refuses_a_second_derivative():
    x = gl.tensor(IMAGES)
    (gradient,) = gl.grad((F.max_pool2d(x, 2) ** 2).sum(), [x])
    with pytest.raises(UsageError, match="no second derivative"):
        gl.grad(gradient.sum(), [x])


def test_rms_norm_has_pytorchs_default_epsilon():
    tiny = normal(3, 8) * 1e-4
    assert_matches(F.rms_norm(tiny, 8), TF.rms_norm(torch.from_numpy(tiny), [8]))


def test_softmax_and_cross_entropy_take_masked_logits():
    logits = np.float32([[0, -math.inf, 1], [-math.inf, 2, 2]])
    compare(*both("softmax", dim=-1), logits)
    compare(*cross_entropy(), logits, np.array([2, 1]))


def test_dropout_keeps_the_mean_and_its_gradient_uses_the_same_mask(device):
    @gl.compile
    def run(x):
        result = F.dropout(x, 0.25)
        return result, *gl.grad(result.sum(), [x])

    result, gradient = map(np.asarray, run(np.ones((101, 99), np.float32)))
    np.testing.assert_allclose(np.unique(result), [0, 4 / 3], rtol=1e-6)
    assert abs((result == 0).mean() - 0.25) < 0.02
    np.testing.assert_array_equal(gradient, result)


def test_dropout_at_its_limits():
    x = normal(5, 3)
    np.testing.assert_array_equal(F.dropout(x, 0.0), x)
    np.testing.assert_array_equal(F.dropout(x, 0.9, training=False), x)
    np.testing.assert_array_equal(F.dropout(x, 1.0), np.zeros_like(x))


def test_attention_dropout_drops_weights():
    query = np.zeros((50, 4), np.float32)
    weights = F.scaled_dot_product_attention(query, query, np.eye(50), dropout_p=0.5).numpy()
    np.testing.assert_allclose(np.unique(weights), [0, 2 / 50], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.linear(normal(2, 3), normal(4, 5)), ShapeError, r"\(2, 3\) and \(4, 5\)"),
        (lambda: F.embedding([3], normal(3, 2)), RangeError, "3 rows.*got id 3"),
        (lambda: F.embedding([-1], normal(3, 2)), RangeError, "got id -1"),
        (lambda: F.embedding([1.0], normal(3, 2)), DTypeError, "integers"),
        (lambda: F.cross_entropy(normal(1, 2), [5]), RangeError, "2 classes.*label 5"),
        (lambda: F.cross_entropy(normal(2, 3, 4), integers(3, 2, 4)), ShapeError, "classes last"),
        (lambda: F.cross_entropy(normal(2, 3), normal(2)), DTypeError, "class ids"),
        (lambda: F.mse_loss(normal(4, 2), normal(2)), ShapeError, r"\(4, 2\).*\(2,\)"),
        (lambda: F.mse_loss(normal(2), normal(2), reduction="max"), UsageError, "'max'"),
        (lambda: F.conv2d(normal(1, 3, 8, 8), normal(4, 2, 2, 3)), ShapeError, "Channels come"),
        (lambda: F.conv2d(IMAGES, normal(1, 8, 8, 3)), ShapeError, "does not fit"),
        (lambda: F.conv2d(IMAGES, normal(1, 3, 3, 3), None, 2, "full"), UsageError, "'full'"),
        (lambda: F.max_pool2d(IMAGES, 2, padding=2), UsageError, "half"),
        (lambda: F.layer_norm(normal(2, 3), 4), ShapeError, r"\(4,\).*\(2, 3\)"),
        (lambda: F.layer_norm(normal(3, 3), 3, normal(3, 1)), ShapeError, r"weight.*\(3, 1\)"),
        (lambda: F.layer_norm(normal(2, 3), (2, 3), None, normal(3)), ShapeError, "bias"),
        (lambda: F.rms_norm(normal(2, 3), 3, normal(1)), ShapeError, r"\(3,\).*\(1,\)"),
        (lambda: F.linear(normal(3), normal(4, 3), normal(4, 1)), ShapeError, r"\(4,\).*\(4, 1\)"),
        (lambda: F.linear(normal(2, 3), normal(1, 3), normal(4)), ShapeError, r"bias.*\(1,\)"),
        (lambda: F.conv1d(normal(1, 4, 3), normal(4, 1, 3), normal(4, 1)), ShapeError, "bias"),
        (lambda: F.conv2d(IMAGES, normal(1, 3, 3, 3), normal(3)), ShapeError, "bias"),
        (lambda: F.conv_transpose2d(IMAGES, normal(2, 3, 3, 3), normal(1)), ShapeError, "bias"),
        (lambda: F.gelu(WIDE, "fast"), UsageError, "'fast'"),
        (lambda: F.dropout(WIDE, 1.5), UsageError, "1.5"),
        (lambda: F.scaled_dot_product_attention(*[normal(3)] * 3), ShapeError, "queries"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_attention_refuses_a_mask_of_ones_and_zeros():
    x = normal(2, 3)
    with pytest.raises(DTypeError, match="mask != 0"):
        F.scaled_dot_product_attention(x, x, x, np.tri(2, dtype=np.int32))


def test_one_hot():
    for arguments in (), (13,):
        expected = TF.one_hot(torch.from_numpy(LABELS), *arguments)
        np.testing.assert_array_equal(F.one_hot(LABELS, *arguments), expected)
    with pytest.raises(RangeError, match="label 3"):
        F.one_hot([0, 3], 3)
